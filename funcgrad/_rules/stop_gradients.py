"""Stop-gradients that stock forward mode, or an outer transform, ignores."""

from collections.abc import Callable

import torch
from torch import Tensor

from funcgrad._rules import scope
from funcgrad._rules.operands import Result
from funcgrad._rules.registry import rule
from funcgrad._torch import levels, saved
from funcgrad._trees import tree


def no_grad_stops_tangents() -> bool:
    """Whether the code being differentiated in forward mode has turned grad mode off, which means "constant"."""
    if torch.is_grad_enabled():
        return False
    kinds = levels.transforms()
    if "jvp" not in kinds:
        return False
    depth = len(kinds) - kinds[::-1].index("jvp")
    return "grad" in kinds[depth:] or scope.current().stops_tangents.get(depth, False)


def without_tangents(function: Callable[..., tree.PyTree], /, *args: object, **kwargs: object) -> tree.PyTree:
    """Call the function as a constant of all the active transforms."""
    with levels.forward_grad_enabled(False):
        result = function(*args, **kwargs)
    if not (isinstance(result, Tensor | tuple | list | dict) and tree.tensors(result)):
        return result
    # A view would still find its base's tangent. An argument that is returned stays the same object.
    given = {id(tensor) for tensor in tree.tensors((args, kwargs))}
    return tree.map_tensors(lambda t: t if id(t) in given else t.detach(), result)


@rule(Tensor.detach_, torch.detach_, torch.ops.aten.detach_, torch.ops.aten.detach_.default)
def _detach_in_place(input: Tensor) -> Result:
    """Stock torch cuts the tensor off at the innermost level only. It also cuts off earlier uses, at second order."""
    if not (levels.is_wrapped(input) or (input.grad_fn is not None and saved.base_of(input) is input)):
        return NotImplemented
    saved.swap_tensor_impl(input, input.detach())
    return input


@rule(Tensor.data.__get__)  # type: ignore[attr-defined]
def _data(tensor: Tensor) -> Result:
    """On a transform's wrapper, stock `.data` raises or keeps the tangent."""
    return tensor.detach() if levels.is_wrapped(tensor) else NotImplemented
