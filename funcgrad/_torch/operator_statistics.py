"""Collect statistics on the operators that a forward pass dispatches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcgrad._torch import calls, operators

_COPIES = ("clone", "detach", "empty_like")
_CONVOLUTIONS = ("convolution", "_cudnn_rnn", "mkldnn_rnn")


class OperatorStatistics(operators.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()
        """The dtypes of the results, other than views and copies."""
        self.has_convolutions = False
        """Recurrent layers count too."""
        self.result_bytes = 0
        self.attention_bytes = 0
        """The size of the score matrices that fused attention does not materialise, in float32 or wider."""

    def on_dispatch(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with calls.disable_torch_function():
            result = func(*args, **kwargs)
            facts = operators.facts(func)
            first = result[0] if isinstance(result, tuple) and result else result
            if facts.is_view or facts.short in _COPIES or not isinstance(first, Tensor):
                return result
            self.dtypes.add(first.dtype)
            self.has_convolutions |= any(name in facts.short for name in _CONVOLUTIONS)
            self.result_bytes += first.numel() * first.element_size()
            if facts.short.startswith("_scaled_dot_product"):
                query, key = args[:2]
                self.attention_bytes += query.numel() // query.size(-1) * key.size(-2) * max(query.element_size(), 4)
            return result
