"""Scans of a user's function. They only slice, call and join, so they work under every transform."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from funcgrad._trees import tree
from funcgrad._trees.layouts import tensor_leaves
from funcgrad._trees.tree import PyTree


def scanned_leaves(xs: PyTree, dim: int) -> tuple[list[Tensor], tree.Spec, int]:
    """The tensors of `xs`, its structure, and the length that they share on `dim`."""
    leaves, spec = tensor_leaves(xs, "xs")
    for i, leaf in enumerate(leaves):
        if not -leaf.ndim <= dim < leaf.ndim:
            raise ValueError(
                f"{tree.leaf_name('xs', spec, i)} has shape {tuple(leaf.shape)}, with no axis {dim} to scan."
            )
        if leaf.shape[dim] != leaves[0].shape[dim]:
            raise ValueError(
                f"{tree.leaf_name('xs', spec, i)} has {leaf.shape[dim]} steps on axis {dim} but "
                f"{tree.leaf_name('xs', spec, 0)} has {leaves[0].shape[dim]}. Keep what all steps share out of xs."
            )
    return leaves, spec, leaves[0].shape[dim]


def _matched(value: PyTree, spec: tree.Spec, what: str) -> list[Tensor]:
    """The tensors of `value`, in the order of `spec`. Dicts are matched by key."""
    leaves, found = tree.flatten(value)
    if found.paths() != spec.paths():
        by_path = dict(zip(found.paths(), leaves))
        if by_path.keys() != set(spec.paths()):
            raise ValueError(f"{what} has the structure {found}, but must have {spec}. Return the same one each time.")
        leaves = [by_path[path] for path in spec.paths()]
    for i, leaf in enumerate(leaves):
        if not isinstance(leaf, Tensor):
            raise TypeError(f"{tree.leaf_name(what, spec, i)} is a {type(leaf).__name__}. Return tensors, or None.")
    return leaves


def join_trees(parts: Sequence[PyTree], join: Callable[[list[Tensor]], Tensor]) -> PyTree:
    """One tree from many, leaf by leaf."""
    spec = tree.flatten(parts[0])[1]
    columns = list(zip(*(_matched(part, spec, "y") for part in parts)))
    for i, column in enumerate(columns if join is torch.stack else ()):
        if odd := next((tuple(t.shape) for t in column if t.shape != column[0].shape), None):
            raise ValueError(
                f"{tree.leaf_name('y', spec, i)} has shape {tuple(column[0].shape)} at one step and {odd} at another. "
                f"Give init the shape that the carry takes on."
            )
    return spec.unflatten([join(list(column)) for column in columns])


def loop(
    fn: Callable[[PyTree, PyTree], PyTree], spec: tree.Spec, reverse: bool, carry: PyTree, leaves: Sequence[Tensor]
) -> tuple[PyTree, PyTree]:
    """The last carry and the stacked ys. `unbind` has one backward node; indexing each step would be quadratic."""

    def step(carry: PyTree, x: Sequence[Tensor]) -> tuple[PyTree, PyTree]:
        result = fn(carry, spec.unflatten(x))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"fn returned a {type(result).__name__}. Return a pair (carry, y); y may be None.")
        return result[0], result[1]

    if not len(leaves[0]):
        # One step on zeros gives the shapes of the empty ys.
        y = step(carry, [leaf.sum(0, dtype=leaf.dtype) for leaf in leaves])[1]
        return carry, tree.map_tensors(lambda t: t[None][:0], y)
    steps = list(zip(*(leaf.unbind() for leaf in leaves)))
    ys = []
    for x in reversed(steps) if reverse else steps:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, join_trees(ys[::-1] if reverse else ys, torch.stack)


def pairwise_scan(
    op: Callable[[PyTree, PyTree], PyTree], spec: tree.Spec, dim: int, leaves: list[Tensor]
) -> list[Tensor]:
    """Inclusive scan in logarithmic depth and linear work: scan the products of pairs, then fill in between."""

    def cut(tensors: list[Tensor], *bounds: int | None) -> list[Tensor]:
        return [t[(slice(None),) * (dim % t.ndim) + (slice(*bounds),)] for t in tensors]

    def combine(earlier: list[Tensor], later: list[Tensor]) -> list[Tensor]:
        results = _matched(op(spec.unflatten(earlier), spec.unflatten(later)), spec, "op(a, b)")
        for i, (result, like) in enumerate(zip(results, later)):
            if result.shape != like.shape:
                raise ValueError(
                    f"{tree.leaf_name('op(a, b)', spec, i)} has shape {tuple(result.shape)}, but its arguments have "
                    f"{tuple(like.shape)}. op gets many steps at once, on axis {dim}, and must keep their shape."
                )
        return results

    def interleave(even: Tensor, odd: Tensor) -> Tensor:
        axis = dim % even.ndim
        pairs = odd.shape[dim]
        interleaved = torch.stack([even.narrow(axis, 0, pairs), odd], axis + 1).flatten(axis, axis + 1)
        return interleaved if even.shape[axis] == pairs else torch.cat([interleaved, even.narrow(axis, pairs, 1)], axis)

    length = leaves[0].shape[dim]
    if length < 2:
        return [leaf.clone() for leaf in leaves]
    odd = pairwise_scan(op, spec, dim, combine(cut(leaves, 0, -1, 2), cut(leaves, 1, None, 2)))
    even = cut(leaves, 1)
    if length > 2:
        later = combine(cut(odd, (length - 1) // 2), cut(leaves, 2, None, 2))
        even = [torch.cat(pair, dim) for pair in zip(even, later)]
    return list(map(interleave, even, odd))
