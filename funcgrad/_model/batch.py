"""A batch as users pass it, and where its samples are."""

import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcgrad._trees import tree


@dataclass(frozen=True)
class Batch:
    leaves: list[Any]
    spec: tree.Spec
    axes: dict[int, int]
    """The sample axis of each leaf that has one, by the leaf's index."""

    @classmethod
    def read(cls, batch: Any, batch_dim: Any, root: str = "batch") -> "Batch":
        """Find each tensor's sample axis, and check that all have as many samples."""
        leaves, spec = tree.flatten(batch)
        leaves = [tree.as_tensor(leaf) for leaf in leaves]
        _check_prefix(batch, batch_dim, root)
        axes: dict[int, int] = {}
        for i, (leaf, path) in enumerate(zip(leaves, spec.paths())):
            axis = _axis_at(batch, batch_dim, path) if isinstance(leaf, Tensor) and leaf.ndim else None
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
        return cls(leaves, spec, axes)

    @property
    def size(self) -> int | None:
        """The number of samples; None if no leaf has a sample axis."""
        return next((self.leaves[i].shape[axis] for i, axis in self.axes.items()), None)

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    @property
    def samples(self) -> list[Tensor]:
        """The leaves that have a sample axis."""
        return [self.leaves[i] for i in self.axes]

    def with_samples(self, samples: Iterable[Tensor]) -> "Batch":
        given = dict(zip(self.axes, samples))
        return replace(self, leaves=[given.get(i, leaf) for i, leaf in enumerate(self.leaves)])

    def part(self, start: int, stop: int) -> "Batch":
        return self.with_samples(
            t.narrow(axis, start, stop - start) for t, axis in zip(self.samples, self.axes.values())
        )

    def joined(self, other: "Batch") -> "Batch":
        return self.with_samples(map(torch.cat, zip(self.samples, other.samples), self.axes.values()))

    def of_one(self, sample: Sequence[Tensor]) -> "Batch":
        """A batch of one, from the leaves of a sample without their sample axes."""
        return self.with_samples(map(torch.unsqueeze, sample, self.axes.values()))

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


def _axis_at(batch: Any, batch_dim: Any, path: tuple[Any, ...]) -> int | None:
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


def read_batches(data: Iterable[Any], batch_dim: Any) -> Iterator[Batch]:
    """The batches of `data` that are not empty."""
    for i, batch in enumerate(data):
        read = Batch.read(batch, batch_dim, f"data[{i}]")
        if read.size != 0:
            yield read
