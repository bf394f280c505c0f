"""`trace` and `diagonal`, by Hutchinson's estimator after deflation (Hutch++: Meyer et al., 2021).

For a projection P onto the dominant directions, A = (PA + AP - PAP) + (I - P) A (I - P). The first part is known
exactly. Only the second is sampled, by probes that are independent of P, so their spread gives the standard error.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from funcgrad._errors import ConvergenceError
from funcgrad._linalg import vectors
from funcgrad._linalg.multiplier import Multiplier, orthonormalise, solver_run
from funcgrad._linalg.operator import Operator, matrix_of, ranks_of_operator
from funcgrad._linalg.vectors import inner
from funcgrad._runtime import interrupts
from funcgrad._runtime.arguments import check_count, check_tolerance
from funcgrad._runtime.devices import widest_float
from funcgrad._runtime.display import Result
from funcgrad._runtime.ranks import fails_together

_AT_ONCE = 16

Reduce = Callable[[Tensor], Tensor]
"""From a diagonal `(n,)` to what is wanted of it."""


@dataclass(frozen=True, repr=False)
class Estimate(Result):
    """The result of `trace`, `diagonal` or `logdet`."""

    value: Tensor
    stderr: Tensor
    """The standard error of each entry of `value`. Zero where it is exact."""
    products: int


@interrupts.safe
@fails_together(ranks_of_operator)
def trace(
    op: Operator,
    *,
    products: int = 128,
    tol: float | None = None,
    max_products: int = 10_000,
    generator: torch.Generator | None = None,
    progress: bool = False,
) -> Estimate:
    """The sum of the eigenvalues, with its standard error: a measure of sharpness, or of effective dimension.

    It is in closed form for Kronecker and diagonal operators, and exact if there are no more rows than `products`.
    Otherwise it is estimated by Hutch++ (Meyer et al., 2021).

    Args:
        op: The matrix.
        products: How many to spend.
        tol: If given, it goes on until the standard error is at most `tol` times the value.
        max_products: The most to spend on `tol`.
        generator: The source of the probes. By default torch's global one.
        progress: Show a progress bar.

    Returns:
        An `Estimate` with a scalar `value` and `stderr`.

    Raises:
        ConvergenceError: If `max_products` do not reach `tol`. Its `.result` is the `Estimate` so far.

    >>> trace(Operator(lambda v: 2 * v, 5))
    Estimate(value=10, stderr=0, products=5)
    """
    budget = _Budget(products, tol, max_products)
    with solver_run(matrix_of(op), generator, progress, budget.expected(op)) as A:
        if (value := A.matrix.trace()) is not None:
            return exact_estimate(A, value)
        return _estimate(A, lambda entries: vectors.total(entries).to(widest_float(entries.device)), budget)


@interrupts.safe
@fails_together(ranks_of_operator)
def diagonal(
    op: Operator,
    *,
    products: int = 128,
    tol: float | None = None,
    max_products: int = 10_000,
    generator: torch.Generator | None = None,
    progress: bool = False,
) -> Estimate:
    """The diagonal, with each entry's standard error: for pruning, or for a preconditioner.

    It is in closed form for Kronecker and diagonal operators, and exact if there are no more rows than `products`.
    Otherwise it is estimated from random signs after deflation, and an entry may come out with the wrong sign.

    Args:
        op: The matrix.
        products: How many to spend.
        tol: If given, it goes on until the norm of the standard errors is at most `tol` times that of the diagonal.
        max_products: The most to spend on `tol`.
        generator: The source of the probes. By default torch's global one.
        progress: Show a progress bar.

    Returns:
        An `Estimate` whose `value` and `stderr` are `(n,)`. `op.unravel` gives them the parameters' structure.

    Raises:
        ConvergenceError: If `max_products` do not reach `tol`. Its `.result` is the `Estimate` so far.

    >>> diagonal(Operator(lambda v: 2 * v, 3)).value
    tensor([2., 2., 2.])
    """
    budget = _Budget(products, tol, max_products)
    with solver_run(matrix_of(op), generator, progress, budget.expected(op)) as A:
        if (value := A.matrix.diagonal()) is not None:
            return exact_estimate(A, value)
        try:
            return _as_vectors(A, _estimate(A, lambda entries: entries, budget))
        except ConvergenceError as error:
            if isinstance(error.result, Estimate):
                error.result = _as_vectors(A, error.result)
            raise


def _as_vectors(A: Multiplier, found: Estimate) -> Estimate:
    return Estimate(A.space.as_result(found.value), A.space.as_result(found.stderr), found.products)


def exact_estimate(A: Multiplier, value: Tensor | float) -> Estimate:
    tensor = value.to(A.like) if isinstance(value, Tensor) else A.like.new_tensor(value)
    return Estimate(tensor, torch.zeros_like(tensor), A.count)


class _Budget:
    def __init__(self, products: int, tol: float | None, max_products: int) -> None:
        check_count("products", products, 4)
        check_count("max_products", max_products, 4)
        check_tolerance(tol)
        self.first = products if tol is None else min(products, max_products)
        self.tol = tol
        self.limit = max_products

    def expected(self, op: Operator) -> int | None:
        """The length of the progress bar."""
        return min(self.first, op.shape[0]) if self.tol is None else None


class _RunningMean:
    """Of samples of z * Az, by Welford's method. It keeps the root of the sum of squares, which cannot underflow."""

    def __init__(self, reduce: Reduce, offset: Tensor) -> None:
        self.reduce = reduce
        self.offset = reduce(offset)
        self.count = 0
        self.mean = torch.zeros_like(self.offset)
        self.spread = torch.zeros_like(self.offset)

    def add(self, probes: Tensor, products: Tensor) -> None:
        for probe, product in zip(probes, products):
            self.count += 1
            deviation = self.reduce(probe * product).sub_(self.mean)
            self.mean.add_(deviation, alpha=1 / self.count)
            self.spread.hypot_(deviation.mul_(math.sqrt(1 - 1 / self.count)))

    def estimate(self, A: Multiplier) -> Estimate:
        stderr = self.spread / math.sqrt(self.count * (self.count - 1))
        return Estimate((self.offset + self.mean).to(A.like), stderr.to(A.like), A.count)


