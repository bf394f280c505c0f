"""What the funcgrad call in progress on this thread asks of the rules."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from funcgrad._runtime.random import RandomState
from funcgrad._torch import levels

T = TypeVar("T")

Rule = Callable[..., Any]
"""Takes the arguments of a torch function. Returns its result, or NotImplemented to leave the call to the next rule."""


class Scope(NamedTuple):
    order: int | None = None
    """The order of the derivative being taken. None in a user's own `composable()`, where it may be any."""
    rules: Mapping[Any, tuple[Rule, ...]] = {}
    """Tried before the built-in rules."""
    bypassed: frozenset[Any] = frozenset()
    """Functions whose user rule is running, and so may call them."""
    substitutes: Mapping[int, Tensor] = {}
    """By `id`, tensors to replace wherever they are an argument."""
    before_write: Callable[[Tensor], None] | None = None
    before_inner_derivative: Callable[[], None] | None = None
    before_own_backward: Callable[[], None] | None = None
    """Told of a hand-written Function, or of a derivative in the forward pass."""
    on_checkpoint: Callable[[], bool] | None = None
    """Asked whether a checkpoint is to take effect."""
    tally: Callable[[int], None] | None = None
    """Told the size in bytes of each result."""
    copies_inference_tensors: bool = False
    """Autograd cannot save a tensor that was made in inference mode."""
    inside_function: bool = False
    inside_checkpoint: bool = False
    warned: set[str] | None = None
    """What the call in progress has warned of."""
    own_gradient: bool = False
    """Whether `autograd.grad` is being called by funcgrad, and not by a forward pass."""
    stops_tangents: Mapping[int, bool] = {}
    """By depth of a `jvp`: whether grad mode was on when it began, so that grad mode off means `no_grad`."""


class _Thread(threading.local):
    scope = Scope()


_thread = _Thread()


def current() -> Scope:
    return _thread.scope


def update(**changes: Any) -> None:
    """Change the scope until the innermost `changed` ends."""
    _thread.scope = _thread.scope._replace(**changes)


@contextmanager
def changed(**changes: Any) -> Iterator[None]:
    before = _thread.scope
    try:
        update(**changes)
        yield
    finally:
        _thread.scope = before


def fresh(**fields: Any) -> AbstractContextManager[None]:
    """A scope that takes nothing from the enclosing call."""
    return changed(**Scope(**fields)._asdict())


def with_rules(rules: Mapping[Any, Rule]) -> dict[Any, tuple[Rule, ...]]:
    """The current scope's rules, with these to be tried after them."""
    outer = current().rules
    return {**outer, **{func: (*outer.get(func, ()), rule) for func, rule in rules.items()}}


def first_order_only() -> bool:
    """Whether stock operations that are wrong only at higher order can be left as they are."""
    return _thread.scope.order == 1


def plain_first_order() -> bool:
    """Whether plain autograd takes one derivative, so that a kernel needs no vmap rule, forward mode or curvature."""
    return first_order_only() and not levels.depth()


def known_order() -> int:
    """The order of the derivative being taken, as far as the call in progress or the active transforms show it."""
    return max(_thread.scope.order or 0, len(levels.derivatives()))


def first_time(topic: str) -> bool:
    """Whether to warn: a funcgrad call does so once for each topic."""
    warned = _thread.scope.warned
    is_new = warned is None or topic not in warned
    if warned is not None:
        warned.add(topic)
    return is_new


def note_inner_derivative() -> None:
    """Called when a forward pass takes a derivative of its own."""
    for tell in filter(None, (_thread.scope.before_inner_derivative, _thread.scope.before_own_backward)):
        tell()


def run_or_restart(hopeful: Callable[[Callable[[], None]], T], careful: Callable[[], T], state: RandomState) -> T:
    """Run `hopeful(give_up)`. If that calls `give_up`, run `careful` instead, with the same random numbers."""
    signal = _Restart()

    def give_up() -> None:
        raise signal

    try:
        return hopeful(give_up)
    except _Restart as raised:
        if raised is not signal:
            raise
        signal.__traceback__ = None
    state.rewind()
    return careful()


class _Restart(BaseException):
    """It is no Exception, so that a model's own `except` lets it through."""
