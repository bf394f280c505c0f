"""Linear systems on plain rows: by a closed form or by iteration. `solve` and `Operator.inverse` both rest on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from funcgrad._errors import ConvergenceError
from funcgrad._linalg import vectors
from funcgrad._linalg.krylov import Krylov
from funcgrad._linalg.linear_maps import LinearCombination, LinearMap, SpectrumError
from funcgrad._linalg.multiplier import Multiplier
from funcgrad._linalg.space import joined
from funcgrad._linalg.vectors import column, dots, norms, ratio
from funcgrad._runtime.arguments import check_count, check_tolerance
from funcgrad._runtime.autocast import without_autocast

# A closed form is as exact as its dtype allows, yet rounding leaves a residual of epsilon times the condition number.
# One above this means that the matrix is singular to working precision.
_CLOSED_FORM_TOL = 0.1


@dataclass(frozen=True)
class SolveSettings:
    tol: float | None
    max_iterations: int
    preconditioner: LinearCombination | None
    """Positive definite, and near the inverse."""
    stops_at_negative_curvature: bool = False

    def __post_init__(self) -> None:
        check_tolerance(self.tol)
        check_count("max_iterations", self.max_iterations)


class SolvedRows(NamedTuple):
    x: Tensor
    """`(k, n)`"""
    residuals: Tensor
    """`(k,)`, relative to b."""
    iterations: int
    converged: bool
    has_stopped: bool
    """Whether any row ended at negative curvature."""
    failure: str | None
    """What to tell the user, if a row missed the tolerance for another reason than that."""


def default_tolerance(precision: float) -> float:
    return max(4 * precision ** (2 / 3), 1e-10)


def finite_rows(A: Multiplier, stacks: Sequence[Tensor], name: str) -> Tensor:
    """A copy as `(k, n)`, in the solver's dtype."""
    rows = joined([vectors.as_like(stack.detach(), A.like) for stack in stacks])
    if not vectors.max_abs(rows).isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity. Pass finite vectors.")
    return rows


def solve_rows(A: Multiplier, b: Tensor, start: Tensor | None, settings: SolveSettings) -> SolvedRows:
    """It overwrites `b` and `start`."""
    # Each system is scaled to a right-hand side of unit length. In two steps, since the length may overflow.
    peak = vectors.max_abs(b)
    length = column(norms(b.div_(peak)), b)
    b.mul_(ratio(1, length))
    if start is not None:
        start.div_(peak).mul_(ratio(1, length))
    inverse = _closed_form_inverse(A.matrix, settings)
    outcome = _iterate(A, b, start, settings) if inverse is None else _apply(A, inverse, b, settings)
    outcome.x.mul_(length).mul_(peak)
    if not vectors.max_abs(outcome.x).isfinite().all():
        raise FloatingPointError(f"The solution is too large for {b.dtype}. Scale b down, or use op.damped(amount).")
    return outcome


def _closed_form_inverse(matrix: LinearCombination, settings: SolveSettings) -> LinearCombination | None:
    """None also for a singular matrix, since the system may still have a solution, which iteration finds."""
    try:
        # Only a positive definite matrix has a log determinant, and no negative curvature to stop at.
        if settings.stops_at_negative_curvature and matrix.logdet() is None:
            return None
        return matrix.power(-1)
    except SpectrumError:
        return None


def _apply(A: Multiplier, inverse: LinearCombination, b: Tensor, settings: SolveSettings) -> SolvedRows:
    x = Multiplier(inverse).product(b)
    residuals = norms(A.product(x).sub_(b))
    tol = settings.tol or _CLOSED_FORM_TOL
    worst = float(residuals.max())
    failure = None
    if not worst <= tol:
        failure = (
            f"solve reached a residual of {worst:.2g} in closed form, and tol is {tol:g}. The operator is singular or "
            f"too badly conditioned for {b.dtype}: use op.damped(amount), or raise tol."
        )
    return SolvedRows(x, residuals, 0, failure is None, False, failure)


def _iterate(A: Multiplier, b: Tensor, start: Tensor | None, settings: SolveSettings) -> SolvedRows:
    tol = settings.tol or default_tolerance(A.precision)
    M = None if settings.preconditioner is None else Multiplier(settings.preconditioner)
    krylov = Krylov(A, M, tol, settings.max_iterations, settings.stops_at_negative_curvature)
    x, residuals, stopped = krylov.solve(b, start)
    if settings.stops_at_negative_curvature:
        # Where there is no descent direction yet, it is the steepest one (Nocedal and Wright, 2006, Algorithm 7.1).
        uphill = ((dots(b, x / vectors.max_abs(x)) <= 0) & (norms(b) > 0)).nonzero()[:, 0]
        if len(uphill):
            x[uphill] = b[uphill] if M is None else M.product(b[uphill]).to(b)
            residuals[uphill] = norms(A.product(x[uphill]).sub_(b[uphill]))
            stopped[uphill] = True
    if settings.tol is None and krylov.has_stalled:
        # Products in TF32 have a floor above the default of float32.
        tol = default_tolerance(A.worst_precision)
    summary = [residuals.max(), residuals.masked_fill(stopped, 0).max(), stopped.any().to(residuals)]
    worst, worst_not_stopped, has_stopped = torch.stack(summary).tolist()
    failure = None
    if not worst_not_stopped <= tol:
        failure = (
            f"solve reached a residual of {worst_not_stopped:.2g} in {krylov.iterations} iterations, and tol is "
            f"{tol:g}. The operator may be singular or badly conditioned: use op.damped(amount) or a preconditioner, "
            f"or raise tol or max_iterations."
        )
    return SolvedRows(x, residuals, krylov.iterations, worst <= tol, bool(has_stopped), failure)


class Inverse(LinearMap):
    """The inverse of a matrix that has none in closed form. Each product solves a system."""

    def __init__(self, matrix: LinearCombination, settings: SolveSettings) -> None:
        self.matrix = matrix
        self.settings = settings
        self.space = matrix.space
        self.ranks = matrix.ranks
        self.precision = max(matrix.precision, settings.tol or default_tolerance(matrix.precision))

    def __repr__(self) -> str:
        return f"inverse of ({self.matrix})"

    def write(self, outs: list[Tensor], stacks: Sequence[Tensor], scale: float) -> None:
        A = Multiplier(self.matrix)
        with without_autocast(A.like.device), vectors.on_shards(self.space):
            outcome = solve_rows(A, finite_rows(A, stacks, "V"), None, self.settings)
        if outcome.failure:
            raise ConvergenceError(f"In a product with op.inverse(), {outcome.failure}")
        for out, product in zip(outs, self.space.split(outcome.x.mul_(scale))):
            out.copy_(product)

    def power(self, exponent: float, scale: float, shifts: Sequence[float]) -> LinearCombination | None:
        if exponent != -1 or scale == 0 or any(shifts):
            return None
        return self.matrix.scaled(1 / scale)

    def require_fixed(self) -> None:
        self.matrix.require_fixed()
