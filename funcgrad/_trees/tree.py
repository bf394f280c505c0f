"""Flatten nested containers in insertion order. Every Mapping and dataclass is a container."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from funcgrad._torch.locks import new_lock

PyTree = Any
"""Tensors and other leaves, in any nesting of tuples, lists, mappings and dataclasses."""

Leaf = Any
"""A tensor, or any other value that is no container."""

Spec = optree.PyTreeSpec

_NAMESPACE = "funcgrad"
_registering = new_lock()

# The setting belongs to this namespace alone. It lasts until the context is left or collected, so it is kept.
_insertion_order = optree.dict_insertion_ordered(True, namespace=_NAMESPACE)
_insertion_order.__enter__()


class _Template:
    """An emptied copy of a container, which keeps its class and its other attributes."""

    def __init__(self, container: PyTree, keys: tuple[Hashable, ...]) -> None:
        self.kind = type(container)
        self.keys = keys
        self.blank = None
        if isinstance(container, dict | UserDict) or not isinstance(container, Mapping):
            self.blank = self.fill(copy.copy(container), [None] * len(keys))

    def fill(self, container: PyTree, children: Iterable[PyTree]) -> PyTree:
        for key, child in zip(self.keys, children):
            if isinstance(container, Mapping):
                container[key] = child  # type: ignore[index]
            else:
                object.__setattr__(container, str(key), child)
        return container

    def build(self, children: Iterable[PyTree]) -> PyTree:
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


def _flatten_record(container: PyTree) -> tuple[list[PyTree], _Template, tuple[Hashable, ...]]:
    if isinstance(container, Mapping):
        items = dict(container.items())
    else:
        names = [field.name for field in dataclasses.fields(container)]
        items = {name: getattr(container, name) for name in names if hasattr(container, name)}
    return list(items.values()), _Template(container, tuple(items)), tuple(items)


def _unflatten_record(template: Hashable, children: Iterable[PyTree]) -> PyTree:
    assert isinstance(template, _Template)
    return template.build(children)


def is_record(value: object) -> bool:
    """Whether the value is a Mapping or an instance of a dataclass."""
    return isinstance(value, Mapping) or (dataclasses.is_dataclass(value) and not isinstance(value, type))


def flatten(tree: PyTree, is_leaf: Callable[[object], bool] | None = None) -> tuple[list[Leaf], Spec]:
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
                    optree.register_pytree_node(
                        kind, _flatten_record, _unflatten_record, path_entry_type=entry, namespace=_NAMESPACE
                    )


def tensors(tree: PyTree) -> list[Tensor]:
    """The leaves that are tensors."""
    return [leaf for leaf in flatten(tree)[0] if isinstance(leaf, Tensor)]


def map_tensors(fn: Callable[[Tensor], object], tree: PyTree) -> PyTree:
    """The tree with `fn` applied to each tensor."""
    leaves, spec = flatten(tree)
    return spec.unflatten([fn(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves])


def substitute(values: PyTree, substitutes: Mapping[int, Tensor]) -> PyTree:
    """A tuple or list of arguments with substitutes, by `id`, in place. It is the same object if none applies."""
    for value in values:
        if id(value) in substitutes or (type(value) in (list, tuple) and substitute(value, substitutes) is not value):
            return type(values)(_substituted(each, substitutes) for each in values)
    return values


def _substituted(value: PyTree, substitutes: Mapping[int, Tensor]) -> PyTree:
    return substitute(value, substitutes) if type(value) in (list, tuple) else substitutes.get(id(value), value)


def substitute_arguments(
    args: tuple[PyTree, ...], kwargs: dict[str, PyTree], substitutes: Mapping[int, Tensor]
) -> tuple[tuple[PyTree, ...], dict[str, PyTree]]:
    """`substitute` for a torch call. It runs on every one, so it avoids flattening."""
    if not substitutes:
        return args, kwargs
    if kwargs:
        kwargs = {name: _substituted(value, substitutes) for name, value in kwargs.items()}
    return substitute(args, substitutes), kwargs


def without_compile_prefix(name: str) -> str:
    """A parameter's name without the parts that `torch.compile` adds, for the model or for any submodule."""
    if "_orig_mod" not in name:
        return name
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def matching_name(name: str, names: Collection[str]) -> str:
    """The one of `names` that is `name` but for what `torch.compile` adds. Without such a one, `name` itself."""
    if name in names or not isinstance(name, str):
        return name
    return next((own for own in names if without_compile_prefix(own) == without_compile_prefix(name)), name)


def with_matching_names(values: Mapping[str, Tensor], names: Collection[str]) -> dict[str, Tensor]:
    """The values, each under the `matching_name` of its name."""
    return {matching_name(name, names): value for name, value in values.items()}


def leaf_keys(spec: Spec) -> list[tuple[Hashable, ...]]:
    """The path of each leaf, for matching two trees. It is the same for a model's parameters once that is compiled."""
    paths = spec.paths()
    keys = [tuple(without_compile_prefix(key) if isinstance(key, str) else key for key in path) for path in paths]
    return keys if len(set(keys)) == len(keys) else paths


def leaf_name(root: str, spec: Spec, index: int) -> str:
    """How a user would write this leaf, such as `batch["labels"]`."""
    return spec.accessors()[index].codify(root).replace("'", '"')


def as_tensor(leaf: Leaf) -> Leaf:
    """A numeric NumPy array as a tensor; anything else as it is."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
        # The copy removes what torch cannot share: negative strides, read-only memory and foreign byte order.
        return torch.from_numpy(np.array(leaf, dtype=leaf.dtype.newbyteorder("="), order="C"))
    return leaf
