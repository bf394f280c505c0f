"""Zero mean and unit variance over the last axis: the core of layer, group, instance and batch normalisation."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from funcgrad._primitives.kernel import Operand, Tensors
from funcgrad._primitives.row_triton.launch import fused_by, normalise_curvature
from funcgrad._primitives.second_order_op import SecondOrderOp


@dataclass(frozen=True)
class Normalise(SecondOrderOp):
    """n = r (x - mean x), with r = (var x + eps)^(-1/2).

    Its Jacobian J v = r (v - mean v - n mean(n v)) is symmetric, so torch's fused backward also computes J v.
    """

    eps: float

    def formula(self, *inputs: Operand) -> Tensor:
        centred = inputs[0] - inputs[0].mean(-1, keepdim=True)
        return centred * (centred.square().mean(-1, keepdim=True) + self.eps).rsqrt()

    def forward(self, inputs: Tensors) -> tuple[Operand, ...]:
        return tuple(torch.native_layer_norm(inputs[0], inputs[0].shape[-1:], None, None, self.eps))

    def pullback(self, inputs: Tensors, cache: Tensors, cotangent: Tensor, wanted: Sequence[bool]) -> Tensors:
        return [self.pushforward(inputs, cache, [cotangent])]

    def pushforward(self, inputs: Tensors, cache: Tensors, tangents: Tensors) -> Tensor:
        x = inputs[0]
        mean = cache[1].contiguous()
        r = cache[2].contiguous()
        only_input = [True, False, False]
        grads = torch.ops.aten.native_layer_norm_backward(tangents[0], x, x.shape[-1:], mean, r, None, None, only_input)
        return grads[0]

    @fused_by(normalise_curvature)
    def curvature(
        self,
        inputs: Tensors,
        cache: Tensors,
        cotangent: Tensor,
        cotangent_tangent: Tensor | None,
        tangents: Tensors,
        wanted: Sequence[bool],
    ) -> Tensors:
        # With dr = -r^2 mean(n dx) and dn = J dx:
        #   d(J g) = J dg - r mean(n dx) J g - r mean(n g) J dx - r mean(g J dx) n.
        # The first three terms are one product with J.
        n = cache[0]
        r = cache[2].to(cotangent.dtype)
        g = cotangent
        dx = tangents[0]

        def mean_product(a: Tensor, b: Tensor) -> Tensor:
            return torch.linalg.vecdot(a, b).unsqueeze(-1) / n.shape[-1]

        n_dx, n_g = mean_product(n, dx), mean_product(n, g)
        g_dn = r * (mean_product(g, dx) - g.mean(-1, keepdim=True) * dx.mean(-1, keepdim=True) - n_g * n_dx)
        mixed = g * (-r * n_dx) if cotangent_tangent is None else torch.addcmul(cotangent_tangent, g, -r * n_dx)
        return [self.pushforward(inputs, cache, [mixed.addcmul_(dx, -r * n_g)]).addcmul_(n, -r * g_dn)]
