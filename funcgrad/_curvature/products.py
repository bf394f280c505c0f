"""The routes for products of one batch's curvature with some vectors: forward-over-reverse and double backward."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from funcgrad._engine import failures, tape
from funcgrad._engine.budget import Budget
from funcgrad._engine.driver import Driver, FinishedChunk, Route
from funcgrad._engine.outcome import Outcome, joined
from funcgrad._engine.plan import Attempt, ModelNeeds, Plan
from funcgrad._engine.tape import Differentiator, Root, Tape, Work
from funcgrad._errors import TransformError
from funcgrad._factors.factors import Dense
from funcgrad._model.bound import Evaluation
from funcgrad._runtime import tuning
from funcgrad._runtime.memory import is_out_of_memory
from funcgrad._state.random import RandomState
from funcgrad._torch import flat_transforms

FORWARD_OVER_REVERSE = "forward-over-reverse"
DOUBLE_BACKWARD = "double backward"

Function = Callable[[Attempt, Sequence[Tensor]], AbstractContextManager[Evaluation]]
"""The forward pass of an attempt, at these parameters."""


class Stack(Protocol):
    """One parameter's part of each vector. Except on a sharded model, it is a tensor with the vectors first."""

    def __len__(self) -> int: ...
    def __getitem__(self, vectors: slice, /) -> Tensor: ...


class CurvatureKind(NamedTuple):
    """How the product with one kind of matrix is computed on each route."""

    in_forward_mode: Callable[[Callable[[Work], Outcome]], Outcome]
    """Takes a function that runs work on the tape of a pass whose parameters have the vector as their tangent."""
    in_reverse_mode: Callable[[Tape, Sequence[Sequence[Tensor]]], list[Outcome]]
    """Takes a plain tape and several vectors, and gives an outcome for each."""
    model_needs: ModelNeeds = "order"


class ProductChunk(NamedTuple):
    """The products at `params` with the vectors `items` of the stacks, as a route has given them."""

    attempt: Attempt
    matrix: CurvatureKind
    params: Sequence[Tensor]
    stacks: Sequence[Stack]
    items: range
    outcome: Outcome


