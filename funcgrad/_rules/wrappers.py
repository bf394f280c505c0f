"""Wrappers that change how a module runs, and not what it computes."""

from collections.abc import Callable

import torch
from torch import nn

from funcgrad._rules import scope
from funcgrad._rules.registry import once_imported, redirects
from funcgrad._torch import calls, compiled, redirect
from funcgrad._torch.probe import if_imported
from funcgrad._trees import tree


@redirects(nn.DataParallel.forward, nn.parallel.DistributedDataParallel.forward)
def _replicated(
    original: Callable[..., object],
    /,
    wrapper: nn.DataParallel[nn.Module] | nn.parallel.DistributedDataParallel,
    *args: object,
    **kwargs: object,
) -> object:
    """With a funcgrad call's substitute parameters, replicas and gradient buckets would wait forever for a backward."""
    if not scope.current().substitutes:
        return original(wrapper, *args, **kwargs)
    if wrapper.device_ids:
        device = next(wrapper.module.parameters()).device
        args, kwargs = tree.map_tensors(lambda t: t.to(device), (args, kwargs))
    return wrapper.module(*args, **kwargs)


@once_imported(compiled.EAGER_SWITCH, redirects)
def _stay_eager(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Compiled code has no second derivative, and no rule reaches inside it."""
    # Without the rules, as in verification, stock control flow needs the compiler.
    if not calls.has_own_mode() and compiled.is_called_by_control_flow():
        return original(*args, **kwargs)
    compiled.stay_eager()
    return None


@redirects(torch.compile)
def _compile(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """This call may be the first to import the compiler, whose switch could not be redirected until now."""
    result = original(*args, **kwargs)
    if switch := if_imported(compiled.EAGER_SWITCH):
        redirect.activate({redirect.of_function(switch): _stay_eager, **redirect.active()})
    return result
