"""Group normalisation for `vmap(grad)` and nothing deeper, in one fused pass each way.

Stock vmap splits it into normalise, multiply and add. Here the backward pass reads all images as channels of a single
one, so the fused kernel returns each image's gradient of weight and bias, and no activation has to be kept for them.
That saves over a quarter of the memory of a CNN's clipped sum.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import NotImplementedType

import torch
from torch import Tensor

from funcgrad._primitives.kernel import BatchedKernel, Tensors
from funcgrad._torch import levels


def fused_group_norm(
    input: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float = 1e-5, *_: object
) -> Tensor | NotImplementedType:
    """`torch.group_norm`, or NotImplemented where the kernel does not apply."""
    shared = all(
        t is not None and t.dtype == input.dtype and t.shape == input.shape[1:2] and not levels.is_batched(t)
        for t in (weight, bias)
    )
    if not shared or not input.numel() or input.shape[1] % groups or torch.is_autocast_enabled(input.device.type):
        return NotImplemented
    return _GroupNorm(groups, input.ndim - 1, eps)(input, weight, bias)[0]


def _unbatched(vector: Tensor) -> Tensor:
    """The weight or bias, without the axes that vmap has expanded it over."""
    return vector[(0,) * (vector.ndim - 1)].contiguous()


@dataclass(frozen=True)
class _GroupNorm(BatchedKernel):
    groups: int
    image_axes: int
    eps: float

    def run(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        x = inputs[0]
        lead = x.shape[: -self.image_axes]
        images = x.contiguous().view(lead.numel(), x.shape[len(lead)], -1)
        y, *stats = torch.ops.aten.native_group_norm(
            images, _unbatched(inputs[1]), _unbatched(inputs[2]), *images.shape, self.groups, self.eps
        )
        return y.view(x.shape).detach(), *(t.view(*lead, -1).detach() for t in stats)

    def count_results(self, outputs: Tensors) -> int:
        return 1

    def save(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs[0], inputs[1], *outputs[1:]

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        # Autograd sums the gradients of weight and bias over the images of the sample's own batch.
        return _GroupNormBackward()(cotangents[0], *saved)


class _GroupNormBackward(BatchedKernel):
    def run(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        cotangent, x, weight, mean, rstd = inputs
        lead = mean.shape[:-1]
        channels = weight.shape[-1]
        image = [t.contiguous().view(1, lead.numel() * channels, -1) for t in (cotangent, x)]
        stats = [t.contiguous().view(1, -1) for t in (mean, rstd)]
        dx, *vectors = torch.ops.aten.native_group_norm_backward(
            *image, *stats, _unbatched(weight).repeat(lead.numel()), *image[0].shape, mean.numel(), [True] * 3
        )
        return dx.view(x.shape).detach(), *(t.view(*lead, channels).detach() for t in vectors)
