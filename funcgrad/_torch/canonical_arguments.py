"""Normalise the arguments of a call to a function that torch binds in C++.

Its parser takes any argument by keyword, and NumPy's names beside its own, and passes them to a mode unchanged.
"""

import functools
import types
from collections.abc import Callable

from funcgrad._torch.probe import optional

_aten = optional("torch:ops.aten")

_ALIASES = {"axis": "dim", "keepdims": "keepdim", "x2": "other", **dict.fromkeys(["self", "x", "a", "x1"], "input")}


def canonical(
    func: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    """The same call, by position up to the first argument that it leaves out, and by torch's own names from there."""
    if not kwargs or not isinstance(func, types.BuiltinFunctionType | types.MethodDescriptorType):
        return args, kwargs
    by_position, by_name = _arrangement(func, len(args), tuple(kwargs))
    return (*args, *[kwargs[given] for given in by_position]), {name: kwargs[given] for name, given in by_name.items()}


@functools.cache
def signatures(func: Callable[..., object]) -> list[tuple[list[str], list[str]]]:
    """For each overload, the names of the arguments that have a position, and of those that have only a keyword."""
    packet = getattr(_aten, func.__name__, None)
    if not hasattr(packet, "overloads"):
        return []
    found = []
    for overload in packet.overloads():  # type: ignore[union-attr]
        arguments = getattr(packet, overload)._schema.arguments
        positional = ["input" if a.name == "self" else a.name for a in arguments if not a.kwarg_only]
        found.append((positional, [a.name for a in arguments if a.kwarg_only]))
    return found


@functools.cache
def _arrangement(
    func: Callable[..., object], count: int, keywords: tuple[str, ...]
) -> tuple[list[str], dict[str, str]]:
    """The keywords that go by position after the first `count` arguments, and the others by their own name."""
    for positional, keyword_only in signatures(func):
        known = positional + keyword_only
        by_name = {given if given in known else _ALIASES.get(given, given): given for given in keywords}
        # Python's signatures add `out` and `requires_grad` to those of the operators.
        if count > len(positional) or not by_name.keys() <= {*known[count:], "out", "requires_grad"}:
            continue
        by_position = []
        for name in positional[count:]:
            if name not in by_name:
                break
            by_position.append(by_name.pop(name))
        return by_position, by_name
    return [], {given: given for given in keywords}
