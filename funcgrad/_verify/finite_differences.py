"""Finite differences of the reference, in a wide dtype and with its stop-gradients held constant."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from funcgrad._data.batch import Batch
from funcgrad._torch import saved
from funcgrad._verify.derivatives import Derivative, DirectionalDerivatives, Gradient, Product, Slope, rms_by_name
from funcgrad._verify.reference import NamedTensors, Reference, ReferencePass, Variant
from funcgrad._verify.reference_mode import DetachedValues
from funcgrad._verify.tolerance import LOSS, Discrepancy, TensorLookup, Tolerance, distances, dot, norms

# Relative to each variable's entries. The second is for models with so many kinks that the first crosses one.
_STEPS = {torch.float64: (1e-6, 1e-9), torch.float32: (2e-3, 2e-4)}
# The two one-sided differences of a smooth function are within 1% of each other.
_SMOOTH = Tolerance((0.01 / 3) ** 2)
# The rounding of a loss or a gradient, in machine epsilons.
_ROUNDING = 30
# A slope that nothing but differences can check is wrong if it is off by this share of its typical size.
_SLOPE_ERROR = 0.02


Function = Callable[[ReferencePass], Sequence[Tensor]]


class BasePoint(NamedTuple):
    """The point that differences are taken at."""

    values: list[Tensor]
    """The function's values there."""
    entries: dict[str, float]
    """The root mean square of each variable."""

    @classmethod
    def of(cls, function: Function, run: ReferencePass) -> "BasePoint":
        return cls([t.detach() for t in function(run)], rms_by_name(run.variables))


class ProductCheck(NamedTuple):
    """The result of checking a product against finite differences."""

    gaps: Discrepancy
    """The errors against the closest finite-difference estimate."""
    is_smooth: bool
    """Whether the gradient is continuous here. If not, a large gap shows nothing."""
    is_derivative: bool
    """Whether plain autograd's gradient is the derivative of the loss. A straight-through estimator's is not."""
    has_custom_backward: bool


class SlopeCheck(NamedTuple):
    """The result of checking a first derivative against finite differences."""

    ours: float
    expected: float
    agrees: bool
    is_conclusive: bool
    """Whether a difference is an error, and cannot come from a kink, from rounding or from a custom backward."""


