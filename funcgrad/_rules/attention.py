"""Fused attention has no second derivative and no vmap rule."""

import torch.nn.functional as F
from torch import Tensor

from funcgrad._primitives.attention import attention
from funcgrad._rules import scope
from funcgrad._rules.operands import Result
from funcgrad._rules.registry import rule


@rule(F.scaled_dot_product_attention)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Result:
    # Nested tensors have kernels of their own.
    if query.is_nested:
        return NotImplemented
    if scope.is_within(scope.WITHOUT_DROPOUT):
        dropout_p = 0.0
    return attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
