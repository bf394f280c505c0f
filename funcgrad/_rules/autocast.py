"""Autocast, which sees a call only after `vmap` or a rule has split it up, and then gives the parts other dtypes."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._rules.operands import Result
from funcgrad._rules.registry import built_in, rule
from funcgrad._rules.scope import Rule
from funcgrad._runtime import autocast
from funcgrad._runtime.devices import wide_dtype
from funcgrad._torch import calls, levels
from funcgrad._trees import tree


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(wide_dtype(tensor.dtype)) if tensor.is_floating_point() else tensor


def autocast_as(operator: str) -> Callable[[Rule], Rule]:
    """Give a formula the precision that autocast gives the aten operator that it replaces.

    That is float32 if the operator is on the device's list, and else that of its arguments. The lists differ: CUDA's
    has `layer_norm`, and the CPU's does not.
    """

    def decorate(formula: Rule) -> Rule:
        @functools.wraps(formula)
        def run(input: Tensor, *args: object, **kwargs: object) -> object:
            if not autocast.is_on(input.device):
                return formula(input, *args, **kwargs)
            if calls.is_on_autocast_list(operator, input.device.type):
                input, args, kwargs = tree.map_tensors(_widened, (input, args, kwargs))
            with autocast.without_autocast(input.device):
                return formula(input, *args, **kwargs)

        return run

    return decorate


@rule(
    *(F.linear, torch.addmm, torch.baddbmm, torch.prelu, Tensor.prelu, Tensor.addmm, Tensor.baddbmm),
    *(torch.matmul, torch.mm, Tensor.matmul, Tensor.mm),
    *(F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
    takes_function=True,
)
def _in_low_precision(func: Callable[..., Tensor], /, *args: object, **kwargs: object) -> Result:
    """Under vmap a float32 bias would promote the result. In forward mode, the rules for frozen weights come next."""
    if not (levels.depth() and args and isinstance(args[0], Tensor) and autocast.is_on(device := args[0].device)):
        return NotImplemented
    if not {"vmap", "jvp"} & set(levels.transforms()) or "out" in kwargs:
        return NotImplemented
    args, kwargs = tree.map_tensors(autocast.cast_for_matmul, (args, kwargs))
    with autocast.without_autocast(device):
        return built_in(func, *args, **kwargs)
