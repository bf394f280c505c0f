"""Matrix products in which each row takes the matrix of its group, as in a mixture of experts.

Rows come in any order, each with the number of its group. The samples of a `vmap` then make one longer list of rows.
Both kernels are bilinear, and each one's gradients are written with the two of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from funcgrad._primitives.kernel import Kernel, Operand, Tensors, VmapInfo, batch_axis_first
from funcgrad._torch import calls

# What torch's fused kernel demands.
_ALIGNMENT = 16
_MOST_GROUPS = 1023


def _sorted(groups: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The order that sorts the rows by group, and where in that order each group ends."""
    ascending, order = groups.sort(stable=True)
    ends = torch.searchsorted(ascending, torch.arange(count, device=groups.device), right=True, out_int32=True)
    return order, ends


def _split(rows: Tensor, ends: list[int]) -> Sequence[Tensor]:
    return rows.split([end - start for start, end in zip([0, *ends], ends)])


def _offset_by_sample(groups: Tensor, count: int) -> Tensor:
    """`(samples, rows)` of group numbers as one list, in which each sample has `count` groups of its own."""
    first = count * torch.arange(len(groups), device=groups.device)
    return (groups + first[:, None]).flatten()


class _Bilinear(Kernel):
    """A kernel of (left, right, groups) that is linear in each of the first two."""

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        return _BilinearTangent(self)(*saved, *tangents[:2])


@dataclass(frozen=True)
class _BilinearTangent(Kernel):
    """d B(left, right) = B(d left, right) + B(left, d right), without the terms whose tangent is zero."""

    product: _Bilinear

    def formula(self, *inputs: Operand) -> tuple[Tensor, ...]:
        left, right, groups, left_tangent, right_tangent = inputs
        if right_tangent is None:
            return self.product(left_tangent, right, groups)
        result = self.product(left, right_tangent, groups)[0]
        if left_tangent is not None:
            result = result + self.product(left_tangent, right, groups)[0]
        return (result,)


class GroupedProduct(_Bilinear):
    """(x, W, groups) -> y, with y[i] = x[i] W[groups[i]]. The shapes are (rows, k), (count, k, n) and (rows,)."""

    def run(self, *inputs: Operand) -> tuple[Tensor, ...]:
        x, matrices, groups = inputs
        order, ends = _sorted(groups, len(matrices))
        rows = x.index_select(0, order)
        if _can_fuse(matrices):
            result = calls.grouped_mm(rows, matrices, ends)
        else:
            result = torch.cat([part @ matrix for part, matrix in zip(_split(rows, ends.tolist()), matrices)])
        return (result.index_select(0, order.argsort()),)

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        x, matrices, groups = saved
        of_x = self(cotangents[0], matrices.mT, groups)[0] if wanted[0] else None
        of_matrices = GroupedOuter(len(matrices))(x, cotangents[0], groups)[0] if wanted[1] else None
        return of_x, of_matrices, None

    def vmap(self, info: VmapInfo, in_dims: Sequence[int | None], inputs: Tensors) -> Tensors:
        x = batch_axis_first(inputs[0], in_dims[0], info.batch_size)
        matrices = inputs[1]
        groups = batch_axis_first(inputs[2], in_dims[2], info.batch_size)
        if in_dims[1] is not None:
            matrices = matrices.movedim(in_dims[1], 0)
            groups = _offset_by_sample(groups, matrices.shape[1])
            matrices = matrices.flatten(0, 1)
        return [self(x.flatten(0, 1), matrices, groups.flatten())[0].unflatten(0, x.shape[:2])]


def _can_fuse(matrices: Tensor) -> bool:
    """On accelerators, the fused kernel avoids a synchronisation to read the group sizes. It exists for bfloat16."""
    if calls.grouped_mm is None or matrices.dtype != torch.bfloat16 or len(matrices) > _MOST_GROUPS:
        return False
    lengths = *matrices.shape[1:], matrices.storage_offset()
    is_aligned = all(length * matrices.element_size() % _ALIGNMENT == 0 for length in lengths)
    return is_aligned and (matrices.is_contiguous() or matrices.mT.is_contiguous())


@dataclass(frozen=True)
class GroupedOuter(_Bilinear):
    """(x, y, groups) -> W, with W[j] the sum of x[i]' y[i] over the rows i of group j."""

    count: int

    def run(self, *inputs: Operand) -> tuple[Tensor, ...]:
        x, y, groups = inputs
        order, ends = _sorted(groups, self.count)
        bounds = ends.tolist()
        pairs = zip(_split(x.index_select(0, order), bounds), _split(y.index_select(0, order), bounds))
        return (torch.stack([left.mT @ right for left, right in pairs]),)

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        x, y, groups = saved
        of_x = GroupedProduct()(y, cotangents[0].mT, groups)[0] if wanted[0] else None
        of_y = GroupedProduct()(x, cotangents[0], groups)[0] if wanted[1] else None
        return of_x, of_y, None

    def vmap(self, info: VmapInfo, in_dims: Sequence[int | None], inputs: Tensors) -> Tensors:
        x, y, groups = (batch_axis_first(tensor, axis, info.batch_size) for tensor, axis in zip(inputs, in_dims))
        all_groups = GroupedOuter(info.batch_size * self.count)
        result = all_groups(x.flatten(0, 1), y.flatten(0, 1), _offset_by_sample(groups, self.count))[0]
        return [result.unflatten(0, (info.batch_size, self.count))]
