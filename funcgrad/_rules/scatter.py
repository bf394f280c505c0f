"""`index_reduce`, which has no forward mode, and products by index, whose stock derivatives are wrong."""

import functools

import torch
from torch import Tensor

from funcgrad._primitives.segments import SegmentProduct, SegmentSum
from funcgrad._rules import scope
from funcgrad._rules.in_place import through_copy
from funcgrad._rules.operands import Result
from funcgrad._rules.registry import built_in, rule


def _is_needed(input: Tensor) -> bool:
    return input.is_floating_point() and not scope.plain_first_order()


def _scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True, **out: Tensor
) -> Result:
    if reduce != "prod" or out or not _is_needed(input):
        return NotImplemented
    whole, index, src = torch.atleast_1d(input, index, src)
    if not index.numel() or not whole.ndim == index.ndim == src.ndim:
        return NotImplemented
    # The index may cover only a corner of the other two.
    axis = dim % whole.ndim - whole.ndim
    values = src[tuple(map(slice, index.shape))]
    product = SegmentProduct(axis, whole.shape[axis], "prod")(values, index)[0]
    counts = SegmentSum(axis, whole.shape[axis])(torch.ones_like(index), index)[0]
    sides = []
    for full, part in zip(reversed(whole.shape), reversed(product.shape)):
        sides += [0, full - part]
    product = torch.constant_pad_nd(product, sides)
    if include_self:
        product = whole * product
    is_untouched = torch.constant_pad_nd(counts, sides) == 0
    return torch.where(is_untouched, whole, product).view(input.shape)


def _index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True, **out: Tensor
) -> Result:
    whole, source = torch.atleast_1d(input, source)
    if out or not _is_needed(input) or source.ndim != whole.ndim or index.numel() != source.shape[dim]:
        return NotImplemented
    spread = index.long().reshape(-1, *[1] * (whole.ndim - 1 - dim % whole.ndim)).expand(source.shape)
    return built_in(torch.scatter_reduce, whole, dim, spread, source, reduce, include_self=include_self).view_as(input)


for _name, _formula in (("scatter_reduce", _scatter_reduce), ("index_reduce", _index_reduce)):
    rule(getattr(torch, _name), getattr(Tensor, _name))(_formula)
    rule(getattr(Tensor, f"{_name}_"))(functools.partial(through_copy, _formula))
