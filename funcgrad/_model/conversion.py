"""Forward passes that convert or parametrise a module. Stock torch does so by writes that transforms refuse."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from funcgrad._rules import scope
from funcgrad._rules.registry import redirects
from funcgrad._torch import calls, modules


@redirects(modules.set_original)
def set_original(original: Callable[[Tensor, Tensor], None], /, dest: Tensor, src: Tensor) -> None:
    """`register_parametrization` sets a parameter to itself with `set_`, which has no forward-mode rule."""
    if dest is not src:
        original(dest, src)


@redirects(modules.convert)
def convert(
    original: Callable[..., nn.Module], /, module: nn.Module, fn: Callable[[Tensor], Tensor], recurse: bool = True
) -> nn.Module:
    """A conversion that changes nothing is skipped. Inside a call, any other is a differentiable cast."""
    tables = modules.tensor_tables(module.modules() if recurse else [module])
    with calls.disable_torch_function(), torch.no_grad():
        changing = [(table, name) for table in tables for name, t in table.items() if t is not None and fn(t) is not t]
    if not changing:
        return module
    now = scope.current()
    if not now.substitutes:
        return original(module, fn, recurse)
    for table, name in changing:
        # Plain torch converts in place, so the reference has to run on copies.
        for observer in now.observers:
            observer.writes(table[name])
        table[name] = fn(table[name])
    return module
