"""`hvp`: products of a function's Hessian with vectors."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcgrad._curvature.products import double_backward, forward_over_reverse
from funcgrad._model.fallback import Routes
from funcgrad._model.loss import require_scalar
from funcgrad._model.objective import Objective, Stream, Term
from funcgrad._rules.mode import composable
from funcgrad._samples.factors import Uses, dense_rows, write_rows
from funcgrad._samples.gradient import Differentiator
from funcgrad._torch.random import RandomState
from funcgrad._trees import tree
from funcgrad._trees.chunks import Chunker, check_chunk_size, progress_bar
from funcgrad._trees.layouts import Layout, Tangents, read_tangents, tensor_leaves

# Beyond this much working memory, more columns at once are no faster on a CPU.
_CPU_CHUNK_BYTES = 512 << 20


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
    if not callable(f) or isinstance(f, torch.nn.Module):
        raise TypeError(
            f"f is a {type(f).__name__}. Pass a function of params, such as funcgrad.objective(model, data)."
        )
    if not isinstance(args, tuple | list) or (args and isinstance(f, Objective)):
        raise TypeError("args must be a tuple of further arguments for f, such as args=(x,). An Objective takes none.")
    leaves, spec = tensor_leaves(params, "params")
    for i, leaf in enumerate(leaves):
        if not leaf.is_floating_point():
            raise TypeError(
                f"{tree.leaf_name('params', spec, i)} is {leaf.dtype}, but a Hessian needs real floating-point "
                f"parameters. Cast it with .float(), or pass it in args= to hold it constant."
            )
    tangents = read_tangents(V, leaves, spec, layout)
    cap = _CPU_CHUNK_BYTES if leaves[0].device.type == "cpu" else float("inf")
    chunker = Chunker(chunk_size, leaves[0].device, first=1, factor=3, fixed=2 * sum(p.nbytes for p in leaves), cap=cap)
    how = Differentiator(2, create_graph, chunker.tally)
    stream = Stream(f, spec.unflatten(leaves), how.recording) if isinstance(f, Objective) else None
    if stream is not None and stream.source.ranks and how.functional:
        raise ValueError(
            "hvp over a group cannot keep its graph or run inside a transform. Differentiate the objective itself, "
            "as in torch.func.jvp(torch.func.grad(f), ...)."
        )
    batches = 1 if stream is None else stream.batch_count()

    with how.grad_mode(), progress_bar(progress, batches and batches * tangents.count, "product") as advance:
        leaves = [how.prepared(p) for p in leaves]
        total = _Total(tangents, leaves, how.functional, advance)
        routes = Routes(stream.model if stream else None, "double backward")
        terms: Iterable[Term] = stream or [_as_term(f, [how.prepared(a) if isinstance(a, Tensor) else a for a in args])]

        def work() -> None:
            for term in terms if tangents.count else ():
                _add_term(term, spec, total, how, chunker, routes)
            for unset in () if total.started else total.sums:
                unset.zero_()

        stream.add_up(work, total.sums, [*leaves, *tangents.stacks]) if stream else work()
        return total.finish(stream.divisor() if stream else 1.0)


def _as_term(f: Callable[..., Tensor], args: list[Any]) -> Term:
    def run(batch: None, params: Any, then: Callable[[Tensor], Any]) -> Any:
        with composable():
            value = f(params, *args)
        return then(require_scalar(value, "f(params)"))

    return Term(run)


class _Total:
    """The weighted sum of products over batches: in place, unless an outer transform or graph must follow it."""

    def __init__(
        self, tangents: Tangents, params: list[Tensor], functional: bool, advance: Callable[[int], Any]
    ) -> None:
        self.tangents, self.params, self.functional, self.advance = tangents, params, functional, advance
        self.result: Any
        self.sums, self.result = ([], None) if functional and tangents.count else tangents.allocate(params)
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


def _add_term(
    term: Term, spec: tree.Spec, total: _Total, how: Differentiator, chunker: Chunker, routes: Routes
) -> None:
    params, state = total.params, RandomState(total.params)

    def run(leaves: Sequence[Tensor], then: Callable[[Tensor], Any]) -> Any:
        return term(spec.unflatten(leaves), then)

    def work(start: int, stop: int) -> None:
        stacks = [how.prepared(stack[start:stop]).to(p) for stack, p in zip(total.tangents.stacks, params)]

        def slowly() -> None:
            double_backward(
                how, run, params, stacks, lambda i, uses: total.add(start + i, start + i + 1, uses, term.weight)
            )

        state.rewind()
        uses = routes.run(lambda: forward_over_reverse(how, run, params, stacks), slowly, state)
        if uses is not None:
            total.add(start, stop, uses, term.weight)

    chunker.run(total.tangents.count, work)
    total.end_batch(term.weight)
