"""How a parameter is cut over the ranks, and how its shards are gathered and summed.

A tensor travels in blocks, through a buffer that each rank has reserved. So a rank can take part in a collective
without memory for the whole tensor.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from funcgrad._runtime import tuning
from funcgrad._runtime.devices import wide_dtype
from funcgrad._runtime.mesh import Mesh
from funcgrad._runtime.sharded_ranks import ShardedRanks, Source
from funcgrad._torch.parallel import is_dtensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement


@dataclass(frozen=True)
class Sharding:
    """How one parameter is cut, as by `torch.chunk`. One that FSDP leaves whole is cut here too, once flattened.

    Shards and whole tensors may have leading axes. "Rows" are the indices of the axis that is cut.
    """

    ranks: ShardedRanks
    shape: torch.Size
    axis: int | None
    """None for a parameter that is a plain tensor."""
    dtype: torch.dtype
    compute_dtype: torch.dtype
    sum_dtype: torch.dtype
    """That in which the ranks' gradients are added up."""

    @property
    def mesh(self) -> Mesh:
        return self.ranks.mesh

    @property
    def _length(self) -> int:
        return self.shape.numel() if self.axis is None else self.shape[self.axis]

    @property
    def _step(self) -> int:
        return math.ceil(self._length / self.mesh.shards)

    @property
    def _own(self) -> range:
        start = min(self._length, self.mesh.index * self._step)
        return range(start, min(self._length, start + self._step))

    @functools.cached_property
    def local_shape(self) -> tuple[int, ...]:
        if self.axis is None:
            return (len(self._own),)
        return (*self.shape[: self.axis], len(self._own), *self.shape[self.axis + 1 :])

    def whole_shape(self, shard: Tensor) -> torch.Size:
        return shard.shape[: shard.ndim - len(self.local_shape)] + self.shape

    def empty(self, *lead: int) -> Tensor:
        """An unset shard for a sum, in float32 or better."""
        return torch.empty((*lead, *self.local_shape), dtype=wide_dtype(self.dtype), device=self.mesh.device)

    def own_part(self, whole: Tensor) -> Tensor:
        """This rank's shard of a plain tensor."""
        whole = self._flat_if_plain(whole)
        return whole.narrow(self._axis_in(whole), self._own.start, len(self._own))

    def shard_of(self, value: Tensor) -> Tensor:
        """This rank's shard of a DTensor or of a plain tensor, without history."""
        value = value.detach()
        if not is_dtensor(value):
            return self.own_part(value)
        if self.axis is None or value.placements != self._placements(value.ndim - len(self.shape)):
            return self.own_part(_full_tensor(value, self.ranks)).clone()
        return value.to_local().view(*value.shape[: value.ndim - len(self.shape)], *self.local_shape)

    def as_parameter(self, shard: Tensor) -> Tensor:
        """The inverse of `shard_of`: a DTensor with the parameter's placements, or a whole tensor if that is plain."""
        if self.axis is None:
            return self.gathered(shard)
        from torch.distributed.tensor import DTensor

        whole = torch.empty(self.whole_shape(shard), device="meta")
        placements = self._placements(shard.ndim - len(self.shape))
        return DTensor.from_local(
            shard.contiguous(), self.mesh.device_mesh, placements, shape=whole.shape, stride=whole.stride()
        )

    def lazy(self, shard: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """The whole tensor, which is gathered whenever an operation reads it. By default in the compute dtype."""
        dtype = dtype or self.compute_dtype
        self.reserve(shard, dtype)
        return self.ranks.lazy(Source(self.whole_shape(shard), dtype, functools.partial(self._gather, shard, dtype)))

    def gathered(self, shard: Tensor) -> Tensor:
        """The whole tensor. All ranks call it together."""
        self.reserve(shard, shard.dtype)
        whole = shard.new_empty(self.whole_shape(shard))
        self.ranks.barrier("gather", whole.shape, whole.dtype)
        self._gather(shard, shard.dtype, whole)
        return whole

    def reduce_scatter(self, whole: Tensor | None, total: Tensor, add: bool) -> None:
        """Put this rank's shard of the sum of the ranks' tensors in `total`, or add it. It may overwrite `whole`."""
        for rows, (pieces,) in self.blocks(total, self.sum_dtype, whole=whole):
            self.mesh.reduce_scatter(self.pack(whole, rows, pieces))
            own, summed = self.own_rows(total, rows, pieces)
            if add:
                own.add_(summed)
            else:
                own.copy_(summed)

    def reserve(self, shard: Tensor, dtype: torch.dtype, count: int = 1) -> None:
        """Allocate now what `blocks` will need. The first block is the largest."""
        next(self.blocks(shard, dtype, count), None)

    def blocks(
        self, shard: Tensor, dtype: torch.dtype, count: int = 1, whole: Tensor | None = None
    ) -> Iterator[tuple[slice, Tensor]]:
        """Runs of every shard's rows, each with `count` buffers for them: `(count, shards, rows, ...)`.

        A `whole` tensor that is laid out as one block is its own buffer, which makes the copies to and from it free.
        """
        shards, others = self.mesh.shards, shard.movedim(self._axis_in(shard), 0).shape[1:]
        room = tuning.COLLECTIVE_BLOCK_BYTES.on(self.mesh.device)
        most = max(1, room // max(1, shards * others.numel() * dtype.itemsize))
        is_one_block = 0 < self._step <= most and shards * self._step == self._length and self._axis_in(shard) == 0
        if is_one_block and whole is not None and whole.dtype == dtype and whole.is_contiguous():
            yield slice(0, self._step), whole.view(1, shards, self._step, *others)
            return
        for start in range(0, self._step, most):
            stop = min(self._step, start + most)
            yield slice(start, stop), self.mesh.buffer((count, shards, stop - start, *others), dtype)

    def pack(self, whole: Tensor | None, rows: slice, pieces: Tensor) -> Tensor:
        """Copy these rows of every shard from a whole tensor into `pieces`. None stands for zeros."""
        if whole is None:
            return pieces.zero_()
        for part, piece in self._rows_of_all(whole, rows, pieces):
            piece.copy_(part)
        return pieces

    def own_rows(self, shard: Tensor, rows: slice, pieces: Tensor) -> tuple[Tensor, Tensor]:
        """These rows of this rank's shard, and their place in `pieces`. The last shards may be short."""
        own = shard.movedim(self._axis_in(shard), 0)[rows]
        return own, pieces[self.mesh.index, : len(own)]

    def _rows_of_all(self, whole: Tensor, rows: slice, pieces: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """As `own_rows` for a whole tensor: first for all shards of full length, then for a short one."""
        whole = self._flat_if_plain(whole)
        by_row = whole.movedim(self._axis_in(whole), 0)
        full = self._length // self._step
        yield by_row[: full * self._step].unflatten(0, (full, self._step))[:, rows], pieces[:full]
        if len(short := by_row[full * self._step :][rows]):
            yield short, pieces[full, : len(short)]

    def _gather(self, shard: Tensor, dtype: torch.dtype, whole: Tensor | None) -> None:
        for rows, (pieces,) in self.blocks(shard, dtype, whole=whole):
            own, piece = self.own_rows(shard, rows, pieces)
            piece.copy_(own)
            self.mesh.all_gather(pieces)
            if whole is not None:
                for part, piece in self._rows_of_all(whole, rows, pieces):
                    part.copy_(piece)

    def _flat_if_plain(self, whole: Tensor) -> Tensor:
        """The tensor as it is, or flattened if the parameter is cut that way."""
        if self.axis is None:
            return whole.reshape(*whole.shape[: whole.ndim - len(self.shape)], self._length)
        return whole

    def _axis_in(self, tensor: Tensor) -> int:
        return tensor.ndim - len(self.local_shape) + (self.axis or 0)

    def _placements(self, lead: int) -> tuple["Placement", ...]:
        from torch.distributed.tensor import Replicate, Shard

        return (*[Replicate()] * (self.mesh.device_mesh.ndim - 1), Shard(lead + (self.axis or 0)))


def _full_tensor(value: "DTensor", ranks: ShardedRanks) -> Tensor:
    """As `value.full_tensor()`, which allocates between its collectives, where a rank could not report a failure."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    mesh, local = value.device_mesh, value.to_local()
    if all(placement == Replicate() for placement in value.placements):
        return local
    whole = part = local.new_zeros(value.shape)
    for axis, placement in enumerate(value.placements):
        if type(placement) is Shard:
            step = math.ceil(part.shape[placement.dim] / mesh.size(axis))
            start = step * mesh.get_local_rank(axis)
            part = part.tensor_split([start, start + step], placement.dim)[1]
        elif placement == Partial("avg"):
            local = local / mesh.size(axis)
        elif placement not in (Replicate(), Partial("sum")):
            raise ValueError(f"A DTensor has the placement {placement}. Give it its parameter's, with .redistribute().")
    part.copy_(local)
    ranks.barrier("redistribute", whole.shape, whole.dtype, value.placements)
    for axis, placement in enumerate(value.placements):
        if placement != Replicate():
            dist.all_reduce(whole, group=mesh.get_group(axis))
    return whole


class ShardedSums:
    """Sums over all ranks, which overwrite each parameter's stack of shards. All ranks make it alike.

    A shard is first written when its first term arrives. On a CPU it takes no memory until then.
    """

    def __init__(self, shardings: Sequence[Sharding], stacks: list[Tensor]) -> None:
        self.ranks = shardings[0].ranks
        self.shardings = shardings
        self.stacks = stacks
        self.unset = {(row, index) for row in range(len(stacks[0])) for index in range(len(stacks))}
        for sharding, stack in zip(shardings, stacks):
            if len(stack):
                sharding.reserve(stack[0], sharding.sum_dtype)
        self.ranks.reducer = self._reduce

    def empty(self, index: int) -> Tensor:
        """Memory for one term of a parameter's sum."""
        sharding = self.shardings[index]
        return sharding.mesh.pool.empty(sharding.shape, sharding.sum_dtype)

    def add(self, index: int, whole: Tensor, row: int = 0) -> None:
        """It may overwrite `whole`."""
        self.ranks.reduce(row * len(self.shardings) + index, whole)

    def _reduce(self, slot: int, tensors: Sequence[Tensor]) -> None:
        row, index = divmod(slot, len(self.shardings))
        whole = tensors[0] if tensors else None
        self.shardings[index].reduce_scatter(whole, self.stacks[index][row], add=(row, index) not in self.unset)
        self.unset.discard((row, index))

    def finish(self) -> list[Tensor]:
        """The shards `(count, ...)`, once all ranks have added their terms. Each row must be contiguous."""
        self.ranks.barrier("finish sums", len(self.stacks[0]))
        self.ranks.reducer = None
        for row, index in self.unset:
            self.stacks[index][row].zero_()
        if (replicas := self.ranks.mesh.replica_group) is not None:
            for stack in self.stacks:
                for total in stack:
                    dist.all_reduce(total, group=replicas)
        return self.stacks
