"""`composable()`: the torch function mode that dispatches each call to its rule."""

import enum
import functools
import types
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcgrad._errors import TransformError
from funcgrad._rules import forward_mode, in_place, registry, scope, stop_gradients
from funcgrad._rules.scope import TorchFunction
from funcgrad._runtime.autocast import without_cast_cache
from funcgrad._state.random import note_draw
from funcgrad._torch import calls, compiled, levels, redirect
from funcgrad._trees import tree
from funcgrad._trees.tree import PyTree

_Args = tuple[PyTree, ...]
_Kwargs = dict[str, PyTree]


class _Kind(enum.Enum):
    PLAIN = enum.auto()
    WRITES = enum.auto()
    """It changes its first argument."""
    CALLS_OTHERS = enum.auto()
    """It is written in Python, and the torch calls inside it need their rules too."""
    CUSTOM_OPERATOR = enum.auto()


class _Traits(NamedTuple):
    """What the mode needs to know about a torch function. It is worked out at the first call."""

    kind: _Kind
    may_draw: bool
    """Whether it may draw random numbers."""
    passes_through: bool
    """Whether the mode has nothing to do before a call, unless a user or the call in progress has added a rule."""


_TRAITS: dict[TorchFunction, _Traits] = {}


def _kind_of(func: TorchFunction) -> _Kind:
    module = func.__module__ if isinstance(func, types.FunctionType) else None
    if calls.custom_operator_name(func):
        return _Kind.CUSTOM_OPERATOR
    # Initialisers name their target by a keyword, and turn grad mode off inside.
    if func is Tensor.norm or module == "torch.nn.init":
        return _Kind.CALLS_OTHERS
    if calls.writes(func):
        return _Kind.WRITES
    return _Kind.CALLS_OTHERS if module in ("torch.nn.functional", "torch.functional") else _Kind.PLAIN


def _traits_of(func: TorchFunction) -> _Traits:
    kind = _kind_of(func)
    may_draw = kind is _Kind.CUSTOM_OPERATOR or (kind is not _Kind.CALLS_OTHERS and calls.is_random(func))
    passes_through = kind is _Kind.PLAIN and not may_draw and func not in registry.BUILT_IN
    return _TRAITS.setdefault(func, _Traits(kind, may_draw, passes_through))


class _RuleMode(TorchFunctionMode):
    """Every torch call of a model comes here, and a GPU waits meanwhile. So the common path makes few Python calls."""

    def __init__(self) -> None:
        super().__init__()
        self.history = in_place.History()

    @compiled.never_compiled
    def __torch_function__(
        self, func: TorchFunction, classes: Sequence[type], args: _Args = (), kwargs: _Kwargs | None = None
    ) -> PyTree:
        now = scope.thread.scope
        traits = _TRAITS.get(func) or _traits_of(func)
        kwargs = kwargs or {}
        if now.substitutes:
            args, kwargs = tree.substitute_arguments(args, kwargs, now.substitutes)
        if traits.may_draw and not calls.has_dropout_off(func, args, kwargs):
            note_draw()
            scope.note_generators([kwargs["generator"]] if kwargs.get("generator") else [])
        if now.observers and (traits.kind is _Kind.WRITES or "out" in kwargs):
            _notify_writes(now, func, [args[:1] if traits.kind is _Kind.WRITES else None, kwargs.get("out")])
        if not torch.is_grad_enabled():
            return self.run_without_grad(func, traits.kind, classes, args, kwargs, now)
        if now.copies_inference_tensors and traits.kind is _Kind.PLAIN:
            args = tree.substitute(args, {id(t): t.clone() for t in tree.tensors(args) if t.is_inference()})
        if traits.passes_through and func not in now.rules and func not in registry.FROM_USERS:
            return self.track(call_stock(func, args, kwargs), args, now)
        return self.run(func, traits.kind, classes, args, kwargs, now)

    def run_without_grad(
        self, func: TorchFunction, kind: _Kind, classes: Sequence[type], args: _Args, kwargs: _Kwargs, now: scope.Scope
    ) -> PyTree:
        # A cast of a parameter that is made here has no derivative, so autocast must not keep it for later calls.
        with without_cast_cache():
            # What `no_grad` means to a new level of forward mode is known only once that has made its duals.
            if func is calls.make_dual or not stop_gradients.no_grad_stops_tangents():
                return self.run(func, kind, classes, args, kwargs, now)
            run = functools.partial(self.run, func, kind, classes, now=now)
            return stop_gradients.without_tangents(run, args, kwargs)

    def run(
        self, func: TorchFunction, kind: _Kind, classes: Sequence[type], args: _Args, kwargs: _Kwargs, now: scope.Scope
    ) -> PyTree:
        if kind is _Kind.WRITES:
            return self.history.write(
                func, args, kwargs, lambda args: self.call_with_rules(func, kind, classes, args, kwargs)
            )
        result = self.call_with_rules(func, kind, classes, args, kwargs)
        if kind is _Kind.CALLS_OTHERS and func not in registry.BUILT_IN:
            return result  # The calls inside it have been tracked.
        return self.track(result, args, now)

    def track(self, result: object, args: tuple[object, ...], now: scope.Scope) -> object:
        """Record the tensors that a call has made, and return its result."""
        if type(result) is not Tensor:
            if isinstance(result, tuple):
                for part in result:
                    if type(part) is Tensor:
                        self.track(part, (), now)
            return result
        if not result.ndim:
            result = forward_mode.with_tangent_dtype(result, args)
        self.history.note(result)
        if now.observers:
            size = result.numel() * result.element_size()
            for observer in now.observers:
                observer.produced(size, result.dtype)
        return result

    def call_with_rules(
        self, func: TorchFunction, kind: _Kind, classes: Sequence[type], args: _Args, kwargs: _Kwargs
    ) -> PyTree:
        if (result := registry.dispatch(func, args, kwargs, self)) is not NotImplemented:
            return result
        if kind is _Kind.CALLS_OTHERS and {Tensor}.issuperset(classes):
            with self:
                return calls.redispatch(func, classes, args, kwargs)
        if kind is _Kind.CUSTOM_OPERATOR:
            _refuse_in_forward_mode(func, (args, kwargs))
        return call_stock(func, args, kwargs)


