"""`scan` and `associative_scan`, which run the user's function inside `composable()`."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import torch

from funcgrad._primitives import scans
from funcgrad._rules.checkpoint import checkpoint
from funcgrad._rules.mode import composable


def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    *,
    reverse: bool = False,
    checkpoint_every: int | None = None,
) -> tuple[Any, Any]:
    """Run `carry, y = fn(carry, x)` for each x along axis 0 of `xs`. Return the last carry and the stacked ys.

    `init`, `xs` and `y` may be nested containers, and `y` may be None. With `reverse` it starts from the end, and
    `ys[t]` still belongs to `xs[t]`. With `checkpoint_every=k`, the backward pass keeps one carry for each k steps and
    runs them again; k near the square root of the length takes the least memory.

    >>> scan(lambda total, x: (total + x, total), torch.tensor(0), torch.arange(4))
    (tensor(6), tensor([0, 0, 1, 3]))
    """
    if checkpoint_every is not None and not (isinstance(checkpoint_every, numbers.Integral) and checkpoint_every > 0):
        raise ValueError(f"checkpoint_every is {checkpoint_every!r}. Pass a positive number of steps, or None.")
    leaves, spec, length = scans.along(xs, 0)
    run = functools.partial(scans.loop, fn, spec, reverse)
    with composable():
        if checkpoint_every is None or not length:
            return run(init, leaves)
        stretches, parts = list(zip(*(leaf.split(int(checkpoint_every)) for leaf in leaves))), []
        for stretch in reversed(stretches) if reverse else stretches:
            init, ys = checkpoint(run, init, stretch)
            parts.append(ys)
        return init, scans.joined(parts[::-1] if reverse else parts, torch.cat)


def associative_scan(op: Callable[[Any, Any], Any], xs: Any, dim: int = 0, *, reverse: bool = False) -> Any:
    """All running results of an associative `op` along `dim`, in a logarithmic number of calls.

    Entry t is `op(... op(op(xs[0], xs[1]), xs[2]) ..., xs[t])`; with `reverse` it starts from the last entry, which is
    then the first argument. `op(a, b)` need not commute. It gets many steps at once, in the structure of `xs` and with
    `dim` still in place.

    >>> associative_scan(torch.add, torch.arange(5))
    tensor([ 0,  1,  3,  6, 10])
    """
    leaves, spec, _ = scans.along(xs, dim)
    with composable():
        results = scans.by_pairs(op, spec, dim, [leaf.flip(dim) for leaf in leaves] if reverse else leaves)
        return spec.unflatten([result.flip(dim) for result in results] if reverse else results)
