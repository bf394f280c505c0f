"""Cut a range of samples or columns into chunks that fit in memory."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from funcgrad._runtime.memory import ALWAYS_FITS, free_bytes


class _Overflow(BaseException):
    """Abandons a chunk. It is no Exception, so that a model's own `except` lets it through."""


class Chunker:
    """Runs work in chunks of `chunk_size`, or for None in chunks sized by what the last one was seen to allocate.

    The work reports the bytes that one item's forward pass produces to `tally`. An item is taken to cost `factor`
    times that, plus `fixed`. A chunk that outgrows the budget is abandoned and tried again smaller.
    """

    def __init__(
        self,
        chunk_size: int | None,
        device: torch.device,
        *,
        first: int,
        factor: int,
        fixed: int,
        cap: float = math.inf,
    ) -> None:
        self.automatic = chunk_size is None
        self.size = first if chunk_size is None else int(chunk_size)
        self.device, self.factor, self.fixed, self.cap = device, factor, fixed, cap
        self.known_budget: float | None = None
        self.items = self.cost = 0

    def budget(self) -> float:
        if self.known_budget is None:
            self.known_budget = min(self.cap, free_bytes(self.device) / 3)
        return self.known_budget

    def tally(self, size: int) -> None:
        self.cost += size * self.factor
        if self.automatic and self.items > 1 and ALWAYS_FITS < self.items * self.cost > self.budget():
            raise _Overflow

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For work that is known to fit, since it has run before."""
        before, self.items = (self.items, self.cost), 0
        try:
            yield
        finally:
            self.items, self.cost = before

    def run(self, total: int, work: Callable[[int, int], None]) -> None:
        """Call `work(start, stop)` until `range(total)` is done."""
        start = 0
        while start < total:
            self.items, self.cost = min(self.size, total - start), self.fixed
            try:
                self.tally(0)
                work(start, start + self.items)
            except _Overflow:
                self.size = max(1, min(self.items, int(self.budget() // self.cost)) // 4)
                continue
            start += self.items
            if self.automatic and start < total:
                self.size = max(1, int(self.budget() // max(self.cost, 1)))
