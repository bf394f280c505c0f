"""The ranks of a sharded model, which stay in step however differently they run.

A rank may have more batches than another, or none, and may retry, verify or fail by itself. So no rank assumes which
collective comes next. In each round, every rank posts a request: to gather a tensor, to add one to a sum, to wait for
the others, or to stop because it has failed. All ranks see all requests and serve them in the same order.

Serving a request allocates no memory. So a rank can run out of memory only in its own work, between rounds, where it
can retry or tell the others.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from funcgrad._runtime.mesh import Mesh
from funcgrad._runtime.ranks import CALLS, FAILED, Ranks, checksum
from funcgrad._runtime.unwatched import Unwatched
from funcgrad._torch import dispatch_modes
from funcgrad._torch.lazy import lazy_tensor
from funcgrad._torch.parallel import is_dtensor

_LEAST_CACHE_BYTES = 8 << 20


class _Request(IntEnum):
    """In the order of their priority."""

    STOP = 0
    GATHER = 1
    REDUCE = 2
    WAIT = 3


class Source(NamedTuple):
    """A whole tensor that can be gathered."""

    shape: torch.Size
    dtype: torch.dtype
    gather: Callable[[Tensor | None], None]
    """The collectives that fill the tensor. A rank that only serves another passes None."""


def working_bytes(sizes: Sequence[int]) -> int:
    """What a rank may hold of whole tensors, given their sizes: room for a typical weight and its tangent."""
    remaining = sum(sizes) / 2
    for size in sorted(sizes):
        remaining -= size
        if remaining <= 0:
            return max(_LEAST_CACHE_BYTES, 2 * size)
    return _LEAST_CACHE_BYTES


class ShardedRanks(Ranks, Unwatched):
    """Lazy parameters refer to it, and a snapshot of the model must not put its state back."""

    def __init__(self, mesh: Mesh, cache_bytes: int) -> None:
        super().__init__(mesh.group, mesh.device)
        self.mesh = mesh
        self.cache_bytes = cache_bytes
        self.sources: list[Source] = []
        """All ranks list them in the same order."""
        self.cache: dict[int, Tensor] = {}
        """Whole tensors, the most recently used last."""
        self.reducer: Callable[[int, Sequence[Tensor]], None] | None = None

    def meet(self, number: int, what: str = CALLS, error: Exception | None = None) -> None:
        """It serves the other ranks until all have come here."""
        kind = _Request.STOP if number == FAILED else _Request.WAIT
        while not self._round(kind, max(number, 0), what=what, error=error):
            pass

    def stacked(self, value: Tensor) -> Tensor:
        """Each shard's value, along a new first axis."""
        sent = value.expand(self.mesh.shards, *value.shape).contiguous()
        received = torch.empty_like(sent)
        self.barrier("stack", value.shape, value.dtype)
        dist.all_to_all_single(received, sent, group=self.mesh.shard_group)
        return received

    def require_equal_copies(self, shards: Sequence[Tensor], given: Sequence[object], what: str) -> None:
        """`shards` are this rank's parts of the `given` tensors. All ranks that hold a part must hold the same."""
        tensors = [t for t in given if isinstance(t, Tensor)]
        of_all = [t.shape for t in tensors], checksum(t for t in tensors if not is_dtensor(t))
        of_replicas = 0 if self.mesh.replica_group is None else checksum(shards)
        found = self.gather((self.mesh.index, of_all, of_replicas))
        by_index = {index: own for index, _, own in found}
        if any(common != of_all or own != by_index[index] for index, common, own in found):
            raise ValueError(
                f"{what} differ between ranks that hold the same part of them. Only the data may: seed all ranks "
                f"alike, or make them with torch.distributed.tensor.distribute_tensor."
            )

    def lazy(self, source: Source) -> Tensor:
        """The whole tensor, which is gathered whenever an operation reads it. All ranks make the same ones."""
        if dispatch_modes.has_own_dispatch_mode():
            raise ValueError("jit cannot record a call on a model under fully_shard (FSDP2). Call it without jit.")
        load = functools.partial(self._load, len(self.sources))
        self.sources.append(source)
        return lazy_tensor(load, source.shape, source.dtype, self.mesh.device)

    @contextmanager
    def temporarily(self) -> Iterator[None]:
        """Lazy tensors that are made inside end with it, and nothing gathered is kept."""
        count = len(self.sources)
        try:
            yield
        finally:
            del self.sources[count:]
            self.cache.clear()
            self.mesh.pool.clear()
            self.reducer = None

    def reduce(self, slot: int, *tensors: Tensor) -> None:
        """Have every rank call `reducer(slot, tensors)`, with no tensors on those that have none for that slot."""
        while not self._round(_Request.REDUCE, slot, tensors):
            pass

    def _load(self, number: int) -> Tensor:
        whole = self.cache.pop(number, None)
        if whole is None:
            shape, dtype, _ = self.sources[number]
            excess = shape.numel() * dtype.itemsize + sum(t.nbytes for t in self.cache.values()) - self.cache_bytes
            while self.cache and excess > 0:
                excess -= self.cache.pop(next(iter(self.cache))).nbytes
            whole = self.mesh.pool.empty(shape, dtype)
            self._round(_Request.GATHER, number, [whole])
        self.cache[number] = whole
        return whole

    def _round(
        self,
        kind: _Request,
        number: int,
        tensors: Sequence[Tensor] = (),
        what: str = CALLS,
        error: Exception | None = None,
    ) -> bool:
        """Post a request, and return whether it was served.

        A round serves all requests to gather, or if there are none, the first of the others. A sum therefore waits
        until no rank is gathering, so that one collective carries the parts of all.
        """
        self.require_running()
        posted = self.mesh.all_gather_int(kind << 32 | number, self.mesh.shard_group)
        requests = [divmod(request, 1 << 32) for request in sorted(set(posted))]
        first, slot = requests[0]
        own = kind, number
        if first == _Request.GATHER:
            for request in requests:
                if request[0] == _Request.GATHER:
                    self.sources[request[1]].gather(tensors[0] if request == own else None)
            return kind == _Request.GATHER
        if first == _Request.REDUCE:
            assert self.reducer is not None
            self.reducer(slot, tensors if requests[0] == own else ())
            return requests[0] == own
        # The ranks of this shard group all wait, or one has stopped.
        extremes = FAILED if first == _Request.STOP else slot, requests[-1][1]
        if self.mesh.replica_group is not None:
            extremes = self.extremes(*extremes, self.mesh.replica_group)
        self.require_agreement(*extremes, what, error)
        return True
