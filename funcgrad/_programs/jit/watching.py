"""Watch Python run one call: which functions it enters, and which globals and attributes of modules it touches.

Those are the only ways into the program's state, apart from the function itself and its arguments. A trace function
sees the lines that run, and for that time every Python module has a class that reports the use of its attributes.
"""

import builtins
import dis
import enum
import functools
import gc
import random
import sys
import threading
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from sys import _getframe
from typing import NamedTuple

import torch

from funcgrad._runtime.interrupts import Undo
from funcgrad._state.walker import is_installed
from funcgrad._torch import dispatch_modes, replaying
from funcgrad._torch.locks import new_lock

Namespace = dict[str, object]

# What funcgrad and torch call for purposes of their own, besides the standard library.
_DEPENDENCIES = frozenset({"numpy", "optree", "psutil", "sympy", "tqdm", "triton", "typing_extensions"})
# An import and the display of a warning happen once, whatever the function is called with.
_ONE_OFF = frozenset({"_find_and_load", "_showwarnmsg"})
_STREAM_METHODS = frozenset({"synchronize", "wait_stream", "wait_event", "record_event", "record_stream", "set_stream"})
_GLOBAL_OPCODES = frozenset({"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"})


@dataclass
class AccessLog:
    """What one or more calls have touched. The keys are `id`s."""

    namespaces: dict[int, Namespace] = field(default_factory=dict)
    names: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))
    codes: dict[int, types.CodeType] = field(default_factory=dict)

    def add(self, namespace: Namespace, names: Iterable[str]) -> None:
        self.namespaces[id(namespace)] = namespace
        self.names[id(namespace)].update(names)

    def __or__(self, other: "AccessLog") -> "AccessLog":
        union = AccessLog(codes=self.codes | other.codes)
        for part in (self, other):
            for key, namespace in part.namespaces.items():
                union.add(namespace, part.names[key])
        return union

    def has_names_of(self, other: "AccessLog") -> bool:
        """Python's built-in names aside, where nothing shadows them."""
        return all(
            name in vars(builtins) and namespace.get(name, vars(builtins)[name]) is vars(builtins)[name]
            for key, namespace in other.namespaces.items()
            for name in other.names[key] - self.names.get(key, set())
        )


class _Watched(enum.Enum):
    """When the lines of a function are watched."""

    NEVER = enum.auto()
    WITH_CALLER = enum.auto()
    ALWAYS = enum.auto()


def package_of(namespace: Namespace) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def _when_watched(frame: types.FrameType) -> _Watched:
    package = package_of(frame.f_globals)
    if package in ("torch", "funcgrad") or replaying.is_of_device_backend(frame.f_code):
        return _Watched.NEVER
    is_shared = package in sys.stdlib_module_names or package in _DEPENDENCIES
    if (is_shared and is_installed(frame.f_code.co_filename)) or package.startswith("namedtuple_"):
        return _Watched.WITH_CALLER
    return _Watched.ALWAYS


class _Line(NamedTuple):
    globals: set[str]
    attributes: set[str]


@functools.lru_cache(maxsize=4096)
def _lines_of(code: types.CodeType) -> dict[int | None, _Line]:
    lines: dict[int | None, _Line] = defaultdict(lambda: _Line(set(), set()))
    for instruction in dis.get_instructions(code):
        line = lines[instruction.positions.lineno if instruction.positions else None]
        if instruction.opname in _GLOBAL_OPCODES:
            line.globals.add(instruction.argval)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            line.attributes.add(instruction.argval)
    return lines


