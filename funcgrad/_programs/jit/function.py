"""`jit`, and its choice for each call: replay it, record it, or just run it."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import ParamSpec, TypeVar

import torch
from torch import nn

from funcgrad._errors import warn
from funcgrad._primitives import triton_use
from funcgrad._programs.jit import capture
from funcgrad._programs.jit.arguments import Arguments
from funcgrad._programs.jit.guard import PythonRun
from funcgrad._programs.jit.recording import JitProgram, Recording, roots_of
from funcgrad._programs.jit.watching import AccessLog
from funcgrad._runtime import interrupts
from funcgrad._runtime.unwatched import Unwatched
from funcgrad._torch import replaying
from funcgrad._torch.compiled import never_compiled
from funcgrad._torch.locks import new_lock
from funcgrad._trees.tree import PyTree

P = ParamSpec("P")
R = TypeVar("R")

MOST_KEYS = 32
MOST_PROGRAMS = 4
"""The limit for one key, over the function's branches and the states of its modules."""
_MAX_MISSES = 8
"""Beyond this many misses, `jit` warns and records less and less often."""
_MISSES_CANCELLED_PER_REPLAY = 0.125
_NOT_SEEN_YET = "jit has not seen such a call yet. Make it twice before the capture"


def jit(fn: Callable[P, R], *modules: nn.Module, compile: bool = False) -> Callable[P, R]:
    """Record the tensor operations of `fn` for each shape of its arguments, and from then on run only those.

    Use it where the time goes to Python and `torch.func`, not to arithmetic: on small models, and on accelerators. The
    first two calls with each shape run `fn` and record it. If both did the same, later calls replay that on the present
    values of the arguments, parameters and buffers, with fresh random numbers.

    A replay is used only while all that Python looked at is as it was: values read from tensors, arguments that are
    not tensors, training mode, attributes, hooks, variables, the environment, and grad mode and autocast. Otherwise
    `fn` itself runs, and its writes and draws count once. A function that changes Python's state, prints, or reads what
    cannot be checked, such as a file or an iterator, is never replayed.

    Args:
        fn: A function of tensors and other values, in any nesting. It may call funcgrad and `torch.func`.
        *modules: The modules that `fn` uses.
        compile: Hand the program to Inductor, which fuses its elementwise operations, and on CUDA runs it as a CUDA
            graph. That takes seconds to minutes, in the second call. If the compiled program does not give what the
            recorded one gives, the recorded one runs, with a `FallbackWarning`.

    Returns:
        A function with the same arguments and results. Where it cannot replay `fn`, or keeps recording, it runs `fn`
        and gives one `FallbackWarning` with the cause.

    Raises:
        TypeError: If `fn` is not callable, one of `modules` is not a module, or `compile` is not a bool.

    >>> import funcgrad
    >>> model = nn.Linear(3, 2)
    >>> step = jit(lambda x, y: funcgrad.clipped_grad_sum(model, (x, y), max_norm=1.0), model)
    >>> for _ in range(3):
    ...     result = step(torch.randn(5, 3), torch.randint(2, (5,)))
    >>> result.grads["weight"].shape
    torch.Size([2, 3])
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}. Pass the function itself, and call what jit returns.")
    for module in modules:
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"modules holds a {type(module).__name__}. Pass the torch.nn.Modules that fn uses; its arguments go to "
                f"the function that jit returns."
            )
    if not isinstance(compile, bool):
        raise TypeError(f"compile is {compile!r}. Pass True to hand the program to Inductor, or False.")
    cache = _Cache(compile)

    @functools.wraps(fn, updated=())
    def jitted(*args: P.args, **kwargs: P.kwargs) -> R:
        result: R = cache.call(fn, modules, args, kwargs)
        return result

    return never_compiled(jitted)


@dataclass
class _Entry:
    """What is known about the calls with one key."""

    objects: list[object]
    """Kept alive, since the key holds their ids."""
    programs: list[JitProgram] = field(default_factory=list)
    recordings: list[Recording] = field(default_factory=list)
    """The recordings that no second one has confirmed yet."""
    misses: float = 0
    """The number of calls that were not replayed. Each replay lowers it a little."""
    obstacles: int = 0
    """How many recordings in a row were of no use."""
    cause: str = "its calls differ"
    """Why the last call was not replayed."""
    capture_obstacle: str | None = _NOT_SEEN_YET
    """What a CUDA graph would have frozen in the last recorded call."""

    def confirms(self, recording: Recording) -> bool:
        """Whether an earlier recording was the same program. If none was, this one is kept for later ones."""
        for earlier in self.recordings:
            if (difference := recording.difference(earlier)) is None:
                return True
            self.cause = difference
        recording.forget_tensors()
        self.recordings = [recording, *self.recordings][:MOST_PROGRAMS]
        return False


_lock = new_lock()


class _Cache(Unwatched):
    def __init__(self, compiles: bool) -> None:
        self.compiles = compiles
        self.entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self.misses = 0.0
        """The number of new keys. Each replay lowers it a little."""
        self.warned_of: set[str] = set()
        self.accessed = AccessLog()

    def call(
        self,
        fn: Callable[..., PyTree],
        modules: Sequence[nn.Module],
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> PyTree:
        if not replaying.AVAILABLE:
            self.warn(f"jit cannot record with torch {torch.__version__}.")
            return fn(*args, **kwargs)
        if (settings := replaying.settings()) is None:
            return fn(*args, **kwargs)
        arguments = Arguments((args, kwargs))
        entry, is_new = self.entry((settings, triton_use.is_enabled(), arguments.key), arguments)
        is_captured = capture.is_active()
        for program in entry.programs:
            if (changed := program.guard.failure()) is not None:
                entry.cause = f"`{changed}` changes between calls"
            elif (outputs := program.replay(arguments.tensors, is_captured)) is None:
                entry.cause = "Python reads a value or a size from a tensor, and it differs between calls"
            else:
                self.note_replay(entry, program)
                return program.result(outputs)
        if is_captured:
            return self.run_in_capture(entry, fn, modules, arguments)
        entry.misses += 1
        if is_new and self.misses > 2 * _MAX_MISSES:
            self.warn(
                "jit keeps recording, since the arguments keep changing in more than their tensors' values. Pad to a "
                "few shapes, and pass changing numbers and objects as tensors that do not require grad."
            )
            return fn(*args, **kwargs)
        if entry.misses > _MAX_MISSES:
            self.warn(f"jit keeps recording, since {entry.cause}. Pass what changes as a tensor argument.")
        if (entry.misses > _MAX_MISSES or entry.obstacles > 1) and not _is_time_to_retry(entry.misses):
            return fn(*args, **kwargs)
        return self.record(entry, Recording(fn, modules, arguments, self.accessed, self.compiles))

    @interrupts.safe
    def run_in_capture(
        self, entry: _Entry, fn: Callable[..., PyTree], modules: Sequence[nn.Module], arguments: Arguments
    ) -> PyTree:
        """Run the function during a CUDA graph capture.

        Recording would synchronise the device, so only Python is watched.
        """
        capture.refuse(entry.capture_obstacle)
        python = PythonRun(roots_of(fn, modules, arguments), self.accessed)
        args, kwargs = arguments.values
        with python.watched(nullcontext()):
            result = fn(*args, **kwargs)
        capture.refuse(python.obstacle or (None if python.was_covered() else _NOT_SEEN_YET))
        return result

    @interrupts.safe
    def record(self, entry: _Entry, recording: Recording) -> PyTree:
        result = recording.run()
        obstacle = recording.obstacle
        entry.capture_obstacle = recording.recorder.obstacle or capture.host_work_in(recording.graph)
        self.accessed |= recording.python.watcher.accessed
        is_replayable = obstacle is None and recording.python.was_covered()
        if recording.recorder.obstacle is None and entry.confirms(recording) and is_replayable:
            if (program := recording.as_program()) is None:
                obstacle = "some of its work is done where torch's dispatcher does not see it"
            else:
                entry.programs = [program, *entry.programs][:MOST_PROGRAMS]
                entry.misses -= 1  # Every program takes two recordings, which count as one.
                if program.compile_obstacle is not None:
                    self.warn(
                        f"jit cannot compile this function, since {program.compile_obstacle}.",
                        instead="The recorded program runs",
                    )
        # A first call may fill caches that later ones only read.
        entry.obstacles = 0 if obstacle is None else entry.obstacles + 1
        if entry.obstacles > 1:
            self.warn(f"jit cannot replay this function, since {obstacle}. Move that out of the function.")
        return result

    def entry(self, key: Hashable, arguments: Arguments) -> tuple[_Entry, bool]:
        with _lock:
            entry = self.entries.pop(key, None)
            is_new = entry is None
            self.misses += is_new
            self.entries[key] = entry = entry or _Entry(arguments.objects)
            if len(self.entries) > MOST_KEYS:
                self.entries.popitem(last=False)
        return entry, is_new

    def note_replay(self, entry: _Entry, program: JitProgram) -> None:
        entry.misses = max(0, min(entry.misses, _MAX_MISSES) - _MISSES_CANCELLED_PER_REPLAY)
        self.misses = max(0, min(self.misses, 2 * _MAX_MISSES) - _MISSES_CANCELLED_PER_REPLAY)
        if program is not entry.programs[0]:
            entry.programs = [program, *(other for other in entry.programs if other is not program)]

    def warn(self, message: str, instead: str = "The function runs as it is") -> None:
        if instead not in self.warned_of:
            self.warned_of.add(instead)
            warn(f"{message}\n{instead}, which is right but slower.")


def _is_time_to_retry(misses: float) -> bool:
    """Two calls in a row at each power of two from 16 on."""
    calls = int(misses) // 2
    return calls >= 8 and calls.bit_count() == 1
