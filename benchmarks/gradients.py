"""Per-sample gradients and Hessian products: funcgrad and its peers."""

import copy
from unittest import mock

import numpy as np
import torch
from torch.func import functional_call, grad, jvp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

import funcgrad
from benchmarks import machine, workloads
from benchmarks.measure import Job, NotApplicable
from funcgrad._torch import matmul


def trainable(work):
    return {name: p for name, p in work.model.named_parameters() if p.requires_grad}


def detached(work):
    return {name: p.detach() for name, p in trainable(work).items()}


def direction(work, *lead):
    """The same for every contender. It is drawn on the device, since the host takes seconds for a billion numbers."""
    torch.manual_seed(1)
    return {name: torch.randn(*lead, *p.shape, device=p.device).to(p) for name, p in trainable(work).items()}


def pure_loss(work):
    return lambda params, x, y: work.loss(functional_call(work.model, params, (x,)), y)


def backward(work):
    x, y = work.batch
    params = list(trainable(work).values())
    return lambda: torch.autograd.grad(work.loss(work.model(x), y), params)


def default_matmul():
    """funcgrad without its choice of matrix kernel."""
    return mock.patch.object(matmul, "_linear", None)


def with_default_matmul(prepare):
    def prepare_plainly(work):
        if not (machine.is_host() and matmul.is_faster(1 << 30)):
            raise NotApplicable
        with default_matmul():
            return default_matmul()(prepare(work))

    return prepare_plainly


def jitted(prepare):
    """The same call under `jit`. Its tensors are the closure's, which a replay reads anew as it does arguments."""

    def prepare_jitted(work):
        call = funcgrad.jit(prepare(work), work.model)
        for _ in range(2):
            call()
        return call

    return prepare_jitted


def our_grads(work):
    return lambda: funcgrad.per_sample_grads(work.model, work.batch, work.loss)


def our_grads_reusing_memory(work):
    out = our_grads(work)()
    return lambda: funcgrad.per_sample_grads(work.model, work.batch, work.loss, out=out)


def vmap_grad(work, randomness="error"):
    loss = pure_loss(work)
    params = detached(work)
    of_sample = grad(lambda p, x, y: loss(p, x[None], y[None]))
    return lambda: vmap(of_sample, (None, 0, 0), randomness=randomness)(params, *work.batch)


def backward_and_fill(work):
    """The least that per-sample gradients can cost: a backward pass, and touching fresh huge pages of their size."""
    if not machine.is_host():
        raise NotApplicable
    size = len(work.batch[0]) * sum(p.nbytes for p in trainable(work).values())
    gradient = backward(work)

    def call():
        gradient()
        np.empty(size, np.uint8).fill(1)

    return call


def opacus_grads(work):
    from opacus import GradSampleModule

    model = copy.deepcopy(work.model)
    wrapped = GradSampleModule(model.train())
    x, y = work.batch

    def call():
        work.loss(wrapped(x), y).backward()
        grads = {name: p.grad_sample for name, p in model.named_parameters() if p.requires_grad}
        wrapped.zero_grad(set_to_none=True)
        return grads

    return call


def our_hvp(work, lead=(), **options):
    f = funcgrad.objective(work.model, work.batch, work.loss)
    v = direction(work, *lead)
    return lambda: funcgrad.hvp(f, f.params, v, **options)


def jvp_grad(work):
    loss = pure_loss(work)
    params = detached(work)
    v = direction(work)

    def call():
        with sdpa_kernel(SDPBackend.MATH):
            return jvp(grad(lambda p: loss(p, *work.batch)), (params,), (v,))[1]

    return call


def double_backward(work):
    params = list(trainable(work).values())
    v = direction(work)
    x, y = work.batch

    def call():
        with sdpa_kernel(SDPBackend.MATH):
            grads = torch.autograd.grad(work.loss(work.model(x), y), params, create_graph=True)
        return dict(zip(v, torch.autograd.grad(grads, params, list(v.values()))))

    return call


def shrink(work):
    """One sample, and for text 8 tokens of it."""
    is_text = not work.batch[0].is_floating_point()
    return work._replace(batch=tuple(t[:1, :8] if is_text else t[:1] for t in work.batch))


GRADS = {
    "backward": backward,
    "funcgrad": our_grads,
    "funcgrad, jit": jitted(our_grads),
    "funcgrad, out=": our_grads_reusing_memory,
    "funcgrad, default matmul": with_default_matmul(our_grads),
    "backward and fill": backward_and_fill,
    "vmap(grad)": vmap_grad,
    "Opacus": opacus_grads,
}
PRODUCTS = {
    "backward": backward,
    "funcgrad": our_hvp,
    "funcgrad, jit": jitted(our_hvp),
    "funcgrad, default matmul": with_default_matmul(our_hvp),
    "jvp(grad)": jvp_grad,
    "double backward": double_backward,
}


def job(name, contenders):
    """`jit` takes part only where the time is the host's."""
    if name not in ("tiny", "thin"):
        contenders = {key: prepare for key, prepare in contenders.items() if key != "funcgrad, jit"}
    return Job(getattr(workloads, name), contenders, shrink, tolerance=workloads.TOLERANCES.get(name, 1e-4))


NAMES = "tiny", "thin", "mlp", "cnn", "gpt", "lora", "distilgpt2", "resnet50"
JOBS = {
    **{f"grads/{name}": job(name, GRADS) for name in NAMES},
    **{f"hvp/{name}": job(name, PRODUCTS) for name in (*NAMES, "gpt_long", "smollm2_lora")},
}
