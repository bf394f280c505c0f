"""Channels-last memory, which `vmap` cannot ask for or give. It changes no value, so the request is dropped."""

import torch
from torch import Tensor

from funcgrad._rules.operands import Result
from funcgrad._rules.registry import rule
from funcgrad._rules.scope import TorchFunction
from funcgrad._torch import levels

_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)


@rule(Tensor.contiguous, Tensor.is_contiguous, Tensor.to, takes_function=True)
@rule(Tensor.half, Tensor.bfloat16, Tensor.float, Tensor.double, takes_function=True)
@rule(Tensor.cfloat, Tensor.cdouble, takes_function=True)  # type: ignore[attr-defined]
def _in_plain_order(func: TorchFunction, tensor: Tensor, /, *args: object, **kwargs: object) -> Result | bool:
    formats = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.memory_format)]
    if not formats or formats[0] not in _CHANNELS_LAST or "vmap" not in levels.transforms():
        return NotImplemented
    if func is Tensor.is_contiguous:
        return False if levels.is_batched(tensor) else NotImplemented
    others = [value for value in args if value is not formats[0]]
    return func(tensor, *others, **{**kwargs, "memory_format": torch.contiguous_format})
