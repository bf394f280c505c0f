"""`eigenpairs`, by block Lanczos with thick restarts (Wu and Simon, 2000).

A block of b vectors sees at most b copies of an eigenvalue, and b = 1 takes the fewest products. So it starts with
one, then searches the rest of the space for further copies, and begins again with a larger block if there are any.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from funcgrad._errors import ConvergenceError
from funcgrad._linalg import vectors
from funcgrad._linalg.operator import Operator, read_vectors
from funcgrad._linalg.space import joined
from funcgrad._linalg.vectors import Multiplier, norms
from funcgrad._linalg.walk import LanczosWalk
from funcgrad._runtime.display import Result
from funcgrad._runtime.memory import require_room

Which = Literal["largest", "smallest", "magnitude"]

_DENSE_UP_TO = 100
# A warm start keeps this much of a random one, so that an eigenvalue that has overtaken the old ones can show.
_NOISE = 0.1
_UNLUCKY = 1e-3


@dataclass(frozen=True, repr=False)
class Eigenpairs(Result):
    """The result of `eigenpairs`."""

    values: Tensor
    """`(k,)`, most extreme first."""
    vectors: Tensor
    """`(n, k)`, orthonormal columns."""
    residuals: Tensor
    """`(k,)`: the norms of `A v - value v`. An eigenvalue lies within each of its value."""
    products: int


def eigenpairs(
    op: Operator,
    k: int = 1,
    *,
    which: Which = "largest",
    tol: float | None = None,
    max_products: int | None = None,
    basis_size: int | None = None,
    start: Any = None,
    generator: torch.Generator | None = None,
    progress: bool = False,
) -> Eigenpairs:
    """The `k` "largest" or "smallest" eigenvalues, or those of largest "magnitude", with their vectors.

    Repeated eigenvalues are found as often as they occur. Small matrices are solved densely.

    Args:
        tol: The largest residual, relative to the operator's norm. By default 2e-5 in float32 and 1e-9 in float64.
        max_products: After about this many, `ConvergenceError` is raised. By default 2000 + 200 k.
        basis_size: How many vectors are held. By default 3 k + 24, or what fits in memory.
        start: An earlier result, or vectors, to begin near. For tracking eigenvalues during training.

    >>> eigenpairs(Operator(lambda v: torch.arange(200.0) * v, 200), 2).values.round()
    tensor([199., 198.])
    """
    if which not in ("largest", "smallest", "magnitude"):
        raise ValueError(f'which is {which!r}. Pass "largest", "smallest" or "magnitude".')
    vectors.check_count("k", k)
    vectors.check_tolerance(tol)
    vectors.check_count("max_products", budget := 2000 + 200 * k if max_products is None else max_products, k)
    vectors.check_count("basis_size", wanted := 3 * k + 24 if basis_size is None else basis_size, k + 6)
    with vectors.multiplier(op, generator, progress) as A:
        if k > A.size:
            raise ValueError(f"k is {k}, but the operator has only {A.size} eigenvalues. Ask for fewer.")
        given = start.vectors if isinstance(start, Eigenpairs) else start
        near = None if given is None else joined(read_vectors(given, A.matrix.space, "start").stacks).to(A.like)
        if A.size <= 5 * k + 8 or A.size <= min(_DENSE_UP_TO, budget):
            return _densely(A, k, which)
        tol, block = max(A.precision ** (2 / 3), 1e-9) if tol is None else tol, 1
        while True:
            size = min(A.size - 1, max(k + 3 * block, A.room(wanted + 2 * (block - 1))))
            if result := _Lanczos(A, k, which, block, size, near).run(tol, budget):
                return result
            block, near = min(2 * block, k), None


def _reach(values: Tensor, which: Which) -> Tensor:
    """The larger, the more wanted."""
    return {"largest": values, "smallest": -values, "magnitude": values.abs()}[which]


def _order(values: Tensor, which: Which) -> Tensor:
    return _reach(values, which).argsort(stable=True, descending=True)


def _densely(A: Multiplier, k: int, which: Which) -> Eigenpairs:
    require_room([(40 * A.size**2, A.like.device)], f"{k:,} eigenpairs", "Ask for fewer.")
    matrix = vectors.dense(A)
    values, columns = torch.linalg.eigh((matrix + matrix.T) / 2)
    chosen = _order(values, which)[:k]
    values, columns = values[chosen].to(A.like), columns[:, chosen].to(A.like)
    residuals = (matrix @ columns.double() - columns * values).norm(dim=0)
    return Eigenpairs(values, columns, residuals.to(A.like), A.count)


class _Lanczos:
    """Keeps `A Q[:known]' = Q[:known + block]' T` for orthonormal rows Q."""

    def __init__(self, A: Multiplier, k: int, which: Which, block: int, size: int, near: Tensor | None) -> None:
        needed = (size + k + 2) * A.size * A.like.element_size()
        require_room([(needed, A.like.device)], f"{k} eigenpairs", "Ask for fewer, or select fewer parameters.")
        self.A, self.k, self.which, self.block = A, k, which, block
        self.Q, self.T, self.known = A.empty(size), torch.zeros(size, size, dtype=torch.float64, device="cpu"), 0
        first = A.normal(self.Q[:block])
        if near is not None and len(near):
            if not (lengths := norms(near)).isfinite().all():
                raise ValueError("start holds NaN or infinity. Pass finite vectors, or leave it out.")
            mix = A.normal(first.new_empty(block, len(near))).sign_() * vectors.ratio(1 + 0 * lengths, lengths).to(near)
            first.addmm_(mix, near, beta=_NOISE / A.size**0.5)
        vectors.orthonormalise(A, self.Q, 0, block)

    def extend(self) -> None:
        at, end = self.known, self.known + self.block
        self.A(self.Q[at:end], out=self.Q[end : end + self.block])
        found = vectors.orthonormalise(self.A, self.Q, end, end + self.block, recent=at - self.block)
        self.T[: end + self.block, at:end], self.known = found, end

    def run(self, tol: float, budget: int) -> Eigenpairs | None:
        """None if the block is too small."""
        scale = 0.0
        while True:
            self.extend()
            projected = self.T[: self.known, : self.known]
            values, mix = torch.linalg.eigh((projected + projected.T) / 2)
            scale = max(scale, float(values.abs().max()), float(self.T.abs().max()))
            self.A.require_symmetric(projected, scale)
            order = _order(values, self.which)
            values, mix = values[order], mix[:, order]
            # The residual of each Ritz pair, in terms of the block that has not been multiplied yet.
            rest = self.T[self.known : self.known + self.block, : self.known] @ mix
            done = self.is_done(values, rest.norm(dim=0), tol * scale)
            if self.known >= self.k and (done or self.A.count + self.block >= budget):
                result = self.finish(values[: self.k], mix[:, : self.k], rest[:, : self.k], tol * scale, done)
                if self.block < self.k and self.misses_a_copy(values, mix, rest, tol * scale, budget, result):
                    return None
                return replace(result, products=self.A.count)
            if self.known + 2 * self.block > len(self.Q):
                self.restart(values, mix, rest)

    def is_done(self, values: Tensor, residuals: Tensor, limit: float) -> bool:
        if len(values) < self.k or residuals[: self.k].max() > limit:
            return False
        # The other end of the spectrum may converge later, and yet reach further.
        last = values[self.k - 1]
        rivals = (
            [i for i in range(self.k, len(values)) if values[i] * last < 0][:1] if self.which == "magnitude" else []
        )
        return all(values[i].abs() + residuals[i] <= last.abs() + 2 * limit for i in rivals)

    def rotate(self, mix: Tensor) -> Tensor:
        """Put these combinations of the basis in its first rows."""
        weights = mix.T.to(self.Q)
        for span in vectors.spans(self.Q):
            self.Q[: len(weights), span] = weights @ self.Q[: self.known, span]
        return self.Q[: len(weights)]

    def misses_a_copy(self, values: Tensor, mix: Tensor, rest: Tensor, limit: float, budget: int, best: Any) -> bool:
        """Run Lanczos from a new random vector, away from the Ritz vectors that are too accurate to hide a copy.

        With p its orthonormal polynomials, that vector has a weight of at most 1 / sum p(x)^2 on an eigenvalue x. Any
        real one gets about 1 / n, and less than `_UNLUCKY` squared times that with probability `_UNLUCKY`.
        """
        A, reach = self.A, _reach(values, self.which)
        targets = values[reach > reach[self.k - 1] + 4 * limit]
        if not len(targets):
            return False
        accurate = rest.norm(dim=0) < 0.05 * (values[:, None] - targets).abs().amin(1)
        known = self.rotate(mix[:, accurate | (torch.arange(len(values), device="cpu") < self.k)])
        walk = LanczosWalk(A, A.normal(A.empty(1)), known)
        before, now, total = torch.zeros_like(targets), torch.ones_like(targets), torch.ones_like(targets)
        while total.min() < A.size / _UNLUCKY**2:
            if A.count >= budget:
                raise ConvergenceError(
                    f"eigenpairs has converged, but {A.count} products did not rule out further copies of these "
                    f"eigenvalues. Raise max_products.",
                    best,
                )
            walk.step()
            if _reach(walk.rules()[0][0], self.which).max() > reach[self.k - 1] + 2 * limit:
                return True
            alpha, earlier, beta = (float(t) for t in (walk.alphas[-1], *walk.betas[-2:]))
            before, now = (
                now,
                (((targets - alpha) * now - earlier * before) / beta).nan_to_num(1e100).clamp(-1e100, 1e100),
            )
            total += now.square()
        return False

    def restart(self, values: Tensor, mix: Tensor, rest: Tensor) -> None:
        keep = min(self.k + (len(self.Q) - self.k) // 3, len(self.Q) - 2 * self.block)
        self.rotate(mix[:, :keep])
        self.Q[keep : keep + self.block] = self.Q[self.known : self.known + self.block].clone()
        self.T.zero_()[:keep, :keep] = values[:keep].diag()
        self.T[keep : keep + self.block, :keep], self.known = rest[:, :keep], keep

    def finish(self, values: Tensor, mix: Tensor, rest: Tensor, limit: float, done: bool) -> Eigenpairs:
        A, rows = self.A, torch.mm(mix.T.to(self.Q), self.Q[: self.known], out=self.A.empty(self.k))
        # One more product, with the sum of the vectors, measures the rounding that the recurrence cannot see.
        miss = A(rows.sum(0, keepdim=True)).addmm_(values[None].to(rows), rows, alpha=-1)
        miss.addmm_(rest.sum(1)[None].to(rows), self.Q[self.known : self.known + self.block], alpha=-1)
        rounding = float(norms(miss)) / self.k**0.5
        residuals = (rest.square().sum(0) + rounding**2).sqrt()
        result = Eigenpairs(values.to(rows), rows.T, residuals.to(rows), A.count)
        if not done or rounding > limit:
            remedy = "Rounding in the products is that large: raise tol, or use float64."
            raise ConvergenceError(
                f"eigenpairs reached a residual of {residuals.max():.2g} in {A.count} products, and needs {limit:.2g}. "
                f"{remedy if done else 'Raise max_products, basis_size or tol.'}",
                result,
            )
        return result
