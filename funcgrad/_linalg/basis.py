"""The eigenbasis of one side of a Kronecker block."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from funcgrad._runtime import tensor_cores
from funcgrad._runtime.devices import widest_float
from funcgrad._torch import matmul


@dataclass(frozen=True, eq=False)
class Basis:
    """An orthogonal matrix Q whose columns are eigenvectors, as the square blocks on its diagonal.

    One block is a dense basis. With none, Q is the identity, and the side is diagonal.
    """

    blocks: tuple[Tensor, ...] = ()

    @classmethod
    def of(cls, covariances: Sequence[Tensor]) -> tuple["Basis", Tensor]:
        """The basis and eigenvalues of a positive semidefinite matrix, from its diagonal blocks' lower halves."""
        bases = []
        eigenvalues = []
        for covariance in covariances:
            values, vectors = _eigh(covariance)
            bases.append(vectors.to(covariance.dtype).to(covariance.device))
            eigenvalues.append(values.clamp(min=0).to(covariance.dtype).to(covariance.device))
        return cls(tuple(bases)), torch.cat(eigenvalues)

    def form(self) -> str:
        return {0: "diagonal", 1: "dense"}.get(len(self.blocks), "blocked")

    def fits(self, size: int, like: Tensor) -> bool:
        for block in self.blocks:
            if block.ndim != 2 or len(block) != block.shape[1]:
                return False
            if (block.dtype, block.device) != (like.dtype, like.device):
                return False
        return not self.blocks or sum(map(len, self.blocks)) == size

    def into(self, x: Tensor, axis: int = -1) -> Tensor:
        """Coordinates in this basis: Q' v for each vector v along the axis, which is -1 or -2. It may return `x`."""
        return _multiply([block.mT for block in self.blocks], x, axis)

    def out_of(self, x: Tensor, axis: int = -1) -> Tensor:
        """The inverse of `into`."""
        return _multiply(self.blocks, x, axis)

    def diagonal_of(self, eigenvalues: Tensor, axis: int = -1) -> Tensor:
        """The diagonal of Q diag(v) Q', for each vector v along the axis."""
        return _multiply([block.square() for block in self.blocks], eigenvalues, axis)


def _eigh(covariance: Tensor) -> tuple[Tensor, Tensor]:
    # A device without float64 has no eigh either.
    covariance = covariance if widest_float(covariance.device) == torch.float64 else covariance.cpu()
    # In float32 it takes half the time, but may fail to converge where many eigenvalues are equal.
    with contextlib.suppress(torch.linalg.LinAlgError):
        values, vectors = torch.linalg.eigh(covariance)
        if vectors.sum().isfinite():
            return values, vectors
    return torch.linalg.eigh(covariance.double())


def _multiply(blocks: Sequence[Tensor], x: Tensor, axis: int) -> Tensor:
    """A block-diagonal matrix times each vector along the axis."""
    if not blocks:
        return x
    pieces = x.split([len(block) for block in blocks], axis)
    if axis == -1:
        products = [_row_products(piece, block) for block, piece in zip(blocks, pieces)]
    else:
        products = [block.to(x) @ piece for block, piece in zip(blocks, pieces)]
    return products[0] if len(products) == 1 else torch.cat(products, axis)


def _row_products(rows: Tensor, block: Tensor) -> Tensor:
    if rows.ndim == 2 and tensor_cores.is_half(rows):
        return tensor_cores.product(rows, block.T)
    return matmul.linear(rows, block.to(rows))
