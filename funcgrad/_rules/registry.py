"""Which rule replaces which torch call."""

import functools
import types
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch

from funcgrad._rules import scope
from funcgrad._rules.scope import Rule, TorchFunction
from funcgrad._torch import canonical_arguments, redirect
from funcgrad._torch.probe import if_imported
from funcgrad._trees.tree import PyTree

R = TypeVar("R", bound=Rule)
Decorator = Callable[[Rule], Rule]

_NO_MODE = nullcontext()

BUILT_IN: dict[TorchFunction, tuple[Rule, ...]] = {}
FROM_USERS: dict[TorchFunction, Rule] = {}
_REDIRECTS: dict[redirect.Redirect, redirect.Handler] = {}
_NOT_YET_IMPORTED: set[tuple[str, Callable[..., Decorator], Rule]] = set()


def rule(*funcs: TorchFunction | None, takes_function: bool = False) -> Callable[[R], R]:
    """Add a built-in rule for calls that a torch function mode sees. The calls that it makes are stock.

    With `takes_function`, the rule's first argument is the function that was called. None stands for a function that
    this version of torch lacks.
    """

    def add(replacement: R) -> R:
        for func in filter(None, funcs):
            own = functools.partial(replacement, func) if takes_function else replacement
            BUILT_IN[func] = (*BUILT_IN.get(func, ()), own)
        return replacement

    return add


def redirects(*targets: TorchFunction | redirect.Redirect | None) -> Callable[[R], R]:
    """Add a built-in rule for Python functions that no mode sees. Its first argument is the original function."""

    def add(handler: R) -> R:
        for target in targets:
            if isinstance(target, types.FunctionType):
                _REDIRECTS[redirect.of_function(target)] = handler
            elif isinstance(target, redirect.Redirect):
                _REDIRECTS[target] = handler
        return handler

    return add


def once_imported(path: str, register: Callable[..., Decorator]) -> Callable[[R], R]:
    """Apply `rule` or `redirects` to the object at "module:name", once the user has imported that module."""

    def add(replacement: R) -> R:
        _NOT_YET_IMPORTED.add((path, register, replacement))
        return replacement

    return add


def dispatch(
    func: TorchFunction,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    mode: AbstractContextManager[object] = _NO_MODE,
) -> PyTree:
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
) -> PyTree:
    if kwargs:
        args, kwargs = canonical_arguments.canonical(func, args, kwargs)
    for candidate in rules:
        result = candidate(*args, **kwargs)
        if result is not NotImplemented:
            return result
    return NotImplemented


def built_in(func: TorchFunction, *args: object, **kwargs: object) -> PyTree:
    """Call a torch function through its built-in rules, from within another rule."""
    result = _first_result(BUILT_IN.get(func, ()), func, args, kwargs)
    return func(*args, **kwargs) if result is NotImplemented else result


def call_with_all_rules(func: TorchFunction, *args: object) -> PyTree:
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
    for path, register, replacement in list(_NOT_YET_IMPORTED):
        if (target := if_imported(path)) is not None:
            register(target)(replacement)
            _NOT_YET_IMPORTED.discard((path, register, replacement))
    found = dict(_REDIRECTS)
    for func in list(FROM_USERS):
        if isinstance(func, types.FunctionType) and "handle_torch_function" not in func.__code__.co_names:
            place = redirect.of_function(func)
            found[place] = _user_handler(func, found.get(place))
    return list(found.items())


def _user_handler(func: TorchFunction, next_handler: redirect.Handler | None) -> redirect.Handler:
    def handle(original: TorchFunction, /, *args: object, **kwargs: object) -> PyTree:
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
