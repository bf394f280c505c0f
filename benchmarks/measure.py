"""How jobs are timed, compared and measured for memory."""

import ctypes
import gc
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import optree
import torch


@dataclass(frozen=True)
class Job:
    """`contenders` maps a name to `prepare(problem)`, which gives the function to time.

    The first is the unit of time. Those after it must agree with the second, unless `compare_unit` includes the first.
    """

    make: Callable
    contenders: dict[str, Callable]
    shrink: Callable
    """A tiny problem of the same kind, to load libraries with before memory is measured."""
    compare_unit: bool = False
    tolerance: float = 1e-4

    def problem(self):
        torch.manual_seed(0)
        return self.make()


def relative_error(result, reference):
    pairs = list(zip(optree.tree_leaves(result), optree.tree_leaves(reference), strict=True))
    gap = torch.stack([(a - b).norm() for a, b in pairs]).norm()
    return (gap / torch.stack([b.norm() for _, b in pairs]).norm()).item()


def check_agreement(job, calls):
    names = list(calls)[0 if job.compare_unit else 1 :]
    reference = calls[names[0]]()
    errors = {name: relative_error(calls[name](), reference) for name in names[1:]}
    for name, error in errors.items():
        if not error < job.tolerance:
            raise SystemExit(f"{name} and {names[0]} disagree: relative error {error:.1e}")
    return errors


def median_seconds(calls, rounds):
    """Contenders take turns, in an order that rotates, so that drift and each other's garbage reach them alike."""
    names, times = list(calls), {name: [] for name in calls}
    for turn in range(rounds + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            gc.collect()
            start = time.perf_counter()
            calls[name]()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def resident_mib(field="VmRSS"):
    words = Path("/proc/self/status").read_text().split()
    return int(words[words.index(f"{field}:") + 1]) / 1024


def peak_mib(call):
    """How far resident memory rises during a call. Linux only."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_mib()
    call()
    return resident_mib("VmHWM") - before


def peak_here(job, contender):
    prepare = job.contenders[contender]
    prepare(job.shrink(job.problem()))()
    return peak_mib(prepare(job.problem()))


def in_fresh_process(*arguments):
    command = [sys.executable, "-m", "benchmarks", "--threads", str(torch.get_num_threads()), *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
