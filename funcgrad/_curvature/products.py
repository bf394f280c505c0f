"""Products of one batch's Hessian with a chunk of vectors, by forward-over-reverse or else by double backward."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from funcgrad._engine.chunks import Chunker
from funcgrad._engine.factors import Dense, Uses, tensors_of, with_tensors
from funcgrad._engine.gradient import Differentiator, Run
from funcgrad._errors import TransformError
from funcgrad._model.fallback import Routes, summary
from funcgrad._model.loss import require_scalar
from funcgrad._model.objective import Objective, Term
from funcgrad._rules.mode import composable
from funcgrad._runtime.random import RandomState
from funcgrad._torch import levels

Consume = Callable[[int, int, Uses], None]

# Beyond this much working memory, more columns at once are no faster on a CPU.
_CPU_CHUNK_BYTES = 512 << 20


def check_function(f: Any, args: Any) -> None:
    if not callable(f) or isinstance(f, nn.Module):
        raise TypeError(
            f"f is a {type(f).__name__}. Pass a function of params, such as funcgrad.objective(model, data)."
        )
    if not isinstance(args, tuple | list) or (args and isinstance(f, Objective)):
        raise TypeError("args must be a tuple of further arguments for f, such as args=(x,). An Objective takes none.")


def as_term(f: Callable[..., Tensor], args: Sequence[Any], how: Differentiator) -> Term:
    def run(args: list[Any], params: Any, then: Callable[[Tensor], Any]) -> Any:
        with composable():
            value = f(params, *args)
        return then(require_scalar(value, "f(params)"))

    return Term(run, [how.prepared(a) if isinstance(a, Tensor) else a for a in args])


class Products:
    """Products at one point. It remembers, from batch to batch, which route and chunk size work."""

    def __init__(self, params: list[Tensor], chunk_size: int | None, create_graph: bool, model: Any) -> None:
        device, fixed = params[0].device, 2 * sum(p.nbytes for p in params)
        cap = _CPU_CHUNK_BYTES if device.type == "cpu" else math.inf
        self.chunker = Chunker(chunk_size, device, first=1, factor=3, fixed=fixed, cap=cap)
        self.how = Differentiator(2, create_graph, self.chunker.tally)
        self.routes = Routes(model, "double backward")
        with self.how.grad_mode():
            self.params = [self.how.prepared(p) for p in params]

    def each(self, run: Run, stacks: Sequence[Tensor], consume: Consume) -> None:
        """Call `consume(start, stop, uses)` for chunks of the vectors. All see the same random numbers."""
        how, params, state = self.how, self.params, RandomState(self.params)

        def work(start: int, stop: int) -> None:
            chunk = [how.prepared(stack[start:stop]).to(p) for stack, p in zip(stacks, params)]

            def slowly() -> None:
                with self.chunker.suspended():
                    double_backward(how, run, params, chunk, lambda i, uses: consume(start + i, start + i + 1, uses))

            state.rewind()
            uses = self.routes.run(lambda: forward_over_reverse(how, run, params, chunk), slowly, state)
            if uses is not None:
                consume(start, stop, uses)

        self.chunker.run(len(stacks[0]), work)


def forward_over_reverse(how: Differentiator, run: Run, params: list[Tensor], stacks: Sequence[Tensor]) -> Uses:
    """Factors with one "sample" for each vector of the stacks.

    A tapped gradient is bilinear, G(x, g), so its tangent is G(x, dg) + G(dx, g). The gradient itself is never formed.
    """
    found: Uses = []

    def tangents_of_gradient(*duals: Tensor) -> list[Tensor]:
        for index, factors in how.factors(run, duals)[1]:
            x, dx = (None, None) if factors.input is None else unpack_dual(factors.input)
            g, dg = unpack_dual(factors.cotangent)
            terms = [(x, dg)] * (dg is not None) + [(dx, g)] * (dx is not None)
            found.extend((index, replace(factors, input=left, cotangent=right)) for left, right in terms)
        return tensors_of(found)

    def one(*tangents: Tensor) -> list[Tensor]:
        return levels.with_tangents(tangents_of_gradient, params, tangents)

    if len(stacks[0]) == 1:
        tensors = [t[None] for t in one(*(stack[0] for stack in stacks))]
    else:
        tensors = torch.vmap(one, randomness="same")(*stacks)
    return with_tensors(found, tensors)


def double_backward(
    how: Differentiator, run: Run, params: list[Tensor], stacks: Sequence[Tensor], consume: Callable[[int, Uses], None]
) -> None:
    """Call `consume(i, uses)` for each vector of the stacks. They share one forward pass and gradient."""

    def as_uses(products: Sequence[Tensor]) -> Uses:
        return [(i, Dense(None, product[None])) for i, product in enumerate(products)]

    def backward_twice(loss: Tensor, leaves: Sequence[Tensor]) -> list[Tensor]:
        grads, kept = how.grad(loss, leaves, retain_graph=True), []
        live = [i for i, grad in enumerate(grads) if grad is not None and grad.requires_grad]
        for column in range(len(stacks[0])):
            vector = [stacks[i][column].to(grads[i]) for i in live]
            products = _second_backward([grads[i] for i in live], leaves, vector, how.functional)
            if how.functional:
                kept += products
            else:
                with torch.no_grad():
                    consume(column, as_uses(products))
        return kept

    kept = how.plainly(run, params, backward_twice)
    for column, start in enumerate(range(0, len(kept), len(params))):
        consume(column, as_uses(kept[start : start + len(params)]))


def _second_backward(
    grads: list[Tensor], leaves: Sequence[Tensor], vector: list[Tensor], create_graph: bool
) -> list[Tensor]:
    if not grads:
        return [torch.zeros_like(leaf) for leaf in leaves]
    try:
        products = torch.autograd.grad(grads, leaves, vector, True, create_graph, materialize_grads=True)
    except (TransformError, torch.OutOfMemoryError):
        raise
    except RuntimeError as error:
        raise TransformError(
            f"The gradient cannot be differentiated, in forward or in reverse mode. {summary(error)}\n"
            f"Give that operation a formula in differentiable torch operations with funcgrad.register_rule."
        ) from error
    return [product.to_dense() for product in products]
