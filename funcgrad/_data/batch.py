"""A batch as users pass it, and where its samples are."""

import functools
import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcgrad._data import columns, graphs, slicing
from funcgrad._data.graphs import Graph
from funcgrad._errors import TransformError
from funcgrad._runtime.spool import Spool
from funcgrad._trees import tree
from funcgrad._trees.tree import Leaf, PyTree

_SHARED_REMEDY = (
    "If it is shared by all samples, give it batch_dim=None. If it is one sample of a list, pass the samples as "
    "funcgrad.Samples."
)
_PACKED_REMEDY = "This batch is packed, with several texts in one row. Pass funcgrad.Samples.packed(batch)."


class Cut(NamedTuple):
    """What was cut off a padded sample. A model may tolerate one kind of cut and not another, so each is verified."""

    before: bool
    after: bool
    bits: int
    """The bit length of the most positions that any sample of its batch lost. A much deeper cut is verified anew."""


@dataclass(frozen=True)
class Batch:
    leaves: list[Leaf]
    spec: tree.Spec
    axes: dict[int, int]
    """The sample axis of each leaf that has one, by the leaf's index."""
    graphs: tuple[int, ...] = ()
    """The leaves that are batches of graphs, with one graph for each sample."""
    columns: tuple[int, ...] = ()
    """The leaves that are lists with one entry for each sample."""
    undecided: tuple[int, ...] = ()
    """The leaves that may be per-sample or shared. A part of the batch gets a placeholder that raises when read."""
    row_axis: int | None = None
    """Where the whole batch is one sample: the axis of its rows."""
    uncut: "Batch | None" = None
    """For a sample whose padding was cut off: the sample as it was."""
    cut: Cut | None = None
    allows_one_pass: bool = False
    """Whether the caller has said, with `Samples.graphs`, that the model does not mix the graphs."""

    @classmethod
    def read(cls, batch: PyTree, batch_dim: PyTree, root: str = "batch") -> "Batch":
        """Find each tensor's sample axis, and check that all have as many samples."""
        if batch_dim is None:
            leaves, spec = tree.flatten(batch)
            return cls([tree.as_tensor(leaf) for leaf in leaves], spec, {})
        _check_prefix(batch, batch_dim, root)
        read = cls._with_axes(*tree.flatten(batch, columns.is_text), batch_dim, root)
        size = read.size
        if not size or len(read.axes) + len(read.graphs) == len(read.leaves):
            return read

        def is_column(value: object) -> bool:
            return columns.is_text(value) or columns.could_be_column(value, size)

        read = cls._with_axes(*tree.flatten(batch, is_column), batch_dim, root)
        listed, undecided = [], []
        for i, (leaf, path) in enumerate(zip(read.leaves, read.spec.paths())):
            axis, is_explicit = _axis_at(batch_dim, path)
            if axis is None or isinstance(leaf, Tensor) or graphs.is_graph(leaf):
                continue
            if is_column(leaf) and len(leaf) == size:
                if is_explicit or columns.is_text(leaf):
                    listed.append(i)
                else:
                    undecided.append(i)
            elif size > 1 and columns.could_hold_samples(leaf, size):
                undecided.append(i)
        return replace(read, columns=tuple(listed), undecided=tuple(undecided))

    @classmethod
    def _with_axes(cls, leaves: list[Leaf], spec: tree.Spec, batch_dim: PyTree, root: str) -> "Batch":
        leaves = [tree.as_tensor(leaf) for leaf in leaves]
        name = functools.partial(tree.leaf_name, root, spec)
        axes: dict[int, int] = {}
        of_graphs = []
        for i, (leaf, path) in enumerate(zip(leaves, spec.paths())):
            axis, _ = _axis_at(batch_dim, path)
            if axis is not None and graphs.is_graph_batch(leaf):
                of_graphs.append(i)
            if axis is None or not isinstance(leaf, Tensor) or not leaf.ndim:
                continue
            if not -leaf.ndim <= axis < leaf.ndim:
                raise ValueError(
                    f"batch_dim is {axis}, but {name(i)} has shape {tuple(leaf.shape)}. "
                    f"Give batch_dim the structure of {root}, with an axis or None for each part."
                )
            axes[i] = axis % leaf.ndim
            first = next(iter(axes))
            if leaf.size(axis) != leaves[first].size(axes[first]):
                remedy = _PACKED_REMEDY if "cu_seq" in name(i) + name(first) else _SHARED_REMEDY
                raise ValueError(
                    f"{name(i)} has {leaf.size(axis)} samples on axis {axes[i]} but {name(first)} has "
                    f"{leaves[first].size(axes[first])}. {remedy}"
                )
        read = cls(leaves, spec, axes, tuple(of_graphs))
        for i in of_graphs:
            if graphs.count(leaves[i], name(i)) != read.size:
                raise ValueError(
                    f"{name(i)} has {graphs.count(leaves[i])} graphs but the rest of {root} has "
                    f"{read.size} samples. Store what belongs to nodes or edges in the graphs."
                )
        return read

    @property
    def size(self) -> int | None:
        """The number of samples; None if no leaf has a sample axis."""
        if self.axes:
            i, axis = next(iter(self.axes.items()))
            return self.leaves[i].size(axis)
        return graphs.count(self.leaves[self.graphs[0]]) if self.graphs else None

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    @property
    def samples(self) -> list[Tensor]:
        """The leaves that have a sample axis."""
        return [self.leaves[i] for i in self.axes]

    def with_leaves(self, places: Iterable[int], values: Iterable[Leaf]) -> "Batch":
        given = dict(zip(places, values))
        if not given:
            return self
        leaves = [given.get(i, leaf) for i, leaf in enumerate(self.leaves)]
        others = self.graphs, self.columns, self.undecided, self.row_axis, self.uncut, self.cut, self.allows_one_pass
        return Batch(leaves, self.spec, self.axes, *others)

    def with_samples(self, samples: Iterable[Tensor]) -> "Batch":
        return self.with_leaves(self.axes, samples)

    def with_tensors(self, tensors: Iterable[Tensor]) -> "Batch":
        return self.with_leaves([i for i, leaf in enumerate(self.leaves) if isinstance(leaf, Tensor)], tensors)

    def copied(self, tensors: Iterable[Tensor]) -> "Batch":
        """With these copies of its tensors, and copies of its graphs."""
        places = [i for i, leaf in enumerate(self.leaves) if graphs.is_graph(leaf)]
        return self.with_tensors(tensors).with_leaves(places, (self.leaves[i].clone() for i in places))

    def cloned(self) -> "Batch":
        """A copy with the same history, which a loader cannot overwrite."""
        return self.copied(t.clone() for t in self.tensors)

    def kept(self, spool: Spool) -> Callable[[], "Batch"]:
        """A function that gives a copy of the batch as it is now, whatever the loader or the user do next."""
        copies = spool.keep(self.all_tensors())
        emptied = self.with_all_tensors(itertools.repeat(torch.empty(0, device="cpu")))
        return lambda: emptied.with_all_tensors(iter(copies()))

    def all_tensors(self) -> list[Tensor]:
        """Also those in its graphs, and those of the sample that it was cut from."""
        in_graphs = [t for leaf in self.leaves if graphs.is_graph(leaf) for t in graphs.tensors_in(leaf).values()]
        return [*self.tensors, *in_graphs, *(self.uncut.all_tensors() if self.uncut else ())]

    def with_all_tensors(self, copies: Iterator[Tensor]) -> "Batch":
        """With the next of `copies` for each of `all_tensors()`."""
        batch = self.with_tensors([next(copies) for _ in self.tensors])
        places = [i for i, leaf in enumerate(self.leaves) if graphs.is_graph(leaf)]
        batch = batch.with_leaves(places, [graphs.with_tensors(self.leaves[i], copies) for i in places])
        return replace(batch, uncut=self.uncut and self.uncut.with_all_tensors(copies))

    def name(self, leaf: int) -> str:
        return tree.leaf_name("batch", self.spec, leaf)

    @functools.cached_property
    def single_graphs(self) -> dict[int, list[Graph]]:
        return {i: graphs.separated(self.leaves[i], self.name(i)) for i in self.graphs}

    def part(self, start: int, stop: int) -> "Batch":
        if stop - start == self.size:
            return self
        samples = (slicing.narrowed(self.leaves[i], axis, start, stop) for i, axis in self.axes.items())
        return self.with_samples(samples).with_other_parts(self, range(start, stop))

    def take(self, rows: Sequence[int]) -> "Batch":
        samples = (slicing.taken(self.leaves[i], axis, rows) for i, axis in self.axes.items())
        return self.with_samples(samples).with_other_parts(self, rows)

    def with_other_parts(self, whole: "Batch", rows: Sequence[int]) -> "Batch":
        """With these rows of the leaves of `whole` that are not tensors."""
        parts = {}
        for i in self.graphs:
            parts[i] = graphs.collated(whole.leaves[i], [whole.single_graphs[i][row] for row in rows])
        for i in self.columns:
            parts[i] = columns.taken(whole.leaves[i], rows)
        return self.with_leaves(parts.keys(), parts.values()).without_undecided()

    def without_undecided(self) -> "Batch":
        return self.with_leaves(
            self.undecided, (columns.undecided(self.leaves[i], self.name(i)) for i in self.undecided)
        )

    def can_join(self, other: "Batch") -> bool:
        """Whether the two have one structure, shapes that fit, and the same shared leaves."""
        layouts = [(b.spec, b.axes, b.graphs, b.columns, b.undecided) for b in (self, other)]
        if layouts[0] != layouts[1]:
            return False
        shared = set(range(len(self.leaves))) - {*self.axes, *self.graphs, *self.columns, *self.undecided}
        if not all(_is_equal(self.leaves[i], other.leaves[i]) for i in shared):
            return False
        return all(slicing.can_join(self.leaves[i], other.leaves[i], axis) for i, axis in self.axes.items())

    def joined(self, other: "Batch") -> "Batch":
        parts = {i: slicing.joined(self.leaves[i], other.leaves[i], axis) for i, axis in self.axes.items()}
        for i in self.graphs:
            parts[i] = graphs.collated(self.leaves[i], [*self.single_graphs[i], *other.single_graphs[i]])
        for i in self.columns:
            parts[i] = columns.joined(self.leaves[i], other.leaves[i])
        return self.with_leaves(parts.keys(), parts.values()).without_undecided()

    def first_twice(self) -> "Batch":
        """A batch of two copies of the first row."""
        rows = self if self.size else Batch.read(self.value(), self.row_axis)
        one = rows.part(0, 1)
        return one.joined(one)

    def of_one(self, sample: Sequence[Tensor]) -> "Batch":
        """A batch of one under `vmap`, from the leaves of a sample without their sample axes."""
        one = self.with_samples(map(torch.unsqueeze, sample, self.axes.values()))
        if self.size == 1:
            return one
        entries = (columns.common_entry(self.leaves[i], self.name(i)) for i in self.columns)
        return one.with_leaves(self.columns, entries).without_undecided()

    def value(self) -> PyTree:
        """The batch in the user's own containers."""
        return self.spec.unflatten(self.leaves)


