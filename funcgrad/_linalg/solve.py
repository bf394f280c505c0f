"""`solve`, and its derivatives in the right-hand side."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from funcgrad._errors import ConvergenceError
from funcgrad._linalg.arguments import read_vectors
from funcgrad._linalg.linear_maps import LinearCombination
from funcgrad._linalg.multiplier import solver_run
from funcgrad._linalg.operator import Operator, matrix_of, ranks_of_operator, read_preconditioner
from funcgrad._linalg.systems import SolveSettings, finite_rows, solve_rows
from funcgrad._primitives.kernel import BatchedKernel, Tensors
from funcgrad._runtime import interrupts
from funcgrad._runtime.display import Result
from funcgrad._runtime.ranks import fails_together
from funcgrad._runtime.stacks import allocate_products
from funcgrad._torch import levels
from funcgrad._trees.tree import PyTree


@dataclass(frozen=True, repr=False)
class Solution(Result):
    """The result of `solve`."""

    x: PyTree
    residual: Tensor
    """`|b - A x| / |b|`, from a product of its own; `(k,)` for k right-hand sides."""
    iterations: int
    """Zero for a closed form."""
    converged: bool = True
    """Whether every residual is within the tolerance."""


@interrupts.safe
@fails_together(ranks_of_operator)
def solve(
    op: Operator,
    b: PyTree,
    *,
    tol: float | None = None,
    max_iterations: int = 2000,
    preconditioner: Operator | PyTree | None = None,
    start: PyTree | None = None,
    progress: bool = False,
    strict: bool = True,
    negative_curvature: Literal["solve", "stop"] = "solve",
    create_graph: bool = False,
) -> Solution:
    """The `x` with `op @ x = b`: for Newton steps, natural gradients and implicit derivatives.

    It runs preconditioned conjugate gradients, and goes on with MINRES (Paige and Saunders, 1975) if the matrix turns
    out indefinite. A Kronecker or diagonal operator, also when scaled and damped, is solved in closed form.

    `x` is differentiable in `b` under every `torch.func` transform. The derivative is that of the exact solution,
    and costs one more solve with the same settings. The operator is a constant.

    Args:
        op: The matrix, which may be indefinite. A singular one needs `.damped(amount)`.
        b: One vector or several, in any layout that `@` takes.
        tol: The largest residual, relative to `b`. By default 1e-4 in float32 and 1e-10 in float64. A closed form is
            as exact as its dtype allows, and by default fails only at 0.1.
        max_iterations: The budget. Each iteration is one product for each vector.
        preconditioner: A positive definite `Operator` near the inverse, or a positive vector near the diagonal.
        start: A first guess, with as many vectors as `b`.
        progress: Show a progress bar.
        strict: If False, a missed tolerance gives the last iterate, with `.converged` false.
        negative_curvature: With "stop", it ends at the first direction whose curvature is not positive, as truncated
            Newton does, and that is no error. Then `b @ x > 0` always: for `b = -gradient`, `x` leads downhill. If
            the very first direction is one, `x` is `b`, preconditioned.
        create_graph: Keep `x` differentiable in `b` for plain autograd.

    Returns:
        A `Solution`, whose `x` is laid out as `b` is, in float32 or better.

    Raises:
        ConvergenceError: If `strict` and the tolerance is missed. Its `.result` is the `Solution` so far.
        FloatingPointError: If a product is NaN or infinite.

    >>> saddle = Operator(lambda v: torch.tensor([2.0, -4.0]) * v, 2)
    >>> solve(saddle, torch.ones(2)).x
    tensor([ 0.5000, -0.2500])
    >>> solve(saddle, torch.tensor([0.0, 1.0]), negative_curvature="stop").x
    tensor([0., 1.])
    """
    if negative_curvature not in ("solve", "stop"):
        raise ValueError(f'negative_curvature is {negative_curvature!r}. Pass "solve" or "stop".')
    matrix = matrix_of(op)
    space = matrix.space
    settings = SolveSettings(
        tol, max_iterations, read_preconditioner(preconditioner, space), negative_curvature == "stop"
    )
    given = read_vectors(b, space, "b")
    if not given.count:
        return Solution(allocate_products(given, space.likes)[1], space.solver_like().new_zeros(0), 0)
    inputs = list(given.stacks)
    if start is not None:
        guess = read_vectors(start, space, "start")
        if guess.count != given.count:
            raise ValueError(f"start has {guess.count} vectors. Pass {given.count}.")
        inputs += [stack.detach() for stack in guess.stacks]

    if levels.depth():
        matrix.require_fixed()
    kernel = _Solve(matrix, settings, strict, progress)
    if levels.depth() or levels.in_plain_forward_mode() or create_graph:
        *stacks, residuals = kernel(*inputs)
    else:
        *stacks, residuals = kernel.run(*inputs)
    solution = Solution(
        x=given.mirror(stacks),
        residual=residuals if given.has_axis else residuals[0],
        iterations=kernel.iterations,
        converged=kernel.converged,
    )
    if strict and kernel.failure:
        raise ConvergenceError(kernel.failure, solution)
    return solution


class _Solve(BatchedKernel):
    """(b's leaves, and perhaps the start's) -> (x's leaves, residuals). What is not a tensor is left in attributes.

    x = A^-1 b is linear and symmetric, so both its derivatives are another solve.
    """

    def __init__(self, matrix: LinearCombination, settings: SolveSettings, strict: bool, progress: bool) -> None:
        self.matrix = matrix
        self.settings = settings
        self.strict = strict
        self.progress = progress
        self.leaves = len(matrix.space.likes)
        self.iterations = 0
        self.converged = True
        self.has_stopped = False
        self.failure: str | None = None

    def run(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        space = self.matrix.space
        leading = inputs[0].shape[: inputs[0].ndim - space.likes[0].ndim]
        count = math.prod(leading)
        stacks = [t.reshape(count, *like.shape) for t, like in zip(inputs, space.likes * 2)]
        with solver_run(self.matrix, None, self.progress) as A:
            b = finite_rows(A, stacks[: self.leaves], "b")
            start = finite_rows(A, stacks[self.leaves :], "start") if stacks[self.leaves :] else None
            outcome = solve_rows(A, b, start, self.settings)
            leaves = space.split(outcome.x.view(*leading, space.size))
            x = [leaf.to(like.device).detach() for leaf, like in zip(leaves, space.likes)]
            residuals = outcome.residuals.to(b).reshape(leading)
        self.iterations = outcome.iterations
        self.converged = outcome.converged
        self.has_stopped = outcome.has_stopped
        self.failure = outcome.failure
        return *x, residuals

    def count_results(self, outputs: Tensors) -> int:
        return self.leaves

    def save(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs[: self.leaves]

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        if self.has_stopped:
            raise ValueError(
                "solve stopped at negative curvature, so its result solves no system and has no derivative. Use "
                'negative_curvature="solve" or op.damped(amount), or detach b.'
            )
        settings = replace(self.settings, stops_at_negative_curvature=False)
        again = _Solve(self.matrix, settings, self.strict, self.progress)
        *x, _ = again(*(torch.zeros_like(b) if t is None else t for t, b in zip(tangents, saved)))
        if self.strict and again.failure:
            raise ConvergenceError(f"For a derivative, {again.failure}")
        return x

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        of_start = [None] * (len(wanted) - self.leaves)
        return [*self.jvp(saved, cotangents), *of_start]
