"""How much memory is free, and memory that is cheap to touch for the first time."""

import ctypes
import functools
import math
import mmap
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from funcgrad._runtime import host
from funcgrad._torch import dispatch_modes

ALWAYS_FITS = 64 << 20
"""Work up to this size starts without a query of free memory, which would cost more than a small job."""

_HUGE_PAGE = 2 << 20
_TRIM_AFTER = 48 << 20
_STATM = Path("/proc/self/statm")


def _reported_free_bytes(device: torch.device) -> int | None:
    if device.type == "cpu":
        return host.free_bytes()
    if device.type == "mps":
        # Its memory is the host's.
        return min(host.free_bytes(), torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    if device.type not in ("cuda", "xpu"):
        return None
    backend = torch.get_device_module(device)
    try:
        free, total = backend.mem_get_info(device)
    except RuntimeError:
        # Some Intel drivers cannot tell.
        return None
    allocated = backend.memory_allocated(device)
    cached = backend.memory_reserved(device) - allocated
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        total = int(total * torch.cuda.get_per_process_memory_fraction(index))
        cached = max(0, cached - _in_private_pools(device))
    return min(free + cached, total - allocated)


def _in_private_pools(device: torch.device) -> int:
    """The bytes that serve only a CUDA graph, or another pool of the user's."""
    pools = torch.cuda.memory_stats_as_nested_dict(device).get("reserved_bytes_by_private_pools", {})
    return sum(pool["all"]["current"] for pool in pools.values())


def free_bytes(device: torch.device) -> int:
    """What can still be allocated on the device. Where it does not say, the host's free memory serves as a guess."""
    free = _reported_free_bytes(device)
    return host.free_bytes() if free is None else max(free, 0)


class ResultTooLarge(MemoryError):
    """A result is too large to allocate. Unlike an out-of-memory error, a smaller chunk would not help."""


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, ResultTooLarge):
        return False
    is_from_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return is_from_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)


def require_memory(parts: Iterable[tuple[int, torch.device]], what: str, remedy: str) -> None:
    """Raise MemoryError if results of these sizes are known not to fit on their devices."""
    needs: Counter[torch.device] = Counter()
    for size, device in parts:
        needs[device] += size
    for device, size in needs.items():
        if size <= ALWAYS_FITS:
            continue
        free = _reported_free_bytes(device)
        if free is not None and size > free:
            raise ResultTooLarge(
                f"{what} need {size / 2**30:,.1f} GiB, but {device} has {free / 2**30:,.1f} GiB free. {remedy}"
            )


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if _STATM.exists() else None


class _Trimmer:
    """Hands the heap's free pages back to the system, each time the process has grown by `_TRIM_AFTER`.

    glibc seldom reuses the hole that an aligned block leaves between blocks that stay. Without this, checkpointed
    layers keep much of what they free resident.
    """

    floor = 0

    def __call__(self) -> None:
        trim = _malloc_trim()
        if trim is None:
            return
        resident = self.resident()
        if resident > self.floor + _TRIM_AFTER:
            trim(0)
            self.floor = self.resident()
        else:
            self.floor = min(self.floor, resident)

    def resident(self) -> int:
        return int(_STATM.read_bytes().split()[1]) * mmap.PAGESIZE


release_free_pages = _Trimmer()


def allocate(shape: Sequence[int], like: Tensor) -> Tensor:
    """An uninitialised contiguous tensor with the dtype and device of `like`.

    Filling a large fresh `torch.empty` is bound by page faults. NumPy asks the kernel for huge pages, which makes
    them 512 times fewer, but only whole aligned ones count. The slack is never touched, so it costs no memory.
    """
    size = math.prod(shape) * like.element_size()
    # A recording must see an allocation, or it would take NumPy's block for a constant.
    if like.device.type != "cpu" or size < _HUGE_PAGE or dispatch_modes.has_dispatch_mode():
        return torch.empty(shape, dtype=like.dtype, device=like.device)
    block = np.empty(size + 2 * _HUGE_PAGE, np.uint8)
    start = -block.ctypes.data % _HUGE_PAGE
    return torch.from_numpy(block[start : start + size]).view(like.dtype).view(shape)
