"""BatchNorm in training mode ties the samples of a batch together."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from funcgrad._errors import TransformError
from funcgrad._rules import scope


def refusing_batch_statistics(model: nn.Module, consequence: str) -> dict[Any, tuple[scope.Rule, ...]]:
    """Scope rules that refuse a call that normalises across samples. Scripted layers are refused at once."""
    message = (
        f"BatchNorm in training mode, or without running statistics, mixes the samples of a batch, so {consequence}. "
        f"Call model.eval(), or replace it with GroupNorm or LayerNorm."
    )
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and "BatchNorm" in module.original_name and module.training:
            raise TransformError(f"{message}\nThis is in module {name!r} ({module.original_name}).")

    def refuse(*args: Any, **kwargs: Any) -> Any:
        if args[5] if len(args) > 5 else kwargs.get("training"):
            raise TransformError(message)
        return NotImplemented

    return scope.with_rules({F.batch_norm: refuse, torch.batch_norm: refuse})
