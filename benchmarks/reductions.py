"""Clipped sums beside their peers, and the other reductions beside a plain backward."""

import copy
import functools
from dataclasses import replace

import torch
from torch.utils.data import DataLoader, TensorDataset

import funcgrad
from benchmarks import gradients, workloads
from benchmarks.measure import in_fresh_process, median_seconds, peak_mib

MAX_NORM = 0.5


def our_sum(work, **options):
    return lambda: funcgrad.clipped_grad_sum(work.model, work.batch, work.loss, max_norm=MAX_NORM, **options).grads


def clipped(rows_of):
    def prepare(work):
        call = rows_of(work)

        def clip():
            grads = call()
            norms = torch.stack([t.flatten(1).norm(dim=1) for t in grads.values()]).norm(dim=0)
            weights = (MAX_NORM / norms).clamp(max=1)
            return {name: torch.tensordot(weights.to(t.dtype), t, 1) for name, t in grads.items()}

        return clip

    return prepare


def weighted_gradient(model, work, output, norms):
    losses = torch.vmap(lambda o, y: work.loss(o[None], y[None]))(output, work.batch[1])
    params = gradients.trainable(work._replace(model=model))
    return dict(zip(params, torch.autograd.grad(losses @ (MAX_NORM / norms).clamp(max=1), list(params.values()))))


def opacus_ghost(work):
    """The two passes of Opacus's own ghost criterion, which takes only some losses."""
    from opacus.grad_sample import GradSampleModuleFastGradientClipping

    model = copy.deepcopy(work.model).train()
    x, y = work.batch
    wrapped = GradSampleModuleFastGradientClipping(model, max_grad_norm=MAX_NORM, use_ghost_clipping=True)

    def call():
        output = wrapped(x)
        work.loss(output, y).backward(retain_graph=True)
        wrapped.zero_grad(set_to_none=True)
        wrapped.disable_hooks()
        grads = weighted_gradient(model, work, output, wrapped.get_norm_sample())
        wrapped.enable_hooks()
        return grads

    return call


def backpack_norms(work):
    """Its squared norms, then a second backward pass."""
    from backpack import backpack, extend
    from backpack.extensions import BatchL2Grad

    model = extend(copy.deepcopy(work.model))
    x, y = work.batch

    def call():
        output = model(x)
        with backpack(BatchL2Grad(), retain_graph=True):
            work.loss(output, y).backward(retain_graph=True)
        model.zero_grad()
        squares = sum(p.batch_l2 for p in model.parameters() if p.requires_grad)
        return weighted_gradient(model, work, output, len(x) * squares.sqrt())

    return call


def opake_sum(work):
    from opake.dpsgd.clipping import clipped_grad

    loss = gradients.pure_loss(work)
    params = gradients.detached(work)
    clipped_sum, state = clipped_grad(
        lambda params, x, y: loss(params, x[None], y[None]), clipping_norm=MAX_NORM, batch_argnums=(1, 2)
    )
    return lambda: clipped_sum(params, *work.batch, state=state)[0].pytree


CLIPPERS = {
    "backward": gradients.backward,
    "funcgrad": our_sum,
    "funcgrad, jit": gradients.jitted(our_sum),
    "funcgrad, default matmul": gradients.with_default_matmul(our_sum),
    "vmap(grad) and clip": clipped(gradients.vmap_grad),
    "Opacus hooks": clipped(gradients.opacus_grads),
    "Opacus ghost": opacus_ghost,
    "BackPACK": backpack_norms,
    "Opake": opake_sum,
}

JOBS = {
    # Peers add up long norms in float32, which is good to about three digits.
    f"clip/{name}": replace(gradients.job(name, CLIPPERS), tolerance=workloads.TOLERANCES.get(name, 3e-3))
    for name in gradients.NAMES
}
JOBS["clip/distilgpt2"] = replace(JOBS["clip/distilgpt2"], make=lambda: workloads.distilgpt2(samples=16))

REDUCTIONS = {
    "per_sample_norms": lambda work: {},
    "clipped_grad_sum": lambda work: {"max_norm": MAX_NORM},
    "grad_moments": lambda work: {},
    "grad_dots": lambda work: {"direction": gradients.direction(work)},
    "projected_grads": lambda work: {"dim": 1024},
    "grad_gram": lambda work: {},
}


def streamed(work, name, batches):
    copies = [torch.cat([t] * batches) for t in work.batch]
    loader = DataLoader(TensorDataset(*copies), len(work.batch[0]))
    return functools.partial(getattr(funcgrad, name), work.model, loader, work.loss, **REDUCTIONS[name](work))


def peak(workload, name, batches):
    work = getattr(workloads, workload)()
    streamed(gradients.shrink(work), name, 2)()
    return f"{peak_mib(streamed(work, name, batches)):.0f}"


def report(rounds):
    print("| Workload | Reduction | Backwards, 1 batch | 10 batches | Peak MiB, 1 batch | 10 batches |")
    print("|---|---|--:|--:|--:|--:|")
    for workload in ("mlp", "cnn", "gpt"):
        work = getattr(workloads, workload)()
        calls = {(name, n): streamed(work, name, n) for name in REDUCTIONS for n in (1, 10)}
        seconds = median_seconds({"unit": gradients.backward(work), **calls}, min(rounds, 3))
        for name in REDUCTIONS:
            times = [f"{seconds[name, n] / seconds['unit']:.1f}" for n in (1, 10)]
            peaks = [in_fresh_process(peak, workload, name, n) for n in (1, 10)]
            print(f"| {' | '.join([workload, name, *times, *peaks])} |", flush=True)


REPORTS = {"reductions": report}
