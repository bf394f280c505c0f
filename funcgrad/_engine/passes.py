"""Forward and backward passes over samples, a chunk at a time, by `vmap` or else by a loop."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from funcgrad._engine.chunks import Chunker
from funcgrad._engine.factors import Dense, Uses, dense_rows, tensors_of, with_tensors, write_rows
from funcgrad._engine.gradient import Differentiator, Run
from funcgrad._errors import TransformError
from funcgrad._model.batch import Batch
from funcgrad._model.batch_norm import refusing_batch_statistics
from funcgrad._model.bound import BoundModel
from funcgrad._model.fallback import Routes
from funcgrad._model.samples import SampleGroup
from funcgrad._primitives.kernel import dense
from funcgrad._rules import scope
from funcgrad._runtime.arguments import check_chunk_size
from funcgrad._runtime.random import RandomState
from funcgrad._torch import modules

Randomness = Literal["different", "same", "error"]


class Chunk(NamedTuple):
    places: Sequence[int]
    """The numbers of its samples, in rising order."""
    losses: Tensor
    uses: Uses
    again: Callable[[], Uses]
    """Computes the uses once more, with the same dropout masks."""


class PerSample:
    """Results with an entry for each sample, which arrive by chunks and not always in order."""

    def __init__(self) -> None:
        self.places: list[Sequence[int]] = []
        self.values: list[Tensor] = []

    def add(self, places: Sequence[int], values: Tensor) -> None:
        self.places.append(places)
        self.values.append(values)

    def in_order(self, chunks: Sequence[Tensor]) -> Tensor:
        joined = torch.cat(list(chunks))
        if all(before[-1] < after[0] for before, after in zip(self.places, self.places[1:])):
            return joined
        return joined[torch.tensor([i for places in self.places for i in places], device=joined.device).argsort()]

    def result(self, empty: Tensor) -> Tensor:
        return self.in_order(self.values) if self.values else empty


class SampleFactors:
    """Finds the losses and factors of samples."""

    def __init__(
        self,
        bound: BoundModel,
        chunk_size: int | None,
        randomness: Randomness,
        create_graph: bool = False,
    ) -> None:
        check_chunk_size(chunk_size)
        if randomness not in ("different", "same", "error"):
            raise ValueError(f'randomness is {randomness!r}. Pass "different", "same" or "error".')
        self.bound, self.randomness = bound, randomness
        values = list(bound.values.values())
        # Any parameter may turn out to need a dense gradient beside its rows.
        self.chunker = Chunker(chunk_size, values[0].device, first=1024, factor=2, fixed=sum(p.nbytes for p in values))
        self.differentiator = Differentiator(1, create_graph, self.chunker.tally)
        self.routes = Routes(bound.model, "a loop over the samples")
        self.rules = refusing_batch_statistics(bound.model, "a sample has no gradient of its own")
        self.hooks = {i: hooks for i, p in enumerate(bound.originals.values()) if (hooks := modules.gradient_hooks(p))}
        self.first = RandomState(values)

    @functools.cached_property
    def params(self) -> list[Tensor]:
        return [self.differentiator.prepared(p) for p in self.bound.values.values()]

    def each_chunk(
        self,
        rows: SampleGroup,
        consume: Callable[[Chunk], None],
        instead: Callable[[SampleGroup], bool] = lambda rows: False,
    ) -> None:
        """Call `consume` on chunks that cover the samples, except for those that `instead` says it has dealt with."""

        def work(start: int, stop: int) -> None:
            def loop() -> None:
                # One sample runs at a time, and is consumed at once, so the chunk must never start again.
                with self.chunker.suspended():
                    for i in range(start, stop):
                        consume(self.chunk(self.by_autograd, rows.part(i, i + 1)))

            part = rows if stop - start == len(rows.places) else rows.part(start, stop)
            if not instead(part) and (
                chunk := self.routes.run(lambda: self.chunk(self.by_transforms, part), loop, RandomState(self.params))
            ):
                consume(chunk)

        self.chunker.run(len(rows.places), work)

    def chunk(self, route: Callable[[SampleGroup], tuple[Tensor, Uses]], rows: SampleGroup) -> Chunk:
        if self.randomness == "same":
            self.first.rewind()
        state = RandomState(self.params)

        def run() -> tuple[Tensor, Uses]:
            with scope.changed(rules=self.rules):
                losses, uses = route(rows)
            return losses, self.hooked(uses, len(losses))

        def again() -> Uses:
            with state.replayed(), self.chunker.suspended():
                return run()[1]

        chunk = Chunk(rows.places, *run(), again)
        if self.randomness == "error" and state.has_moved():
            raise TransformError(
                'The model draws random numbers, but randomness="error". Use model.eval(), "different" or "same".'
            )
        return chunk

    def run_on(self, batch: Batch) -> Run:
        def run(params: Sequence[Tensor], then: Callable[[Tensor], Any]) -> Any:
            named = dict(zip(self.bound.values, params))
            return self.bound(named, batch, then, attached=self.differentiator.recording)

        return run

    def by_transforms(self, rows: SampleGroup) -> tuple[Tensor, Uses]:
        found: Uses = []

        def one(sample: Batch) -> list[Tensor]:
            loss, found[:] = self.differentiator.factors(self.run_on(sample), self.params)
            return [loss, *tensors_of(found)]

        results, keeps_graph = rows.mapped(one, self.randomness), self.differentiator.functional
        losses, *tensors = (t if keeps_graph or not t.requires_grad else t.detach() for t in results)
        return losses, with_tensors(found, tensors)

    def by_autograd(self, rows: SampleGroup) -> tuple[Tensor, Uses]:
        def backward(loss: Tensor, leaves: Sequence[Tensor]) -> list[Tensor]:
            if self.differentiator.functional:
                grads = self.differentiator.grad(loss, leaves, retain_graph=True)
            else:
                # Unlike autograd.grad, this serves a Function whose backward calls backward(), as in reversible nets.
                if loss.requires_grad:
                    loss.backward(inputs=leaves)
                loss, grads = loss.detach(), [leaf.grad for leaf in leaves]
            return [loss, *(torch.zeros_like(p) if g is None else dense(g) for p, g in zip(leaves, grads))]

        loss, *grads = self.differentiator.plainly(self.run_on(rows.batches[0]), self.params, backward)
        return loss[None], [(i, Dense(None, grad[None])) for i, grad in enumerate(grads)]

    def hooked(self, uses: Uses, count: int) -> Uses:
        """Pass each row through its parameter's gradient hooks, as `backward` on that sample would."""
        for index, hooks in self.hooks.items():
            own, param = [(0, factors) for i, factors in uses if i == index], self.params[index]
            if self.differentiator.functional:
                (rows,) = dense_rows(own, [param], count)
            else:
                write_rows(own, [rows := param.new_empty((count, *param.shape))])
            for hook in hooks:
                rows = torch.stack([row if (result := hook(row)) is None else result for row in rows])
            uses = [*(use for use in uses if use[0] != index), (index, Dense(None, rows))]
        return uses
