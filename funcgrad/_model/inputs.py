"""The floating-point tensors of a batch, those in its graphs included, and results in their places."""

import copy
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from funcgrad._model import graphs
from funcgrad._model.batch import Batch
from funcgrad._trees.tree import PyTree


def _is_floating(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _stores(graph: graphs.Graph) -> Sequence[graphs.Graph]:
    return graph.stores if hasattr(graph, "stores") else [graph]


def floating(batch: Batch) -> list[Tensor]:
    values = [
        value
        for leaf in batch.leaves
        for value in (graphs.contents(leaf).values() if graphs.is_graph(leaf) else [leaf])
    ]
    return list(filter(_is_floating, values))


def with_floating(batch: Batch, tensors: Iterable[Tensor]) -> Batch:
    """The inverse of `floating`."""
    take, leaves = iter(tensors).__next__, []
    for leaf in batch.leaves:
        if graphs.is_graph(leaf):
            leaf = copy.copy(leaf)
            for (store, name), value in graphs.contents(leaf).items():
                if _is_floating(value):
                    _stores(leaf)[store][name] = take()
        leaves.append(take() if _is_floating(leaf) else leaf)
    return batch.with_leaves(range(len(leaves)), leaves)


def joined(batch: Batch, samples: Sequence[Sequence[Tensor]]) -> Iterator[Tensor]:
    """From tensors like `floating(sample)` for each sample, those like `floating(batch)`. Shared ones are stacked."""
    take = zip(*samples).__next__
    for i, leaf in enumerate(batch.leaves):
        if graphs.is_graph(leaf):
            for (_, name), value in graphs.contents(leaf).items():
                if _is_floating(value):
                    axis = leaf.__cat_dim__(name, value) or 0
                    yield torch.cat(take(), axis) if i in batch.graphs else torch.stack(take())
        elif _is_floating(leaf):
            yield torch.cat(take(), batch.axes[i]) if i in batch.axes else torch.stack(take())


def mirrored(batch: Batch, tensors: Iterable[Tensor]) -> PyTree:
    """The user's containers, with these in place of `floating(batch)` and None for every other leaf."""
    take = iter(tensors).__next__

    def of_graph(graph: graphs.Graph) -> dict[object, Tensor | None]:
        found: dict[object, Tensor | None] = {}
        for (store, name), value in graphs.contents(graph).items():
            key = ([*graph.node_types, *graph.edge_types][store - 1], name) if store else name
            found[key] = take() if _is_floating(value) else None
        return found

    leaves = [
        of_graph(leaf) if graphs.is_graph(leaf) else take() if _is_floating(leaf) else None for leaf in batch.leaves
    ]
    return batch.spec.unflatten(leaves)
