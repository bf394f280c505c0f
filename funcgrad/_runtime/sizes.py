"""The norms of several tensors, read by the host in one wait."""

from collections.abc import Iterable

import torch
from torch import Tensor

from funcgrad._runtime.devices import widest_float


def norms_of(tensors: Iterable[Tensor]) -> list[float]:
    norms = []
    for tensor in tensors:
        real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        norms.append(torch.linalg.vector_norm(real.detach(), dtype=widest_float(real.device)))
    return torch.stack([norm.to(norms[0]) for norm in norms]).tolist() if norms else []
