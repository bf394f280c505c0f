"""Each sample's weight in an objective, which is the weighted sum of the samples' own losses.

Under a mean over tokens a sample weighs as much as it has tokens. `BatchWeights` finds which of the numbers that a pass
counts are that weight on a few samples of each batch. Wherever those disagree on another sample, it is asked again.

It also refuses a loss that is no such sum. A few samples show that unless the loss branches on the data. So it is also
shown samples that match each other, and the samples of a loop, which may have taken different branches.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from funcgrad._curvature import weights
from funcgrad._curvature.stream import ObjectiveSource, slices
from funcgrad._curvature.weights import BatchWeights
from funcgrad._data.batch import Batch
from funcgrad._engine import tape
from funcgrad._engine.additivity import is_close
from funcgrad._engine.batch_statistics import BatchNormCheck
from funcgrad._engine.outcome import Outcome
from funcgrad._engine.plan import Attempt
from funcgrad._engine.request import SampleRequest
from funcgrad._engine.sample_routes import LOOP, Chunk, SampleProblem
from funcgrad._model.bound import BoundModel, Evaluation
from funcgrad._model.counts import CountKey, CountRecorder
from funcgrad._model.model_state import ModelState
from funcgrad._runtime.devices import wide_dtype

NO_WEIGHT = "data gave no samples with any weight. Check that not all labels are ignored."
_REMEDY = (
    "This approximation is a sum over samples. Pass batches of one sample, with weight=lambda batch: 1, for the mean "
    "of the samples' own losses."
)


class CountingProblem(SampleProblem):
    """The last value of each outcome holds the counts of the sample's pass under `keys()`: NaN for an absent one."""

    def __init__(self, bound: BoundModel, request: SampleRequest, keys: Callable[[], Sequence[CountKey]]) -> None:
        super().__init__(bound, request)
        self.keys = keys

    def of_sample(self, attempt: Attempt, state: ModelState, sample: Batch) -> Outcome:
        recorder = CountRecorder(1, {key.kind for key in self.keys()})
        uncounted = self.runner.forward_pass(attempt, sample, state)

        @contextmanager
        def evaluate(params: Sequence[Tensor]) -> Iterator[Evaluation]:
            with recorder.recording(), uncounted(params) as evaluation:
                yield evaluation

        def work(recorded: tape.Tape) -> Outcome:
            counts, like = recorder.counts(), self.params[0]
            zero = torch.zeros(1, dtype=wide_dtype(like.dtype), device=like.device)
            numbers = [zero + (counts[key].number if key in counts else math.nan) for key in self.keys()]
            values, uses = self.request.work(recorded)
            return Outcome([*values, torch.cat([zero[:0], *(n.detach().reshape(1) for n in numbers)])], uses)

        return tape.record(evaluate, self.params, attempt, work, functional=False)


class SampleWeights:
    """The weights of one objective's samples. Its loss is their weighted sum, over `total` if it `is_mean`."""

    def __init__(self, source: ObjectiveSource) -> None:
        self.source = source
        self.keys: Sequence[CountKey] = ()
        """The counts that each sample's pass is to report, for the batch in progress."""
        self.batch_norm_check = BatchNormCheck(source.bound, "a sample has no curvature of its own")
        self.weigher = self.new_weigher()
        self.total = 0.0
        self.has_seen_all = False
        """Whether an earlier pass of the same call has read the loss on every batch."""
        self.has_seen_duplicates = False
        self.units: Mapping[CountKey, float] | None = None
        """The counts that have been the weight so far. None before the first batch that has one."""
        self.by_counts: dict[Hashable, float] = {}
        self.factor = 1.0
        """What the user's `weight` makes of one unit of the batch in progress."""

    def new_weigher(self) -> BatchWeights:
        return BatchWeights(
            self.source.bound, self.source.bound.values, self.batch_norm_check, _REMEDY, self.source.kind
        )

    @property
    def is_mean(self) -> bool:
        kind = self.weigher.kind
        return self.source.weight is not None or (kind is not None and kind.is_mean)

    def begin(self, batch: Batch) -> None:
        source = self.source
        is_alone = source.is_whole or (source.batch_count() == 1 and source.ranks is None)
        if source.weight is not None:
            self.begin_given(batch, weights.given(source.weight, batch))
        elif not self.has_seen_all and (not is_alone or (batch.size or 1) > 1):
            for part in itertools.chain(slices(batch), self.all_slices()):
                self.weigh(part, among_others=not is_alone)
                if self.weigher.kind is not None:
                    break
            else:
                raise ValueError(NO_WEIGHT)
            if not self.has_seen_duplicates:
                self.weigh_duplicates(part)
            if self.weigher.shared_divisors:
                # Only the whole batch shows whether such a number is its own count.
                self.weigh(batch, among_others=True)
        self.keys = list(self.units or ())

    def end(self) -> float:
        """At the end of a pass: the sum of its weights."""
        total = self.total
        self.total = 0.0
        self.has_seen_all = True
        return total

    def all_slices(self) -> Iterator[Batch]:
        for batch in self.source.batches():
            yield from slices(batch)

    def weigh_duplicates(self, batch: Batch) -> None:
        """A term for pairs with one label may be skipped where there are none. Each sample has a pair in its copy."""
        self.has_seen_duplicates = True
        if batch.size:
            half = batch.part(0, (batch.size + 1) // 2)
            self.weigh(half.joined(half))

    def begin_given(self, batch: Batch, given: float) -> None:
        """The user's weight is for the batch, whose own loss says how its samples share it."""
        self.weigher = self.new_weigher()
        self.units = None
        self.by_counts.clear()
        self.total += given
        self.factor = given if (batch.size or 1) == 1 else given / (self.weigh(batch) or math.inf)

    def weigh(self, batch: Batch, among_others: bool = False) -> float:
        """It also drops the counts that are not this batch's weight."""
        weight, units, eps = self.weigher.weigh(batch, among_others)
        if weight:
            known = units if self.units is None else self.units
            self.units = {key: unit for key, unit in known.items() if is_close(units.get(key, 0) / unit, 1, eps)}
        return weight

    def of(self, chunk: Chunk) -> list[float]:
        """The weights of a chunk of the batch in progress."""
        first, *others = chunk.group.batches
        is_part_of_batch = not others and (first.size or 1) > 1
        if chunk.plan.route == LOOP and is_part_of_batch and self.source.weight is None and not self.has_seen_all:
            self.weigh(first)
        own = [1.0] * len(chunk.places)
        if self.weigher.kind is not None and self.weigher.kind.is_mean:
            for at, (loss, counts) in enumerate(zip(chunk.losses.tolist(), chunk.values[-1].tolist())):
                own[at] = self.of_sample(chunk, at, loss, dict(zip(self.keys, counts)))
        if self.source.weight is None:
            self.total += sum(own)
        return [self.factor * weight for weight in own]

    def of_sample(self, chunk: Chunk, at: int, loss: float, counts: Mapping[CountKey, float]) -> float:
        candidates = [counts[key] / unit for key, unit in (self.units or {}).items() if key in counts]
        # A count may have been clamped to keep the loss of a sample without labels at zero.
        may_be_blank = not abs(loss) > 0
        if candidates and not may_be_blank and all(is_close(candidates[0], other) for other in candidates):
            return candidates[0]
        name = may_be_blank, *((key, str(count)) for key, count in counts.items())
        if name not in self.by_counts or not candidates:
            self.by_counts[name] = self.weigh(chunk.group.sample(at))
        return self.by_counts[name]
