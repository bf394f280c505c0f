"""Where a pass in forward mode differs from a plain one: the dtypes of tangents, and what code sees of the graph."""

from types import NotImplementedType

import torch
from torch import Tensor

from funcgrad._errors import TransformError
from funcgrad._primitives.kernel import is_inexact
from funcgrad._rules import scope
from funcgrad._rules.operands import in_forward_mode
from funcgrad._rules.registry import rule
from funcgrad._torch import levels


def with_tangent_dtype(scalar: Tensor, args: tuple[object, ...]) -> Tensor:
    """Arithmetic between a scalar and a Python number gives a float64 tangent, which later breaks matrix products.

    `scalar` is the result of a call with these arguments. A copy casts its tangent at every level.
    """
    dtype = scalar.dtype
    if dtype in (torch.float64, torch.complex128) or not (levels.has_dual_level() and is_inexact(scalar)):
        return scalar
    if any(isinstance(arg, int | float | complex) for arg in args) and levels.has_tangent(scalar):
        memory = levels.storage_key(scalar)
        if not any(isinstance(arg, Tensor) and levels.storage_key(arg) == memory for arg in args):
            scalar = scalar.to(dtype, copy=True)
    if scalar.requires_grad and not scalar.is_leaf and in_forward_mode():
        # The backward pass has such arithmetic too.
        scalar.register_hook(lambda cotangent: None if cotangent is None else cotangent.to(dtype, copy=True))
    return scalar


@rule(Tensor.requires_grad.__get__)  # type: ignore[attr-defined]
def _requires_grad(tensor: Tensor) -> bool | NotImplementedType:
    """Code that adds a hook or takes a branch only if a tensor requires grad must do as it does in a plain pass."""
    return True if _tangent_replaces_graph(tensor) else NotImplemented


@rule(Tensor.grad_fn.__get__, Tensor.is_leaf.__get__, Tensor.retain_grad)  # type: ignore[union-attr, attr-defined]
def _reads_graph(tensor: Tensor) -> NotImplementedType:
    if _tangent_replaces_graph(tensor):
        raise TransformError("The code looks at a tensor's graph, and forward mode builds none. Use reverse mode.")
    return NotImplemented


def _tangent_replaces_graph(tensor: Tensor) -> bool:
    """Whether a funcgrad call tracks the tensor in forward mode only, where a plain pass would give it a graph."""
    if not scope.current().order or levels.transforms()[-1:] != ["jvp"]:
        return False
    return levels.level_of(tensor) == levels.depth() and levels.has_tangent(tensor)
