"""What the other threads refer to, so that a snapshot can tell their writes from those of the call."""

import dis
import sys
import threading
import types
from collections.abc import Iterable

from funcgrad._state.walker import is_installed


def other_frames() -> list[types.FrameType]:
    """Where the other threads are now. A frame keeps its variables after its thread has ended."""
    if threading.active_count() == 1:
        return []
    frames = sys._current_frames()  # noqa: SLF001
    del frames[threading.get_ident()]
    return list(frames.values())


class OtherThreads:
    """The user's functions that are on the stacks of these frames."""

    def __init__(self, frames: Iterable[types.FrameType]) -> None:
        self.values: list[object] = []
        """Their variables, and the globals that they mention."""
        self.namespaces: set[int] = set()
        self.names: set[str] = set()
        self.assigned: set[str] = set()
        """The attributes, globals and variables of closures that they assign to."""
        for innermost in frames:
            frame: types.FrameType | None = innermost
            while frame is not None:
                self.add(frame)
                frame = frame.f_back

    def add(self, frame: types.FrameType) -> None:
        code = frame.f_code
        if not is_installed(code.co_filename):
            self.add_code(code, frame.f_globals)
            if frame.f_locals is not frame.f_globals:
                self.values += frame.f_locals.values()
        elif code.co_filename == threading.__file__ and isinstance(
            thread := frame.f_locals.get("self"), threading.Thread
        ):
            # Its target may not have begun.
            for value in list(vars(thread).values()):
                self.values.append(value)
                if isinstance(value, types.FunctionType) and not is_installed(value.__code__.co_filename):
                    self.add_code(value.__code__, value.__globals__)

    def add_code(self, code: types.CodeType, namespace: dict[str, object]) -> None:
        self.namespaces.add(id(namespace))
        self.names.update(code.co_names)
        self.values += [namespace[name] for name in code.co_names if name in namespace]
        stores = ("STORE_ATTR", "STORE_GLOBAL", "STORE_NAME", "STORE_DEREF")
        self.assigned.update(each.argval for each in dis.get_instructions(code) if each.opname in stores)
