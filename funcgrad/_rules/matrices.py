"""Calls that read one triangle of a matrix, though their stock forward mode reads all of its tangent."""

from typing import Any

import torch
from torch import Tensor

from funcgrad._rules.registry import rule
from funcgrad._torch import levels


def _of_symmetric(func: Any, matrix: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Their gradient is made symmetric, so the tangent must be too."""
    if "jvp" not in levels.transforms() or matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        return NotImplemented
    if func is torch.linalg.pinv and not kwargs.get("hermitian"):
        return NotImplemented
    symmetric = (matrix + matrix.mH) / 2
    return func(matrix.detach() + (symmetric - symmetric.detach()), *args, **kwargs)


for _func in (
    *(torch.cholesky, Tensor.cholesky, torch.linalg.cholesky, torch.linalg.cholesky_ex),
    *(torch.linalg.eigh, torch.linalg.eigvalsh, torch.linalg.pinv),
):
    rule(_func)(lambda *args, func=_func, **kwargs: _of_symmetric(func, *args, **kwargs) if args else NotImplemented)


@rule(torch.triangular_solve, Tensor.triangular_solve)
def _triangular_solve(
    b: Tensor, A: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False, **options: Any
) -> Any:
    if options or A.ndim < 2 or "jvp" not in levels.transforms():
        return NotImplemented
    solution = torch.linalg.solve_triangular(
        A.mT if transpose else A, b, upper=upper != transpose, unitriangular=unitriangular
    )
    return torch.return_types.triangular_solve((solution, A.expand(*solution.shape[:-2], -1, -1).clone()))
