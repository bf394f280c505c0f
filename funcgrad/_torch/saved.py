"""The tensors that autograd's nodes have saved, and the memory that they share with others."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.autograd.graph import Node

from funcgrad._torch import levels, nodes
from funcgrad._torch.probe import attribute, optional, required

next_node_number = required("torch._C._autograd._get_sequence_nr")
swap_tensor_impl: Callable[[Tensor, Tensor], None] = required("torch._C._swap_tensor_impl")
"""Make the first Python object refer to the second tensor from now on. The first must have no aliases."""
_unwrap = required("torch._C._functorch.get_unwrapped")
_wrap = required("torch._C._functorch._wrap_for_grad")
_storage_users = required("torch._C._storage_Use_Count")
_storage_address = attribute(torch.UntypedStorage, "_cdata")
_base = attribute(Tensor, "_base")
_node_number = attribute(nodes.EXAMPLE, "_sequence_nr")
_saved_entry = attribute(nodes.EXAMPLE, "_raw_saved_self")

_SHOWS_SAVED_DATA = optional("torch._C._autograd.SavedTensor.data") is not None
"""If False, as on torch 2.9, a saved tensor has to be unpacked to find its storage."""
_LEAF_NUMBER = 2**64 - 1
_saved_names: dict[type, list[str]] = {}


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    base = _base(tensor)
    return tensor if base is None else base


def node_number(node: Node) -> int:
    """Nodes are numbered in the order that a thread makes them. A leaf counts as older than all."""
    number = _node_number(node)()
    return -1 if number == _LEAF_NUMBER else number


def nodes_since(number: int, roots: Iterable[Node | None]) -> Iterator[Node]:
    """The nodes from this number on that can be reached from the roots."""
    return nodes.walk(roots, lambda node: node_number(node) >= number)


def copy_saved_tensors(node: Node, storage: int) -> None:
    """Make the node keep copies of what it has saved from this storage, so that a write there does not reach it."""
    if type(node) not in _saved_names:
        # This raises on a torch whose nodes name their saved tensors otherwise, where none would be found.
        _saved_entry(nodes.EXAMPLE)
        _saved_names[type(node)] = [name for name in dir(node) if name.startswith("_raw_saved_")]
    for name in _saved_names[type(node)]:
        try:
            entries = getattr(node, name)
            for i, entry in enumerate(entries if isinstance(entries, tuple) else (entries,)):
                data: Tensor | None
                if not _SHOWS_SAVED_DATA:
                    data = _unpacked(node, name, i)
                else:
                    data = entry.data if entry.unpack_hook is None else None
                if isinstance(data, Tensor) and levels.storage_key(data) == storage:
                    copy = _copy_within_level(_unpacked(node, name, i))
                    entry.register_hooks(lambda _, copy=copy: copy, lambda packed: packed)
        except RuntimeError:
            # Freed by a backward pass, or modified in place earlier. Autograd reports it if it is ever needed.
            continue


def _unpacked(node: Node, raw_name: str, place: int) -> Tensor:
    """Only the node can unpack its own output."""
    value = getattr(node, "saved_tensors" if raw_name == "_raw_saved_tensors" else raw_name.removeprefix("_raw"))
    return value[place] if isinstance(value, tuple) else value


def _copy_within_level(tensor: Tensor) -> Tensor:
    """A copy that lower levels track. Its own level must not: the node restores its `grad_fn` on unpacking."""
    level = levels.level_of(tensor)
    with torch.enable_grad():
        copy = tensor.clone()
    while levels.is_wrapped(copy) and levels.level_of(copy) >= level:
        copy = _unwrap(copy)
    if level > 0:
        return _wrap(copy, level)
    with levels.outside_transforms():
        return copy.detach()


def has_aliases(tensor: Tensor) -> bool:
    """Whether another tensor may share its memory."""
    if _base(tensor) is not None:
        return True
    storage = levels.physical(tensor).untyped_storage()
    return bool(_storage_users(_storage_address(storage)) > 2)  # The tensor, and `storage` itself.