def call_stock(func: TorchFunction, args: _Args, kwargs: _Kwargs) -> PyTree:
    """An error raised right here is that of the user's own call, though this frame is the last in its traceback."""
    return func(*args, **kwargs)


def _notify_writes(now: scope.Scope, func: TorchFunction, targets: PyTree) -> None:
    for target in tree.tensors(targets):
        for observer in now.observers:
            if func in scope.SETTERS_OF_REQUIRES_GRAD:
                observer.sets_requires_grad(target)
            else:
                observer.writes(target)


def _refuse_in_forward_mode(operator: TorchFunction, arguments: PyTree) -> None:
    if "jvp" not in levels.transforms():
        return
    if any(t.is_floating_point() and levels.is_wrapped(t) for t in tree.tensors(arguments)):
        raise TransformError(
            f"The operator {calls.custom_operator_name(operator)} has no forward-mode rule, and torch would take its "
            f"tangent to be zero. Give it a formula in torch operations with funcgrad.register_rule."
        )


def has_rule_mode() -> bool:
    """Whether torch calls made here reach the rules. They do not inside a built-in rule or a backward pass."""
    return any(isinstance(mode, _RuleMode) for mode in calls.mode_stack())


def respecting_no_grad(function: TorchFunction, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    """Call a function whose operations the mode does not see, or sees with grad mode turned on again."""
    if stop_gradients.no_grad_stops_tangents() and has_rule_mode():
        return stop_gradients.without_tangents(function, *args, **kwargs)
    return function(*args, **kwargs)


def composable() -> compiled.EagerContext:
    """Route stock calls that break `torch.func` to rules that do not. A context manager, and a decorator.

    Use it around your own transforms or double backward; funcgrad's calls enter it themselves. It affects the current
    thread only, and leaves torch as it was. Under `torch.compile`, the code inside it runs eagerly.

    Returns:
        A context manager, which also serves as a decorator. It can be nested.

    Raises:
        TransformError: Inside it, for a call that no rule can make right under the present transforms.

    >>> import torch.nn.functional as F
    >>> x = torch.randn(1, 2, 4, 8)
    >>> with composable():
    ...     hessian = torch.func.hessian(lambda q: F.scaled_dot_product_attention(q, x, x).sum())(x)
    >>> hessian.shape == x.shape * 2
    True
    """
    return compiled.EagerContext(_rules_active)


@contextmanager
def _rules_active() -> Iterator[None]:
    with ExitStack() as stack:
        known = scope.current().stops_tangents
        running = dict.fromkeys(range(1, levels.depth() + 1), torch.is_grad_enabled())
        stack.enter_context(scope.changed(stops_tangents={**running, **known}))
        if not has_rule_mode():
            stack.enter_context(redirect.redirected(registry.handlers()))
            stack.enter_context(_RuleMode())
        yield
