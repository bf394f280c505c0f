"""`op @ V`, and its derivatives in `V`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from funcgrad._linalg.arguments import read_vectors
from funcgrad._linalg.coefficients import needs_derivative
from funcgrad._linalg.linear_maps import LinearCombination
from funcgrad._primitives.kernel import BatchedKernel, Tensors
from funcgrad._runtime.ranks import fail_together
from funcgrad._runtime.stacks import allocate_products
from funcgrad._torch import levels
from funcgrad._trees.tree import PyTree


def multiply(matrix: LinearCombination, V: PyTree) -> PyTree:
    """The products, laid out as `V` is."""
    tangents = read_vectors(V, matrix.space, "V")
    if tangents.count and (levels.depth() or any(map(needs_derivative, tangents.stacks))):
        if levels.depth():
            matrix.require_fixed()
        return tangents.mirror(_Product(matrix)(*tangents.stacks))
    with levels.outside_inference_mode(), torch.no_grad():
        if matrix.space.sharded is not None:
            outs = [own.empty(tangents.count) for own in matrix.space.sharded.shardings]
            matrix.write(outs, tangents.stacks)
            return tangents.mirror([out.to(like) for out, like in zip(outs, matrix.space.likes)])
        outs, result = allocate_products(tangents, matrix.space.likes)
        if tangents.count:
            matrix.write(outs, [stack.detach() for stack in tangents.stacks])
    return result


@dataclass(frozen=True, eq=False)
class _Product(BatchedKernel):
    """The differentiable product. It is linear and symmetric, so it is its own derivative in both modes."""

    matrix: LinearCombination

    def run(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        likes = self.matrix.space.likes
        count = math.prod(inputs[0].shape[: inputs[0].ndim - likes[0].ndim])
        with fail_together(self.matrix.ranks), torch.no_grad():
            outs = [like.new_empty(t.shape) for t, like in zip(inputs, likes)]
            out_stacks = [t.view(count, *like.shape) for t, like in zip(outs, likes)]
            stacks = [t.reshape(count, *like.shape) for t, like in zip(inputs, likes)]
            self.matrix.write(out_stacks, stacks)
        return tuple(outs)

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        return self(*(torch.zeros_like(like) if t is None else t for t, like in zip(tangents, saved)))

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        return self.jvp(saved, cotangents)