@dataclass(frozen=True)
class FiniteDifferences:
    reference: Reference
    batch: Batch
    dtype: torch.dtype
    first_run: DetachedValues | None
    """None to let stop-gradients move with the variables."""

    def running(self, derivative: Derivative, shift: Mapping[str, Tensor]) -> AbstractContextManager[ReferencePass]:
        return derivative.running(self.reference, self.batch, Variant(self.dtype, shift, self.first_run))

    def quotients(
        self, derivative: Derivative, function: Function, start: BasePoint, direction: NamedTensors
    ) -> Iterator[tuple[float, list[Tensor], list[Tensor]]]:
        """For each step, its size and the forward and backward difference quotients of a function of the pass."""
        length = max(size / max(start.entries[name], 0.01) for name, size in rms_by_name(direction).items())

        def quotient(step: float) -> list[Tensor]:
            shift = {name: t.to(torch.promote_types(t.dtype, self.dtype)) * step for name, t in direction.items()}
            with self.running(derivative, shift) as run:
                return [(moved.detach() - t) / step for moved, t in zip(function(run), start.values, strict=True)]

        for step in _STEPS[self.dtype]:
            yield step / length, quotient(step / length), quotient(-step / length)

    def confirm_gradient(self, gradient: Gradient, ours: NamedTensors, plain: NamedTensors) -> bool:
        """Whether finite differences along `ours - plain` give the directional derivative that `ours` predicts."""
        direction = {name: ours[name] - plain[name] for name in ours}
        our_slope, plain_slope = dot(ours, direction), dot(plain, direction)
        if not math.isfinite(our_slope):
            return False
        function = lambda run: [gradient.scalar(run)]
        with self.running(gradient, {}) as run:
            start = BasePoint.of(function, run)
        slopes = self.quotients(gradient, function, start, direction)
        limit = 0.02 * abs(our_slope - plain_slope)
        return any(abs(float(forward + backward) / 2 - our_slope) < limit for _, (forward,), (backward,) in slopes)

    def has_custom_backward(self, run: ReferencePass) -> bool:
        has_functions = any(isinstance(node, BackwardCFunction) for node in saved.nodes_since(0, [run.loss.grad_fn]))
        return has_functions or (self.first_run is not None and self.first_run.has_hooks)

    def check_slope(
        self, derivative: Gradient | DirectionalDerivatives, ours: TensorLookup, tolerance: Tolerance
    ) -> SlopeCheck:
        """For code that plain autograd has no backward pass for."""
        share = max(4 * tolerance.relative, _SLOPE_ERROR)
        function = lambda run: [derivative.scalar(run)]
        with self.running(derivative, {}) as run:
            start = BasePoint.of(function, run)
            slope = derivative.slope(run, ours)
            is_same_function = math.isclose(float(run.loss.detach()), float(ours(LOSS)), rel_tol=share)
            can_refute = is_same_function and self.dtype == torch.float64 and not self.has_custom_backward(run)
        smooth = []
        for step, (forward,), (backward,) in self.quotients(derivative, function, start, slope.direction):
            right, left = float(forward), float(backward)
            noise = _ROUNDING * torch.finfo(self.dtype).eps / step * abs(float(start.values[0]))
            # At a kink, one side is still right.
            closest = min((right + left) / 2, right, left, key=lambda estimate: abs(estimate - slope.value))
            if abs(closest - slope.value) <= share * slope.typical + noise:
                return SlopeCheck(slope.value, closest, agrees=True, is_conclusive=True)
            if abs(right - left) < abs(closest - slope.value) / 10 or math.isnan(slope.value):
                smooth.append(closest)
        return SlopeCheck(slope.value, smooth[0] if smooth else math.nan, False, can_refute and bool(smooth))

    def check_product(self, product: Product, ours: TensorLookup, tolerance: Tolerance) -> ProductCheck:
        vector, eps = product.vector, torch.finfo(self.dtype).eps
        tolerance = max(tolerance, Tolerance(eps))
        function = lambda run: [run.loss, *product.first_order(run)]
        with self.running(product, {}) as run:
            has_custom_backward = self.has_custom_backward(run)
            start = BasePoint.of(function, run)
            loss, gradient = abs(float(start.values[0])), product.pull_back(run, start.values[1:])
        _, slope, typical = Slope.of(gradient, vector)
        size = math.hypot(*norms(gradient).values())
        best: Discrepancy | None = None
        is_smooth = is_derivative = False
        for step, (forward_slope, *forward), (backward_slope, *backward) in self.quotients(
            product, function, start, vector
        ):
            noise = _ROUNDING * eps / step
            errors = [
                abs(float(estimate) - slope)
                for estimate in (forward_slope, backward_slope, (forward_slope + backward_slope) / 2)
            ]
            is_derivative |= min(errors) <= tolerance.relative * typical + noise * loss
            with self.running(product, {}) as run:
                right, left = product.pull_back(run, forward), product.pull_back(run, backward)
            slack = dict.fromkeys(vector, noise * size)
            if not Discrepancy.between(right.__getitem__, left, _SMOOTH).with_slack(slack).too_large:
                is_smooth = True
                slack = {name: noise * size + gap for name, gap in distances(right.__getitem__, left).items()}
            # At a kink, one side is still right.
            for estimate in ({name: (right[name] + left[name]) / 2 for name in vector}, right, left):
                gaps = Discrepancy.between(ours, estimate, tolerance).with_slack(slack)
                best = min(best or gaps, gaps, key=lambda own: (bool(own.too_large), own.largest))
            assert best is not None
            if is_derivative and not best.too_large:
                break
        assert best is not None
        return ProductCheck(best, is_smooth, is_derivative, has_custom_backward)
