"""How parameters are cut over a device mesh, and the collectives that join and cut them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from funcgrad._runtime.buffers import BufferPool
from funcgrad._torch import fsdp
from funcgrad._torch.parallel import is_dtensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Placement

_LARGEST_COPIED = 1 << 20


class Mesh:
    """A device mesh whose last axis shards. With hybrid sharding, a first axis replicates."""

    def __init__(self, device_mesh: "DeviceMesh", device: torch.device) -> None:
        self.device_mesh = device_mesh
        self.device = device
        self.pool = BufferPool(device)
        self.group = fsdp.group_of_all(device_mesh)
        self.shard_group = device_mesh.get_group(device_mesh.ndim - 1)
        self.replica_group = device_mesh.get_group(0) if device_mesh.ndim == 2 else None
        self.shards = self.shard_group.size()
        self.index = self.shard_group.rank()
        """Which of the shards this rank holds."""

    def stacked(self, value: Tensor) -> Tensor:
        """Each shard's value, along a new first axis."""
        values = value.new_empty(self.shards, *value.shape)
        dist.all_gather(list(values), value.contiguous(), self.shard_group)
        return values

    def all_gather(self, pieces: Tensor) -> None:
        """Fill `(shards, ...)` in place, of which this rank has set its own piece."""
        if not _works_in_place(pieces):
            # torch 2.13 has renamed it.
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            gather(pieces.view(-1), pieces[self.index].view(-1), self.shard_group)
            return
        sends = [
            dist.broadcast(piece, group=self.shard_group, async_op=True, group_src=index)
            for index, piece in enumerate(pieces)
        ]
        for send in sends:
            send.wait()

    def reduce_scatter(self, pieces: Tensor) -> Tensor:
        """This rank's piece of the sum of `(shards, ...)`, which it may overwrite."""
        own = pieces[self.index]
        if _works_in_place(pieces):
            dist.all_reduce(pieces, group=self.shard_group)
            return own
        total = torch.empty_like(own)
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        scatter(total.view(-1), pieces.view(-1), group=self.shard_group)
        return total

    def add_up_replicas(self, shards: Sequence[Tensor]) -> None:
        if self.replica_group is None:
            return
        for shard in shards:
            packed = shard.contiguous()
            dist.all_reduce(packed, group=self.replica_group)
            shard.copy_(packed)


def _works_in_place(pieces: Tensor) -> bool:
    """gloo's all-gather and reduce-scatter make a second copy of the whole tensor, so a large one goes another way."""
    return pieces.is_cpu and pieces.nbytes > _LARGEST_COPIED


@dataclass(frozen=True)
class Sharding:
    """How one parameter is cut, as by `torch.chunk`. One that FSDP leaves whole is cut here too, once flattened."""

    mesh: Mesh
    shape: torch.Size
    axis: int | None
    """None for a parameter that is a plain tensor."""
    dtype: torch.dtype
    compute_dtype: torch.dtype
    sum_dtype: torch.dtype
    """That in which the ranks' gradients are added up."""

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

    @property
    def local_shape(self) -> tuple[int, ...]:
        if self.axis is None:
            return (len(self._own),)
        return (*self.shape[: self.axis], len(self._own), *self.shape[self.axis + 1 :])

    def own_part(self, whole: Tensor) -> Tensor:
        """This rank's shard of a plain tensor. Here and below, there may be leading axes."""
        lead = whole.ndim - len(self.shape)
        if self.axis is None:
            whole = whole.reshape(*whole.shape[:lead], self._length)
        return whole.narrow(lead + (self.axis or 0), self._own.start, len(self._own))

    def shard_of(self, value: Tensor) -> Tensor:
        """This rank's shard of a DTensor or of a plain tensor, without history."""
        value = value.detach()
        if not is_dtensor(value):
            return self.own_part(value)
        if self.axis is None:
            return self.own_part(value.full_tensor())
        placements = self._placements(value.ndim - len(self.shape))
        if value.placements != placements:
            value = value.redistribute(placements=placements)
        return value.to_local().view(*value.shape[: value.ndim - len(self.shape)], *self.local_shape)

    def as_parameter(self, shard: Tensor) -> Tensor:
        """The inverse of `shard_of`: a DTensor with the parameter's placements, or a whole tensor if that is plain."""
        if self.axis is None:
            return self.gathered(shard)
        from torch.distributed.tensor import DTensor

        lead = shard.ndim - len(self.shape)
        whole = torch.empty(self.whole_shape(shard), device="meta")
        placements = self._placements(lead)
        return DTensor.from_local(
            shard.contiguous(), self.mesh.device_mesh, placements, shape=whole.shape, stride=whole.stride()
        )

    def _placements(self, lead: int) -> tuple["Placement", ...]:
        from torch.distributed.tensor import Replicate, Shard

        return (*[Replicate()] * (self.mesh.device_mesh.ndim - 1), Shard(lead + (self.axis or 0)))

    def whole_shape(self, shard: Tensor) -> torch.Size:
        return shard.shape[: shard.ndim - len(self.local_shape)] + self.shape

    def _axis_in(self, shard: Tensor) -> int:
        return shard.ndim - len(self.local_shape) + (self.axis or 0)

    def room_for(self, shard: Tensor, dtype: torch.dtype) -> Tensor:
        """Memory for `gathered`: `(shards, rows of the longest, ...)`."""
        others = shard.movedim(self._axis_in(shard), 0).shape[1:]
        return self.mesh.pool.empty((self.mesh.shards, self._step, *others), dtype)

    def gathered(self, shard: Tensor, room: Tensor | None = None) -> Tensor:
        """The whole tensor, contiguous. Without `room`, it has memory of its own."""
        axis = self._axis_in(shard)
        pieces = self.room_for(shard, shard.dtype) if room is None else room
        pieces[self.mesh.index, : len(self._own)] = shard.movedim(axis, 0)
        self.mesh.all_gather(pieces)
        whole = pieces.flatten(0, 1)[: self._length].movedim(0, axis).contiguous()
        return (whole.clone() if room is None else whole).view(self.whole_shape(shard))

    def summed(self, whole: Tensor | None) -> Tensor:
        """This rank's shard of the sum of the ranks' tensors, which it may overwrite. None stands for zeros."""
        if whole is None:
            whole = self.mesh.pool.empty(self.shape, self.sum_dtype).zero_()
        rows = (whole.reshape(-1) if self.axis is None else whole.movedim(self.axis, 0)).to(self.sum_dtype)
        if missing := self.mesh.shards * self._step - self._length:
            rows = torch.cat([rows, rows.new_zeros(missing, *rows.shape[1:])])
        own = self.mesh.reduce_scatter(rows.contiguous().unflatten(0, (self.mesh.shards, self._step)))
        return own[: len(self._own)].movedim(0, self.axis or 0)

    def empty(self, *lead: int) -> Tensor:
        """An unset shard for a sum, in float32 or better."""
        dtype = torch.promote_types(self.dtype, torch.float32)
        return torch.empty((*lead, *self.local_shape), dtype=dtype, device=self.mesh.device)
