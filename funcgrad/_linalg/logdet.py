"""`logdet`, by stochastic Lanczos quadrature (Ubaru, Chen and Saad, 2017).

For a vector q of random signs and unit length, n q' log(A) q has the mean log det A. Lanczos from q gives a tridiagonal
T, and e' log(T) e approaches q' log(A) q from above. The spread over probes says nothing of that bias, so Lanczos goes
on until it is small beside the spread.
"""

import math

import torch
from torch import Tensor

from funcgrad._errors import ConvergenceError
from funcgrad._linalg.blocks import BlockDiagonal
from funcgrad._linalg.coefficients import Coefficients
from funcgrad._linalg.estimates import Estimate, exact_estimate
from funcgrad._linalg.lanczos import LanczosRecurrence
from funcgrad._linalg.linear_maps import LinearCombination, SpectrumError
from funcgrad._linalg.multiplier import Multiplier, dense_matrix, solver_run
from funcgrad._linalg.operator import Operator, not_differentiable, ranks_of_operator, with_coefficients
from funcgrad._runtime import interrupts
from funcgrad._runtime.arguments import check_count
from funcgrad._runtime.autocast import without_autocast
from funcgrad._runtime.ranks import fails_together

_STEPS_AT_ONCE = 8
_DENSE_UP_TO = 4096
_GRID_STEP = 0.5
# The mean logarithm of an eigenvalue need not be more accurate than this.
_NEGLIGIBLE = 1e-6
_FAILURE_PROBABILITY = 1e-6


@interrupts.safe
@fails_together(ranks_of_operator)
def logdet(
    op: Operator,
    *,
    probes: int = 16,
    max_steps: int = 5000,
    generator: torch.Generator | None = None,
    progress: bool = False,
) -> Estimate:
    """The logarithm of the determinant of a positive definite operator, as in a Laplace approximation's evidence.

    It is in closed form for a Kronecker or diagonal operator, also when scaled and damped, and exact for a small one.
    Otherwise it is estimated by stochastic Lanczos quadrature. That takes as many steps as it needs to make its bias
    small beside the standard error, and to rule out an eigenvalue that is not positive: at worst a few times the
    square root of the condition number.

    The closed form is differentiable in tensors that were passed to `damped` or `*`, such as a prior's precision.

    Args:
        op: The matrix. A Gauss-Newton or Fisher matrix needs `.damped(amount)`.
        probes: The number of random vectors. The standard error falls with its square root.
        max_steps: The most products for each probe.
        generator: The source of the probes. By default torch's global one.
        progress: Show a progress bar.

    Returns:
        An `Estimate` with a scalar `value` and `stderr`.

    Raises:
        ValueError: If the operator is not positive definite to working precision.
        ConvergenceError: If `max_steps` are too few. Its `.result` is the `Estimate` so far, which is too high.

    >>> logdet(Operator(lambda v: math.e * v, 3))
    Estimate(value=3, stderr=0, products=3)
    """
    check_count("probes", probes, 2)
    check_count("max_steps", max_steps, 2)
    matrix, coefficients = with_coefficients(op)
    if coefficients is not None:
        return _differentiable_logdet(matrix, coefficients)
    with solver_run(matrix, generator, progress) as A:
        if (value := matrix.logdet()) is not None:
            return exact_estimate(A, value)
        if A.size <= min(32 * probes, _DENSE_UP_TO):
            return _dense_logdet(A)
        return _by_quadrature(A, probes, max_steps)


def _differentiable_logdet(matrix: LinearCombination, coefficients: Coefficients) -> Estimate:
    ((_, part),) = matrix.parts
    assert isinstance(part, BlockDiagonal)
    value = None
    if matrix.logdet() is not None:
        with without_autocast(matrix.space.widest.device):
            value = part.differentiable_logdet(coefficients)
    if value is None:
        raise not_differentiable()
    like = matrix.space.solver_like()
    return Estimate(value.to(like), torch.zeros_like(like), 0)


def _zero_level(A: Multiplier) -> float:
    """An eigenvalue below this share of the largest cannot be told from zero."""
    return 2 * torch.finfo(A.like.dtype).eps


def _not_positive_definite(A: Multiplier) -> SpectrumError:
    return SpectrumError(
        f"The operator is not positive definite, or is singular to the precision of {A.like.dtype}, so it has no log "
        f"determinant. Use op.damped(amount); for a Hessian, ggn_operator has no negative eigenvalues."
    )


def _dense_logdet(A: Multiplier) -> Estimate:
    eigenvalues = torch.linalg.eigvalsh(dense_matrix(A))
    if eigenvalues[0] <= _zero_level(A) * eigenvalues[-1]:
        raise _not_positive_definite(A)
    return exact_estimate(A, float(eigenvalues.log().sum()))


