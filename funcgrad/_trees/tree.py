"""Flatten nested containers in insertion order. Every Mapping and dataclass is a container."""

import copy
import dataclasses
import threading
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

PyTree = Any
"""Tensors and other leaves, in any nesting of tuples, lists, mappings and dataclasses."""

Spec = optree.PyTreeSpec

_NAMESPACE = "funcgrad"
_registering = threading.Lock()

# The setting belongs to this namespace alone. It lasts until the context is left or collected, so it is kept.
_insertion_order = optree.dict_insertion_ordered(True, namespace=_NAMESPACE)
_insertion_order.__enter__()


class _Template:
    """An emptied copy of a container, which keeps its class and its other attributes."""

    def __init__(self, container: Any, keys: tuple[Any, ...]) -> None:
        self.kind, self.keys = type(container), keys
        copyable = isinstance(container, dict | UserDict) or not isinstance(container, Mapping)
        self.blank = self.fill(copy.copy(container), [None] * len(keys)) if copyable else None

    def fill(self, container: Any, children: Any) -> Any:
        for key, child in zip(self.keys, children):
            if isinstance(container, Mapping):
                container[key] = child  # type: ignore[index]
            else:
                object.__setattr__(container, key, child)
        return container

    def build(self, children: Any) -> Any:
        if self.blank is not None:
            return self.fill(copy.copy(self.blank), children)
        # A shallow copy of any other Mapping would share its store with the user's own.
        items = dict(zip(self.keys, children))
        try:
            rebuilt = self.kind(items)
            return rebuilt if all(rebuilt[key] is item for key, item in items.items()) else items
        except (TypeError, KeyError, AttributeError):
            return items

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Template) and (self.kind, self.keys) == (other.kind, other.keys)

    def __hash__(self) -> int:
        return hash((self.kind, self.keys))


def _open(container: Any) -> tuple[list[Any], _Template, tuple[Any, ...]]:
    if isinstance(container, Mapping):
        items = dict(container.items())
    else:
        items = {
            f.name: getattr(container, f.name) for f in dataclasses.fields(container) if hasattr(container, f.name)
        }
    return list(items.values()), _Template(container, tuple(items)), tuple(items)


def _build(template: Any, children: Any) -> Any:
    return template.build(children)


def is_record(value: Any) -> bool:
    """Whether the value is a Mapping or an instance of a dataclass."""
    return isinstance(value, Mapping) or (dataclasses.is_dataclass(value) and not isinstance(value, type))


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Spec]:
    """The leaves in flat order, and the structure: `spec.unflatten(leaves)` rebuilds the tree. None is no leaf."""
    while True:
        leaves, spec = optree.tree_flatten(tree, is_leaf, namespace=_NAMESPACE)
        unknown = {type(leaf) for leaf in leaves if not isinstance(leaf, Tensor) and is_record(leaf)}
        if not unknown:
            return leaves, spec
        with _registering:
            for kind in unknown:
                if optree.register_pytree_node.get(kind, namespace=_NAMESPACE) is None:
                    entry = optree.MappingEntry if issubclass(kind, Mapping) else optree.GetAttrEntry
                    optree.register_pytree_node(kind, _open, _build, path_entry_type=entry, namespace=_NAMESPACE)


def tensors(tree: Any) -> list[Tensor]:
    """The leaves that are tensors."""
    return [leaf for leaf in flatten(tree)[0] if isinstance(leaf, Tensor)]


def map_tensors(fn: Callable[[Tensor], Any], tree: Any) -> Any:
    """The tree with `fn` applied to each tensor."""
    leaves, spec = flatten(tree)
    return spec.unflatten([fn(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves])


def substitute(values: Any, substitutes: Mapping[int, Tensor]) -> Any:
    """A tuple or list of arguments with substitutes, by `id`, in place. It is the same object if none applies."""
    for value in values:
        if id(value) in substitutes or (type(value) in (list, tuple) and substitute(value, substitutes) is not value):
            return type(values)(
                substitute(v, substitutes) if type(v) in (list, tuple) else substitutes.get(id(v), v) for v in values
            )
    return values


def substitute_arguments(args: Any, kwargs: dict[str, Any], substitutes: Mapping[int, Tensor]) -> tuple[Any, Any]:
    """`substitute` for a torch call. It runs on every one, so it avoids flattening."""
    if not substitutes:
        return args, kwargs
    return substitute(args, substitutes), kwargs and dict(zip(kwargs, substitute(list(kwargs.values()), substitutes)))


def leaf_name(root: str, spec: Spec, index: int) -> str:
    """How a user would write this leaf, such as `batch["labels"]`."""
    return spec.accessors()[index].codify(root).replace("'", '"')


def as_tensor(leaf: Any) -> Any:
    """A numeric NumPy array as a tensor; anything else as it is."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
        # The copy mends what torch cannot share: negative strides, read-only memory and foreign byte order.
        return torch.from_numpy(np.array(leaf, dtype=leaf.dtype.newbyteorder("="), order="C"))
    return leaf
