"""Whether a loss couples samples: whether one of its terms is something else for a sample alone than in a batch.

That asks less than `Additivity` does. A loss may add a mean to a sum, weight or select its terms by the batch, or be a
function of sums, as RMSE and Dice are. Each sample then still has a loss of its own.
"""

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Literal, NamedTuple

from funcgrad._data.batch import Batch
from funcgrad._engine.additivity import LossTerm, NotAdditive, Numbers, Partition, misfits, rounding_of, terms_of
from funcgrad._engine.forward_passes import ForwardPass, ForwardPasses
from funcgrad._runtime.interrupts import causing_interrupt
from funcgrad._runtime.memory import is_out_of_memory
from funcgrad._state.random import RandomState

MOST_SAMPLES = 64
"""A supervised contrastive or triplet loss needs enough samples for a pair of one class."""

_SOME_SAMPLES = 8
_SMALL_BYTES = 4 << 20
# Within the rounding of half precision, losses would often be equal by chance.
_EQUAL = 1e-5

_Key = tuple[Hashable, Literal["total", "magnitude"]]


class JoinedSamples(NamedTuple):
    """Samples as one batch."""

    batch: Batch
    ends: list[int]
    """The row after each sample's last. An item of `Samples` may have several rows."""
    losses: list[float]
    """Those that the call has found."""
    are_listed: bool

    def first(self, count: int) -> Batch:
        return self.batch.part(0, self.ends[count - 1])

    def alone(self, index: int) -> Batch:
        return self.batch.part(self.ends[index - 1] if index else 0, self.ends[index])


