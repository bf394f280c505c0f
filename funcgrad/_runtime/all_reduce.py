"""Sum results over the ranks of a group, and raise on every rank if one has failed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from funcgrad._runtime.ranks import Ranks


@dataclass
class SummedCount:
    value: float = 0


@contextmanager
def all_reduce_on_exit(
    ranks: Ranks | None, sums: Sequence[Tensor], what: str, same: Sequence[Tensor]
) -> Iterator[SummedCount]:
    """At the end, `sums` and the count are added up over the ranks. If one rank has failed, all raise.

    They also raise if the tensors in `same`, which the message calls `what`, differ between ranks.
    """
    count = SummedCount()
    if ranks is None:
        yield count
        return
    failures = []
    try:
        yield count
    except Exception as error:
        failures.append(error)

    def outcome() -> float:
        if failures:
            raise failures.pop()
        return count.value

    count.value = ranks.add_up(outcome, sums, what, same)
