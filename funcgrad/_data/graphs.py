"""Batches of graphs, as PyTorch Geometric and MACE make them. They are duck-typed, so neither is imported."""

import copy
from collections.abc import Iterator, Sequence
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


def stores_of(graph: Graph) -> Sequence[Graph]:
    return graph.stores if hasattr(graph, "stores") else [graph]


def is_stacked(batch: Graph) -> bool:
    """Whether each attribute has a first axis of graphs, as `DenseDataLoader` makes it."""
    return not hasattr(batch, "num_graphs")


def count(batch: Graph, name: str = "batch") -> int:
    if not is_stacked(batch):
        return int(batch.num_graphs)
    sizes = {len(value) for value in contents(batch).values()}
    if len(sizes) != 1:
        raise _inseparable_error(name, "It was not collated from a list, and its attributes differ on their first axis")
    return sizes.pop()


def tensors_in(graph: Graph) -> dict[tuple[int, str], Tensor]:
    return {place: value for place, value in contents(graph).items() if type(value) is Tensor}


def with_tensors(graph: Graph, copies: Iterator[Tensor]) -> Graph:
    """A copy that takes the next of `copies` for each of `tensors_in(graph)`."""
    places = tensors_in(graph)
    bare = copy.copy(graph)
    for number, key in places:
        stores_of(bare)[number][key] = torch.empty(0)
    result = bare.clone()
    for number, key in places:
        stores_of(result)[number][key] = next(copies)
    return result


def collated(like: Graph, graphs: Sequence[Graph]) -> Graph:
    if is_stacked(like):
        batch = copy.copy(like)
        for (_, key), value in contents(like).items():
            parts = [graph[key] for graph in graphs]
            batch[key] = torch.cat(parts) if isinstance(value, Tensor) else [item for part in parts for item in part]
        return batch
    maker: Graph = next(kind for kind in type(like).__mro__ if "from_data_list" in vars(kind))
    originals = contents(like)
    names = {name for _, name in originals}
    followed = [name for name in names if f"{name}_batch" in names and (0, f"{name}_batch") not in contents(graphs[0])]
    batch = maker.from_data_list(list(graphs), follow_batch=followed)
    # On accelerators other than CUDA, collation leaves `batch` and `ptr` on the CPU.
    devices = {place: t.device for place, t in originals.items() if isinstance(t, Tensor) and not t.is_cpu}
    if devices:
        for (number, name), value in contents(batch).items():
            if isinstance(value, Tensor) and (number, name) in devices:
                stores_of(batch)[number][name] = value.to(devices[number, name])
    return batch


def separated(batch: Graph, name: str) -> list[Graph]:
    """The single graphs. A batch knows where they began when it was collated, so later edits have to be looked for."""
    if is_stacked(batch):
        return [_row_of(batch, row) for row in range(count(batch))]
    adjacencies = {
        key: value for (store, key), value in contents(batch).items() if not store and _is_adjacency(key, value)
    }
    rest = copy.copy(_with_plain_data_class(batch))
    for key in adjacencies:
        del rest[key]
    try:
        graphs = rest.to_data_list()
    except (RuntimeError, IndexError, TypeError) as error:
        raise _inseparable_error(
            name, f"An attribute was changed after the graphs were collated, or cannot be cut ({error})"
        ) from error
    for key, value in adjacencies.items():
        for graph, block in zip(graphs, _diagonal_blocks(batch, value, name, key)):
            graph[key] = block
    own, recollated = contents(batch), contents(collated(batch, graphs))
    for (store, key), value in own.items():
        if (store, key) not in recollated and store == 0:
            _distribute_attribute(batch, graphs, key, value, name)
        elif (store, key) not in recollated or (
            isinstance(value, Tensor) and not _is_same(value, recollated[store, key])
        ):
            raise _edited_error(name, key)
    is_homogeneous = (0, "edge_index") in own and (0, "batch") in own
    if is_homogeneous and isinstance(edges := batch.edge_index, Tensor):
        sizes = torch.tensor([graph.edge_index.shape[1] for graph in graphs], device=edges.device)
        if not batch.batch[edges].eq(torch.repeat_interleave(sizes)).all():
            raise _edited_error(name, "edge_index")
    return graphs