def _is_equal(first: object, second: object) -> bool:
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.layout == second.layout == torch.strided and torch.equal(first, second)
    return isinstance(first, str | int | float) and type(first) is type(second) and first == second


def _parts(node: PyTree) -> dict[object, PyTree] | None:
    if isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, tuple | list):
        return dict(enumerate(node))
    if tree.is_record(node):
        return {name: getattr(node, name) for name in node.__dataclass_fields__}
    return None


def _check_prefix(batch: PyTree, batch_dim: PyTree, where: str) -> None:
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


def _axis_at(batch_dim: PyTree, path: tuple[object, ...]) -> tuple[int | None, bool]:
    """The sample axis of the leaf at this path, and whether `batch_dim` gives it for this very leaf."""
    for key in path:
        if (axes := _parts(batch_dim)) is None:
            return None if batch_dim is None else int(batch_dim), False
        batch_dim = axes[key]
    return int(batch_dim) if isinstance(batch_dim, numbers.Integral) else None, True


def field_of(record: PyTree, name: str) -> PyTree:
    return record.get(name) if isinstance(record, Mapping) else getattr(record, name, None)


def target_of(batch: PyTree) -> PyTree:
    if isinstance(batch, tuple | list):
        return batch[-1] if batch else None
    return None if isinstance(batch, Tensor) else field_of(batch, "y" if graphs.is_graph(batch) else "labels")


