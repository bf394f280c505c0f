"""The mean of each 2 x 2 block of an image, and its transpose. Each is linear, and the other is its gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor

from funcgrad._primitives.kernel import BatchedKernel, Operand, Tensors


class _LinearMap(BatchedKernel):
    def save(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return ()

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        return self(tangents[0])


class MeanOfBlocks(_LinearMap):
    """(..., 2 h, 2 w) -> (..., h, w)"""

    def run(self, *inputs: Operand) -> tuple[Tensor, ...]:
        rows = inputs[0][..., 0::2, :] + inputs[0][..., 1::2, :]
        return ((rows[..., 0::2] + rows[..., 1::2]).mul_(0.25),)

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        return _SpreadOverBlocks()(cotangents[0])


class _SpreadOverBlocks(_LinearMap):
    def run(self, *inputs: Operand) -> tuple[Tensor, ...]:
        share = (inputs[0] * 0.25).contiguous()
        # `complex` is torch's one quick way to interleave two tensors.
        rows = torch.view_as_real(torch.complex(share, share)).flatten(-2)
        return (torch.cat([rows, rows], -1).view(*rows.shape[:-2], -1, rows.shape[-1]).detach(),)

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        return MeanOfBlocks()(cotangents[0])
