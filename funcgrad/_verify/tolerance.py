"""How far two ways of computing a loss and its derivative may be apart, and how far they are."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from funcgrad._runtime.devices import matmul_rounding, rounding, wide_dtype
from funcgrad._runtime.sizes import norms_of

LOSS = ""
"""The name of the loss, which comes first, among tensors that are named after parameters."""

TensorLookup = Callable[[str], Tensor]
"""Gives one tensor of funcgrad's result by its name, so that a whole gradient need not be materialised."""


class Tolerance(NamedTuple):
    eps: float
    """The machine epsilon of the least precise arithmetic."""

    @classmethod
    def of(cls, dtypes: Iterable[torch.dtype], device: torch.device, has_convolutions: bool = False) -> "Tolerance":
        """Convolutions and recurrent layers have a setting of their own for float32, which on CUDA is TF32."""
        roundoff = rounding if has_convolutions else matmul_rounding
        inexact = [dtype for dtype in set(dtypes) if dtype.is_floating_point or dtype.is_complex]
        return cls(max(2 * roundoff(dtype, device) for dtype in inexact))

    @property
    def relative(self) -> float:
        """Two ways of computing one gradient share at least half their digits, less a little."""
        return min(max(3 * math.sqrt(self.eps), 1e-5), 0.2)


def without_padding(found: Tensor, expected: Tensor) -> Tensor:
    """A loop pads the results of small samples with zeros."""
    return found[tuple(map(slice, expected.shape))]


def distances(found: TensorLookup, expected: Mapping[str, Tensor]) -> dict[str, float]:
    """The norm of each difference."""
    differences = (without_padding(found(name), tensor) - tensor for name, tensor in expected.items())
    return dict(zip(expected, norms_of(differences)))


def norms(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    return dict(zip(tensors, norms_of(tensors.values())))


def dot(a: Mapping[str, Tensor], b: Mapping[str, Tensor]) -> float:
    """The inner product, summed over the names in `b`."""
    total = 0.0
    for name, right in b.items():
        wide = wide_dtype(torch.promote_types(a[name].dtype, right.dtype))
        total += float((a[name].to(wide).conj() * right.to(wide)).sum().real)
    return total


@dataclass(frozen=True)
class Discrepancy:
    """By name, how far a result is from its reference."""

    differences: dict[str, float]
    sizes: dict[str, float]
    tolerance: Tolerance
    slack: Mapping[str, float] = field(default_factory=dict)
    """What is allowed beyond the tolerance, because the reference itself is no more certain."""

    @classmethod
    def between(cls, found: TensorLookup, expected: Mapping[str, Tensor], tolerance: Tolerance) -> "Discrepancy":
        return cls(distances(found, expected), norms(expected), tolerance)

    def with_slack(self, more: Mapping[str, float]) -> "Discrepancy":
        """A copy whose slack for each name is the larger of its own and that in `more`."""
        finite = {name: size for name, size in more.items() if math.isfinite(size)}
        return replace(self, slack={name: max(self.slack.get(name, 0), finite.get(name, 0)) for name in self.sizes})

    @functools.cached_property
    def scales(self) -> dict[str, float]:
        """What the difference in the loss, and in each parameter's derivative, is measured against."""
        eps, relative = self.tolerance.eps, self.tolerance.relative
        parts = {name: size for name, size in self.sizes.items() if name != LOSS}
        # A gradient that is zero in exact arithmetic, as that of a key's bias is, has the rounding of the others.
        floor = min(10 * relative, 0.05) * math.hypot(*filter(math.isfinite, parts.values()))
        sizes = {LOSS: self.sizes.get(LOSS, 0.0), **{name: size + floor for name, size in parts.items()}}
        return {name: size + min(10 * eps, 1e-6) / relative for name, size in sizes.items()}

    @property
    def too_large(self) -> list[str]:
        """The names whose difference is more than is allowed. Those whose reference is not finite are skipped."""
        allowed = {name: self.tolerance.relative * self.scales[name] + self.slack.get(name, 0) for name in self.sizes}
        return [name for name, limit in allowed.items() if math.isfinite(limit) and not self.differences[name] <= limit]

    @property
    def largest(self) -> float:
        """The largest relative error."""
        errors = [gap / self.scales[name] for name, gap in self.differences.items() if math.isfinite(self.sizes[name])]
        return math.inf if any(map(math.isnan, errors)) else max(errors, default=0.0)
