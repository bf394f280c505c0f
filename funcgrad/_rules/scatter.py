"""`index_reduce`, which has no forward mode, and products by index, whose stock derivatives are wrong."""

import functools
from typing import Any

import torch
from torch import Tensor

from funcgrad._primitives.segments import Product, Sum
from funcgrad._rules import scope
from funcgrad._rules.in_place import through_copy
from funcgrad._rules.registry import built_in, rule


def _is_needed(input: Tensor) -> bool:
    return input.is_floating_point() and not scope.plain_first_order()


def _scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True, **options: Any
) -> Any:
    if reduce != "prod" or options or not _is_needed(input):
        return NotImplemented
    whole, index, src = torch.atleast_1d(input, index, src)
    if not index.numel() or not whole.ndim == index.ndim == src.ndim:
        return NotImplemented
    # The index may cover only a corner of the other two.
    axis = dim % whole.ndim - whole.ndim
    values, size = src[tuple(map(slice, index.shape))], whole.shape[axis]
    product, counts = Product(axis, size, "prod")(values, index)[0], Sum(axis, size)(torch.ones_like(index), index)[0]
    sides = [side for full, part in zip(whole.shape[::-1], product.shape[::-1]) for side in (0, full - part)]
    product, counts = (torch.constant_pad_nd(t, sides) for t in (product, counts))
    return torch.where(counts == 0, whole, whole * product if include_self else product).view(input.shape)


def _index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True, **options: Any
) -> Any:
    whole, source = torch.atleast_1d(input, source)
    if options or not _is_needed(input) or source.ndim != whole.ndim or index.numel() != source.shape[dim]:
        return NotImplemented
    spread = index.long().reshape(-1, *[1] * (whole.ndim - 1 - dim % whole.ndim)).expand(source.shape)
    return built_in(torch.scatter_reduce, whole, dim, spread, source, reduce, include_self=include_self).view_as(input)


for _name, _formula in (("scatter_reduce", _scatter_reduce), ("index_reduce", _index_reduce)):
    rule(getattr(torch, _name), getattr(Tensor, _name))(_formula)
    rule(getattr(Tensor, f"{_name}_"))(functools.partial(through_copy, _formula))
