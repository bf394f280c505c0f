"""Derivatives by plain autograd and finite differences. Nothing here uses funcgrad or torch.func."""

import copy
import math

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map


class Lambda(nn.Module):
    """A module from a function `fn(self, *inputs)` and named parts."""

    def __init__(self, fn, **parts):
        super().__init__()
        self.fn = fn
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.fn(self, *inputs)


def sandwich(middle, width=4):
    """`middle` between two linear layers, with a batch for it."""
    net = Lambda(
        lambda m, x: m.last(m.middle(m.first(x))), first=nn.Linear(3, width), middle=middle, last=nn.Linear(width, 2)
    )
    return net, (torch.randn(5, 3),)


def bowl(model, batch):
    return (model(*batch) - 0.4).square().mean()


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def gradient(model, batch, forward):
    model.zero_grad()
    forward(model, tree_map(torch.clone, batch)).backward()
    grads = {n: torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for n, p in trainable(model).items()}
    model.zero_grad()
    return grads


def loop_grads(model, batch, forward=bowl, fresh=lambda model: model):
    """`fresh` gives the model to run each sample on, for models that change themselves."""
    samples = [tree_map(lambda t, i=i: t[i : i + 1], batch) for i in range(len(tree_leaves(batch)[0]))]
    grads = [gradient(fresh(model), sample, forward) for sample in samples]
    return {name: torch.stack([one[name] for one in grads]) for name in grads[0]}


def direction(params, *lead):
    generator = torch.Generator().manual_seed(7)
    return {n: torch.randn((*lead, *p.shape), generator=generator, dtype=p.dtype) for n, p in params.items()}


def grad_by_name(value, params, **options):
    return dict(zip(params, torch.autograd.grad(value, list(params.values()), materialize_grads=True, **options)))


def double_backward(model, batch, v, forward=bowl):
    params = trainable(model)
    with sdpa_kernel(SDPBackend.MATH):
        grads = grad_by_name(forward(model, batch), params, create_graph=True)
        return grad_by_name(sum((grads[name] * v[name]).sum() for name in params), params)


def differences(model, batch, v, forward=bowl, step=1e-6, fresh=copy.deepcopy):
    sides = []
    for sign in (1, -1):
        moved = fresh(model)
        with torch.no_grad():
            for name, p in trainable(moved).items():
                p += sign * step * v[name]
        sides.append(gradient(moved, batch, forward))
    return {name: (sides[0][name] - sides[1][name]) / (2 * step) for name in v}


def function_differences(f, x, v, step=1e-6):
    """H v for a function of one tensor."""
    ahead, behind = (torch.autograd.grad(f(y := (x + s * v).requires_grad_()), y)[0] for s in (step, -step))
    return (ahead - behind) / (2 * step)


def relative_error(actual, expected):
    """The largest error of any one tensor, relative to its own size.

    A tensor that is under a thousandth of the whole (or of one), such as the gradient of a key's bias, which is zero
    but for rounding, is measured against that thousandth.
    """
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
    pairs = list(zip(tree_leaves(actual), tree_leaves(expected), strict=True))
    assert [(a.shape, a.dtype) for a, _ in pairs] == [(e.shape, e.dtype) for _, e in pairs]
    size = lambda t: t.detach().cpu().to(torch.complex128).norm().item()
    whole = math.hypot(*(size(e) for _, e in pairs))
    floor = 1e-3 * max(whole, 1)
    errors = [size(a.detach().cpu().to(torch.complex128) - e.detach().cpu()) / max(size(e), floor) for a, e in pairs]
    return math.nan if any(map(math.isnan, errors)) else max(errors)


def assert_close(actual, expected, tolerance=1e-10):
    error = relative_error(actual, expected)
    assert error < tolerance, f"relative error {error:.1e}"


def fingerprint(model):
    """Everything about a model that a call must leave alone."""
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
    facts = [
        (name, type(t), t.data_ptr(), t._version, t.requires_grad, t.grad, t.flatten().tolist()) for name, t in tensors
    ]
    return facts, [
        (m.training, sorted(vars(m)), len(m._forward_hooks), len(m._backward_hooks)) for m in model.modules()
    ]
