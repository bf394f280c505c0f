"""`hvp`: products of a function's Hessian with vectors."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcgrad._curvature.products import Products, as_term, check_function
from funcgrad._engine.factors import Uses, dense_rows, write_rows
from funcgrad._model.objective import Objective, Stream, Term, model_of
from funcgrad._runtime.arguments import check_chunk_size
from funcgrad._runtime.progress import progress_bar
from funcgrad._runtime.stacks import allocate_products
from funcgrad._trees.layouts import Layout, Tangents, read_tangents, real_leaves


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
    how = products.how
    stream = Stream(f, spec.unflatten(leaves), how.recording) if isinstance(f, Objective) else None
    if stream is not None and stream.source.ranks and how.functional:
        raise ValueError(
            "hvp over a group cannot keep its graph or run inside a transform. Differentiate the objective itself, "
            "as in torch.func.jvp(torch.func.grad(f), ...)."
        )
    batches = 1 if stream is None else stream.batch_count()

    with how.grad_mode(), progress_bar(progress, batches and batches * tangents.count, "product") as advance:
        total = _Total(tangents, products.params, how.functional, advance)
        terms: Iterable[Term] = stream or [as_term(f, args, how)]

        def add(term: Term) -> None:
            products.each(
                lambda leaves, then: term(spec.unflatten(leaves), then),
                tangents.stacks,
                lambda start, stop, uses: total.add(start, stop, uses, term.weight),
            )
            total.end_batch(term.weight)

        def work() -> None:
            for term in terms if tangents.count else ():
                add(term)
            for unset in () if total.started else total.sums:
                unset.zero_()

        stream.add_up(work, total.sums, [*leaves, *tangents.stacks]) if stream else work()
        return total.finish(stream.divisor() if stream else 1.0)


class _Total:
    """The weighted sum of products over batches: in place, unless an outer transform or graph must follow it."""

    def __init__(
        self, tangents: Tangents, params: list[Tensor], functional: bool, advance: Callable[[int], Any]
    ) -> None:
        self.tangents, self.params, self.functional, self.advance = tangents, params, functional, advance
        self.result: Any
        self.sums, self.result = ([], None) if functional and tangents.count else allocate_products(tangents, params)
        self.parts: list[list[Tensor]] = []
        self.started = False

    def add(self, start: int, stop: int, uses: Uses, weight: float) -> None:
        # A batch whose labels are all ignored has no weight, and may have products of NaN.
        if weight:
            uses = [(index, factors.scaled(weight)) for index, factors in uses]
            if self.functional:
                self.parts.append(dense_rows(uses, self.params, stop - start))
            else:
                write_rows(uses, [total[start:stop] for total in self.sums], add=self.started)
        self.advance(stop - start)

    def end_batch(self, weight: float) -> None:
        if self.parts:
            products, self.parts = [torch.cat(chunks) for chunks in zip(*self.parts)], []
            self.sums = list(map(torch.add, self.sums, products)) if self.started else products
        self.started |= bool(weight)

    def finish(self, divisor: float) -> Any:
        if self.result is None:
            return self.tangents.mirror([total / divisor for total in self.sums])
        for total in self.sums if divisor != 1 else ():
            total.div_(divisor)
        return self.result
