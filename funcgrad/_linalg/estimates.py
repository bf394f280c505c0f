"""`trace` and `diagonal`, by Hutchinson's estimator after deflation (Hutch++: Meyer et al., 2021).

For a projection P onto the dominant directions, A = (PA + AP - PAP) + (I - P) A (I - P). The first part is known
exactly. Only the second is sampled, by probes that are independent of P, so their spread gives the standard error.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from funcgrad._errors import ConvergenceError
from funcgrad._linalg import vectors
from funcgrad._linalg.operator import Operator
from funcgrad._linalg.vectors import Multiplier, inner
from funcgrad._runtime.display import Result

_AT_ONCE = 16


@dataclass(frozen=True, repr=False)
class Estimate(Result):
    """The result of `trace` or `diagonal`."""

    value: Tensor
    stderr: Tensor
    """The standard error of each entry of `value`. Zero where it is exact."""
    products: int


def trace(
    op: Operator,
    *,
    products: int = 128,
    tol: float | None = None,
    max_products: int = 10_000,
    generator: torch.Generator | None = None,
    progress: bool = False,
) -> Estimate:
    """The sum of the eigenvalues, with its standard error, from `products` products. Exact if there are no more rows.

    With `tol`, it goes on until the standard error is at most `tol` times the value, and raises `ConvergenceError`
    after `max_products`.

    >>> trace(Operator(lambda v: 2 * v, 5))
    Estimate(value=10, stderr=0, products=5)
    """
    return _estimate(op, True, products, tol, max_products, generator, progress)


def diagonal(
    op: Operator,
    *,
    products: int = 128,
    tol: float | None = None,
    max_products: int = 10_000,
    generator: torch.Generator | None = None,
    progress: bool = False,
) -> Estimate:
    """The diagonal `(n,)`, with each entry's standard error. The arguments are those of `trace`; `tol` is on norms.

    >>> diagonal(Operator(lambda v: 2 * v, 3)).value
    tensor([2., 2., 2.])
    """
    return _estimate(op, False, products, tol, max_products, generator, progress)


class _Mean:
    """Of samples of z * Az, or of its sum, by Welford's method."""

    def __init__(self, summed: bool, offset: Tensor) -> None:
        self.summed, self.offset, self.count = summed, self.reduced(offset, summed), 0
        self.mean, self.deviations = torch.zeros_like(self.offset), torch.zeros_like(self.offset)

    @staticmethod
    def reduced(row: Tensor, summed: bool) -> Tensor:
        return row.sum().double() if summed else row

    def add(self, probes: Tensor, products: Tensor) -> None:
        for probe, product in zip(probes, products):
            self.count += 1
            shift = self.reduced(probe * product, self.summed).sub_(self.mean)
            self.deviations.addcmul_(shift, shift, value=1 - 1 / self.count)
            self.mean.add_(shift, alpha=1 / self.count)

    def estimate(self, A: Multiplier) -> Estimate:
        stderr = (self.deviations / (self.count * (self.count - 1))).sqrt()
        return Estimate((self.offset + self.mean).to(A.like), stderr.to(A.like), A.count)


def _exactly(A: Multiplier, summed: bool) -> Estimate:
    entries, step = [], max(1, A.room(256) // 2)
    for start in range(0, A.size, step):
        units = A.empty(min(step, A.size - start)).zero_()
        units.diagonal(start).fill_(1)
        entries.append(A(units).diagonal(start).clone())
    value = torch.cat(entries).sum() if summed else torch.cat(entries)
    return Estimate(value, torch.zeros_like(value), A.count)


def _estimate(
    op: Operator, summed: bool, products: int, tol: float | None, limit: int, generator: object, progress: bool
) -> Estimate:
    vectors.check_count("products", products, 4)
    vectors.check_count("max_products", limit, 4)
    vectors.check_tolerance(tol)
    products = products if tol is None else min(products, limit)
    total = min(products, op.shape[0]) if tol is None and isinstance(op, Operator) else None
    with vectors.multiplier(op, generator, progress, total) as A:
        if A.size <= products:
            return _exactly(A, summed)
        room = A.room(products // 2 + 2 * _AT_ONCE + 6) - 6
        step = max(1, min(_AT_ONCE, room // 8))
        Q, AQ, known = _deflation(A, max(1, min(products // 4, room // 2 - step)), step)
        plain, deflated = _Mean(summed, torch.zeros_like(known)), _Mean(summed, known)
        while True:
            while A.count < products:
                AZ = A(Z := A.signs(min(step, products - A.count)))
                plain.add(Z, AZ)
                along = inner(Z, Q).to(Z)
                Z.addmm_(along, Q, alpha=-1)
                AZ.addmm_(along, AQ, alpha=-1)
                AZ.addmm_(inner(AZ, Q).to(Z), Q, alpha=-1)
                deflated.add(Z.addmm_(along, Q), AZ)
            # Deflation adds variance to a matrix that is nearly diagonal.
            result = (plain if 2 * plain.deviations.sum() < deflated.deviations.sum() else deflated).estimate(A)
            if tol is None or result.stderr.norm() <= tol * result.value.norm():
                return result
            if A.count >= A.size and A.count + A.size <= limit:
                return _exactly(A, summed)
            if A.count >= limit:
                raise ConvergenceError(
                    f"The standard error is {result.stderr.norm() / result.value.norm():.2g} of the value after "
                    f"{A.count} products, and tol is {tol:g}. Raise max_products or tol.",
                    result,
                )
            products = min(limit, products + max(_AT_ONCE, products // 2))


def _deflation(A: Multiplier, rank: int, step: int) -> tuple[Tensor, Tensor, Tensor]:
    """Orthonormal rows Q that span the range of P, their products, and the diagonal of PA + AP - PAP."""
    Q, AQ = A.empty(rank), A.empty(rank)
    for start in range(0, rank, step):
        stop = min(start + step, rank)
        A(A.signs(stop - start), out=Q[start:stop])
        vectors.orthonormalise(A, Q, start, stop)
        A(Q[start:stop], out=AQ[start:stop])
    projected = inner(Q, AQ)
    A.require_symmetric(projected, vectors.norms(AQ).max())
    known = [(Q[:, span] * (2 * AQ[:, span] - projected.to(Q) @ Q[:, span])).sum(0) for span in vectors.spans(Q)]
    return Q, AQ, torch.cat(known)
