"""Several pullbacks for each sample, from one forward pass.

In their factors a cotangent is `(samples, k, ...)`, while an input stays `(samples, ...)`. Where the factors of all of
a sample's cotangents do not fit in memory, they come in windows, and each later window runs the forward pass again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from funcgrad._engine.outcome import Outcome
from funcgrad._engine.sample_routes import Chunk, SampleProblem
from funcgrad._engine.tape import Root, Tape
from funcgrad._factors.factors import Uses

Stacks = Callable[[range], Sequence[Tensor]]
"""Gives the cotangents with these numbers, stacked, for each root."""


def pull_back(tape: Tape, roots: Sequence[Root], shape: Sequence[int], stacks: Stacks) -> Outcome:
    """The work for as many cotangents as `shape` has entries. The second value records that shape: see `present`."""
    marks = torch.ones(shape, dtype=torch.bool, device="cpu")
    window = tape.window(marks.numel())
    return Outcome([tape.loss, marks], tape.pullback_each(roots, stacks(window)) if window and roots else [])


def unit_vectors(numbers: range, like: Tensor, offset: int = 0) -> Tensor:
    """Some unit vectors, each in the shape of `like`, whose first entry has the number `offset`."""
    units = torch.zeros(len(numbers), like.numel(), dtype=like.dtype, device=like.device)
    units.diagonal(numbers.start - offset).fill_(1)
    return units.view(len(numbers), *like.shape)


def of_each_entry(tape: Tape, output: Tensor) -> Outcome:
    """The work for the Jacobian of a tensor."""
    return pull_back(tape, [output], output.shape, lambda numbers: [unit_vectors(numbers, output)])


def present(chunk: Chunk) -> Tensor:
    """`(samples, *shape)` on the CPU: True for the cotangents that each sample has, which count in row-major order."""
    return chunk.values[1]


def windows(
    problem: SampleProblem, chunk: Chunk, around: Callable[[], AbstractContextManager[object]] = nullcontext
) -> Iterator[tuple[int, Uses]]:
    """The chunk's factors, window by window, each with its k. Further forward passes run inside `around()`."""
    marks = present(chunk)
    total, step = int(marks.reshape(len(marks), -1).sum(1).max()), len(chunk.plan.cotangents)
    for start in range(0, total, step):
        window, uses = range(start, min(start + step, total)), chunk.uses
        if start:
            with around():
                uses = problem.again(replace(chunk, plan=replace(chunk.plan, cotangents=window)))
        yield len(window), padded(uses, len(window))
        uses.clear()


def padded(uses: Uses, count: int) -> Uses:
    """A call that only samples with few cotangents have made gets zeros for the others."""
    for at, (index, factors) in enumerate(uses):
        if missing := count - (g := factors.cotangent).shape[1]:
            zeros = g.new_zeros(len(g), missing, *g.shape[2:])
            uses[at] = index, factors.with_tensors(factors.input, torch.cat([g, zeros], 1))
    return uses


def folded(uses: Uses) -> Uses:
    """Ordinary factors, in which each pair of a sample and a cotangent is a sample."""
    repeated: dict[int, Tensor] = {}
    result: Uses = []
    for index, factors in uses:
        x, g = factors.input, factors.cotangent
        if x is not None and id(x) not in repeated:
            repeated[id(x)] = x[:, None].expand(-1, g.shape[1], *x.shape[1:]).flatten(0, 1)
        result.append((index, factors.with_tensors(None if x is None else repeated[id(x)], g.flatten(0, 1))))
    return result


def of_one(uses: Uses, number: int) -> Uses:
    """The ordinary factors of one of the k cotangents."""
    return [(index, factors.with_tensors(factors.input, factors.cotangent[:, number])) for index, factors in uses]