def _row_of(batch: Graph, row: int) -> Graph:
    one = copy.copy(batch)
    for (_, key), value in contents(batch).items():
        one[key] = value[row : row + 1]
    return one


def _is_adjacency(key: str, value: object) -> bool:
    """PyTorch Geometric joins these along the diagonal, and cannot take them apart again."""
    return "adj" in key and isinstance(value, Tensor) and value.layout != torch.strided


def _diagonal_blocks(batch: Graph, matrix: Tensor, name: str, key: str) -> list[Tensor]:
    if (0, "ptr") not in contents(batch) or matrix.shape[:2] != (len(batch.batch),) * 2:
        raise _inseparable_error(name, f"Its sparse {key} does not have a row and a column for each node")
    entries = matrix.to_sparse_coo().coalesce()
    owners = batch.batch[entries.indices()]
    if not torch.equal(owners[0], owners[1]):
        raise _edited_error(name, key)
    counts = owners[0].bincount(minlength=count(batch)).tolist()
    indices = (entries.indices() - batch.ptr[owners]).split(counts, 1)
    blocks = []
    for own, values, nodes in zip(indices, entries.values().split(counts), batch.ptr.diff().tolist()):
        block = torch.sparse_coo_tensor(own, values, (nodes, nodes, *matrix.shape[2:]), check_invariants=False)
        blocks.append(block.coalesce().to_sparse(layout=matrix.layout))
    return blocks


def single_graph(batch: Graph, place: int) -> Graph | None:
    """One graph as a batch of one, without checking for edits. None if only `separated` can extract it."""
    if is_stacked(batch) or any(_is_adjacency(key, value) for (_, key), value in contents(batch).items()):
        return None
    one = collated(batch, [_with_plain_data_class(batch).get_example(place)])
    return one if contents(one).keys() == contents(batch).keys() else None


def _with_plain_data_class(batch: Graph) -> Graph:
    if hasattr(batch, "__data_class__"):
        # In PyG 1, which MACE vendors, a subclass of Data is built with no arguments. MACE's needs some.
        batch = copy.copy(batch)
        batch.__data_class__ = next(kind for kind in batch.__data_class__.__mro__ if kind.__name__ == "Data")
    return batch


def _is_same(value: Tensor, other: object) -> bool:
    """Collation copies values, so only their number and the indices can come out otherwise."""
    if not isinstance(other, Tensor) or value.shape != other.shape:
        return False
    return value.is_floating_point() or value.layout != torch.strided or torch.equal(value, other)


def _distribute_attribute(batch: Graph, graphs: Sequence[Graph], key: str, value: object, name: str) -> None:
    """Give each graph its part of an attribute that was added after collation."""
    parts: Sequence[object] = [value] * len(graphs)
    if isinstance(value, list | tuple) and len(value) == len(graphs):
        parts = value
    elif isinstance(value, Tensor) and value.ndim:
        splits = {tuple(g.num_nodes for g in graphs), tuple(g.num_edges or 0 for g in graphs), (1,) * len(graphs)}
        fitting = [sizes for sizes in splits if sum(sizes) == len(value)]
        # Collation shifts an attribute with such a name, and joins it along another axis.
        if len(fitting) != 1 or "index" in key or "batch" in key:
            raise _edited_error(name, key)
        parts = value.split(list(fitting[0]))
    for graph, part in zip(graphs, parts):
        graph[key] = part


def _edited_error(name: str, key: str) -> ValueError:
    return ValueError(
        f"{name}.{key} was changed after the graphs were collated, so it cannot be cut into them. Make the change on "
        f"each graph before collating, or list the samples with funcgrad.Samples."
    )


def _inseparable_error(name: str, reason: str) -> ValueError:
    return ValueError(
        f"{name} cannot be cut into its graphs. {reason}. List them as batches of one: "
        f"funcgrad.Samples(Batch.from_data_list([graph]) for graph in graphs)."
    )
