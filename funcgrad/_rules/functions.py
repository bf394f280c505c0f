"""Calls of hand-written `autograd.Function`s: use their rule if they have one, or else check their backward."""

import functools
import inspect
from typing import Any

import torch

from funcgrad._primitives.kernel import Apply
from funcgrad._rules import mode, old_style, registry, scope
from funcgrad._rules.second_order import require_second_order
from funcgrad._state.random import note_draw
from funcgrad._torch import calls, levels, redirect
from funcgrad._trees import tree


def _apply(original: scope.TorchFunction, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_in_backward = calls.in_backward() and not mode.has_rule_mode()
    if issubclass(function, Apply) or scope.is_within(scope.FUNCTION) or is_in_backward:
        return original(function, *args, **kwargs)
    args = tree.substitute(args, scope.current().substitutes)
    if (result := registry.dispatch(function, args, kwargs)) is not NotImplemented:
        return result
    scope.note_custom_backward()
    note_draw()
    with scope.within(scope.FUNCTION):
        if not kwargs and old_style.can_adapt(function, args):
            result = mode.respecting_no_grad(old_style.adapted, function, args)
        else:
            result = mode.respecting_no_grad(original, function, *args, **kwargs)
        if scope.known_order() > 1 and any(map(levels.is_tracked, tree.tensors(result))):
            apply = lambda *values: original(function, *values, **kwargs)
            scope.run_backward_check(
                tree.tensors(result), functools.partial(require_second_order, function.__name__, apply, args)
            )
    return result


def _under_transforms(original: scope.TorchFunction, operator: object, /, *args: Any, **kwargs: Any) -> Any:
    def stock(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        # An old-style Function got here with a fake `setup_context`. Its own `apply` raises the error.
        if old_style.is_old_style(function):
            return function.apply(*args, **kwargs)
        return original(operator, function, *args, **kwargs)

    return _apply(stock, *args, **kwargs)


def _attribute(original: scope.TorchFunction, function: Any, name: str, /) -> Any:
    """Outside transforms, the look-up of `forward` is the one sign of a call through an earlier `f = F.apply`.

    Under them, such a call raises for an old-style Function before `_under_transforms`, so `setup_context` is faked.
    """
    value = original(function, name)
    now = scope.current()
    if name not in ("forward", "setup_context") or scope.is_within(scope.FUNCTION) or calls.in_backward():
        return value
    if issubclass(function, Apply) or not issubclass(function, torch.autograd.Function):
        return value
    fakes_setup_context = levels.depth() > 0 and old_style.is_old_style(function)
    if name == "setup_context":
        return functools.partial(value) if fakes_setup_context else value

    @functools.wraps(value)
    def forward(*args: Any, **kwargs: Any) -> Any:
        has_context = bool(args) and isinstance(args[0], torch.autograd.function.FunctionCtx)
        inputs = args[has_context:]
        is_tracked = any(args[0].needs_input_grad) if has_context else any(map(levels.is_tracked, tree.tensors(inputs)))
        scope.note_custom_backward()
        with scope.within(scope.FUNCTION):
            if (now.order or 0) > 1 and is_tracked:
                require_second_order(function.__name__, functools.partial(function.apply, **kwargs), inputs)
            return value(*args, **kwargs)

    if fakes_setup_context:
        # `apply` binds its arguments to this signature, and they have no `ctx`.
        forward.__signature__ = inspect.signature(lambda *args, **kwargs: None)  # type: ignore[attr-defined]
    return forward


if calls.function_apply is not None:
    registry.redirects(calls.function_apply)(_apply)
else:
    registry.redirects(redirect.of_method(torch.autograd.Function, "apply"))(_apply)
    registry.redirects(calls.function_under_transforms)(_under_transforms)
    registry.redirects(redirect.of_method(type(torch.autograd.Function), "__getattribute__"))(_attribute)
