"""Compare `per_sample_grads` and `hvp` with their references, on a model or on one of its modules."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from funcgrad._curvature.hvp import hvp
from funcgrad._curvature.objective import Objective
from funcgrad._curvature.stream import ObjectiveSource
from funcgrad._data.batch import Batch
from funcgrad._errors import FallbackWarning, TransformError
from funcgrad._model.bound import BoundModel
from funcgrad._runtime import autocast
from funcgrad._samples.grads import per_sample_grads_and_losses
from funcgrad._state.random import RandomState
from funcgrad._trees.tree import PyTree
from funcgrad._verify.comparison import Comparison, Trial
from funcgrad._verify.derivatives import Gradient, HessianProduct, random_direction
from funcgrad._verify.reference import NamedTensors, Reference
from funcgrad._verify.tolerance import LOSS, Discrepancy, Tolerance, norms


class CallOutcome(NamedTuple):
    result: NamedTensors | None
    route: str


class ComparisonResult(NamedTuple):
    ok: bool | None
    detail: str


class ModelUnderCheck:
    """A model with its loss, and its reference. Every run draws the same random numbers."""

    def __init__(self, bound: BoundModel, random: RandomState, batch: Batch) -> None:
        self.bound = bound
        self.random = random
        self.device = next(iter(bound.values.values())).device
        self.reference = _reference(bound, random, batch)
        self.dtypes = autocast.dtypes_used(bound.values.values(), self.device)
        self.tolerance = {2: 0.2, 4: 5e-3}.get(min(dtype.itemsize for dtype in self.dtypes), 1e-4)
        """For the findings that compare the model with itself. Models cast to float32, so float64 earns little more."""

    def direction(self, seed: int) -> NamedTensors:
        return random_direction(self.bound.values, seed)

    def distance(self, actual: NamedTensors, expected: NamedTensors) -> float:
        """The largest relative error of a parameter."""
        return Discrepancy.between(actual.__getitem__, expected, Tolerance.of(self.dtypes, self.device)).largest

    def outcome_of(self, call: Callable[[], NamedTensors]) -> CallOutcome:
        self.random.rewind()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                result = call()
            except TransformError as error:
                return CallOutcome(None, f"refused: {error}")
        reasons = [str(warning.message) for warning in caught if warning.category is FallbackWarning]
        return CallOutcome(result, f"fallback: {' '.join(reasons)}" if reasons else "fast")

    def per_sample_grads(self, batch: PyTree, batch_dim: PyTree) -> CallOutcome:
        """The per-sample losses, followed by the per-sample gradients."""
        bound = self.bound

        def call() -> NamedTensors:
            grads, losses = per_sample_grads_and_losses(
                bound.model,
                batch,
                bound.loss,
                randomness="same",
                verify=False,
                forward=bound.forward,
                params=bound.values,
                batch_dim=batch_dim,
            )
            return {LOSS: losses, **grads}

        return self.outcome_of(call)

    def product(self, batch: Batch, v: NamedTensors) -> CallOutcome:
        f = Objective(ObjectiveSource(self.bound, batch, None, None))
        return self.outcome_of(lambda: hvp(f, f.params, v, layout="single"))

    def compare_per_sample_grads(self, grads: NamedTensors, samples: list[Batch]) -> ComparisonResult:
        found = []
        overruled = 0
        for i, sample in enumerate(samples):
            sample_grad = {name: t[i] for name, t in grads.items()}
            comparison = Comparison(self.reference, Trial(sample, Gradient(), sample_grad.__getitem__, None))
            gaps = comparison.gaps()
            if comparison.plain_is_wrong:
                overruled += 1
            else:
                found.append(gaps)
        worst = max((gaps.largest for gaps in found), default=0.0)
        details = [f"Relative error {worst:.1e} against a plain loop over {len(found)} samples."] if found else []
        if overruled:
            details.append(
                f"For {overruled} of the samples plain autograd is wrong, and finite differences agree with funcgrad."
            )
        return ComparisonResult(not any(gaps.too_large for gaps in found), " ".join(details))

    def compare_product(self, product: NamedTensors, batch: Batch, v: NamedTensors) -> ComparisonResult:
        derivative = HessianProduct(v)
        ours = product.__getitem__
        check = Comparison(self.reference, Trial(batch, derivative, ours, None)).check_product(derivative, ours)
        if check is None:
            return ComparisonResult(
                None, "The model does not run, or does not fit, in a dtype wide enough for differences."
            )
        detail = f"Relative error {check.gaps.largest:.1e} against finite differences."
        if check.is_smooth and not check.is_derivative:
            return ComparisonResult(
                False,
                f"{detail} Even plain autograd's gradient is not the derivative of the loss. If that is meant, as in "
                f"a straight-through estimator, differences cannot judge this model.",
            )
        if check.gaps.too_large and not check.is_smooth and math.isfinite(sum(norms(product).values())):
            return ComparisonResult(None, "The gradient jumps at this point, so finite differences are no reference.")
        return ComparisonResult(not check.gaps.too_large, detail)


def _reference(bound: BoundModel, random: RandomState, batch: Batch) -> Reference:
    """With the rules only if stock autograd raises, as it does on a loop that writes in place."""
    reference = Reference(bound, _writes_parameters(bound, batch), random, checkpoints=False)
    try:
        reference.gradient(batch)
    except RuntimeError:
        return replace(reference, copies=True, uses_rules=True)
    return reference


def _writes_parameters(bound: BoundModel, batch: Batch) -> bool:
    """Whether the model may write to its parameters. It runs on substitutes, which raise on a write."""
    try:
        bound.dry_run(batch, {}, copies=False)
    except Exception:
        return True
    return False
