"""Which rule replaces which torch call."""

import sys
import types
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch

from funcgrad._rules import scope
from funcgrad._rules.scope import Rule, TorchFunction
from funcgrad._torch import canonical_arguments, redirect

R = TypeVar("R", bound=Callable[..., Any])
Context = AbstractContextManager[object]

_NO_MODE = nullcontext()

BUILT_IN: dict[TorchFunction, tuple[Rule, ...]] = {}
FROM_USERS: dict[TorchFunction, Rule] = {}
_PENDING_REDIRECTS: set[tuple[Callable[[], redirect.Redirect | None], redirect.Handler]] = set()
_PENDING_RULES: set[tuple[Callable[[], TorchFunction | None], Rule]] = set()
_REDIRECTS: dict[redirect.Redirect, redirect.Handler] = {}


def rule(*funcs: TorchFunction | None) -> Callable[[R], R]:
    """Add a built-in rule for calls that a torch function mode sees. The calls that it makes are stock."""

    def add(replacement: R) -> R:
        for func in funcs:
            if func is not None:
                BUILT_IN[func] = (*BUILT_IN.get(func, ()), replacement)
        return replacement

    return add


def rule_once_found(find: Callable[[], TorchFunction | None]) -> Callable[[R], R]:
    """Add a built-in rule for a Function of a library that may load later. `find` is retried until it succeeds."""

    def add(replacement: R) -> R:
        _PENDING_RULES.add((find, replacement))
        return replacement

    return add


def redirects(find: Callable[[], redirect.Redirect | None]) -> Callable[[R], R]:
    """Add a built-in rule for calls that no mode sees. `find` is retried, as a library may load later."""

    def add(handler: R) -> R:
        _PENDING_REDIRECTS.add((find, handler))
        return handler

    return add


def once_imported(module: str, *path: str) -> Callable[[], redirect.Redirect | None]:
    """What `redirects` takes for a function or method of a library, which funcgrad does not import."""

    def find() -> redirect.Redirect | None:
        found: object = sys.modules.get(module)
        for name in path:
            found = getattr(found, name, None)
        return redirect.of_function(found) if isinstance(found, types.FunctionType) else None

    return find


def dispatch(func: TorchFunction, args: tuple[object, ...], kwargs: dict[str, object], mode: Context = _NO_MODE) -> Any:
    """The result of the first rule that takes this call, or NotImplemented.

    The user's rule comes first, and runs under `mode`. Those of the call in progress follow, then the built-in ones.
    """
    now = scope.thread.scope
    if func in FROM_USERS and func not in now.inside:
        with mode, scope.within(func):
            result = FROM_USERS[func](*args, **kwargs)
        if result is not NotImplemented:
            return result
    rules = now.rules.get(func, ()) + BUILT_IN.get(func, ())
    return _first_result(rules, func, args, kwargs) if rules else NotImplemented


def _first_result(
    rules: tuple[Rule, ...], func: TorchFunction, args: tuple[object, ...], kwargs: dict[str, object]
) -> Any:
    if kwargs:
        args, kwargs = canonical_arguments.canonical(func, args, kwargs)
    for candidate in rules:
        result = candidate(*args, **kwargs)
        if result is not NotImplemented:
            return result
    return NotImplemented


def built_in(func: TorchFunction, *args: object, **kwargs: object) -> Any:
    """Call a torch function through its built-in rules, from within another rule."""
    result = _first_result(BUILT_IN.get(func, ()), func, args, kwargs)
    return func(*args, **kwargs) if result is NotImplemented else result


def routed(func: TorchFunction, *args: object) -> Any:
    """Call a torch function from within a rule as the model would: all rules apply, and its result is counted."""
    result = dispatch(func, args, {})
    if result is NotImplemented:
        result = func(*args)
    if isinstance(result, torch.Tensor):
        scope.count_bytes(result.numel() * result.element_size())
    return result


def handlers_of(family: types.ModuleType) -> list[tuple[redirect.Redirect, redirect.Handler]]:
    """The redirects that one module of rules has added."""
    return [(place, own) for place, own in handlers() if own.__module__ == family.__name__]


def handlers() -> list[tuple[redirect.Redirect, redirect.Handler]]:
    """All redirects that `composable()` turns on."""
    for find_function, replacement in list(_PENDING_RULES):
        if (function := find_function()) is not None:
            rule(function)(replacement)
            _PENDING_RULES.discard((find_function, replacement))
    for find, handler in list(_PENDING_REDIRECTS):
        if (place := find()) is not None:
            _REDIRECTS[place] = handler
            _PENDING_REDIRECTS.discard((find, handler))
    found = dict(_REDIRECTS)
    for func in list(FROM_USERS):
        if isinstance(func, types.FunctionType) and "handle_torch_function" not in func.__code__.co_names:
            place = redirect.of_function(func)
            found[place] = _user_handler(func, found.get(place))
    return list(found.items())


def _user_handler(func: TorchFunction, next_handler: redirect.Handler | None) -> redirect.Handler:
    def handle(original: TorchFunction, /, *args: object, **kwargs: object) -> Any:
        result = dispatch(func, args, kwargs)
        if result is not NotImplemented:
            return result
        return original(*args, **kwargs) if next_handler is None else next_handler(original, *args, **kwargs)

    return handle


def register_rule(torch_function: TorchFunction) -> Callable[[R], R]:
    """Replace a function that breaks `torch.func` by one that does not, inside `composable()` and funcgrad's calls.

    The rule takes the same arguments. It may return NotImplemented, or call the function itself, to get what would
    have happened without it. A later rule for the same function replaces an earlier one.

    Args:
        torch_function: A torch function or Tensor method (each spelling is its own function), a `torch.ops` operator,
            the `apply` of an `autograd.Function`, or any function written in Python.

    Returns:
        A decorator, which registers the rule and returns it.

    Raises:
        TypeError: If calls of `torch_function` cannot be intercepted.

    >>> import torch, funcgrad
    >>> def through_numpy(x):
    ...     return torch.from_numpy(x.numpy() ** 3)
    >>> @funcgrad.register_rule(through_numpy)
    ... def cube(x):
    ...     return x**3
    >>> funcgrad.hvp(lambda x: through_numpy(x).sum(), torch.ones(2), torch.ones(2))
    tensor([6., 6.])
    """
    is_method = isinstance(torch_function, types.MethodType) and torch_function.__name__ != "apply"
    is_class_or_module = isinstance(torch_function, type) or hasattr(torch_function, "forward")
    if not callable(torch_function) or is_method or is_class_or_module:
        raise TypeError(
            f"register_rule got {torch_function!r}. Pass a function, such as torch.sinc, torch.Tensor.sinc, "
            f"MyFunction.apply or MyModule.forward."
        )

    def add(replacement: R) -> R:
        # A Function is known by its class, since its `apply` is another object while it is redirected.
        owner = getattr(torch_function, "__self__", None)
        FROM_USERS[owner if isinstance(owner, type(torch.autograd.Function)) else torch_function] = replacement
        return replacement

    return add
