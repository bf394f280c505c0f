"""One parameter's per-sample gradients as factors, and the choice between using those and materialising them.

Costs count multiplications of the factors' precision, for one sample.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from funcgrad._factors.factors import (
    Convolution,
    Dense,
    Embedding,
    Factors,
    Linear,
    OuterProducts,
    Uses,
    slices_that_fit,
    write_grads,
)
from funcgrad._runtime import tensor_cores, tuning
from funcgrad._runtime.devices import wide_dtype
from funcgrad._runtime.memory import allocate
from funcgrad._torch import matmul


def accumulator_like(param: Tensor) -> Tensor:
    """A tensor without memory of its own, like the parameter's gradient in a reduction: real, and float32 or better."""
    real = torch.view_as_real(param) if param.is_complex() else param
    return real.new_empty_strided(real.shape, (0,) * real.ndim, dtype=wide_dtype(real.dtype))


@dataclass(frozen=True)
class ParameterGrads:
    """The gradients of one parameter for `count` samples. Each is the sum of those of its `uses`."""

    uses: list[Factors]
    like: Tensor
    """It has the shape, dtype and device of one gradient."""
    count: int

    @classmethod
    def each(cls, uses: Uses, likes: Sequence[Tensor], count: int) -> list["ParameterGrads"]:
        found = [cls([], like, count) for like in likes]
        for index, factors in uses:
            if factors.cotangent.is_complex():
                factors = Dense(None, torch.view_as_real(factors.cotangent.resolve_conj()))
            if factors.cotangent.numel() and likes[index].numel():
                found[index].uses.append(factors)
        return found

    @property
    def size(self) -> int:
        return self.like.numel()

    @property
    def matrix(self) -> tuple[int, int]:
        return (len(self.like), math.prod(self.like.shape[1:])) if self.like.ndim else (1, 1)

    @property
    def terms(self) -> float:
        """The number of outer products in each gradient; infinite if some use has no such form."""
        return sum(math.inf if (terms := use.terms()) is None else terms for use in self.uses)

    @property
    def is_one_outer_product(self) -> bool:
        """As for a linear layer that sees one vector for each sample."""
        return len(self.uses) == 1 and isinstance(self.uses[0], Linear) and self.terms == 1

    @property
    def is_dense(self) -> bool:
        """Whether the gradients exist already."""
        return len(self.uses) == 1 and isinstance(self.uses[0], Dense)

    @property
    def is_lookup(self) -> bool:
        return all(isinstance(use, Embedding) for use in self.uses)

    @property
    def width(self) -> int:
        """The numbers in the two vectors of an outer product."""
        rows, columns = self.matrix
        return columns + (1 if self.is_lookup else rows)

    @property
    def product_cost(self) -> float:
        """The cost of materialising one sample's gradient."""
        return sum(self.size * (use.terms() or 0) for use in self.uses if not isinstance(use, Embedding))

    @property
    def speedup(self) -> int:
        """How much faster than float32 the products of its factors run: above one on tensor cores."""
        if self.like.dtype != torch.float32:
            return 1
        return max((tensor_cores.speedup(use.cotangent) for use in self.uses), default=1)

    @property
    def traffic(self) -> int:
        """The cost of writing one entry to memory and reading it back."""
        return tuning.MEMORY_TRAFFIC_COST.on(self.like.device) * self.speedup

    @property
    def dense_cost(self) -> float:
        return self.product_cost + self.traffic * self.size

    @property
    def pair_cost(self) -> float:
        """The cost of the inner product between two outer products. A CPU keeps the Gram matrices in its cache."""
        return self.width + (0 if self.like.is_cpu else 3 * self.traffic)

    def part(self, samples: slice | Tensor) -> "ParameterGrads":
        count = len(range(self.count)[samples] if isinstance(samples, slice) else samples)
        return replace(self, uses=[use.part(samples) for use in self.uses], count=count)

    def slices(self, numbers: float) -> Iterator[slice]:
        """Slices of the samples whose temporaries stay in the cache, if each sample needs this many numbers."""
        return slices_that_fit(self.count, numbers, self.like, tuning.GRADIENT_PIECE_BYTES)

    def dense(self, out: Tensor | None = None) -> Tensor:
        """`(count, size)`. It may share memory with the factors."""
        if out is None and self.is_dense:
            return self.uses[0].cotangent.reshape(self.count, self.size).to(self.like.dtype)
        out = allocate((self.count, self.size), self.like) if out is None else out
        write_grads([(0, use) for use in self.uses], [out.view(self.count, *self.like.shape)])
        return out

    def pieces(self) -> Iterator[tuple[slice, Tensor]]:
        """The per-sample gradients, a few at a time, in one buffer that the caller may overwrite."""
        buffer = None
        for piece in self.slices(self.size):
            part = self.part(piece)
            buffer = self.like.new_empty(part.count, self.size) if buffer is None else buffer
            yield piece, part.dense(buffer[: part.count])

    def outers(self, numbers: float = 0) -> Iterator[tuple[slice, list[OuterProducts]]]:
        """The outer products of slices of the samples. The caller needs `numbers` more for each sample."""
        copies = any(isinstance(use, Convolution) or use.cotangent.dtype != self.like.dtype for use in self.uses)
        for piece in self.slices(numbers + copies * self.terms * self.width):
            yield piece, [use.part(piece).outer(self.like) for use in self.uses]

    def compact(self) -> "ParameterGrads":
        """In whichever form takes less memory."""
        if not self.uses or self.terms * self.width < self.size:
            return self
        return replace(self, uses=[Dense(None, self.dense())])

    def merged(self, weights: Tensor) -> list[Factors]:
        return [use.merged(weights.to(self.like)).basic() for use in self.uses]

    def dots(self, stack: Tensor) -> Tensor:
        """`(count, k)`: inner products with a stack of k tensors of the parameter's shape."""
        stack = stack.to(self.like).reshape(len(stack), *self.matrix)
        if not self.uses:
            return stack.new_zeros(self.count, len(stack))
        if self.is_dense:
            return self.dense() @ stack.flatten(1).T
        if self.terms == math.inf or self.dense_dots_are_cheaper(len(stack)):
            return torch.cat([grads @ stack.flatten(1).T for _, grads in self.pieces()])
        return torch.cat(
            [
                torch.stack([torch.stack([_dot(outer, v) for outer in outers]).sum(0) for v in stack], 1)
                for _, outers in self.outers(self.terms * min(self.matrix) / 8)
            ]
        )

    def dense_dots_are_cheaper(self, directions: int) -> bool:
        # Tensor cores take a float32 direction in three parts, and materialised gradients at float32's speed.
        parts = 3 if any(tensor_cores.is_half(use.cotangent) for use in self.uses) else 1
        return directions * parts * self.product_cost > self.dense_cost + directions * self.size * self.speedup


