"""The eigendecomposition A V = V diag(L), with derivatives that every transform can differentiate again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from funcgrad._primitives.kernel import BatchedKernel, Tensors
from funcgrad._torch import levels


@dataclass(frozen=True)
class Eigen(BatchedKernel):
    """A -> (L, V). Its only formula is that of its tangent, whose transpose is the backward pass."""

    decompose: Callable[[Tensor], tuple[Tensor, Tensor]]
    is_hermitian: bool

    def run(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.decompose(inputs[0]))

    def save(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return *outputs, *inputs

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        return _EigenTangent(self.is_hermitian)(*saved[:2], *tangents)

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        values, vectors, matrix = saved
        if cotangents[1] is not None and vectors.is_complex():
            _require_no_phase(vectors, cotangents[1])
        # The tangent is linear in dA, so any dA gives the same pullback.
        inputs = values, vectors, torch.zeros_like(matrix)
        return _EigenTangent(self.is_hermitian).backward(inputs, cotangents, (False, False, True))[2:]


@dataclass(frozen=True)
class _EigenTangent(BatchedKernel):
    """(L, V, dA) -> (dL, dV).

    With P = V^-1 dA V, dL is the diagonal of P, and dV = V X with X_ij = P_ij / (L_j - L_i) off the diagonal. The
    diagonal of X keeps each vector at length one, for which it is zero if A is Hermitian.
    """

    is_hermitian: bool

    def formula(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        L, V, dA = inputs
        if self.is_hermitian:
            P = V.mH @ ((dA + dA.mH) / 2) @ V
        else:
            P = torch.linalg.inv(V) @ dA.to(V.dtype) @ V
        dL = P.diagonal(0, -2, -1)
        is_diagonal = torch.eye(L.shape[-1], dtype=torch.bool, device=L.device)
        gaps = (L.unsqueeze(-2) - L.unsqueeze(-1)).masked_fill(is_diagonal, 1)
        dV = V @ (P / gaps).masked_fill(is_diagonal, 0)
        if self.is_hermitian:
            return dL.real.clone(), dV
        return dL.clone(), dV - V * (V.conj() * dV).sum(-2, keepdim=True).real


def _require_no_phase(vectors: Tensor, cotangent: Tensor) -> None:
    """Stock torch makes the same check, with the same tolerance."""
    slopes = (vectors.conj() * cotangent).sum(-2).imag
    if levels.physical(slopes.abs() > 1e-2).any():
        raise RuntimeError(
            "A complex eigenvector is defined only up to its phase, and the loss depends on that phase, so it has no "
            "gradient. Use the eigenvectors in a way that does not, such as through their absolute values."
        )
