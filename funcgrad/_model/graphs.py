"""Batches of graphs, as PyTorch Geometric and MACE make them. They are known by their methods, and never imported."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from funcgrad._trees.tree import Leaf

Graph = Any
"""One graph, or a batch of them."""


def is_graph(value: object) -> bool:
    return is_graph_batch(value) or (hasattr(type(value), "node_stores") and hasattr(type(value), "clone"))


def is_graph_batch(value: object) -> bool:
    return hasattr(type(value), "to_data_list") and hasattr(type(value), "from_data_list")


def contents(graph: Graph) -> dict[tuple[int, str], Leaf]:
    """The attributes, by the number of their store and their name. Only a heterogeneous graph has several stores."""
    stores = [store.items() for store in graph.stores] if hasattr(graph, "stores") else [iter(graph)]
    return {(number, name): value for number, store in enumerate(stores) for name, value in store}


def collated(like: Graph, graphs: Sequence[Graph]) -> Graph:
    maker: Graph = next(kind for kind in type(like).__mro__ if "from_data_list" in vars(kind))
    names = {name for _, name in contents(like)}
    followed = [name for name in names if f"{name}_batch" in names and (0, f"{name}_batch") not in contents(graphs[0])]
    batch = maker.from_data_list(list(graphs), follow_batch=followed)
    # On accelerators other than CUDA, collation leaves `batch` and `ptr` on the CPU.
    originals, stores = contents(like), getattr(batch, "stores", [batch])
    for (number, name), value in contents(batch).items():
        original = originals.get((number, name))
        if isinstance(value, Tensor) and isinstance(original, Tensor) and value.device != original.device:
            stores[number][name] = value.to(original.device)
    return batch


def separated(batch: Graph, name: str) -> list[Graph]:
    """The single graphs. A batch knows where they began when it was collated, so later edits have to be looked for."""
    try:
        graphs = _buildable(batch).to_data_list()
    except (RuntimeError, IndexError) as error:
        raise _edited(name, None) from error
    own, again = contents(batch), contents(collated(batch, graphs))
    for (store, key), value in own.items():
        if (store, key) not in again and store == 0:
            _share_out(batch, graphs, key, value, name)
        elif isinstance(value, Tensor) and not _is_same(value, again.get((store, key))):
            raise _edited(name, key)
    is_homogeneous = (0, "edge_index") in own and (0, "batch") in own
    if is_homogeneous and isinstance(edges := batch.edge_index, Tensor):
        sizes = torch.tensor([graph.edge_index.shape[1] for graph in graphs], device=edges.device)
        if not batch.batch[edges].eq(torch.repeat_interleave(sizes)).all():
            raise _edited(name, "edge_index")
    return graphs


def alone(batch: Graph, place: int) -> Graph | None:
    """One graph as a batch of one, with no look for edits. None if attributes were added after collation."""
    one = collated(batch, [_buildable(batch).get_example(place)])
    return one if contents(one).keys() == contents(batch).keys() else None


def _buildable(batch: Graph) -> Graph:
    if hasattr(batch, "__data_class__"):
        # In the first PyG, which MACE carries along, a subclass of Data is built with no arguments. MACE's needs some.
        batch = copy.copy(batch)
        batch.__data_class__ = next(kind for kind in batch.__data_class__.__mro__ if kind.__name__ == "Data")
    return batch


def _is_same(value: Tensor, other: object) -> bool:
    """Collation copies values, so only their number and the indices can come out otherwise."""
    if not isinstance(other, Tensor) or value.shape != other.shape:
        return False
    return value.is_floating_point() or value.layout != torch.strided or torch.equal(value, other)


def _share_out(batch: Graph, graphs: Sequence[Graph], key: str, value: object, name: str) -> None:
    """Give each graph its part of an attribute that was added after collation."""
    parts: Sequence[object] = [value] * len(graphs)
    if isinstance(value, list | tuple) and len(value) == len(graphs):
        parts = value
    elif isinstance(value, Tensor) and value.ndim:
        ways = {tuple(g.num_nodes for g in graphs), tuple(g.num_edges or 0 for g in graphs), (1,) * len(graphs)}
        fitting = [sizes for sizes in ways if sum(sizes) == len(value)]
        # Collation shifts an attribute with such a name, and joins it along another axis.
        if len(fitting) != 1 or "index" in key or "batch" in key:
            raise _edited(name, key)
        parts = value.split(list(fitting[0]))
    for graph, part in zip(graphs, parts):
        graph[key] = part


def _edited(name: str, key: str | None) -> ValueError:
    what = f"An attribute of {name}" if key is None else f"{name}.{key}"
    return ValueError(
        f"{what} was changed after the graphs were collated, so it cannot be cut into them. Make the change on "
        f"each graph before collating, or list the samples with funcgrad.Samples."
    )
