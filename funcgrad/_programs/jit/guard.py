"""Whether a call has left Python's state alone, and whether a later call finds it the same."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from torch import Tensor

from funcgrad._programs.jit.arguments import layout_of
from funcgrad._programs.jit.state import GuardedState
from funcgrad._programs.jit.watching import AccessLog, Watcher
from funcgrad._state.random import RandomState
from funcgrad._state.state_holders import ChangeDetector
from funcgrad._torch import operators, replaying


class PythonRun:
    """Python's side of one call. `known` is what earlier calls have accessed.

    State can be compared only if it was copied beforehand. So a first call shows what to copy, and a second one, which
    consults nothing more, shows that it stays the same.
    """

    def __init__(self, roots: list[object], known: AccessLog) -> None:
        self.roots = roots
        self.watcher = Watcher()
        self.before = GuardedState(roots, known)
        self.after = self.before
        """The state after the call, limited to what the call could read."""
        self.obstacle: str | None = None

    @contextmanager
    def watched(self, recording: AbstractContextManager[object]) -> Iterator[None]:
        random = RandomState()
        random.include(self.before.generators)
        guard = StateGuard(self.before, [])
        with recording, self.watcher.watching():
            yield
        self.after = GuardedState(self.roots, self.watcher.accessed)
        if random.has_moved_outside_torch():
            self.obstacle = "it draws random numbers with Python or NumPy"
        elif (name := guard.failure()) is not None:
            self.obstacle = f"it changes `{name}`"
        else:
            self.obstacle = self.watcher.obstacle or self.after.obstacle

    def was_covered(self) -> bool:
        """Whether all that the call could read or write was copied before it."""
        has_functions = set(self.before.functions).issuperset(self.after.functions)
        return has_functions and not self.before.is_too_large and self.before.opened.has_names_of(self.after.opened)


class StateGuard:
    """A state in the form that is quickest to check, with the layouts and hooks of its tensors and the `used` ones."""

    def __init__(self, state: GuardedState, used: Sequence[Tensor]) -> None:
        self.state = state
        self.tensors = list({id(t): t for t in [*used, *state.tensors.values()] if operators.is_dense(t)}.values())
        self.layouts = list(map(layout_of, self.tensors))
        tracked = [tensor for tensor in self.tensors if tensor.requires_grad]
        state.watch("a tensor's hooks", functools.partial(replaying.hooks_of, tracked))
        state.pending.clear()
        state.forget_weakly_held()
        self.detector = ChangeDetector(state.tables)

    def failure(self) -> str | None:
        """The name of something that has changed, if anything has."""
        state = self.state
        if not self.detector.is_identical() or any(state.empty) or list(map(type, state.objects)) != state.classes:
            if (name := state.changed()) is not None:
                return name
            self.detector.mark_unchanged()
        if list(map(layout_of, self.tensors)) != self.layouts:
            return "a tensor's layout or requires_grad"
        return next(state.changes(self.detector.others), None)
