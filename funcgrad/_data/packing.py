"""Padding-free batches, whose rows each hold several texts: how they are recognised, and cut into their texts.

The names of the entries are those of Hugging Face's `DataCollatorWithFlattening`.
"""

import itertools
from collections.abc import Collection, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from funcgrad._data import columns, slicing
from funcgrad._data.batch import Batch
from funcgrad._torch import levels
from funcgrad._trees import tree
from funcgrad._trees.tree import Leaf, PyTree

_OFFSET_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens")
_MAX_LENGTH_KEYS = ("max_length_q", "max_length_k", "max_seqlen")


class Text(NamedTuple):
    row: int
    start: int
    stop: int


class _KeyedLeaves:
    """The leaves of a batch, each with the key that it has in its own container."""

    def __init__(self, batch: PyTree) -> None:
        self.leaves, self.spec = tree.flatten(batch, columns.is_text)
        self.paths = self.spec.paths()
        self.keys = [path[-1] if path else None for path in self.paths]

    def name(self, place: int) -> str:
        return tree.leaf_name("batch", self.spec, place)

    def tensor(self, *keys: str) -> Tensor | None:
        """The first dense tensor under one of these keys."""
        for key, leaf in zip(self.keys, self.leaves):
            found = tree.as_tensor(leaf) if key in keys else None
            if isinstance(found, Tensor) and slicing.is_strided(found):
                return found
        return None

    def positions(self) -> Tensor | None:
        """`(rows, length)`. Multimodal rotary positions have four planes, and the first counts tokens."""
        positions = self.tensor("position_ids")
        if positions is not None and positions.ndim == 3 and len(positions) == 4:
            tokens = self.tensor("input_ids")
            return positions[0] if tokens is not None and tokens.shape == positions.shape[1:] else None
        return positions if positions is not None and positions.ndim == 2 else None

    def is_token(self, like: Tensor) -> Tensor:
        """False at padding."""
        mask = self.tensor("attention_mask")
        if mask is None or mask.shape != like.shape:
            return torch.ones_like(like, dtype=torch.bool)
        return mask.to(like.device) != 0


def _text_starts(entries: _KeyedLeaves, axis: int = 0) -> Tensor | None:
    """`(rows, length - 1)`: whether a token begins a new text right after the token before it."""
    if (positions := entries.positions()) is not None:
        marks = positions
        starts = positions.movedim(axis, 0).diff() <= 0
    elif (numbers := entries.tensor("seq_idx")) is not None and numbers.ndim == 2:
        marks = numbers
        starts = numbers.movedim(axis, 0).diff() != 0
    else:
        return None
    is_token = entries.is_token(marks).movedim(axis, 0)
    return starts & is_token[:, 1:] & is_token[:, :-1]


def require_unpacked(batch: Batch, root: str) -> None:
    """Raise if a row, which is about to be taken for one sample, holds several texts."""
    keys = [path[-1] if path else None for path in batch.spec.paths()]
    if not {"position_ids", "seq_idx", *_OFFSET_KEYS}.intersection(keys):
        return
    entries = _KeyedLeaves(batch.value())
    offsets = entries.tensor(*_OFFSET_KEYS)
    is_packed = offsets is not None and offsets.ndim == 1 and len(offsets) - 1 > (batch.size or 0)
    axes = [
        axis for i, axis in batch.axes.items() if keys[i] in ("position_ids", "seq_idx") and batch.leaves[i].ndim == 2
    ]
    starts = _text_starts(entries, axes[0] if axes else 0)
    if not is_packed and starts is not None:
        # A run of one-token texts at the end of a row is how padding looks without a mask.
        has_later_token = (~starts).flip(1).cumsum(1).flip(1) > 0
        is_packed = bool(levels.physical((starts & has_later_token).any()).any())
    if is_packed:
        raise ValueError(
            f"{root} is packed: its position_ids, seq_idx or cu_seq_lens_q show several texts in one row, which would "
            f"count as one sample. Pass funcgrad.Samples.packed(batch) for one sample for each text. If a row is meant "
            f"to be one sample, pass funcgrad.Samples.by_key(batch, range({batch.size}))."
        )


def unpacked(batch: PyTree, shared: Collection[Hashable]) -> list[Batch]:
    """Each text as a batch of one, in reading order."""
    entries = _KeyedLeaves(batch)
    entries.leaves = [tree.as_tensor(leaf) for leaf in entries.leaves]
    if unknown := [key for key in shared if not any(key in path for path in entries.paths)]:
        raise ValueError(f"shared has {unknown[0]!r}, but batch has no such entry. Pass a list of its keys.")
    shape, texts = _find_texts(entries)
    _require_own_targets(entries, shape, texts)
    parts: list[list[Leaf]] = []
    axes = {}
    for place, (leaf, path) in enumerate(zip(entries.leaves, entries.paths)):
        axis = None
        if any(key in shared for key in path):
            parts.append([leaf] * len(texts))
        else:
            own, axis = _parts_of(entries, place, shape, texts)
            parts.append(own)
        if axis is not None:
            axes[place] = axis
    listed = tuple(i for i, own in enumerate(parts) if own and columns.is_text(own[0]) and len(own[0]) == 1)
    return [Batch(list(leaves), entries.spec, axes, columns=listed) for leaves in zip(*parts)]


