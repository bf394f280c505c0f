"""The floating-point tensors of a batch, those in its graphs included, and results in their places."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeGuard

import torch
from torch import Tensor

from funcgrad._data import graphs
from funcgrad._data.batch import Batch
from funcgrad._trees.tree import PyTree


def _is_floating(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def floating(batch: Batch) -> list[Tensor]:
    values: list[object] = []
    for leaf in batch.leaves:
        values += graphs.contents(leaf).values() if graphs.is_graph(leaf) else [leaf]
    return list(filter(_is_floating, values))


def with_floating(batch: Batch, tensors: Iterable[Tensor]) -> Batch:
    """The inverse of `floating`."""
    remaining = iter(tensors)
    leaves = []
    for leaf in batch.leaves:
        if graphs.is_graph(leaf):
            leaf = copy.copy(leaf)
            for (store, name), value in graphs.contents(leaf).items():
                if _is_floating(value):
                    graphs.stores_of(leaf)[store][name] = next(remaining)
        leaves.append(next(remaining) if _is_floating(leaf) else leaf)
    return batch.with_leaves(range(len(leaves)), leaves)


def joined(batch: Batch, samples: Sequence[Sequence[Tensor]]) -> Iterator[Tensor]:
    """From tensors like `floating(sample)` for each sample, those like `floating(batch)`. Shared ones are stacked."""
    remaining = zip(*samples)
    for i, leaf in enumerate(batch.leaves):
        if graphs.is_graph(leaf):
            for (_, name), value in graphs.contents(leaf).items():
                if _is_floating(value):
                    axis = 0 if graphs.is_stacked(leaf) else leaf.__cat_dim__(name, value) or 0
                    yield torch.cat(next(remaining), axis) if i in batch.graphs else torch.stack(next(remaining))
        elif _is_floating(leaf):
            yield torch.cat(next(remaining), batch.axes[i]) if i in batch.axes else torch.stack(next(remaining))


def mirrored(batch: Batch, tensors: Iterable[Tensor]) -> PyTree:
    """The user's containers, with these in place of `floating(batch)` and None for every other leaf."""
    remaining = iter(tensors)

    def of_value(value: object) -> Tensor | None:
        return next(remaining) if _is_floating(value) else None

    def of_graph(graph: graphs.Graph) -> dict[object, Tensor | None]:
        found: dict[object, Tensor | None] = {}
        for (store, name), value in graphs.contents(graph).items():
            key = ([*graph.node_types, *graph.edge_types][store - 1], name) if store else name
            found[key] = of_value(value)
        return found

    return batch.spec.unflatten([of_graph(leaf) if graphs.is_graph(leaf) else of_value(leaf) for leaf in batch.leaves])
