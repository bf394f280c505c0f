"""Large temporaries on the host, of which only a few are in use at once."""

import math
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from funcgrad._runtime.memory import release_free_pages
from funcgrad._torch.saved import has_aliases

_SMALLEST_KEPT = 1 << 20
_MOST_KEPT = 6
_MOST_OVERSIZE = 4


class BufferPool:
    """Hands out the same memory again once no tensor uses it, as an accelerator's own allocator does.

    `malloc` would put activations into each freed block, so that the process grew by the whole model in one pass.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.buffers: deque[Tensor] = deque(maxlen=_MOST_KEPT)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if self.device.type != "cpu" or size < _SMALLEST_KEPT:
            return torch.empty(shape, dtype=dtype, device=self.device)
        release_free_pages()
        free = [buffer for buffer in self.buffers if not has_aliases(buffer)]
        buffer = min((own for own in free if size <= len(own) <= _MOST_OVERSIZE * size), key=len, default=None)
        if buffer is None:
            self.buffers = deque(filter(has_aliases, self.buffers), _MOST_KEPT)
            free.clear()
            buffer = torch.empty(size, dtype=torch.uint8, device=self.device)
            self.buffers.append(buffer)
        return buffer[:size].view(dtype).view(shape)

    def clear(self) -> None:
        self.buffers.clear()
