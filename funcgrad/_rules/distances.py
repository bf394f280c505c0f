"""Euclidean norms and distances at zero.

The norm has a kink there. Stock forward-over-reverse takes its curvature to be zero, which is wrong for the smooth
`norm(x) ** 2`, and double backward gives NaN. So a norm that has zeros remembers its square, which is used wherever
it is squared. Any other use is refused, if the direction moves it off zero.

The stock backward of a norm also overwrites a tensor that its own tangent needs, so `grad(hessian)` raises. Norms are
then written out, as are the functions that call one inside torch.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from funcgrad._errors import TransformError
from funcgrad._primitives.kernel import BatchedKernel, Tensors, is_inexact
from funcgrad._rules import scope
from funcgrad._rules.autocast import autocast_as
from funcgrad._rules.operands import Dims, Result, count_temporaries, tangent_is_differentiated
from funcgrad._rules.registry import rule
from funcgrad._runtime.devices import wide_dtype
from funcgrad._torch import levels
from funcgrad._trees.tree import PyTree

_LARGEST_DIFFERENCE_TENSOR = 1 << 24
# Beyond this many points, torch itself takes distances from a matrix product.
_FEW_POINTS = 25
# The differences, and what the norm's backward pass makes of them. They are counted before they are made.
_MADE_PER_DIFFERENCE = 3


class _NormWithZeros(NamedTuple):
    square: Tensor
    flat: Tensor
    """The norm, constant where it is zero."""
    version: int


_norms_with_zeros = WeakIdKeyDictionary()


def _refuse_if_moving(direction: Tensor | None, zero: Tensor) -> None:
    if direction is not None and levels.physical((direction != 0) & zero).any():
        raise TransformError(
            "The norm of a vector that is exactly zero has no second derivative. Write (x * x).sum() for its square, "
            "or ((x * x).sum() + eps).sqrt() for a smooth norm."
        )


class _AtKink(BatchedKernel):
    """The identity on x, whose gradient refuses to be differentiated in a direction that moves x where it is zero."""

    def formula(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return (inputs[0].clone(),)

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        return _GradientAtKink()(cotangents[0], *saved)[0], None


class _GradientAtKink(_AtKink):
    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        _refuse_if_moving(cotangents[0], saved[2])
        return cotangents[0], None, None

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        _refuse_if_moving(tangents[1], saved[2])
        return super().jvp(saved, tangents)


def _is_written_out(x: Tensor, p: float) -> bool:
    return p not in (0, 1) and math.isfinite(p) and is_inexact(x) and x.numel() > 0 and tangent_is_differentiated(x)


def _p_norm(x: Tensor, p: float, dim: Dims, keepdim: bool) -> Tensor:
    if not _is_written_out(x, p):
        return torch.linalg.vector_norm(x, p, dim, keepdim)
    count_temporaries(x, 2)
    wide = x.to(wide_dtype(x.dtype))
    powers = (wide * wide.conj()).real if p == 2 else wide.abs() ** p
    total = powers.sum(dim, keepdim)
    zero = total == 0
    return (total.masked_fill(zero, 1) ** (1 / p)).masked_fill(zero, 0).to(x.real.dtype)


def _flat_at_zero(x: Tensor, zero: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    norm = _p_norm(x.masked_fill(zero, 1), 2, dim, keepdim)
    return norm.masked_fill(zero.view(norm.shape), 0)


def _zeros(x: Tensor, dim: Dims) -> Tensor | None:
    """Where the norm is zero, or None if that is nowhere or does not matter."""
    if scope.first_order_only() or not x.is_floating_point() or not (levels.is_wrapped(x) or x.requires_grad):
        return None
    zero = torch.linalg.vector_norm(x.detach(), 2, dim, True) == 0
    return zero if levels.physical(zero).any() else None


@rule(torch.linalg.vector_norm)
@autocast_as("linalg_vector_norm")
def _vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Result:
    if out is not None:
        return NotImplemented
    zero = _zeros(x, dim) if ord == 2 else None
    if zero is None and not _is_written_out(x, ord):
        return NotImplemented
    if dtype is not None:
        x = x.to(dtype)
    if zero is None:
        return _p_norm(x, ord, dim, keepdim)
    count_temporaries(x, 4)
    norm = _flat_at_zero(_AtKink()(x, zero)[0], zero, dim, keepdim)
    square = x.square().sum(dim, keepdim)
    _norms_with_zeros[norm] = _NormWithZeros(square, _flat_at_zero(x, zero, dim, keepdim), levels.version(norm))
    return norm


@rule(torch.linalg.norm)
def _norm(
    input: Tensor, ord: float | str | None = None, dim: Dims = None, keepdim: bool = False, **options: PyTree
) -> Result:
    if dim is None:
        axes = input.ndim
    else:
        axes = len(dim) if isinstance(dim, Sequence) else 1
    if ord is None or (ord, axes) == ("fro", 2):
        return _vector_norm(input, 2, dim, keepdim, **options)
    if axes == 1 and not isinstance(ord, str):
        return _vector_norm(input, ord, dim, keepdim, **options)
    return NotImplemented


@rule(torch.linalg.matrix_norm)
def _matrix_norm(
    input: Tensor, ord: float | str = "fro", dim: Dims = (-2, -1), keepdim: bool = False, **options: PyTree
) -> Result:
    return _norm(input, ord, dim, keepdim, **options)


def _distance(difference: Tensor, p: float, dim: int | None) -> Tensor:
    if p == 0:
        # A count, but one that stays in the graph, as the stock distances do.
        return ((difference != 0) + 0 * difference).sum(dim)
    norm = _vector_norm(difference, p, dim)
    return torch.linalg.vector_norm(difference, p, dim) if norm is NotImplemented else norm


@rule(torch.dist, Tensor.dist)
@autocast_as("dist")
def _dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    return _distance(input - other, p, None)


@rule(torch.cdist)
@autocast_as("cdist")
def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary") -> Result:
    """Its kernel for few points has no second derivative, and a wrong vmap rule for the first."""
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1] or scope.plain_first_order():
        return NotImplemented
    has_many_points = max(x1.shape[-2], x2.shape[-2]) > _FEW_POINTS
    may_use_products = p == 2 and has_many_points and not compute_mode.startswith("donot")
    if not may_use_products or x1.numel() * x2.shape[-2] <= _LARGEST_DIFFERENCE_TENSOR:
        count_temporaries(torch.broadcast_tensors(x1.unsqueeze(-2), x2.unsqueeze(-3))[0], _MADE_PER_DIFFERENCE)
        return _distance(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)
    square = x1.square().sum(-1, keepdim=True) - 2 * x1 @ x2.mT + x2.square().sum(-1).unsqueeze(-2)
    count_temporaries(square, 4)
    zero = square <= 0
    norm = square.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)
    _norms_with_zeros[norm] = _NormWithZeros(square, norm.clone(), levels.version(norm))
    return norm


@rule(torch.pdist)
@autocast_as("pdist")
def _pdist(input: Tensor, p: float = 2) -> Result:
    """It has no second derivative."""
    if input.ndim != 2 or not input.numel() or scope.plain_first_order():
        return NotImplemented
    first, second = torch.triu_indices(len(input), len(input), 1, device=input.device)
    count_temporaries(input[0], len(first) * (2 + _MADE_PER_DIFFERENCE))
    return _distance(input[first] - input[second], p, -1)


@rule(F.pairwise_distance)
def _pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False) -> Result:
    if eps != 0 and not (_is_written_out(x1, p) or _is_written_out(x2, p)):
        return NotImplemented
    return _vector_norm(x1 - x2 + eps, p, -1, keepdim)


@rule(F.cosine_similarity)
@autocast_as("cosine_similarity")
def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Result:
    if not (_is_written_out(x1, 2) or _is_written_out(x2, 2)):
        return NotImplemented
    dtype = torch.result_type(x1, x2)
    first, second = torch.broadcast_tensors(x1.to(dtype), x2.to(dtype))
    first = first / _p_norm(first, 2, dim, True).clamp_min(eps)
    second = second / _p_norm(second, 2, dim, True).clamp_min(eps)
    return (first * second).sum(dim)


@rule(F.normalize)
def _normalize(input: Tensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12, out: Tensor | None = None) -> Result:
    if p != 2 or out is not None:
        return NotImplemented
    zero = _zeros(input, dim)
    if zero is None:
        return NotImplemented
    return input / _flat_at_zero(input, zero, dim, True).clamp_min(eps)


def _recorded_norm(norm: object) -> _NormWithZeros | None:
    """What was recorded for this norm, unless it has been written to since."""
    if not (_norms_with_zeros and isinstance(norm, Tensor)):
        return None
    known = _norms_with_zeros.get(norm)
    return known if known and known.version == levels.version(norm) else None


@rule(torch.pow, Tensor.pow, Tensor.__pow__, torch.square, Tensor.square)
def _power(input: Tensor | float, exponent: Tensor | float = 2, **out: Tensor | None) -> Result:
    known = _recorded_norm(input)
    if known is None or out or not isinstance(exponent, int | float) or exponent < 2:
        return NotImplemented
    if exponent % 2 == 0:
        return known.square ** int(exponent // 2)
    # Above 2, a power of the norm does have zero curvature at zero.
    return known.flat**exponent


@rule(torch.mul, Tensor.mul, torch.multiply, Tensor.multiply)
def _product(input: Tensor | float, other: Tensor | float, **out: Tensor | None) -> Result:
    return _power(input, 2, **out) if input is other else NotImplemented


@rule(torch.clamp, Tensor.clamp, torch.clamp_min, Tensor.clamp_min, torch.clip, Tensor.clip)
def _clamped(input: Tensor, min: object = None, max: PyTree = None, **out: Tensor | None) -> Result:
    known = _recorded_norm(input)
    if known is None or out or not isinstance(min, int | float) or min <= 0:
        return NotImplemented
    return known.flat.clamp(min, max)