def is_one_batch(data: object) -> bool:
    """Tell one batch from an iterable of batches."""
    if isinstance(data, list):
        return any(isinstance(item, Tensor | np.ndarray) for item in data)
    if isinstance(data, torch.utils.data.Dataset) and not isinstance(data, Iterable):
        raise TypeError("data is a Dataset, whose items are samples. Wrap it in a DataLoader.")
    # What moves between devices as a whole, such as a batch of graphs, is a batch even if it is iterable.
    whole = isinstance(data, Tensor | np.ndarray | tuple) or tree.is_record(data) or hasattr(data, "to")
    return whole or not isinstance(data, Iterable)


@contextmanager
def list_of_batches_hint(batch: PyTree, has_forward: bool) -> Iterator[None]:
    """Around a call that takes one batch. A list of similar items may be one, so only a failure shows otherwise."""
    try:
        yield
    except (TypeError, ValueError, AttributeError, RuntimeError, IndexError) as error:
        is_list = isinstance(batch, list) and len(batch) > 0 and not is_one_batch(batch)
        if not is_list or len({tree.flatten(item)[1] for item in batch}) > 1 or isinstance(error, TransformError):
            raise
        hint = (
            f"batch looks like a list of {len(batch)} batches or samples, but this call takes one batch. Loop over "
            f"batches, or call a reduction such as per_sample_norms. List samples with funcgrad.Samples."
        )
        if has_forward:
            error.add_note(hint)
            raise
        raise TypeError(f"{hint} As one batch, it gave {type(error).__name__}: {error}") from error
