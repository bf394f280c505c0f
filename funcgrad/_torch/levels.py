"""The stack of active `torch.func` transforms, and the wrappers that they put around tensors."""

import enum
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from funcgrad._torch.lazy import LazyTensor
from funcgrad._torch.locks import new_lock
from funcgrad._torch.probe import attribute, optional, required

T = TypeVar("T")

_stack = required("torch._C._functorch.get_interpreter_stack")
_is_wrapped = required("torch._C._functorch.is_functorch_wrapped_tensor")
_is_batched = required("torch._C._functorch.is_batchedtensor")
_unwrap = required("torch._C._functorch.get_unwrapped")
_batch_axis = required("torch._C._functorch.maybe_get_bdim")
_pop_level = required("torch._C._functorch.pop_dynamic_layer_stack")
_push_level = required("torch._C._functorch.push_dynamic_layer_stack")
_without_top_level = required("torch._functorch.pyfunctorch.temporarily_pop_interpreter_stack")
_unwrap_at = required("torch._C._functorch._unwrap_for_grad")
_interpreters = required("torch._functorch.pyfunctorch.retrieve_all_functorch_interpreters")
_version = attribute(Tensor, "_version")
_dual_level = attribute(forward_ad, "_current_level")
_jvp_state = optional("torch._functorch.eager_transforms")
_jvp_nesting = attribute(_jvp_state, "JVP_NESTING")

level_of: Callable[[Tensor], int] = required("torch._C._functorch.maybe_get_level")
depth: Callable[[], int] = required("torch._C._functorch.get_dynamic_layer_stack_depth")
outside_transforms = required("torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack")
allow_requires_grad = required("torch._functorch.eager_transforms.enable_inplace_requires_grad")
forward_grad_enabled = required("torch.autograd.forward_ad._set_fwd_grad_enabled")
is_forward_grad_enabled: Callable[[], bool] = required("torch._C._is_fwd_grad_enabled")
"""It is off inside a Function's forward, but not under `no_grad`."""

# torch counts dual levels in process-wide variables, so two threads cannot be in forward mode at once.
forward_mode_lock = new_lock()
_over_plain_forward_mode = threading.Event()


@contextmanager
def forward_mode_held() -> Iterator[None]:
    """Take the lock. Backward passes stay on this thread, since a device's own could wait for the lock for ever."""
    with forward_mode_lock, torch.autograd.set_multithreading_enabled(False):
        yield


def transforms() -> list[str]:
    """The active transforms, outermost first, as "grad", "jvp", "vmap" or "functionalize"."""
    stack = _stack()
    return [_name_of(level.key()) for level in stack] if stack else []


@functools.cache
def _name_of(kind: enum.Enum) -> str:
    return str(kind.name).lower()


def derivatives() -> list[str]:
    """The active transforms that differentiate, outermost first."""
    return [kind for kind in transforms() if kind in ("grad", "jvp")]


