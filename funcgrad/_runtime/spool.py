"""Copies of tensors that outlast their originals: in memory up to a limit, and beyond it in temporary files."""

import mmap
import os
import sys
import tempfile
from collections.abc import Sequence
from typing import IO

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ALIGNMENT = 64
_CAN_DELETE_MAPPED_FILES = sys.platform != "win32"


def raw_bytes(tensor: Tensor) -> NDArray[np.uint8]:
    """The values in row-major order."""
    flat = tensor.detach().cpu().resolve_conj().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()


class Spool:
    """Keeps the first `in_memory` bytes in memory."""

    def __init__(self, in_memory: float) -> None:
        self.room = in_memory

    def keep(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copies without a graph. Only dense tensors on the CPU move to a file."""
        movable = [t for t in tensors if t.device.type == "cpu" and t.layout == torch.strided and t.numel()]
        self.room -= sum(t.nbytes for t in movable)
        moved = {}
        if movable and self.room < 0:
            moved = dict(zip(map(id, movable), mapped(movable)))
        copies = [moved[id(t)] if id(t) in moved else t.detach().clone() for t in tensors]
        return [copy.requires_grad_(t.requires_grad) for copy, t in zip(copies, tensors)]


def mapped(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies on the CPU that are read from a temporary file on demand. The file goes when they do."""
    if _CAN_DELETE_MAPPED_FILES:
        # Torch maps a file by its name and then closes it. Python's map would use up a descriptor for each batch.
        descriptor, path = tempfile.mkstemp()
        try:
            with open(descriptor, "wb") as file:
                offsets = _write(file, tensors)
            whole = torch.from_file(path, shared=False, size=os.path.getsize(path), dtype=torch.uint8, device="cpu")
        finally:
            os.unlink(path)
    else:
        # Windows deletes this file when its last handle is closed, and the map holds one.
        with tempfile.TemporaryFile() as unnamed:
            offsets = _write(unnamed, tensors)
            whole = torch.frombuffer(mmap.mmap(unnamed.fileno(), 0, access=mmap.ACCESS_COPY), dtype=torch.uint8)
    return [whole[at : at + t.nbytes].view(t.dtype).view(t.shape) for at, t in zip(offsets, tensors)]


def _write(file: IO[bytes], tensors: Sequence[Tensor]) -> list[int]:
    """Write the values, and return where each tensor starts. Padding comes first, as an empty file cannot be mapped."""
    offsets = []
    for tensor in tensors:
        file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
        offsets.append(file.tell())
        file.write(raw_bytes(tensor).data)
    file.flush()
    return offsets
