"""The processes of a `torch.distributed` group: they add up results, and fail together."""

import socket
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from funcgrad._runtime import host
from funcgrad._runtime.devices import widest_float
from funcgrad._torch import levels
from funcgrad._torch.lazy import LazyTensor

T = TypeVar("T")

# A checksum travels as small digits and their squares, whose sums are exact in float32 for thousands of ranks.
_DIGITS = 6
_BASE = 64

_WORDS_PER_BLOCK = 1 << 20

Group: TypeAlias = "dist.ProcessGroup | None"
"""In quotes, since some builds of torch have no process groups."""


def checksum(tensors: Iterable[Tensor]) -> int:
    """Equal for tensors with equal bits, and almost never otherwise. It waits once for each device."""
    words_by_device = defaultdict(list)
    for tensor in tensors:
        # An offloaded or a sharded tensor has no bits here.
        if not (tensor.is_meta or isinstance(tensor, LazyTensor)):
            words_by_device[tensor.device].append(_words(tensor))
    total = 0
    for device, words in words_by_device.items():
        sums = []
        for block in _blocks(words):
            # Weights that differ by position tell a vector from its permutations. Odd ones lose no bit in an overflow.
            weights = torch.arange(1, 2 * len(block) + 1, 2, device=device)
            sums.append(weights.mul_(block).sum())
        for number in [*torch.stack(sums).tolist(), *map(len, words)]:
            total = (total * 1_000_003 + number) % (2**61 - 1)
    return total


def _words(tensor: Tensor) -> Tensor:
    """The bits, as a vector of integers of at most four bytes."""
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    flat = tensor.detach().resolve_conj().contiguous()
    flat = flat.as_strided((flat.numel(),), (1,))
    return flat.view({1: torch.uint8, 2: torch.int16}.get(flat.element_size(), torch.int32))


def _blocks(vectors: Sequence[Tensor]) -> Iterator[Tensor]:
    """The vectors end to end, in pieces that take few launches and little memory. There is at least one."""
    pending: list[Tensor] = []
    size = 0
    for vector in vectors:
        for piece in vector.split(_WORDS_PER_BLOCK):
            if size >= _WORDS_PER_BLOCK:
                yield torch.cat(pending)
                pending = []
                size = 0
            pending.append(piece)
            size += len(piece)
    yield torch.cat(pending)


class Ranks:
    """A process group, seen from the rank that holds `model`, which need not have been checked yet."""

    def __init__(self, group: "dist.ProcessGroup", model: object = None) -> None:
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                f"group is {group!r}. Pass a process group that this rank belongs to, such as "
                f"torch.distributed.group.WORLD after init_process_group()."
            )
        self.group = group
        params = model.parameters() if isinstance(model, nn.Module) else ()
        self.gpu = next((p.device for p in params if p.is_cuda), None)
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)

    def gather(self, compute: Callable[[], T]) -> list[T]:
        """Every rank's `compute()`. If it raises on one, it raises on all."""
        try:
            value = compute()
        except Exception as error:
            self.exchange(None, error)
            raise
        return self.exchange(value, None)

    def exchange(self, value: T, error: Exception | None) -> list[T]:
        """Every rank's value. Raises if this rank has no error and another has one."""
        own_failure = None if error is None else f"{type(error).__name__}: {error}"
        outcomes: list[Any] = [None] * self.size
        with self._on_own_device():
            dist.all_gather_object(outcomes, (value, own_failure), self.group)
        for rank, (_, failure) in enumerate(outcomes):
            if failure and error is None:
                raise RuntimeError(f"Rank {rank} of the group failed, so this one stops too. {failure}")
        return [value for value, _ in outcomes]

    def _on_own_device(self) -> AbstractContextManager[object]:
        """NCCL sends objects through the current GPU, which is the first one on every rank unless the user set it."""
        return nullcontext() if self.gpu is None else torch.cuda.device(self.gpu)

    def made_alike(self, make: Callable[[], T], identity: Callable[[T], Mapping[str, object]]) -> T:
        """`make()`, if it works on every rank and all results agree in each entry of `identity`."""
        made: list[T] = []

        def attempt() -> tuple[Mapping[str, object], str]:
            made.append(make())
            return identity(made[0]), socket.gethostname()

        identities, hosts = zip(*self.gather(attempt))
        host.note_ranks_here(hosts.count(hosts[self.rank]))
        for rank, other in enumerate(identities):
            for what, value in other.items():
                if value != identities[0][what]:
                    raise _different(what, f"ranks 0 and {rank}")
        return made[0]

    def add_up(
        self, work: Callable[[], float | None], sums: Sequence[Tensor], what: str, same: Sequence[Tensor]
    ) -> float:
        """Run `work`, which fills `sums` and may return a count. Add up the sums in place, and return all counts' sum.

        One collective carries those, whether any rank has failed, and whether the tensors in `same` differ.
        """
        count = 0.0
        error = None
        try:
            count = work() or 0.0
        except Exception as raised:
            error = raised
        with levels.outside_transforms(), torch.no_grad():
            number = checksum(same)
            digits = [number // _BASE**i % _BASE for i in range(_DIGITS)]
            status = [error is not None, count, *digits, *(digit**2 for digit in digits)]
            failures, count, *moments = self._all_reduce(sums, status, [*sums, *same][0].device)
        if failures:
            self.exchange(None, error)
        if error is not None:
            raise error
        # The ranks' digits are all equal just if their variance is zero.
        if any(total**2 != self.size * squares for total, squares in zip(moments[:_DIGITS], moments[_DIGITS:])):
            raise _different(what, "ranks")
        return count

    def _all_reduce(self, tensors: Sequence[Tensor], numbers: Sequence[float], device: torch.device) -> list[float]:
        """Add up the tensors in place, and return the sums of the numbers."""
        is_wide = not tensors or any(t.dtype == torch.float64 for t in tensors)
        tail = torch.tensor(numbers, dtype=widest_float(device) if is_wide else torch.float32, device=device)
        packed = torch.cat([*(t.reshape(-1).to(tail) for t in tensors), tail])
        dist.all_reduce(packed, group=self.group)
        *parts, tail = packed.split([*(t.numel() for t in tensors), len(tail)])
        for tensor, part in zip(tensors, parts):
            tensor.copy_(part.view(tensor.shape))
        return tail.tolist()


def _different(what: str, where: str) -> ValueError:
    return ValueError(
        f"{what} differ between {where} of the group. Only the data may: seed all ranks alike, or "
        f"torch.distributed.broadcast them from one."
    )
