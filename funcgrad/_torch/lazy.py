"""A tensor that holds no memory, and loads its values whenever an operation reads them.

It acts at the dispatcher, below autograd and every `torch.func` transform. So no transform needs a rule for it, and
a backward pass or a checkpoint's replay loads the values again where a plain tensor would have been kept.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from funcgrad._errors import TransformError
from funcgrad._torch.probe import required

_make_wrapper = required("torch:Tensor._make_wrapper_subclass")
_make_alias = required("torch:Tensor._make_subclass")
_without_dispatch = required("torch._C._DisableTorchDispatch")
_without_torch_function = required("torch._C.DisableTorchFunction")

aten = torch.ops.aten
_READ_NO_VALUES = {
    getattr(aten, name)
    for name in "empty_like zeros_like ones_like full_like new_empty new_empty_strided new_zeros new_ones new_full "  # noqa: SIM905
    "is_same_size _has_same_storage_numel _new_zeros_with_same_feature_meta".split()
}


@dataclass
class _Storage:
    """What a lazy tensor shares with its views."""

    load: Callable[[], Tensor]
    """Gives contiguous values, which must not be written to."""
    size: int
    written: Tensor | None = None
    """A copy of the values, kept from the first write on."""


class LazyTensor(Tensor):
    """Its views, copies and casts are lazy too. All other results are plain tensors."""

    lazy_storage: _Storage

    __torch_function__ = required("torch._C._disabled_torch_function_impl")

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, kinds: Sequence[type], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with _without_torch_function():
            return _dispatch(func, args, kwargs or {})

    def data_ptr(self) -> int:
        """A kernel that is launched with this address would read nothing."""
        raise TransformError(
            "A sharded parameter has no memory of its own for a kernel to read. Register that kernel with "
            "torch.library, or give it a formula in torch operations with funcgrad.register_rule."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor({tuple(self.shape)}, {self.dtype})"


def lazy_tensor(
    load: Callable[[], Tensor],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    strides: Sequence[int] | None = None,
) -> Tensor:
    """`load()` gives all its entries, contiguous and in the order of their places in memory."""
    tensor = _make_wrapper(LazyTensor, shape, strides, dtype=dtype, device=device)
    tensor.lazy_storage = _Storage(load, tensor.numel())
    return tensor


def lazily(fn: Callable[[Tensor], Tensor], param: Tensor) -> Tensor:
    """`fn(param)` for a function that keeps shape and dtype. For a lazy parameter, that is lazy too."""
    if not isinstance(param, LazyTensor):
        return fn(param)
    load = param.lazy_storage.load
    return lazy_tensor(lambda: fn(load()), param.shape, param.dtype, param.device)


def _dispatch(func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    if func.overloadpacket in _READ_NO_VALUES or torch.Tag.inplace_view in func.tags:
        with _without_dispatch():
            return func(*args, **kwargs)
    if isinstance(first, LazyTensor):
        if func.is_view:
            return _view(func, first, args, kwargs)
        if func in (aten.clone.default, aten._to_copy.default) and _can_copy_lazily(first, kwargs):
            return _copy(first, kwargs.get("dtype") or first.dtype)
    for target in _written_by(func, args, kwargs):
        if isinstance(target, LazyTensor) and target.lazy_storage.written is None:
            target.lazy_storage.written = target.lazy_storage.load().clone()
    originals: dict[int, Tensor] = {}

    def loaded(tensor: object) -> object:
        if not isinstance(tensor, LazyTensor):
            return tensor
        storage = tensor.lazy_storage
        values = storage.load() if storage.written is None else storage.written
        offset = values.storage_offset() + tensor.storage_offset()
        view = values.as_strided(tensor.shape, tensor.stride(), offset)
        originals[id(view)] = tensor
        return view

    def plain(argument: object) -> object:
        return list(map(loaded, argument)) if isinstance(argument, list | tuple) else loaded(argument)

    result = func(*map(plain, args), **{name: plain(value) for name, value in kwargs.items()})
    # An operation in place returns its argument.
    return originals.get(id(result), result)


def _view(func: OpOverload, base: LazyTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # `reshape` and its like may copy.
    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result

    def as_lazy(view: Tensor) -> Tensor:
        if view.dtype != base.dtype:
            raise NotImplementedError("A sharded parameter cannot be viewed as another dtype.")
        lazy = _make_alias(LazyTensor, view)
        lazy.lazy_storage = base.lazy_storage
        return lazy

    with _without_dispatch():
        result = func(*args, **kwargs)
        return as_lazy(result) if isinstance(result, Tensor) else list(map(as_lazy, result))


def _can_copy_lazily(tensor: LazyTensor, options: dict[str, Any]) -> bool:
    """Whether the copy has the tensor's place and strides, and each entry of its storage once."""
    storage = tensor.lazy_storage
    by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    is_whole = tensor.numel() == storage.size and tensor.permute(by_stride).is_contiguous()
    keeps_strides = options.get("memory_format") in (None, torch.preserve_format)
    return is_whole and keeps_strides and options.get("device") in (None, tensor.device) and storage.written is None


def _copy(tensor: LazyTensor, dtype: torch.dtype) -> Tensor:
    load = tensor.lazy_storage.load
    return lazy_tensor(lambda: load().to(dtype), tensor.shape, dtype, tensor.device, tensor.stride())


@functools.cache
def _written_arguments(func: OpOverload) -> list[tuple[int, str]]:
    arguments = enumerate(func._schema.arguments)
    return [(place, own.name) for place, own in arguments if own.alias_info and own.alias_info.is_write]


def _written_by(func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[object]:
    values = [args[place] if place < len(args) else kwargs.get(name) for place, name in _written_arguments(func)]
    return [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
