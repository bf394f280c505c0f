"""Picking entries under `vmap`, which has no rule where the values of a mask decide a shape."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._errors import TransformError
from funcgrad._rules.registry import rule
from funcgrad._torch import levels


def _is_varying_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool and index.ndim > 0 and levels.is_batched(index)


def _places(mask: Tensor) -> tuple[Tensor, ...]:
    """`nonzero(as_tuple=True)`, if all samples have as many."""
    if (count := levels.unanimous(mask.sum())) is None:
        raise TransformError(
            "A mask picks a different number of entries in each sample, so under vmap the result has no one shape. "
            "Keep the shape with torch.where(mask, x, 0), or by multiplying with the mask."
        )
    flat, places = (~mask).flatten().argsort(stable=True)[: int(count)], []
    for size in reversed(mask.shape):
        places.append(flat % max(size, 1))
        flat = flat // max(size, 1)
    return tuple(reversed(places))


def _as_integers(tensor: Tensor, index: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """The index with places instead of masks. None if a mask does not fit, which stock torch words."""
    spans = [i.ndim if getattr(i, "dtype", None) == torch.bool else int(i is not None and i is not ...) for i in index]
    axis, result = 0, list[Any]()
    for part, span in zip(index, spans):
        if _is_varying_mask(part) and tensor.shape[axis : axis + span] != part.shape:
            return None
        result += _places(part) if _is_varying_mask(part) else [part]
        axis += tensor.ndim - sum(spans) if part is ... else span
    return tuple(result)


@rule(Tensor.__getitem__)
def _read(tensor: Tensor, index: Any) -> Any:
    parts = index if type(index) is tuple else (index,)
    if not any(map(_is_varying_mask, parts)) or (places := _as_integers(tensor, parts)) is None:
        return NotImplemented
    return tensor[places]


@rule(Tensor.__setitem__)
def _write(tensor: Tensor, index: Any, value: Any) -> Any:
    parts = index if type(index) is tuple else (index,)
    if not any(map(_is_varying_mask, parts)):
        return NotImplemented
    mask, value = parts[0], torch.as_tensor(value, dtype=tensor.dtype, device=tensor.device)
    if len(parts) == 1 and tensor.shape[: mask.ndim] == mask.shape and value.ndim <= tensor.ndim - mask.ndim:
        # Each chosen place gets the same value, so their number does not matter.
        tensor.copy_(torch.where(mask.reshape(*mask.shape, *[1] * (tensor.ndim - mask.ndim)), value, tensor))
    elif (places := _as_integers(tensor, parts)) is None:
        return NotImplemented
    else:
        tensor[places] = value
    return None


@rule(torch.nonzero, Tensor.nonzero)
def _nonzero(input: Tensor, *, as_tuple: bool = False, out: Any = None) -> Any:
    if out is not None or not _is_varying_mask(mask := input != 0):
        return NotImplemented
    return _places(mask) if as_tuple else torch.stack(_places(mask), 1)


@rule(torch.where)
def _where(condition: Tensor, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if args or kwargs else _nonzero(condition, as_tuple=True)


@rule(torch.masked_select, Tensor.masked_select)
def _masked_select(input: Tensor, mask: Tensor, **options: Any) -> Any:
    return NotImplemented if options or not _is_varying_mask(mask) else _read(*torch.broadcast_tensors(input, mask))


@rule(F.one_hot)
def _one_hot(tensor: Tensor, num_classes: int = -1) -> Any:
    """Under vmap(grad) it reads the classes as numbers, to check their range."""
    if not levels.is_batched(tensor) or tensor.dtype != torch.int64:
        return NotImplemented
    classes = levels.physical(tensor)
    if not ((classes >= 0) & (classes < num_classes)).all():
        return NotImplemented
    return (tensor.unsqueeze(-1) == torch.arange(num_classes, device=tensor.device)).long()


@rule(torch.roll, Tensor.roll)
def _roll(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The stock vmap rule rolls a scalar from one sample into the next."""
    return input.clone() if input.ndim == 0 else NotImplemented
