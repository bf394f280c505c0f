"""`solve`: conjugate gradients, and MINRES (Paige and Saunders, 1975) once the matrix turns out indefinite."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from funcgrad._errors import ConvergenceError
from funcgrad._linalg import vectors
from funcgrad._linalg.operator import Operator, read_vectors, sum_of
from funcgrad._linalg.space import joined
from funcgrad._linalg.vectors import Multiplier, column, dots, norms, ratio
from funcgrad._runtime.display import Result
from funcgrad._runtime.stacks import allocate_products


@dataclass(frozen=True, repr=False)
class Solution(Result):
    """The result of `solve`."""

    x: Any
    residual: Tensor
    """`|b - A x| / |b|`, from a product of its own; `(k,)` for k right-hand sides."""
    iterations: int


def solve(
    op: Operator,
    b: Any,
    *,
    tol: float | None = None,
    max_iterations: int = 2000,
    preconditioner: Any = None,
    start: Any = None,
    generator: torch.Generator | None = None,
    progress: bool = False,
) -> Solution:
    """The `x` with `op @ x = b`, laid out as `b` is. The operator may be indefinite.

    Args:
        b: One vector or several, in any layout that `@` takes.
        tol: The largest residual, relative to `b`. By default 1e-4 in float32 and 1e-10 in float64.
        max_iterations: After this many, `ConvergenceError` is raised. A singular matrix needs `.damped(amount)`.
        preconditioner: A positive definite `Operator` near the inverse, or a positive vector near the diagonal.
        start: A first guess, with as many vectors as `b`.
        generator: Taken as by the other solvers. This one draws nothing.

    >>> solve(Operator(lambda v: torch.tensor([2.0, -4.0]) * v, 2), torch.ones(2)).x
    tensor([ 0.5000, -0.2500])
    """
    vectors.check_tolerance(tol)
    vectors.check_count("max_iterations", max_iterations)
    with vectors.multiplier(op, generator, progress) as A:
        space, tol = A.matrix.space, max(4 * A.precision ** (2 / 3), 1e-10) if tol is None else tol
        given = read_vectors(b, space, "b")
        if not given.count:
            return Solution(allocate_products(given, space.likes)[1], A.like.new_zeros(0), 0)
        # Each system is scaled to a unit right-hand side, so that no square underflows.
        target = _rows(A, b, "b", given.count)
        scale = norms(target)
        shrink = column(ratio(torch.ones_like(scale), scale), target)
        x = None if start is None else _rows(A, start, "start", given.count).mul_(shrink)
        run = _Iteration(A, _preconditioner(A, preconditioner), tol, max_iterations)
        x, residual = run.solve(target.mul_(shrink), x)
        stacks = [t.to(like.device) for t, like in zip(space.split(x.mul_(column(scale, x))), space.likes)]
        result = Solution(given.mirror(stacks), (residual if given.has_axis else residual[0]).to(x), run.iterations)
        if not residual.max() <= tol:
            raise ConvergenceError(
                f"solve reached a residual of {residual.max():.2g} in {run.iterations} iterations, and tol is {tol:g}. "
                f"The operator may be singular or badly conditioned: use op.damped(amount) or a preconditioner, or "
                f"raise tol or max_iterations.",
                result,
            )
        return result


def _rows(A: Multiplier, value: Any, name: str, count: int) -> Tensor:
    stacks = read_vectors(value, A.matrix.space, name).stacks
    if len(stacks[0]) != count:
        raise ValueError(f"{name} has {len(stacks[0])} vectors. Pass {count}.")
    rows = joined([stack.detach().to(A.like) for stack in stacks])
    if not rows.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity. Pass finite vectors.")
    return rows


def _preconditioner(A: Multiplier, given: Any) -> Callable[[Tensor], Tensor]:
    if given is None:
        return lambda rows: rows
    if isinstance(given, Operator) or callable(given):
        inverse = Multiplier(sum_of(given, "preconditioner"), None, lambda done: None)
        if inverse.size != A.size:
            raise ValueError(f"preconditioner has {inverse.size} rows. Pass one with {A.size}, like the operator.")
        return lambda rows: inverse(rows).to(rows)
    diagonal = _rows(A, given, "preconditioner", 1)
    if not (diagonal > 0).all():
        raise ValueError("preconditioner has entries that are not positive. Pass, say, diagonal.abs() + damping.")
    return lambda rows: rows / diagonal


class _Iteration:
    def __init__(self, A: Multiplier, M: Callable[[Tensor], Tensor], tol: float, budget: int) -> None:
        self.A, self.M, self.tol, self.budget = A, M, tol, budget
        self.iterations, self.definite = 0, True

    def solve(self, b: Tensor, start: Tensor | None) -> tuple[Tensor, Tensor]:
        """Correct x until its true residual is small, since the one that a recurrence carries drifts from that."""
        x, r = (torch.zeros_like(b), b.clone()) if start is None else (start, b - self.A(start))
        size = norms(r)
        while self.iterations < self.budget and len(left := (size > self.tol).nonzero()[:, 0]):
            was_definite = self.definite
            tried = x[left] + (self.conjugate_gradients if was_definite else self.minres)(r[left]).nan_to_num(0, 0, 0)
            rest = b[left] - self.A(tried)
            gain = norms(rest) / size[left]
            better = left[gain < 1]
            x[better], r[better], size[left] = tried[gain < 1], rest[gain < 1], size[left] * gain.clamp(max=1)
            if gain.min() > 0.9:
                if not was_definite:
                    break
                self.definite = False
        return x, size

    def preconditioned(self, r: Tensor) -> tuple[Tensor, Tensor]:
        """M r and r'M r."""
        square = dots(r, z := self.M(r))
        if (square < 0).any():
            raise ValueError("preconditioner is not positive definite. Pass one that is, or leave it out.")
        return z, square

    def conjugate_gradients(self, r: Tensor) -> Tensor:
        z, square = self.preconditioned(r)
        x, p, steepest = torch.zeros_like(r), z.clone(), torch.zeros_like(square)
        while self.iterations < self.budget and (live := norms(r) > self.tol / 2).any():
            self.iterations += 1
            curvature, length = dots(p, Ap := self.A(p)), dots(p, p)
            steepest = steepest.maximum(ratio(curvature, length))
            if (live & (curvature <= self.A.precision**2 * steepest * length)).any():
                self.definite = False
                break
            step = column(ratio(square, curvature * live), r)
            x.addcmul_(p, step)
            before, (z, square) = square, self.preconditioned(r.addcmul_(Ap, step, value=-1))
            p.mul_(column(ratio(square, before) * live, r)).add_(z)
        return x

    def minres(self, r: Tensor) -> Tensor:
        """Lanczos on A, with the QR factorisation of its tridiagonal matrix kept up by Givens rotations (c, s)."""
        z, square = self.preconditioned(r)
        beta = left = square.sqrt()
        goal, zero = left * self.tol / (2 * norms(r)), torch.zeros_like(beta)
        x, w, older_w, older_r = (torch.zeros_like(r) for _ in range(4))
        c, s, older_beta, below, corner, scale = zero - 1, zero, zero, zero, zero, zero
        while self.iterations < self.budget and (live := left > goal).any():
            self.iterations += 1
            v = z * column(ratio(live.double(), beta), r)
            ahead = self.A(v).addcmul_(older_r, column(ratio(beta, older_beta) * live, r), value=-1)
            alpha = dots(v, ahead)
            older_r, r = r, ahead.addcmul_(r, column(ratio(alpha, beta), r), value=-1)
            z, square = self.preconditioned(r)
            older_beta, beta = beta, square.sqrt()
            far, near, pivot = corner, c * below + s * alpha, s * below - c * alpha
            corner, below, length = s * beta, -c * beta, pivot.hypot(beta)
            # A pivot at the level of rounding means that what is left of b lies in the null space.
            scale = scale.maximum(alpha.hypot(beta))
            length = length * (length > self.A.precision * scale)
            c, s = ratio(pivot, length), ratio(beta, length)
            v.addcmul_(older_w, column(far, r), value=-1).addcmul_(w, column(near, r), value=-1)
            older_w, w = w, v.mul_(column(ratio(live.double(), length), r))
            x.addcmul_(w, column(c * left, r))
            left = s * left
        return x
