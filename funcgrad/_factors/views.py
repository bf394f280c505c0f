"""Follow a parameter through views, casts and scalings, so that `x @ W.T` and `x @ (W / 8)` are known to use it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from funcgrad._rules.registry import built_in
from funcgrad._rules.scope import TorchFunction
from funcgrad._torch import levels
from funcgrad._trees.tree import PyTree

_METHODS = "view reshape flatten unflatten squeeze unsqueeze expand expand_as view_as t transpose permute select narrow"
_SPLITS = "split chunk unbind split_with_sizes"
VIEWS: list[TorchFunction] = [
    Tensor.__getitem__,
    Tensor.T.__get__,  # type: ignore[attr-defined]
    Tensor.mT.__get__,  # type: ignore[attr-defined]
    *(
        getattr(owner, name)
        for owner in (torch, Tensor)
        for name in f"{_METHODS} {_SPLITS}".split()
        if hasattr(owner, name)
    ),
]
COPIES: list[TorchFunction] = [
    getattr(Tensor, name)
    for name in ["to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous", "clone"]
]
PRODUCTS: list[TorchFunction] = [torch.mul, Tensor.mul]
QUOTIENTS: list[TorchFunction] = [torch.div, torch.true_divide, Tensor.div]


@dataclass(frozen=True)
class View:
    """A tensor that holds a run of a parameter's entries, in their order or as one or several transposed matrices."""

    parameter: int
    shape: torch.Size
    """The shape of the parameter."""
    tensor: Tensor
    twin: Callable[[], Tensor]
    """Gives the same values from a leaf whose gradient is never asked for."""
    start: int = 0
    is_transposed: bool = False
    scale: Tensor | float | None = None
    """A constant that the entries have been multiplied by."""

    @property
    def is_whole(self) -> bool:
        """Whether it has all entries, in their order."""
        return self.tensor.numel() == self.shape.numel() and not self.is_transposed

    @property
    def is_like_parameter(self) -> bool:
        return self.tensor.shape == self.shape and not self.is_transposed


def of_parameter(index: int, leaf: Tensor, twin: Tensor) -> View:
    return View(index, leaf.shape, leaf, lambda: twin)


def followed(
    source: View, func: TorchFunction, args: Sequence[PyTree], kwargs: dict[str, object]
) -> tuple[object, list[View]]:
    """The result of `func(source.tensor, *args, **kwargs)`, and those of its tensors that still hold the parameter."""
    result = built_in(func, source.tensor, *args, **kwargs)
    of_twin = functools.cache(lambda: built_in(func, source.twin(), *args, **kwargs))
    if isinstance(result, tuple | list):
        found = [_located(source, part, lambda i=i: of_twin()[i]) for i, part in enumerate(result)]  # type: ignore[misc]
    elif not isinstance(result, Tensor) or result is source.tensor:
        found = []
    elif func in COPIES:
        is_same_weight = result.is_floating_point() and result.device == source.tensor.device
        found = [replace(source, tensor=result, twin=of_twin) if is_same_weight else None]
    elif func in PRODUCTS or func in QUOTIENTS:
        factor = 1.0 * args[0] if func in PRODUCTS else 1 / args[0]
        scale = factor if source.scale is None else source.scale * factor
        found = [replace(source, tensor=result, twin=of_twin, scale=scale)]
    else:
        found = [_located(source, result, of_twin)]
    return result, [view for view in found if view is not None]


def _located(source: View, tensor: Tensor, twin: Callable[[], Tensor]) -> View | None:
    """Read off the strides where a view lies in the parameter."""
    base = source.tensor.mT if source.is_transposed else source.tensor
    storage = levels.storage_key(tensor)
    is_view = storage and storage == levels.storage_key(base) and tensor.dtype == base.dtype
    if not (is_view and base.is_contiguous() and tensor.numel()):
        return None
    is_transposed = not tensor.is_contiguous()
    if is_transposed and not (tensor.ndim in (2, 3) and tensor.mT.is_contiguous()):
        return None
    start = source.start + int(tensor.storage_offset()) - int(base.storage_offset())
    return replace(source, tensor=tensor, twin=twin, start=start, is_transposed=is_transposed)
