"""The sizes of tensors: their norms, and how their shapes compare."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from funcgrad._runtime.devices import widest_float


def norms_of(tensors: Iterable[Tensor]) -> list[float]:
    """The norm of each tensor, with a single device synchronisation."""
    norms = []
    for tensor in tensors:
        real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        norms.append(torch.linalg.vector_norm(real.detach(), dtype=widest_float(real.device)))
    return torch.stack([norm.to(norms[0]) for norm in norms]).tolist() if norms else []


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether broadcasting the two gives the target."""
    if shape == target:
        return True
    return len(shape) <= len(target) and all(size in (1, full) for size, full in zip(shape[::-1], target[::-1]))
