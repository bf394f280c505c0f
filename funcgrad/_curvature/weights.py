"""How the losses of several batches combine into the loss of one big batch.

A loss is arbitrary code, so this is shown, batch by batch. Let g be the loss with its gradient, a a small part of the
data, and a + b the batch that joins a and b. For each batch b:

- a mean must have (w(a) + w(b)) g(a + b) = w(a) g(a) + w(b) g(b), where w is one of the numbers that the pass counts;
- a sum must have g(a + b) = g(a) + g(b) - c, where c = 2 g(a) - g(a + a) is a penalty that ignores the data, or zero.

A loss that fits neither is refused.
"""

import math
import numbers
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from torch import Tensor

from funcgrad._curvature.probes import Combination, Probe, Prober, combined, inner_product, length
from funcgrad._engine.verification import apart, plain_batch
from funcgrad._model import graphs
from funcgrad._model.batch import Batch
from funcgrad._model.bound import BoundModel
from funcgrad._model.counts import Counts, Key
from funcgrad._runtime.ranks import checksum
from funcgrad._runtime.sizes import norms_of
from funcgrad._torch.operators import is_dense
from funcgrad._trees.tree import PyTree

T = TypeVar("T")

REMEDY = (
    "Pass weight=lambda batch: (what its mean loss averages over), or pass the data as one batch. "
    "A term that does not depend on the data can go in penalty=."
)
_NOT_ADDITIVE = "The loss is neither a mean nor a sum over samples, so batches do not add up to one big batch."
_TWO_MEANS = (
    "The loss adds up means over different things, such as tokens and samples, so no one weight for each batch gives "
    "the loss of one big batch."
)
# Two runs can round to different sides of a ReLU's kink, so a failure must repeat at other points to count.
_POINTS = 3
_MOST_REMEMBERED = 1 << 16


@dataclass(frozen=True)
class Averaged:
    """The loss is a mean."""

    units: dict[Key, float]
    """The counts that have been the weight of every batch so far, each with its value for a weight of one."""


@dataclass(frozen=True)
class Summed:
    """The loss is a sum."""

    part: Batch | None = None
    """If the loss has a penalty too: a batch a to compute it from. It must count only once."""


Reduction = Averaged | Summed


class Reading(NamedTuple):
    """Where the forward pass of one batch shows its weight. That may change with the parameters, or with a draw."""

    weight: float
    """As it was in the probe."""
    key: Key | None = None
    unit: float = 1.0

    def weight_in(self, counts: Counts) -> float:
        return float(counts[self.key]) / self.unit if self.key in counts else self.weight


def given(weight: Callable[[PyTree], object], batch: Batch) -> float:
    """The user's weight for a batch."""
    value = weight(batch.value())
    is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) in ((), (1,))
    number = float(value) if is_number else math.nan  # type: ignore[arg-type]
    if not 0 <= number < math.inf:
        raise ValueError(f"weight(batch) gave {value!r}. Return one finite number, zero or more.")
    return number


