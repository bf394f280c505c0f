"""Reductions of the entries that share an index, along one axis.

Each kernel takes `(values, index)` with equally many axes; the index broadcasts. `dim` counts from the end, so vmap
only adds a leading axis. Indices are never offset by sample, so one out of range cannot reach another sample's rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from funcgrad._primitives.kernel import BatchedKernel, Operand, Tensors
from funcgrad._torch import levels


def _resized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    resized = list(shape)
    resized[dim] = size
    return resized


def _shared(index: Tensor, dim: int) -> Tensor | None:
    """The index as a vector, if it is the same along all other axes. Whole slices then move at once."""
    others = [axis for axis in range(-index.ndim, 0) if axis != dim]
    if not index.numel() or any(index.shape[axis] > 1 and index.stride(axis) for axis in others):
        return None
    return index[tuple(0 if axis in others else slice(None) for axis in range(-index.ndim, 0))]


@dataclass(frozen=True)
class SegmentSum(BatchedKernel):
    """Linear, and the transpose of `Gather`."""

    dim: int
    size: int

    def run(self, *inputs: Operand) -> tuple[Operand, ...]:
        values, index = inputs
        out = values.new_zeros(_resized(values.shape, self.dim, self.size))
        if (vector := _shared(index, self.dim)) is not None and _moves_slices(values, self.dim):
            return (out.index_add_(self.dim, vector, values),)
        return (out.scatter_add_(self.dim, index.expand(values.shape), values),)

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        return Gather(self.dim, self.size)(cotangents[0], saved[0])[0], None

    def save(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs[1:]

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        return self(tangents[0], saved[0])


def _moves_slices(values: Tensor, dim: int) -> bool:
    """`index_add` pays a fixed cost for each index, which only long enough rows repay."""
    return values.ndim == 1 or (dim < -1 and values.numel() >= 16 * values.shape[dim])


class Gather(SegmentSum):
    """Each entry reads the value of its group."""

    def run(self, *inputs: Operand) -> tuple[Operand, ...]:
        groups, index = inputs
        if (vector := _shared(index, self.dim)) is not None:
            return (groups.index_select(self.dim, vector),)
        return (groups.gather(self.dim, index.expand(_resized(groups.shape, self.dim, index.shape[self.dim]))),)

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        return SegmentSum(self.dim, self.size)(cotangents[0], saved[0])[0], None


@dataclass(frozen=True)
class _Reduction(BatchedKernel):
    """Torch's kernel gives the value, and `formula` the derivatives."""

    dim: int
    size: int
    reduce: str

    def run(self, *inputs: Operand) -> tuple[Operand, ...]:
        values, index = inputs
        out = values.new_full(_resized(values.shape, self.dim, self.size), int(self.reduce == "prod"))
        return (out.scatter_reduce_(self.dim, index.expand(values.shape), values, self.reduce, include_self=False),)

    def sum(self, values: Tensor, index: Tensor) -> Tensor:
        return SegmentSum(self.dim, self.size)(values, index)[0]


class Extreme(_Reduction):
    """`reduce` is "amin" or "amax". Its derivative is that of the mean of the entries that attain it."""

    def formula(self, *inputs: Operand) -> tuple[Tensor, ...]:
        values, index = inputs
        best = Gather(self.dim, self.size)(self(values.detach(), index)[0], index)[0]
        attains = (values == best) | values.isnan()
        ties = self.sum(attains.to(torch.int64), index).clamp(min=1)
        return (self.sum(torch.where(attains, values, 0), index) / ties,)


class SegmentProduct(_Reduction):
    """Its formula only multiplies, so derivatives of every order are exact with any number of zeros."""

    def formula(self, *inputs: Operand) -> tuple[Tensor, ...]:
        values, index = inputs
        dim = self.dim
        count = values.shape[dim]
        index, order = index.sort(dim=dim, stable=True)
        values = Gather(dim, count)(values, order)[0]
        position = torch.arange(count, device=index.device).view(-1, *[1] * (-1 - dim))
        # After the step with a given reach, each entry holds the product of up to twice that many of its group.
        reach = 1
        while reach < count:
            same_group = (index == index.roll(reach, dim)) & (position >= reach)
            if not levels.physical(same_group).any():
                break
            values = values * torch.where(same_group, values.roll(reach, dim), 1)
            reach *= 2
        last = (index != index.roll(-1, dim)) | (position == count - 1)
        empty = self.sum(last.to(torch.int64), index) == 0
        return (self.sum(torch.where(last, values, 0), index) + empty,)
