"""Whether a loss is a sum or a mean, from its summands in forward passes on a batch and on its parts.

A summand is S / D, where D is the product of its divisors. If the samples are reduced linearly and do not see each
other, S of a batch is the sum of S over its parts. The summand is then a sum if D is the same in every pass, and a mean
if D adds up too. Each is judged by itself, so its size beside the others does not matter.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from funcgrad._engine.forward_passes import ForwardPass
from funcgrad._model.summands import Divisor, Summand

NOT_ADDITIVE = "The loss is neither a mean nor a sum over samples, so batches do not add up to one big batch."
TWO_MEANS = (
    "The loss adds up means over different things, such as tokens and samples, so no one weight for each batch gives "
    "the loss of one big batch."
)

_NUDGES = 3
_MARGIN = 4

K = TypeVar("K", bound=Hashable)
Numbers = Sequence[float]
"""One for each forward pass."""


class NotAdditive(Exception):
    """Its message is the reason."""


class Partition(NamedTuple):
    """The samples of one pass are those of some others. Passes are given by their places in a list."""

    whole: int
    parts: Sequence[int]

    def holds_for(self, counts: Numbers, eps: float = 0.0) -> bool:
        return is_close(counts[self.whole], sum(counts[part] for part in self.parts), eps)

    def misfits(self, amounts: Numbers, rounding: float, noise: float = 0.0) -> bool:
        """Where a loss is not finite there is nothing to compare, and the result will show it."""
        gap = abs(amounts[self.whole] - sum(amounts[part] for part in self.parts))
        return gap > rounding * sum(abs(amounts[i]) for i in (self.whole, *self.parts)) + noise


def misfits(
    amounts: Mapping[K, Numbers],
    partitions: Sequence[Partition],
    rounding: float,
    nudged: Callable[[int], Mapping[K, Numbers]],
) -> set[K]:
    """The amounts that do not add up.

    A gap beyond the loss's own rounding may come from that of the model, or from noise that cannot be pinned. So it
    must also exceed what the amounts change by in `nudged(pattern)`, where the parameters have moved by some roundings.
    """
    noise = dict.fromkeys(amounts, 0.0)

    def remaining() -> set[K]:
        return {key for key in noise if any(each.misfits(amounts[key], rounding, noise[key]) for each in partitions)}

    for pattern in range(1, _NUDGES + 1):
        if not remaining():
            break
        moved = nudged(pattern)
        for key in noise.keys() & moved.keys():
            change = sum(abs(a - b) for a, b in zip(amounts[key], moved[key]))
            noise[key] = max(noise[key], _MARGIN * change)
    return remaining()


def rounding_of(eps: float) -> float:
    """The relative error of a sum. Half precision accumulates in float32, so there it is one rounding."""
    return max(eps, min(32 * eps, 1e-4))


def is_close(first: float, second: float, eps: float = 0.0) -> bool:
    """For counts. It allows for the small number that is added to one to keep a division finite."""
    return math.isclose(first, second, rel_tol=max(1e-5, 2 * eps), abs_tol=3e-5 * (max(first, second) >= 1))


def _varies(values: Iterable[Hashable]) -> bool:
    return len(set(values)) > 1


@dataclass(frozen=True)
class LossTerm:
    """One summand through all passes, or several that a loop over samples or chunks has made."""

    key: Hashable
    """It is the same for other batches."""
    summands: list[list[Summand]]
    """For each pass. A pass may have none, if the code returns early."""
    is_loop: bool = False

    @property
    def is_blank(self) -> list[bool]:
        return [all(summand.is_blank for summand in own) for own in self.summands]

    @property
    def values(self) -> list[float]:
        return [sum({summand.scalar: summand.value for summand in own}.values()) for own in self.summands]

    @property
    def gradient_norms(self) -> list[float]:
        return [sum({summand.scalar: summand.gradient_norm for summand in own}.values()) for own in self.summands]

    @property
    def magnitudes(self) -> list[float]:
        """Several paths that end in one tensor count it once."""
        return [sum({summand.end: summand.magnitude for summand in own}.values()) for own in self.summands]

    @property
    def reduces_samples(self) -> bool:
        return _varies(sum(summand.entries for summand in own) for own in self.summands)

    @property
    def reads_data(self) -> bool:
        return _varies(sum(summand.entries_behind for summand in own) for own in self.summands)

    @property
    def is_opaque(self) -> bool:
        return any(summand.is_opaque for own in self.summands for summand in own)

    @property
    def eps(self) -> float:
        return max((d.eps for own in self.summands for summand in own for d in summand.divisors), default=0.0)

    def divisors(self) -> Iterator[tuple[Divisor, Numbers, bool]]:
        """Those that are one number for all its samples: the first, the values, and whether those vary."""
        present = [i for i, own in enumerate(self.summands) if own]
        shown = [i for i, is_blank in enumerate(self.is_blank) if not is_blank] or present
        for place, first in enumerate(self.summands[shown[0]][0].divisors):
            seen = [{summand.divisors[place].value for summand in own} for own in self.summands]
            common = [own.pop() if len(own) == 1 else None for own in seen]
            values = [math.nan if value is None else abs(value) for value in common]
            if all(common[i] is not None for i in shown):
                yield first, values, _varies(values[i] for i in shown)

    def divisor(self) -> tuple[Numbers, bool]:
        """D, and whether it varies.

        Constant numbers are left out, so a mean over positions and then over samples weighs samples alike, whatever the
        length of a batch's texts. A tensor stays, since it may be constant by chance, as the density of a mask is.
        """
        product, varies = [1.0 if own else math.nan for own in self.summands], False
        for first, values, differs in self.divisors():
            if first.source == "fixed" and differs:
                raise NotAdditive(NOT_ADDITIVE)
            if differs or (first.source == "tensor" and not self.is_loop):
                product = [a * b for a, b in zip(product, values)]
            varies |= differs
        return product, varies


def terms_of(passes: Sequence[ForwardPass]) -> Iterator[LossTerm]:
    """Match the summands of the passes by their paths, and among equal paths by their order."""
    by_path: dict[Hashable, list[list[Summand]]] = defaultdict(lambda: [[] for _ in passes])
    for i, each in enumerate(passes):
        for summand in each.summands:
            by_path[summand.path][i].append(summand)
    for path, found in by_path.items():
        if _varies(len(own) for own in found if own):
            yield LossTerm((path, 0), found, is_loop=True)
            continue
        # A fixed number of chunks holds other samples in each pass, so like summands are judged together.
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for place in range(max(map(len, found))):
            one = LossTerm(None, [own[place : place + 1] for own in found])
            divisors = tuple(summand.divisors for own in one.summands for summand in own)
            alike[divisors, one.reduces_samples, one.reads_data].append(place)
        for places in alike.values():
            yield LossTerm((path, places[0]), [[own[place] for place in places if own] for own in found])


class Additivity:
    """What the passes show. It raises `NotAdditive` if the graphs rule out both a sum and a mean."""

    def __init__(self, passes: Sequence[ForwardPass], partitions: Sequence[Partition]) -> None:
        self.passes = passes
        self.partitions = partitions
        self.terms = list(terms_of(passes))
        self.rounding = rounding_of(max(each.eps for each in passes))
        self.eps = max((term.eps for term in self.terms), default=0.0)
        """Of the divisors. Half precision rounds a count."""
        reductions, others = self.sorted_terms()
        self.has_penalty = len(others) < len(self.terms) - len(reductions)
        """Whether the loss has a part that ignores the data. In a sum, that must count only once."""
        self.weights: Numbers | None = self.counts(reductions)
        """Those of the passes, in any unit, if the loss is a mean."""
        self.amounts: dict[Hashable, Numbers] = {}
        """What must add up over each partition: S for each term."""
        self.units: dict[Hashable, float] = {}
        """For each term, D over the weight."""
        for term in reductions:
            self.add_reduction(term)
        if (rest := self.rest()) is not None:
            others["rest"] = rest
        if others and not self.units:
            self.weigh_by_values(others)
        self.amounts |= {key: self.weighted(values, self.weights) for key, values in others.items()}

    def sorted_terms(self) -> tuple[list[LossTerm], dict[Hashable, Numbers]]:
        """Those that reduce the samples linearly, and the values of others that depend on the batch."""
        reductions = []
        others: dict[Hashable, Numbers] = {}
        for term in self.terms:
            divisor, varies = term.divisor()
            if term.reduces_samples or (term.is_opaque and term.reads_data and varies):
                reductions.append(term)
            elif term.reads_data and not term.is_opaque:
                raise NotAdditive(NOT_ADDITIVE)
            elif term.reads_data or varies or not self.is_constant(term.values):
                # A penalty that is scaled by the batch's size may be zero at this very point.
                is_hidden = varies and not any(term.values)
                others[term.key] = [1 / d if d else 0.0 for d in divisor] if is_hidden else term.values
        return reductions, others

    def is_constant(self, values: Numbers) -> bool:
        return not max(values) - min(values) > self.rounding * max(map(abs, values))

    def counts(self, reductions: Sequence[LossTerm]) -> Numbers | None:
        """D of the first term that is a mean. Where that has nothing to add up, D may have been clamped."""
        for term in sorted(reductions, key=lambda term: sum(term.is_blank)):
            divisor, varies = term.divisor()
            if varies:
                for counts in divisor, [0.0 if is_blank else d for d, is_blank in zip(divisor, term.is_blank)]:
                    if all(partition.holds_for(counts, self.eps) for partition in self.partitions):
                        return counts if any(counts) else None
                raise NotAdditive(NOT_ADDITIVE)
        return None

    def add_reduction(self, term: LossTerm) -> None:
        divisor, varies = term.divisor()
        weights = self.weights or [float(not is_blank) for is_blank in term.is_blank]
        if any(not (weight or is_blank) for weight, is_blank in zip(weights, term.is_blank)):
            raise NotAdditive(TWO_MEANS)
        units = [d / weight for d, weight, own in zip(divisor, weights, term.summands) if own and weight]
        if not all(is_close(unit / (units[0] or math.nan), 1, self.eps) for unit in units):
            raise NotAdditive(TWO_MEANS if varies else NOT_ADDITIVE)
        if units:
            self.units[term.key] = units[0]
        self.amounts[term.key] = self.weighted(term.values, self.weights)

    def rest(self) -> Numbers | None:
        """The part of the loss that has no graph, unless it is constant."""
        losses = [each.loss for each in self.passes]
        values = [{summand.scalar: summand.value for summand in each.summands}.values() for each in self.passes]
        rest = [loss - sum(own) for loss, own in zip(losses, values)]
        finite = [value for value in rest if math.isfinite(value)] or [0.0]
        allowed = (
            4 * self.rounding * max((abs(v) for own in (losses, *values) for v in own if math.isfinite(v)), default=0)
        )
        if max(finite) - min(finite) > allowed:
            return rest
        self.has_penalty |= max(map(abs, finite)) > allowed
        return None

    def weigh_by_values(self, others: dict[Hashable, Numbers]) -> None:
        """The graph shows no reduction, as for a loss inside a checkpoint. A count of the pass may be the weight."""
        counts = [each.counts for each in self.passes]
        keys = [key for key in counts[0] if all(key in own for own in counts)]
        keys.sort(key=lambda key: (not counts[0][key].is_divisor, key.place))
        for key in (None, *keys):
            weights = key and [float(own[key]) for own in counts]
            adds_up = weights is None or (any(weights) and all(each.holds_for(weights) for each in self.partitions))
            amounts = [self.weighted(values, weights) for values in others.values()]
            if adds_up and not any(each.misfits(own, self.rounding) for each in self.partitions for own in amounts):
                self.weights = weights
                self.units[key] = 1.0
                return
        raise NotAdditive(NOT_ADDITIVE)

    @staticmethod
    def weighted(values: Numbers, weights: Numbers | None) -> Numbers:
        """A mean over nothing may be NaN."""
        return values if weights is None else [weight and weight * value for weight, value in zip(weights, values)]
