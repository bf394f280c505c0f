"""Calls whose stock derivatives break when a tangent is itself differentiated, as in `grad(hessian)`.

The backward of most of them overwrites a tensor that its own tangent needs, which raises.
"""

import functools
from types import NotImplementedType

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._rules import scope
from funcgrad._rules.autocast import autocast_as
from funcgrad._rules.in_place import through_copy
from funcgrad._rules.operands import Result, in_forward_mode, tangent_is_differentiated
from funcgrad._rules.registry import built_in, rule
from funcgrad._torch import levels
from funcgrad._trees.tree import PyTree


def _root(variance: Tensor) -> Tensor:
    """As in stock torch, its slope at zero is zero."""
    is_zero = variance == 0
    return variance.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)


@rule(torch.std, Tensor.std)
def _std(input: Tensor, *args: PyTree, **kwargs: PyTree) -> Result:
    if "out" in kwargs or not tangent_is_differentiated(input):
        return NotImplemented
    return _root(torch.var(input, *args, **kwargs))


@rule(torch.std_mean)
def _std_mean(input: Tensor, *args: PyTree, **kwargs: PyTree) -> tuple[Tensor, Tensor] | NotImplementedType:
    if not tangent_is_differentiated(input):
        return NotImplemented
    variance, mean = torch.var_mean(input, *args, **kwargs)
    return _root(variance), mean


@rule(torch.copysign, Tensor.copysign)
def _copysign(input: Tensor, other: Tensor | float, **out: Tensor | None) -> Result:
    if out or not (input.is_floating_point() and tangent_is_differentiated(input)):
        return NotImplemented
    return input.abs() * torch.ones_like(input).copysign(other).detach()


@rule(F.glu)
def _glu(input: Tensor, dim: int = -1) -> Result:
    """Its tangent is a kernel without derivatives."""
    if not tangent_is_differentiated(input) or not input.ndim or input.shape[dim] % 2:
        return NotImplemented
    values, gates = input.chunk(2, dim)
    return values * gates.sigmoid()


@rule(torch.sgn, Tensor.sgn)
def _sgn(input: Tensor, **out: Tensor | None) -> Result:
    if out or not (input.is_complex() and tangent_is_differentiated(input)):
        return NotImplemented
    is_zero = input == 0
    nonzero = input.masked_fill(is_zero, 1)
    return (nonzero * (nonzero * nonzero.conj()).real.rsqrt()).masked_fill(is_zero, 0)


@rule(torch.renorm, Tensor.renorm)
def _renorm(input: Tensor, p: float, dim: int, maxnorm: float, **out: Tensor | None) -> Result:
    if out or input.ndim < 2 or not tangent_is_differentiated(input):
        return NotImplemented
    others = [axis for axis in range(input.ndim) if axis != dim % input.ndim]
    norm = built_in(torch.linalg.vector_norm, input, p, others, True)
    is_short = norm <= maxnorm
    # The constant is that of torch's kernel.
    return input * (maxnorm / (norm.masked_fill(is_short, 1) + 1e-7)).masked_fill(is_short, 1)


@rule(torch.triplet_margin_loss)
@autocast_as("triplet_margin_loss")
def _triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: int = 1,
) -> Result:
    if not any(map(tangent_is_differentiated, (anchor, positive, negative))):
        return NotImplemented
    return F.triplet_margin_with_distance_loss(
        anchor,
        positive,
        negative,
        distance_function=lambda x1, x2: built_in(F.pairwise_distance, x1, x2, p, eps),
        margin=margin,
        swap=swap,
        reduction=("none", "mean", "sum")[reduction],
    )


def _running_products(factors: Tensor) -> Tensor:
    """`cumprod` over the first axis, by doubling. It divides by nothing, so zeros are no special case."""
    shift = 1
    while shift < len(factors):
        factors = torch.cat([factors[:shift], factors[shift:] * factors[:-shift]])
        shift *= 2
    return factors


def _has_zeros_at_higher_order(input: Tensor) -> bool:
    return tangent_is_differentiated(input) and bool((levels.physical(input) == 0).any())


@rule(torch.cumprod, Tensor.cumprod)
@autocast_as("cumprod")
def _cumprod(input: Tensor, dim: int, *, dtype: torch.dtype | None = None, **out: Tensor | None) -> Result:
    """The derivative of its tangent is wrong at zeros. Under vmap, its tangent can raise."""
    if out or not (input.is_floating_point() or input.is_complex()) or not input.numel():
        return NotImplemented
    if not (_has_zeros_at_higher_order(input) or (in_forward_mode() and levels.is_batched(input))):
        return NotImplemented
    factors = torch.atleast_1d(input).to(dtype or input.dtype).movedim(dim, 0)
    return _running_products(factors).movedim(0, dim).reshape(input.shape).clone()


rule(Tensor.cumprod_)(functools.partial(through_copy, _cumprod))


@rule(torch.prod, Tensor.prod)
@autocast_as("prod")
def _prod(
    input: Tensor,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    **out: Tensor | None,
) -> Result:
    """The derivative of its curvature is NaN at zeros."""
    if out or not (input.is_floating_point() or input.is_complex()) or not _has_zeros_at_higher_order(input):
        return NotImplemented
    input = input.to(dtype or input.dtype)
    if dim is None or input.ndim == 0:
        return _running_products(input.flatten())[-1].clone()
    product = _running_products(input.movedim(dim, 0))[-1].clone()
    return product.unsqueeze(dim) if keepdim else product


@rule(torch.linalg.householder_product, torch.orgqr, Tensor.orgqr)
def _householder_product(input: Tensor, tau: Tensor, **out: Tensor | None) -> Result:
    """Its third derivatives are silently wrong. Q = H_1 ... H_k, with H_i = I - tau_i v_i v_i'."""
    if out or not (scope.known_order() > 2 or tangent_is_differentiated(input) or tangent_is_differentiated(tau)):
        return NotImplemented
    if input.ndim < 2 or tau.shape[:-1] != input.shape[:-2]:
        return NotImplemented
    if not 0 < tau.shape[-1] <= input.shape[-1] <= input.shape[-2]:
        return NotImplemented
    Q = torch.eye(*input.shape[-2:], dtype=input.dtype, device=input.device)
    vectors = input.tril(-1) + Q
    for i in reversed(range(tau.shape[-1])):
        v = vectors[..., i, None]
        Q = Q - tau[..., i, None, None] * v * (v.mH @ Q)
    return Q
