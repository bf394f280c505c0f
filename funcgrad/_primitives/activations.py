"""SiLU, GELU and cross-entropy, with first and second derivatives that make few passes over their input."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._primitives.kernel import Tensors
from funcgrad._primitives.row_triton.launch import fused_by, gelu_curvature
from funcgrad._primitives.smooth import Smooth


class _Entrywise(Smooth):
    """A function of each entry alone. Its Jacobian is diagonal, so `pushforward` serves both modes."""

    def second_derivative(self, x: Tensor, y: Tensor) -> Tensor:
        """As a new tensor."""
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

    def formula(self, *inputs: Any) -> Tensor:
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

    def formula(self, *inputs: Any) -> Tensor:
        return inputs[0] * (1 + torch.erf(inputs[0] / math.sqrt(2))) / 2

    def forward(self, inputs: Tensors) -> tuple[Tensor, ...]:
        return (F.gelu(inputs[0]),)

    def pushforward(self, inputs: Tensors, cache: Tensors, tangents: Tensors) -> Tensor:
        return torch.ops.aten.gelu_backward(tangents[0], inputs[0])

    def second_derivative(self, x: Tensor, y: Tensor) -> Tensor:
        # Beyond 40 the pdf is zero even in float64, and the square could overflow float16.
        square = x.clamp(-40, 40).square_()
        return (square / -2).exp_().mul_(square.sub_(2)).mul_(-1 / math.sqrt(2 * math.pi))

    curvature = fused_by(gelu_curvature)(_Entrywise.curvature)


class CrossEntropy(Smooth):
    """(x, label) -> logsumexp(x) - x[label], over the last axis. Labels and result keep that axis, with one entry.

    With p = softmax(x) and e the label's unit vector, the gradient is p - e and the Hessian is diag(p) - p p'.
    """

    def formula(self, *inputs: Any) -> Tensor:
        logits, labels = inputs
        return -logits.log_softmax(-1).gather(-1, labels)

    def forward(self, inputs: Tensors) -> tuple[Tensor, ...]:
        logits, labels = inputs
        scores = logits.log_softmax(-1)
        loss, p = -scores.gather(-1, labels), scores.exp_()
        # Over a vocabulary, the sum of p is some hundred roundings from one. The Hessian would then not cancel what
        # the tangents of all logits have in common, which in a language model is most of them.
        return loss, p.div_(p.sum(-1, keepdim=True))

    def pullback(self, inputs: Tensors, cache: Tensors, cotangent: Tensor, wanted: Sequence[bool]) -> Tensors:
        return [(cache[1] * cotangent).scatter_add_(-1, inputs[1], -cotangent)]

    def pushforward(self, inputs: Tensors, cache: Tensors, tangents: Tensors) -> Tensor:
        return (cache[1] * tangents[0]).sum(-1, keepdim=True) - tangents[0].gather(-1, inputs[1])

    def curvature(
        self,
        inputs: Tensors,
        cache: Tensors,
        cotangent: Tensor,
        cotangent_tangent: Tensor | None,
        tangents: Tensors,
        wanted: Sequence[bool],
    ) -> Tensors:
        # d(g (p - e)) = g p dx + (dg - g <p, dx>) p - dg e
        p = cache[1]
        result = p * tangents[0]
        along_p = -cotangent * result.sum(-1, keepdim=True)
        if cotangent_tangent is None:
            return [result.mul_(cotangent).addcmul_(p, along_p)]
        result.mul_(cotangent).addcmul_(p, along_p + cotangent_tangent)
        return [result.scatter_add_(-1, inputs[1], -cotangent_tangent)]
