"""What it takes to run recorded operators again: their quickest entry points, and torch's settings."""

import types
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from funcgrad._torch import calls, dispatch_modes, levels, operators
from funcgrad._torch.probe import has_attribute, optional

Operator = Callable[..., Any]
"""One overload, such as `torch.ops.aten.add.Tensor`."""

_composite = optional("torch._C:DispatchKey.CompositeImplicitAutograd")
_below_autograd = optional("torch._C._AutoDispatchBelowADInplaceOrView")
_no_autocast = optional("torch._C._DisableAutocast")
_any_autocast = optional("torch._C._is_any_autocast_enabled")
_dual_state = optional("torch.autograd.forward_ad")
_DeviceMode = optional("torch.utils._device.DeviceContext")
_namespaces = [
    optional(f"torch._C.{name}") for name in ("TensorBase", "_VariableFunctions", "_nn", "_linalg", "_special")
]
_saved_tensors_hooks = optional("torch._C._autograd._top_saved_tensors_default_hooks")
_backend_name = optional("torch._C._get_privateuse1_backend_name")
_assert_async = optional("torch._assert_async")
_global_hooks = [
    table
    for kind in ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    if (table := optional(f"torch.nn.modules.module._global_{kind}")) is not None
]

_has_bare_operators = has_attribute(torch.ops.aten.add.Tensor, "_op")

AVAILABLE = all(
    [
        operators.HAS_DISPATCH_MODES,
        dispatch_modes.AVAILABLE,
        _composite,
        _below_autograd,
        _no_autocast,
        _assert_async,
        _global_hooks,
        has_attribute(torch.ops.aten.add.Tensor, "_op_dk"),
        has_attribute(torch.Generator, "_cdata"),
        has_attribute(Tensor, "_backward_hooks"),
    ]
)

MODULES_OF_OPERATORS = "torch._ops", "torch._library.custom_ops"
"""Their objects hold only caches, and kernels, which a replay calls too."""


def decompose(func: operators.Overload, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
    """Run a composite operator as the operators that it is made of."""
    return func._op_dk(_composite, *args, **kwargs)


def generator_key(generator: torch.Generator) -> int:
    """Equal for the Python objects that wrap the same generator."""
    return int(generator._cdata)  # type: ignore[attr-defined]


def is_of_device_backend(code: types.CodeType) -> bool:
    """Whether it is a function of a device that another package has added, and that torch calls as one of its own."""
    backend = _backend_name and vars(torch).get(_backend_name())
    functions = vars(backend).values() if backend else ()
    return any(type(function) is types.FunctionType and function.__code__ is code for function in functions)


def global_hooks() -> list[object]:
    """The dicts of hooks that all modules run."""
    return _global_hooks


def hooks_of(tensors: list[Tensor]) -> list[object]:
    """What `register_hook` has put on these tensors."""
    return [hook for tensor in tensors if tensor._backward_hooks for hook in tensor._backward_hooks.values()]


def scripted_attributes(module: nn.Module) -> list[object]:
    """The tensors and numbers that a TorchScript module keeps outside Python."""
    concrete = vars(module).get("_concrete_type")
    names = ["training", *(concrete.get_attributes() if concrete else ())]
    values = [getattr(module, name, None) for name in names]
    simple = [value for value in values if isinstance(value, Tensor | int | float | str)]
    return [*simple, *module.parameters(recurse=False), *module.buffers(recurse=False)]


class _Intercepted(Exception):
    """Its arguments are the operator that was about to run, and that operator's arguments and keywords."""


class _Interceptor(operators.DispatchMode):
    def on_dispatch(self, func: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        raise _Intercepted(func, args, kwargs)


def _same(a: object, b: object) -> bool:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return a is b or (type(a) is type(b) and not isinstance(a, Tensor) and a == b)


def entry_point(func: operators.Overload, args: tuple[object, ...], kwargs: dict[str, object]) -> Operator:
    """The quickest way to call an operator with arguments like these. Nothing is computed.

    Torch's generated bindings take a third of the time of `torch.ops`. One is used if it is seen to reach the same
    operator with the same arguments.
    """
    for namespace in _namespaces:
        binding = getattr(namespace, operators.facts(func).short, None)
        if not callable(binding):
            continue
        try:
            with _Interceptor():
                binding(*args, **kwargs)
        except _Intercepted as intercepted:
            seen, seen_args, seen_kwargs = intercepted.args
            if seen is func and _same(seen_args, args) and _same(list(seen_kwargs.items()), list(kwargs.items())):
                return binding
        except (TypeError, RuntimeError):
            continue
    return without_python_wrapper(func)


def without_python_wrapper(func: operators.Overload) -> Operator:
    """The operator without its Python wrapper."""
    found: Operator = func._op if _has_bare_operators else func
    return found


def run_below_autograd(fn: Callable[..., Any], *args: Any) -> Any:
    """Call `fn` as if from a kernel: with no autograd, autocast, modes or version counts."""
    with _below_autograd(), _no_autocast(), calls.disable_torch_function():
        return fn(*args)


def settings() -> Hashable:
    """The settings that decide which operators a call dispatches. None if a transform, mode or tracer is active."""
    in_forward_mode = getattr(_dual_state, "_current_level", -1) >= 0
    if levels.depth() or dispatch_modes.has_dispatch_mode() or in_forward_mode or torch.is_anomaly_enabled():
        return None
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return None
    if _saved_tensors_hooks and _saved_tensors_hooks(True):
        return None
    modes = calls.mode_stack()
    if any(type(mode) is not _DeviceMode for mode in modes):
        return None
    cuda = torch.backends.cuda
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        (modes and modes[-1].device) or None,
        _autocast_dtypes(),
        kernel_settings(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.mha.get_fastpath_enabled(),
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.math_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
    )


def kernel_settings() -> Hashable:
    """The settings that kernels read as they run, and that can change the layout or the precision of a result."""
    backends: Any = torch.backends
    libraries = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv
    return backends.mkldnn.enabled, backends.cudnn.enabled, *(library.fp32_precision for library in libraries)


def _autocast_dtypes() -> tuple[tuple[str, torch.dtype], ...]:
    # Torch's own test for any autocast leaves Apple's devices out.
    if _any_autocast and not (_any_autocast() or torch.is_autocast_enabled("mps")):
        return ()
    kinds = ("cpu", "cuda", "xpu", "mps", "hpu", "xla", "privateuseone")
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds if torch.is_autocast_enabled(kind))


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail when the device gets here, without waiting for it."""
    _assert_async(condition, message)
