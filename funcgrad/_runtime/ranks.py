"""The processes of a `torch.distributed` group: they add up results, and fail together."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from funcgrad._torch import levels

T = TypeVar("T")

# A checksum travels as small digits and their squares, whose sums are exact in float32 for thousands of ranks.
_DIGITS, _BASE = 6, 64
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksum(tensors: Iterable[Tensor]) -> int:
    """Equal for tensors with equal bits, and almost never otherwise."""
    total = 0
    for tensor in tensors:
        real = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
        bits = real.contiguous().view(-1).view(_INTEGERS[real.element_size()])
        # Residues tell a vector from most of its permutations, such as two unit vectors.
        for part in (bits, bits[::2], bits[::3], bits[::7], bits[: len(bits) // 2]):
            total = (total * 1_000_003 + int(part.sum()) + len(part)) % (2**61 - 1)
    return total


class Ranks:
    def __init__(self, group: Any) -> None:
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                f"group is {group!r}. Pass a process group that this rank belongs to, such as "
                f"torch.distributed.group.WORLD after init_process_group()."
            )
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)

    def gather(self, compute: Callable[[], T]) -> list[T]:
        """Every rank's `compute()`. If it raises on one, it raises on all."""
        try:
            value = compute()
        except Exception as error:
            self.exchange(None, error)
            raise
        return self.exchange(value, None)

    def exchange(self, value: Any, error: Exception | None) -> list[Any]:
        outcomes: list[Any] = [None] * self.size
        dist.all_gather_object(outcomes, (value, error and f"{type(error).__name__}: {error}"), self.group)
        for rank, (_, failure) in enumerate(outcomes):
            if failure and error is None:
                raise RuntimeError(f"Rank {rank} of the group failed, so this one stops too. {failure}")
        return [value for value, _ in outcomes]

    def made_alike(self, make: Callable[[], T], identity: Callable[[T], Any]) -> T:
        """`make()`, if it works on every rank and all results have the same parameters, as told by `identity`."""
        made: list[T] = []

        def attempt() -> Any:
            made.append(make())
            return identity(made[0])

        values = self.gather(attempt)
        if odd := [rank for rank, value in enumerate(values) if value != values[0]]:
            raise _different("The parameters", f"ranks 0 and {odd[0]}")
        return made[0]

    def add_up(
        self, work: Callable[[], float | None], sums: Sequence[Tensor], what: str, same: Sequence[Tensor]
    ) -> float:
        """Run `work`, which fills `sums` and may return a count. Add up the sums in place, and return all counts' sum.

        One collective carries those, whether any rank has failed, and whether the tensors in `same` differ.
        """
        count, error = 0.0, None
        try:
            count = work() or 0.0
        except Exception as raised:
            error = raised
        with levels.outside_transforms(), torch.no_grad():
            number, like = checksum(same), [*sums, *same]
            digits = [number // _BASE**i % _BASE for i in range(_DIGITS)]
            wide = torch.float64 if not sums or any(t.dtype == torch.float64 for t in sums) else torch.float32
            facts = [error is not None, count, *digits, *(digit**2 for digit in digits)]
            status = torch.tensor(facts, dtype=wide, device=like[0].device)
            packed = torch.cat([*(t.reshape(-1).to(status) for t in sums), status])
            dist.all_reduce(packed, group=self.group)
            *parts, status = packed.split([*(t.numel() for t in sums), len(status)])
            failed, count, *moments = status.tolist()
            for total, part in zip(sums, parts):
                total.copy_(part.view(total.shape))
        if failed:
            self.exchange(None, error)
        if error is not None:
            raise error
        if any(total**2 != self.size * squares for total, squares in zip(moments[:_DIGITS], moments[_DIGITS:])):
            raise _different(what, "ranks")
        return count


def _different(what: str, where: str) -> ValueError:
    return ValueError(
        f"{what} differ between {where} of the group. Only the data may: seed all ranks alike, or "
        f"torch.distributed.broadcast them from one."
    )
