"""The process groups of a device mesh, and collectives on them that allocate no memory."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from funcgrad._runtime.buffers import BufferPool
from funcgrad._torch import fsdp, levels

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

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
        with levels.outside_inference_mode():
            self._numbers = torch.empty(2, self.group.size(), dtype=torch.int64, device=device)
            self._buffer = torch.empty(0, dtype=torch.uint8, device=device)

    def buffer(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Memory for a collective. It is the same each time, and is allocated only if more is needed than before."""
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._buffer):
            with levels.outside_inference_mode():
                self._buffer = self._buffer.new_empty(size)
        return self._buffer[:size].view(dtype).view(shape)

    def all_gather_int(self, number: int, group: "dist.ProcessGroup") -> list[int]:
        """Each rank's number. An all-to-all takes one step, where an all-gather's ring takes one for each rank."""
        sent, received = self._numbers[:, : group.size()]
        dist.all_to_all_single(received, sent.fill_(number), group=group)
        return received.tolist()

    def all_gather(self, pieces: Tensor) -> None:
        """Fill `(shards, ...)` in place, of which this rank has set its own piece."""
        if not _gloo_would_copy(pieces):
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

    def reduce_scatter(self, pieces: Tensor) -> None:
        """Put this rank's piece of the sum of `(shards, ...)` in its place. It may overwrite the other pieces."""
        if _gloo_would_copy(pieces):
            dist.all_reduce(pieces, group=self.shard_group)
        else:
            scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            scatter(pieces[self.index].view(-1), pieces.view(-1), group=self.shard_group)


def _gloo_would_copy(pieces: Tensor) -> bool:
    """gloo's all-gather and reduce-scatter make a second copy of the whole tensor, so a large one goes another way."""
    return pieces.is_cpu and pieces.nbytes > _LARGEST_COPIED
