"""Picking entries under `vmap`, which has no rule where the values of a mask decide a shape."""

import functools
from collections.abc import Callable, Sequence
from types import NotImplementedType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._errors import TransformError
from funcgrad._rules.in_place import through_copy
from funcgrad._rules.operands import Result, in_forward_mode
from funcgrad._rules.registry import rule
from funcgrad._torch import levels
from funcgrad._trees.tree import PyTree

Index = Any
"""What may stand between brackets: a number, a slice, a tensor, a list, None, `...`, or a tuple of those."""


def _is_batched_mask(index: object) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool and index.ndim > 0 and levels.is_batched(index)


def _true_indices(mask: Tensor) -> tuple[Tensor, ...]:
    """`nonzero(as_tuple=True)`, if all samples have the same number of True entries."""
    count = levels.common_value(mask.sum())
    if count is None:
        raise TransformError(
            "A mask picks a different number of entries in each sample, so under vmap the result has no one shape. "
            "Keep the shape with torch.where(mask, x, 0), or by multiplying with the mask."
        )
    flat = (~mask).flatten().argsort(stable=True)[: int(count)]
    places = []
    for size in reversed(mask.shape):
        places.append(flat % max(size, 1))
        flat = flat // max(size, 1)
    return tuple(reversed(places))


def _axes_taken(part: Index) -> int:
    """How many axes one part of an index stands for. An ellipsis takes the rest."""
    if part is None or part is ...:
        return 0
    if isinstance(part, slice):
        return 1
    values = torch.as_tensor(part)
    return values.ndim if values.dtype in (torch.bool, torch.uint8) else 1


def _as_integers(tensor: Tensor, index: tuple[Index, ...]) -> tuple[Index, ...] | None:
    """The index with integer tensors instead of masks. None if a mask does not fit, so that stock torch raises."""
    in_ellipsis = tensor.ndim - sum(map(_axes_taken, index))
    result: list[Index] = []
    axis = 0
    for part in index:
        if not _is_batched_mask(part):
            result.append(part)
        elif tensor.shape[axis : axis + part.ndim] == part.shape:
            result.extend(_true_indices(part))
        else:
            return None
        axis += in_ellipsis if part is ... else _axes_taken(part)
    return tuple(result)


@rule(Tensor.__getitem__)
def _read(tensor: Tensor, index: Index) -> Result:
    parts = index if type(index) is tuple else (index,)
    if any(map(_is_batched_mask, parts)) and (places := _as_integers(tensor, parts)) is not None:
        return tensor[places]
    if any(map(_is_batched_integer, parts)):
        return _read_at_integers(tensor, parts)
    return NotImplemented


def _is_batched_integer(part: Index) -> bool:
    if not isinstance(part, Tensor) or part.ndim or part.dtype not in (torch.int32, torch.int64):
        return False
    return levels.is_batched(part)


def _read_at_integers(tensor: Tensor, parts: tuple[Index, ...]) -> Result:
    """torch 2.9 reads an index that has no axes into Python, which raises if vmap has batched it."""
    in_ellipsis = tensor.ndim - sum(map(_axes_taken, parts))
    if in_ellipsis < 0:
        return NotImplemented
    integers: dict[int, Tensor] = {}
    axis = 0
    for part in parts:
        if _is_batched_integer(part):
            integers[axis] = part
        axis += in_ellipsis if part is ... else _axes_taken(part)
    # As with Python's integers, their axes are gone before the other parts apply.
    in_front = tensor.movedim(list(integers), list(range(len(integers))))
    picked = torch.ops.aten.index.Tensor(in_front, list(integers.values()))
    return picked[tuple(part for part in parts if not _is_batched_integer(part))]


@rule(Tensor.__setitem__)
def _write(tensor: Tensor, index: Index, value: Tensor | complex) -> NotImplementedType | None:
    parts = index if type(index) is tuple else (index,)
    if not any(map(_is_batched_mask, parts)):
        return NotImplemented
    value = torch.as_tensor(value, dtype=tensor.dtype, device=tensor.device)
    mask = parts[0]
    if len(parts) == 1 and tensor.shape[: mask.ndim] == mask.shape and value.ndim <= tensor.ndim - mask.ndim:
        # Each selected entry gets the same value, so their number does not matter.
        spread = mask.reshape(*mask.shape, *[1] * (tensor.ndim - mask.ndim))
        tensor.copy_(torch.where(spread, value, tensor))
        return None
    places = _as_integers(tensor, parts)
    if places is None:
        return NotImplemented
    tensor[places] = value
    return None