def _dot(outer: OuterProducts, matrix: Tensor) -> Tensor:
    left, right = outer
    if left.ndim == 2:
        return (matrix[left] * right).sum((1, 2))
    wide, narrow, matrix = (left, right, matrix) if left.shape[2] > right.shape[2] else (right, left, matrix.T)
    if tensor_cores.is_half(wide):
        projected = tensor_cores.product(wide.flatten(0, 1), matrix).view(narrow.shape)
    else:
        projected = matmul.linear(wide, matrix.T)
    return (projected * narrow).sum((1, 2))


def term_products(a: OuterProducts, b: OuterProducts) -> Tensor:
    """`(samples, terms of a, terms of b)`: inner products between the outer products of each sample."""
    return tensor_cores.product(a.right, b.right.mT).mul_(left_products(a, b))


def left_products(a: OuterProducts, b: OuterProducts) -> Tensor:
    """As `term_products`, between the left vectors alone."""
    if a.left.ndim == 3 and b.left.ndim == 2:
        return left_products(b, a).mT
    if b.left.ndim == 2:
        return a.left[:, :, None] == b.left[:, None]
    if a.left.ndim == 2:
        return b.left.gather(2, a.left[:, None].expand(-1, b.left.shape[1], -1)).mT
    return tensor_cores.product(a.left, b.left.mT)
