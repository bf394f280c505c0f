"""Channels-last memory, which `vmap` cannot ask for or give. It changes no value, so the request is dropped."""

import functools
from typing import Any

import torch
from torch import Tensor

from funcgrad._rules.registry import rule
from funcgrad._torch import levels

_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)


def _in_plain_order(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("memory_format") not in _CHANNELS_LAST or not (args and levels.is_batched(args[0])):
        return NotImplemented
    return func is not Tensor.is_contiguous and func(*args, **{**kwargs, "memory_format": torch.contiguous_format})


for _func in (Tensor.contiguous, Tensor.to, Tensor.is_contiguous):
    rule(_func)(functools.partial(_in_plain_order, _func))
