"""The space that an operator acts on: the structure, shapes, dtypes and devices of some parameters."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from funcgrad._trees.layouts import split_rows
from funcgrad._trees.tree import PyTree, Spec, leaf_keys


@dataclass(frozen=True)
class Space:
    likes: list[Tensor]
    """One for each leaf, with no memory of its own."""
    spec: Spec

    @classmethod
    def of(cls, leaves: Sequence[Tensor], spec: Spec) -> "Space":
        return cls([torch.zeros((), dtype=t.dtype, device=t.device).expand(t.shape) for t in leaves], spec)

    @property
    def size(self) -> int:
        return sum(like.numel() for like in self.likes)

    @property
    def shapes(self) -> list[torch.Size]:
        return [like.shape for like in self.likes]

    @property
    def widest(self) -> Tensor:
        return max(self.likes, key=Tensor.element_size)

    @property
    def is_vector(self) -> bool:
        return self.spec.is_leaf() and self.likes[0].ndim == 1

    def matches(self, other: "Space") -> bool:
        return (leaf_keys(self.spec), self.shapes) == (leaf_keys(other.spec), other.shapes)

    def split(self, rows: Tensor) -> list[Tensor]:
        """Rows `(k, n)` as one stack `(k, *shape)` for each leaf. Those of contiguous rows are views."""
        return split_rows(rows, self.shapes)

    def solver_like(self) -> Tensor:
        """A scalar with the dtype and device of the solvers' vectors: float32 or better."""
        return self.widest.new_empty((), dtype=torch.promote_types(self.widest.dtype, torch.float32))

    def names(self) -> list[str]:
        return [".".join(map(str, path)) for path in self.spec.paths()]

    def blocks(self) -> dict[str, slice]:
        ends = itertools.accumulate((like.numel() for like in self.likes), initial=0)
        return {name: slice(*span) for name, span in zip(self.names(), itertools.pairwise(ends))}

    def tree(self) -> PyTree:
        return self.spec.unflatten(self.likes)


def joined(stacks: Sequence[Tensor]) -> Tensor:
    """The inverse of `Space.split`."""
    return torch.cat([stack.reshape(len(stack), stack[0].numel()) for stack in stacks], 1)
