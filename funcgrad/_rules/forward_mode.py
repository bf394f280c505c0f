"""Calls whose stock forward-mode rule is wrong. Most are refused, and `hvp` then runs double backward."""

import functools

import torch
from torch import Tensor

from funcgrad._errors import TransformError
from funcgrad._primitives.kernel import is_inexact
from funcgrad._rules import scope
from funcgrad._rules.operands import Result, in_forward_mode
from funcgrad._rules.registry import rule
from funcgrad._torch import levels
from funcgrad._torch.intercepted import has_tangent
from funcgrad._trees import tree

_REMEDY = "Take this derivative in reverse mode (grad, vjp or jacrev)."


def with_tangent_dtype(scalar: Tensor, args: tuple[object, ...]) -> Tensor:
    """Arithmetic between a scalar and a Python number gives a float64 tangent, which later breaks matrix products.

    `scalar` is the result of a call with these arguments. A copy casts its tangent at every level.
    """
    dtype = scalar.dtype
    if dtype in (torch.float64, torch.complex128) or not (levels.has_dual_level() and is_inexact(scalar)):
        return scalar
    if any(isinstance(arg, int | float | complex) for arg in args) and has_tangent(scalar):
        memory = levels.storage_key(scalar)
        if not any(isinstance(arg, Tensor) and levels.storage_key(arg) == memory for arg in args):
            scalar = scalar.to(dtype, copy=True)
    if scalar.requires_grad and not scalar.is_leaf and in_forward_mode():
        # The backward pass has such arithmetic too.
        scalar.register_hook(lambda cotangent: None if cotangent is None else cotangent.to(dtype, copy=True))
    return scalar


def _tangent_is_differentiated(arguments: tree.PyTree) -> bool:
    kinds = levels.derivatives()
    if "jvp" not in kinds:
        return False
    operands = [t for t in tree.tensors(arguments) if levels.is_wrapped(t)]
    if "jvp" in kinds[1:]:
        return bool(operands)
    return any(levels.physical(t).requires_grad for t in operands)


def _factorised(name: str, /, *args: Tensor, **kwargs: object) -> Result:
    """Their tangents use a factorisation that is treated as a constant."""
    if _tangent_is_differentiated((args, kwargs)):
        raise TransformError(f"torch differentiates the forward-mode derivative of {name} wrongly. {_REMEDY}")
    if name == "det" and len(args) == 1 and scope.known_order() > 2:
        # Its third derivative goes through singular vectors, and can be NaN for a regular matrix.
        sign, logarithm = torch.linalg.slogdet(*args)
        return sign * logarithm.exp() if levels.physical(sign).all() else NotImplemented
    return NotImplemented


for _name, _funcs in {
    "det": (torch.det, Tensor.det, torch.linalg.det),
    "slogdet": (torch.slogdet, Tensor.slogdet, torch.linalg.slogdet, torch.logdet, Tensor.logdet),
    "solve": (torch.linalg.solve, torch.linalg.solve_ex, torch.linalg.tensorsolve),
}.items():
    rule(*_funcs)(functools.partial(_factorised, _name))


@rule(torch.cumprod, Tensor.cumprod, Tensor.cumprod_)
def _cumprod(input: Tensor, *args: object, **kwargs: object) -> Result:
    if _tangent_is_differentiated(input) and (levels.physical(input) == 0).any():
        raise TransformError(f"torch differentiates the forward-mode derivative of cumprod wrongly at zeros. {_REMEDY}")
    return NotImplemented