@rule(torch.nonzero, Tensor.nonzero, torch.argwhere, Tensor.argwhere)
def _nonzero(input: Tensor, *, as_tuple: bool = False, out: Tensor | None = None) -> Result | tuple[Tensor, ...]:
    if out is not None or input.ndim == 0 or not levels.is_batched(input):
        return NotImplemented
    places = _true_indices(input != 0)
    return places if as_tuple else torch.stack(places, 1)


@rule(torch.where)
def _where(condition: Tensor, *choices: object, **out: Tensor | None) -> Result | tuple[Tensor, ...]:
    return NotImplemented if choices or out else _nonzero(condition, as_tuple=True)


@rule(torch.masked_select, Tensor.masked_select)
def _masked_select(input: Tensor, mask: Tensor, **out: Tensor | None) -> Result:
    """The vmap rule of its backward takes one vmapped axis for another."""
    if out or not levels.depth() or mask.dtype != torch.bool:
        return NotImplemented
    input, mask = torch.broadcast_tensors(*torch.atleast_1d(input, mask))
    return _read(input, mask) if _is_batched_mask(mask) else input[mask]


@rule(torch.index_put, Tensor.index_put, torch.index_put_, Tensor.index_put_, takes_function=True)
def _index_put(
    func: Callable[..., Tensor], /, input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Result:
    places = _as_integers(input, tuple(indices)) if any(map(_is_batched_mask, indices)) else None
    return NotImplemented if places is None else func(input, places, values, accumulate)


@rule(torch.index_fill, Tensor.index_fill)
def _index_fill(input: Tensor, dim: int, index: Tensor, value: Tensor | complex) -> Result:
    """Its tangent writes a vmapped value into zeros that are not."""
    if not (isinstance(value, Tensor) and value.ndim == 0 and input.ndim and in_forward_mode()):
        return NotImplemented
    is_filled = torch.zeros(input.shape, dtype=torch.bool, device=input.device).index_fill(dim, index, True)
    return torch.where(is_filled, value.to(input.dtype), input)


@rule(torch.tensor_split, Tensor.tensor_split)
def _tensor_split(input: Tensor, *args: PyTree, **kwargs: PyTree) -> tuple[Tensor, ...] | NotImplementedType:
    """It reads a tensor of indices directly from memory, which a transform's wrapper does not have."""
    if not (args and isinstance(args[0], Tensor) and levels.depth()):
        return NotImplemented
    if (places := levels.common_value(args[0])) is None:
        raise TransformError("tensor_split cuts each sample at other places, which vmap cannot. Use torch.where.")
    with levels.outside_transforms():
        numbers = places.tolist()
    return input.tensor_split(numbers, *args[1:], **kwargs)


@rule(torch.view_copy)
def _view_copy(input: Tensor, *args: PyTree, **kwargs: PyTree) -> Result:
    """Its tangent is a view, which not every layout allows."""
    return torch.view_copy(input.contiguous(), *args, **kwargs) if in_forward_mode() else NotImplemented


@rule(torch.masked_scatter, Tensor.masked_scatter)
def _masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Result:
    """Its backward selects by the mask, which vmap cannot, and forward mode not where the source is a constant."""
    if not levels.depth() or mask.dtype != torch.bool or input.dtype != source.dtype or not source.numel():
        return NotImplemented
    input, mask = torch.broadcast_tensors(input, mask)
    # The k-th True position takes entry k. If the source is too short, the look-up raises as the stock kernel does.
    entries = (mask.flatten().cumsum(0) - 1).clamp(min=0).view(mask.shape)
    try:
        values = source.reshape(-1).gather(0, entries.flatten()).view(mask.shape)
    except (IndexError, RuntimeError):
        if int(levels.physical(entries).max()) < source.numel():
            raise
        raise RuntimeError("masked_scatter: the source has fewer entries than the mask has ones.") from None
    return torch.where(mask, values, input)


rule(Tensor.masked_scatter_)(functools.partial(through_copy, _masked_scatter))


@rule(F.one_hot)
def _one_hot(tensor: Tensor, num_classes: int = -1) -> Result:
    """Under vmap(grad) it reads the classes as numbers, to check their range."""
    if not levels.is_batched(tensor) or tensor.dtype != torch.int64:
        return NotImplemented
    classes = levels.physical(tensor)
    if not ((classes >= 0) & (classes < num_classes)).all():
        return NotImplemented
    return (tensor.unsqueeze(-1) == torch.arange(num_classes, device=tensor.device)).long()


@rule(torch.roll, Tensor.roll)
def _roll(input: Tensor, *args: object, **kwargs: object) -> Result:
    """The stock vmap rule rolls a scalar from one sample into the next."""
    return input.clone() if input.ndim == 0 else NotImplemented