def _find_texts(entries: _KeyedLeaves) -> tuple[tuple[int, int], list[Text]]:
    """The number of rows and their length, and the texts."""
    offsets, starts = entries.tensor(*_OFFSET_KEYS), _text_starts(entries)
    candidates = entries.positions(), entries.tensor("seq_idx"), entries.tensor("input_ids", "inputs_embeds")
    like = next((t for t in candidates if t is not None and t.ndim >= 2), None)
    if like is None or (offsets is None and starts is None):
        raise ValueError(
            "batch does not say where its texts begin. Samples.packed needs a mapping with position_ids or seq_idx of "
            "shape (rows, length), or with cu_seq_lens_q and input_ids, as DataCollatorWithFlattening gives."
        )
    rows, length = like.shape[:2]
    if offsets is not None:
        texts = _texts_between(offsets.flatten().tolist(), rows, length)
        if starts is not None and not _restarts(starts, texts) <= {(text.row, text.start) for text in texts}:
            raise ValueError("cu_seq_lens_q and the positions in batch disagree on where the texts begin. Drop one.")
        return (rows, length), texts
    assert starts is not None
    is_token = entries.is_token(like)
    is_padding = torch.ones_like(is_token[:, :1])
    first = is_token & torch.cat([is_padding, starts | ~is_token[:, :-1]], 1)
    last = is_token & torch.cat([starts | ~is_token[:, 1:], is_padding], 1)
    pairs = zip(first.nonzero().tolist(), last.nonzero().tolist())
    return (rows, length), [Text(row, start, end + 1) for (row, start), (_, end) in pairs]


def _restarts(starts: Tensor, texts: list[Text]) -> set[tuple[int, int]]:
    """The row and place of each new text that the positions show, up to the end of these texts."""
    end = (texts[-1].row, texts[-1].stop) if texts else (0, 0)
    return {(row, place + 1) for row, place in starts.nonzero().tolist() if (row, place + 1) < end}


def _texts_between(offsets: list[int], rows: int, length: int) -> list[Text]:
    """The offsets count through all rows."""
    texts = []
    for start, stop in itertools.pairwise(offsets):
        if start != stop:
            row = start // length
            texts.append(Text(row, start - row * length, stop - row * length))
    fits = all(text.start < text.stop <= length for text in texts)
    if not fits or offsets[:1] != [0] or offsets[-1] != rows * length:
        raise ValueError(
            f"cu_seq_lens_q must rise from 0 to the {rows * length} tokens of batch, with no text across two rows, but "
            f"it is {offsets}."
        )
    return texts


def _require_own_targets(entries: _KeyedLeaves, shape: tuple[int, int], texts: list[Text]) -> None:
    """A model shifts `labels` within each text. `shift_labels` were shifted before, perhaps across texts."""
    targets, tokens = entries.tensor("shift_labels"), entries.tensor("input_ids")
    if targets is None or tokens is None or not targets.shape == tokens.shape == shape:
        return
    is_next_token = (targets[:, :-1] == tokens[:, 1:]).tolist()
    for number, (text, following) in enumerate(itertools.pairwise(texts)):
        if (text.row, text.stop) == (following.row, following.start) and is_next_token[text.row][text.stop - 1]:
            raise ValueError(
                f"shift_labels gives text {number} the first token of the next text as a target, so one sample would "
                f"see another. Set the last of each text's shift_labels to -100."
            )


def _parts_of(
    entries: _KeyedLeaves, place: int, shape: tuple[int, int], texts: list[Text]
) -> tuple[list[Leaf], int | None]:
    """A leaf's part for each text, and the sample axis of those parts."""
    leaf, key = entries.leaves[place], entries.keys[place]
    rows, length = shape
    if key in _MAX_LENGTH_KEYS:
        sizes = [stop - start for _, start, stop in texts]
        return [leaf.new_full(leaf.shape, size) if isinstance(leaf, Tensor) else size for size in sizes], None
    if columns.is_text(leaf) and len(leaf) == len(texts):
        return [columns.taken(leaf, [number]) for number in range(len(texts))], None
    if key in _OFFSET_KEYS and isinstance(leaf, Tensor):
        pairs = leaf.new_tensor([[0, stop - start] for _, start, stop in texts])
        return [pair.view(*leaf.shape[:-1], 2) for pair in pairs], None
    if isinstance(leaf, Tensor) and leaf.ndim:
        if key == "attention_mask" and leaf.ndim == 4 and leaf.shape[2:] == (length, length):
            return [leaf[row : row + 1, :, start:stop, start:stop] for row, start, stop in texts], 0
        if key == "position_ids" and leaf.ndim == 3 and leaf.shape[1:] == shape:
            return [leaf[:, row : row + 1, start:stop] for row, start, stop in texts], 1
        if leaf.shape[:2] == shape:
            parts = [leaf[row : row + 1, start:stop] for row, start, stop in texts]
            return [torch.zeros_like(part) for part in parts] if key == "seq_idx" else parts, 0
        if len(leaf) == len(texts):
            return list(leaf.split(1)), 0
    elif isinstance(leaf, Tensor | str) or (len(entries.paths[place]) == 1 and isinstance(leaf, int | float)):
        return [leaf] * len(texts), None
    raise ValueError(
        f"{entries.name(place)} is not a tensor with an entry for each of the {rows} x {length} tokens or for each of "
        f"the {len(texts)} texts, so it cannot be cut. If all texts share it, pass its key in shared=[...]. Otherwise "
        f"list the texts with funcgrad.Samples."
    )
