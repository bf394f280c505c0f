"""A linear site whose matrix products run on oneDNN, in the forward pass, the backward pass and their tangents.

Where `_torch/matmul.py` chooses oneDNN, this takes a fifth to a third off a transformer's or an MLP's time.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._primitives.kernel import Tensors, VmapInfo
from funcgrad._primitives.products import MultiplyByConstant
from funcgrad._rules.operands import physical_size
from funcgrad._rules.registry import built_in
from funcgrad._torch import matmul


def linear_without_weight_gradient(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, where the gradients of weight and bias will not be asked for."""
    operands = [input, weight] if bias is None else [input, weight, bias]
    if input.shape[-1:] == weight.shape[1:] and matmul.is_faster(physical_size(input) * len(weight), *operands):
        return _Linear()(input, weight, bias)[0]
    return built_in(F.linear, input, weight, bias)


class _Linear(MultiplyByConstant):
    """W and b are constants only for the backward pass. The tangent is x dW' + dx W' + db."""

    def save(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        weight = saved[1]
        return self(cotangents[0], weight.mT, None)[0] if wanted[0] else None, None, None

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        x, weight, _ = saved
        dx, dweight, dbias = tangents
        if dweight is None:
            return self(torch.zeros_like(x) if dx is None else dx, weight, dbias)
        (tangent,) = self(x, dweight, dbias)
        return [tangent if dx is None else tangent + self(dx, weight, None)[0]]

    def vmap(self, info: VmapInfo, in_dims: Sequence[int | None], inputs: Tensors) -> Tensors:
        if in_dims[0] is not None and in_dims[1] is None and in_dims[2] is None:
            return super().vmap(info, in_dims, inputs)
        entries = [[t] * info.batch_size if axis is None else t.unbind(axis) for t, axis in zip(inputs, in_dims)]
        return [torch.stack([self(*entry)[0] for entry in zip(*entries)])]
