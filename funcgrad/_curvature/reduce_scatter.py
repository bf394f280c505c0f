"""Sum the products of terms over the ranks of a sharded model, with one parameter's part whole at a time.

Factors are small, so they are multiplied out and reduce-scattered once their product has succeeded. A checkpoint, a
penalty or a use without factors gives whole gradients. Where those would not all fit, each is reduce-scattered as the
backward pass makes it, as FSDP does. If that attempt then fails, its part cannot be taken out of the sums again. So all
ranks repeat the pass over the data, each with the plan that it has arrived at.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from funcgrad._curvature.gauss_newton import GAUSS_NEWTON
from funcgrad._curvature.products import CurvatureKind
from funcgrad._curvature.terms import Term
from funcgrad._engine.plan import Attempt
from funcgrad._engine.tape import Root
from funcgrad._engine.verification import RouteResult
from funcgrad._factors.factors import Dense, Uses, write_grads
from funcgrad._model.bound import Evaluation
from funcgrad._primitives.kernel import dense
from funcgrad._runtime.autocast import without_autocast
from funcgrad._runtime.sharded_vectors import ShardedSpace
from funcgrad._runtime.shards import ShardedSums
from funcgrad._runtime.spool import Spool
from funcgrad._state.random import RandomState
from funcgrad._torch import levels, modules, nodes
from funcgrad._verify.isolation import outside_the_call

_MOST_PASSES = 3


@dataclass
class _Pass:
    """One pass over the data, for `count` vectors. A further row of the sums takes the gradient."""

    sums: ShardedSums
    count: int
    scale: float
    row: int = 0
    """The vector whose product is in progress."""
    has_added_part: bool = False
    """Whether some of that product is in the sums already."""
    must_repeat: bool = False

    def add(self, uses: Uses, weight: float) -> None:
        """As in an outcome, the gradient of parameter i has the number `~i`."""
        weight *= self.scale
        takes_gradient = self.row == 0 and len(self.sums.stacks[0]) > self.count
        by_place: dict[tuple[int, int], Uses] = defaultdict(list)
        for index, factors in uses:
            if index >= 0:
                by_place[self.row, index].append((0, factors))
            elif takes_gradient:
                by_place[self.count, ~index].append((0, factors))
        for row, index in sorted(by_place):
            whole = self.sums.empty(index)
            with without_autocast(whole.device):
                write_grads(by_place[row, index], [whole[None]])
            self.sums.add(index, whole if weight == 1 else whole.mul_(weight), row)
            del whole


class ProductSums:
    """`has_room` says whether a rank can hold whole gradients of all the parameters in `space`."""

    def __init__(self, space: ShardedSpace, params: Sequence[Tensor], has_room: bool) -> None:
        self.space = space
        self.params = params
        self.has_room = has_room
        self.current: _Pass | None = None

    def term(self, term: Term, matrix: CurvatureKind, *, applies_weight: bool) -> Term:
        """The term to evaluate in its place. Without `applies_weight`, the caller has scaled its loss instead."""
        return term if self.has_room else _ReducedTerm(self, term, matrix, applies_weight)

    def fill(self, outs: list[Tensor], count: int, run: Callable[[], None], scale: float = 1.0) -> list[Tensor]:
        """Overwrite the stacks of shards. For each term, `run` passes the products with `count` vectors to `add`.

        `scale` multiplies this rank's part.
        """
        random = RandomState(self.params)
        for _ in range(_MOST_PASSES):
            current = self.current = _Pass(ShardedSums(self.space.shardings, outs), count, scale)
            try:
                run()
            finally:
                self.current = None
            if self.has_room or not any(self.space.ranks.gather(current.must_repeat)):
                return current.sums.finish()
            random.rewind()
        raise RuntimeError(
            f"In each of {_MOST_PASSES} passes over the data, a rank had to retry a backward pass, as when it runs out "
            f"of memory. Use smaller batches."
        )

    def add(self, uses: Uses, weight: float = 1.0) -> None:
        """All that is left of a product that has succeeded."""
        current = self.current
        assert current is not None
        current.add(uses, weight)
        current.row = (current.row + 1) % current.count
        current.has_added_part = False


class _ReducedTerm(Term):
    """A term whose backward pass keeps no whole gradient. Outside `ProductSums.fill`, it drops them."""

    def __init__(self, sums: ProductSums, term: Term, matrix: CurvatureKind, applies_weight: bool) -> None:
        self.sums = sums
        self.term = term
        self.matrix = matrix
        self.applies_weight = applies_weight
        self.weight = term.weight

    @contextmanager
    def evaluated(self, attempt: Attempt, params: Mapping[str, Tensor]) -> Iterator[Evaluation]:
        current = self.sums.current
        if current is not None and current.has_added_part:
            current.must_repeat = True
        with self.term.evaluated(attempt, params) as evaluation:
            self.weight = self.term.weight
            yield evaluation._replace(before_pullback=functools.partial(_intercept_gradients, self.reduce))

    def reduce(self, index: int, grad: Tensor) -> None:
        current = self.sums.current
        # A batch whose labels are all ignored has no weight, and may have gradients of NaN.
        if current is None or not self.weight:
            return
        is_product = self.matrix is GAUSS_NEWTON
        parts = {index: grad} if is_product else {index: levels.tangent_below_top_level(grad), ~index: grad}
        current.has_added_part = True
        with outside_the_call():
            uses: Uses = [(i, Dense(None, dense(levels.physical(t))[None])) for i, t in parts.items() if t is not None]
            current.add(uses, self.weight if self.applies_weight else 1.0)

    def verification_error(self, result: RouteResult) -> str | None:
        return self.term.verification_error(result)

    def kept(self, spool: Spool) -> Callable[[], Term]:
        kept = self.term.kept(spool)
        make = functools.partial(_ReducedTerm, self.sums, matrix=self.matrix, applies_weight=self.applies_weight)
        return lambda: make(kept())


def _intercept_gradients(take: Callable[[int, Tensor], None], roots: Sequence[Root], leaves: Sequence[Tensor]) -> None:
    """Have the backward pass from the roots give each term of a leaf's gradient to `take`, and not to the leaf."""

    def hook(indices: Sequence[int | None], grads: Sequence[Tensor | None], _: object) -> tuple[Tensor | None, ...]:
        for index, grad in zip(indices, grads):
            if index is not None and grad is not None:
                take(index, grad)
        return tuple(grad if index is None else None for index, grad in zip(indices, grads))

    # A hook that the forward pass has put on a parameter must see its whole gradient.
    index_of = {
        get_gradient_edge(leaf).node: i for i, leaf in enumerate(leaves) if not modules.gradient_hook_table(leaf)
    }
    for node in nodes.walk(root.grad_fn if isinstance(root, Tensor) else root.node for root in roots):
        indices = [index_of.get(child) for child, _ in node.next_functions]  # type: ignore[arg-type]
        if any(index is not None for index in indices):
            node.register_hook(functools.partial(hook, indices))
