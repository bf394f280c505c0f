"""Apply an autograd Function under `torch.func` without stock `apply`'s overhead.

Stock `apply` builds a class and walks several pytrees at each level, about a millisecond under `jvp(grad)`. This takes
the same steps for a Function of the form `(constant, *tensors or None) -> tuple` whose outputs are new tensors and
whose vmap rule puts the batch axis first. A torch without these APIs gets stock `apply`. benchmarks/shortcuts.py
measures the difference.
"""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor

from funcgrad._torch import levels
from funcgrad._torch.probe import optional

_peek = optional("torch._C._functorch.peek_interpreter_stack")
_pop = optional("torch._C._functorch.pop_dynamic_layer_stack")
_push = optional("torch._C._functorch.push_dynamic_layer_stack")
_unwrap_if_dead = optional("torch._C._functorch.unwrap_if_dead")
_unbatch = optional("torch._C._functorch._unwrap_batched")
_batch = optional("torch._C._functorch._add_batch_dim")
_unwrap = optional("torch._C._functorch._unwrap_for_grad")
_wrap = optional("torch._C._functorch._wrap_for_grad")
_is_allowed = optional("torch._C._functorch.get_single_level_autograd_function_allowed")
_allow = optional("torch._C._functorch.set_single_level_autograd_function_allowed")
_interpreter = optional("torch._functorch.pyfunctorch.coerce_cinterpreter")
_GradLevel = optional("torch._C._functorch.CGradInterpreterPtr")
_JvpLevel = optional("torch._C._functorch.CJvpInterpreterPtr")
_SingleLevel = optional("torch.autograd.function._SingleLevelFunction")
_VmapInfo = optional("torch._functorch.autograd_function.VmapInfo")
_set_reverse_mode = optional("torch._C._set_grad_enabled")
_set_forward_mode = optional("torch._C._set_fwd_grad_enabled")
_GRAD, _JVP, _VMAP = (optional(f"torch._C._functorch:TransformType.{name}") for name in ("Grad", "Jvp", "Vmap"))

AVAILABLE = all(
    [
        *(_peek, _pop, _push, _interpreter, _GradLevel, _JvpLevel),
        *(_unwrap_if_dead, _unbatch, _batch, _unwrap, _wrap),
        *(_is_allowed, _allow, _SingleLevel, _VmapInfo, _set_reverse_mode, _set_forward_mode),
        None not in (_GRAD, _JVP, _VMAP),
    ]
)

T = TypeVar("T")
Operands = tuple[Tensor | None, ...]


def _map_tensors(fn: Callable[..., T], tensors: Iterable[Tensor | None], *args: object) -> tuple[T | None, ...]:
    return tuple([None if t is None else fn(t, *args) for t in tensors])


def _with_grad_modes(reverse: bool, forward: bool, fn: Callable[..., Operands], *args: object) -> Operands:
    """Call `fn` with reverse and forward AD on or off. Torch's context managers cost more than a small kernel."""
    before = torch.is_grad_enabled(), levels.is_forward_grad_enabled()
    try:
        _set_reverse_mode(reverse)
        _set_forward_mode(forward)
        return fn(*args)
    finally:
        _set_reverse_mode(before[0])
        _set_forward_mode(before[1])


def _needs_graph(tensors: Operands) -> bool:
    """Whether autograd may record a call on these tensors at the top level."""
    return torch.is_grad_enabled() and True in [t.requires_grad for t in tensors if t is not None]


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Operands]:
    """A faster `function.apply`."""

    def apply(constant: object, *tensors: Tensor | None) -> Operands:
        if not AVAILABLE:
            return function.apply(constant, *tensors)
        tensors = _map_tensors(_unwrap_if_dead, tensors)
        top = _peek()
        if top is None:
            if _needs_graph(tensors) or levels.plain_tensors_may_have_tangents():
                return one_level.apply(constant, *tensors)
            return apply_without_graph(constant, tensors)
        kind = top.key()
        if kind == _VMAP:
            return under_vmap(constant, tensors)
        if kind not in (_GRAD, _JVP):
            return function.apply(constant, *tensors)
        # In a backward pass or a jvp rule, the top level mostly has nothing to record.
        if not (_needs_graph(tensors) if kind == _GRAD else levels.is_forward_grad_enabled()):
            return forward(constant, *tensors)
        level = _GradLevel(top) if kind == _GRAD else _JvpLevel(top)
        allowed = _is_allowed()
        try:
            _allow(True)
            return one_level.apply(constant, *_map_tensors(level.lift, tensors))
        finally:
            _allow(allowed)

    def apply_without_graph(constant: object, tensors: Operands) -> Operands:
        """As `apply` runs the forward pass, but with no node. Tensors that it captures may still give it a graph."""
        outputs = _with_grad_modes(False, False, function.forward, constant, *tensors)
        return tuple([t.detach() if t is not None and t.requires_grad else t for t in outputs])

    def under_vmap(constant: object, tensors: Operands) -> Operands:
        level = _interpreter(_peek())
        plain, axes = zip(*(pair or (None, None) for pair in _map_tensors(_unbatch, tensors, level.level())))
        info = _VmapInfo(level.batch_size(), level.randomness())
        layer = _pop()
        try:
            if all(axis is None for axis in axes):
                return apply(constant, *tensors)
            outputs = function.vmap(info, (None, *axes), constant, *plain)[0]
        finally:
            _push(layer)
        return _map_tensors(_batch, outputs, 0, level.level())

    def forward(constant: object, *tensors: Tensor | None) -> Operands:
        """The Function at the top level only: its forward pass is the same Function at the level below."""
        top = _peek()
        if top is None:
            return function.forward(constant, *tensors)
        level = top.level()
        inner = _map_tensors(_unwrap, tensors, level)
        # Autograd turned both modes off for this level. Those below need them, unless they were off when it began.
        is_reverse = top.key() == _GRAD
        records = _GradLevel(top).prevGradMode() if is_reverse else True
        has_tangents = True if is_reverse else _JvpLevel(top).prevFwdGradMode()
        layer = _pop()
        try:
            outputs = _with_grad_modes(records, has_tangents, apply, constant, *inner)
        finally:
            _push(layer)
        return _map_tensors(_wrap, outputs, level)

    if not AVAILABLE:
        return function.apply
    members = {name: staticmethod(getattr(function, name)) for name in ("setup_context", "backward", "jvp")}
    one_level: type[torch.autograd.Function] = type(
        function.__name__, (_SingleLevel,), {**members, "forward": staticmethod(forward), "__module__": __name__}
    )
    return apply
