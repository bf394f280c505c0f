"""Finite differences of the reference, in a wide dtype and with its stop-gradients held constant."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from funcgrad._model.batch import Batch
from funcgrad._torch import saved
from funcgrad._verify.adjustments import FirstRun
from funcgrad._verify.derivatives import Derivative, Gradient, Product, typical_entries
from funcgrad._verify.reference import Named, PlainPass, Reference, Variant
from funcgrad._verify.tolerance import Found, Gaps, Tolerance, distances, dot, norms

# Relative to each variable's entries. The second is for models with so many kinks that the first crosses one.
_STEPS = {torch.float64: (1e-6, 1e-9), torch.float32: (2e-3, 2e-4)}
# The two one-sided differences of a smooth function are within 1% of each other.
_SMOOTH = Tolerance((0.01 / 3) ** 2)
# The rounding of a loss or a gradient, in machine epsilons.
_ROUNDING = 30


Function = Callable[[PlainPass], Sequence[Tensor]]


class BasePoint(NamedTuple):
    """The point that differences are taken at."""

    values: list[Tensor]
    """The function's values there."""
    entries: dict[str, float]
    """The root mean square of each variable."""

    @classmethod
    def of(cls, function: Function, run: PlainPass) -> "BasePoint":
        return cls([t.detach() for t in function(run)], typical_entries(run.variables))


class ProductCheck(NamedTuple):
    """The result of checking a product against finite differences."""

    gaps: Gaps
    """The errors against the closest finite-difference estimate."""
    is_smooth: bool
    """Whether the gradient is continuous here. If not, a large gap shows nothing."""
    is_derivative: bool
    """Whether plain autograd's gradient is the derivative of the loss. A straight-through estimator's is not."""
    has_custom_backward: bool


@dataclass(frozen=True)
class Differences:
    reference: Reference
    batch: Batch
    dtype: torch.dtype
    first_run: FirstRun | None
    """None to let stop-gradients move with the variables."""

    def running(self, derivative: Derivative, shift: Mapping[str, Tensor]) -> AbstractContextManager[PlainPass]:
        return derivative.running(self.reference, self.batch, Variant(self.dtype, shift, self.first_run))

    def quotients(
        self, derivative: Derivative, function: Function, start: BasePoint, direction: Named
    ) -> Iterator[tuple[float, list[Tensor], list[Tensor]]]:
        """For each step, its size and the forward and backward difference quotients of a function of the pass."""
        length = max(size / max(start.entries[name], 0.01) for name, size in typical_entries(direction).items())

        def quotient(step: float) -> list[Tensor]:
            shift = {name: t.to(torch.promote_types(t.dtype, self.dtype)) * step for name, t in direction.items()}
            with self.running(derivative, shift) as run:
                return [(moved.detach() - t) / step for moved, t in zip(function(run), start.values, strict=True)]

        for step in _STEPS[self.dtype]:
            yield step / length, quotient(step / length), quotient(-step / length)

    def confirm_gradient(self, gradient: Gradient, ours: Named, plain: Named) -> bool:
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

    def check_product(self, product: Product, ours: Found, tolerance: Tolerance) -> ProductCheck:
        vector, eps = product.vector, torch.finfo(self.dtype).eps
        tolerance = max(tolerance, Tolerance(eps))
        function = lambda run: [run.loss, *product.first_order(run)]
        with self.running(product, {}) as run:
            nodes = saved.nodes_since(0, [run.loss.grad_fn])
            has_functions = any(isinstance(node, BackwardCFunction) for node in nodes)
            start = BasePoint.of(function, run)
            loss, gradient = abs(float(start.values[0])), product.pulled_back(run, start.values[1:])
        has_custom_backward = has_functions or (self.first_run is not None and self.first_run.has_hooks)
        slope, size = dot(gradient, vector), math.hypot(*norms(gradient).values())
        # The typical size of the slope, which its terms may have cancelled.
        typical = abs(slope) + math.hypot(*norms({name: gradient[name] * v for name, v in vector.items()}).values())
        best: Gaps | None = None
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
                right, left = product.pulled_back(run, forward), product.pulled_back(run, backward)
            slack = dict.fromkeys(vector, noise * size)
            if not Gaps.between(right.__getitem__, left, _SMOOTH).with_slack(slack).too_large:
                is_smooth = True
                slack = {name: noise * size + gap for name, gap in distances(right.__getitem__, left).items()}
            # At a kink, one side is still right.
            for estimate in ({name: (right[name] + left[name]) / 2 for name in vector}, right, left):
                gaps = Gaps.between(ours, estimate, tolerance).with_slack(slack)
                best = min(best or gaps, gaps, key=lambda own: (bool(own.too_large), own.largest))
            assert best is not None
            if is_derivative and not best.too_large:
                break
        assert best is not None
        return ProductCheck(best, is_smooth, is_derivative, has_custom_backward)
