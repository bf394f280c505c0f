"""Save and restore torch's thread-local mode stacks and flags."""

import torch

from funcgrad._torch import levels, locks, redirect
from funcgrad._torch.probe import required

_function_modes = required("torch._C._len_torch_function_stack")
_pop_function_mode = required("torch._C._pop_torch_function_stack")
_dispatch_modes = required("torch._C._len_torch_dispatch_stack")
_pop_dispatch_mode = required("torch._C._pop_torch_dispatch_stack")
_hooks_message = required("torch._C._autograd._saved_tensors_hooks_get_disabled_error_message")
_enable_hooks = required("torch._C._autograd._saved_tensors_hooks_enable")

# Torch has one call that leaves all levels above a depth, but on 2.9 it leaves several for each.
_LEAVE_LEVEL = {
    "grad": required("torch._C._functorch._grad_decrement_nesting"),
    "jvp": required("torch._C._functorch._jvp_decrement_nesting"),
    "vmap": required("torch._C._functorch._vmap_decrement_nesting"),
    "functionalize": required("torch._C._functorch._func_decrement_nesting"),
}

_SWITCHES = [
    (required(f"torch._C.{get}"), required(f"torch._C.{put}"))
    for get, put in (
        ("is_grad_enabled", "_set_grad_enabled"),
        ("_is_fwd_grad_enabled", "_set_fwd_grad_enabled"),
        ("_is_multithreading_enabled", "_set_multithreading_enabled"),
        ("_get_torch_function_state", "_set_torch_function_state"),
        ("is_autocast_cache_enabled", "set_autocast_cache_enabled"),
        ("_functorch.get_inplace_requires_grad_allowed", "_functorch.set_inplace_requires_grad_allowed"),
        (
            "_functorch.get_single_level_autograd_function_allowed",
            "_functorch.set_single_level_autograd_function_allowed",
        ),
    )
]

_MODE_FLAGS = (
    "_is_in_torch_dispatch_mode",
    "_is_in_non_infra_torch_dispatch_mode",
    "_is_in_any_mode_without_ignore_compile_internals",
)
"""A dispatch mode sets these globals until it exits. While they are set, torch 2.9 compiles nothing."""
_mode_globals = vars(required("torch.utils._python_dispatch"))


class ThreadState:
    """A snapshot of this thread's state."""

    def __init__(self) -> None:
        self.switches = [get() for get, _ in _SWITCHES]
        self.function_modes = _function_modes()
        self.dispatch_modes = _dispatch_modes()
        self.mode_flags = {name: _mode_globals[name] for name in _MODE_FLAGS if name in _mode_globals}
        self.depth = levels.depth()
        self.allows_hooks = _hooks_message() is None
        self.redirects = redirect.active()
        self.autocast = {kind: torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")}
        self.locks = locks.held()
        self.in_plain_forward_mode = levels.in_plain_forward_mode()

    def restore(self) -> None:
        while _function_modes() > self.function_modes:
            _pop_function_mode()
        while _dispatch_modes() > self.dispatch_modes:
            _pop_dispatch_mode(None)
        _mode_globals.update(self.mode_flags)
        for kind in reversed(levels.transforms()[self.depth :]):
            _LEAVE_LEVEL[kind]()
        if levels.forward_mode_lock not in self.locks:
            self._leave_forward_mode()
        if self.allows_hooks:
            _enable_hooks()
        redirect.activate(self.redirects)
        for kind, is_on in self.autocast.items():
            torch.set_autocast_enabled(kind, is_on)
        for (_, put), value in zip(_SWITCHES, self.switches):
            put(value)
        locks.release_all_but(self.locks)

    def _leave_forward_mode(self) -> None:
        """Its counters belong to the process, so they are set only while no other thread is in forward mode."""
        if levels.forward_mode_lock.acquire(blocking=False) and "jvp" not in levels.transforms():
            levels.reset_forward_mode(keep_dual_level=self.in_plain_forward_mode)
