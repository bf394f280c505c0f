"""What the rules must know of the funcgrad call in progress on this thread, and what they tell it."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcgrad import _errors
from funcgrad._runtime import interrupts
from funcgrad._torch import levels

TorchFunction = Callable[..., Any]
"""What a rule replaces: a function or a method, an operator, or the class of an `autograd.Function`."""
Rule = Callable[..., Any]
"""Takes the arguments of a torch function. Returns its result, or NotImplemented to leave the call to the next rule."""

FUNCTION = "a hand-written autograd Function"
CHECKPOINT = "a checkpointed function"
OWN_GRADIENT = "a backward pass that funcgrad has started"
JACOBIAN_PRODUCT = "a pass whose tangents stand for products with the Jacobian that the backward pass has"
ONE_SAMPLE = "a pass on which the model sees one sample at a time"
WITHOUT_DROPOUT = "a verification that has taken dropout out"


SETTERS_OF_REQUIRES_GRAD = Tensor.requires_grad_, Tensor.requires_grad.__set__  # type: ignore[attr-defined]

BackwardCheck = Callable[[bool], None]
"""Raises if a Function's backward is not linear in its cotangent or, given True, has a wrong derivative."""


class Observer:
    """Callbacks for events in a forward pass. Each runs before its event, which it can prevent by raising."""

    def produced(self, size: int, dtype: torch.dtype | None = None) -> None:
        """An operation has made a result of this many bytes, for each entry of any vmap. Workspace has no dtype."""

    def writes(self, target: Tensor) -> None:
        """The tensor is about to be changed in place."""

    def sets_requires_grad(self, target: Tensor) -> None:
        """The tensor's flag is about to be set. Its values stay."""

    def differentiates(self) -> None:
        """The forward pass takes a derivative of its own."""

    def checkpoints(self) -> None:
        """A part of the forward pass will run again, in place of keeping what it produces."""

    def customises_backward(self) -> None:
        """A hand-written Function or a hook will decide part of the gradient."""

    def hooks_a_node(self) -> None:
        """A hook will see a node of the graph, which must then be the one that plain torch makes."""

    def postpones_backward_check(self, results: list[Tensor], trial: BackwardCheck) -> bool:
        """Whether it takes over checking the backward of the Function that gave these results."""
        return False

    def needs_criterion(self) -> bool:
        """Whether the criterion will be differentiated separately from the model."""
        return False

    def reaches(self, generators: Iterable[object]) -> None:
        """The code can draw from these generators of its own."""

    def postpones_warning(self, topic: str, message: str) -> bool:
        """Whether it will give this FallbackWarning itself, once the work has succeeded."""
        return False


class SuppressWarnings(Observer):
    """Suppresses the warnings of a dry run, since the real run will give them."""

    def postpones_warning(self, topic: str, message: str) -> bool:
        return True


class Scope(NamedTuple):
    order: int | None = None
    """The order of the derivative being taken. None in a user's own `composable()`, where it may be any."""
    rules: Mapping[TorchFunction, tuple[Rule, ...]] = {}
    """Tried before the built-in rules."""
    substitutes: Mapping[int, Tensor] = {}
    """By `id`, tensors to replace wherever they are an argument."""
    observers: tuple[Observer, ...] = ()
    inside: frozenset[object] = frozenset()
    """What is running: any of the constants above, and each function that is in its user's rule."""
    copies_inference_tensors: bool = False
    """Autograd cannot save a tensor that was made in inference mode."""
    stops_tangents: Mapping[int, bool] = {}
    """By depth of a `jvp`: whether grad mode was on when it began, so that grad mode off means `no_grad`."""


class _Thread(threading.local):
    scope = Scope()


thread = _Thread()
"""The mode reads `thread.scope` directly, to spare a call for each operator. All other code uses `current()`."""
interrupts.protect(thread)


class _ScopeContext:
    """A context with another scope. It is no generator, which would cost more than a small torch call."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def __enter__(self) -> None:
        self.before = thread.scope
        thread.scope = self.scope

    def __exit__(self, *error: object) -> None:
        thread.scope = self.before


def current() -> Scope:
    return thread.scope


def update(**changes: Any) -> None:
    """Change the scope until the innermost `changed` ends."""
    thread.scope = thread.scope._replace(**changes)


def changed(**changes: Any) -> _ScopeContext:
    """The current scope with these changes. Enter it at once."""
    return _ScopeContext(thread.scope._replace(**changes))


def fresh(**fields: Any) -> _ScopeContext:
    """A scope that takes nothing from the enclosing call."""
    return _ScopeContext(Scope(**fields))


def within(what: object) -> _ScopeContext:
    return changed(inside=thread.scope.inside | {what})


def is_within(what: object) -> bool:
    return what in thread.scope.inside


def with_rules(rules: Mapping[TorchFunction, Rule]) -> dict[TorchFunction, tuple[Rule, ...]]:
    """The current scope's rules, with these to be tried after them."""
    outer = current().rules
    return {**outer, **{func: (*outer.get(func, ()), rule) for func, rule in rules.items()}}


def with_observer(observer: Observer) -> tuple[Observer, ...]:
    return *thread.scope.observers, observer


def first_order_only() -> bool:
    """Whether stock operations that are wrong only at higher order can be left as they are."""
    return thread.scope.order == 1


def plain_first_order() -> bool:
    """Whether plain autograd takes one derivative, so that a kernel needs no vmap rule, forward mode or curvature."""
    return first_order_only() and not levels.depth()


def known_order() -> int:
    """The order of the derivative being taken, as far as the call in progress or the active transforms show it."""
    return max(thread.scope.order or 0, len(levels.derivatives()))


def count_bytes(size: int) -> None:
    """Count memory that a rule uses beside its result, so that automatic chunks leave room for it."""
    for observer in thread.scope.observers:
        observer.produced(size)


def note_inner_derivative() -> None:
    for observer in thread.scope.observers:
        observer.differentiates()


def note_checkpoint() -> None:
    for observer in thread.scope.observers:
        observer.checkpoints()


def note_custom_backward() -> None:
    for observer in thread.scope.observers:
        observer.customises_backward()


def run_backward_check(results: list[Tensor], trial: BackwardCheck) -> None:
    if not any(observer.postpones_backward_check(results, trial) for observer in thread.scope.observers):
        trial(True)


def needs_criterion() -> bool:
    return any(observer.needs_criterion() for observer in thread.scope.observers)


def note_node_hook() -> None:
    for observer in thread.scope.observers:
        observer.hooks_a_node()


def note_generators(generators: Iterable[object]) -> None:
    for observer in thread.scope.observers:
        observer.reaches(generators)


def warn(topic: str, message: str) -> None:
    """Give a FallbackWarning. A funcgrad call gives one for each topic."""
    if not any(observer.postpones_warning(topic, message) for observer in thread.scope.observers):
        _errors.warn(message)
