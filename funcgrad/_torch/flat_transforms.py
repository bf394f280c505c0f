"""The transforms of `torch.func` as context managers, on flat lists of tensors.

The public transforms take a function, and walk a pytree of all parameters several times, which is a sixth of a call on
a small model. These take the same steps without either. Each gives its inputs as they are inside the transform, and a
function that takes a result out of it. Call that before the context ends.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.autograd import forward_ad

from funcgrad._torch import levels
from funcgrad._torch.probe import required

_reverse_level = required("torch._functorch.eager_transforms.grad_increment_nesting")
_forward_level = required("torch._functorch.eager_transforms.jvp_increment_nesting")
_vmap_level = required("torch._functorch.vmap:vmap_increment_nesting")
_load_vmap_rules = required("torch._functorch.vmap:lazy_load_decompositions")
_wrap = required("torch._C._functorch._wrap_for_grad")
_unwrap = required("torch._C._functorch._unwrap_for_grad")
_add_axis = required("torch._C._functorch._add_batch_dim")
_remove_axis = required("torch._C._functorch._remove_batch_dim")

Unwrap = Callable[[Tensor], Tensor]


@contextmanager
def vmap(tensors: Sequence[Tensor], axes: Sequence[int], randomness: str) -> Iterator[tuple[list[Tensor], Unwrap]]:
    """Over tensors whose sizes along these axes are known to agree. Results get that axis as their first."""
    _load_vmap_rules()
    size = tensors[0].shape[axes[0]]
    with _vmap_level(size, randomness) as level:
        batched = [_add_axis(tensor, axis, level) for tensor, axis in zip(tensors, axes)]
        yield batched, lambda result: _remove_axis(result, level, size, 0)


@contextmanager
def jvp(primals: Sequence[Tensor], tangents: Sequence[Tensor]) -> Iterator[tuple[list[Tensor], Unwrap]]:
    """It gives dual tensors. The caller unpacks the tangents that it wants."""
    with levels.in_forward_mode(primals) as primals:
        # All levels of forward mode share one of torch's dual levels.
        dual_level = nullcontext() if levels.has_dual_level() else forward_ad.dual_level()
        with _forward_level() as level, levels.forward_grad_enabled(True), dual_level:
            yield list(map(forward_ad.make_dual, primals, tangents)), lambda result: _unwrap(result, level)


@contextmanager
def vjp(tensors: Sequence[Tensor]) -> Iterator[tuple[list[Tensor], Unwrap]]:
    """It gives the leaves of a new graph. The caller runs `torch.autograd.grad` itself."""
    no_hooks = torch.autograd.graph.disable_saved_tensors_hooks("torch.func does not support saved tensor hooks.")
    with no_hooks, _reverse_level() as level, torch.enable_grad():
        with levels.allow_requires_grad(True):
            leaves = [_wrap(tensor, level).requires_grad_() for tensor in tensors]
        yield leaves, lambda result: _unwrap(result, level)
