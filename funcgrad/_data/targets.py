"""Where a batch keeps its targets."""

from collections.abc import Mapping

from torch import Tensor

from funcgrad._data.graphs import is_graph
from funcgrad._trees.tree import PyTree


def field_of(record: PyTree, name: str) -> PyTree:
    return record.get(name) if isinstance(record, Mapping) else getattr(record, name, None)


def target_of(batch: PyTree) -> PyTree:
    if isinstance(batch, tuple | list):
        return batch[-1] if batch else None
    return None if isinstance(batch, Tensor) else field_of(batch, "y" if is_graph(batch) else "labels")
