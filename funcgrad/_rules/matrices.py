"""Calls that read one triangle of a matrix, though their stock forward mode reads all of its tangent."""

from collections.abc import Callable
from types import NotImplementedType

import torch
from torch import Tensor

from funcgrad._rules.operands import in_forward_mode
from funcgrad._rules.registry import rule
from funcgrad._trees.tree import PyTree


@rule(torch.cholesky, Tensor.cholesky, torch.linalg.cholesky, torch.linalg.cholesky_ex, takes_function=True)
@rule(torch.linalg.eigh, torch.linalg.eigvalsh, takes_function=True)
def _of_symmetric(func: Callable[..., PyTree], matrix: Tensor, /, *args: object, **kwargs: object) -> PyTree:
    """Their gradient is made symmetric, so the tangent must be too."""
    if not in_forward_mode() or matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        return NotImplemented
    symmetric = (matrix + matrix.mH) / 2
    return func(matrix.detach() + (symmetric - symmetric.detach()), *args, **kwargs)


@rule(torch.linalg.pinv)
def _pinv(matrix: Tensor, *args: object, **kwargs: object) -> PyTree:
    is_hermitian = args[1] if len(args) > 1 else kwargs.get("hermitian")
    return _of_symmetric(torch.linalg.pinv, matrix, *args, **kwargs) if is_hermitian else NotImplemented


@rule(torch.triangular_solve, Tensor.triangular_solve)
def _triangular_solve(
    b: Tensor, A: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False, **options: object
) -> tuple[Tensor, ...] | NotImplementedType:
    if options or A.ndim < 2 or not in_forward_mode():
        return NotImplemented
    solution = torch.linalg.solve_triangular(
        A.mT if transpose else A, b, upper=upper != transpose, unitriangular=unitriangular
    )
    coefficients = A.expand(*solution.shape[:-2], -1, -1).clone()
    return torch.return_types.triangular_solve((solution, coefficients))
