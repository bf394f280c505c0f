"""Lock modules against other threads, since a call swaps substitutes for their parameters into them."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from torch import nn

from funcgrad._runtime.interrupts import Undo
from funcgrad._torch.levels import forward_mode_held
from funcgrad._torch.locks import new_lock

T = TypeVar("T")

_changed = threading.Condition(new_lock())
_claims: dict[object, tuple[int, set[int]]] = {}
"""For each claim, its thread and the `id`s of its modules."""


@contextmanager
def claimed(inspect: Callable[[], T], modules_of: Callable[[T], Iterable[nn.Module]]) -> Iterator[T]:
    """The result of `look()`, taken while no other thread holds any of its modules, which are then this thread's."""
    claim, thread = object(), threading.get_ident()

    def release() -> None:
        with _changed:
            _claims.pop(claim, None)
            _changed.notify_all()

    with Undo(release):
        with _changed:
            while True:
                found = inspect()
                wanted = set(map(id, modules_of(found)))
                if all(holder == thread or wanted.isdisjoint(own) for holder, own in _claims.values()):
                    break
                _changed.wait()
            _claims[claim] = thread, wanted
        yield found


def is_claimed_here(module: nn.Module) -> bool:
    """Whether this thread is inside a call on the module, which then holds stand-ins."""
    thread = threading.get_ident()
    with _changed:
        return any(holder == thread and id(module) in own for holder, own in _claims.values())


@contextmanager
def held(modules: Collection[nn.Module]) -> Iterator[None]:
    """A claim for work that goes on to claim more, or to enter forward mode.

    Two threads that each hold one thing and wait for another could wait for ever. A product takes the lock of forward
    mode before it claims its modules, so all such work does the same, and only one thread ever holds and waits.
    """
    with forward_mode_held(), claimed(lambda: modules, iter):
        yield
