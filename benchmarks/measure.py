"""How jobs are timed, compared and measured for memory."""

import gc
import math
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import optree
import torch

from benchmarks import machine

FEWEST_ROUNDS = 3
SHORTEST_TURN = 0.015
patience = 30.0
"""A job that has taken this many seconds stops once it has the fewest rounds, or has taken as many times as long."""

# Imported once, by the server that fresh processes are forked from. Those that are missing are passed over.
_PRELOADED = ["benchmarks.catalogue", "torch._dynamo", "peft", "torch_geometric", "opacus", "curvlinops"]
_PRELOADED += ["backpack", "opake.dpsgd.clipping", "transformers.models.llama.modeling_llama"]


class NotApplicable(Exception):
    """On this machine, a job cannot run, or a contender would only repeat another."""


def require_device(kind):
    if machine.device.type != kind:
        raise NotApplicable(f"it is for {kind}")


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
        return machine.to_device(self.make())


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


def is_ours(contender):
    return contender.startswith("funcgrad")


def failure(error):
    if isinstance(error, ModuleNotFoundError):
        return "not installed"
    message = " ".join(str(error).replace("|", "/").split())
    return f"raises {type(error).__name__}: {message[:120]}"


def agreement(job, error, prepare, prepare_reference):
    """Whether a contender with this error agrees with the reference, and the remark for its row."""
    if error < job.tolerance:
        return True, f"{error:.0e}"
    exact = error_in_float64(job, prepare, prepare_reference)
    if exact < 1e-9:
        return True, f"{error:.0e} ({exact:.0e} in float64)"
    return False, f"disagrees: {error:.0e}"


def entrants(job):
    """The calls that work, and for every contender a remark: its error against the reference, or why it is out.

    A peer may be missing, raise or be wrong. The job fails unless funcgrad agrees with itself and with some peer.
    """
    calls = {}
    remarks = {}
    agrees = {}
    reference = prepare_reference = None
    for place, (name, prepare) in enumerate(job.contenders.items()):
        problem = job.problem()
        try:
            call = prepare(problem)
            result = call()
        except NotApplicable:
            continue
        except Exception as error:
            if is_ours(name) or place == 0:
                raise
            remarks[name] = failure(error)
            continue
        calls[name] = call
        remarks[name] = ""
        if result is None or (place == 0 and not job.compare_unit):
            continue
        if reference is None:
            reference = result
            prepare_reference = prepare
        else:
            agrees[name], remarks[name] = agreement(job, relative_error(result, reference), prepare, prepare_reference)
        del result
    ours = [ok for name, ok in agrees.items() if is_ours(name)]
    peers = [ok for name, ok in agrees.items() if not is_ours(name)]
    if not all(ours) or (peers and not any(peers)):
        raise ArithmeticError(f"The results disagree: {remarks}")
    return calls, remarks


def seconds_per_call(call):
    machine.synchronize()
    start = time.perf_counter()
    count = 0
    while (taken := time.perf_counter() - start) < SHORTEST_TURN:
        call()
        machine.synchronize()
        count += 1
    return taken / count


def median_seconds(calls, rounds):
    """Contenders take turns, in a shuffled order, so that drift and each other's garbage reach them alike."""
    times = {name: [] for name in calls}
    began = time.perf_counter()
    # Objects that exist by now are left out of the collections below, which would take longer than a small job.
    gc.collect()
    gc.freeze()
    for turn in range(rounds + 1):
        taken = time.perf_counter() - began
        if taken > patience and (turn > FEWEST_ROUNDS or taken > FEWEST_ROUNDS * patience):
            break
        for name in random.Random(turn).sample(list(calls), len(calls)):
            gc.collect()
            times[name].append(seconds_per_call(calls[name]))
    gc.unfreeze()
    # The first round warms up, unless rounds are so long that there were few.
    return {name: statistics.median(each[1:] if len(each) > 2 else each) for name, each in times.items()}


def peak_mib(call):
    """How far the device's memory rises during a call."""
    machine.forget_highest()
    before = machine.used_mib()
    call()
    machine.synchronize()
    return machine.highest_mib() - before


def in_fresh_process(function, *arguments):
    """`function(*arguments)` on a heap that no other job has used. An accelerator's counts need no such care."""
    if not machine.can_measure_memory():
        raise NotApplicable("this system does not give peak memory")
    if not machine.is_host():
        return function(*arguments)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with ProcessPoolExecutor(1, context, machine.set_up, ("cpu", torch.get_num_threads())) as process:
        return process.submit(function, *arguments).result()
