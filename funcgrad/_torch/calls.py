"""Torch functions as a mode sees them: the private ones that have rules, what a call does, and the stack of modes."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint

from funcgrad._torch import canonical_arguments
from funcgrad._torch.probe import optional, required
from funcgrad._torch.redispatch import redispatch as redispatch

if TYPE_CHECKING:
    from torch._ops import OpOverload

mode_stack = required("torch.overrides._get_current_function_mode_stack")
disable_torch_function = required("torch._C.DisableTorchFunction")
"""A context in which no mode sees torch calls."""
_pop_mode = required("torch._C._pop_torch_function_stack")
_push_mode = required("torch._C._push_on_torch_function_stack")

# Intercepted only: a torch that lacks one of these cannot call it either.
make_dual = optional("torch._make_dual")
weight_norm = optional("torch._weight_norm")
reparametrized_call = optional("torch.nn.utils.stateless._functional_call")
mask_is_left_aligned = optional("torch._nested_tensor_from_mask_left_aligned")
pack_padded = optional("torch._pack_padded_sequence")
pad_packed = optional("torch._pad_packed_sequence")
cross_entropy = optional("torch._C._nn.cross_entropy_loss")
renormalise_rows = optional("torch.nn.functional._no_grad_embedding_renorm_")
grouped_mm = optional("torch._grouped_mm")
prepare_functional_inputs = optional("torch.autograd.functional._grad_preprocess")
hook_function = optional("torch.nn.modules._functions.BackwardHookFunction")
register_node_hook = optional("torch.autograd.function:_HookMixin._register_hook")
backward_hook_getters = [optional(f"torch.nn:Module._get_backward_{name}") for name in ("hooks", "pre_hooks")]
differentiating_transforms = [
    optional(f"torch._functorch.eager_transforms:{name}")
    for name in ("grad_and_value_impl", "_vjp_with_argnums", "_jvp_with_argnums")
]
"""Each transform of `torch.func` that takes a derivative goes through one of these."""
control_flow = {
    name: optional(f"torch._higher_order_ops.{name}:{name}") for name in ("cond", "while_loop", "associative_scan")
}
control_flow_operators = {
    name: optional(f"torch._higher_order_ops.{name}:{kind}.__call__")
    for name, kind in {"cond": "CondOp", "while_loop": "WhileLoopOp", "scan": "ScanOp", "map": "MapImpl"}.items()
}
tree_flatten = required("torch.utils._pytree.tree_flatten")
"""Those operators put leaves in the order of torch's own pytrees."""
function_apply = getattr(vars(torch.autograd.Function)["apply"], "__func__", None)
"""The Python function behind `torch.autograd.Function.apply`. From torch 2.14 on there is none."""
function_under_transforms = optional("torch._functorch.autograd_function:CustomFunctionHigherOrderOperator.__call__")
"""The function that `apply` calls if a transform is active."""

_OpOverload = required("torch._ops.OpOverload")
_OpOverloadPacket = required("torch._ops.OpOverloadPacket")
_has_kernel = required("torch._C._dispatch_has_kernel_for_dispatch_key")
_backend_key = required("torch._C._dispatch_key_for_device")
_graph_task = required("torch._C._current_graph_task_id")
_DispatchMode = optional("torch.utils._python_dispatch.TorchDispatchMode")

_WRITING_METHODS = {"__setitem__", "__set__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"}
_LEAVE_VALUES = {"__set__", "requires_grad_", "detach_", "squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_"}
_LEAVE_VALUES |= {"swapdims_", "as_strided_", "resize_", "resize_as_", "set_", "share_memory_", "rename_"}


def is_own_mode(mode: object) -> bool:
    """Whether a torch function mode or a dispatch mode is one of funcgrad's."""
    return type(mode).__module__.startswith("funcgrad.")


def has_own_mode() -> bool:
    """Whether one of funcgrad's torch function modes is active."""
    return any(map(is_own_mode, mode_stack()))


@contextmanager
def without_function_modes() -> Iterator[None]:
    """Without the modes that funcgrad has entered. Unlike in `disable_torch_function`, new modes still work."""
    before = mode_stack()

    def install(modes: list[object]) -> None:
        for _ in mode_stack():
            _pop_mode()
        for mode in modes:
            _push_mode(mode)

    try:
        install([mode for mode in before if not is_own_mode(mode)])
        yield
    finally:
        install(before)


def name_of(func: object) -> str:
    """The name of a function, method or operator, without the operator's overload."""
    return getattr(func, "__name__", "").partition(".")[0]


def writes(func: object) -> bool:
    """Whether a torch function changes its first argument."""
    name = name_of(func)
    return name in _WRITING_METHODS or (name.endswith("_") and not name.endswith("__")) or func is torch.Tensor.__ipow__


def writes_values(func: object) -> bool:
    """Whether it changes the values, and not just the shape or flags."""
    return writes(func) and name_of(func) not in _LEAVE_VALUES


def _overloads(func: Any) -> list["OpOverload"]:
    """The operators that something in `torch.ops` stands for. Any other function has none."""
    if type(func) is _OpOverloadPacket:
        return [getattr(func, name) for name in func.overloads()]
    return [func] if type(func) is _OpOverload else []


def is_random(func: Callable[..., object]) -> bool:
    """Whether torch tags an operator of this name as random."""
    overloads = _overloads(getattr(torch.ops.aten, name_of(func), None))
    return any(torch.Tag.nondeterministic_seeded in operator.tags for operator in overloads)


def has_dropout_off(func: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    """Whether this call has a dropout that is off, and so uses no random numbers."""
    args, kwargs = canonical_arguments.canonical(func, args, kwargs)
    if func is F.scaled_dot_product_attention:
        return not _argument(args, kwargs, 4, "dropout_p")
    if "dropout" in name_of(func):
        return not (_argument(args, kwargs, 1, "p") and _argument(args, kwargs, 2, "train"))
    return False


def _argument(args: Sequence[object], kwargs: Mapping[str, object], position: int, name: str) -> object:
    return args[position] if position < len(args) else kwargs.get(name)


@functools.cache
def is_on_autocast_list(operator: str, device_type: str) -> bool:
    """Whether autocast changes the dtypes of this aten operator, such as "layer_norm", on this kind of device."""
    return bool(_has_kernel(f"aten::{operator}", f"Autocast{_backend_key(device_type)}"))


def is_dispatch_mode(value: object) -> bool:
    return _DispatchMode is not None and isinstance(value, _DispatchMode)


def in_backward() -> bool:
    """Whether the autograd engine has called this code."""
    return bool(_graph_task() != -1)


def custom_operator_name(func: object) -> str | None:
    """The name of a `torch.library` operator that torch does not differentiate by itself, else None."""
    for operator in _overloads(func):
        if operator.namespace not in ("aten", "prims", "profiler") and not _is_composite(operator):
            return operator.name()
    return None


def _is_composite(operator: "OpOverload") -> bool:
    try:
        return bool(_has_kernel(operator.name(), "CompositeImplicitAutograd"))
    except RuntimeError:
        return False


def checkpoint_function() -> Any:
    """The Python function behind `torch.utils.checkpoint.checkpoint`."""
    return getattr(torch.utils.checkpoint.checkpoint, "__wrapped__", torch.utils.checkpoint.checkpoint)