class CouplingTest:
    """For two samples or more. `forward` must measure magnitudes."""

    def __init__(self, forward: ForwardPasses, samples: JoinedSamples, random: RandomState) -> None:
        self.forward = forward
        self.samples = samples
        self.random = random
        self.of_first = functools.cache(lambda count: forward.run(samples.first(count), random))
        self.of_sample = functools.cache(lambda index: forward.run(samples.alone(index), random))

    @property
    def rounding(self) -> float:
        return rounding_of(self.forward.eps) / 2

    def finds_coupling(self, chunk_size: int) -> bool:
        """Most losses take one forward pass. Only one that is in doubt runs more than two samples alone."""
        count = self.largest_batch(chunk_size)
        if self.is_one_mean_or_sum(count):
            return False
        has_new_terms = _live_count(self.of_first(count)) > _live_count(self.of_first(2))
        if not (has_new_terms or self.is_coupled(2)):
            return False
        # With two samples, rounding could pass for a coupling by chance.
        sizes = {min(_SOME_SAMPLES, count), count} if has_new_terms else {min(_SOME_SAMPLES, count)}
        return any(map(self.is_coupled, sorted(sizes)))

    def largest_batch(self, chunk_size: int) -> int:
        """It takes no more memory than a chunk has, unless samples are small or two of them give an empty term."""
        count = len(self.samples.ends)
        if chunk_size < count:
            pair = self.of_first(2)
            if pair.summands and _live_count(pair) == len(pair.summands):
                count = min(count, max(2, chunk_size, 2 * _SMALL_BYTES // max(1, pair.size)))
        while True:
            try:
                self.of_first(count)
                return count
            except Exception as error:
                if count == 2 or causing_interrupt(error) or not is_out_of_memory(error):
                    raise
            count = max(2, count // 4)

    def is_one_mean_or_sum(self, count: int) -> bool:
        """Whether the loss is one term, which is made of the call's own losses. A second could be too small to see."""
        whole, total = self.of_first(count), sum(self.samples.losses[:count])
        is_close = functools.partial(math.isclose, whole.loss, rel_tol=min(self.rounding, _EQUAL))
        return _live_count(whole) == len(whole.summands) == 1 and (is_close(total) or is_close(total / count))

    def is_coupled(self, count: int) -> bool:
        batches = [self.samples.first(count), *map(self.samples.alone, range(count))]
        passes = [self.of_first(count), *map(self.of_sample, range(count))]
        return self.has_changed_term(batches, passes) or self.has_lost_term(batches, passes)

    def has_lost_term(self, batches: Sequence[Batch], passes: Sequence[ForwardPass]) -> bool:
        """Whether a term has a gradient in the batch, and none for a sample alone. The values show where to look."""
        terms = list(terms_of(passes))
        # An operation may have another name on a batch of one. Its term then only seems to be absent there.
        only_in_batch = sum(not any(term.summands[1:]) for term in terms)
        only_alone = sum(not term.summands[0] and any(_finite(term.values)) for term in terms)
        present = [term for term in terms if any(term.summands[1:]) or only_in_batch > only_alone]
        suspects = {term.key for term in present if self.is_constant_only_alone(term)}
        if not suspects:
            return False
        # The gradient of a sum is at most `count` times that of its largest term.
        share = min(math.sqrt(self.rounding), 0.5 / (len(passes) - 1))
        for term in terms_of([self.forward.with_gradients(batch, self.random) for batch in batches]):
            norm, *alone = _finite(term.gradient_norms)
            if term.key in suspects and max(alone) < share * norm:
                return True
        return False

    def is_constant_only_alone(self, term: LossTerm) -> bool:
        """Whether all samples give it one value, of which the batch's is not the mean or the sum."""
        value, *alone = _finite(term.values)
        size = max(map(abs, alone))
        is_equal = max(alone) - min(alone) <= min(self.rounding, _EQUAL) * size
        # Terms that cancel leave their rounding behind.
        is_zero = size <= 4 * self.rounding * abs(value)
        adds_up = any(math.isclose(value, own, rel_tol=self.rounding) for own in (alone[0], sum(alone)))
        return term.reads_data and (is_equal or is_zero) and not adds_up

    def has_changed_term(self, batches: Sequence[Batch], passes: Sequence[ForwardPass]) -> bool:
        """Whether a term sums other values in the batch than it does for the samples alone.

        Both its total and the values must differ. The total alone also does if only the weights depend on the batch,
        and the values alone if the term picks the diagonal of a matrix.
        """
        partition = Partition(0, range(1, len(passes)))
        if self.model_mixes_samples(passes, partition):
            return False
        terms = [term for term in terms_of(passes) if self.may_be_refused(term)]
        amounts = _totals_and_magnitudes(terms)
        suspects = _in_both({key for key, own in amounts.items() if partition.misfits(own, self.rounding)})
        nudged = lambda pattern: _totals_and_magnitudes(terms_of(self.forward.nudged(batches, pattern)))
        amounts = {key: own for key, own in amounts.items() if key[0] in suspects}
        return bool(_in_both(misfits(amounts, [partition], self.rounding, nudged)))

    def model_mixes_samples(self, passes: Sequence[ForwardPass], partition: Partition) -> bool:
        """Then any term has other values in a batch, through no fault of the loss, and the samples just run alone."""
        inputs, weights, shapes = zip(*(each.last_layer for each in passes))
        # `Embedding(max_norm=)` changes the rows that a batch uses. A weight that grows with the batch holds samples.
        changes_weight = len(set(shapes)) == 1 and max(weights) - min(weights) > self.rounding * max(weights)
        return changes_weight or partition.misfits(inputs, self.rounding)

    def may_be_refused(self, term: LossTerm) -> bool:
        """An item of `Samples` is a whole batch, which may hold its own negatives. It must only lose no summand."""
        if not self.samples.are_listed:
            return True
        values_alone = [{summand.value for summand in own} for own in term.summands[1:]]
        return bool(set.intersection(*values_alone))


def _live_count(forward_pass: ForwardPass) -> int:
    return sum(not summand.is_blank and summand.value != 0 for summand in forward_pass.summands)


def _finite(values: Numbers) -> list[float]:
    """A mean over no pairs is NaN."""
    return [value if math.isfinite(value) else 0.0 for value in values]


def _totals_and_magnitudes(terms: Iterable[LossTerm]) -> dict[_Key, Numbers]:
    """Of those terms that sum or average over samples, and that all passes have."""
    amounts: dict[_Key, Numbers] = {}
    for term in terms:
        if not (term.reduces_samples and term.reads_data and term.summands[0] and any(term.summands[1:])):
            continue
        try:
            divisor, _ = term.divisor()
        except NotAdditive:
            # It ranks the batch, and sums some of the samples' own values.
            continue
        amounts[term.key, "total"] = _finite([value * own for value, own in zip(term.values, divisor)])
        amounts[term.key, "magnitude"] = term.magnitudes
    return amounts


def _in_both(keys: set[_Key]) -> set[Hashable]:
    """The terms whose total and magnitude are both among these keys."""
    return {term for term, kind in keys if kind == "total" and (term, "magnitude") in keys}
