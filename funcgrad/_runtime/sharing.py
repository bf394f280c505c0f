"""Threads take turns with a module, since a call puts stand-ins for its parameters into the module itself."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from torch import nn

from funcgrad._runtime.interrupts import Undo

T = TypeVar("T")

_changed = threading.Condition()
_claims: dict[object, tuple[int, set[int]]] = {}
"""For each claim, its thread and the `id`s of its modules."""


@contextmanager
def claimed(look: Callable[[], T], modules_of: Callable[[T], Iterable[nn.Module]]) -> Iterator[T]:
    """The result of `look()`, taken while no other thread holds any of its modules, which are then this thread's."""
    claim, thread = object(), threading.get_ident()

    def release() -> None:
        with _changed:
            _claims.pop(claim, None)
            _changed.notify_all()
        # An interrupt can leave the lock taken.
        with suppress(RuntimeError):
            _changed.release()

    with Undo(release):
        with _changed:
            while True:
                found = look()
                wanted = set(map(id, modules_of(found)))
                if all(holder == thread or wanted.isdisjoint(held) for holder, held in _claims.values()):
                    break
                _changed.wait()
            _claims[claim] = thread, wanted
        yield found
