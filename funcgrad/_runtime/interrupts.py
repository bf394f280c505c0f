"""Restore all state after a KeyboardInterrupt, wherever it is raised.

An interrupt can land between any two instructions, also inside a `finally` block or just after a context has been
entered, so `with` alone does not put everything back. Each public call therefore notes the thread's state, and after
an interrupt finishes what was left undone and sets the rest by force.
"""

import functools
import threading
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from funcgrad._errors import LIBRARIES
from funcgrad._torch.thread_state import ThreadState

P = ParamSpec("P")
T = TypeVar("T")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.pending: list[Undo] = []


_thread = _Thread()
_locals: list[threading.local] = []


class Undo:
    """A context that runs an action at its end, even if that end is interrupted. The action must be safe to repeat."""

    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action

    def __enter__(self) -> None:
        _thread.pending.append(self)

    def __exit__(self, kind: object = None, error: BaseException | None = None, trace: object = None) -> None:
        pending = _thread.pending
        if self not in pending:
            return
        if error is not None and causing_interrupt(error):
            # An inner action that was cut short would, if it ran later, bring back what this one removes.
            while pending[-1] is not self:
                pending[-1].__exit__()
        self.action()
        pending.remove(self)


def protect(variables: threading.local) -> None:
    """Restore these thread-local variables after an interrupt."""
    _locals.append(variables)


def causing_interrupt(error: BaseException) -> BaseException | None:
    """The interrupt that caused this error, or None.

    A context manager that an interrupt cut short may raise another error while the interrupt propagates.
    """
    cause: BaseException | None = error
    while isinstance(cause, Exception | GeneratorExit):
        if type(cause) is RuntimeError and _is_wrapped_interrupt(str(cause)):
            return KeyboardInterrupt()
        cause = cause.__context__
    return cause


def _is_wrapped_interrupt(message: str) -> bool:
    """In two places torch catches a KeyboardInterrupt and raises a RuntimeError instead."""
    # TorchScript, which some of torch's own derivatives are written in, keeps only the text of an exception.
    if "TorchScript" in message and "KeyboardInterrupt" in message:
        return True
    # Every Function inherits these attributes, so only an interrupt can make the look-up fail.
    return message.startswith("autograd.Function is missing ")


def safe(function: Callable[P, T]) -> Callable[P, T]:
    """For public calls: an interrupt leaves the thread, and all that `Undo` guards, as they were."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        state = ThreadState()
        pending = len(_thread.pending)
        variables = [vars(local).copy() for local in _locals]
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            interrupt = causing_interrupt(error)
            if interrupt is None:
                raise
            _finalise_contexts(error)
            state.restore()
            for undo in _thread.pending[pending:][::-1]:
                undo.__exit__()
            for local, values in zip(_locals, variables):
                vars(local).clear()
                vars(local).update(values)
            if interrupt is error:
                raise
            raise interrupt from None

    return call


def _finalise_contexts(error: BaseException | None) -> None:
    """A context that was cut short lives on in the traceback, and would otherwise run its exit at some later time."""
    while error is not None:
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            if frame.f_code.co_filename.startswith(LIBRARIES):
                try:
                    frame.clear()
                except RuntimeError:
                    continue  # It is still running.
        error = error.__context__
