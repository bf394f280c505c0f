"""Where the samples of a padded batch begin and end, and how they are cut out."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from funcgrad._model.batch import Batch, Cut
from funcgrad._model.loss import target_of
from funcgrad._trees.tree import PyTree


class Span(NamedTuple):
    start: int
    stop: int


class Padded:
    """A batch with its mask. Each tensor whose first two axes are those of the mask has positions."""

    def __init__(self, batch: PyTree, mask: Hashable | Tensor, batch_dim: PyTree) -> None:
        self.batch = Batch.read(batch, batch_dim)
        marks = self.find_mask(mask)
        self.length = marks.shape[1]
        self.positions = {
            i: 1 - axis
            for i, axis in self.batch.axes.items()
            if axis < 2 <= self.batch.leaves[i].ndim and self.batch.leaves[i].size(1 - axis) == self.length
        }
        """The axis of positions of each leaf that has one."""
        labelled = self.find_labels()
        self.spans = _spans(marks != 0)
        self.labelled = None if labelled is None else _spans(labelled, if_empty=Span(self.length, 0))
        """From each sample's first label to its last. A negative label is none."""

    def find_mask(self, mask: Hashable | Tensor) -> Tensor:
        """With the samples on its first axis."""
        batch = self.batch
        paths = batch.spec.paths()
        places = [i for i, leaf in enumerate(batch.leaves) if leaf is mask]
        if not isinstance(mask, Tensor):
            places = [i for i, path in enumerate(paths) if path[-1:] == (mask,)]
            if len(places) != 1:
                names = ", ".join(map(batch.name, range(len(paths))))
                raise ValueError(
                    f"mask is {mask!r}, but batch has {len(places)} entries of that name among {names}. "
                    f"Pass the key or the index of the mask, or the mask itself."
                )
        found = batch.leaves[places[0]] if places else mask
        axis = batch.axes.get(places[0], 0) if places else 0
        if not isinstance(found, Tensor) or found.ndim != 2 or found.size(axis) != batch.size:
            has = f"has shape {tuple(found.shape)}" if isinstance(found, Tensor) else f"is a {type(found).__name__}"
            raise ValueError(f"The mask {has}. Pass a tensor with a row of positions for each of {batch.size} samples.")
        if not ((found == 0) | (found == 1)).all():
            raise ValueError("The mask has values other than 0 and 1. Pass one that is 1 at tokens and 0 at padding.")
        return found.movedim(axis, 0)

    def find_labels(self) -> Tensor | None:
        """Which positions have a class as their target."""
        labels = target_of(self.batch.value())
        for i, axis in self.positions.items():
            if self.batch.leaves[i] is labels and labels.ndim == 2 and labels.dtype in (torch.int32, torch.int64):
                return labels.movedim(axis, 1) >= 0
        return None

    def needed(self, row: int) -> Span:
        """A causal model predicts a label on the first token from the position before it, so that position stays."""
        start, stop = self.spans[row]
        if start and self.labelled is not None and self.labelled[row].start == start:
            start -= 1
        return Span(start, stop)

    def cut(self, row: int, span: Span) -> Cut:
        labelled = span if self.labelled is None else self.labelled[row]
        return Cut(span.start > 0, span.stop < self.length, labelled.start < span.start or labelled.stop > span.stop)

    def sample(self, row: int, span: Span) -> Batch:
        """A batch of one with these positions. It remembers what it was cut from."""
        whole = self.batch.part(row, row + 1)
        if span == (0, self.length):
            return replace(whole, cut=self.cut(row, span))
        size = span.stop - span.start
        parts = (whole.leaves[i].narrow(axis, span.start, size).contiguous() for i, axis in self.positions.items())
        return replace(whole.with_leaves(self.positions, parts), uncut=whole, cut=self.cut(row, span))

    def samples(self) -> list[Batch]:
        """Those of like length keep as much padding as makes them equal, so that they can run together."""
        spans = [self.needed(row) for row in range(len(self.spans))]
        sizes = [stop - start for start, stop in spans]
        longest: dict[int, int] = defaultdict(int)
        for size in sizes:
            longest[_rounded_up(size)] = max(longest[_rounded_up(size)], size)
        found = []
        for row, (span, size) in enumerate(zip(spans, sizes)):
            shared = longest[_rounded_up(size)]
            start = min(span.start, self.length - shared)
            found.append(self.sample(row, Span(start, start + shared)))
        return found

    def items(self) -> Iterator[PyTree]:
        return (self.sample(row, self.needed(row)).value() for row in range(len(self.spans)))


def _spans(marks: Tensor, if_empty: Span | None = None) -> list[Span]:
    """From the first mark of each row to its last. By default a row with none is whole."""
    length = marks.shape[1]
    before = (marks.cumsum(1) == 0).sum(1)
    after = (marks.flip(1).cumsum(1) == 0).sum(1)
    pairs = torch.stack([before, length - after], 1).tolist()
    return [Span(start, stop) if start < stop else if_empty or Span(0, length) for start, stop in pairs]


def _rounded_up(size: int) -> int:
    """To a multiple of 8 with three significant bits, which adds at most a quarter to a size beyond 32."""
    step = max(8, 1 << max(0, (size - 1).bit_length() - 3))
    return -(-size // step) * step
