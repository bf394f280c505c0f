"""Python functions of torch's that leave an argument out when they dispatch to a mode.

Under a mode, `l1_loss(weight=...)` would be the unweighted loss. These functions therefore run their own body, and the
mode sees the calls inside. A test reads the installed torch's source, and fails if there are others.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._rules import registry
from funcgrad._rules.scope import TorchFunction
from funcgrad._torch import calls

DROP_ARGUMENTS: tuple[TorchFunction, ...] = (F.l1_loss, torch.chain_matmul, Tensor.dim_order)


def _with_all_arguments(func: TorchFunction, original: TorchFunction, /, *args: object, **kwargs: object) -> object:
    result = registry.dispatch(func, args, kwargs)
    if result is not NotImplemented:
        return result
    return calls.redispatch(original, (), args, kwargs)


for _func in DROP_ARGUMENTS:
    registry.redirects(_func)(functools.partial(_with_all_arguments, _func))
