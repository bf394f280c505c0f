"""What a route gives for some samples or vectors, and how the outcomes of separate runs are joined."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from funcgrad._factors.factors import Factors, Uses, tensors_of, with_tensors


class Outcome(NamedTuple):
    values: list[Tensor]
    """The loss comes first."""
    uses: Uses

    def tensors(self) -> list[Tensor]:
        return [*self.values, *tensors_of(self.uses)]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Outcome":
        count = len(self.values)
        return Outcome(list(tensors[:count]), with_tensors(self.uses, tensors[count:]))

    def map(self, fn: Callable[[Tensor], Tensor]) -> "Outcome":
        """With `fn` applied to each tensor, once also where several factors share it."""
        tensors = self.tensors()
        results = {key: fn(t) for key, t in {id(t): t for t in tensors}.items()}
        return self.with_tensors([results[id(t)] for t in tensors])


class UseKey(NamedTuple):
    """Uses with equal keys differ only in how many rows they have."""

    parameter: int
    kind: object
    occurrence: int


def joined(outcomes: Sequence[Outcome], counts: Sequence[int]) -> Outcome:
    """One outcome for all samples, from several with these numbers of samples.

    Samples may differ in which calls they made, and in the rows or positions that each call had. A zero in the factors
    adds nothing to a gradient, so all that is missing is filled with zeros.
    """
    if len(outcomes) == 1:
        return outcomes[0]
    done: dict[tuple[int, ...], Tensor] = {}

    def join(parts: Sequence[Tensor | None]) -> Tensor:
        key = tuple(map(id, parts))
        if key not in done:
            done[key] = padded_cat(parts, counts)
        return done[key]

    aligned: dict[UseKey, list[Factors | None]] = defaultdict(lambda: [None] * len(outcomes))
    for at, outcome in enumerate(outcomes):
        for key, factors in _keyed(outcome.uses):
            aligned[key][at] = factors
    uses: Uses = []
    for key, parts in aligned.items():
        first = next(part for part in parts if part is not None)
        inputs = [None if part is None else part.input for part in parts]
        cotangents = [None if part is None else part.cotangent for part in parts]
        input = None if first.input is None else join(inputs)
        uses.append((key.parameter, first.with_tensors(input, join(cotangents))))
    return Outcome([join(values) for values in zip(*(outcome.values for outcome in outcomes))], uses)


def _keyed(uses: Uses) -> Iterable[tuple[UseKey, Factors]]:
    seen: Counter[object] = Counter()
    for index, factors in uses:
        kind = factors.kind()
        seen[index, kind] += 1
        yield UseKey(index, kind, seen[index, kind]), factors


def padded_cat(parts: Sequence[Tensor | None], counts: Sequence[int]) -> Tensor:
    """Join along the first axis, with zeros for missing parts and at the ends of short axes."""
    given = [part for part in parts if part is not None]
    shapes = {part.shape[1:] for part in given}
    if len(given) == len(parts) and len(shapes) == 1:
        return torch.cat(given)
    result = given[0].new_zeros(sum(counts), *map(max, zip(*shapes)))
    for part, start in zip(parts, itertools.accumulate(counts, initial=0)):
        if part is not None:
            result[(slice(start, start + len(part)), *map(slice, part.shape[1:]))] = part
    return result
