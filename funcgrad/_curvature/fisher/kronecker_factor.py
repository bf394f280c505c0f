"""One factor of a Kronecker product: the second moment of inputs or of cotangents."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from funcgrad._linalg.basis import Basis
from funcgrad._runtime import tensor_cores
from funcgrad._torch import matmul

_MOST_BLOCKS = 4


@dataclass
class KroneckerFactor:
    """A symmetric matrix, as the square blocks on its diagonal, or as one vector that is its diagonal.

    Only the lower triangle of a block counts.
    """

    parts: list[Tensor]

    @classmethod
    def zeros(cls, size: int, max_side: int, like: Tensor, is_diagonal: bool = False) -> "KroneckerFactor":
        count = math.ceil(size / max_side)
        if is_diagonal or count > _MOST_BLOCKS:
            return cls([like.new_zeros(size)])
        sizes = [size // count + (i < size % count) for i in range(count)]
        return cls([like.new_zeros(n, n) for n in sizes])

    @property
    def is_diagonal(self) -> bool:
        return self.parts[0].ndim == 1

    def add_outer_products(self, rows: Tensor, scale: float) -> None:
        """The rows are as `tensor_cores.as_operand` gives them."""
        if self.is_diagonal:
            norms = torch.linalg.vector_norm(rows, dim=0, dtype=self.parts[0].dtype)
            self.parts[0].add_(norms.square_(), alpha=scale)
            return
        for block, piece in zip(self.parts, rows.split([len(block) for block in self.parts], 1)):
            if tensor_cores.is_half(piece):
                block.add_(tensor_cores.product(piece.mT, piece), alpha=scale)
            else:
                matmul.add_own_row_products(block, piece.mT, scale)

    def trace(self) -> Tensor:
        return torch.stack([(part if self.is_diagonal else part.diagonal()).sum() for part in self.parts]).sum()

    def scaled_(self, factor: Tensor | float) -> "KroneckerFactor":
        for part in self.parts:
            part.mul_(factor)
        return self

    def plus(self, other: "KroneckerFactor") -> "KroneckerFactor":
        """It overwrites whichever is not diagonal."""
        if self.is_diagonal and not other.is_diagonal:
            return other.plus(self)
        if other.is_diagonal and not self.is_diagonal:
            for block, piece in zip(self.parts, other.parts[0].split([len(block) for block in self.parts])):
                block.diagonal().add_(piece)
        else:
            for ours, theirs in zip(self.parts, other.parts):
                ours.add_(theirs)
        return self

    def with_ones(self, sums: Tensor, count: Tensor) -> "KroneckerFactor":
        """The moment of the same rows with a one appended to each, from their sum and their number."""
        *others, last = self.parts
        if self.is_diagonal:
            return KroneckerFactor([torch.cat([last, count[None]])])
        edge = torch.cat([sums[-len(last) :], count[None]])
        return KroneckerFactor([*others, torch.cat([torch.cat([last, edge[:-1, None]], 1), edge[None]])])

    def decomposed(self) -> tuple[Basis, Tensor]:
        return (Basis(), self.parts[0]) if self.is_diagonal else Basis.of(self.parts)
