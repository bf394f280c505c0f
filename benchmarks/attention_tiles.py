"""Search for the tilings that the Triton kernels choose among: `python -m benchmarks.attention_tiles`, on a GPU."""

import argparse
import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch

from funcgrad._primitives.attention_blocks import BlockAttention
from funcgrad._primitives.attention_triton.launch import StageLaunch, Tiling
from funcgrad._primitives.attention_triton.selection import milliseconds

STAGES = "forward", "pullback", "pushforward", "curvature"
HEADS = "bfloat16/64", "bfloat16/128", "bfloat16/256", "float32/64", "float32/128", "float32/256"


def tilings(dtype, features):
    """Those whose tiles are neither so small that they idle nor so large that they cannot fit."""
    size = features * dtype.itemsize
    for held, walked, stages in itertools.product((16, 32, 64, 128), (16, 32, 64), (1, 2, 3)):
        if walked <= held and 2**12 < (held + walked) * size <= 3 * 2**14:
            yield Tiling(held, walked, 8 if held == 128 else 4, stages)


def stage_call(stage, dtype, features, tiling, length):
    q, k, v, g, dq, dk, dv, dg = torch.randn(8, 4, 768 // features, length, features, device="cuda", dtype=dtype)
    inputs = q, k, v, None, None, None
    cache = v, torch.full(q.shape[:-1], 8.0, device="cuda")
    wanted = True, True, True
    arguments = {
        "forward": [],
        "pullback": [cache, g, wanted],
        "pushforward": [cache, (dq, dk, dv)],
        "curvature": [cache, g, dg, (dq, dk, dv), wanted],
    }[stage]
    launch = StageLaunch(stage, tiling)
    return lambda: launch(BlockAttention(features**-0.5, True, 0.0), inputs, *arguments)


def fits(case):
    """This also leaves the compiled kernels in Triton's cache on disk."""
    from triton.runtime.errors import OutOfResources

    try:
        stage_call(*case, length=128)()
    except OutOfResources:
        return False
    return True


def report(cases):
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")) as pool:
        cases = list(itertools.compress(cases, list(pool.map(fits, cases))))
    for kind, group in itertools.groupby(cases, lambda case: case[:3]):
        times = {case[3]: milliseconds(stage_call(*case, length=2048), torch.device("cuda")) for case in group}
        print(*kind, *(f"{tuple(tiling)} {times[tiling]:.2f} ms;" for tiling in sorted(times, key=times.get)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--heads", nargs="+", choices=HEADS, default=HEADS)
    options = parser.parse_args()
    heads = [(getattr(torch, dtype), int(size)) for dtype, size in (head.split("/") for head in options.heads)]
    report([(stage, *head, tiling) for stage in options.stages for head in heads for tiling in tilings(*head)])
