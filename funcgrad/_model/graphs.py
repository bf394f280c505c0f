"""Batches of graphs, as PyTorch Geometric makes them. They are known by their methods, so it is never imported."""

from collections.abc import Sequence
from typing import Any


def is_graph(value: Any) -> bool:
    """One graph or a batch of them."""
    return hasattr(type(value), "node_stores") and hasattr(type(value), "clone")


def is_graph_batch(value: Any) -> bool:
    return hasattr(type(value), "to_data_list") and hasattr(type(value), "from_data_list")


def _collated(like: Any, graphs: Sequence[Any]) -> Any:
    maker: Any = next(kind for kind in type(like).__mro__ if "from_data_list" in vars(kind))
    followed = [key.removesuffix("_ptr") for store in like.stores for key in store if key.endswith("_ptr")]
    return maker.from_data_list(graphs, follow_batch=followed)


def part(batch: Any, start: int, stop: int) -> Any:
    return _collated(batch, [batch.get_example(i) for i in range(start, stop)])


def joined(first: Any, second: Any) -> Any:
    return _collated(first, [*first.to_data_list(), *second.to_data_list()])
