"""Time and peak memory against batch size, sequence length and columns, out to ten times the usual size."""

from pathlib import Path

import torch

from benchmarks import gradients, machine, reductions, workloads
from benchmarks.measure import in_fresh_process, median_seconds, peak_mib

PICTURE = Path(__file__).parent.parent / "docs" / "curves.png"


def stacked_jvp_grad(work, columns):
    loss = gradients.pure_loss(work)
    params = gradients.detached(work)
    v = gradients.direction(work, columns)
    gradient = torch.func.grad(lambda p: loss(p, *work.batch))
    return lambda: torch.vmap(lambda v: torch.func.jvp(gradient, (params,), (v,))[1])(v)


def with_columns(prepare):
    return lambda size: prepare(workloads.mlp(), size)


def on(build, prepare):
    return lambda size: prepare(build(size))


def by_samples(size):
    return workloads.gpt(samples=size)


def by_length(size):
    return workloads.gpt(samples=4, length=size)


CURVES = {
    "clipped sum on gpt: samples": (
        (16, 48, 160),
        {
            "funcgrad": on(by_samples, reductions.our_sum),
            "vmap(grad) and clip": on(by_samples, reductions.clipped(gradients.vmap_grad)),
            "backward": on(by_samples, gradients.backward),
        },
    ),
    "hvp on gpt, 4 samples: length": (
        (64, 192, 640),
        {
            "funcgrad": on(by_length, gradients.our_hvp),
            "double backward": on(by_length, gradients.double_backward),
            "backward": on(by_length, gradients.backward),
        },
    ),
    "hvp on mlp: columns": (
        (8, 24, 80),
        {
            "funcgrad": with_columns(lambda work, columns: gradients.our_hvp(work, (columns,))),
            "vmap(jvp(grad))": with_columns(stacked_jvp_grad),
        },
    ),
}


def peak(title, contender, size):
    prepare = CURVES[title][1][contender]
    prepare(2)()
    return peak_mib(prepare(size))


def report(rounds):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(2, len(CURVES), figsize=(11, 6), sharex="col", layout="constrained")
    print("| Curve | Size | Contender | ms | Peak MiB |\n|---|--:|---|--:|--:|")
    for (title, (sizes, contenders)), (above, below) in zip(CURVES.items(), axes.T):
        seconds = [median_seconds({name: prepare(size) for name, prepare in contenders.items()}, 3) for size in sizes]
        for name in contenders:
            times = [each[name] * 1e3 for each in seconds]
            peaks = [in_fresh_process(peak, title, name, size) for size in sizes]
            above.loglog(sizes, times, "o-", label=name)
            below.loglog(sizes, peaks, "o-")
            for size, ms, mib in zip(sizes, times, peaks):
                print(f"| {title} | {size} | {name} | {ms:.0f} | {mib:.0f} |", flush=True)
        job, axis = title.split(": ")
        above.set(title=job, ylabel="ms")
        above.legend()
        below.set(xlabel=axis, ylabel="peak MiB")
        below.set_xticks(sizes, map(str, sizes))
        below.set_xticks([], minor=True)
    if machine.is_host():
        figure.savefig(PICTURE, dpi=80)


REPORTS = {"curves": report}
