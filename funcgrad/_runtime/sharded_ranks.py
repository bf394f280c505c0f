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
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from funcgrad._runtime.mesh import Mesh
from funcgrad._runtime.ranks import Ranks, checksum
from funcgrad._runtime.unwatched import Unwatched
from funcgrad._torch import dispatch_modes
from funcgrad._torch.lazy import lazy_tensor
from funcgrad._torch.parallel import is_dtensor

T = TypeVar("T")

_LEAST_CACHE_BYTES = 8 << 20

_has_failed: dict["dist.ProcessGroup", bool] = {}
"""For each shard group with a call in progress, whether its ranks have stopped because some of them failed.

It is kept by group, since a sum of operators has a `ShardedRanks` for each.
"""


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
        super().__init__(mesh.group)
        self.gpu = mesh.device if mesh.device.type == "cuda" else None
        self.mesh = mesh
        self.cache_bytes = cache_bytes
        self.sources: list[Source] = []
        """All ranks list them in the same order."""
        self.cache: dict[int, Tensor] = {}
        """Whole tensors, the most recently used last."""
        self.reducer: Callable[[int, Sequence[Tensor]], None] | None = None

    @contextmanager
    def fail_together(self) -> Iterator[None]:
        """At the end, serve the other ranks until all have come here. If one raises inside, all raise.

        Every collective that is not a request must directly follow such an end, since another rank may have failed.
        """
        group = self.mesh.shard_group
        is_outermost = group not in _has_failed
        _has_failed.setdefault(group, False)
        try:
            yield
        except Exception as error:
            if not _has_failed[group]:
                self._round(_Request.STOP, error=error)
            raise
        else:
            while not self._round(_Request.WAIT):
                pass
        finally:
            if is_outermost:
                del _has_failed[group]

    def barrier(self) -> None:
        with self.fail_together():
            pass

    def gather(self, compute: Callable[[], T]) -> list[T]:
        with self.fail_together():
            value = compute()
        return self.exchange(value, None)

    def add_up(
        self, work: Callable[[], float | None], sums: Sequence[Tensor], what: str, same: Sequence[Tensor]
    ) -> float:
        with self.fail_together():
            count = work()
        return super().add_up(lambda: count, sums, what, same)

    def stacked(self, value: Tensor) -> Tensor:
        """Each shard's value, along a new first axis."""
        with self.fail_together():
            sent = value.expand(self.mesh.shards, *value.shape).contiguous()
            received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self.mesh.shard_group)
        return received

    def read_alike(self, read: Callable[[], list[Tensor]], given: Sequence[object], what: str) -> list[Tensor]:
        """`read()`, the shards of the `given` tensors, if it works everywhere and all copies of them are equal."""
        shards: list[Tensor] = []

        def identity() -> tuple[int, object, int]:
            shards.extend(read())
            whole = [t for t in given if isinstance(t, Tensor) and not is_dtensor(t)]
            of_replicas = 0 if self.mesh.replica_group is None else checksum(shards)
            return self.mesh.index, ([t.shape for t in given if isinstance(t, Tensor)], checksum(whole)), of_replicas

        found = self.gather(identity)
        by_index = {index: of_replicas for index, _, of_replicas in found}
        if any(common != found[0][1] or own != by_index[index] for index, common, own in found):
            raise ValueError(
                f"{what} differ between ranks that hold the same part of them. Only the data may: seed all ranks "
                f"alike, or make them with torch.distributed.tensor.distribute_tensor."
            )
        return shards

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
        self, kind: _Request, number: int = 0, tensors: Sequence[Tensor] = (), error: Exception | None = None
    ) -> bool:
        """Post a request, and return whether it was served.

        A round serves all requests to gather, or if there are none, the first of the others. A sum therefore waits
        until no rank is gathering, so that one collective carries the parts of all.
        """
        if _has_failed.get(self.mesh.shard_group):
            raise RuntimeError("A rank of the group has failed, so this call cannot go on.")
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
        else:
            self._agree_on_failure(first == _Request.STOP, error)
        return requests[0] == own

    def _agree_on_failure(self, has_failed: bool, error: Exception | None) -> None:
        """Once the ranks of a shard group all wait, or one has stopped. It raises on those without an error."""
        if self.mesh.replica_group is not None:
            has_failed = any(self.mesh.all_gather_int(has_failed, self.mesh.replica_group))
        if has_failed:
            _has_failed[self.mesh.shard_group] = True
            # If every rank has an error of its own, they are still in step, and a solver may catch it and go on.
            if all(self.exchange(error is not None, error)):
                _has_failed[self.mesh.shard_group] = False
