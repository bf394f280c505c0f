"""How much is computed at once, on a CPU and on an accelerator. These sizes affect only speed and memory.

A CPU is fastest when its temporaries stay in the cache. An accelerator is fastest with few, large kernel launches.
"""

import math
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

T = TypeVar("T")


@dataclass(frozen=True)
class PerDevice(Generic[T]):
    cpu: T
    accelerator: T

    def on(self, device: torch.device) -> T:
        return self.cpu if device.type == "cpu" else self.accelerator


SAMPLE_CHUNK_BYTES = PerDevice[float](2 << 30, math.inf)
"""The most memory for a chunk of samples, in a call that needs the host's memory for other things too."""

PRODUCT_CHUNK_BYTES = PerDevice[float](512 << 20, math.inf)
"""The most memory for a chunk of vectors in a curvature product. More at once are no faster on a CPU."""

PULLBACK_BYTES = PerDevice[float](512 << 20, math.inf)
"""The most memory for the cotangents that are pulled back at once. More are no faster on a CPU."""

FACTOR_PIECE_BYTES = PerDevice(2 << 20, 256 << 20)
"""The size of a temporary while factors are multiplied out."""

GRADIENT_PIECE_BYTES = PerDevice(4 << 20, 512 << 20)
"""The size of the temporaries while one parameter's per-sample gradients are reduced."""

EIGENBASIS_PIECE_BYTES = PerDevice(32 << 20, 512 << 20)
"""The size of the temporaries while per-sample gradients are rotated into an eigenbasis."""

KEPT_GRADIENT_BYTES = PerDevice(32 << 20, 512 << 20)
"""How much of the per-sample gradients may stay materialised between their norms and their weighted sum.

On an accelerator, so may as many bytes as the factors take.
"""

SMALL_GRADIENT_BYTES = PerDevice(256 << 10, 2 << 20)
"""Per-sample gradients and factors up to this size take less time to move than a few kernel launches do."""

COLLECTIVE_BLOCK_BYTES = PerDevice(16 << 20, 256 << 20)
"""The most that one collective carries of a sharded parameter. Each rank reserves a buffer of this size."""

SKETCH_ENTRIES = PerDevice(1 << 18, 1 << 23)
"""How many entries of a parameter are hashed at once."""

SOLVER_COLUMNS = PerDevice(1 << 14, 1 << 22)
"""How many entries of each vector a solver reduces at once. Their sum in float32 must still be accurate."""

MEMORY_TRAFFIC_COST = PerDevice(40, 80)
"""Writing an entry to memory and reading it back takes about as long as this many float32 multiplications."""

ATTENTION_QUERIES = PerDevice(64, 512)
"""How many queries a block of attention has."""

ATTENTION_SCORES = PerDevice(1 << 17, 1 << 24)
"""A block of attention takes as many heads as keep it within this number of scores, and at least one."""

FLEX_QUERIES = PerDevice(128, 512)
FLEX_SCORES = PerDevice(1 << 19, 1 << 24)
"""The same for `flex_attention`. On a CPU its blocks are larger, since each runs the mods under vmap."""

RECURRENCE_STEP_ENTRIES = PerDevice(1 << 13, 1 << 21)
"""A step of a linear recurrence over this many entries outweighs the cost of calling it."""

SMALL_STEP_BYTES = PerDevice(32 << 10, 16 << 20)
"""A program's step with a smaller result costs less than its call, so several vectors share each call."""