class Products:
    """Products at one point. Its plan lasts from batch to batch."""

    def __init__(
        self,
        params: list[Tensor],
        chunk_size: int | None,
        create_graph: bool,
        model: nn.Module | None,
        plan: Plan | None = None,
    ) -> None:
        """`plan` is given to repeat what another call has done."""
        self.differentiator = Differentiator(2, create_graph)
        with self.differentiator.grad_mode():
            self.params = [self.differentiator.prepared(p) for p in params]
        device = params[0].device
        cap = tuning.PRODUCT_CHUNK_BYTES.on(device)
        budget = Budget(device, 2 * sum(p.nbytes for p in params), 3, chunk_size is None, cap)
        if plan is None:
            plan = self.differentiator.adapted(Plan(self.differentiator.order, int(chunk_size or 1), "lean"))
        self.driver = Driver(plan, budget, self.params, model)

    def chunks(
        self,
        matrix: CurvatureKind,
        function: Function,
        stacks: Sequence[Stack],
        verification_error: Callable[[ProductChunk], str | None] | None = None,
    ) -> Iterator[FinishedChunk[Outcome]]:
        """Outcomes with one "sample" for each vector of the stacks. All see the same random numbers.

        The factors of each are emptied when the next is asked for. `verification_error` verifies a chunk.
        """
        forward = functools.partial(self.forward_over_reverse, matrix, function, stacks)
        reverse = functools.partial(self.double_backward, matrix, function, stacks)

        def verified(attempt: Attempt, items: range, outcome: Outcome) -> str | None:
            if verification_error is None:
                return None
            return verification_error(ProductChunk(attempt, matrix, self.params, stacks, items, outcome))

        routes = [
            Route(FORWARD_OVER_REVERSE, forward, verification_error=verified),
            # A twin would hide the parameter from the second pass.
            Route(
                DOUBLE_BACKWARD,
                reverse,
                is_batched=False,
                verification_error=verified,
                why_no_factors="double backward needs whole gradients",
            ),
        ]
        for done in self.driver.chunks(len(stacks[0]), routes, RandomState(self.params), matrix.model_needs):
            yield done
            done.result.uses.clear()

    def vectors(self, stacks: Sequence[Stack], items: range) -> list[Tensor]:
        prepared = self.differentiator.prepared
        return [prepared(stack[items.start : items.stop]).to(p) for stack, p in zip(stacks, self.params)]

    def forward_over_reverse(
        self, matrix: CurvatureKind, function: Function, stacks: Sequence[Stack], attempt: Attempt, items: range
    ) -> tuple[Outcome, int]:
        evaluate = functools.partial(function, attempt)
        functional = self.differentiator.functional
        with _each_vector(self.vectors(stacks, items)) as (tangents, stacked):
            with flat_transforms.jvp(self.params, tangents) as (duals, unwrap):
                record = functools.partial(
                    tape.record, evaluate, duals, attempt, functional=functional, for_products=True
                )
                values, uses = matrix.in_forward_mode(record)
                outcome = Outcome(values, [(index, factors.basic()) for index, factors in uses]).map(unwrap)
            return outcome.map(stacked), len(items)

    def double_backward(
        self, matrix: CurvatureKind, function: Function, stacks: Sequence[Stack], attempt: Attempt, items: range
    ) -> tuple[Outcome, int]:
        """The vectors share one forward pass and gradient."""
        vectors = list(zip(*self.vectors(stacks, items)))

        def work(recorded: Tape) -> Outcome:
            try:
                each = [outcome.map(lambda t: t[None]) for outcome in matrix.in_reverse_mode(recorded, vectors)]
            except RuntimeError as error:
                if isinstance(error, TransformError) or is_out_of_memory(error) or not _has_gradient(recorded):
                    raise
                raise TransformError(
                    f"The gradient cannot be differentiated, in forward or in reverse mode. {failures.summary(error)}\n"
                    f"Give that operation a formula in differentiable torch operations with funcgrad.register_rule."
                ) from error
            return joined(each, [1] * len(each))

        evaluate = functools.partial(function, attempt)
        return tape.record(evaluate, self.params, attempt, work, functional=self.differentiator.functional), len(items)


def _each_vector(stacks: Sequence[Tensor]) -> AbstractContextManager[tuple[list[Tensor], flat_transforms.Unwrap]]:
    """`vmap` over the stacks, which a single vector does without."""
    if len(stacks[0]) == 1:
        return nullcontext(([stack[0] for stack in stacks], lambda result: result[None]))
    return flat_transforms.vmap(stacks, [0] * len(stacks), "same")


def second_backward(
    recorded: Tape, grads: Sequence[Tensor | None], vector: Sequence[Tensor | None], inputs: Sequence[Root]
) -> Sequence[Tensor | None]:
    """The gradient of the inner product of `grads`, which have a graph, with a vector."""
    pairs = [(grad, v.to(grad.dtype)) for grad, v in zip(grads, vector) if grad is not None and v is not None]
    roots, cotangents = [grad for grad, _ in pairs], [v for _, v in pairs]
    return recorded.grad(roots, cotangents, inputs, retain_graph=True, create_graph=recorded.functional)


def _has_gradient(recorded: Tape) -> bool:
    """If an ordinary backward pass fails too, the error is the user's own."""
    try:
        recorded.grad([recorded.loss], [recorded.seed], recorded.leaves, retain_graph=True, create_graph=False)
    except RuntimeError:
        return False
    return True


def as_dense(loss: Tensor, grads: Sequence[Tensor | None]) -> Outcome:
    return Outcome([loss], [(i, Dense(None, grad.to_dense())) for i, grad in enumerate(grads) if grad is not None])
