"""One Hessian product of a GPT-2-sized model in bfloat16, on a GPU."""

import copy

import torch

from benchmarks import gradients, machine, workloads
from benchmarks.attention import by_blocks
from benchmarks.measure import median_seconds, peak_mib, relative_error, require_device

SIZES = (1, 2048), (8, 2048), (1, 8192), (1, 16384)
"""Samples and tokens."""


def workload(samples, length):
    torch.manual_seed(0)
    with machine.device:
        work = workloads.language_model(samples, length, 50257, width=768, heads=12, depth=12)
    return work._replace(model=work.model.bfloat16())


def contenders(samples, length):
    found = {"backward": gradients.backward, "`hvp`": gradients.our_hvp}
    found["`hvp` under `jit`"] = gradients.jitted(gradients.our_hvp)
    if length == 2048:
        found["`hvp`, blocks"] = by_blocks(gradients.our_hvp)
    if samples * length == 2048:
        # On CUDA, stock `jvp(grad)` raises on this model: a linear layer gets a float32 tangent.
        found["Double backward, math attention"] = gradients.double_backward
    return found


def errors(work, calls):
    """Against double backward with the same weights in float32."""
    exact = gradients.double_backward(work._replace(model=copy.deepcopy(work.model).float()))()
    return {name: f"{relative_error(call(), exact):.0e}" for name, call in calls.items() if name != "backward"}


def report(rounds):
    require_device("cuda")
    print("| Samples | Tokens | Contender | ms | Backwards | Peak MiB | Of a backward's | Relative error |")
    print("|--:|--:|---|--:|--:|--:|--:|--:|")
    for samples, length in SIZES:
        work = workload(samples, length)
        calls = {name: prepare(work) for name, prepare in contenders(samples, length).items()}
        remarks = errors(work, calls) if samples * length == 2048 else {}
        seconds = median_seconds(calls, rounds)
        peaks = {name: peak_mib(call) for name, call in calls.items()}
        for name in calls:
            time = f"{seconds[name] * 1e3:.1f} | {seconds[name] / seconds['backward']:.1f}"
            memory = f"{peaks[name]:.0f} | {peaks[name] / peaks['backward']:.1f}"
            print(f"| {samples} | {length} | {name} | {time} | {memory} | {remarks.get(name, '')} |", flush=True)


REPORTS = {"attention/gpt2": report}
