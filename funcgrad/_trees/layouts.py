"""Vectors in parameter space: one tree, a stack of trees, or the columns of a flat tensor."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from funcgrad._torch.parallel import is_dtensor
from funcgrad._trees.tree import PyTree, Spec, as_tensor, flatten, leaf_keys, leaf_name

Layout = Literal["auto", "single", "stack", "flat"]


def tensor_leaves(tree: PyTree, root: str) -> tuple[list[Tensor], Spec]:
    """Flatten a tree that must hold tensors and nothing else."""
    leaves, spec = flatten(tree)
    leaves = [as_tensor(leaf) for leaf in leaves]
    if not leaves:
        raise ValueError(f"{root} holds no tensors. Pass a tensor, or a dict, tuple or list of tensors.")
    for i, leaf in enumerate(leaves):
        if not isinstance(leaf, Tensor):
            raise TypeError(
                f"{leaf_name(root, spec, i)} is a {type(leaf).__name__}, not a tensor. "
                f"Pass a tensor, or a dict, tuple or list of tensors."
            )
    return leaves, spec


def real_leaves(tree: PyTree, root: str) -> tuple[list[Tensor], Spec]:
    """Flatten the parameters of a Hessian."""
    leaves, spec = tensor_leaves(tree, root)
    for i, leaf in enumerate(leaves):
        if is_dtensor(leaf):
            raise ValueError(
                f"{leaf_name(root, spec, i)} is a DTensor, which only the funcgrad.objective of a model under "
                f"fully_shard (FSDP2) takes. Pass that objective itself, with any further term as its penalty=."
            )
        if not leaf.is_floating_point():
            raise TypeError(
                f"{leaf_name(root, spec, i)} is {leaf.dtype}, but a Hessian needs real floating-point "
                f"parameters. Cast it with .float(), or pass it in args= to hold it constant."
            )
    return leaves, spec


def ravel(tree: PyTree, *, start_dim: int = 0) -> Tensor:
    """Join the tensors of a tree into one vector, in insertion order.

    Args:
        tree: A tensor, or tensors in any nesting of dicts, tuples, lists and dataclasses.
        start_dim: How many leading axes to keep. With 1, per-sample gradients become a matrix `(B, n)`.

    Returns:
        A new tensor `(*kept axes, n)`.

    Raises:
        ValueError: If the tensors differ in the axes that are kept.

    >>> ravel({"b": torch.ones(2), "a": torch.zeros(1, 2)})
    tensor([1., 1., 0., 0.])
    >>> ravel({"weight": torch.ones(5, 2, 3), "bias": torch.ones(5, 2)}, start_dim=1).shape
    torch.Size([5, 8])
    """
    if isinstance(start_dim, bool) or not isinstance(start_dim, numbers.Integral) or start_dim < 0:
        raise ValueError(f"start_dim is {start_dim!r}. Pass the number of leading axes to keep, such as 0 or 1.")
    leaves, spec = tensor_leaves(tree, "tree")
    kept = leaves[0].shape[:start_dim]
    for i, leaf in enumerate(leaves):
        if leaf.ndim < start_dim or leaf.shape[:start_dim] != kept:
            raise ValueError(
                f"{leaf_name('tree', spec, i)} has shape {tuple(leaf.shape)}, but with start_dim={start_dim} all "
                f"tensors must begin with the same {start_dim} axes. Pass a smaller start_dim."
            )
    return torch.cat([leaf.reshape(*kept, math.prod(leaf.shape[start_dim:])) for leaf in leaves], -1)


def unravel(flat: Tensor, like: PyTree) -> PyTree:
    """Cut a flat vector into the structure of `like`: the inverse of `ravel`.

    Args:
        flat: A vector `(n,)`, or k of them as columns `(n, k)`.
        like: A tensor, or tensors in any nesting, with n entries in all.

    Returns:
        The structure, shapes and dtypes of `like`. For columns, each leaf has a leading axis of k.

    Raises:
        ValueError: If the numbers of entries differ.

    >>> unravel(torch.arange(3.0), {"b": torch.ones(2), "a": torch.zeros(1, 1)})
    {'b': tensor([0., 1.]), 'a': tensor([[2.]])}
    """
    leaves, spec = tensor_leaves(like, "like")
    flat = as_tensor(flat)
    size = sum(leaf.numel() for leaf in leaves)
    if not _is_flat(flat, size):
        got = f"has shape {tuple(flat.shape)}" if isinstance(flat, Tensor) else f"is a {type(flat).__name__}"
        raise ValueError(f"flat {got}, but like has {size} entries. Pass a tensor ({size},) or ({size}, k).")
    parts = split_rows(flat.t(), [leaf.shape for leaf in leaves])
    return spec.unflatten([part.to(leaf.dtype) for part, leaf in zip(parts, leaves)])


def _is_flat(value: object, size: int) -> bool:
    return isinstance(value, Tensor) and value.ndim in (1, 2) and len(value) == size


def split_rows(rows: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    parts = rows.split([math.prod(shape) for shape in shapes], -1)
    return [part.reshape((*rows.shape[:-1], *shape)) for part, shape in zip(parts, shapes)]


@dataclass(frozen=True)
class Tangents:
    """A user's `V`, read as one stack `(count, *param.shape)` for each parameter."""

    stacks: list[Tensor]
    layout: Layout
    has_axis: bool
    """Whether V has an axis that counts its vectors."""
    spec: Spec
    order: list[int]
    """For each leaf of V, the index of its parameter."""

    @property
    def count(self) -> int:
        return len(self.stacks[0])

    def mirror(self, stacks: Sequence[Tensor]) -> PyTree:
        """Stacks laid out as V is."""
        if self.layout == "flat":
            rows = torch.cat([stack.reshape(self.count, math.prod(stack.shape[1:])) for stack in stacks], 1)
            return rows.t() if self.has_axis else rows[0]
        return self.spec.unflatten([stacks[i] if self.has_axis else stacks[i][0] for i in self.order])


