"""Materialise a layer's per-sample gradients during the backward pass, so that its larger factors can be freed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from funcgrad._factors.factors import Dense, Factors
from funcgrad._primitives.kernel import BatchedKernel, Operand, Tensors
from funcgrad._runtime.devices import wide_dtype
from funcgrad._torch import levels

_FEWEST_BYTES = 8 << 20
"""Smaller factors, over all samples, are not worth two calls of a kernel."""


def saves_memory(factors: Sequence[Tensor], shapes: Sequence[torch.Size]) -> bool:
    """Whether float32 gradients of these shapes take at most half as much as tensors like these."""
    if sum([levels.physical(t).nbytes for t in factors]) < _FEWEST_BYTES:
        return False
    return 2 * torch.float32.itemsize * sum(shape.numel() for shape in shapes) <= sum(t.nbytes for t in factors)


def as_dense(factors: Factors, shape: torch.Size) -> Dense:
    """One sample's gradient, in float32 or better. Under `vmap`, one kernel writes those of all samples."""
    return Dense(None, _Materialize(factors, shape)(factors.cotangent, factors.input)[0])


@dataclass(frozen=True)
class _Materialize(BatchedKernel):
    """(cotangent, input) -> per-sample gradients"""

    of_one_sample: Factors
    shape: torch.Size

    def run(self, *inputs: Operand) -> tuple[Tensor, ...]:
        cotangent, input = inputs
        lead = cotangent.shape[: cotangent.ndim - self.of_one_sample.cotangent.ndim]

        def by_sample(tensor: Tensor) -> Tensor:
            return tensor.reshape(lead.numel(), *tensor.shape[len(lead) :])

        grads = cotangent.new_empty(lead + self.shape, dtype=wide_dtype(cotangent.dtype))
        factors = self.of_one_sample.with_tensors(None if input is None else by_sample(input), by_sample(cotangent))
        factors.write(by_sample(grads), add=False)
        return (grads,)


@dataclass(frozen=True)
class OnCotangent(BatchedKernel):
    """(x, parameter) -> x, whose backward passes the cotangent to `receive`.

    The parameter is an input only so that autograd runs this backward, also where x needs no gradient.
    """

    receive: Callable[[Tensor], None]

    def run(self, *inputs: Operand) -> tuple[Tensor, ...]:
        return (inputs[0].detach(),)

    def save(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return ()

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        self.receive(cotangents[0])
        return cotangents[0], None
