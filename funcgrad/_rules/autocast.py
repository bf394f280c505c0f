"""Under `vmap`, these calls are split up before autocast sees them, and their float32 bias promotes the result."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._rules.registry import rule
from funcgrad._runtime import autocast
from funcgrad._torch import levels
from funcgrad._trees import tree


def _in_low_precision(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    device = (args[0] if args and isinstance(args[0], Tensor) else tree.tensors((args, kwargs))[0]).device
    if not (autocast.is_on(device) and "vmap" in levels.transforms()):
        return NotImplemented
    low = torch.get_autocast_dtype(device.type)
    args, kwargs = tree.map_tensors(
        lambda t: t.to(low) if t.is_floating_point() and t.dtype != torch.float64 else t, (args, kwargs)
    )
    return func(*args, **kwargs)


for _func in (
    *(F.linear, torch.addmm, torch.baddbmm, torch.prelu, Tensor.addmm, Tensor.baddbmm),
    *(F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
):
    rule(_func)(functools.partial(_in_low_precision, _func))