def layers(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor, and what each wrapper holds, down to the plain one."""
    yield tensor
    while _is_wrapped(tensor):
        tensor = _unwrap(tensor)
        yield tensor


def is_wrapped(tensor: Tensor) -> bool:
    """Whether the tensor belongs to a transform."""
    return bool(_is_wrapped(tensor))


def is_batched(tensor: Tensor) -> bool:
    """Whether the tensor varies over some active `vmap`."""
    while _is_wrapped(tensor):
        if _is_batched(tensor):
            return True
        tensor = _unwrap(tensor)
    return False


def vmaps_of(tensor: Tensor) -> set[int]:
    """The levels of the vmaps that the tensor varies over."""
    return {level_of(layer) for layer in layers(tensor) if _is_batched(layer)}


def without_history(tensors: list[Tensor]) -> list[Tensor] | None:
    """Cut off from reverse mode, but with their tangents. None unless the top level alone is reverse."""
    if transforms()[-1:] != ["grad"]:
        return None
    inner = [_unwrap(t) if level_of(t) == depth() else t for t in tensors]
    return None if any(map(is_tracked, inner)) else inner


def in_plain_forward_mode() -> bool:
    """Whether a `forward_ad.dual_level` is open that no transform has opened."""
    return has_dual_level() and _jvp_nesting(_jvp_state) == 0


def plain_tensors_may_have_tangents() -> bool:
    """Whether such a `dual_level` is open, also below a `jvp` of ours."""
    return in_plain_forward_mode() or _over_plain_forward_mode.is_set()


def has_dual_level() -> bool:
    """Whether some thread is in forward mode."""
    return bool(_dual_level(forward_ad) >= 0)


def reset_forward_mode(keep_dual_level: bool) -> None:
    """Set the counters back after an interrupted `jvp`."""
    _jvp_state.JVP_NESTING = 0
    if has_dual_level() and not keep_dual_level:
        forward_ad.exit_dual_level()


def is_tracked(tensor: Tensor) -> bool:
    """Whether reverse mode follows the tensor at any level. A batched wrapper's own flag is always False."""
    while not tensor.requires_grad:
        if not _is_wrapped(tensor):
            return False
        tensor = _unwrap(tensor)
    return True


def physical(tensor: Tensor) -> Tensor:
    """The plain tensor under all wrappers, with an extra axis for each `vmap` that it varies over."""
    while _is_wrapped(tensor):
        tensor = _unwrap(tensor)
    return tensor


def as_list(tensor: Tensor) -> list[int]:
    """The entries of a vector that no `vmap` varies. On torch 2.9, `tolist` raises under a transform."""
    with outside_transforms():
        return physical(tensor).tolist()


def first_sample(tensor: Tensor) -> Tensor:
    """A plain tensor of the same shape: entry 0 of every `vmap`. Call it under `outside_transforms`."""
    *wrappers, plain = layers(tensor)
    for axis in [_batch_axis(layer) for layer in reversed(wrappers) if _is_batched(layer)]:
        plain = plain.select(axis, 0)
    return plain


def common_value(tensor: Tensor) -> Tensor | None:
    """A plain tensor with the value that all samples have. None if they differ."""
    with outside_transforms():
        *wrappers, plain = layers(tensor)
        plain = plain.detach()
        for axis in [_batch_axis(layer) for layer in reversed(wrappers) if _is_batched(layer)]:
            if not (plain == plain.narrow(axis, 0, 1)).all():
                return None
            plain = plain.select(axis, 0)
        return plain


def storage_key(tensor: Tensor) -> int:
    """Equal for tensors that share memory; 0 for those that have none of their own."""
    plain = physical(tensor)
    if plain.layout != torch.strided:
        return 0
    if type(plain) is LazyTensor:
        return id(plain.lazy_storage)
    try:
        return plain.untyped_storage().data_ptr()
    except RuntimeError:
        return 0


def version(tensor: Tensor) -> int:
    """A counter that each in-place write to the tensor raises."""
    return _version(physical(tensor))


@contextmanager
def in_forward_mode(primals: Sequence[Tensor]) -> Iterator[tuple[Tensor, ...]]:
    """Make forward mode safe between threads and inside a plain `forward_ad.dual_level`. Gives the primals to use."""
    with forward_mode_held(), ExitStack() as undo:
        if in_plain_forward_mode():
            undo.callback(_over_plain_forward_mode.clear)
            _over_plain_forward_mode.set()
            _jvp_state.JVP_NESTING = 1
            undo.callback(setattr, _jvp_state, "JVP_NESTING", 0)
        # Forward mode gives a tangent its primal's strides, which must not overlap.
        yield tuple(p.contiguous() if 0 in physical(p).stride() else p for p in primals)


def jvp(fn: Callable[..., T], primals: Sequence[Tensor], tangents: tuple[Tensor, ...]) -> tuple[T, T]:
    """`torch.func.jvp`."""
    with in_forward_mode(primals) as primals:
        return torch.func.jvp(fn, primals, tangents)[:2]


def outside_inference_mode() -> AbstractContextManager[object]:
    """Undo the caller's `inference_mode`, under which derivatives come out as zeros."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


@contextmanager
def nan_check_suspended() -> Iterator[None]:
    """Keep anomaly mode's tracebacks but skip its check for NaN. The setting is the process's, so it is brief."""
    if torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled():
        with torch.autograd.set_detect_anomaly(True, check_nan=False):
            yield
    else:
        yield


def has_tangent(tensor: Tensor) -> bool:
    """Whether the tensor has a tangent at any level. Being wrapped does not imply one: every result is wrapped."""
    if not (is_wrapped(tensor) or in_plain_forward_mode()):
        return False
    popped = []
    try:
        with forward_grad_enabled(True):
            for layer in layers(tensor):
                if _is_batched(layer):
                    continue
                # A level shows its tangents only while it is the innermost.
                while depth() > max(level_of(layer), 0):
                    popped.append(_pop_level())
                if forward_ad.unpack_dual(layer).tangent is not None:
                    return True
        return False
    finally:
        for level in reversed(popped):
            _push_level(level)


def vmap_randomness() -> set[str]:
    """The values of `randomness` that the active vmaps have."""
    return {level.randomness() for level in _interpreters() if level.key().name == "Vmap"}


def tangent_below_top_level(tensor: Tensor) -> Tensor | None:
    """Inside reverse mode, the tangent that the forward mode around it has given the tensor. It is a constant here."""
    inner = _unwrap_at(tensor, depth())
    with _without_top_level():
        return forward_ad.unpack_dual(inner).tangent
