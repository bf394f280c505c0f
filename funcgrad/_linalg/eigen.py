"""`eigenpairs`, by block Lanczos with thick restarts (Wu and Simon, 2000).

A block of b vectors sees at most b copies of an eigenvalue, and b = 1 takes the fewest products. So it starts with
one, then searches the rest of the space for further copies, and begins again with a larger block if there are any.
A warm start may not see an eigenvalue at all, so it is followed by the same search.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from funcgrad._errors import ConvergenceError
from funcgrad._linalg import vectors
from funcgrad._linalg.arguments import read_vectors
from funcgrad._linalg.lanczos import LanczosRecurrence, gauss_rule, largest_weight
from funcgrad._linalg.multiplier import Multiplier, dense_matrix, orthonormalise, solver_run
from funcgrad._linalg.operator import Operator, matrix_of, ranks_of_operator
from funcgrad._linalg.systems import finite_rows
from funcgrad._linalg.vectors import as_like, norms, on_host
from funcgrad._runtime import interrupts
from funcgrad._runtime.arguments import check_count, check_tolerance
from funcgrad._runtime.display import Result
from funcgrad._runtime.memory import require_memory
from funcgrad._runtime.ranks import fails_together
from funcgrad._trees.tree import PyTree

Which = Literal["largest", "smallest", "magnitude"]

_DENSE_UP_TO = 100
_FAILURE_PROBABILITY = 1e-3


@dataclass(frozen=True, repr=False)
class Eigenpairs(Result):
    """The result of `eigenpairs`."""

    values: Tensor
    """`(k,)`, most extreme first."""
    vectors: Tensor
    """`(n, k)`, orthonormal columns. For a sharded model, a dict of DTensors `(k, *shape)` by parameter name."""
    residuals: Tensor
    """`(k,)`: the norms of `A v - value v`. An eigenvalue lies within each of its value."""
    products: int


@interrupts.safe
@fails_together(ranks_of_operator)
def eigenpairs(
    op: Operator,
    k: int = 1,
    *,
    which: Which = "largest",
    tol: float | None = None,
    max_products: int | None = None,
    basis_size: int | None = None,
    start: Eigenpairs | PyTree | None = None,
    generator: torch.Generator | None = None,
    progress: bool = False,
) -> Eigenpairs:
    """The `k` "largest" or "smallest" eigenvalues, or those of largest "magnitude", with their vectors.

    It runs Lanczos with thick restarts (Wu and Simon, 2000). Repeated eigenvalues are found as often as they occur.
    Small matrices are solved densely.

    Args:
        op: The matrix.
        k: How many.
        which: The end of the spectrum.
        tol: The largest residual, relative to the operator's norm. By default 2e-5 in float32 and 1e-9 in float64.
        max_products: After about this many, `ConvergenceError` is raised. By default 2000 + 200 k.
        basis_size: How many vectors are held. By default 3 k + 24, or what fits in memory.
        start: An earlier result, or vectors, to begin near. A search from a random vector then rules out that
            another eigenvalue has overtaken them.
        generator: The source of the starting vectors. By default torch's global one.
        progress: Show a progress bar.

    Returns:
        `Eigenpairs`, with `values` `(k,)`, most extreme first, and `vectors` `(n, k)`.

    Raises:
        ConvergenceError: If the tolerance is missed. Its `.result` is the `Eigenpairs` so far.

    >>> eigenpairs(Operator(lambda v: torch.arange(200.0) * v, 200), 2).values.round()
    tensor([199., 198.])
    """
    if which not in ("largest", "smallest", "magnitude"):
        raise ValueError(f'which is {which!r}. Pass "largest", "smallest" or "magnitude".')
    check_count("k", k)
    check_tolerance(tol)
    budget = 2000 + 200 * k if max_products is None else max_products
    wanted = 3 * k + 24 if basis_size is None else basis_size
    check_count("max_products", budget, k)
    check_count("basis_size", wanted, k + 6)
    with solver_run(matrix_of(op), generator, progress) as A:
        if k > A.size:
            raise ValueError(f"k is {k}, but the operator has only {A.size} eigenvalues. Ask for fewer.")
        near = _read_start(A, start)
        if A.size <= 5 * k + 8 or A.size <= min(_DENSE_UP_TO, budget):
            return _dense_eigenpairs(A, k, which)
        # Products in TF32 have a floor above the default of float32.
        rounding_tol = tol or _default_tol(A.worst_precision)
        settings = _EigenSettings(k, which, tol or _default_tol(A.precision), rounding_tol, budget)
        block = 1
        while True:
            size = max(k + 3 * block, A.room(wanted + 2 * (block - 1)))
            if result := _RestartedLanczos(A, settings, block, min(A.size - 1, size), near).run():
                return result
            if near is None:
                block = min(2 * block, k)
            near = None


class _EigenSettings(NamedTuple):
    k: int
    which: Which
    tol: float
    """For the residuals that the recurrence sees."""
    rounding_tol: float
    """For the rounding in the products."""
    budget: int


class _RitzPairs(NamedTuple):
    """The eigenpairs of the projected matrix, most wanted first, on the host."""

    values: Tensor
    coordinates: Tensor
    """`(known, known)`: each column is a Ritz vector in the basis."""
    residuals: Tensor
    """`(block, known)`: each column is a residual, in the block that has not been multiplied yet."""


def _default_tol(precision: float) -> float:
    return max(precision ** (2 / 3), 1e-9)


def _read_start(A: Multiplier, start: Eigenpairs | PyTree | None) -> Tensor | None:
    if start is None:
        return None
    given = read_vectors(start.vectors if isinstance(start, Eigenpairs) else start, A.matrix.space, "start")
    return finite_rows(A, given.stacks, "start") if given.count else None


def _priority(values: Tensor, which: Which) -> Tensor:
    """The larger, the more wanted."""
    return {"largest": values, "smallest": -values, "magnitude": values.abs()}[which]


def _order(values: Tensor, which: Which) -> Tensor:
    return _priority(values, which).argsort(stable=True, descending=True)


def _dense_eigenpairs(A: Multiplier, k: int, which: Which) -> Eigenpairs:
    require_memory([(40 * A.size**2, torch.device("cpu"))], f"{k:,} eigenpairs", "Ask for fewer.")
    matrix = dense_matrix(A)
    values, columns = torch.linalg.eigh((matrix + matrix.T) / 2)
    chosen = _order(values, which)[:k]
    # The residuals are those of the rounded results.
    values = values[chosen].to(A.like.dtype)
    columns = columns[:, chosen].to(A.like.dtype)
    with vectors.on_shards(A.space.whole):
        residuals = norms((matrix @ columns.double() - columns.double() * values).T)
    found = A.space.as_result(A.space.own_part(as_like(columns, A.like).T))
    return Eigenpairs(as_like(values, A.like), found, as_like(residuals, A.like), A.count)


class _RestartedLanczos:
    """Keeps `A Q[:known]' = Q[:known + block]' T` for orthonormal rows Q. T is on the host, in units of `A.unit`."""

    def __init__(self, A: Multiplier, settings: _EigenSettings, block: int, size: int, near: Tensor | None) -> None:
        needed = (size + settings.k + 2) * A.space.size * A.like.element_size()
        remedy = "Ask for fewer, or select fewer parameters."
        require_memory([(needed, A.like.device)], f"{settings.k} eigenpairs", remedy)
        self.A = A
        self.settings = settings
        self.block = block
        self.Q = A.empty(size)
        self.T = torch.zeros(size, size, dtype=torch.float64, device="cpu")
        self.known = 0
        self.norm = 0.0
        """A lower bound on the operator's norm, from the products so far."""
        self.is_warm = near is not None
        if near is None:
            A.normal(self.Q[:block])
        else:
            signs = near.new_empty(block, len(near)).normal_(generator=A.seeded()).sign_()
            torch.mm(signs * vectors.ratio(1, norms(near)).to(near), near, out=self.Q[:block])
        orthonormalise(A, self.Q, 0, block)

    @property
    def limit(self) -> float:
        """The largest residual that is allowed."""
        return self.settings.tol * self.norm

    def run(self) -> Eigenpairs | None:
        """None if it has missed an eigenvalue: the block is too small, or the warm start was far from it."""
        k = self.settings.k
        while True:
            self.extend()
            pairs = self.ritz_pairs()
            is_done = self.is_done(pairs)
            is_out_of_budget = self.A.count + self.block >= self.settings.budget
            if self.known >= k and (is_done or is_out_of_budget):
                result = self.finish(pairs, is_done)
                if (self.block < k or self.is_warm) and self.misses_an_eigenvalue(pairs, result):
                    return None
                return replace(result, products=self.A.count)
            if self.known + 2 * self.block > len(self.Q):
                self.restart(pairs)

    def extend(self) -> None:
        start = self.known
        stop = start + self.block
        self.A(self.Q[start:stop], out=self.Q[stop : stop + self.block])
        coefficients = orthonormalise(self.A, self.Q, stop, stop + self.block, recent=start - self.block)
        self.T[: stop + self.block, start:stop] = on_host(coefficients)
        self.known = stop

    def ritz_pairs(self) -> _RitzPairs:
        projected = self.T[: self.known, : self.known]
        values, coordinates = torch.linalg.eigh((projected + projected.T) / 2)
        self.norm = max(self.norm, float(values.abs().max()), float(self.T.abs().max()))
        self.A.require_symmetric(projected, self.norm)
        order = _order(values, self.settings.which)
        coordinates = coordinates[:, order]
        residuals = self.T[self.known : self.known + self.block, : self.known] @ coordinates
        return _RitzPairs(values[order], coordinates, residuals)

    def is_done(self, pairs: _RitzPairs) -> bool:
        k = self.settings.k
        values = pairs.values
        residuals = pairs.residuals.norm(dim=0)
        if len(values) < k or residuals[:k].max() > self.limit:
            return False
        if self.settings.which != "magnitude":
            return True
        # The other end of the spectrum may converge later, and yet reach further.
        last = values[k - 1]
        for i in range(k, len(values)):
            if values[i] * last < 0:
                return bool(values[i].abs() + residuals[i] <= last.abs() + 2 * self.limit)
        return True

    def rotate(self, coordinates: Tensor) -> Tensor:
        """Put these combinations of the basis in its first rows."""
        weights = as_like(coordinates.T, self.Q)
        for span in vectors.column_slices(self.Q):
            self.Q[: len(weights), span] = weights @ self.Q[: self.known, span]
        return self.Q[: len(weights)]

    def points_to_rule_out(self, values: Tensor) -> Tensor:
        """The points at which an eigenvalue may have been missed. Ruling one out rules out all further out."""
        priority = _priority(values, self.settings.which)
        beyond = priority[self.settings.k - 1] + 4 * self.limit
        if not self.is_warm:
            return values[priority > beyond]
        signs = {"largest": [1], "smallest": [-1], "magnitude": [1, -1]}[self.settings.which]
        return beyond * values.new_tensor(signs)

    def misses_an_eigenvalue(self, pairs: _RitzPairs, best: Eigenpairs) -> bool:
        """Run Lanczos from a new random vector, away from the Ritz vectors that are too accurate to hide one.

        That vector has a weight of about 1 / n on any eigenvalue, and of less than p^2 / n with probability p. Lanczos
        goes on until the weight that it could have on any point is that small, for p = `_FAILURE_PROBABILITY`.
        """
        A = self.A
        last_wanted = _priority(pairs.values, self.settings.which)[self.settings.k - 1]
        points = self.points_to_rule_out(pairs.values)
        if not len(points):
            return False
        gaps = (pairs.values[:, None] - points).abs().amin(1)
        is_accurate = pairs.residuals.norm(dim=0) < 0.05 * gaps
        is_accurate[: self.settings.k] = True
        known = self.rotate(pairs.coordinates[:, is_accurate])
        lanczos = LanczosRecurrence(A, A.normal(A.empty(1)), known)
        while A.count < self.settings.budget:
            lanczos.step()
            (alphas,), (betas,) = lanczos.coefficients()
            nodes, _ = gauss_rule(alphas, betas)
            if self.is_warm:
                # The products near the start may have been far below the norm.
                self.norm = max(self.norm, float(nodes.abs().max()))
                points = self.points_to_rule_out(pairs.values)
            if _priority(nodes, self.settings.which).max() > last_wanted + 2 * self.limit:
                return True
            if all(largest_weight(alphas, betas, x) <= _FAILURE_PROBABILITY**2 / A.size for x in points.tolist()):
                return False
        raise ConvergenceError(
            f"eigenpairs has converged, but {A.count} products did not rule out further copies of these eigenvalues, "
            f"or others beyond them. Raise max_products.",
            best,
        )

    def restart(self, pairs: _RitzPairs) -> None:
        k = self.settings.k
        keep = min(k + (len(self.Q) - k) // 3, len(self.Q) - 2 * self.block)
        self.rotate(pairs.coordinates[:, :keep])
        self.Q[keep : keep + self.block] = self.Q[self.known : self.known + self.block].clone()
        self.T.zero_()
        self.T[:keep, :keep] = pairs.values[:keep].diag()
        self.T[keep : keep + self.block, :keep] = pairs.residuals[:, :keep]
        self.known = keep

    def finish(self, pairs: _RitzPairs, is_done: bool) -> Eigenpairs:
        A = self.A
        k = self.settings.k
        values = pairs.values[:k]
        seen = pairs.residuals[:, :k]
        rows = torch.mm(as_like(pairs.coordinates[:, :k].T, self.Q), self.Q[: self.known], out=A.empty(k))
        rounding = 0.0
        if self.known > 1:
            # One more product, with the sum of the vectors, measures the rounding that the recurrence cannot see.
            miss = A(rows.sum(0, keepdim=True))
            miss.addmm_(as_like(values[None], rows), rows, alpha=-1)
            miss.addmm_(as_like(seen.sum(1)[None], rows), self.Q[self.known : self.known + self.block], alpha=-1)
            rounding = float(norms(miss)) / k**0.5
        residuals = (seen.square().sum(0) + rounding**2).sqrt() * A.unit
        result = Eigenpairs(as_like(values * A.unit, rows), A.space.as_result(rows), as_like(residuals, rows), A.count)
        if not is_done:
            remedy = "Raise max_products, basis_size or tol."
        elif rounding > self.settings.rounding_tol * self.norm:
            remedy = "Rounding in the products is that large: raise tol, or use float64."
        else:
            return result
        raise ConvergenceError(
            f"eigenpairs reached a residual of {residuals.max():.2g} in {A.count} products, and needs "
            f"{self.limit * A.unit:.2g}. {remedy}",
            result,
        )
