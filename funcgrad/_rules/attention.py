"""Fused attention has no second derivative and no vmap rule."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from funcgrad._primitives.attention import attention
from funcgrad._rules import scope
from funcgrad._rules.operands import Result
from funcgrad._rules.registry import rule
from funcgrad._torch import calls


@rule(F.scaled_dot_product_attention)
def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Result:
    # Nested tensors have kernels of their own.
    if query.is_nested:
        return NotImplemented
    if scope.is_within(scope.WITHOUT_DROPOUT):
        if len(args) > 1:
            args = args[0], 0.0, *args[2:]
        else:
            kwargs["dropout_p"] = 0.0
    return attention(query, key, value, *args, **kwargs)


@rule(calls.mask_is_left_aligned)
def _no_nested_fast_path(source: Tensor, mask: Tensor) -> bool:
    """`nn.TransformerEncoder` reads the padding mask to choose an inference path, which it never takes under a mode."""
    return False
