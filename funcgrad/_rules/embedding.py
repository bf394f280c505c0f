"""Embeddings: the padding row is a constant, and gradients are dense."""

from typing import Any

import torch
from torch import Tensor

from funcgrad._errors import TransformError
from funcgrad._rules import scope
from funcgrad._rules.registry import rule
from funcgrad._torch import levels


@rule(torch.embedding_renorm_)
def _renorm(weight: Tensor, indices: Tensor, *args: Any, **kwargs: Any) -> Any:
    if levels.is_batched(indices) and not levels.is_batched(weight):
        raise TransformError(
            "An embedding with max_norm rewrites the rows that each sample uses, in a table that vmap shares between "
            "them. Set max_norm=None and renormalise the table after each optimiser step."
        )
    return NotImplemented


@rule(torch.embedding)
def _embedding(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Any:
    order, transforms = scope.current().order, levels.transforms()
    if order is None and not transforms:
        return NotImplemented
    if scale_grad_by_freq and levels.is_tracked(weight) and ((order or 0) > 1 or len(levels.derivatives()) > 1):
        raise TransformError(
            "An embedding with scale_grad_by_freq=True gives a gradient that is not the gradient of any loss, so it "
            "has no Hessian. Set scale_grad_by_freq=False."
        )
    # No transform supports sparse gradients.
    rows = torch.embedding(weight, indices, padding_idx, scale_grad_by_freq, False)
    if padding_idx >= 0 and "jvp" in transforms:
        # Stock forward mode gives the padding row a tangent.
        return torch.where((indices == padding_idx).unsqueeze(-1), rows.detach(), rows)
    return rows
