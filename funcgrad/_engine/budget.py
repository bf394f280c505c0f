"""How many samples or vectors fit in one chunk."""

import functools
import math
from dataclasses import dataclass, replace

import torch

from funcgrad._runtime import tuning
from funcgrad._runtime.memory import ALWAYS_FITS, free_bytes

# A GPU that runs out of its own memory raises, and the chunk shrinks. The host would swap, or kill the process.
SHARE_OF_OWN_MEMORY = 0.9
SHARE_OF_HOST_MEMORY = 1 / 3
# For a device that does not say what is free. If that is too much, running out of memory shrinks the chunk.
_UNKNOWN = 2 << 30


@dataclass
class Budget:
    """An item is taken to cost `fixed` bytes, plus `factor` times what its forward pass produces."""

    device: torch.device
    fixed: int
    factor: int
    is_automatic: bool
    cap: float = math.inf
    most_items: float = math.inf
    """Lowered when memory runs out, so that chunks do not grow back."""
    splits_cotangents: bool = True
    """Whether an attempt may pull back fewer cotangents than its plan asks for."""

    @functools.cached_property
    def total(self) -> float:
        free = free_bytes(self.device)
        share = SHARE_OF_OWN_MEMORY if self.device.type in ("cuda", "xpu") else SHARE_OF_HOST_MEMORY
        return min(self.cap, share * free if math.isfinite(free) else _UNKNOWN)

    def for_rerun(self) -> "Budget":
        """For a chunk that has to run again as it did: neither its items nor its cotangents are split."""
        return replace(self, is_automatic=False, splits_cotangents=False)

    def limit_items(self, count: int) -> int:
        """Keep all later chunks to this many items, but at least one. It returns the limit."""
        self.most_items = limit = max(1, count)
        return limit

    def allows(self, items: int, produced: int) -> bool:
        """Whether this many items fit, if the forward pass produces this many bytes for each."""
        size = items * (self.fixed + self.factor * produced)
        # The system is asked only about a large chunk, as the answer takes longer than a small one does.
        return items == 1 or not self.is_automatic or size <= ALWAYS_FITS or size <= self.total

    def items(self, produced: int) -> int:
        """How many items fit, if the forward pass produces this many bytes for each."""
        cost = max(1, self.fixed + self.factor * produced)
        return max(1, int(min(self.most_items, self.total // cost)))

    def pullbacks(self, wanted: int, size: int) -> int:
        """How many of the wanted pullbacks fit at once, if each takes this many bytes."""
        if wanted * size <= ALWAYS_FITS:
            return wanted
        room = min(self.total, tuning.PULLBACK_BYTES.on(self.device))
        return max(1, min(wanted, int(room // size)))
