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

no_dispatch_mode = optional("torch._C._DisableTorchDispatch")
"""A context in which no dispatch mode sees operators."""

HAS_DISPATCH_MODES = bool(_Mode and no_dispatch_mode)


class DispatchMode(_Mode or object):  # type: ignore[misc]
    """A `TorchDispatchMode`. It sees every operator, below autograd and `torch.func`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first use imports the compiler, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, kinds: object, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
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


@functools.cache
def facts(func: Any) -> OperatorInfo:
    schema, name = func._schema, f"{func.namespace}.{func.__name__}"
    written = tuple((i, a.name) for i, a in enumerate(schema.arguments) if a.alias_info and a.alias_info.is_write)
    return OperatorInfo(
        name,
        name.split(".")[1] if func.namespace == "aten" else name,
        written,
        any(result.alias_info for result in schema.returns) and not written,
        *(tag in func.tags for tag in (torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded, torch.Tag.pointwise)),
    )


def is_operator(func: object) -> bool:
    """Whether it is one overload, such as `torch.ops.aten.add.Tensor`."""
    return isinstance(func, _OVERLOAD)


@functools.cache
def out_of_place_operator(func: Any) -> tuple[Any, list[str]]:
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


def argument_names(func: Any) -> list[str]:
    return [argument.name for argument in func._schema.arguments]


def find(name: str) -> Any:
    """The operator with this `OperatorInfo.name`, or None."""
    if len(parts := name.split(".")) != 3 or not all(p.isidentifier() and not p.endswith("__") for p in parts):
        return None
    packet: Any = getattr(getattr(torch.ops, parts[0], None), parts[1], None)
    return getattr(packet, parts[2]) if hasattr(packet, "overloads") and parts[2] in packet.overloads() else None


def has_vmap_rule(func: Any) -> bool:
    keys = "FuncTorchBatched", "FuncTorchBatchedDecomposition", "CompositeImplicitAutograd"
    return any(_has_kernel(func.name(), key) for key in keys)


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
