"""How much memory is free, and memory that is cheap to touch for the first time."""

import ctypes
import functools
import math
import mmap
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

ALWAYS_FITS = 64 << 20
"""Work of this many bytes starts without asking the system, which would cost more than a small job."""

_HUGE_PAGE = 2 << 20
_TRIM_AFTER = 48 << 20
_STATM = Path("/proc/self/statm")
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def _field(path: Path, name: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(name) + 1])


def _free_on_host() -> float:
    try:
        free: float = _field(Path("/proc/meminfo"), "MemAvailable:") * 1024
    except (OSError, ValueError):
        try:
            free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        except (AttributeError, OSError, ValueError):
            free = math.inf
    for folder, limit, usage, cache in _CGROUPS:
        try:
            used = int(Path(folder, usage).read_text()) - _field(Path(folder, "memory.stat"), cache)
            free = min(free, int(Path(folder, limit).read_text()) - used)
        except (OSError, ValueError):
            continue
    return free


def free_bytes(device: torch.device) -> float:
    """What can still be allocated on the device; infinite where the system does not say."""
    if device.type == "cpu":
        return _free_on_host()
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return math.inf


def require_room(parts: Iterable[tuple[int, torch.device]], what: str, remedy: str) -> None:
    """Raise MemoryError unless results of these sizes fit on their devices."""
    needs: Counter[torch.device] = Counter()
    for size, device in parts:
        needs[device] += size
    for device, size in needs.items():
        if size > ALWAYS_FITS and size > (free := free_bytes(device)):
            raise MemoryError(
                f"{what} need {size / 2**30:,.1f} GiB, but {device} has {free / 2**30:,.1f} GiB free. {remedy}"
            )


@functools.cache
def _malloc_trim() -> Any:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if _STATM.exists() else None


class _Trimmer:
    """Hands the heap's free pages back to the system, each time the process has grown by `_TRIM_AFTER`.

    glibc seldom reuses the hole that an aligned block leaves between blocks that stay. Without this, checkpointed
    layers keep much of what they free resident.
    """

    floor = 0

    def __call__(self) -> None:
        if (trim := _malloc_trim()) is None:
            return
        if (resident := self.resident()) > self.floor + _TRIM_AFTER:
            trim(0)
            self.floor = self.resident()
        else:
            self.floor = min(self.floor, resident)

    def resident(self) -> int:
        return int(_STATM.read_bytes().split()[1]) * mmap.PAGESIZE


release_free_pages = _Trimmer()


def allocate(shape: Sequence[int], like: Tensor) -> Tensor:
    """An unset contiguous tensor with the dtype and device of `like`.

    Filling a large fresh `torch.empty` is bound by page faults. NumPy asks the kernel for huge pages, which makes
    them 512 times fewer, but only whole aligned ones count. The slack is never touched, so it costs no memory.
    """
    size = math.prod(shape) * like.element_size()
    if like.device.type != "cpu" or size < _HUGE_PAGE:
        return torch.empty(shape, dtype=like.dtype, device=like.device)
    block = np.empty(size + 2 * _HUGE_PAGE, np.uint8)
    start = -block.ctypes.data % _HUGE_PAGE
    return torch.from_numpy(block[start : start + size]).view(like.dtype).view(shape)