def _norm(values: Tensor) -> float:
    return float(vectors.norms(values[None]) if values.ndim else values.abs())


def _from_unit_vectors(A: Multiplier, reduce: Reduce) -> Estimate:
    entries = A.empty(1)[0].zero_()
    step = max(1, A.room(256) // 2)
    for start in range(0, A.size, step):
        units = A.units(start, min(step, A.size - start))
        entries += A.product(units).mul_(units).sum(0)
    return exact_estimate(A, reduce(entries))


def _estimate(A: Multiplier, reduce: Reduce, budget: _Budget) -> Estimate:
    products = budget.first
    if A.size <= products:
        return _from_unit_vectors(A, reduce)
    room = A.room(products // 2 + 2 * _AT_ONCE + 6) - 6
    step = max(1, min(_AT_ONCE, room // 8))
    rank = max(1, min(products // 4, room // 2 - step))
    Q, AQ, known = _deflation(A, rank, step)
    plain = _RunningMean(reduce, torch.zeros_like(known))
    deflated = _RunningMean(reduce, known)
    while True:
        while A.count < products:
            Z = A.signs(min(step, products - A.count))
            AZ = A.product(Z)
            plain.add(Z, AZ)
            # (I - P) A (I - P) z, from A z and A Q.
            AZ.addmm_(inner(Z, Q).to(Z), AQ, alpha=-1)
            AZ.addmm_(inner(AZ, Q).to(Z), Q, alpha=-1)
            deflated.add(Z, AZ)
        # Deflation adds variance to a matrix that is nearly diagonal.
        is_plain_better = math.sqrt(2) * _norm(plain.spread) < _norm(deflated.spread)
        result = (plain if is_plain_better else deflated).estimate(A)
        if budget.tol is None:
            return result
        error = _norm(result.stderr)
        size = _norm(result.value)
        if error <= budget.tol * size:
            return result
        if A.count >= A.size and A.count + A.size <= budget.limit:
            return _from_unit_vectors(A, reduce)
        if A.count >= budget.limit:
            raise ConvergenceError(
                f"The standard error is {error:.2g} for a value of size {size:.2g} after {A.count} products, and tol "
                f"is {budget.tol:g}. Raise max_products or tol.",
                result,
            )
        products = min(budget.limit, products + max(_AT_ONCE, products // 2))


def _deflation(A: Multiplier, rank: int, step: int) -> tuple[Tensor, Tensor, Tensor]:
    """Orthonormal rows Q that span the range of P, their products, and the diagonal of PA + AP - PAP."""
    Q = A.empty(rank)
    AQ = A.empty(rank)
    for start in range(0, rank, step):
        stop = min(start + step, rank)
        A(A.signs(stop - start), out=Q[start:stop])
        orthonormalise(A, Q, start, stop)
        A.product(Q[start:stop], out=AQ[start:stop])
    projected = inner(Q, AQ)
    A.require_symmetric(projected, vectors.norms(AQ).max())
    known = [
        (Q[:, span] * (2 * AQ[:, span] - projected.to(Q) @ Q[:, span])).sum(0) for span in vectors.column_slices(Q)
    ]
    return Q, AQ, torch.cat(known)