class Watcher:
    """Afterwards `accessed` has what the call touched, and `obstacle` what it did that a replay would leave out."""

    def __init__(self) -> None:
        self.accessed = AccessLog()
        self.obstacle: str | None = None
        self.when_watched: dict[int, _Watched] = {}
        self.lines_seen: set[tuple[int, int, int | None]] = set()
        self.one_off: types.FrameType | None = None
        """While this frame runs, nothing is watched."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A debugger or a coverage tool is suspended meanwhile."""
        before = sys.gettrace()
        on_call = self.on_call

        def stop() -> None:
            if sys.gettrace() is on_call:
                sys.settrace(before)
            if sys.getprofile() == self.on_native_call:
                sys.setprofile(None)
            _modules.release(self)

        # A device's backward pass would run on a thread of its own, which is not traced.
        with Undo(stop), torch.autograd.set_multithreading_enabled(False):
            _modules.acquire(self)
            sys.settrace(on_call)
            yield
            if sys.gettrace() is not on_call:
                self.obstacle = "a debugger has taken over from jit's trace function"

    def on_call(self, frame: types.FrameType, event: str, argument: object) -> "Watcher | None":
        """The trace function of the thread. It returns that of the frame."""
        if self.one_off is not None:
            return None
        code = frame.f_code
        when = self.when_watched.get(id(code))
        if when is None:
            when = self.when_watched[id(code)] = _when_watched(frame)
            self.accessed.codes[id(code)] = code
            if "seed" in (*code.co_names, *code.co_consts) and package_of(frame.f_globals) != "funcgrad":
                self.watch_native_calls()
        if when is _Watched.NEVER:
            if code.co_name in _STREAM_METHODS:
                self.note_stream_call(code.co_name)
            return None
        if when is _Watched.ALWAYS:
            return self
        if code.co_name in _ONE_OFF:
            self.one_off = frame
            return self
        if getattr(frame.f_back, "f_trace", None) is not self:
            return None
        if code in (threading.Thread.start.__code__, threading.Condition.wait.__code__):
            self.obstacle = "it starts or waits for a thread, whose work jit cannot see"
        elif code is random.Random.seed.__code__ and frame.f_locals["a"] is None:
            self.obstacle = "it seeds a `random.Random` with fresh entropy"
        return self

    def watch_native_calls(self) -> None:
        """`torch.Generator.seed` is written in C, and only a profile function sees it. That slows the recording."""
        if sys.getprofile() is None:
            sys.setprofile(self.on_native_call)
        elif sys.getprofile() != self.on_native_call:
            self.obstacle = "a profiler keeps jit from seeing whether it reads a seed from the system"

    def on_native_call(self, frame: types.FrameType, event: str, function: object) -> None:
        if event != "c_call" or not isinstance(function, types.BuiltinMethodType):
            return
        if function.__name__ == "seed" and isinstance(function.__self__, torch.Generator):
            self.obstacle = "it seeds a `torch.Generator` with fresh entropy"

    def __call__(self, frame: types.FrameType, event: str, argument: object) -> "Watcher":
        """The trace function of each watched frame."""
        if frame is self.one_off:
            if event == "return":
                self.one_off = None
        elif (
            event == "line" and (key := (id(frame.f_code), id(frame.f_globals), frame.f_lineno)) not in self.lines_seen
        ):
            self.lines_seen.add(key)
            self.note_line(frame, _lines_of(frame.f_code)[frame.f_lineno])
        return self

    def note_line(self, frame: types.FrameType, line: _Line) -> None:
        self.accessed.add(frame.f_globals, line.globals)
        self.accessed.add(frame.f_builtins, line.globals.difference(frame.f_globals))
        # The methods of `torch.Stream` and `torch.Event` are written in C, so no frame shows them.
        for name in line.attributes & _STREAM_METHODS:
            self.note_stream_call(name)
        if "datetime64" in line.attributes | line.globals and {"now", "today"}.intersection(frame.f_code.co_consts):
            self.obstacle = "it reads the clock with `datetime64`"

    def note_stream_call(self, name: str) -> None:
        if dispatch_modes.has_dispatch_mode():
            self.obstacle = f"it calls `{name}`, and a replay knows only the current stream"

    def note_attribute(self, module: types.ModuleType, name: str) -> None:
        if self.one_off is None and (name == "__dict__" or not name.startswith("__")):
            namespace = types.ModuleType.__getattribute__(module, "__dict__")
            self.accessed.add(namespace, list(namespace) if name == "__dict__" else [name])
            self.accessed.add(sys.modules, [namespace.get("__name__")])  # type: ignore[arg-type]


class _WatchedModule(types.ModuleType):
    """It tells the watcher of the calling frame, if that has one."""

    def __new__(cls, *args: str) -> types.ModuleType:  # type: ignore[misc]
        # The import system makes each new module with `type(sys)`.
        return types.ModuleType(*args)

    def __getattribute__(self, name: str) -> object:
        if type(watcher := _getframe(1).f_trace) is Watcher:
            watcher.note_attribute(self, name)
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: object) -> None:
        if type(watcher := _getframe(1).f_trace) is Watcher:
            watcher.note_attribute(self, name)
        super().__setattr__(name, value)


class _Modules:
    """Keeps the imported modules watched while any thread records.

    The garbage collector is off for that time too, as the finalisers that it runs would count as part of the call.
    """

    def __init__(self) -> None:
        self.lock = new_lock()
        self.watchers: set[Watcher] = set()
        self.watched: list[types.ModuleType] = []
        self.resumes_collection = False
        self.collection_callbacks: list[Callable[..., object]] = []

    def acquire(self, watcher: Watcher) -> None:
        with self.lock:
            self.watchers.add(watcher)
            self.resumes_collection |= gc.isenabled()
            gc.disable()
            # An explicit collection would run these, and their counters would look like the function's own.
            self.collection_callbacks += gc.callbacks
            gc.callbacks.clear()
            for name, module in sys.modules.copy().items():
                if type(module) is types.ModuleType and not name.startswith("funcgrad."):
                    self.watched.append(module)
                    module.__class__ = _WatchedModule

    def release(self, watcher: Watcher) -> None:
        """Undo `acquire`. It is safe to repeat."""
        with self.lock:
            self.watchers.discard(watcher)
            if self.watchers:
                return
            for module in self.watched:
                if type(module) is _WatchedModule:
                    types.ModuleType.__setattr__(module, "__class__", types.ModuleType)
            self.watched.clear()
            gc.callbacks[:0] = self.collection_callbacks
            self.collection_callbacks.clear()
            if self.resumes_collection:
                gc.enable()
            self.resumes_collection = False


_modules = _Modules()


def is_watched(module: types.ModuleType) -> bool:
    """Whether a watcher is told of each use of its attributes."""
    return type(module) in (types.ModuleType, _WatchedModule) and sys.modules.get(module.__name__) is module
