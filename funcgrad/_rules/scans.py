"""`scan` and `associative_scan`, which run the user's function inside `composable()`."""

import functools
import numbers
from collections.abc import Callable

import torch

from funcgrad._primitives import scans
from funcgrad._rules.checkpoint import checkpoint
from funcgrad._rules.mode import composable
from funcgrad._trees.tree import PyTree


def scan(
    fn: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]],
    init: PyTree,
    xs: PyTree,
    *,
    reverse: bool = False,
    checkpoint_every: int | None = None,
) -> tuple[PyTree, PyTree]:
    """Run `carry, y = fn(carry, x)` for each x along axis 0 of `xs`: a recurrence that every transform can follow.

    Args:
        fn: `fn(carry, x)` returns the next carry and an output y, which may be None.
        init: The first carry: a tensor, or tensors in any nesting.
        xs: Tensors in any nesting, with the steps on their first axis.
        reverse: Start from the end. `ys[t]` still belongs to `xs[t]`.
        checkpoint_every: The backward pass keeps one carry for this many steps, and runs them again. Near the square
            root of the length it takes the least memory.

    Returns:
        The last carry, and the ys with the steps on a new first axis.

    Raises:
        ValueError: If the tensors of `xs` differ in length.

    >>> scan(lambda total, x: (total + x, total), torch.tensor(0), torch.arange(4))
    (tensor(6), tensor([0, 0, 1, 3]))
    """
    if checkpoint_every is not None and not (isinstance(checkpoint_every, numbers.Integral) and checkpoint_every > 0):
        raise ValueError(f"checkpoint_every is {checkpoint_every!r}. Pass a positive number of steps, or None.")
    leaves, spec, length = scans.scanned_leaves(xs, 0)
    # A checkpoint's warning names the function that is wrapped.
    run = functools.update_wrapper(functools.partial(scans.loop, fn, spec, reverse), fn, updated=())
    with composable():
        if checkpoint_every is None or not length:
            return run(init, leaves)
        segments = list(zip(*(leaf.split(int(checkpoint_every)) for leaf in leaves)))
        carry = init
        parts = []
        for segment in reversed(segments) if reverse else segments:
            carry, ys = checkpoint(run, carry, segment)
            parts.append(ys)
        return carry, scans.join_trees(parts[::-1] if reverse else parts, torch.cat)


def associative_scan(
    op: Callable[[PyTree, PyTree], PyTree], xs: PyTree, dim: int = 0, *, reverse: bool = False
) -> PyTree:
    """All running results of an associative `op` along `dim`, in a logarithmic number of calls.

    Entry t is `op(... op(op(xs[0], xs[1]), xs[2]) ..., xs[t])`; with `reverse` it starts from the last entry, which is
    then the first argument. `op(a, b)` need not commute. It gets many steps at once, in the structure of `xs` and with
    `dim` still in place.

    Args:
        op: `op(a, b)`, associative, with a result in the structure and shapes of its arguments.
        xs: A tensor, or tensors in any nesting, of one length along `dim`.
        dim: The axis of the steps.
        reverse: Start from the last entry.

    Returns:
        The running results, in the structure and shapes of `xs`.

    Raises:
        ValueError: If the tensors differ in length, or `op` changes their structure.

    >>> associative_scan(torch.add, torch.arange(5))
    tensor([ 0,  1,  3,  6, 10])
    """
    leaves, spec, _ = scans.scanned_leaves(xs, dim)
    with composable():
        results = scans.pairwise_scan(op, spec, dim, [leaf.flip(dim) for leaf in leaves] if reverse else leaves)
        return spec.unflatten([result.flip(dim) for result in results] if reverse else results)