def _by_quadrature(A: Multiplier, probes: int, max_steps: int) -> Estimate:
    """The probes run in groups that fit in memory. The first group shows that the matrix is positive definite."""
    groups = math.ceil(probes / max(3, A.room(4 * probes) // 4))
    samples = torch.zeros(0, dtype=torch.float64, device="cpu")
    drifts = samples
    for group in range(groups):
        quadrature = _Quadrature(A, len(range(group, probes, groups)), min(_STEPS_AT_ONCE, max_steps))
        while True:
            all_samples = torch.cat([samples, quadrature.values()])
            sampling_error = float(all_samples.std()) / math.sqrt(probes)
            is_settled = quadrature.drifts().mean() <= max(sampling_error / 4, _NEGLIGIBLE)
            if is_settled and (group > 0 or quadrature.rules_out_negative_eigenvalues()):
                break
            if A.size <= _DENSE_UP_TO and A.count >= 2 * A.size:
                return _dense_logdet(A)
            if quadrature.steps() >= max_steps:
                goal = "rule out an eigenvalue that is not positive" if is_settled else "make the quadrature accurate"
                raise ConvergenceError(
                    f"logdet needs more than {max_steps} steps to {goal}. The operator is singular or badly "
                    f"conditioned: use op.damped(amount), or raise max_steps.",
                    _estimate(A, all_samples, torch.cat([drifts, quadrature.drifts()])),
                )
            quadrature.advance(min(_STEPS_AT_ONCE, max_steps - quadrature.steps()))
        samples = all_samples
        drifts = torch.cat([drifts, quadrature.drifts()])
    return _estimate(A, samples, drifts)


def _estimate(A: Multiplier, samples: Tensor, drifts: Tensor) -> Estimate:
    mean = float(samples.mean())
    sampling_error = float(samples.std()) / math.sqrt(len(samples))
    rounding_error = torch.finfo(A.like.dtype).eps * (1 + abs(mean))
    stderr = math.hypot(sampling_error, float(drifts.mean()), rounding_error)
    return Estimate(A.like.new_full((), A.size * mean), A.like.new_full((), A.size * stderr), A.count)


class _Quadrature:
    """e' log(T) e for several probes, brought up to date at each step without an eigendecomposition.

    log(x / a) is the integral over t > 0 of 1 / (a + t) - 1 / (x + t), here by the trapezoidal rule in log t. With
    the pivots d[j] of T + t, and c[0] = 1, c[j + 1] = c[j] (beta[j + 1] / d[j])^2, the resolvent e' (T + t)^-1 e is the
    sum of c[j] / d[j]. One further shift, just below zero, tests definiteness: there all pivots must be positive.
    """

    def __init__(self, A: Multiplier, count: int, first_steps: int) -> None:
        self.A = A
        self.lanczos = LanczosRecurrence(A, A.signs(count))
        self.history: list[Tensor] = []
        """For each step, each probe's value."""
        alphas, betas = self.lanczos.run(first_steps)
        self.size = float((alphas.abs() + betas).max())
        """T is taken in units of this, which is near its norm, so that a = 1."""
        if not self.size:
            raise _not_positive_definite(A)
        self.grid = torch.arange(-72, 36, _GRID_STEP, dtype=torch.float64, device="cpu").exp()
        self.shifts = torch.cat([self.grid.new_full((1,), -_zero_level(self.A)), self.grid])
        self.c = self.grid.new_ones(count, len(self.shifts))
        self.resolvents = torch.zeros_like(self.c)
        self.pivot_corrections = torch.zeros_like(self.c)
        self.is_exhausted = torch.zeros(count, 1, dtype=torch.bool, device="cpu")
        self.christoffel_sums = self.grid.new_ones(count)
        self._add_steps(alphas, betas)

    def steps(self) -> int:
        return len(self.history)

    def advance(self, steps: int) -> None:
        self._add_steps(*self.lanczos.run(steps))

    def _add_steps(self, alphas: Tensor, betas: Tensor) -> None:
        for alpha, beta in zip(alphas.T, betas.T):
            self._add_step(alpha[:, None] / self.size, beta[:, None] / self.size)

    def _add_step(self, alpha: Tensor, beta: Tensor) -> None:
        pivots = (alpha + self.shifts - self.pivot_corrections).masked_fill_(self.is_exhausted, 1)
        if (pivots <= 0).any():
            raise _not_positive_definite(self.A)
        self.resolvents += self.c / pivots
        self.c *= (beta / pivots).square()
        self.pivot_corrections = beta.square() / pivots
        self.is_exhausted |= beta == 0
        self.christoffel_sums += 1 / self.c[:, 0]
        integrand = (1 / (1 + self.grid) - self.resolvents[:, 1:]) * self.grid
        self.history.append(_GRID_STEP * integrand.sum(1) + math.log(self.size) + math.log(self.A.unit))

    def values(self) -> Tensor:
        """For each probe, its estimate of the mean logarithm of an eigenvalue."""
        return self.history[-1]

    def drifts(self) -> Tensor:
        """How far each value fell in the second half of the steps. It stands for what is left of the bias."""
        return (self.history[self.steps() // 2 - 1] - self.history[-1]).abs()

    def rules_out_negative_eigenvalues(self) -> bool:
        """1 / c[j] is the square of the probe's j-th orthonormal polynomial at the first shift.

        A probe's weight on the eigenvalues below that point is at most one over the sum of those squares. Any one
        eigenvalue gets 1 / n on average, and much less from all probes only with about `_FAILURE_PROBABILITY`.
        """
        share = min(0.1, _FAILURE_PROBABILITY ** (2 / len(self.christoffel_sums)))
        return bool((1 / self.christoffel_sums).mean() <= share / self.A.size)
