"""funcgrad's two headline calls beside their references, on a model or on one of its modules."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcgrad._curvature.hvp import hvp
from funcgrad._curvature.objective import Objective
from funcgrad._curvature.stream import Source
from funcgrad._diagnosis.plain import Constants, Gradient, Plain
from funcgrad._errors import FallbackWarning, TransformError
from funcgrad._model.batch import Batch
from funcgrad._model.bound import BoundModel
from funcgrad._runtime import autocast
from funcgrad._runtime.random import RandomState
from funcgrad._samples.rows import per_sample_grads
from funcgrad._trees.tree import PyTree

# Relative to each parameter's size. The second is for models with so many kinks that the first crosses one.
_STEPS = (1e-6, 1e-9)


def _norm(tensor: Tensor) -> float:
    return float(tensor.abs().norm(dtype=torch.float64))


def distance(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], floor: float = 0) -> float:
    """The largest relative error of a parameter. One that is tiny beside the whole is measured against that."""
    sizes = {name: _norm(t) for name, t in expected.items()}
    floor = max(floor, 0.01 * math.hypot(*sizes.values()), 1e-30)
    errors = [_norm(actual[name] - t) / max(sizes[name], floor) for name, t in expected.items()]
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def dot(a: Mapping[str, Tensor], b: Mapping[str, Tensor]) -> float:
    return sum(float((a[name].double() * b[name].double()).sum()) for name in a)


def length(a: Mapping[str, Tensor]) -> float:
    return math.hypot(*map(_norm, a.values()))


class Attempt(NamedTuple):
    result: Gradient | None
    route: str


class Comparison(NamedTuple):
    ok: bool | None
    detail: str


class Subject:
    """A model with its loss, and its parameters' directions for `hvp`."""

    def __init__(self, bound: BoundModel, state: RandomState) -> None:
        self.bound = bound
        self.state = state
        self.plain = Plain(bound, state)
        dtypes = autocast.dtypes_used(bound.values.values(), self.plain.first.device)
        # Models cast to float32 inside, so float64 earns little more.
        self.tolerance = {2: 0.2, 4: 5e-3}.get(min(dtype.itemsize for dtype in dtypes), 1e-4)

    def direction(self, seed: int) -> Gradient:
        generator, v = torch.Generator().manual_seed(seed), {}
        for name, p in self.bound.values.items():
            size = max(_norm(p.detach()) / math.sqrt(max(p.numel(), 1)), 0.01)
            v[name] = (size * torch.randn(p.shape, generator=generator, device="cpu")).to(p)
        return v

    def attempt(self, call: Callable[[], Gradient]) -> Attempt:
        self.state.rewind()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                result = call()
            except TransformError as error:
                return Attempt(None, f"refused: {error}")
        reasons = [str(warning.message) for warning in caught if warning.category is FallbackWarning]
        return Attempt(result, f"fallback: {' '.join(reasons)}" if reasons else "fast")

    def rows(self, batch: PyTree, batch_dim: PyTree) -> Attempt:
        bound = self.bound
        options: dict[str, Any] = {"forward": bound.forward, "params": bound.values, "batch_dim": batch_dim}
        return self.attempt(
            lambda: per_sample_grads(bound.model, batch, bound.loss, randomness="same", verify=False, **options)
        )

    def product(self, batch: Batch, v: Gradient) -> Attempt:
        f = Objective(Source(self.bound, batch, None, None))
        return self.attempt(lambda: hvp(f, f.params, v, layout="single"))

    def compare_rows(self, rows: Gradient, samples: list[Batch]) -> Comparison:
        errors = [
            distance({name: t[i] for name, t in rows.items()}, self.plain.gradient(sample)[1], 1e-6)
            for i, sample in enumerate(samples)
        ]
        worst = max(errors)
        allowed = self.tolerance if worst < self.tolerance else self.allowance(samples[errors.index(worst)])
        return Comparison(
            worst < allowed, f"Relative error {worst:.1e} against a plain loop over {len(samples)} samples."
        )

    def allowance(self, batch: Batch) -> float:
        """The tolerance, or more where plain autograd's own rounding is large, as when it flips ReLUs."""
        try:
            # Both run in the same way but for their precision, so that no other difference passes for rounding.
            own, wide = (self.plain.gradient(batch, shift, Constants())[1] for shift in (None, Gradient()))
            rounding = distance(own, wide, 1e-6)
        except (RuntimeError, TypeError, AssertionError):
            return self.tolerance
        return max(self.tolerance, min(10 * rounding, 0.2))

    def compare_product(self, product: Gradient, batch: Batch, v: Gradient) -> Comparison:
        constants = Constants()
        best = math.inf
        is_smooth = False
        is_derivative = False
        try:
            loss, here = self.plain.gradient(batch, {}, constants)
        except (RuntimeError, TypeError, AssertionError) as error:
            return Comparison(None, f"The model does not run in float64: {str(error).partition(chr(10))[0]}")
        floor = 0.01 * length(here) + 1e-6

        def sides(step: float) -> Iterator[tuple[float, Gradient]]:
            for size in (step, -step):
                moved, grads = self.plain.gradient(batch, {n: size * t.double() for n, t in v.items()}, constants)
                yield float(moved - loss) / size, {name: (grads[name] - here[name]) / size for name in here}

        for step in _STEPS:
            slopes, (right, left) = zip(*sides(step))
            central = {name: (right[name] + left[name]) / 2 for name in here}
            best = min(best, *(distance(product, estimate, floor) for estimate in (central, right, left)))
            is_smooth |= distance(right, left, floor) < 0.01
            typical = math.hypot(*(_norm(here[name] * v[name]) for name in here)) + 1e-6 * abs(float(loss))
            is_derivative |= any(
                abs(slope - dot(here, v)) <= 0.01 * typical + 1e-12 for slope in (*slopes, sum(slopes) / 2)
            )
            if best < self.tolerance and is_derivative:
                break
        detail = f"Relative error {best:.1e} against float64 finite differences."
        if is_smooth and not is_derivative:
            return Comparison(
                False,
                f"{detail} Even plain autograd's gradient is not the derivative of the loss. If that is meant, as in "
                f"a straight-through estimator, differences cannot judge this model.",
            )
        if best < self.tolerance or best < self.allowance(batch):
            return Comparison(True, detail)
        if not is_smooth and math.isfinite(length(product)):
            return Comparison(None, "The gradient jumps at this point, so finite differences are no reference.")
        return Comparison(False, detail)
