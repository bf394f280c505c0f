"""How jobs are timed, compared and measured for memory."""

import ctypes
import gc
import math
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import optree
import torch

FEWEST_ROUNDS, PATIENCE = 3, 30
"""A job that has taken this many seconds stops once it has this many rounds."""
SHORTEST_TURN = 0.015


class NotApplicable(Exception):
    """On this machine, a contender would only repeat another."""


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


def error_in_float64(job, *prepares):
    """In float32, rounding can flip a ReLU between two ways of computing it, which moves a derivative by far more."""
    try:
        return relative_error(*(prepare(job.problem().double())() for prepare in prepares))
    except Exception:
        return math.inf


def entrants(job):
    """The calls that work, and for every contender a remark: its error against the reference, or why it is out.

    A peer may be missing, raise or be wrong. The run ends unless funcgrad agrees with itself and with some peer.
    """
    calls, remarks, agrees, reference = {}, {}, {}, None
    for place, (name, prepare) in enumerate(job.contenders.items()):
        try:
            call = prepare(job.problem())
            result = call()
        except NotApplicable:
            continue
        except Exception as error:
            if name.startswith("funcgrad") or place == 0:
                raise
            remarks[name] = "not installed" if isinstance(error, ImportError) else f"raises {type(error).__name__}"
            continue
        calls[name], remarks[name] = call, ""
        if result is None or not (place or job.compare_unit):
            continue
        if reference is None:
            reference, first = result, prepare
        else:
            agrees[name] = (error := relative_error(result, reference)) < job.tolerance
            remarks[name] = f"{error:.0e}" if agrees[name] else f"disagrees: {error:.0e}"
            if not agrees[name] and (exact := error_in_float64(job, prepare, first)) < 1e-9:
                agrees[name], remarks[name] = True, f"{error:.0e} ({exact:.0e} in float64)"
        del result
    ours, peers = ([ok for name, ok in agrees.items() if name.startswith("funcgrad") is own] for own in (True, False))
    if not all(ours) or (peers and not any(peers)):
        raise SystemExit(f"The results disagree: {remarks}")
    return calls, remarks


def median_seconds(calls, rounds):
    """Contenders take turns, in a shuffled order, so that drift and each other's garbage reach them alike."""
    names, times, began = list(calls), {name: [] for name in calls}, time.perf_counter()
    for turn in range(rounds + 1):
        if turn > FEWEST_ROUNDS and time.perf_counter() - began > PATIENCE:
            break
        for name in random.Random(turn).sample(names, len(names)):
            gc.collect()
            start, count = time.perf_counter(), 0
            while (taken := time.perf_counter() - start) < SHORTEST_TURN:
                calls[name]()
                count += 1
            times[name].append(taken / count)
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
