"""The processes of a `torch.distributed` group: they add up results, and fail together.

Two rules keep a rank from waiting for one that has failed. Every call runs inside `fail_together`, where a rank that
raises tells the others. And every collective directly follows a `barrier`, where they hear of it.
"""

import functools
import inspect
import socket
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, ParamSpec, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from funcgrad._runtime import host
from funcgrad._runtime.devices import widest_float
from funcgrad._torch import levels
from funcgrad._torch.lazy import LazyTensor

P = ParamSpec("P")
T = TypeVar("T")

FAILED = -1
"""What a rank that has failed posts, in place of the number of its next step."""

CALLS = "The calls or their arguments"
_WORDS_PER_BLOCK = 1 << 20

Group: TypeAlias = "dist.ProcessGroup | None"
"""In quotes, since some builds of torch have no process groups."""

_has_stopped: dict["dist.ProcessGroup", bool] = {}
"""For each group with a call in progress, whether its ranks have agreed to raise."""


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
    """A process group, seen from a rank whose collectives run on `device`."""

    def __init__(self, group: "dist.ProcessGroup", device: torch.device) -> None:
        self.group = group
        self.device = device
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)
        with levels.outside_transforms(), levels.outside_inference_mode():
            self._extremes = torch.empty(2, dtype=torch.int64, device=device)

    @staticmethod
    def of(group: Group, model: object) -> "Ranks | None":
        """For the arguments of a call, which need not have been checked yet."""
        if group is None:
            return None
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                f"group is {group!r}. Pass a process group that this rank belongs to, such as "
                f"torch.distributed.group.WORLD after init_process_group()."
            )
        params = model.parameters() if isinstance(model, nn.Module) else ()
        return Ranks(group, next((p.device for p in params if not (p.is_cpu or p.is_meta)), torch.device("cpu")))

    def barrier(self, *next_step: object, what: str = CALLS) -> None:
        """Wait for all ranks. It raises if one has failed, or describes its next step otherwise than this one."""
        self.require_running()
        with levels.outside_transforms():
            self.meet(zlib.crc32(repr(next_step).encode()), what)

    def require_running(self) -> None:
        if _has_stopped.get(self.group):
            raise RuntimeError("A rank of the group has failed, so this call cannot go on.")

    def meet(self, number: int, what: str = CALLS, error: Exception | None = None) -> None:
        """Post the number of this rank's next step, or `FAILED` with its error."""
        self.require_agreement(*self.extremes(number, number, self.group), what, error)

    def extremes(self, least: int, greatest: int, group: "dist.ProcessGroup") -> tuple[int, int]:
        """Over the ranks of a group. It allocates nothing, so a rank that is out of memory can take part."""
        self._extremes[0].fill_(-least)
        self._extremes[1].fill_(greatest)
        dist.all_reduce(self._extremes, dist.ReduceOp.MAX, group)
        negated, greatest = self._extremes.tolist()
        return -negated, greatest

    def require_agreement(self, least: int, greatest: int, what: str = CALLS, error: Exception | None = None) -> None:
        """Given the extremes of what all ranks have posted, it raises on those without an error of their own."""
        if least == greatest != FAILED:
            return
        if self.group in _has_stopped:
            _has_stopped[self.group] = True
        if least != FAILED:
            raise _different(what, "ranks")
        failures = self._all_gather(None if error is None else f"{type(error).__name__}: {error}")
        if error is None:
            rank = next(rank for rank, failure in enumerate(failures) if failure)
            raise RuntimeError(f"Rank {rank} of the group failed, so this one stops too. {failures[rank]}")

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        self.barrier("gather")
        return self._all_gather(value)

    def _all_gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        # NCCL sends objects through the current GPU, which is the first one on every rank unless the user set it.
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            dist.all_gather_object(values, value, self.group)
        return values

    def require_alike(self, identity: Mapping[str, object]) -> None:
        """All ranks must have equal values, each keyed by its description in the error message."""
        identities, hosts = zip(*self.gather((identity, socket.gethostname())))
        host.note_ranks_here(hosts.count(hosts[self.rank]))
        for rank, other in enumerate(identities):
            for what, value in other.items():
                if value != identities[0].get(what):
                    raise _different(what, f"ranks 0 and {rank}")

    def add_up(
        self, sums: Sequence[Tensor], count: float = 0, *, same: Sequence[Tensor] = (), what: str = CALLS
    ) -> float:
        """Add up the sums in place, in one collective, and return the sum of the counts.

        It raises if the tensors in `same`, which the message calls `what`, differ between ranks.
        """
        with levels.outside_transforms(), torch.no_grad():
            is_wide = not sums or any(t.dtype == torch.float64 for t in sums)
            dtype = widest_float(self.device) if is_wide else torch.float32
            tail = torch.tensor([count], dtype=dtype, device=self.device)
            packed = torch.cat([*(t.reshape(-1).to(tail) for t in sums), tail])
            self.barrier("add up", len(packed), dtype, checksum(same), what=what)
            dist.all_reduce(packed, group=self.group)
            *parts, tail = packed.split([*(t.numel() for t in sums), 1])
            for total, part in zip(sums, parts):
                total.copy_(part.view(total.shape))
            return tail.item()


@contextmanager
def fail_together(ranks: Ranks | None) -> Iterator[None]:
    """Around all of a call: if one rank raises inside, all raise. Inside another such context, it does nothing."""
    if ranks is None or ranks.group in _has_stopped:
        yield
        return
    try:
        _has_stopped[ranks.group] = False
        yield
        ranks.barrier("return")
    except Exception as error:
        if not _has_stopped[ranks.group]:
            with levels.outside_transforms():
                ranks.meet(FAILED, error=error)
        raise
    finally:
        _has_stopped.pop(ranks.group, None)


def fails_together(ranks_of: Callable[[object], Ranks | None]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`fail_together` as a decorator, for a function whose first argument has the ranks."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        first = next(iter(inspect.signature(function).parameters))

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            with fail_together(ranks_of(args[0] if args else kwargs.get(first))):
                return function(*args, **kwargs)

        return call

    return decorate


def accepts_group(function: Callable[P, T]) -> Callable[P, T]:
    """The same for a function of a model that takes `group=`."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        model = args[0] if args else kwargs.get("model")
        with fail_together(Ranks.of(kwargs.get("group"), model)):  # type: ignore[arg-type]
            return function(*args, **kwargs)

    return call


def _different(what: str, where: str) -> ValueError:
    return ValueError(
        f"{what} differ between {where} of the group. Only the data may: make the same calls on all ranks, and seed "
        f"them alike or torch.distributed.broadcast tensors from one."
    )
