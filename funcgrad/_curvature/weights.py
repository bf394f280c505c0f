"""How much each batch counts towards the loss of one big batch.

It is worked out anew on every pass over the data, from the loss's graph in forward passes on each batch and on batches
that share its samples. No gradient of the model is taken.
"""

import math
import numbers
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from funcgrad._data.batch import Batch
from funcgrad._engine.additivity import (
    NOT_ADDITIVE,
    TWO_MEANS,
    Additivity,
    NotAdditive,
    Partition,
    is_close,
    misfits,
    terms_of,
)
from funcgrad._engine.batch_statistics import BatchNormCheck
from funcgrad._engine.forward_passes import ForwardPass, ForwardPasses
from funcgrad._model.bound import BoundModel
from funcgrad._model.counts import CountKey, Counts
from funcgrad._state.random import RandomState
from funcgrad._trees.tree import PyTree
from funcgrad._verify.isolation import isolated, plain_batch

REMEDY = (
    "Pass weight=lambda batch: (what its mean loss averages over), or pass the data as one batch. "
    "A term that does not depend on the data can go in penalty=."
)


class LossKind(NamedTuple):
    """What all batches of a pass, and all ranks of a group, must agree on."""

    is_mean: bool
    units: Mapping[Hashable, float]
    """For each term of the loss, its divisor in a batch of weight one."""


class BatchWeight(NamedTuple):
    weight: float
    units: Mapping[CountKey, float] = {}
    """The counts of a forward pass that are the weight, likeliest first, each with its value for a weight of one."""
    eps: float = 0.0
    """How far the loss has rounded them."""

    def read_from(self, counts: Counts) -> float:
        """The weight in another pass on the batch, which may have drawn another mask."""
        key = next(iter(self.units), None)
        return float(counts[key]) / self.units[key] if key in counts else self.weight


def given(weight: Callable[[PyTree], object], batch: Batch) -> float:
    """The user's weight for a batch."""
    value = weight(batch.value())
    is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) in ((), (1,))
    number = float(value) if is_number else math.nan  # type: ignore[arg-type]
    if not 0 <= number < math.inf:
        raise ValueError(f"weight(batch) gave {value!r}. Return one finite number, zero or more.")
    return number


