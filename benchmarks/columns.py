"""Memory of `hvp` against the number of columns, the chunk size and the number of calls."""

import torch

from benchmarks import gradients, machine, workloads
from benchmarks.measure import in_fresh_process, peak_mib

CASES = [(8, 2), (64, 2), (8, 8), (64, 8), (64, 32), (64, None)]
CALLS = 200


def working_memory(columns, chunk_size):
    """Peak MiB beyond V, which exists before the call, and beyond the result."""
    torch.manual_seed(0)
    work = workloads.mlp()
    gradients.our_hvp(gradients.shrink(work), (2,), chunk_size=2)()
    result = columns * sum(p.nbytes for p in work.model.parameters()) / 2**20
    return f"{peak_mib(gradients.our_hvp(work, (columns,), chunk_size=chunk_size)) - result:.0f}"


def drift():
    """MiB in use as the calls go by."""
    call = gradients.our_hvp(workloads.mlp(), (2,))
    readings = []
    for i in range(1, CALLS + 1):
        call()
        if i % 50 == 0 or i == 10:
            readings.append(f"{machine.used_mib():.0f} after {i}")
    return ", ".join(readings)


def report(rounds):
    print("| `mlp` columns | chunk_size | Peak MiB beyond V and the result |\n|--:|--:|--:|")
    for columns, chunk_size in CASES:
        peak = in_fresh_process(working_memory, columns, chunk_size)
        print(f"| {columns} | {chunk_size} | {peak} |", flush=True)
    print(f"\nMiB in use over {CALLS} calls: {in_fresh_process(drift)}")


REPORTS = {"columns": report}
