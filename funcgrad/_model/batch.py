"""A batch as users pass it, and where its samples are."""

import functools
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcgrad._model import columns, graphs
from funcgrad._runtime.spool import Spool
from funcgrad._trees import tree


@dataclass(frozen=True)
class Batch:
    leaves: list[Any]
    spec: tree.Spec
    axes: dict[int, int]
    """The sample axis of each leaf that has one, by the leaf's index."""
    graphs: tuple[int, ...] = ()
    """The leaves that are batches of graphs, with one graph for each sample."""
    texts: tuple[int, ...] = ()
    """The leaves that are columns of text, with one entry for each sample."""
    row_axis: int | None = None
    """Where the whole batch is one sample: the axis of its rows."""
    uncut: "Batch | None" = None
    """For a sample whose padding was cut off: the sample as it was."""

    @classmethod
    def read(cls, batch: Any, batch_dim: Any, root: str = "batch") -> "Batch":
        """Find each tensor's sample axis, and check that all have as many samples."""
        leaves, spec = tree.flatten(batch, None if batch_dim is None else columns.is_text)
        leaves = [tree.as_tensor(leaf) for leaf in leaves]
        _check_prefix(batch, batch_dim, root)
        axes: dict[int, int] = {}
        paths = spec.paths()
        for i, (leaf, path) in enumerate(zip(leaves, paths)):
            axis = _axis_at(batch_dim, path) if isinstance(leaf, Tensor) and leaf.ndim else None
            if axis is None:
                continue
            if not -leaf.ndim <= axis < leaf.ndim:
                raise ValueError(
                    f"batch_dim is {axis}, but {tree.leaf_name(root, spec, i)} has shape {tuple(leaf.shape)}. "
                    f"Give batch_dim the structure of {root}, with an axis or None for each part."
                )
            axes[i] = axis % leaf.ndim
            first = next(iter(axes))
            if leaf.shape[axis] != leaves[first].shape[axes[first]]:
                raise ValueError(
                    f"{tree.leaf_name(root, spec, i)} has {leaf.shape[axis]} samples on axis {axes[i]} but "
                    f"{tree.leaf_name(root, spec, first)} has {leaves[first].shape[axes[first]]}. "
                    f"If it is shared by all samples, give it batch_dim=None."
                )
        held = [
            i
            for i, (leaf, path) in enumerate(zip(leaves, paths))
            if graphs.is_graph_batch(leaf) and _axis_at(batch_dim, path) is not None
        ]
        read = cls(leaves, spec, axes, tuple(held))
        for i in held:
            if leaves[i].num_graphs != read.size:
                raise ValueError(
                    f"{tree.leaf_name(root, spec, i)} has {leaves[i].num_graphs} graphs but the rest of {root} has "
                    f"{read.size} samples. Store what belongs to nodes or edges in the graphs."
                )
        texts = [
            i
            for i, (leaf, path) in enumerate(zip(leaves, paths))
            if columns.is_text(leaf) and len(leaf) == read.size and _axis_at(batch_dim, path) is not None
        ]
        return replace(read, texts=tuple(texts)) if texts else read

    @property
    def size(self) -> int | None:
        """The number of samples; None if no leaf has a sample axis."""
        of_graphs = self.leaves[self.graphs[0]].num_graphs if self.graphs else None
        return next((self.leaves[i].shape[axis] for i, axis in self.axes.items()), of_graphs)

    @property
    def can_be_cut(self) -> bool:
        return True

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    @property
    def samples(self) -> list[Tensor]:
        """The leaves that have a sample axis."""
        return [self.leaves[i] for i in self.axes]

    def with_leaves(self, places: Iterable[int], values: Iterable[Any]) -> "Batch":
        given = dict(zip(places, values))
        if not given:
            return self
        leaves = [given.get(i, leaf) for i, leaf in enumerate(self.leaves)]
        return Batch(leaves, self.spec, self.axes, self.graphs, self.texts, self.row_axis, self.uncut)

    def with_samples(self, samples: Iterable[Tensor]) -> "Batch":
        return self.with_leaves(self.axes, samples)

    def with_tensors(self, tensors: Iterable[Tensor]) -> "Batch":
        return self.with_leaves([i for i, leaf in enumerate(self.leaves) if isinstance(leaf, Tensor)], tensors)

    def copied(self, tensors: Iterable[Tensor]) -> "Batch":
        """With these copies of its tensors, and copies of its graphs."""
        places = [i for i, leaf in enumerate(self.leaves) if graphs.is_graph(leaf)]
        return self.with_tensors(tensors).with_leaves(places, (self.leaves[i].clone() for i in places))

    def kept(self, spool: Spool) -> "Batch":
        """A copy that stays as it is, whatever the loader or the user do next."""
        return self.copied(spool.keep(self.tensors))

    def part(self, start: int, stop: int) -> "Batch":
        cut = self.with_samples(
            t.narrow(axis, start, stop - start) for t, axis in zip(self.samples, self.axes.values())
        )
        cut = cut.with_leaves(self.graphs, (graphs.part(self.leaves[i], start, stop) for i in self.graphs))
        return cut.with_leaves(self.texts, (self.leaves[i][start:stop] for i in self.texts))

    def joined(self, other: "Batch") -> "Batch":
        both = self.with_samples(map(torch.cat, zip(self.samples, other.samples), self.axes.values()))
        both = both.with_leaves(self.graphs, (graphs.joined(self.leaves[i], other.leaves[i]) for i in self.graphs))
        return both.with_leaves(self.texts, (columns.joined(self.leaves[i], other.leaves[i]) for i in self.texts))

    def take(self, rows: Sequence[int]) -> "Batch":
        if self.graphs:
            return functools.reduce(Batch.joined, (self.part(row, row + 1) for row in rows))
        return self.with_samples(
            t.index_select(axis, torch.tensor(rows, device=t.device))
            for t, axis in zip(self.samples, self.axes.values())
        ).with_leaves(self.texts, (columns.taken(self.leaves[i], rows) for i in self.texts))

    def of_one(self, sample: Sequence[Tensor]) -> "Batch":
        """A batch of one, from the leaves of a sample without their sample axes."""

        def text(i: int) -> Any:
            is_common = all(np.array_equal(entry, self.leaves[i][0]) for entry in self.leaves[i])
            return self.leaves[i][:1] if is_common else columns.Unreadable(tree.leaf_name("batch", self.spec, i))

        one = self.with_samples(map(torch.unsqueeze, sample, self.axes.values()))
        return one.with_leaves(self.texts, map(text, self.texts))

    def value(self) -> Any:
        """The batch in the user's own containers."""
        return self.spec.unflatten(self.leaves)