class Weigher:
    """What has been shown about one objective's loss, while its model stays in one mode."""

    def __init__(self, bound: BoundModel) -> None:
        self.bound = bound
        self.modes = modes_of(bound)
        self.reduction: Reduction | None = None
        self.anchor: Batch | None = None
        """The part a. It ties the weights of all batches that it can be joined with to one scale."""
        self.is_noisy = False
        self.readings: dict[int, Reading] = {}

    def classify(self, batches: Iterable[Batch]) -> Reduction | None:
        """Tell a mean from a sum, on the first small parts that have a loss. None if there are no such parts."""
        for batch in batches:
            if (size := batch.size) is None:
                raise ValueError(f"No tensor in these batches has a sample axis to count. {REMEDY}")
            for step in dict.fromkeys((max(1, min(2, size // 2)), size)):
                parts = [(start, start + step) for start in range(0, size - step + 1, step)]
                for first, second in zip(parts, [*parts[1:], parts[0]]):
                    if found := self.shown(batch, lambda prober, b: _classified(prober, b, first, second)):  # noqa: B023
                        self.reduction = found
                        return found
        return None

    def reading(self, batch: Batch) -> Reading:
        """Show that the batch adds up with the others. One that has been seen before costs only a checksum."""
        with apart(self.bound):
            name = _fingerprint(plain_batch(batch))
        if name is None or name not in self.readings:
            reading = self.shown(batch, self.weighed)
            if name is None or len(self.readings) >= _MOST_REMEMBERED:
                return reading
            self.readings[name] = reading
        return self.readings[name]

    def shown(self, batch: Batch, question: Callable[[Prober, Batch], T]) -> T:
        with apart(self.bound) as random:
            for point in range(_POINTS):
                prober = Prober(self.bound, point, random, self.is_noisy)
                try:
                    return question(prober, plain_batch(batch))
                except _Misfit as misfit:
                    reason = str(misfit)
                finally:
                    self.is_noisy = prober.is_noisy
        raise ValueError(f"{reason} {REMEDY}")

    def weighed(self, prober: Prober, batch: Batch) -> Reading:
        part, a = self.partner(prober, batch)
        b, both = prober.probe(batch), prober.probe(part.joined(batch))
        if isinstance(self.reduction, Averaged):
            reading, self.reduction = _mean_reading(prober, self.reduction, a, b, both)
            return reading
        assert self.reduction is not None
        _require_sum(prober, self.reduction, a, b, both)
        return Reading(1.0)

    def partner(self, prober: Prober, batch: Batch) -> tuple[Batch, Probe]:
        """The anchor, or for a batch of other shapes a part of itself. An eighth is enough to make a difference."""
        if self.anchor is not None and self.anchor.can_join(batch):
            return self.anchor, prober.probe(self.anchor)
        size = batch.size or 0
        step = max(1, min(size // 2, max(4, size // 8)))
        for start in range(0, size - step + 1, step):
            probe = prober.probe(part := batch.part(start, start + step))
            if not probe.is_blank:
                self.anchor = self.anchor or part.cloned()
                break
        return part, probe


def modes_of(bound: BoundModel) -> list[bool]:
    return [module.training for module in bound.members]


def require(reduction: Reduction | None) -> Reduction:
    if reduction is None:
        raise ValueError(
            f"The loss is zero or not finite on every batch, so it cannot tell a mean from a sum. {REMEDY}"
        )
    return reduction


class _Misfit(Exception):
    """The probes at one point do not add up."""


def _classified(prober: Prober, batch: Batch, first: tuple[int, int], second: tuple[int, int]) -> Reduction | None:
    part, other = batch.part(*first), batch.part(*second)
    if (a := prober.probe(part)).is_blank:
        return None
    twice = prober.probe(part.joined(part))
    b = prober.probe(other)
    both = prober.probe(part.joined(other))
    doubled = {key: n for key, n in a.counts.items() if n > 0 and _is_close(twice.counts.get(key, 0), 2 * n)}
    # Noise that cannot be pinned may hide the difference in the gradients, but hardly that in the loss.
    is_nearer_to_mean = abs(float(twice.tensors[0] / a.tensors[0]) - 2) > 0.5 or not a.tensors[0]
    if is_nearer_to_mean and prober.vanishes([(1, twice), (-1, a)]):
        return _mean_reading(prober, Averaged(doubled), a, b, both)[1]
    rounding = 16 * prober.tolerance.eps
    gaps, sizes = norms_of(combined([(2, a), (-1, twice)])), norms_of(twice.tensors)
    has_penalty = any(gap > rounding * size + noise for gap, size, noise in zip(gaps, sizes, twice.noise))
    summed = Summed(part.cloned() if has_penalty else None)
    _require_sum(prober, summed, a, b, both)
    return summed


def _require_sum(prober: Prober, summed: Summed, a: Probe, b: Probe, both: Probe) -> None:
    terms = [(1.0, both), (-1.0, a), (-1.0, b)]
    if summed.part is not None:
        terms += [(2.0, prober.probe(summed.part)), (-1.0, prober.probe(summed.part.joined(summed.part)))]
    if both.is_finite and not prober.vanishes(terms):
        raise _Misfit(_NOT_ADDITIVE)


def _mean_reading(prober: Prober, averaged: Averaged, a: Probe, b: Probe, both: Probe) -> tuple[Reading, Averaged]:
    """The weight of b, and the counts that remain candidates."""
    weights = {key: b.counts[key] / averaged.units[key] for key in _fitting(prober, averaged.units, a, b, both)}
    if not weights:
        # A loss may return early for a batch with nothing to average over.
        if not a.is_blank and prober.vanishes([(1, both), (-1, a)]) and not prober.vanishes([(1, b), (-1, a)]):
            return Reading(0.0), averaged
        raise _Misfit(_TWO_MEANS if len(b.divisors & averaged.units.keys()) > 1 else _NOT_ADDITIVE)
    likely = [key for key in weights if key in b.divisors] or [max(weights, key=lambda key: key.kind != "samples")]
    key, weight = likely[0], weights[likely[0]]
    if not all(_is_close(weights[other], weight) for other in likely):
        raise _Misfit(_TWO_MEANS)
    if not weight:
        return Reading(0.0, key, averaged.units[key]), averaged
    remaining = {other: averaged.units[other] for other in weights if _is_close(weights[other], weight)}
    return Reading(weight, key, averaged.units[key]), Averaged(remaining)


def _fitting(prober: Prober, keys: Iterable[Key], a: Probe, b: Probe, both: Probe) -> Iterator[Key]:
    """The counts that add up, and that give a the share which it has in the gradient of a + b."""
    moved, apart_by = [(1.0, both), (-1.0, b)], [(1.0, a), (-1.0, b)]

    def misfit(share: float) -> Combination:
        return [(1.0, both), (-share, a), (share - 1, b)]

    # The share that fits best leaves only rounding, which says how sharply shares can be told apart.
    distance = length(apart_by)
    best = inner_product(moved, apart_by) / distance**2 if distance else 0.0
    floor = max(3e-5, 2 * prober.tolerance.eps) * length([(1.0, both)]) + math.hypot(*both.noise, *b.noise)
    sharpness = 4 * length(misfit(best)) + floor
    verdicts: dict[float, bool] = {}
    for key in keys:
        own, other, total = (probe.counts.get(key, math.nan) for probe in (a, b, both))
        if not (other >= 0 and _is_close(own + other, total)):
            continue
        share = own / total if total else 0.0
        if share not in verdicts:
            is_sharp = abs(share - best) * distance <= sharpness
            # Where the loss is not finite there is nothing to compare, and the result will show it.
            verdicts[share] = not both.is_finite or (is_sharp and prober.vanishes(misfit(share)))
        if verdicts[share]:
            yield key


def _is_close(first: float, second: float) -> bool:
    """It allows for the small number that is added to a count to keep a division finite."""
    return math.isclose(first, second, rel_tol=1e-5, abs_tol=3e-5 * (max(first, second) >= 1))


def _fingerprint(batch: Batch) -> int | None:
    """Equal for batches with the same contents. None for one with parts that cannot be compared."""
    leaves: list[object] = []
    for leaf in batch.leaves:
        if graphs.is_graph(leaf):
            leaves += graphs.contents(leaf).values()
        else:
            leaves.append(leaf)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    others = [leaf for leaf in leaves if not isinstance(leaf, Tensor)]
    if not all(isinstance(leaf, str | int | float) for leaf in others) or not all(map(is_dense, tensors)):
        return None
    return hash((batch.spec, *others, *((t.shape, t.dtype) for t in tensors), checksum(tensors)))
