"""Time funcgrad and its peers on the large workloads, on a GPU and within a time limit.

    python -m benchmarks.large [WORKLOAD ...]

Each line is printed and appended to the output file as soon as it is measured. Each workload runs in a process of its
own with an even share of the time that is left, so that a crash or a hang costs only the rest of that workload.
"""

import argparse
import gc
import multiprocessing
import statistics
import time
from pathlib import Path

import optree
import torch
from torch import nn

from benchmarks import gradients, large_workloads, machine, measure, operators, reductions

WORKLOADS = "nano", "gpt2", "llama", "llama_lora", "bert", "vit", "resnet", "cifar"
ROUNDS = 5
SECONDS_FOR_ROUNDS = 1.0
COMPARED_ENTRIES = 4096
"""Of each tensor. Whole results of several contenders would not fit beside each other."""


def each_gradient(work):
    params = gradients.trainable(work)
    for x, y in zip(*work.batch):
        yield torch.autograd.grad(work.loss(work.model(x[None]), y[None]), list(params.values()))


def looped_grads(work):
    return lambda: dict(zip(gradients.trainable(work), map(torch.stack, zip(*each_gradient(work)))))


def looped_sum(work):
    def call():
        totals = {name: torch.zeros_like(p, dtype=torch.float32) for name, p in gradients.trainable(work).items()}
        for grads in each_gradient(work):
            weight = (reductions.MAX_NORM / nn.utils.get_total_norm(grads).float()).clamp(max=1)
            for total, grad in zip(totals.values(), grads):
                total.addcmul_(grad, weight)
        return totals

    return call


def vmap_grad(work):
    return gradients.vmap_grad(work, randomness="different")


# The headline jobs come first, and within each job funcgrad does, in case the time runs out.
JOBS_IN_ORDER = {
    "clip": {
        "funcgrad": reductions.our_sum,
        "loop": looped_sum,
        "vmap(grad) and clip": reductions.clipped(vmap_grad),
        "Opacus hooks": reductions.clipped(gradients.opacus_grads),
        "Opacus ghost": reductions.opacus_ghost,
    },
    "hvp": {"funcgrad": gradients.our_hvp, "double backward": gradients.double_backward},
    "grads": {
        "funcgrad": gradients.our_grads,
        "loop": looped_grads,
        "vmap(grad)": vmap_grad,
        "Opacus": gradients.opacus_grads,
    },
    "product": {"funcgrad": operators.our_product, "retained": operators.retained},
}


def some_entries(result):
    flat = [t.detach().flatten() for t in optree.tree_leaves(result)]
    return [t[:: max(1, len(t) // COMPARED_ENTRIES)].cpu().double() for t in flat]


def measured(work, prepare):
    """Seconds for set-up and the first call, seconds for a later call, peak MiB, and part of the result."""
    gc.collect()
    before = machine.used_mib()
    start = time.perf_counter()
    with work.autocast():
        call = prepare(work)
        entries = some_entries(call())
    first = time.perf_counter() - start

    def call_under_autocast():
        with work.autocast():
            call()

    machine.forget_highest()
    times = [measure.seconds_per_call(call_under_autocast)]
    while len(times) < ROUNDS and sum(times) < SECONDS_FOR_ROUNDS:
        times.append(measure.seconds_per_call(call_under_autocast))
    return first, statistics.median(times), machine.highest_mib() - before, entries


def write_line(path, *cells):
    line = f"| {' | '.join(cells)} |"
    print(line, flush=True)
    with path.open("a", encoding="utf-8") as file:
        print(line, file=file)


def write_failure(path, job, contender, reason):
    write_line(path, job, contender, *[""] * 4, reason)


def run_workload(name, work, path):
    has_dropout = any(isinstance(module, nn.Dropout) and module.p for module in work.model.modules())
    jobs = {"backward": {"torch": gradients.backward}, **JOBS_IN_ORDER}
    unit = None
    for job, contenders in jobs.items():
        reference = None
        for contender, prepare in contenders.items():
            try:
                first, seconds, peak, entries = measured(work, prepare)
            except Exception as error:
                write_failure(path, f"{job}/{name}", contender, measure.failure(error))
                continue
            unit = unit or seconds
            gap = "" if reference is None or has_dropout else f"{measure.relative_error(entries, reference):.0e}"
            reference = reference or entries
            figures = f"{seconds * 1e3:.1f}", f"{seconds / unit:.2f}", f"{peak:.0f}", f"{first:.1f}"
            write_line(path, f"{job}/{name}", contender, *figures, gap)


def in_own_process(name, options):
    machine.set_up(options.device, threads=torch.get_num_threads())
    # This is torch's default, which the other benchmarks switch off.
    torch.backends.cudnn.allow_tf32 = True
    torch.manual_seed(0)
    with machine.device:
        work = getattr(large_workloads, name)(**({"samples": options.samples} if options.samples else {}))
    run_workload(name, work, options.out)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=f"some of: {', '.join(WORKLOADS)}")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--samples", type=int, help="instead of each workload's own number")
    parser.add_argument("--out", type=Path, default=Path("large.md"))
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {min(unknown)!r}")
    end = time.monotonic() + 60 * options.minutes
    write_line(options.out, "Job", "Contender", "ms", "Backwards", "Peak MiB", "First call, s", "Gap to the first")
    write_line(options.out, "---", "---", *["--:"] * 5)
    for done, name in enumerate(options.workloads):
        process = multiprocessing.get_context("spawn").Process(target=in_own_process, args=(name, options))
        process.start()
        process.join((end - time.monotonic()) / (len(options.workloads) - done))
        if process.exitcode != 0:
            write_failure(options.out, name, "", "out of time" if process.is_alive() else "the process failed")
        process.kill()
        process.join()


if __name__ == "__main__":
    main()
