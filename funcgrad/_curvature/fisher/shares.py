"""Each sample's share in an objective, which is the weighted sum of the samples' own losses.

Under a mean over tokens a sample weighs as much as it has tokens. `Weigher` shows which of the numbers that a pass
counts are candidates for that weight. Wherever those disagree on a sample, it is asked again.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from funcgrad._curvature import weights
from funcgrad._curvature.stream import Source
from funcgrad._curvature.weights import Averaged
from funcgrad._engine import tape
from funcgrad._engine.mixing import Unmixed
from funcgrad._engine.outcome import Outcome
from funcgrad._engine.plan import Attempt
from funcgrad._engine.samples import Chunk, SampleProblem
from funcgrad._model.batch import Batch
from funcgrad._model.bound import Evaluation
from funcgrad._model.counts import Key, Tally
from funcgrad._model.stand_ins import Borrowed

_REMEDY = (
    "This approximation is a sum over samples. Pass batches of one sample, with weight=lambda batch: 1, for the mean "
    "of the samples' own losses."
)


class CountingProblem(SampleProblem):
    """The last value of each outcome holds the counts of the sample's pass under `keys`: NaN for one that is absent."""

    keys: Sequence[Key] = ()

    def of_sample(self, attempt: Attempt, state: Borrowed, sample: Batch) -> Outcome:
        tally, uncounted = Tally(1, {key.kind for key in self.keys}), self.evaluate(attempt, state, sample)

        @contextmanager
        def evaluate(params: Sequence[Tensor]) -> Iterator[Evaluation]:
            with tally.listening(), uncounted(params) as evaluation:
                yield evaluation

        def work(recorded: tape.Tape) -> Outcome:
            counts, like = tally.counts(), self.params[0]
            zero = torch.zeros(1, dtype=torch.promote_types(like.dtype, torch.float32), device=like.device)
            numbers = [zero + (counts[key].number if key in counts else math.nan) for key in self.keys]
            values, uses = self.work(recorded)
            return Outcome([*values, torch.cat([zero[:0], *(n.detach().reshape(1) for n in numbers)])], uses)

        return tape.record(evaluate, self.params, attempt, work, functional=False)


class Shares:
    """The weights of one objective's samples. Its loss is their weighted sum, over `total` if it `is_mean`."""

    def __init__(self, source: Source, problem: CountingProblem) -> None:
        self.source = source
        self.problem = problem
        self.weigher = source.current_weigher()
        self.is_mean = False
        self.total = 0.0
        self.by_counts: dict[tuple[float, ...], float] = {}
        self.batch: Batch | None = None
        """The batch in progress, unless it is a single sample whose weight is given."""
        self.factor = 1.0
        """What the user's `weight` makes of one unit of the batch in progress."""

    def begin(self, batch: Batch) -> None:
        source = self.source
        given = None if source.weight is None else weights.given(source.weight, batch)
        if given is not None:
            self.is_mean = True
            self.total += given
        self.factor = 1.0 if given is None else given
        is_alone = given is not None or source.is_whole or (source.batch_count() == 1 and source.ranks is None)
        self.batch = None if (batch.size or 1) == 1 and is_alone else batch
        if self.batch is None:
            return
        with _as_a_sum_over_samples():
            if self.weigher.reduction is None:
                Unmixed(source.bound, "a sample has no curvature of its own").require_in(batch)
                weights.require(self.weigher.classify([batch]) or self.weigher.classify(source.batches()))
            if isinstance(reduction := self.weigher.reduction, Averaged):
                self.is_mean = True
                self.problem.keys = self.problem.keys or list(reduction.units)
                if given:
                    self.factor = given / (self.weigher.reading(batch).weight or math.inf)

    def of(self, chunk: Chunk) -> list[float]:
        """The weights of a chunk of the batch in progress."""
        if self.batch is None or not isinstance(self.weigher.reduction, Averaged):
            return [self.factor] * len(chunk.places)
        own = [self.in_units(chunk, row, counts) for row, counts in enumerate(chunk.values[-1].tolist())]
        if self.source.weight is None:
            self.total += sum(own)
        return [self.factor * weight for weight in own]

    def in_units(self, chunk: Chunk, row: int, counts: Sequence[float]) -> float:
        assert isinstance(self.weigher.reduction, Averaged) and self.batch is not None
        units = self.weigher.reduction.units
        first, *others = (count / units[key] for key, count in zip(self.problem.keys, counts) if key in units)
        if math.isfinite(first) and all(math.isclose(first, other, rel_tol=1e-6) for other in others):
            return first
        name = tuple(count if math.isfinite(count) else -1 for count in counts)
        if name not in self.by_counts:
            with _as_a_sum_over_samples():
                if self.weigher.anchor is None:
                    self.weigher.reading(self.batch)
                self.by_counts[name] = self.weigher.reading(chunk.group.sample(row)).weight
        return self.by_counts[name]


@contextmanager
def _as_a_sum_over_samples() -> Iterator[None]:
    """The usual remedy for a loss that does not add up, one big batch, is none here."""
    try:
        yield
    except ValueError as error:
        if weights.REMEDY not in str(error):
            raise
        raise ValueError(str(error).replace(weights.REMEDY, _REMEDY)) from None