def _parts(node: Any) -> dict[Any, Any] | None:
    if isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, tuple | list):
        return dict(enumerate(node))
    if tree.is_record(node):
        return {name: getattr(node, name) for name in node.__dataclass_fields__}
    return None


def _check_prefix(batch: Any, batch_dim: Any, where: str) -> None:
    if batch_dim is None or (isinstance(batch_dim, numbers.Integral) and not isinstance(batch_dim, bool)):
        return
    axes, parts = _parts(batch_dim), _parts(batch)
    if axes is None or parts is None or axes.keys() != parts.keys():
        has = f"has the parts {list(parts)}" if parts is not None else f"is a {type(batch).__name__}"
        raise ValueError(
            f"batch_dim gives {batch_dim!r} for {where}, which {has}. Pass an int, None, or a container of them with "
            f"the same parts."
        )
    for key, axis in axes.items():
        _check_prefix(parts[key], axis, f"{where}[{key!r}]".replace("'", '"'))


def _axis_at(batch_dim: Any, path: tuple[Any, ...]) -> int | None:
    for key in path:
        if (axes := _parts(batch_dim)) is None:
            break
        batch_dim = axes[key]
    return None if batch_dim is None else int(batch_dim)


def is_one_batch(data: Any) -> bool:
    """Tell one batch from an iterable of batches."""
    if isinstance(data, list):
        return any(isinstance(item, Tensor | np.ndarray) for item in data)
    if isinstance(data, torch.utils.data.Dataset) and not isinstance(data, Iterable):
        raise TypeError("data is a Dataset, whose items are samples. Wrap it in a DataLoader.")
    # What moves between devices as a whole, such as a batch of graphs, is a batch even if it is iterable.
    whole = isinstance(data, Tensor | np.ndarray | tuple) or tree.is_record(data) or hasattr(data, "to")
    return whole or not isinstance(data, Iterable)
