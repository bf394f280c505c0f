"""Determinants, linear solves and eigendecompositions under transforms.

The stock derivatives of determinants and solves reuse an LU factorisation as if it were a constant, which is wrong once
a tangent is itself differentiated. They also pass it to `lu_solve`, which is wrong under nested `vmap`, and under any
`vmap` they can take the factorisation of a sliced matrix for that of its transpose. Here they are written on
`lu_factor` and triangular solves, whose derivatives are right at every order.
"""

import functools
import math
from collections.abc import Sequence
from types import NotImplementedType

import torch
from torch import Tensor

from funcgrad._errors import TransformError
from funcgrad._primitives.eigen import Eigen
from funcgrad._rules import scope
from funcgrad._rules.autocast import autocast_as
from funcgrad._rules.operands import Result, count_temporaries, is_constant, tangent_is_differentiated
from funcgrad._rules.registry import rule
from funcgrad._rules.scope import TorchFunction
from funcgrad._torch import levels

_MOST_ZERO_SINGULAR_VALUES = 4


def _is_square(matrix: Tensor) -> bool:
    return matrix.ndim >= 2 and matrix.shape[-1] == matrix.shape[-2] and matrix.numel() > 0


def _needs_formula(matrix: Tensor, *others: Tensor) -> bool:
    """Whether a transform differentiates the call. Invalid operands are left to stock torch's errors."""
    if not (levels.depth() or levels.in_plain_forward_mode()):
        return False
    if not _is_square(matrix):
        return False
    if any(other.dtype != matrix.dtype or not other.ndim for other in others):
        return False
    return not all(map(is_constant, (matrix, *others)))


def _log_ratio(matrix: Tensor) -> Tensor:
    """log(det(A) / det(A.detach())), which is zero and has the derivatives of log det(A)."""
    count_temporaries(matrix, 3)
    pivots = torch.linalg.lu_factor_ex(matrix)[0].diagonal(0, -2, -1)
    return torch.where(pivots == 0, 1, pivots / pivots.detach()).log().sum(-1)


@rule(torch.det, Tensor.det, torch.linalg.det, torch.ops.aten.det.default, torch.ops.aten.linalg_det.default)
def _det(input: Tensor, **out: Tensor | None) -> Result:
    """At a singular matrix, even the stock gradient in plain autograd is zero where it should not be."""
    if out or not _is_square(input) or is_constant(input):
        return NotImplemented
    if _is_singular(input.detach()):
        return _singular_det(input)
    return _regular_det(input) if _needs_formula(input) else NotImplemented


def _is_singular(matrix: Tensor) -> bool:
    """Whether the derivatives of some matrix's det cannot be taken through its inverse.

    Rounding often leaves a singular matrix a tiny pivot. The gradient is then right, but the terms of higher
    derivatives cancel. Such a pivot is much smaller than the entries that were subtracted to give it, unlike that of
    a matrix with small rows.
    """
    LU = torch.linalg.lu_factor_ex(matrix)[0].abs()
    pivots = LU.diagonal(0, -2, -1)
    if not levels.physical(pivots).all():
        return True
    if scope.first_order_only():
        return False
    subtracted = (LU.tril(-1) * LU.mT).sum(-1)
    has_tiny_pivot = (pivots < torch.finfo(LU.dtype).eps ** 0.5 * subtracted).any(-1)
    if not levels.physical(has_tiny_pivot).any() or not levels.physical(LU).isfinite().all():
        return False
    zeros = _is_zero(torch.linalg.svdvals(matrix)).sum(-1)
    is_too_many = levels.physical(zeros).max() > _MOST_ZERO_SINGULAR_VALUES
    return bool(levels.physical(has_tiny_pivot & (zeros > 0)).any()) and not is_too_many


def _is_zero(singular_values: Tensor) -> Tensor:
    rounding = singular_values.shape[-1] * torch.finfo(singular_values.dtype).eps
    return singular_values <= rounding * singular_values[..., :1]


def _regular_det(matrix: Tensor) -> Tensor:
    return torch.linalg.det(matrix.detach()) * _log_ratio(matrix).exp()


def _singular_det(matrix: Tensor) -> Tensor:
    """For a constant P of rank k, det(A + t P) is a polynomial of degree k in t, so t = 1, ..., k + 1 give t = 0.

    P raises the k smallest singular values, which makes each of those matrices regular.
    """
    U, values, Vh = torch.linalg.svd(matrix.detach())
    largest = values[..., :1].where(values[..., :1] > 0, 1)
    is_zero = _is_zero(values)
    k = max(1, int(levels.physical(is_zero.sum(-1)).max()))
    if k > _MOST_ZERO_SINGULAR_VALUES:
        raise TransformError(
            f"det is differentiated at a matrix with {k} singular values of zero, where rounding would swamp its "
            f"derivatives. Add a small multiple of the identity."
        )
    shift = (U[..., -k:] * largest.where(is_zero, values)[..., None, -k:]) @ Vh[..., -k:, :]
    terms = [(-1) ** (t + 1) * math.comb(k + 1, t) * _regular_det(matrix + t * shift) for t in range(1, k + 2)]
    extrapolated = torch.stack(terms).sum(0)
    change = extrapolated - extrapolated.detach()
    if scope.current().order:
        # With more zeros than the order, all derivatives vanish, and only rounding would be left.
        change = change.where(is_zero.sum(-1) <= scope.known_order(), 0)
    return torch.linalg.det(matrix.detach()) + change


