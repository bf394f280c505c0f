"""The verdict on one case, by references that use first-order plain autograd alone."""

import io
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import funcgrad
from tests import references as ref

FAST, FALLBACK, REFUSED = RANKS = "fast", "fallback", "refused"
UNJUDGED = "no reference"
"""Plain torch cannot run the case, or it has no derivative at this point."""


class Case(NamedTuple):
    name: str
    variant: str
    build: Callable
    """Gives a new (model, batch, forward) in float64, the same each time."""
    dtype: torch.dtype = torch.float64
    tolerance: float = 1e-5
    force: Callable | None = None
    """A `forward` that takes a derivative itself."""

    def make(self, dtype=torch.float64):
        torch.manual_seed(0)
        model, batch, forward = self.build()
        return model.to(dtype), tree_map(lambda t: t.to(dtype) if t.is_floating_point() else t, batch), forward


class NoReference(Exception):
    pass


class Widened(TorchDispatchMode):
    """A model's own casts to float32 would drown finite differences."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        wide = {key: torch.float64 if value is torch.float32 else value for key, value in (kwargs or {}).items()}
        return func(*args, **wide)


def moved(case, steps):
    model, batch, forward = case.make()
    with torch.no_grad():
        for name, p in ref.trainable(model).items():
            p += sum(size * v[name].double() for size, v in steps)
    torch.manual_seed(1)
    return model, batch, forward


def true_rows(case):
    rows, batch = [], case.make()[1]
    for i in range(len(tree_leaves(batch)[0])):
        model, _, forward = moved(case, [])
        rows.append(ref.gradient(model, tree_map(lambda t, i=i: t[i : i + 1], batch), forward))
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def true_product(case, v, step=1e-7):
    def gradient(size):
        made = moved(case, [(size, v)])
        with Widened():
            return ref.gradient(*made)

    ahead, here, behind = map(gradient, (step, 0, -step))
    right, left = ({n: (a[n] - b[n]) / step for n in v} for a, b in ((ahead, here), (here, behind)))
    # At a kink the sides differ or are huge, and where the curvature is zero they are only rounding.
    if not ref.relative_error(right, left) < 1e-4 or not 1e-3 < funcgrad.ravel(right).norm() < 0.01 / step:
        raise NoReference
    return {name: (right[name] + left[name]) / 2 for name in v}


def true_curvature(case, u, v):
    """u' H v of the force loss, from its values."""

    def estimate(step, centre):
        corners = [(a * b, [(a * step + centre, u), (b * step + centre, v)]) for a in (1, -1) for b in (1, -1)]
        return sum(sign * case.force(*moved(case, steps)[:2]).detach() for sign, steps in corners) / (2 * step) ** 2

    estimates = [estimate(*where) for where in ((2e-5, 0), (1e-5, 0), (1e-5, 1e-5))]
    if not max(ref.relative_error(other, estimates[0]) for other in estimates[1:]) < 1e-3:
        raise NoReference
    return estimates[0]


def verdict(call, reference, tolerance):
    """A rank, `UNJUDGED`, or a description of the fault."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            expected = reference()
        except Exception:
            return UNJUDGED
        if not all(t.isfinite().all() for t in tree_leaves(expected)):
            return UNJUDGED
        try:
            torch.manual_seed(1)
            result = call()
        except funcgrad.TransformError as error:
            return f"{REFUSED}: {error}"
        except Exception as error:
            return f"ERROR {type(error).__name__}: {error}"
    if not (error := ref.relative_error(tree_map(torch.Tensor.double, result), expected)) < tolerance:
        return f"WRONG by {error:.0e}"
    return next((f"{FALLBACK}: {w.message}" for w in caught if w.category is funcgrad.FallbackWarning), FAST)


def judge(case):
    """By column of the support table, the verdict."""
    model, batch, forward = case.make(case.dtype)
    before, (u, v) = ref.fingerprint(model), (direction(model, seed) for seed in (1, 2))
    f, product = funcgrad.objective(model, batch, forward=forward), []

    def expected():
        product[:] = product or [true_product(case, v)]
        return product[0]

    def reloaded():
        funcgrad.hessian_operator(f).save(file := io.BytesIO())
        return funcgrad.load(io.BytesIO(file.getvalue())) @ v

    def curvature():
        found = funcgrad.hvp(funcgrad.objective(model, batch, forward=case.force), f.params, v)
        return funcgrad.ravel(found) @ funcgrad.ravel(u)

    rows = lambda: funcgrad.per_sample_grads(model, batch, forward=forward, randomness="same")
    verdicts = {
        "Rows": verdict(rows, lambda: true_rows(case), case.tolerance),
        "hvp": verdict(lambda: funcgrad.hvp(f, f.params, v), expected, case.tolerance),
        "Saved operator": verdict(reloaded, expected, case.tolerance),
    }
    if case.force and case.dtype == torch.float64 and product:
        verdicts["Third order"] = verdict(curvature, lambda: true_curvature(case, u, v), 1e-2)
    if repr(ref.fingerprint(model)) != repr(before):
        verdicts["Rows"] = "DAMAGED"
    return verdicts


def direction(model, seed):
    """It leaves padding rows alone: they are constants, which finite differences would move."""
    generator, params = torch.Generator().manual_seed(seed), ref.trainable(model)
    v = {id(p): torch.randn(p.shape, generator=generator).to(p.dtype) for p in params.values()}
    for layer in model.modules():
        if (
            isinstance(layer, nn.Embedding | nn.EmbeddingBag)
            and layer.padding_idx is not None
            and id(layer.weight) in v
        ):
            v[id(layer.weight)][layer.padding_idx] = 0
    return {name: v[id(p)] for name, p in params.items()}


def rank(text):
    return text.partition(":")[0]


def faults(verdicts):
    return {column: text for column, text in verdicts.items() if rank(text) not in (*RANKS, UNJUDGED)}
