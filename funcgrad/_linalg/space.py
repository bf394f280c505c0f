"""The space that an operator acts on: the structure, shapes, dtypes and devices of some parameters."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from funcgrad._runtime.devices import wide_dtype
from funcgrad._runtime.sharded_vectors import ShardedSpace
from funcgrad._trees.layouts import split_rows
from funcgrad._trees.tree import PyTree, Spec, leaf_keys


@dataclass(frozen=True)
class Space:
    likes: list[Tensor]
    """One for each leaf, with no memory of its own."""
    spec: Spec
    sharded: ShardedSpace | None = None
    """If vectors are sharded over ranks. All else then describes this rank's shards."""

    @classmethod
    def of(cls, leaves: Sequence[Tensor], spec: Spec) -> "Space":
        return cls([torch.zeros((), dtype=t.dtype, device=t.device).expand(t.shape) for t in leaves], spec)

    @classmethod
    def of_shards(cls, sharded: ShardedSpace) -> "Space":
        pairs = zip(sharded.whole_likes(), sharded.shardings)
        return cls([like.new_zeros(()).expand(own.local_shape) for like, own in pairs], sharded.spec, sharded)

    @property
    def whole(self) -> "Space":
        return self if self.sharded is None else Space(self.sharded.whole_likes(), self.spec)

    def own_part(self, rows: Tensor) -> Tensor:
        """This rank's part of whole rows `(k, n)`."""
        return rows if self.sharded is None else self.sharded.own_part(rows)

    def gathered(self, rows: Tensor) -> Tensor:
        """The inverse of `own_part`."""
        return rows if self.sharded is None else self.sharded.gathered(rows)

    def as_result(self, rows: Tensor) -> PyTree:
        """One vector or rows of them, as a solver returns them: flat columns, or else DTensors by parameter."""
        return rows.t() if self.sharded is None else self.sharded.as_parameters(self.split(rows))

    def holds_everywhere(self, condition: Tensor) -> bool:
        """Whether all entries are true, in all shards."""
        if self.sharded is None:
            return bool(condition.all())
        return all(self.sharded.ranks.gather(bool(condition.all())))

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
        return self.widest.new_empty((), dtype=wide_dtype(self.widest.dtype))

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
