"""Private torch functions that rules intercept or call, and the stack of torch function modes."""

from typing import Any

import torch

from funcgrad._torch.probe import optional, required

mode_stack = required("torch.overrides._get_current_function_mode_stack")
redispatch = required("torch.overrides.redispatch_function")

# Intercepted only: a torch that lacks one of these cannot call it either.
make_dual = optional("torch._make_dual")
weight_norm = optional("torch._weight_norm")
reparametrized_call = optional("torch.nn.utils.stateless._functional_call")
mask_is_left_aligned = optional("torch._nested_tensor_from_mask_left_aligned")

_operator_types = (required("torch._ops.OpOverload"), required("torch._ops.OpOverloadPacket"))
_has_kernel = required("torch._C._dispatch_has_kernel_for_dispatch_key")
_graph_task = required("torch._C._current_graph_task_id")


def in_backward() -> bool:
    """Whether the autograd engine has called this code."""
    return bool(_graph_task() != -1)


def custom_operator_name(func: Any) -> str | None:
    """The name of a `torch.library` operator that torch does not differentiate by itself, else None."""
    if type(func) not in _operator_types:
        return None
    overloads = [getattr(func, name) for name in func.overloads()] if type(func) is _operator_types[1] else [func]
    opaque = [
        op.name() for op in overloads if op.namespace not in ("aten", "prims", "profiler") and not _is_composite(op)
    ]
    return opaque[0] if opaque else None


def _is_composite(operator: Any) -> bool:
    try:
        return bool(_has_kernel(operator.name(), "CompositeImplicitAutograd"))
    except RuntimeError:
        return False


def checkpoint_function() -> Any:
    """The Python function behind `torch.utils.checkpoint.checkpoint`."""
    import torch.utils.checkpoint

    return getattr(torch.utils.checkpoint.checkpoint, "__wrapped__", torch.utils.checkpoint.checkpoint)


def function_apply() -> Any:
    """The Python function behind `torch.autograd.Function.apply`."""
    return vars(torch.autograd.Function)["apply"].__func__
