"""SiLU and GELU, with first and second derivatives that make few passes over their input."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._primitives.kernel import Operand, Tensors
from funcgrad._primitives.row_triton.launch import fused_by, gelu_curvature
from funcgrad._primitives.second_order_op import SecondOrderOp

_PDF_AT_ZERO = 1 / math.sqrt(2 * math.pi)


class _Entrywise(SecondOrderOp):
    """A function of each entry alone. Its Jacobian is diagonal, so `pushforward` is also the pullback."""

    def second_derivative(self, x: Tensor, y: Tensor) -> Tensor:
        """The second derivative at x, as a new tensor. y is the output at x."""
        raise NotImplementedError

    def pullback(self, inputs: Tensors, cache: Tensors, cotangent: Tensor, wanted: Sequence[bool]) -> Tensors:
        return [self.pushforward(inputs, cache, [cotangent])]

    def curvature(
        self,
        inputs: Tensors,
        cache: Tensors,
        cotangent: Tensor,
        cotangent_tangent: Tensor | None,
        tangents: Tensors,
        wanted: Sequence[bool],
    ) -> Tensors:
        second = self.second_derivative(inputs[0], cache[0]).mul_(cotangent)
        if cotangent_tangent is None:
            return [second * tangents[0]]
        return [self.pushforward(inputs, cache, [cotangent_tangent]).addcmul_(second, tangents[0])]


class Silu(_Entrywise):
    """y = x s, with s = sigmoid(x). Then y' = s + x s (1 - s), and y'' = s (1 - s) (2 - x tanh(x / 2))."""

    def formula(self, *inputs: Operand) -> Tensor:
        return inputs[0] * inputs[0].sigmoid()

    def forward(self, inputs: Tensors) -> tuple[Tensor, ...]:
        return (F.silu(inputs[0]),)

    def pushforward(self, inputs: Tensors, cache: Tensors, tangents: Tensors) -> Tensor:
        return torch.ops.aten.silu_backward(tangents[0], inputs[0])

    def second_derivative(self, x: Tensor, y: Tensor) -> Tensor:
        s = x.sigmoid()
        # 2 - x tanh(x / 2) = 2 + x - 2 y, and `sigmoid_backward` multiplies by s (1 - s).
        return torch.ops.aten.sigmoid_backward(torch.add(x, y, alpha=-2).add_(2), s)


class Gelu(_Entrywise):
    """y = x cdf(x) for the standard normal distribution. Then y'' = (2 - x^2) pdf(x)."""

    def formula(self, *inputs: Operand) -> Tensor:
        return inputs[0] * (1 + torch.erf(inputs[0] / math.sqrt(2))) / 2

    def forward(self, inputs: Tensors) -> tuple[Tensor, ...]:
        return (F.gelu(inputs[0]),)

    def pushforward(self, inputs: Tensors, cache: Tensors, tangents: Tensors) -> Tensor:
        return torch.ops.aten.gelu_backward(tangents[0], inputs[0])

    def second_derivative(self, x: Tensor, y: Tensor) -> Tensor:
        # Beyond 40 the pdf is zero even in float64, and the square could overflow float16.
        square = x.clamp(-40, 40).square_()
        return (square / -2).exp_().mul_(torch.rsub(square, 2 * _PDF_AT_ZERO, alpha=_PDF_AT_ZERO))

    curvature = fused_by(gelu_curvature)(_Entrywise.curvature)
