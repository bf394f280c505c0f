"""Wrappers that change how a module runs, and not what it computes."""

import functools
from collections.abc import Callable

from torch import nn

from funcgrad._rules import scope
from funcgrad._rules.registry import redirects
from funcgrad._torch import compiled, redirect
from funcgrad._trees import tree


def _replicated(
    original: Callable[..., object],
    /,
    wrapper: nn.DataParallel[nn.Module] | nn.parallel.DistributedDataParallel,
    *args: object,
    **kwargs: object,
) -> object:
    """On a funcgrad call's stand-ins, replicas and gradient buckets would wait for a backward that never comes."""
    if not scope.current().substitutes:
        return original(wrapper, *args, **kwargs)
    if wrapper.device_ids:
        device = next(wrapper.module.parameters()).device
        args, kwargs = tree.map_tensors(lambda t: t.to(device), (args, kwargs))
    return wrapper.module(*args, **kwargs)


for _wrapper in (nn.DataParallel, nn.parallel.DistributedDataParallel):
    redirects(functools.partial(redirect.of_function, _wrapper.forward))(_replicated)  # type: ignore[arg-type]


@redirects(lambda: (switch := compiled.eager_switch()) and redirect.of_function(switch))
def _stay_eager(original: Callable[..., object], /, *args: object, **kwargs: object) -> None:
    """Compiled code has no second derivative, and no rule reaches inside it."""
    return compiled.stay_eager()