class BatchWeights:
    """For one pass over the data. `remedy` ends its errors, and `kind` is what other ranks have found."""

    def __init__(
        self,
        bound: BoundModel,
        params: Mapping[str, Tensor],
        batch_norm_check: BatchNormCheck,
        remedy: str = REMEDY,
        kind: LossKind | None = None,
    ) -> None:
        self.bound = bound
        self.remedy = remedy
        self.kind = kind
        """None until a batch has had something to add up."""
        with isolated(bound):
            self.forward = ForwardPasses(bound, params, batch_norm_check)
        self.has_penalty = False
        self.anchor: Batch | None = None
        """A few samples of the first batch. Joining them to a later one shows what halves of that would not."""
        self.anchor_pass: ForwardPass | None = None
        self.terms: set[Hashable] = set()
        self.shared_divisors: dict[str, float] = {}

    def weighed(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, BatchWeight]]:
        """Each batch with its weight. Those that cannot tell a sum from a mean wait for one that can."""
        waiting: list[tuple[Batch, BatchWeight]] = []
        for batch in batches:
            weight = self.weigh(batch)
            if self.kind is None:
                waiting.append((batch.cloned(), weight))
                continue
            yield batch, weight
            while waiting:
                earlier, _ = waiting.pop(0)
                yield earlier, self.weigh(earlier)
        yield from waiting

    def weigh(self, batch: Batch, among_others: bool = True) -> BatchWeight:
        """Without `among_others`, the weight is only to be compared with those of the batch's own samples."""
        try:
            if batch.size is None:
                return self.of_indivisible(batch)
            with isolated(self.bound) as random:
                return self.of_samples(plain_batch(batch), random, among_others)
        except NotAdditive as reason:
            raise ValueError(f"{reason} {self.remedy}") from None

    def of_indivisible(self, batch: Batch) -> BatchWeight:
        """An item of `Samples` whose tensors share no axis, such as a query and its candidates, is one sample."""
        if batch.row_axis is None:
            raise NotAdditive("No tensor in these batches has a sample axis to count.")
        return BatchWeight(1 / self.agree(LossKind(True, {"items": 1.0})))

    def of_samples(self, batch: Batch, random: RandomState, among_others: bool) -> BatchWeight:
        size = batch.size or 0
        is_joined = self.anchor is not None and self.anchor.can_join(batch)
        batches, partitions, passes = self.compared(batch, is_joined, random)
        found = Additivity(passes, partitions)
        nudged = lambda pattern: Additivity(self.forward.nudged(batches, pattern), partitions).amounts
        if misfits(found.amounts, partitions, found.rounding, nudged):
            raise NotAdditive(NOT_ADDITIVE)
        self.has_penalty |= found.has_penalty
        if among_others:
            self.require_no_shared_count(batch, found)
        if found.units:
            unit = self.agree(LossKind(found.weights is not None, found.units), found.eps)
            # Where no pass has seen two batches together, a mean that only one of them has would go unnoticed.
            if found.weights and not is_joined and self.terms and self.terms != found.units.keys():
                raise NotAdditive(TWO_MEANS)
            self.terms = self.terms or set(found.units)
            self.anchor = self.anchor or batch.part(0, min(size, max(2, size // 8))).cloned()
            return BatchWeight(1.0) if found.weights is None else _with_counts(found, unit)
        if self.forward.noise is not None:
            unpinned = self.forward.at(self.forward.params, batch, None)
            if _live_summands(unpinned) > _live_summands(passes[0]):
                raise NotAdditive("The loss draws at random which samples count, which hides what it averages over.")
        if self.kind is None:
            return BatchWeight(float(math.isfinite(passes[0].loss)))
        return BatchWeight(float(not self.kind.is_mean))

    def compared(
        self, batch: Batch, is_joined: bool, random: RandomState
    ) -> tuple[list[Batch], list[Partition], list[ForwardPass]]:
        """The batch and others that share its samples, how they relate, and their passes."""
        size = batch.size or 0
        batches, partitions = [batch], []
        if is_joined:
            assert self.anchor is not None
            batches += [self.anchor, self.anchor.joined(batch)]
            partitions.append(Partition(2, [1, 0]))
        elif size > 1:
            batches += [batch.part(0, size // 2), batch.part(size // 2, size)]
            partitions.append(Partition(0, [1, 2]))
        passes = [self.run(each, random) for each in batches]
        # Without two passes that have something to add up, a count could not be told from a constant.
        if (
            not partitions
            or not all(each.summands for each in passes)
            or any(any(t.is_blank) for t in terms_of(passes))
        ):
            larger = partitions[0].whole if partitions else 0
            partitions.append(Partition(len(batches), [larger, larger]))
            batches.append(batches[larger].joined(batches[larger]))
            passes.append(self.run(batches[-1], random))
        # A selection among samples, such as of the hardest, can pick the same ones in the parts by chance.
        if size > 1 and any(each.thresholds != passes[0].thresholds for each in passes):
            partitions.append(Partition(0, range(len(batches), len(batches) + size)))
            batches += [batch.part(i, i + 1) for i in range(size)]
            passes += [self.run(each, random) for each in batches[-size:]]
        return batches, partitions, passes

    def run(self, batch: Batch, random: RandomState) -> ForwardPass:
        if batch is not self.anchor:
            return self.forward.run(batch, random)
        if self.anchor_pass is None or self.forward.noise is not None:
            self.anchor_pass = self.forward.run(batch, random)
        return self.anchor_pass

    def agree(self, kind: LossKind, eps: float = 0.0) -> float:
        """The weight that `kind` calls one, in the units of the batches so far."""
        known = self.kind or kind
        if known.is_mean != kind.is_mean:
            raise NotAdditive("The loss is a mean over some batches and a sum over others.")
        ratios = [known.units[key] / unit for key, unit in kind.units.items() if key in known.units]
        unit = ratios[0] if ratios and kind.is_mean else 1.0
        if (kind.is_mean and not ratios) or not all(is_close(ratio / unit, 1, eps) for ratio in ratios):
            raise NotAdditive(TWO_MEANS if kind.is_mean else "The loss is a sum whose divisor differs between batches.")
        self.kind = LossKind(kind.is_mean, {key: own * unit for key, own in kind.units.items()} | dict(known.units))
        return unit

    def require_no_shared_count(self, batch: Batch, found: Additivity) -> None:
        """A number that comes with the batch, as `num_items_in_batch` does, may count this batch or all of them."""
        divisors = [
            values[0]
            for term in found.terms
            for first, values, varies in term.divisors()
            if not varies and first.source != "shape"
        ]
        counts = [float(count) for key, count in found.passes[0].counts.items() if _grows(key, found)]
        for i, leaf in enumerate(batch.leaves):
            is_number = not leaf.ndim if isinstance(leaf, Tensor) else isinstance(leaf, int | float)
            number = float(abs(leaf)) if is_number else math.nan
            if any(is_close(number, d) or is_close(number * d, 1) for d in divisors):
                name = batch.name(i)
                is_own_count = found.weights is None and any(is_close(number, count) for count in counts)
                if is_own_count or self.shared_divisors.setdefault(name, number) != number:
                    raise NotAdditive(
                        f"The loss is scaled by {name}, which seems to belong to one batch and not to all. If it is "
                        f"what that batch's loss averages over, pass weight=lambda batch: {name}."
                    )


def _live_summands(forward_pass: ForwardPass) -> int:
    return sum(not summand.is_blank for summand in forward_pass.summands)


def _grows(key: CountKey, found: Additivity) -> bool:
    """Whether the count adds up over the parts of a batch."""
    counts = [float(each.counts[key]) if key in each.counts else 0.0 for each in found.passes]
    return all(partition.holds_for(counts) for partition in found.partitions)


def _with_counts(found: Additivity, unit: float) -> BatchWeight:
    """The weight of the first pass, with the counts that are proportional to the weights in all."""
    assert found.weights is not None
    weights = [weight / unit for weight in found.weights]
    largest = max(weights)
    counts = found.passes[weights.index(largest)].counts
    units = {}
    for key in sorted(counts, key=lambda key: (not counts[key].is_divisor, key.place)):
        own = float(counts[key]) / largest
        seen = (float(each.counts[key]) if key in each.counts else 0.0 for each in found.passes)
        if own > 0 and all(is_close(count / own, weight, found.eps) for count, weight in zip(seen, weights)):
            units[key] = own
    return BatchWeight(weights[0], units, found.eps)
