"""A linear site with fewer or faster matrix products, for `vmap(grad)` and `vmap(jvp(grad))` and nothing deeper."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._primitives.kernel import Kernel, Operand, Tensors, VmapInfo
from funcgrad._rules import constants
from funcgrad._rules.operands import is_constant, physical_size
from funcgrad._rules.registry import built_in
from funcgrad._torch import levels, matmul


def linear_without_weight_gradient(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, where the gradients of weight and bias will not be asked for."""
    operands = [input, weight] if bias is None else [input, weight, bias]
    fits = input.shape[-1:] == weight.shape[1:]
    multiplications = physical_size(input) * len(weight)
    if fits and (matmul.is_faster(multiplications, *operands) or _spares_a_product(multiplications, *operands)):
        return _Linear()(input, weight, bias)[0]
    return built_in(F.linear, input, weight, bias)


def _spares_a_product(multiplications: int, input: Tensor, *parameters: Tensor) -> bool:
    """Stock forward mode gives the input of a first layer a tangent of zeros, and multiplies the weight by it."""
    if multiplications < constants.FEWEST_MULTIPLICATIONS or levels.transforms() != ["jvp", "grad"]:
        return False
    return constants.are_alike(input, *parameters) and is_constant(input)


class _Linear(Kernel):
    def as_step(self) -> tuple[str, dict[str, object]]:
        return "linear", {}

    def run(self, *inputs: Operand) -> tuple[Tensor, ...]:
        x, weight, _ = inputs
        linear = matmul.linear if matmul.is_faster(x.numel() * len(weight), x, weight) else F.linear
        return (linear(*inputs).detach(),)

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        return self(cotangents[0], saved[1].mT, None)[0] if wanted[0] else None, None, None

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        (x, weight, _), (dx, dweight, dbias) = saved, tangents
        pairs = [
            (left, right) for left, right in ((x, dweight), (dx, weight)) if left is not None and right is not None
        ]
        first, *others = pairs or [(torch.zeros_like(x), weight)]
        return [sum((self(*pair, None)[0] for pair in others), self(*first, dbias)[0])]

    def vmap(self, info: VmapInfo, in_dims: Sequence[int | None], inputs: Tensors) -> Tensors:
        if in_dims[0] is not None and in_dims[1] is None and in_dims[2] is None:
            return self(inputs[0].movedim(in_dims[0], 0), *inputs[1:])
        columns = [[t] * info.batch_size if axis is None else t.unbind(axis) for t, axis in zip(inputs, in_dims)]
        return [torch.stack([self(*column)[0] for column in zip(*columns)])]
