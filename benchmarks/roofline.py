"""Estimate times on an H100, and count peak memory, from a dry run on the stand-in device.

    python -m benchmarks.roofline [WORKLOAD ...]

Each kernel costs the larger of its arithmetic and its bytes at the chip's rates. Attention and the host's time are
left out, and so are Triton kernels: what runs in their place is counted.
"""

import argparse
import collections
import contextlib
from unittest import mock

import torch
import torch.nn.functional as F

import funcgrad
from benchmarks import gradients, large_workloads, machine, reductions
from funcgrad._engine import budget
from funcgrad._engine.batch_losses import BatchLossCheck

BYTES_PER_SECOND = 2.5e12
MULTIPLICATIONS_PER_SECOND = {2: 325e12, 4: 25e12, 8: 25e12}
"""By the operands' item size, with TF32 off."""
LAUNCH_SECONDS = 2e-6
DEVICE_BYTES = 78 << 30

_WRITE_ONLY = ("fill_", "zero_")
_READ_WHAT_THEY_WRITE = ("index_select", "gather", "index", "nll_loss_forward")


def seconds_of(launch):
    operands = launch.operands
    if launch.name in _WRITE_ONLY:
        operands = []
    if launch.name in _READ_WHAT_THEY_WRITE:
        operands = launch.results
    traffic = sum(layout.nbytes for layout in (*operands, *launch.results)) / BYTES_PER_SECOND
    arithmetic = 0
    if launch.multiplications:
        arithmetic = launch.multiplications / MULTIPLICATIONS_PER_SECOND[operands[-1].item_size]
    return max(traffic, arithmetic, LAUNCH_SECONDS)


def kind_of(launch):
    return f"{8 * launch.operands[-1].item_size}-bit products" if launch.multiplications else launch.name


def our_hvp(work):
    v = {name: torch.empty_like(p) for name, p in gradients.trainable(work).items()}

    def call():
        f = funcgrad.objective(work.model, work.batch, work.loss, verify=False)
        return funcgrad.hvp(f, f.params, v)

    return call


CALLS = {
    "backward": gradients.backward,
    "clipped_grad_sum": lambda work: reductions.our_sum(work, verify=False),
    "hvp": our_hvp,
}


def _without_attention(query, key, value, *_, **__):
    return query + (key + value).repeat_interleave(query.shape[-3] // key.shape[-3], -3)


@contextlib.contextmanager
def dry_run():
    """On a device with an H100's memory."""
    from tests import standin

    with (
        standin.dry_run(),
        mock.patch.object(F, "scaled_dot_product_attention", _without_attention),
        mock.patch.object(budget, "free_bytes", lambda device: DEVICE_BYTES - torch.standin.memory_allocated()),
        mock.patch.object(budget, "SHARE_OF_HOST_MEMORY", budget.SHARE_OF_OWN_MEMORY),
        # The losses of a dry run are all alike, which would look like a loss that ignores its sample.
        mock.patch.object(BatchLossCheck, "add"),
    ):
        yield


def built(workload, **sizes):
    """The workload on the stand-in, with placeholders for its weights."""
    with torch.device("meta"):
        work = workload(**sizes)
    batch = tuple(torch.zeros_like(t, device="cpu").to(machine.device) for t in work.batch)
    model = work.model.to_empty(device=machine.device)
    for module in model.modules():
        if hasattr(module, "tie_weights"):
            module.tie_weights()
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.detach().fill_(tensor.is_floating_point())
    return work._replace(model=model, batch=batch)


def counted(work, prepare):
    """Milliseconds by kind of kernel, and the peak in GiB."""
    from tests import standin

    call = prepare(work)
    launches = []
    with work.autocast():
        cost = standin.cost_of(lambda: launches.extend(standin.journal(call)))
    milliseconds = collections.Counter()
    for launch in launches:
        milliseconds[kind_of(launch)] += 1e3 * seconds_of(launch)
    return milliseconds, cost.peak_bytes / 2**30


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.roofline", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["nano", "gpt2", "llama", "llama_lora", "vit", "bert"])
    parser.add_argument("--calls", nargs="+", default=list(CALLS)[1:], choices=list(CALLS)[1:])
    parser.add_argument("--samples", type=int, help="instead of the workload's own number")
    options = parser.parse_args()
    machine.set_up("standin", threads=1)
    sizes = {} if options.samples is None else {"samples": options.samples}
    print("| Workload | Call | ms | Backwards | Peak GiB | Largest parts, ms |\n|---|---|--:|--:|--:|---|")
    with dry_run():
        for name in options.workloads:
            work = built(getattr(large_workloads, name), **sizes)
            unit = None
            for call in ("backward", *options.calls):
                milliseconds, peak = counted(work, CALLS[call])
                total = milliseconds.total()
                unit = unit or total
                parts = ", ".join(f"{kind} {time:.1f}" for kind, time in milliseconds.most_common(8))
                print(f"| `{name}` | {call} | {total:.1f} | {total / unit:.2f} | {peak:.1f} | {parts} |", flush=True)


if __name__ == "__main__":
    main()
