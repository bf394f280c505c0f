"""Plain dropout draws its mask in memory order, and dropout under a transform in index order.

A replay, or a fallback, would then see another mask than the first pass did, so transforms follow plain torch here.
"""

from typing import Any

import torch
from torch import Tensor

from funcgrad._rules.registry import rule
from funcgrad._torch import levels


@rule(torch.dropout)
def _dropout(input: Tensor, p: float, train: bool) -> Any:
    if not (train and levels.depth()) or input.is_contiguous() or levels.is_batched(input):
        return NotImplemented
    strides = torch.empty_like(input).stride()
    order = sorted(range(input.ndim), key=lambda axis: -strides[axis])
    return torch.dropout(input.permute(order).contiguous(), p, train).movedim(tuple(range(input.ndim)), order)
