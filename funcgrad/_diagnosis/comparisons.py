"""Compare `per_sample_grads` and `hvp` with their references, on a model or on one of its modules."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from funcgrad._curvature.hvp import hvp
from funcgrad._curvature.objective import Objective
from funcgrad._curvature.stream import Source
from funcgrad._errors import FallbackWarning, TransformError
from funcgrad._model.batch import Batch
from funcgrad._model.bound import BoundModel
from funcgrad._model.stand_ins import usable
from funcgrad._rules import scope
from funcgrad._runtime import autocast
from funcgrad._runtime.random import RandomState
from funcgrad._samples.rows import per_sample_grads_and_losses
from funcgrad._trees.tree import PyTree
from funcgrad._verify.comparison import Comparison, Trial
from funcgrad._verify.derivatives import Gradient, HessianProduct, random_direction
from funcgrad._verify.reference import Named, Reference, needs_copies
from funcgrad._verify.tolerance import LOSS, Gaps, Tolerance, norms


class Attempt(NamedTuple):
    result: Named | None
    route: str


class Judgement(NamedTuple):
    ok: bool | None
    detail: str


class Subject:
    """A model with its loss, and its reference. Every run draws the same random numbers."""

    def __init__(self, bound: BoundModel, state: RandomState, batch: Batch) -> None:
        self.bound = bound
        self.state = state
        self.device = next(iter(bound.values.values())).device
        self.plain = _reference(bound, state, batch)
        self.dtypes = autocast.dtypes_used(bound.values.values(), self.device)
        self.tolerance = {2: 0.2, 4: 5e-3}.get(min(dtype.itemsize for dtype in self.dtypes), 1e-4)
        """For the findings that compare the model with itself. Models cast to float32, so float64 earns little more."""

    def direction(self, seed: int) -> Named:
        return random_direction(self.bound.values, seed)

    def distance(self, actual: Named, expected: Named) -> float:
        """The largest relative error of a parameter."""
        return Gaps.between(actual.__getitem__, expected, Tolerance.of(self.dtypes, self.device)).largest

    def attempt(self, call: Callable[[], Named]) -> Attempt:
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
        """The per-sample losses, followed by the per-sample gradients."""
        bound = self.bound
        options: dict[str, Any] = {"forward": bound.forward, "params": bound.values, "batch_dim": batch_dim}

        def call() -> Named:
            grads, losses = per_sample_grads_and_losses(
                bound.model, batch, bound.loss, randomness="same", verify=False, **options
            )
            return {LOSS: losses, **grads}

        return self.attempt(call)

    def product(self, batch: Batch, v: Named) -> Attempt:
        f = Objective(Source(self.bound, batch, None, None))
        return self.attempt(lambda: hvp(f, f.params, v, layout="single"))

    def compare_rows(self, grads: Named, samples: list[Batch]) -> Judgement:
        found = []
        for i, sample in enumerate(samples):
            sample_grad = {name: t[i] for name, t in grads.items()}
            found.append(Comparison(self.plain, Trial(sample, Gradient(), sample_grad.__getitem__, None)).gaps())
        worst = max(gaps.largest for gaps in found)
        detail = f"Relative error {worst:.1e} against a plain loop over {len(samples)} samples."
        return Judgement(not any(gaps.too_large for gaps in found), detail)

    def compare_product(self, product: Named, batch: Batch, v: Named) -> Judgement:
        derivative, ours = HessianProduct(v), product.__getitem__
        check = Comparison(self.plain, Trial(batch, derivative, ours, None)).check_product(derivative, ours)
        if check is None:
            return Judgement(None, "The model does not run, or does not fit, in a dtype wide enough for differences.")
        detail = f"Relative error {check.gaps.largest:.1e} against finite differences."
        if check.is_smooth and not check.is_derivative:
            return Judgement(
                False,
                f"{detail} Even plain autograd's gradient is not the derivative of the loss. If that is meant, as in "
                f"a straight-through estimator, differences cannot judge this model.",
            )
        if check.gaps.too_large and not check.is_smooth and math.isfinite(sum(norms(product).values())):
            return Judgement(None, "The gradient jumps at this point, so finite differences are no reference.")
        return Judgement(not check.gaps.too_large, detail)


def _reference(bound: BoundModel, state: RandomState, batch: Batch) -> Reference:
    """With the rules only if stock autograd raises, as it does on a loop that writes in place."""
    copies = needs_copies(bound) or _writes_parameters(bound, state, batch)
    reference = Reference(bound, copies, state, checkpoints=False)
    try:
        reference.gradient(batch)
    except RuntimeError:
        return replace(reference, copies=True, rules=True)
    return reference


def _writes_parameters(bound: BoundModel, state: RandomState, batch: Batch) -> bool:
    """Whether the model may write to its parameters. It runs on substitutes, which raise on a write."""
    params = {name: usable(p, False).detach().requires_grad_() for name, p in bound.values.items()}
    try:
        with (
            state.replayed(),
            scope.fresh(order=1, observers=(scope.Silent(),)),
            torch.enable_grad(),
            bound.borrowed([batch]) as borrowed,
            bound.evaluated(borrowed, params, batch, attached=False, copies=False),
        ):
            return False
    except Exception:
        return True
