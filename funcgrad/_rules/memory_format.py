"""Channels-last memory, which `vmap` cannot ask for or give. It changes no value, so the request is dropped."""

import functools

import torch
from torch import Tensor

from funcgrad._rules.operands import Result
from funcgrad._rules.registry import rule
from funcgrad._rules.scope import TorchFunction
from funcgrad._torch import levels

_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)


def _in_plain_order(func: TorchFunction, tensor: Tensor, /, *args: object, **kwargs: object) -> Result | bool:
    if kwargs.get("memory_format") not in _CHANNELS_LAST or not levels.is_batched(tensor):
        return NotImplemented
    if func is Tensor.is_contiguous:
        return False
    return func(tensor, *args, **{**kwargs, "memory_format": torch.contiguous_format})


for _func in (Tensor.contiguous, Tensor.to, Tensor.is_contiguous):
    rule(_func)(functools.partial(_in_plain_order, _func))
