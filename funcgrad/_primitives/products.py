"""Products of a tensor with a constant. Each is linear, so it is its own tangent, and saves only the constant."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv1d_input, conv2d_input, conv3d_input

from funcgrad._primitives.kernel import BatchedKernel, Kernel, Operand, Tensors, VmapInfo
from funcgrad._torch import matmul


class MultiplyByConstant(Kernel):
    """(x, W, b) -> x W' + b. The matrix and the optional bias are constants, and the same in all vmapped samples."""

    def as_step(self) -> tuple[str, dict[str, object]]:
        return "linear", {}

    def run(self, *inputs: Operand) -> tuple[Tensor, ...]:
        x, weight, bias = inputs
        # The result may be a view of a flat product, and autograd forbids writes to a view that a Function returns.
        return (matmul.linear(x, weight, bias).detach(),)

    def save(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return [inputs[1]]

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        return self(cotangents[0], saved[0].mT, None)[0], None, None

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        return self(tangents[0], saved[0], None)

    def vmap(self, info: VmapInfo, in_dims: Sequence[int | None], inputs: Tensors) -> Tensors:
        return self(inputs[0].movedim(in_dims[0], 0), *inputs[1:])


_CONVOLVE = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
_TRANSPOSE = {1: conv1d_input, 2: conv2d_input, 3: conv3d_input}


@dataclass(frozen=True)
class ConvolveByConstant(MultiplyByConstant):
    """The same for a convolution, or for its transpose, which has no bias. All leading axes of x are a batch."""

    image_shape: Sequence[int]
    """Of one input of the convolution, channels included."""
    stride: int | Sequence[int]
    padding: int | Sequence[int]
    dilation: int | Sequence[int]
    groups: int
    transposed: bool = False

    def as_step(self) -> None:  # type: ignore[override]
        return None

    def run(self, *inputs: Operand) -> tuple[Tensor, ...]:
        x, weight, bias = inputs
        space = weight.ndim - 2
        images = x.flatten(0, -space - 2)
        settings = self.stride, self.padding, self.dilation, self.groups
        if self.transposed:
            result = _TRANSPOSE[space]((len(images), *self.image_shape), weight, images, *settings)
        else:
            result = _CONVOLVE[space](images, weight, bias, *settings)
        return (result.unflatten(0, x.shape[: -space - 1]).detach(),)

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        transpose = replace(self, transposed=not self.transposed)
        return transpose(cotangents[0], saved[0], None)[0], None, None


@dataclass(frozen=True)
class ScaleByConstant(BatchedKernel):
    """(x, c) -> x c, entry by entry, for a constant c with as many axes that broadcasts to x. Or x -> x `number`."""

    number: float | None = None

    def run(self, *inputs: Operand) -> tuple[Tensor, ...]:
        factor = inputs[1] if self.number is None else self.number
        return (inputs[0] * factor,)

    def save(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs[1:]

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        return [self(cotangents[0], *saved)[0]] + [None] * len(saved)

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        return self(tangents[0], *saved)
