"""`hvp` and `grad_and_hvp`: products of a function's Hessian with vectors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from funcgrad._curvature.hessian import HESSIAN, HESSIAN_AND_GRADIENT
from funcgrad._curvature.objective import (
    Objective,
    ShardedObjective,
    check_function,
    model_of,
    ranks_of_objective,
    require_values,
    stream_of,
)
from funcgrad._curvature.products import Products
from funcgrad._curvature.sharded import ShardedSource
from funcgrad._curvature.term_products import term_products
from funcgrad._curvature.terms import FunctionTerm, Term
from funcgrad._engine.outcome import Outcome
from funcgrad._factors.factors import dense_grads, write_grads
from funcgrad._runtime import interrupts
from funcgrad._runtime.arguments import check_chunk_size
from funcgrad._runtime.devices import wide_dtype
from funcgrad._runtime.display import Result
from funcgrad._runtime.docstrings import shared_arguments
from funcgrad._runtime.progress import progress_bar
from funcgrad._runtime.ranks import fail_together
from funcgrad._runtime.stacks import allocate_products
from funcgrad._trees.layouts import Layout, Tangents, read_tangents, real_leaves
from funcgrad._trees.tree import PyTree, Spec

_NO_VECTORS = "V has no vectors. Pass at least one, or call torch.func.grad_and_value for the gradient."


@dataclass(frozen=True, repr=False)
class GradAndHvp(Result):
    """The result of `grad_and_hvp`."""

    value: Tensor
    """`f(params)`"""
    grad: PyTree
    """In the structure of `params`."""
    product: PyTree
    """Laid out as `V` is."""


@shared_arguments
@interrupts.safe
def hvp(
    f: Callable[..., Tensor],
    params: PyTree,
    V: PyTree,
    *,
    args: Sequence[PyTree] = (),
    layout: Layout = "auto",
    chunk_size: int | None = None,
    create_graph: bool = False,
    progress: bool = False,
) -> PyTree:
    """The Hessian of `f` at `params`, times one or many vectors `V`. The result is laid out as `V` is.

    It runs forward-over-reverse, so no graph is kept. All vectors see the same dropout masks.

    Args:
        params: A tensor, or tensors in any nesting of dicts, tuples, lists and dataclasses.
        chunk_size: How many vectors run at once. None chooses from free memory.

    Returns:
        `H v` for each vector v, laid out as `V` is.

    Raises:
        ValueError: If `V` does not fit `params`, or `f` returns no scalar.
        TransformError: If the gradient has no derivative that can be trusted.

    >>> hvp(lambda x: (x**3).sum(), torch.tensor([1.0, 2.0]), torch.ones(2))
    tensor([ 6., 12.])
    """
    with fail_together(ranks_of_objective(f)):
        return _run(f, params, V, args, layout, chunk_size, create_graph, progress, with_gradient=False)


@shared_arguments
@interrupts.safe
def grad_and_hvp(
    f: Callable[..., Tensor],
    params: PyTree,
    V: PyTree,
    *,
    args: Sequence[PyTree] = (),
    layout: Layout = "auto",
    chunk_size: int | None = None,
    create_graph: bool = False,
    progress: bool = False,
) -> GradAndHvp:
    """The value and the gradient of `f` too, from the one pass that `hvp` makes: for Sophia and Newton steps.

    All three see the same dropout masks.

    Args:
        params: A tensor, or tensors in any nesting of dicts, tuples, lists and dataclasses.
        chunk_size: How many vectors run at once. None chooses from free memory.

    Returns:
        A `GradAndHvp` with `.value`, `.grad` in the structure of `params`, and `.product` laid out as `V` is.

    Raises:
        ValueError: If `V` has no vector or does not fit `params`, or `f` returns no scalar.
        TransformError: If the gradient has no derivative that can be trusted.

    >>> grad_and_hvp(lambda x: (x**3).sum(), torch.tensor([1.0, 2.0]), torch.ones(2))
    GradAndHvp(value=9, grad=[3, 12], product=[6, 12])
    """
    with fail_together(ranks_of_objective(f)):
        return _run(f, params, V, args, layout, chunk_size, create_graph, progress, with_gradient=True)


def _run(
    f: Callable[..., Tensor],
    params: PyTree,
    V: PyTree,
    args: Sequence[object],
    layout: Layout,
    chunk_size: int | None,
    create_graph: bool,
    progress: bool,
    with_gradient: bool,
) -> PyTree:
    require_values(params)
    check_chunk_size(chunk_size)
    check_function(f, args)
    if isinstance(f, ShardedObjective):
        return _on_shards(f.sharded, params, V, layout, create_graph, progress, with_gradient)
    leaves, spec = real_leaves(params, "params")
    tangents = read_tangents(V, leaves, spec, layout)
    if with_gradient and not tangents.count:
        raise ValueError(_NO_VECTORS)
    products = Products(leaves, chunk_size, create_graph, model_of(f))
    differentiator = products.differentiator
    stream = stream_of(f, spec.unflatten(leaves), differentiator.recording) if isinstance(f, Objective) else None
    if stream is not None and stream.source.ranks and differentiator.functional:
        raise ValueError(
            "hvp over a group cannot keep its graph or run inside a transform. Differentiate the objective itself, "
            "as in torch.func.jvp(torch.func.grad(f), ...)."
        )
    batches = 1 if stream is None else stream.source.batch_count()

    with differentiator.grad_mode(), progress_bar(progress, batches and batches * tangents.count, "product") as advance:
        of_products = _Total(tangents, products.params, differentiator.functional)
        total = _WithGradient(of_products, spec) if with_gradient else of_products
        terms: Iterable[Term] = stream or [FunctionTerm(f, args, differentiator)]
        for done, weight in term_products(products, total.matrix, terms, spec.unflatten, tangents.stacks, advance):
            total.add(done.items, done.result, weight)
        total.end_data()
        if stream is not None:
            stream.all_reduce(total.sums, same=[*leaves, *tangents.stacks])
        return total.finish(stream.divisor() if stream else 1.0)


def _on_shards(
    source: ShardedSource,
    params: PyTree,
    V: PyTree,
    layout: Layout,
    create_graph: bool,
    progress: bool,
    with_gradient: bool,
) -> PyTree:
    if create_graph:
        raise ValueError("hvp cannot keep its graph on a model under fully_shard (FSDP2). Leave out create_graph.")
    with source.at(params) as sharded_pass:
        tangents = sharded_pass.space.read(V, layout, "V")
        if with_gradient and not tangents.count:
            raise ValueError(_NO_VECTORS)
        value, stacks = sharded_pass.hvp(tangents.stacks, with_gradient, progress)
        product = tangents.mirror([stack[: tangents.count] for stack in stacks])
        if not with_gradient:
            return product
        return GradAndHvp(value, sharded_pass.space.as_parameters([stack[-1] for stack in stacks]), product)


class _Total:
    """The weighted sum of products over batches: in place, unless an outer transform or graph must follow it."""

    matrix = HESSIAN

    def __init__(self, tangents: Tangents, params: list[Tensor], functional: bool) -> None:
        self.tangents = tangents
        self.params = params
        self.functional = functional
        self.sums: list[Tensor] = []
        self.result: PyTree = None
        if not (functional and tangents.count):
            self.sums, self.result = allocate_products(tangents, params)
        self.parts: list[list[Tensor]] = []
        """The chunks of the batch in progress, if the sum is out of place."""
        self.started = False
        """Whether a whole batch has been added."""

    def add(self, columns: range, outcome: Outcome, weight: float) -> None:
        uses = [(index, factors.scaled(weight)) for index, factors in outcome.uses]
        if self.functional:
            self.parts.append(dense_grads(uses, self.params, len(columns)))
        else:
            write_grads(uses, [total[columns.start : columns.stop] for total in self.sums], add=self.started)
        if columns.stop == self.tangents.count:
            self.end_batch()

    def end_batch(self) -> None:
        if self.functional:
            products = [torch.cat(chunks) for chunks in zip(*self.parts)]
            self.sums = list(map(torch.add, self.sums, products)) if self.started else products
            self.parts = []
        self.started = True

    def end_data(self) -> None:
        if not self.started:
            for unset in self.sums:
                unset.zero_()

    def finish(self, divisor: float) -> PyTree:
        if self.result is None:
            return self.tangents.mirror([total / divisor for total in self.sums])
        if divisor != 1:
            for total in self.sums:
                total.div_(divisor)
        return self.result


class _WithGradient:
    """The same sum of the products, of the gradients and of the losses."""

    matrix = HESSIAN_AND_GRADIENT

    def __init__(self, products: _Total, spec: Spec) -> None:
        params = products.params
        single = Tangents([p[None] for p in params], "single", False, spec, list(range(len(params))))
        self.products = products
        self.gradient = _Total(single, params, products.functional)
        widest = max(params, key=Tensor.element_size)
        self.value = torch.zeros((), dtype=wide_dtype(widest.dtype), device=widest.device)
        self.sums = [*products.sums, *self.gradient.sums, self.value]

    def add(self, columns: range, outcome: Outcome, weight: float) -> None:
        self.products.add(columns, outcome._replace(uses=[use for use in outcome.uses if use[0] >= 0]), weight)
        if columns.start:
            return
        uses = [(~index, factors.part(slice(1))) for index, factors in outcome.uses if index < 0]
        self.gradient.add(range(1), outcome._replace(uses=uses), weight)
        loss = outcome.values[0][0].to(self.value) * weight
        self.value = self.value + loss if self.products.functional else self.value.add_(loss)

    def end_data(self) -> None:
        self.products.end_data()
        self.gradient.end_data()

    def finish(self, divisor: float) -> GradAndHvp:
        return GradAndHvp(self.value / divisor, self.gradient.finish(divisor), self.products.finish(divisor))
