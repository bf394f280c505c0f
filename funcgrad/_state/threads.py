"""Tell the writes of other threads from those of the call, so that a snapshot undoes only the call's.

Python does not record which thread wrote a value. So a write is the call's if the call's code can have made it, and
another thread's if only that thread's code can.
"""

import functools
import operator
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterator

from funcgrad._state import code_uses
from funcgrad._state.code_uses import Use
from funcgrad._state.state_holders import MISSING, ArrayTable, CellTable, Contents, NamesTable, Table, differences
from funcgrad._state.usage import Usage
from funcgrad._state.walker import ATOMIC_TYPES, is_installed

_POOL_MODULES = "concurrent.futures.thread", "multiprocessing.pool"


def other_frames() -> list[types.FrameType]:
    """Where the other threads are now. A frame keeps its variables after its thread has ended."""
    if threading.active_count() == 1:
        return []
    frames = sys._current_frames()  # noqa: SLF001
    del frames[threading.get_ident()]
    return list(frames.values())


class OtherThreads:
    """The threads of these frames and those that run now, beside a call whose code starts from `roots`."""

    def __init__(
        self, earlier_frames: list[types.FrameType], roots: list[object], is_from_call: Callable[[object], bool]
    ) -> None:
        self.frames = [frame for innermost in (*earlier_frames, *other_frames()) for frame in _stack_of(innermost)]
        self.roots = roots
        self.is_from_call = is_from_call

    @functools.cached_property
    def ours(self) -> Usage:
        return Usage(self.roots)

    @functools.cached_property
    def theirs(self) -> Usage:
        # A thread's target may not have begun, or may have ended.
        selves = [frame.f_locals.get("self") for frame in self.frames if frame.f_globals is vars(threading)]
        threads = [thread for thread in selves if isinstance(thread, threading.Thread)]
        roots = [value for thread in threads for value in list(vars(thread).values())]
        return Usage(roots, [frame for frame in self.frames if not is_installed(frame.f_code.co_filename)])

    @functools.cached_property
    def has_pool(self) -> bool:
        """A pool's task may begin and end between two looks at the threads, and leave no frame to go by."""
        return any(frame.f_globals.get("__name__") in _POOL_MODULES for frame in self.frames)

    def with_their_writes(self, table: Table, now: Contents, contents: Contents) -> Contents:
        """`contents`, with the changes from `table.saved` to `now` that another thread has made."""
        changes = differences(table.saved, now)
        if not changes:
            return contents
        if isinstance(table, ArrayTable):
            return now if self.is_theirs(table, None, None) else contents
        if isinstance(table.holder, list | deque):
            return self.merged_sequence(table.saved, now, contents) if self.is_theirs(table, None, None) else contents
        merged = dict(contents)
        for key, value in changes.items():
            if not self.is_theirs(table, key, value):
                continue
            if value is MISSING:
                merged.pop(key, None)
            elif not self.is_from_call(value):
                merged[key] = value
        return merged

    def merged_sequence(self, saved: Contents, now: Contents, contents: Contents) -> Contents:
        old, new = list(saved.values()), list(now.values())
        is_extended = len(new) >= len(old) and all(map(operator.is_, new, old))
        start, rest = (list(contents.values()), new[len(old) :]) if is_extended else ([], new)
        known = set(map(id, old))
        kept = [value for value in rest if id(value) in known or not self.is_from_call(value)]
        return dict(enumerate(start + kept))

    def is_theirs(self, table: Table, key: Hashable, value: object) -> bool:
        """Whether another thread has put this value under this key."""
        if isinstance(table, CellTable | NamesTable):
            return self.theirs.assigns(key)
        is_reached = id(table.holder) in self.theirs.seen
        # Nothing shows what a pool's task did, so it is credited only with a setting, such as a number or a string.
        is_setting = key is not None and type(value) in ATOMIC_TYPES and id(table.holder) in self.ours.attribute_dicts
        if not (is_reached or (self.has_pool and is_setting)):
            return False
        if is_reached and not table.is_owned:
            return True
        if id(table.holder) in self.ours.attribute_dicts or id(table.holder) in self.theirs.attribute_dicts:
            return self.is_their_attribute(key, value)
        return self.is_their_entry(table.holder, key)

    def is_their_attribute(self, name: Hashable, value: object) -> bool:
        ours = self.ours
        if ours.assigns(name):
            return False
        if self.theirs.assigns(name):
            return True
        # Neither code shows the write. A setting that ours reads, and cannot set by a computed name, is theirs.
        is_only_read = name in ours.words and ours.words.isdisjoint(code_uses.ASSIGNING_FUNCTIONS)
        return is_only_read and type(value) in ATOMIC_TYPES

    def is_their_entry(self, container: object, key: Hashable) -> bool:
        our_use, their_use = self.ours.use_of(container), self.theirs.use_of(container)
        if our_use and hasattr(type(container), "__missing__"):
            # Reading a `defaultdict` adds the key.
            our_use |= Use.WRITE
        writes = Use.WRITE | Use.WRITE_ITEM if key is None else Use.WRITE
        if our_use & writes:
            return bool(their_use) and key in self.theirs.words and key not in self.ours.words
        if Use.PASS in our_use:
            return bool(their_use & writes)
        return bool(our_use or their_use & (writes | Use.PASS))


def _stack_of(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
