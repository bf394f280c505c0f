"""What `fully_shard` keeps on a model: its parameters' shards, its policies and its hooks."""

import functools
import types
from collections.abc import Callable, Iterator, MutableMapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from funcgrad._torch.parallel import is_dtensor, is_fsdp2

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

T = TypeVar("T")

State = Any
"""FSDP's private `FSDPState` of a unit, or its `FSDPParamGroup`. Their attributes differ between versions of torch."""
Hook = Callable[[nn.Module | None, tuple[object, ...], Any], Any]
"""A forward pre-hook with keyword arguments, or a forward hook."""


class Cast(Protocol):
    def __call__(self, values: T, dtype: torch.dtype | None, device: torch.device | None) -> T:
        """Give a pytree's floating-point tensors a dtype, and all its tensors a device. None leaves them theirs."""


class ManagedParameter(NamedTuple):
    held: Tensor
    """What the model holds now. After a forward pass, that of the root is whole and plain."""
    sharded: "DTensor"
    compute_dtype: torch.dtype
    reduce_dtype: torch.dtype | None
    device: torch.device
    """Where it computes."""
    is_offloaded: bool
    is_tensor_parallel: bool

    @property
    def has_plain_shard(self) -> bool:
        return type(self.sharded._local_tensor) in (Tensor, nn.Parameter)


def _groups(state: State) -> list[State]:
    """Before torch 2.12, a unit has at most one group of parameters."""
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def _units(model: nn.Module) -> Iterator[tuple[nn.Module, State]]:
    return ((module, module._get_fsdp_state()) for module in model.modules() if is_fsdp2(module))  # type: ignore[operator]


def managed_parameters(model: nn.Module) -> dict[int, ManagedParameter]:
    """By the `id` of what the model holds."""
    found = {}
    for _, state in _units(model):
        policy = state._mp_policy
        for own in (own for group in _groups(state) for own in group.fsdp_params):
            held = getattr(own._module_info.module, own._module_info.param_name)
            sharded = held if own.sharded_state.name == "SHARDED" and is_dtensor(held) else own.sharded_param
            dtype = policy.param_dtype if policy.param_dtype and sharded.is_floating_point() else sharded.dtype
            found[id(held)] = ManagedParameter(
                held, sharded, dtype, policy.reduce_dtype, state._device, own.offload_to_cpu, own.is_dtensor
            )
    return found


def group_of_all(mesh: "DeviceMesh") -> "ProcessGroup":
    if mesh.ndim == 1:
        return mesh.get_group()
    world = torch.distributed.group.WORLD
    assert world is not None
    return world if mesh.size() == world.size() else mesh._flatten().get_group()


class Detachment:
    """Turns a model under `fully_shard` into a plain one that only casts as its policies say, and back again."""

    def __init__(self, model: nn.Module, cast: Cast) -> None:
        self.classes: list[tuple[nn.Module, type]] = []
        self.entries: list[tuple[MutableMapping[Any, Any], object, object, object]] = []
        """Each table and key, with FSDP's value and ours."""
        for module, state in _units(model):
            self.classes.append((module, type(module)))
            self.replace_hooks(module, state, cast)

    def replace_hooks(self, module: nn.Module, state: State, cast: Cast) -> None:
        policy = state._mp_policy
        dtype = policy.param_dtype if policy.cast_forward_inputs else None
        device = None if state._device.type == "cpu" else state._device
        before = lambda module, args, kwargs: cast((args, kwargs), dtype, device)
        output_dtype = policy.output_dtype
        after = lambda module, args, output: cast(output, output_dtype, None)
        for handle, table, hook in (
            (state._pre_forward_hook_handle, module._forward_pre_hooks, before),
            (state._post_forward_hook_handle, module._forward_hooks, after),
        ):
            for key in table.keys() & {own.id for own in getattr(handle, "handles", [handle])}:
                self.entries.append((table, key, table[key], hook))
        for name, value in vars(module).items():
            if name.startswith("__composable_api"):
                # A search of the model's state must not reach FSDP's.
                others = {key: own for key, own in value.items() if own is not state}
                self.entries.append((vars(module), name, value, others))
            elif _is_registered_forward(value):
                method = functools.partial(_hooked, value.__wrapped__, before, after)
                self.entries.append((vars(module), name, value, method))

    def apply(self) -> None:
        for table, key, _, ours in self.entries:
            table[key] = ours
        for module, kind in self.classes:
            module.__class__ = next(base for base in kind.__bases__ if issubclass(base, nn.Module))

    def undo(self) -> None:
        for table, key, theirs, _ in self.entries:
            table[key] = theirs
        for module, kind in self.classes:
            module.__class__ = kind


def _is_registered_forward(value: object) -> bool:
    """Whether `register_fsdp_forward_method` has made it."""
    namespace = getattr(value.__func__, "__globals__", {}) if isinstance(value, types.MethodType) else {}
    return namespace.get("__name__", "").startswith("torch.distributed.fsdp")


def _hooked(method: Callable[..., object], before: Hook, after: Hook, /, *args: object, **kwargs: object) -> object:
    args, kwargs = before(None, args, kwargs)
    return after(None, args, method(*args, **kwargs))
