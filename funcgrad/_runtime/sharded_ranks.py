"""The ranks of a sharded model, which stay in step however differently they run.

A rank may have more batches than another, or none, and may retry, verify or fail by itself. So no rank assumes which
collective comes next. Each posts a request: to gather a tensor, to add one to a sum, or nothing, once it has finished.
All ranks see all requests and serve them in the same order, and a rank that has finished serves until all have.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from funcgrad._runtime.ranks import Ranks, checksum
from funcgrad._runtime.shards import Mesh, Sharding
from funcgrad._runtime.unwatched import Unwatched
from funcgrad._torch import dispatch_modes
from funcgrad._torch.lazy import lazy_tensor
from funcgrad._torch.parallel import is_dtensor

T = TypeVar("T")

# In the order in which they are served.
_GATHER, _REDUCE, _FINISHED = range(3)

_LEAST_CACHE_BYTES = 8 << 20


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

    def __init__(self, mesh: Mesh, shardings: dict[str, Sharding], cache_bytes: int) -> None:
        super().__init__(mesh.group)
        self.gpu = mesh.device if mesh.device.type == "cuda" else None
        self.mesh = mesh
        self.shardings = shardings
        """Of the selected parameters."""
        self.cache_bytes = cache_bytes
        self.sources: list[tuple[Sharding, Tensor, torch.dtype]] = []
        """The shards that can be gathered. All ranks list them in the same order."""
        self.cache: dict[int, Tensor] = {}
        """Whole tensors, the most recently used last."""
        self.reducer: Callable[[int, Sequence[Tensor]], None] | None = None

    def lazy(self, sharding: Sharding, shard: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """The whole tensor, which is gathered whenever an operation reads it. All ranks make the same ones."""
        if dispatch_modes.has_own_listener():
            raise ValueError("jit cannot record a call on a model under fully_shard (FSDP2). Call it without jit.")
        load = functools.partial(self._load, len(self.sources))
        dtype = dtype or sharding.compute_dtype
        self.sources.append((sharding, shard, dtype))
        return lazy_tensor(load, sharding.whole_shape(shard), dtype, self.mesh.device)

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
        while self._serve(_REDUCE, slot, tensors) != (_REDUCE, slot):
            pass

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

    def exchange(self, value: T, error: Exception | None) -> list[T]:
        self._finish()
        return super().exchange(value, error)

    def _all_reduce(self, tensors: Sequence[Tensor], numbers: Sequence[float], device: torch.device) -> list[float]:
        self._finish()
        return super()._all_reduce(tensors, numbers, device)

    def _finish(self) -> None:
        while self._serve(_FINISHED, 0) != (_FINISHED, 0):
            pass

    def _load(self, number: int) -> Tensor:
        whole = self.cache.pop(number, None)
        if whole is None:
            sharding, shard, dtype = self.sources[number]
            size = sharding.whole_shape(shard).numel() * dtype.itemsize
            excess = size + sum(t.nbytes for t in self.cache.values()) - self.cache_bytes
            while self.cache and excess > 0:
                excess -= self.cache.pop(next(iter(self.cache))).nbytes
            # Memory may run out here, where the rank can still retry by itself.
            room = sharding.room_for(shard, dtype)
            self._serve(_GATHER, number, [room])
            whole = self.cache.pop(number)
        self.cache[number] = whole
        return whole

    def _serve(self, kind: int, number: int, tensors: Sequence[Tensor] = ()) -> tuple[int, int]:
        """One round. It serves all requests to gather, or if there are none, the first of the others, and returns that.

        Sums therefore wait until no rank is in a pass, and one collective carries the parts of all.
        """
        own = kind, number
        posted = self.mesh.stacked(torch.tensor(own, device=self.mesh.device)).tolist()
        requests = sorted({(kind, number) for kind, number in posted})
        for request in requests:
            if request[0] == _GATHER:
                sharding, shard, dtype = self.sources[request[1]]
                if request == own:
                    self.cache[number] = sharding.gathered(shard, tensors[0])
                else:
                    sharding.gathered(shard, sharding.room_for(shard, dtype))
        if requests[0][0] == _REDUCE:
            assert self.reducer is not None
            self.reducer(requests[0][1], tensors if requests[0] == own else ())
        return requests[0]


class ShardedSums:
    """Sums over all ranks, which overwrite each parameter's stack of shards. All ranks make it alike.

    A shard is first written when its first term arrives. On a CPU it takes no memory until then.
    """

    def __init__(self, ranks: ShardedRanks, shardings: Sequence[Sharding], stacks: list[Tensor]) -> None:
        self.ranks = ranks
        self.shardings = shardings
        self.stacks = stacks
        self.unset = {(row, index) for row in range(len(stacks[0])) for index in range(len(stacks))}
        ranks.reducer = self._reduce

    def empty(self, index: int) -> Tensor:
        """Memory for one term of a parameter's sum."""
        sharding = self.shardings[index]
        return sharding.mesh.pool.empty(sharding.shape, sharding.sum_dtype)

    def add(self, index: int, whole: Tensor, row: int = 0) -> None:
        """It may overwrite `whole`."""
        self.ranks.reduce(row * len(self.shardings) + index, whole)

    def _reduce(self, slot: int, tensors: Sequence[Tensor]) -> None:
        row, index = divmod(slot, len(self.shardings))
        total = self.stacks[index][row]
        add = total.copy_ if (row, index) in self.unset else total.add_
        add(self.shardings[index].summed(tensors[0] if tensors else None))
        self.unset.discard((row, index))

    def finish(self) -> list[Tensor]:
        """The shards `(count, ...)`, once all ranks have finished without an error."""
        for row, index in self.unset:
            self.stacks[index][row].zero_()
        self.ranks.mesh.add_up_replicas(self.stacks)
        self.ranks.reducer = None
        return self.stacks
