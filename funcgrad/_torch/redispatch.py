"""Run the body of a torch function that is written in Python, so that a mode sees the calls inside it.

Such a function starts by dispatching to the active mode. `torch.overrides.redispatch_function` skips that step.
A torch without it (2.11 and older) gets a copy of the function that sees no mode.
"""

import types
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar, cast

import torch

from funcgrad._torch.probe import optional

T = TypeVar("T")

_stock = optional("torch.overrides.redispatch_function")

_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


def redispatch(
    func: Callable[..., T], kinds: Sequence[type], args: Sequence[object], kwargs: Mapping[str, object]
) -> T:
    """Call `func` without dispatching to the mode again."""
    if _stock is not None:
        return _stock(func, kinds, args, kwargs)
    return _without_check(func)(*args, **kwargs)


def _no_override(*arguments: object) -> bool:
    return False


class _Torch:
    """Replaces `torch` for code that writes the check as `torch.overrides.has_torch_function_variadic`."""

    overrides = types.SimpleNamespace(**dict.fromkeys(_CHECKS, _no_override))

    def __getattr__(self, name: str) -> object:
        return getattr(torch, name)


class _Globals(dict[str, object]):
    """A live view of a module's names, in which no argument overrides torch functions."""

    def __init__(self, module: dict[str, object]) -> None:
        super().__init__(dict.fromkeys(_CHECKS, _no_override), __name__=module["__name__"])
        self.module = module
        if module["__name__"] == "torch.nn.init":
            self["torch"] = _Torch()

    def __missing__(self, name: str) -> object:
        value = self.module[name]
        # `meshgrid` and `unique` leave the check to a private helper.
        return _without_check(value) if name.startswith("_") else value


def _without_check(func: T) -> T:
    if not isinstance(func, types.FunctionType):
        return func
    # `max_pool2d` and similar functions choose between two functions that they hold in their closure.
    cells = tuple(types.CellType(_without_check(cell.cell_contents)) for cell in func.__closure__ or ())
    copy = types.FunctionType(func.__code__, _Globals(func.__globals__), func.__name__, func.__defaults__, cells)
    copy.__kwdefaults__ = func.__kwdefaults__
    return cast(T, copy)
