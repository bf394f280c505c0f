"""Enter a level of `torch.func` with flat lists of tensors.

The public transforms walk a pytree of all parameters several times, which is a sixth of a call on a small model. These
take the same steps without pytrees. A torch that lacks one of the APIs gets the public transform.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from funcgrad._torch import levels
from funcgrad._torch.probe import optional

_reverse_level = optional("torch._functorch.eager_transforms.grad_increment_nesting")
_forward_level = optional("torch._functorch.eager_transforms.jvp_increment_nesting")
_vmap_level = optional("torch._functorch.vmap:vmap_increment_nesting")
_load_vmap_rules = optional("torch._functorch.vmap:lazy_load_decompositions")
_wrap = optional("torch._C._functorch._wrap_for_grad")
_unwrap = optional("torch._C._functorch._unwrap_for_grad")
_add_axis = optional("torch._C._functorch._add_batch_dim")
_remove_axis = optional("torch._C._functorch._remove_batch_dim")

AVAILABLE = all(
    [_reverse_level, _forward_level, _vmap_level, _load_vmap_rules, _wrap, _unwrap, _add_axis, _remove_axis]
)

Flat = Callable[..., list[Tensor]]


def vmap(fn: Flat, tensors: Sequence[Tensor], axes: Sequence[int], randomness: Any) -> list[Tensor]:
    """`torch.vmap` on tensors whose sizes along these axes are known to agree."""
    if not AVAILABLE:
        return torch.vmap(fn, tuple(axes), randomness=randomness)(*tensors)
    _load_vmap_rules()
    size = tensors[0].shape[axes[0]]
    with _vmap_level(size, randomness) as level:
        results = fn(*[_add_axis(tensor, axis, level) for tensor, axis in zip(tensors, axes)])
        return [_remove_axis(result, level, size, 0) for result in results]


def with_tangents(fn: Flat, primals: Sequence[Tensor], tangents: Sequence[Tensor]) -> list[Tensor]:
    """`jvp` for its auxiliary outputs alone, where `fn` unpacks the tangents that it wants."""
    with levels.in_forward_mode(primals) as primals:
        if not AVAILABLE:
            return torch.func.jvp(lambda *duals: (duals[0], fn(*duals)), primals, tuple(tangents), has_aux=True)[-1]
        # All levels of forward mode share one of torch's dual levels.
        dual_level = nullcontext() if levels.has_dual_level() else forward_ad.dual_level()
        with _forward_level() as level, levels.forward_grad_enabled(True), dual_level:
            return [_unwrap(result, level) for result in fn(*map(forward_ad.make_dual, primals, tangents))]


def at_new_level(fn: Flat, *leaves: list[Tensor]) -> list[Tensor]:
    """`vjp` for its auxiliary outputs alone, where `fn` calls `torch.autograd.grad` itself."""
    if not AVAILABLE:
        unused = torch.empty((), device="cpu")
        return torch.func.vjp(lambda *leaves: (unused, fn(*leaves)), *leaves, has_aux=True)[-1]  # type: ignore[return-value]
    no_hooks = torch.autograd.graph.disable_saved_tensors_hooks("torch.func does not support saved tensor hooks.")
    with no_hooks, _reverse_level() as level, torch.enable_grad():
        with levels.allow_requires_grad(True):
            wrapped = [[_wrap(leaf, level).requires_grad_() for leaf in some] for some in leaves]
        return [_unwrap(result, level) for result in fn(*wrapped)]
