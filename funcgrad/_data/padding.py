"""Where the samples of a padded batch begin and end, and how they are cut out."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from funcgrad._data.batch import Batch, Cut, target_of
from funcgrad._trees.tree import PyTree

_MASK = "attention_mask"
_INPUTS = ("input_ids", "inputs_embeds")
_INPUT_METADATA = ("position_ids", "token_type_ids", "special_tokens_mask", "offset_mapping")


class Span(NamedTuple):
    start: int
    stop: int


class Padded:
    """A batch with its mask. Each tensor whose first two axes are those of the mask has positions.

    The mask describes only the input that it belongs to. A second text or the labels may go on beyond it, so a
    position is cut off only if it is padding in every tensor.
    """

    def __init__(self, batch: PyTree, mask: Hashable | Tensor, batch_dim: PyTree) -> None:
        self.batch = Batch.read(batch, batch_dim)
        marks, place = self.find_mask(mask)
        self.length = marks.shape[1]
        self.positions = {
            i: 1 - axis
            for i, axis in self.batch.axes.items()
            if axis < 2 <= self.batch.leaves[i].ndim and self.batch.leaves[i].size(1 - axis) == self.length
        }
        """The axis of positions of each leaf that has one."""
        self.spans = _spans(self.needed(marks != 0, place))

    def find_mask(self, mask: Hashable | Tensor) -> tuple[Tensor, int | None]:
        """With the samples on its first axis, and its place among the leaves if it has one."""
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
        if not _is_binary(found):
            raise ValueError("The mask has values other than 0 and 1. Pass one that is 1 at tokens and 0 at padding.")
        return found.movedim(axis, 0), places[0] if places else None

    def needed(self, is_token: Tensor, mask_place: int | None) -> Tensor:
        """`(samples, length)`: the positions at which some tensor may hold data. A row without tokens stays whole."""
        leaves = self.batch.leaves
        target = target_of(self.batch.value())
        others = [i for i in self.positions if i != mask_place]
        labels = [i for i in others if leaves[i] is target and len(leaves) > 1]
        masked = self.masked_by(mask_place, [i for i in others if i not in labels])
        needed = is_token | ~is_token.any(1, keepdim=True)
        for i in set(others) - set(masked):
            values = leaves[i].detach().movedim(self.positions[i], 1).to(is_token.device)
            if i in labels and values.dtype in (torch.int32, torch.int64):
                is_label = _anywhere(values >= 0)
                needed |= is_label
                # A causal model predicts a label from the position before it.
                needed[:, :-1] |= is_label[:, 1:]
            else:
                needed |= _holds_data(values, is_token)
        return needed

    def masked_by(self, mask_place: int | None, inputs: list[int]) -> list[int]:
        """Of these leaves, those that the mask belongs to: by Hugging Face's names, or as there is only one."""
        paths = self.batch.spec.paths()
        if mask_place is not None and str(paths[mask_place][-1]).endswith(_MASK):
            *container, key = paths[mask_place]
            prefix = str(key).removesuffix(_MASK)
            named = {(*container, prefix + name) for name in (*_INPUTS, *_INPUT_METADATA)}
            if any((*container, prefix + name) in paths for name in _INPUTS):
                return [i for i in inputs if paths[i] in named]
        described = [i for i in inputs if paths[i] and paths[i][-1] in _INPUT_METADATA]
        return inputs if len(inputs) - len(described) == 1 else []

    def sample(self, row: int, span: Span, most: int) -> Batch:
        """A batch of one with these positions. It remembers what it was cut from."""
        whole = self.batch.part(row, row + 1)
        cut = Cut(span.start > 0, span.stop < self.length, most.bit_length())
        if span == (0, self.length):
            return replace(whole, cut=cut)
        size = span.stop - span.start
        parts = (whole.leaves[i].narrow(axis, span.start, size).contiguous() for i, axis in self.positions.items())
        return replace(whole.with_leaves(self.positions, parts), uncut=whole, cut=cut)

    def samples(self) -> list[Batch]:
        """The samples. Those of similar length are padded to the same length, so that they can run together."""
        sizes = [stop - start for start, stop in self.spans]
        longest: dict[int, int] = defaultdict(int)
        for size in sizes:
            longest[_rounded_up(size)] = max(longest[_rounded_up(size)], size)
        kept = [longest[_rounded_up(size)] for size in sizes]
        most = self.length - min(kept, default=self.length)
        found = []
        for row, (span, size) in enumerate(zip(self.spans, kept)):
            start = min(span.start, self.length - size)
            found.append(self.sample(row, Span(start, start + size), most))
        return found

    def items(self) -> Iterator[PyTree]:
        return (self.sample(row, span, 0).value() for row, span in enumerate(self.spans))


def _is_binary(values: Tensor) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def _anywhere(flags: Tensor) -> Tensor:
    """`(samples, length)`, from flags that may have further axes."""
    return flags.flatten(2).any(2) if flags.ndim > 2 else flags


def _holds_data(values: Tensor, is_token: Tensor) -> Tensor:
    """For a tensor that the mask may not belong to. Padding is zero, or the one value that fills all masked places."""
    masked = values[~is_token].flatten()
    is_filled = len(masked) > 1 and bool(torch.isclose(masked, masked[0], 0, 0, equal_nan=True).all())
    # Ones in all masked places are those of another mask.
    if is_filled and not _is_binary(values):
        return is_token
    return _anywhere(values != 0)


def _spans(marks: Tensor) -> list[Span]:
    """From the first mark of each row to its last."""
    length = marks.shape[1]
    before = (marks.cumsum(1) == 0).sum(1)
    after = (marks.flip(1).cumsum(1) == 0).sum(1)
    return [Span(*pair) for pair in torch.stack([before, length - after], 1).tolist()]


def _rounded_up(size: int) -> int:
    """To a multiple of 8 with three significant bits, which adds at most a quarter to a size beyond 32."""
    step = max(8, 1 << max(0, (size - 1).bit_length() - 3))
    return -(-size // step) * step
