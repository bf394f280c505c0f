"""What recording costs in the first calls under `jit`, and when it has paid for itself."""

import statistics
import time

import funcgrad
from benchmarks import gradients, machine, reductions, workloads
from benchmarks.measure import median_seconds

CALLS = {"clipped sum": reductions.our_sum, "hvp": gradients.our_hvp}


def first_seconds(make, repeats=3):
    """The time of the two recorded calls of each function that `make()` gives."""
    times = []
    for _ in range(repeats):
        call = make()
        machine.synchronize()
        start = time.perf_counter()
        for _ in range(2):
            call()
        machine.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def jit_row(work, prepare, rounds):
    eager = prepare(work)
    eager()
    first = first_seconds(lambda: funcgrad.jit(eager, work.model))
    plain, replayed = median_seconds({"eager": eager, "jit": gradients.jitted(prepare)(work)}, rounds).values()
    even = f"{(first - 2 * replayed) / (plain - replayed):.0f}" if replayed < 0.97 * plain else "never"
    return f"{plain * 1e3:.1f} | {replayed * 1e3:.1f} | {first * 1e3:.0f} | {even}"


def report_jit(rounds):
    print("| Workload | Call | Eager, ms | Replayed, ms | First two calls, ms | Calls to break even |")
    print("|---|---|--:|--:|--:|--:|")
    for name in ("tiny", "thin", "gpt"):
        for title, prepare in CALLS.items():
            print(f"| `{name}` | {title} | {jit_row(getattr(workloads, name)(), prepare, rounds)} |", flush=True)


REPORTS = {"jit": report_jit}
