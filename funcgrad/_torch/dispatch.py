"""Apply an autograd Function under `torch.func` without stock `apply`'s overhead.

Stock `apply` builds a class and walks several pytrees at each level, about a millisecond under `jvp(grad)`. This takes
the same steps for a Function of the form `(constant, *tensors or None) -> tuple` whose outputs are new tensors and
whose vmap rule puts the batch axis first. A torch without these APIs gets stock `apply`. benchmarks/shortcuts.py
measures the difference.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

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
_forward_grad = optional("torch.autograd.forward_ad._set_fwd_grad_enabled")

AVAILABLE = all(
    [
        *(_peek, _pop, _push, _interpreter, _GradLevel, _JvpLevel),
        *(_unwrap_if_dead, _unbatch, _batch, _unwrap, _wrap),
        *(_is_allowed, _allow, _SingleLevel, _VmapInfo, _forward_grad),
    ]
)

Operands = tuple[Tensor | None, ...]


def _each(fn: Callable[..., Any], tensors: Iterable[Tensor | None], *args: object) -> tuple[Any, ...]:
    return tuple(None if t is None else fn(t, *args) for t in tensors)


def vmap(fn: Callable[..., list[Tensor]], tensors: list[Tensor], axes: list[int], randomness: Any) -> list[Tensor]:
    return torch.vmap(fn, tuple(axes), randomness=randomness)(*tensors)


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Operands]:
    """A faster `function.apply`."""

    def apply(constant: object, *tensors: Tensor | None) -> Operands:
        if not AVAILABLE:
            return function.apply(constant, *tensors)
        tensors = _each(_unwrap_if_dead, tensors)
        top = _peek()
        if top is None:
            return one_level.apply(constant, *tensors)
        kind = top.key().name
        if kind == "Vmap":
            return under_vmap(_interpreter(top), constant, tensors)
        if kind not in ("Grad", "Jvp"):
            return function.apply(constant, *tensors)
        level = _GradLevel(top) if kind == "Grad" else _JvpLevel(top)
        allowed = _is_allowed()
        try:
            _allow(True)
            return one_level.apply(constant, *_each(level.lift, tensors))
        finally:
            _allow(allowed)

    def under_vmap(level: Any, constant: object, tensors: Operands) -> Operands:
        plain, axes = zip(*(pair or (None, None) for pair in _each(_unbatch, tensors, level.level())))
        info = _VmapInfo(level.batch_size(), level.randomness())
        layer = _pop()
        try:
            if all(axis is None for axis in axes):
                return apply(constant, *tensors)
            outputs = function.vmap(info, (None, *axes), constant, *plain)[0]
        finally:
            _push(layer)
        return _each(_batch, outputs, 0, level.level())

    def forward(constant: object, *tensors: Tensor | None) -> Operands:
        """The Function at the top level only: its forward pass is the same Function at the level below."""
        top = _peek()
        if top is None:
            return function.forward(constant, *tensors)
        level = _interpreter(top)
        inner = _each(_unwrap, tensors, level.level())
        # Autograd turned both modes off for this level; the levels below still need them.
        with torch.enable_grad(), _forward_grad(True), level.lower():
            outputs = apply(constant, *inner)
        return _each(_wrap, outputs, level.level())

    if not AVAILABLE:
        return function.apply
    members = {name: staticmethod(getattr(function, name)) for name in ("setup_context", "backward", "jvp")}
    one_level: Any = type(
        function.__name__, (_SingleLevel,), {**members, "forward": staticmethod(forward), "__module__": __name__}
    )
    return apply
