"""The numbers that scale and damp a matrix, where they are tensors that a derivative follows."""

from collections.abc import Sequence
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor

from funcgrad._torch import levels
from funcgrad._torch.levels import has_tangent

Scalar = float | Tensor


def needs_derivative(value: object) -> TypeGuard[Tensor]:
    """Whether autograd or a transform would follow a result that is made from it now."""
    if not isinstance(value, Tensor):
        return False
    return (torch.is_grad_enabled() and levels.is_tracked(value)) or has_tangent(value)


def is_same(a: Scalar, b: Scalar) -> bool:
    """Two tensors of equal value still have different derivatives."""
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return a is b
    return a == b


class Coefficients(NamedTuple):
    """The matrix is `scale` times a fixed one, plus a shift on each parameter's diagonal.

    Shifts that come from the same numbers stay one object, which tells a block that its weight and bias share one.
    """

    scale: Scalar
    shifts: Sequence[Scalar]

    def needs_derivative(self) -> bool:
        return any(map(needs_derivative, (self.scale, *self.shifts)))

    def times(self, factor: Scalar) -> "Coefficients":
        products = {_key(shift): 0.0 if is_same(shift, 0) else shift * factor for shift in self.shifts}
        return Coefficients(self.scale * factor, [products[_key(shift)] for shift in self.shifts])

    def damped(self, amounts: Sequence[Scalar]) -> "Coefficients":
        pairs = list(zip(self.shifts, amounts, strict=True))
        sums = {(_key(shift), _key(amount)): shift + amount for shift, amount in pairs}
        return Coefficients(self.scale, [sums[_key(shift), _key(amount)] for shift, amount in pairs])


def _key(value: Scalar) -> tuple[str, float]:
    return ("tensor", id(value)) if isinstance(value, Tensor) else ("number", value)