def read_tangents(V: PyTree, params: Sequence[Tensor], params_spec: Spec, layout: Layout, name: str = "V") -> Tangents:
    """Match V with the parameters, by key, or raise an error that names the leaf that does not fit."""
    if layout not in ("auto", "single", "stack", "flat"):
        raise ValueError(f'layout is {layout!r}. Pass "auto", "single", "stack" or "flat".')
    leaves, spec = tensor_leaves(V, name)
    for i, leaf in enumerate(leaves):
        if leaf.is_complex():
            raise TypeError(f"{leaf_name(name, spec, i)} is complex. Pass its real and imaginary parts as two vectors.")
    size = sum(p.numel() for p in params)
    fits_flat = spec.is_leaf() and _is_flat(leaves[0], size)
    if layout == "auto" and spec.is_leaf():
        if not params_spec.is_leaf() or (fits_flat and leaves[0].shape != params[0].shape):
            layout = "flat"
        if params_spec.is_leaf() and size > 1 and params[0].shape == (size,) and leaves[0].shape == (size, size):
            raise ValueError(
                f"{name} has shape {(size, size)} and params has {size} entries, so its vectors could be its rows "
                f'or its columns. Pass layout="stack" for rows or layout="flat" for columns.'
            )
    if layout != "flat":
        return _read_tree(leaves, spec, params, params_spec, layout, name)
    if not fits_flat:
        got = f"has shape {tuple(leaves[0].shape)}" if spec.is_leaf() else f"is a {type(V).__name__}"
        raise ValueError(
            f"{name} {got}, but a flat one is a tensor ({size},) or ({size}, k), since params has {size} entries. "
            f"Put the vectors in its columns, or give it the structure of params."
        )
    rows = leaves[0].t() if leaves[0].ndim == 2 else leaves[0][None]
    return Tangents(split_rows(rows, [p.shape for p in params]), "flat", leaves[0].ndim == 2, spec, [])


def _read_tree(
    leaves: list[Tensor], spec: Spec, params: Sequence[Tensor], params_spec: Spec, layout: Layout, name: str
) -> Tangents:
    places = {path: i for i, path in enumerate(leaf_keys(params_spec))}
    given = {path: i for i, path in enumerate(leaf_keys(spec))}
    remedy = f"Give {name} the keys and nesting of params, or pass a flat tensor."
    for path, i in places.items():
        if path not in given:
            raise ValueError(f"{name} has no entry for {leaf_name('params', params_spec, i)}. {remedy}")
    for path, i in given.items():
        if path not in places:
            raise ValueError(f"{leaf_name(name, spec, i)} matches nothing in params. {remedy}")
    ordered = [leaves[given[path]] for path in places]
    if layout == "auto":
        stacked = sum(v.ndim == p.ndim + 1 for v, p in zip(ordered, params))
        layout = "stack" if 2 * stacked > len(params) else "single"
    lead: tuple[int | str, ...] = ()
    if layout == "stack":
        # If no leaf has a leading axis, "k" stands for it in the error below.
        lead = next((v.shape[:1] for v, p in zip(ordered, params) if v.ndim > p.ndim), ("k",))
    for path, tangent, param in zip(places, ordered, params):
        if tangent.shape != (*lead, *param.shape):
            raise ValueError(
                f"{leaf_name(name, spec, given[path])} has shape {tuple(tangent.shape)}, but layout {layout!r} needs "
                f"{(*lead, *param.shape)}. Give every leaf its parameter's shape, or that shape after one leading "
                f"axis of the same length."
            )
    stacks = ordered if lead else [tangent[None] for tangent in ordered]
    return Tangents(stacks, layout, bool(lead), spec, [places[path] for path in given])
