"""`hvp`: products of a function's Hessian with vectors."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from funcgrad._curvature.hessian import HESSIAN
from funcgrad._curvature.objective import Objective, check_function, model_of, stream_of
from funcgrad._curvature.products import Products
from funcgrad._curvature.terms import FunctionTerm, Term
from funcgrad._engine.factors import Uses, dense_rows, write_rows
from funcgrad._runtime import interrupts
from funcgrad._runtime.arguments import check_chunk_size
from funcgrad._runtime.progress import progress_bar
from funcgrad._runtime.stacks import allocate_products
from funcgrad._trees.layouts import Layout, Tangents, read_tangents, real_leaves
from funcgrad._trees.tree import PyTree


@interrupts.safe
def hvp(
    f: Callable[..., Tensor],
    params: Any,
    V: Any,
    *,
    args: Sequence[Any] = (),
    layout: Layout = "auto",
    chunk_size: int | None = None,
    create_graph: bool = False,
    progress: bool = False,
) -> Any:
    """The Hessian of `f` at `params`, times one or many vectors `V`. The result is laid out as `V` is.

    It runs forward-over-reverse, so no graph is kept. All vectors see the same dropout masks.

    Args:
        f: An `Objective`, or any function `f(params, *args)` that returns a scalar.
        params: A tensor, or tensors in any nesting of dicts, tuples, lists and dataclasses.
        V: The vectors. Dicts are matched with `params` by key.
        args: Further arguments of `f`, held constant.
        layout: "single" has the shapes of `params`; "stack" has one more leading axis on each leaf; "flat" is a tensor
            `(n,)` or `(n, k)` of columns in the order of `ravel`. "auto" tells them apart.
        chunk_size: How many vectors run at once. None chooses from free memory.
        create_graph: Keep the graph, so that the products can be differentiated.
        progress: Show a progress bar.

    >>> hvp(lambda x: (x**3).sum(), torch.tensor([1.0, 2.0]), torch.ones(2))
    tensor([ 6., 12.])
    """
    check_chunk_size(chunk_size)
    check_function(f, args)
    leaves, spec = real_leaves(params, "params")
    tangents = read_tangents(V, leaves, spec, layout)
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
        total = _Total(tangents, products.params, differentiator.functional)
        terms: Iterable[Term] = stream or [FunctionTerm(f, args, differentiator)]
        with stream.together(total.sums, [*leaves, *tangents.stacks]) if stream else nullcontext():
            if not tangents.count:
                terms = []
            for term in terms:
                function = lambda attempt, term=term: lambda leaves: term.evaluated(attempt, spec.unflatten(leaves))
                for done in products.chunks(HESSIAN, function, tangents.stacks, term.flaw):
                    total.add(done.items, done.result.uses, term.weight)
                    advance(len(done.items))
                total.end_batch(term.weight)
            total.end_data()
        return total.finish(stream.divisor() if stream else 1.0)


class _Total:
    """The weighted sum of products over batches: in place, unless an outer transform or graph must follow it."""

    def __init__(self, tangents: Tangents, params: list[Tensor], functional: bool) -> None:
        self.tangents = tangents
        self.params = params
        self.functional = functional
        self.sums: list[Tensor] = []
        self.result: PyTree = None
        if not (functional and tangents.count):
            self.sums, self.result = allocate_products(tangents, params)
        self.parts: list[list[Tensor]] = []
        self.started = False

    def add(self, columns: range, uses: Uses, weight: float) -> None:
        # A batch whose labels are all ignored has no weight, and may have products of NaN.
        if not weight:
            return
        uses = [(index, factors.scaled(weight)) for index, factors in uses]
        if self.functional:
            self.parts.append(dense_rows(uses, self.params, len(columns)))
        else:
            write_rows(uses, [total[columns.start : columns.stop] for total in self.sums], add=self.started)

    def end_batch(self, weight: float) -> None:
        if self.parts:
            products = [torch.cat(chunks) for chunks in zip(*self.parts)]
            self.sums = list(map(torch.add, self.sums, products)) if self.started else products
            self.parts = []
        self.started |= bool(weight)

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
