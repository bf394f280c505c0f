"""Copies of tensors that outlast their originals: in memory up to a limit, and beyond it in temporary files."""

import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 64


def raw_bytes(tensor: Tensor) -> Any:
    """The values in row-major order, as a NumPy array of bytes."""
    flat = tensor.detach().cpu().resolve_conj().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()


class Spool:
    def __init__(self, in_memory: float) -> None:
        self.room = in_memory

    def keep(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copies without a graph. Only dense tensors on the CPU move to a file."""
        movable = [t for t in tensors if t.device.type == "cpu" and t.layout == torch.strided and t.numel()]
        self.room -= sum(t.nbytes for t in movable)
        moved = dict(zip(map(id, movable), mapped(movable))) if self.room < 0 and movable else {}
        copies = [moved[id(t)] if id(t) in moved else t.detach().clone() for t in tensors]
        return [copy.requires_grad_(t.requires_grad) for copy, t in zip(copies, tensors)]


def mapped(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies on the CPU that are read from a file on demand. The file has no name, and goes when they do."""
    with tempfile.NamedTemporaryFile() as file:
        offsets = []
        for tensor in tensors:
            file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
            offsets.append(file.tell())
            file.write(raw_bytes(tensor))
        file.flush()
        whole = torch.from_file(file.name, shared=False, size=file.tell(), dtype=torch.uint8, device="cpu")
    return [whole[at : at + t.nbytes].view(t.dtype).view(t.shape) for at, t in zip(offsets, tensors)]
