"""Enter a level of `torch.func`, and apply an autograd Function under it, without their per-call overhead.

Stock `Function.apply` builds a class and walks several pytrees at each level, about a millisecond under
`jvp(grad)`. This takes the same steps for a Function of the form `(constant, *tensors or None) -> tuple` whose
outputs are new tensors and whose vmap rule puts the batch axis first. A torch without these APIs gets stock `apply`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcgrad._torch import levels
from funcgrad._torch.probe import optional

_NAMES = (
    "peek_interpreter_stack",
    "pop_dynamic_layer_stack",
    "push_dynamic_layer_stack",
    "unwrap_if_dead",
    "_unwrap_batched",
    "_add_batch_dim",
    "_unwrap_for_grad",
    "_wrap_for_grad",
    "get_single_level_autograd_function_allowed",
    "set_single_level_autograd_function_allowed",
)
_found = [optional(f"torch._C._functorch.{name}") for name in _NAMES]
_peek, _pop, _push, _unwrap_if_dead, _unbatch, _batch, _unwrap, _wrap, _is_allowed, _allow = _found
_interpreter = optional("torch._functorch.pyfunctorch.coerce_cinterpreter")
_SingleLevel = optional("torch.autograd.function._SingleLevelFunction")
_VmapInfo = optional("torch._functorch.autograd_function.VmapInfo")
_forward_grad = optional("torch.autograd.forward_ad._set_fwd_grad_enabled")
_reverse_level = optional("torch._functorch.eager_transforms.grad_increment_nesting")
_vmap_level = optional("torch._functorch.vmap:vmap_increment_nesting")
_load_vmap_rules = optional("torch._functorch.vmap:lazy_load_decompositions")
_remove_batch_axis = optional("torch._C._functorch._remove_batch_dim")

AVAILABLE = all([*_found, _interpreter, _SingleLevel, _VmapInfo, _forward_grad])


def _each(fn: Callable[..., Any], tensors: Any, *args: Any) -> tuple[Any, ...]:
    return tuple(None if t is None else fn(t, *args) for t in tensors)


def vmap(fn: Callable[..., list[Tensor]], tensors: list[Tensor], axes: list[int], randomness: Any) -> list[Tensor]:
    """`torch.vmap` on flat lists whose sizes are known to agree."""
    if not (AVAILABLE and _vmap_level and _remove_batch_axis and _load_vmap_rules):
        return torch.vmap(fn, tuple(axes), randomness=randomness)(*tensors)
    _load_vmap_rules()
    size = tensors[0].shape[axes[0]]
    with _vmap_level(size, randomness) as level:
        return [
            _remove_batch_axis(t, level, size, 0) for t in fn(*(_batch(*pair, level) for pair in zip(tensors, axes)))
        ]


def at_new_level(fn: Callable[..., list[Tensor]], *leaves: list[Tensor]) -> list[Tensor]:
    """Run `fn` inside a reverse-mode level of `torch.func`, where it calls `torch.autograd.grad` itself.

    This is `vjp` for its auxiliary outputs alone, without the pytree walks that cost as much as a small model.
    """
    if not (AVAILABLE and _reverse_level):
        return torch.func.vjp(lambda *leaves: (torch.zeros((), device="cpu"), fn(*leaves)), *leaves, has_aux=True)[2]  # type: ignore[misc]
    no_hooks = torch.autograd.graph.disable_saved_tensors_hooks("torch.func does not support saved tensor hooks.")
    with no_hooks, _reverse_level() as level, torch.enable_grad():
        with levels.allow_requires_grad(True):
            wrapped = [[_wrap(t, level).requires_grad_() for t in some] for some in leaves]
        return [_unwrap(t, level) for t in fn(*wrapped)]


def quick_apply(function: Any) -> Callable[..., tuple[Any, ...]]:
    """A faster `function.apply`."""

    def apply(constant: Any, *tensors: Any) -> tuple[Any, ...]:
        if not AVAILABLE:
            return function.apply(constant, *tensors)
        tensors = _each(_unwrap_if_dead, tensors)
        if (top := _peek()) is None:
            return one_level.apply(constant, *tensors)
        level = _interpreter(top)
        if (kind := top.key().name) == "Vmap":
            return under_vmap(level, constant, tensors)
        if kind not in ("Grad", "Jvp"):
            return function.apply(constant, *tensors)
        allowed = _is_allowed()
        try:
            _allow(True)
            return one_level.apply(constant, *_each(level._cptr.lift, tensors))
        finally:
            _allow(allowed)

    def under_vmap(level: Any, constant: Any, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
        pairs = [pair or (None, None) for pair in _each(_unbatch, tensors, level.level())]
        plain, axes = zip(*pairs)
        info, layer = _VmapInfo(level.batch_size(), level.randomness()), _pop()
        try:
            if all(axis is None for axis in axes):
                return apply(constant, *tensors)
            outputs = function.vmap(info, (None, *axes), constant, *plain)[0]
        finally:
            _push(layer)
        return _each(_batch, outputs, 0, level.level())

    def forward(constant: Any, *tensors: Any) -> tuple[Any, ...]:
        if (top := _peek()) is None:
            return function.forward(constant, *tensors)
        level = _interpreter(top)
        inner = _each(_unwrap, tensors, level.level())
        # Autograd turned both modes off for this level; the levels below still need them.
        with torch.enable_grad(), _forward_grad(True), level.lower():
            outputs = apply(constant, *inner)
        return _each(_wrap, outputs, level.level())

    rules = {"forward": forward, **{name: getattr(function, name) for name in ("setup_context", "backward", "jvp")}}
    one_level: Any = AVAILABLE and type(
        function.__name__, (_SingleLevel,), {"__module__": __name__, **{k: staticmethod(v) for k, v in rules.items()}}
    )
    return apply
