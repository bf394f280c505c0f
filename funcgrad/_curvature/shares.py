"""One batch's share of a curvature matrix, as a computation that can be recorded or run again."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcgrad._curvature.products import Consume, Products
from funcgrad._engine.factors import Uses
from funcgrad._engine.parameter_rows import ParameterRows, widened
from funcgrad._engine.passes import Chunk
from funcgrad._model.batch import Batch
from funcgrad._model.objective import Term
from funcgrad._runtime.autocast import without_autocast
from funcgrad._runtime.spool import Spool
from funcgrad._torch import levels
from funcgrad._trees import tree


class BatchProduct:
    witness: float | None = None
    """A number from the first run, which any later run must give too."""
    precision = 0.0

    def multiply(self, stacks: Sequence[Tensor], consume: Consume) -> None:
        """Call `consume(start, stop, uses)` with products for the vectors `start:stop`, which are to be added up."""
        raise NotImplementedError

    def keep(self, spool: Spool) -> None:
        """Get ready to be run again later. It draws the random numbers that `multiply` would."""
        raise NotImplementedError

    def counts(self) -> bool:
        """Once it has run: whether it has any weight."""
        return True

    def confirm(self, value: Tensor) -> None:
        self.precision = max(self.precision, torch.finfo(value.dtype).eps)
        now = levels.physical(value).detach().item()
        first = self.witness = now if self.witness is None else self.witness
        if abs(now - first) > math.sqrt(self.precision) * max(abs(first), 0.01) or math.isnan(now) != math.isnan(first):
            raise RuntimeError(
                f"A batch that this operator computes again has changed ({first:.6g} is now {now:.6g}), so it is no "
                f"longer the same matrix. The code reads state that cannot be put back, such as a replaced layer or "
                f"another random generator. Make the operator anew, with a max_memory that holds every batch."
            )


class HessianProduct(BatchProduct):
    """`scale(weight)` multiplies the loss. `options()` are those of each run of the term."""

    def __init__(
        self,
        term: Term,
        products: Products,
        as_params: Callable[[Sequence[Tensor]], Any],
        scale: Callable[[float], float],
        cutter: Any = None,
    ) -> None:
        self.term, self.products, self.as_params, self.scale, self.cutter = term, products, as_params, scale, cutter

    def run(self, leaves: Sequence[Tensor], then: Callable[[Tensor], Any]) -> Any:
        cut = self.cutter and self.cutter()

        def weighted(loss: Tensor) -> Any:
            self.confirm(loss)
            if cut:
                cut.require_no_way_around(loss)
            return then(loss if (factor := self.scale(self.term.weight)) == 1 else loss * factor)

        return self.term(self.as_params(leaves), weighted, **({"cut": cut} if cut else {}))

    def multiply(self, stacks: Sequence[Tensor], consume: Consume) -> None:
        with self.products.how.grad_mode():
            self.products.each(self.run, stacks, consume)

    def keep(self, spool: Spool) -> None:
        batch, self.witness = self.term.batch, None
        if isinstance(batch, Batch):
            self.term.batch = batch.kept(spool)
        else:
            copies = iter(spool.keep(tree.tensors(batch)))
            self.term.batch = tree.map_tensors(lambda _: next(copies), batch)
        with self.products.how.grad_mode():
            self.products.how.plainly(self.run, self.products.params, lambda loss, leaves: [])

    def counts(self) -> bool:
        return self.term.weight != 0


class FisherProduct(BatchProduct):
    """The sum of g g' over the samples of a chunk. `chosen` numbers the operator's parameters among the chunk's."""

    def __init__(self, chunk: Chunk, chosen: list[int], params: list[Tensor]) -> None:
        self.again, self.count, self.chosen = chunk.again, len(chunk.places), chosen
        self.likes = [widened(p) for p in params]
        self.rows: list[ParameterRows] | None = self.read(chunk.uses)

    def read(self, uses: Uses) -> list[ParameterRows]:
        places = {index: place for place, index in enumerate(self.chosen)}
        uses = [(places[index], factors) for index, factors in uses if index in places]
        sizes = [factors.cotangent.norm(dtype=torch.float64).to(self.likes[0].device) for _, factors in uses]
        self.confirm(torch.stack(sizes).norm() if sizes else torch.zeros((), dtype=torch.float64))
        with without_autocast(self.likes[0].device):
            return [rows.compact() for rows in ParameterRows.each(uses, self.likes, self.count)]

    def multiply(self, stacks: Sequence[Tensor], consume: Consume) -> None:
        rows = self.rows or self.read(self.again())
        with without_autocast(self.likes[0].device):
            first, *others = (own.dots(stack) for own, stack in zip(rows, stacks))
            for at, weights in enumerate(sum((other.to(first) for other in others), first).T):
                consume(at, at + 1, [(i, use) for i, own in enumerate(rows) for use in own.merged(weights)])

    def keep(self, spool: Spool) -> None:
        self.rows = None
