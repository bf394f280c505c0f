"""The verdict on one case, by references that use plain autograd alone, and nearly all only its first order."""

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

FAST, FALLBACK, REFUSED, NO_RULE = RANKS = "fast", "fallback", "refused", "torch raises"
UNJUDGED = "no reference"
"""The case has no finite derivative at this point, or none that differences can find."""
REJECTED = "plain torch raises"
"""A fault of the sweep, unless the case says that its inputs may be invalid."""
LOOP = "Gradients in a loop"


class Case(NamedTuple):
    name: str
    variant: str
    build: Callable
    """Gives a new (model, batch, forward) in float64, the same each time."""
    dtype: torch.dtype = torch.float64
    tolerance: float = 1e-5
    force: Callable | None = None
    """A `forward` that takes a derivative itself."""
    plain: Callable | None = None
    """A `forward` for the references, of equal value, where stock autograd cannot be trusted with the case's own."""
    may_be_invalid: bool = False
    stops_gradients: bool = False
    """Differences would see through a stop-gradient, so the reference for products is plain double backward."""
    outputs: Callable | None = None
    """`outputs(model, batch, count, is_plain)` gives `count` numbers for each sample, for the nested transforms."""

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
        # Stock torch ignores lazy conjugates inside a dispatch mode.
        with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Conjugate, False):
            return func(*args, **wide)


def moved(case, steps):
    model, batch, forward = case.make()
    with torch.no_grad():
        for name, p in ref.trainable(model).items():
            p += sum(size * v[name].double() for size, v in steps)
    torch.manual_seed(1)
    return model, batch, case.plain or forward


def true_grads(case):
    grads, batch = [], case.make()[1]
    for i in range(len(tree_leaves(batch)[0])):
        model, _, forward = moved(case, [])
        grads.append(ref.gradient(model, tree_map(lambda t, i=i: t[i : i + 1], batch), forward))
    return {name: torch.stack([one[name] for one in grads]) for name in grads[0]}


def true_product(case, v, step=1e-7):
    if case.stops_gradients:
        model, batch, forward = moved(case, [])
        return ref.double_backward(model, batch, v, forward)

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


def once(reference):
    """It keeps its error too."""
    found = []

    def result():
        if not found:
            try:
                found.append(reference())
            except Exception as error:
                found.append(error)
        if isinstance(found[0], Exception):
            raise found[0]
        return found[0]

    return result


def verdict(call, reference, tolerance, verifies=(False, None)):
    """A rank, `UNJUDGED`, or a description of the fault. `call(verify)` runs for each value, on one model."""
    try:
        expected = reference()
    except NoReference:
        return UNJUDGED
    except Exception as error:
        return f"{REJECTED}: {type(error).__name__}: {error}"
    if not all(t.isfinite().all() for t in tree_leaves(expected)):
        return UNJUDGED
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for verify in verifies:
            try:
                torch.manual_seed(1)
                result = call(verify)
            except funcgrad.TransformError as error:
                return f"{'DISAGREES' if 'something else' in str(error) else REFUSED}: {error}"
            except Exception as error:
                return f"ERROR {type(error).__name__}: {error}"
            if not (error := ref.relative_error(tree_map(torch.Tensor.double, result), expected)) < tolerance:
                return f"WRONG by {error:.0e} with verify={verify}"
    reasons = [str(warning.message) for warning in caught if warning.category is funcgrad.FallbackWarning]
    # The call was right without verification too, so this is a false alarm.
    if alarms := [reason for reason in reasons if "something else" in reason]:
        return f"DISAGREES: {alarms[0]}"
    return f"{FALLBACK}: {reasons[0]}" if reasons else FAST


def judge(case):
    """By column of the support table, the verdict."""
    model, batch, forward = case.make(case.dtype)
    before, (u, v) = ref.fingerprint(model), (direction(model, seed) for seed in (1, 2))
    true = once(lambda: true_grads(case)), once(lambda: true_product(case, v))

    def grads(verify, forward=forward):
        return funcgrad.per_sample_grads(model, batch, forward=forward, randomness="same", verify=verify)

    def product(verify, forward=forward):
        f = funcgrad.objective(model, batch, forward=forward, verify=verify)
        return funcgrad.hvp(f, f.params, v)

    def reloaded(verify):
        funcgrad.hessian_operator(funcgrad.objective(model, batch, forward=forward)).save(file := io.BytesIO())
        return funcgrad.load(io.BytesIO(file.getvalue())) @ v

    def curvature(verify):
        return funcgrad.ravel(product(verify, case.force)) @ funcgrad.ravel(u)

    def without_vmap(model, batch):
        if torch._C._functorch.get_dynamic_layer_stack_depth():
            raise funcgrad.TransformError("The sweep asks for the loop.")
        return forward(model, batch)

    verdicts = {
        "Gradients": verdict(grads, true[0], case.tolerance),
        LOOP: verdict(lambda verify: grads(verify, without_vmap), true[0], case.tolerance, [False]),
        "hvp": verdict(product, true[1], case.tolerance),
        "Saved operator": verdict(reloaded, true[1], case.tolerance, [None]),
    }
    if case.force and case.dtype == torch.float64:
        # Where the loss has a kink, the force has a jump.
        reference = lambda: true[1]() and true_curvature(case, u, v)
        verdicts["Third order"] = verdict(curvature, reference, 1e-2, [False])
    if repr(ref.fingerprint(model)) != repr(before):
        verdicts["Gradients"] = "DAMAGED"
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


def faults(case, verdicts):
    excused = (*RANKS, UNJUDGED, *[REJECTED] * case.may_be_invalid)
    return {column: text for column, text in verdicts.items() if rank(text) not in excused}
