"""What all reductions share: their arguments, and one pass over the data."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from funcgrad._engine.parameter_rows import ParameterRows, widened
from funcgrad._engine.passes import Chunk, Randomness, SampleFactors
from funcgrad._model.bound import BoundModel
from funcgrad._model.loss import Forward, Loss
from funcgrad._model.parameters import Selection
from funcgrad._model.samples import SampleGroup, expected_count, stream_samples
from funcgrad._runtime.autocast import without_autocast
from funcgrad._runtime.progress import progress_bar
from funcgrad._runtime.ranks import Ranks
from funcgrad._runtime.spool import Spool
from funcgrad._torch import levels

Consume = Callable[[Chunk, list[ParameterRows]], None]


class Reduction:
    def __init__(
        self,
        model: nn.Module,
        loss: Loss | None,
        forward: Forward | None,
        params: Selection,
        batch_dim: Any,
        chunk_size: int | None,
        randomness: Randomness,
        group: Any,
        progress: bool,
    ) -> None:
        def make() -> SampleFactors:
            return SampleFactors(BoundModel(model, loss, forward, params), chunk_size, randomness)

        self.ranks = None if group is None else Ranks(group)
        self.samples = make() if self.ranks is None else self.ranks.made_alike(make, lambda made: made.bound.identity())
        self.batch_dim, self.progress, self.values = batch_dim, progress, self.samples.bound.values
        if levels.depth():
            raise ValueError(
                "A reduction cannot run inside a torch.func transform. Reduce the result of per_sample_grads there."
            )
        with levels.outside_inference_mode():
            self.likes = [widened(p.detach()) for p in self.values.values()]
        self.widest = max(self.likes, key=Tensor.element_size)

    def empty(self, *shape: int) -> Tensor:
        return self.widest.new_empty(shape)

    def named(self, totals: Sequence[Tensor]) -> dict[str, Tensor]:
        """Sums of rows, by name, and complex again where the parameter is."""
        pairs = zip(self.values.items(), totals)
        return {name: torch.view_as_complex(total) if p.is_complex() else total for (name, p), total in pairs}

    @contextmanager
    def running(self) -> Iterator[None]:
        with self.samples.differentiator.grad_mode():
            yield

    def rows(self, uses: Any, count: int) -> list[ParameterRows]:
        return ParameterRows.each(uses, self.likes, count)

    def read(
        self,
        data: Any,
        consume: Consume,
        instead: Callable[[SampleGroup], bool] = lambda rows: False,
        spool: Spool | None = None,
        root: str = "data",
    ) -> None:
        """Call `consume` on each chunk. With a spool, batches are copied there, so that a chunk can run again later."""

        def use(chunk: Chunk) -> None:
            with without_autocast(self.widest.device):
                consume(chunk, self.rows(chunk.uses, len(chunk.places)))
            advance(len(chunk.places))

        def skip(rows: SampleGroup) -> bool:
            advance(len(rows.places) * (done := instead(rows)))
            return done

        with progress_bar(self.progress, expected_count(data), "sample") as advance:
            for rows in stream_samples(data, self.batch_dim, root):
                kept = rows if spool is None else replace(rows, batches=[batch.kept(spool) for batch in rows.batches])
                self.samples.each_chunk(kept, use, skip)

    def together(self, work: Callable[[], float | None], sums: Sequence[Tensor] = ()) -> float:
        """Run `work`. In a group, add up the `sums` that it fills and the count that it returns, or fail together."""
        if self.ranks is None:
            return work() or 0
        return self.ranks.add_up(work, sums, "", [self.empty(0)])
