"""Torch's dispatcher: dispatch modes, the schemas of operators, and the storages of tensors."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from funcgrad._torch.probe import optional, required

_set_excluded = required("torch._C._SetExcludeDispatchKeyGuard")
_OVERLOAD = type(torch.ops.aten.add.Tensor)
_KEYS = required("torch._C.DispatchKey")
_Mode = optional("torch.utils._python_dispatch.TorchDispatchMode")
_has_kernel = required("torch._C._dispatch_has_kernel_for_dispatch_key")

_SIZED_BY_VALUES = ("unique", "_pack_padded_sequence", "ctc_loss", "embedding_bag", "segment_reduce")

Overload = Any
"""One overload, such as `torch.ops.aten.add.Tensor`. Its class is private, and `torch.fx` types it as any callable."""

no_dispatch_mode = optional("torch._C._DisableTorchDispatch")
"""A context in which no dispatch mode sees operators."""

HAS_DISPATCH_MODES = bool(_Mode and no_dispatch_mode)


class DispatchMode(_Mode or object):  # type: ignore[misc]
    """A `TorchDispatchMode`. It sees every operator, below autograd and `torch.func`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first use imports the compiler, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Overload, kinds: object, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        # Torch stops resolving lazy conjugates here, though kernels such as that of `pinv` make them inside.
        with _set_excluded(_KEYS.Conjugate, False), _set_excluded(_KEYS.Negative, False):
            return self.on_dispatch(func, args, kwargs or {})

    def on_dispatch(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class OperatorInfo(NamedTuple):
    name: str
    """As in "aten.add.Tensor"."""
    short: str
    """As in "add". Outside aten, it is the whole name."""
    written: tuple[tuple[int, str], ...]
    """The position and keyword of each argument that it writes to."""
    is_view: bool
    reshapes_in_place: bool
    is_random: bool
    is_pointwise: bool
    is_composite: bool
    """Whether it only calls other operators. Autograd decomposes those, so a dispatch mode sees them if it is off."""
    is_sized_by_values: bool
    statistics: tuple[int, ...]
    """The positions of running statistics, which batch norms write to though their schemas do not say so."""
    training: int | None
    """The position of the flag that turns those writes on."""


@functools.cache
def facts(func: Overload) -> OperatorInfo:
    schema, name = func._schema, f"{func.namespace}.{func.__name__}"
    short = name.split(".")[1] if func.namespace == "aten" else name
    names = argument_names(func)
    written = tuple((i, a.name) for i, a in enumerate(schema.arguments) if a.alias_info and a.alias_info.is_write)
    statistics = tuple(i for i, argument in enumerate(names) if argument in ("running_mean", "running_var"))
    has_own_kernel = _has_kernel_for(func, "CPU", "CompositeExplicitAutograd")
    is_sized_by_values = torch.Tag.dynamic_output_shape in func.tags or any(part in short for part in _SIZED_BY_VALUES)
    return OperatorInfo(
        name=name,
        short=short,
        written=written,
        is_view=any(result.alias_info for result in schema.returns) and not written,
        reshapes_in_place=torch.Tag.inplace_view in func.tags,
        is_random=torch.Tag.nondeterministic_seeded in func.tags,
        is_pointwise=torch.Tag.pointwise in func.tags,
        is_composite=_has_kernel_for(func, "CompositeImplicitAutograd") and not has_own_kernel,
        is_sized_by_values=is_sized_by_values,
        statistics=() if "backward" in short or "no_" in short else statistics,
        training=names.index("training") if "training" in names else None,
    )


def _has_kernel_for(func: Overload, *keys: str) -> bool:
    """For any of these dispatch keys. An operator that only TorchScript knows has none."""
    try:
        return any(_has_kernel(func.name(), key) for key in keys)
    except RuntimeError:
        return False


def is_operator(func: object) -> bool:
    """Whether it is one overload, such as `torch.ops.aten.add.Tensor`."""
    return isinstance(func, _OVERLOAD)


@functools.cache
def out_of_place_operator(func: Overload) -> tuple[Overload | None, list[str]]:
    """The out-of-place version of this operator, or None, and the names of its arguments."""
    name, short = facts(func).name, facts(func).short
    if short in ("_index_put_impl_", "index_put_"):
        return torch.ops.aten.index_put.default, []
    names = [argument.name for argument in func._schema.arguments if not argument.is_out]
    if short.endswith("_"):
        is_first_only = [position for position, _ in facts(func).written] == [0]
        return find(name.replace(short, short[:-1], 1)) if is_first_only else None, names
    types = [argument.type for argument in func._schema.arguments if not argument.is_out]
    overloads = [getattr(func.overloadpacket, overload) for overload in func.overloadpacket.overloads()]
    matches = [op for op in overloads if [a.type for a in op._schema.arguments] == types and not facts(op).written]
    return next(iter(matches), None), names


def argument_names(func: Overload) -> list[str]:
    return [argument.name for argument in func._schema.arguments]


def find(name: str) -> Overload:
    """The operator with this `OperatorInfo.name`, or None."""
    if len(parts := name.split(".")) != 3 or not all(p.isidentifier() and not p.endswith("__") for p in parts):
        return None
    packet: Any = getattr(getattr(torch.ops, parts[0], None), parts[1], None)
    return getattr(packet, parts[2]) if hasattr(packet, "overloads") and parts[2] in packet.overloads() else None


def has_vmap_rule(func: Overload) -> bool:
    return _has_kernel_for(func, "FuncTorchBatched", "FuncTorchBatchedDecomposition", "CompositeImplicitAutograd")


def is_dense(tensor: Tensor) -> bool:
    """Whether it is a plain strided tensor with a storage."""
    ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return ordinary and not (tensor.is_nested or tensor.is_quantized or is_symbolic_zero(tensor))


def is_symbolic_zero(tensor: Tensor) -> bool:
    return bool(tensor._is_zerotensor())


def materialised(tensor: Tensor) -> Tensor:
    """For a kernel that reads memory, which holds neither a symbolic zero nor a pending negation."""
    if is_symbolic_zero(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_neg()


class _StorageKey(StorageWeakRef):
    __hash__ = StorageWeakRef.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _StorageKey) and self.cdata == other.cdata


def memory_of(tensor: Tensor) -> Hashable:
    """Equal for tensors on one storage, and never reused for another. It does not keep the storage alive."""
    return _StorageKey(tensor.untyped_storage()) if is_dense(tensor) else None


def tensor_on_storage(storage: torch.UntypedStorage, like: Tensor, *geometry: Any) -> Tensor:
    """A tensor with no history on a storage: at (offset, shape, stride), or else all of it as a vector."""
    return torch.empty(0, dtype=like.dtype, device=storage.device).set_(storage, *geometry)
