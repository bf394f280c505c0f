"""A sum over the ranks of a group, and its transpose, as kernels that work under every transform."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from funcgrad._primitives.kernel import BatchedKernel, Tensors
from funcgrad._runtime.ranks import Ranks, fail_together


@dataclass(frozen=True)
class _Collective(BatchedKernel):
    """Either adds over ranks, or passes on a value that all ranks share. The gradient of each is the other."""

    ranks: Ranks
    group: "dist.ProcessGroup"
    """All the ranks, or those that hold the different shards of one model."""
    adds: bool

    def run(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with fail_together(self.ranks):
            result = inputs[0].clone(memory_format=torch.contiguous_format)
            if self.adds:
                self.ranks.barrier("all-reduce", result.shape, result.dtype)
                dist.all_reduce(result, group=self.group)
        return (result,)

    def save(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return ()

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        return _Collective(self.ranks, self.group, not self.adds)(*cotangents)

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        return self(*tangents)


def all_reduce_sum(ranks: Ranks, group: "dist.ProcessGroup", value: Tensor) -> Tensor:
    """The sum of the ranks' values."""
    return _Collective(ranks, group, adds=True)(value)[0]


def shared(ranks: Ranks, group: "dist.ProcessGroup", tensors: Sequence[Tensor]) -> list[Tensor]:
    """The same values, whose gradients are added over the ranks in one collective."""
    if not tensors:
        return []
    (flat,) = _Collective(ranks, group, adds=False)(torch.cat([t.reshape(-1) for t in tensors]))
    return [part.view(t.shape).to(t.dtype) for part, t in zip(flat.split([t.numel() for t in tensors]), tensors)]