@rule(torch.logdet, Tensor.logdet)
def _logdet(input: Tensor) -> Result:
    return torch.logdet(input.detach()) + _log_ratio(input) if _needs_formula(input) else NotImplemented


@rule(torch.slogdet, Tensor.slogdet, torch.linalg.slogdet, takes_function=True)
def _slogdet(func: TorchFunction, /, input: Tensor, **out: object) -> tuple[Tensor, Tensor] | NotImplementedType:
    if out or not _needs_formula(input):
        return NotImplemented
    values = func(input.detach())
    sign, logarithm = values
    ratio = _log_ratio(input)
    if input.is_complex():
        sign = sign * (1j * ratio.imag).exp()
    return type(values)((sign, logarithm + ratio.real))


def _substitute(LU: Tensor, pivots: Tensor, B: Tensor, left: bool, adjoint: bool) -> Tensor:
    """`torch.linalg.lu_solve`, for A = P L U."""
    if not left:
        # X A = B means A' X' = B'.
        return _substitute(LU, pivots, B.mH, True, not adjoint).mH.resolve_conj()
    count_temporaries(LU, 4)
    P = torch.lu_unpack(LU.detach(), pivots, unpack_data=False)[0]
    solve = torch.linalg.solve_triangular
    if adjoint:
        return P @ solve(LU.mH.triu(1), solve(LU.mH.tril(), B, upper=False), upper=True, unitriangular=True)
    return solve(LU.triu(), solve(LU.tril(-1), P.mT @ B, upper=False, unitriangular=True), upper=True)


@rule(torch.linalg.lu_solve)
@autocast_as("linalg_lu_solve")
def _lu_solve(
    LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False, **out: Tensor | None
) -> Result:
    if out or B.ndim < 2 or not _needs_formula(LU, B):
        return NotImplemented
    return _substitute(LU, pivots, B, left, adjoint)


@rule(torch.lu_solve, Tensor.lu_solve)
def _old_lu_solve(input: Tensor, LU_data: Tensor, LU_pivots: Tensor, **out: Tensor | None) -> Result:
    return _lu_solve(LU_data, LU_pivots, input, **out)


@rule(torch.linalg.solve_ex)
@autocast_as("linalg_solve")
def _solve_ex(
    input: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False, **out: object
) -> tuple[Tensor, Tensor] | NotImplementedType:
    is_vector = B.ndim == 1 or B.shape == input.shape[:-1]
    if out or (is_vector and not left) or not _needs_formula(input, B):
        return NotImplemented
    LU, pivots, info = torch.linalg.lu_factor_ex(input)
    if check_errors and levels.physical(info).any():
        raise torch.linalg.LinAlgError("torch.linalg.solve: The solver failed because the input matrix is singular.")
    solution = _substitute(LU, pivots, B.unsqueeze(-1) if is_vector else B, left, False)
    if is_vector:
        solution = solution.squeeze(-1)
    return torch.return_types.linalg_solve_ex((solution, info))  # type: ignore[attr-defined]


@rule(torch.linalg.solve)
def _solve(input: Tensor, B: Tensor, **options: object) -> Result:
    solved = _solve_ex(input, B, check_errors=True, **options)
    return solved if solved is NotImplemented else solved[0]


@rule(torch.linalg.tensorsolve)
def _tensorsolve(input: Tensor, B: Tensor, dims: Sequence[int] | None = None, **out: Tensor | None) -> Result:
    if dims is not None:
        input = input.movedim(tuple(dims), tuple(range(-len(dims), 0)))
    shape = input.shape[B.ndim :]
    if out or math.prod(shape) != B.numel() or input.numel() != B.numel() ** 2:
        return NotImplemented
    solution = _solve(input.reshape(B.numel(), B.numel()), B.flatten())
    return solution if solution is NotImplemented else solution.reshape(shape)


@rule(torch.linalg.eig)
def _eig(input: Tensor, **out: object) -> tuple[Tensor, Tensor] | NotImplementedType:
    """Its stock derivatives call `solve`, and so share its faults from the second order on."""
    if out or scope.first_order_only() or not _needs_formula(input):
        return NotImplemented
    return torch.return_types.linalg_eig(Eigen(torch.linalg.eig, False)(input))  # type: ignore[attr-defined]


@rule(torch.linalg.eigh)
def _eigh(input: Tensor, UPLO: str = "L", **out: object) -> tuple[Tensor, Tensor] | NotImplementedType:
    """Its stock tangent divides by zero on a diagonal that it then overwrites, so the gradient of that is NaN."""
    if out or not (tangent_is_differentiated(input) and _needs_formula(input)):
        return NotImplemented
    decompose = functools.partial(torch.linalg.eigh, UPLO=UPLO)
    return torch.return_types.linalg_eigh(Eigen(decompose, True)(input))  # type: ignore[attr-defined]


def _values_of(decomposition: scope.Rule, /, *args: object, **kwargs: object) -> Result:
    found = decomposition(*args, **kwargs)
    return found if found is NotImplemented else found[0]


rule(torch.linalg.eigvals)(functools.partial(_values_of, _eig))
rule(torch.linalg.eigvalsh)(functools.partial(_values_of, _eigh))
