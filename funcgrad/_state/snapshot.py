"""Everything that some code can reach, as it is now, so that it can be put back or visited again.

Every change to what is owned is undone. A change to the program around the model, such as a list that counts calls, is
undone only if it involves a tensor or an array. What another thread has written stays.
"""

import operator
import threading
import types
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from funcgrad._runtime import interrupts
from funcgrad._runtime.interrupts import Undo
from funcgrad._state import iterators, state_holders, threads, walker
from funcgrad._state.code_uses import Use, names_in
from funcgrad._state.memoised import Memoised, MemoTable
from funcgrad._state.state_holders import MISSING, ArrayTable, Contents, Table, items_of, length_of
from funcgrad._state.usage import Usage
from funcgrad._state.walker import ATOMIC_TYPES, LONGEST_SEARCHED, Walker, is_users_class, is_users_module
from funcgrad._torch import levels, modules

# A model may refer to its trainer, and a notebook's globals to anything. So beyond these limits, a value is copied only
# if the code may change it.
_LONGEST_KEPT = 100_000
_LARGEST_ARRAY = 1 << 16
_LARGEST_OWNED_ARRAY = 1 << 20
_NESTED_OBJECTS = 3
_MOST_DEEP_OBJECTS = 1000
_MOST_VALUES_OF_LONG_CONTAINERS = 20_000
# A larger array, which may be a mapped file, is not copied merely because the code passes it to a function.
_LARGEST_PASSED_ARRAY = 1 << 28
# A larger integer may be an `id`.
_LOWEST_ADDRESS = 1 << 20


class _Thread(threading.local):
    owns_program = False


_thread = _Thread()
interrupts.protect(_thread)


@contextmanager
def owning_program() -> Iterator[None]:
    """In here, snapshots restore closures, globals and classes in full, as they do the model."""
    before = _thread.owns_program
    try:
        _thread.owns_program = True
        yield
    finally:
        _thread.owns_program = before


class Snapshot(Walker):
    """A search from `owned` objects and from functions, through modules, containers, objects, closures and globals."""

    def __init__(self, owned: Iterable[object]) -> None:
        super().__init__()
        self.roots = list(owned)
        self.owns_program = _thread.owns_program
        self.keyed: list[Table] = []
        """The dicts and sets whose keys are tensors, or may be their `id`s."""
        self.names: set[str] = set()
        """The globals and attributes that the code mentions."""
        self.originals: dict[int, tuple[Tensor, Tensor]] = {}
        """By the `id` of each substitute that is in place: itself, and the tensor that it stands for."""
        self.iterators: list[tuple[Table, Hashable, Iterator[object] | None]] = []
        """The place of each iterator that the code uses, and the items that it had left."""
        self.other_frames = threads.other_frames()
        self.deep_objects_left = _MOST_DEEP_OBJECTS
        self.long_values_left = _MOST_VALUES_OF_LONG_CONTAINERS
        self.python_modules: list[types.ModuleType] = []
        self.postponed: list[tuple[object, bool]] = []
        """The values that are beyond a limit, each with whether it is owned."""
        self.search()

    def search(self) -> None:
        self.follow(self.roots[::-1], 0, True)
        self.walk()
        usage: Usage | None = None
        while self.python_modules or self.postponed:
            if self.python_modules:
                self.keep(state_holders.NamesTable(vars(self.python_modules.pop()), self.names, False), 1)
            else:
                usage = usage or Usage(self.roots)
                value, is_owned = self.postponed.pop()
                self.open_postponed(value, usage.use_of(value), is_owned)
            self.walk()

    def open_postponed(self, value: object, use: Use, is_owned: bool) -> None:
        kind = type(value)
        if issubclass(kind, np.ndarray):
            self.open_large_array(cast(NDArray[np.generic], value), use, is_owned)
        elif issubclass(kind, state_holders.CONTAINERS):
            self.open_long_container(cast(Collection[object], value), use, is_owned)
        elif use and iterators.is_native_iterator(kind):
            remaining = iterators.remaining_items(cast(Iterator[object], value))
            for table in self.tables:
                self.iterators += [(table, key, remaining) for key, held in table.saved.items() if held is value]
        elif use:
            self.open_attributes(value, _NESTED_OBJECTS, is_owned)

    def open_large_array(self, array: NDArray[np.generic], use: Use, is_owned: bool) -> None:
        is_passed = use & (Use.PASS | Use.PASS_ITEM) and array.nbytes <= _LARGEST_PASSED_ARRAY
        if is_passed or use & (Use.WRITE | Use.WRITE_ITEM):
            self.tables.append(ArrayTable(array, is_owned))

    def open_long_container(self, container: Collection[object], use: Use, is_owned: bool) -> None:
        if length_of(container) > _LONGEST_KEPT and not isinstance(container, tuple | frozenset):
            if use & (Use.WRITE | Use.PASS):
                self.tables.append(self.table_of(container, is_owned))
            elif not isinstance(container, set):
                self.tables.append(state_holders.TailTable(container, is_owned))
        if Use.WRITE_ITEM in use:
            self.follow(items_of(container), 0, is_owned)

    def open_container(self, container: Collection[object], depth: int, is_owned: bool) -> None:
        length = length_of(container)
        if length > LONGEST_SEARCHED:
            self.open_tuple(container, depth, is_owned)
            if length <= _LONGEST_KEPT:
                self.tables.append(self.table_of(container, is_owned))
            return
        table = self.table_of(container, is_owned)
        self.keep(table, depth)
        key = next(iter(table.saved), None)
        if issubclass(type(key), Tensor) or (type(key) is int and key > _LOWEST_ADDRESS):
            self.keyed.append(table)
            self.follow(table.saved, depth, is_owned)

    def open_tuple(self, values: Collection[object], depth: int, is_owned: bool) -> None:
        length = length_of(values)
        if length <= LONGEST_SEARCHED:
            self.follow(items_of(values), depth, is_owned)
            return
        self.postponed.append((values, is_owned))
        if length <= _LONGEST_KEPT:
            self.follow_long(items_of(values), depth, is_owned)

    def follow_long(self, values: list[object], depth: int, is_owned: bool) -> None:
        """Tensors and tuples in such numbers are data. Only what can be added to is searched."""
        kinds = {
            kind for kind in set(map(type, values)) - ATOMIC_TYPES if not issubclass(kind, Tensor | tuple | np.ndarray)
        }
        if kinds:
            found = [value for value in values if type(value) in kinds][: self.long_values_left]
            self.long_values_left -= len(found)
            self.follow(found, depth, is_owned)

    def open_array(self, array: NDArray[np.generic], depth: int, is_owned: bool) -> None:
        if not array.nbytes or not array.flags.writeable or array.dtype.hasobject:
            return
        if array.nbytes > (_LARGEST_OWNED_ARRAY if is_owned else _LARGEST_ARRAY):
            self.postponed.append((array, is_owned))
        else:
            self.tables.append(ArrayTable(array, is_owned))

    def open_memoised(self, cache: Memoised, depth: int, is_owned: bool) -> None:
        if cache.cache_info().currsize <= _LONGEST_KEPT:
            self.tables.append(MemoTable(cache, False))
        self.follow([cache.__wrapped__], depth, False)

    def open_object(self, value: object, depth: int, is_owned: bool) -> None:
        kind = type(value)
        if walker.is_of_skipped_package(kind):
            return
        if iterators.is_native_iterator(kind):
            if is_owned or self.owns_program:
                self.postponed.append((value, is_owned))
        elif depth < _NESTED_OBJECTS:
            self.open_attributes(value, depth, is_owned)
        elif self.deep_objects_left:
            self.deep_objects_left -= 1
            self.open_attributes(value, depth, is_owned)
        else:
            self.postponed.append((value, is_owned))

    def open_attributes(self, value: object, depth: int, is_owned: bool) -> None:
        super().open_object(value, depth, is_owned)
        if callable(value) or is_users_class(type(value)):
            self.follow([type(value)], depth + 1, False)

    def open_method(self, method: types.MethodType, depth: int, is_owned: bool) -> None:
        # The list behind `record = log.append` is the program's.
        if isinstance(method, types.MethodType):
            super().open_method(method, depth, is_owned)
            self.follow(_methods(type(method.__self__), [method.__func__]), depth, False)
        else:
            super().open_method(method, depth, False)

    def open_class(self, kind: type, depth: int, is_owned: bool) -> None:
        """Its attributes, and the methods that a call of an instance leads to, or that the code so far mentions."""
        if kind.__module__.startswith(("torch.", "funcgrad.", "builtins")) and not modules.is_parametrized_class(kind):
            return
        own = [base for base in kind.__mro__ if is_users_class(base) or modules.is_parametrized_class(base)]
        self.tables += [state_holders.ClassTable(base, modules.is_parametrized_class(base)) for base in own]
        entries = [getattr(kind, "forward" if issubclass(kind, nn.Module) else "__call__", None)]
        entries += [vars(base)[name] for base in own for name in self.names & vars(base).keys()]
        self.follow(_methods(kind, entries), depth, False)

    def open_python_module(self, module: types.ModuleType, depth: int, is_owned: bool) -> None:
        if is_users_module(module):
            self.python_modules.append(module)

    def open_function(self, function: types.FunctionType, depth: int, is_owned: bool) -> None:
        if walker.is_torchs_or_ours(function):
            self.follow(walker.closed_over_functions(function), depth, False)
            return
        self.follow([function.__defaults__, function.__kwdefaults__, vars(function)], depth, False)
        self.keep_cells(function, depth)
        names = names_in(function.__code__)
        self.names.update(names)
        table = state_holders.NamesTable(function.__globals__, names, False)
        for name, value in table.saved.items():
            if issubclass(type(value), Tensor):
                self.places.setdefault(table, []).append(name)
            if walker.is_searched(value, function.__globals__):
                self.follow([value], depth, False)
        self.tables.append(table)

    def substitute(self, substitutes: Mapping[int, Tensor]) -> None:
        """Put other tensors in the places of those with these `id`s, and stand-ins in the places of iterators."""
        self.originals.update({id(t): (t, self.tensors[key]) for key, t in substitutes.items() if key in self.tensors})
        for table, keys in self.places.items():
            saved = table.saved
            changes: Contents = {key: substitutes[id(saved[key])] for key in keys if id(saved[key]) in substitutes}
            if changes:
                table.update(changes)
        for table in self.keyed:
            table.write({_substituted(key, substitutes): value for key, value in table.read().items()})
        stand_ins: dict[int, object] = {}
        for table, key, remaining in self.iterators:
            iterator = table.saved[key]
            if table.read().get(key) is iterator:
                stand_in = iterators.IteratorStandIn(f"`{key}`, a {type(iterator).__name__}", remaining)
                table.update({key: stand_ins.setdefault(id(iterator), stand_in)})

    def assignable(self) -> set[int]:
        """The `id`s of the tensors that `substitute` reaches."""
        return {id(table.saved[key]) for table, keys in self.places.items() for key in keys}

    def changed_tables(self, candidates: Iterable[Table]) -> list[Table]:
        """Those that have changed, and a table for each container that was empty and no longer is."""
        filled = [self.table_of(holder, True) for holder in filter(None, self.empty)]
        for table in filled:
            table.saved = {}
        return [*filled, *(table for table in candidates if table.has_changed())]

    def contents_of(self, table: Table, kept: Collection[int] = ()) -> Contents:
        """What it holds now, with the originals in place of their substitutes, but for those with the `id`s `kept`."""
        originals = self.originals
        now = {
            key: originals[id(value)][1] if id(value) in originals and id(value) not in kept else value
            for key, value in table.read().items()
        }
        if table not in self.keyed:
            return now
        back = {key: original for key, (_, original) in originals.items()}
        return {_substituted(key, back): value for key, value in now.items()}

    def restore(self, detector: state_holders.ChangeDetector | None = None) -> None:
        """Undo what has changed. A detector for the tables, made with the snapshot, speeds up many restores."""
        candidates = detector.others if detector is not None and detector.is_identical() else self.tables
        changed = self.changed_tables(candidates)
        # An array goes with the numbers that say which parts of it are filled.
        has_array = any(type(table) is ArrayTable and not table.is_owned for table in changed)
        undone = [table for table in changed if self.is_undone(table, self.owns_program or has_array)]
        self.write({table: table.saved for table in undone}, self.other_frames)
        _set_classes(self.objects, self.classes)
        self.originals.clear()

    def is_undone(self, table: Table, owns_program: bool) -> bool:
        """Whether a change to this table is undone."""
        if table.is_owned or table in self.keyed or (owns_program and type(table) is not MemoTable):
            return True
        return _differ_in_tensors(table.read(), table.saved)

    def write(self, contents: Mapping[Table, Contents], earlier_frames: list[types.FrameType]) -> None:
        """Write these contents, but keep what other threads have written since they were at those frames."""
        others = threads.OtherThreads(earlier_frames, self.roots, self.is_from_call)
        if others.frames:
            merge = others.with_their_writes
            contents = {table: merge(table, self.contents_of(table), wanted) for table, wanted in contents.items()}
        for table, wanted in contents.items():
            table.write(wanted)

    def is_from_call(self, value: object) -> bool:
        """Whether it is a stand-in, or holds a tensor of a transform or one computed from the call's parameters."""
        if type(value) is iterators.IteratorStandIn:
            return True
        own = [*self.tensors.values(), *(substitute for substitute, _ in self.originals.values())]
        leaves = {leaf for tensor in own if tensor.requires_grad for leaf in modules.leaves_of(tensor) or [id(tensor)]}
        return any(levels.is_wrapped(t) or modules.leaves_of(t) & leaves for t in tensors_in([value]))

    def ignore_counters(self) -> None:
        """Leave alone from now on what is not owned and has just been changed by the code itself, without tensors."""

        def is_counter(table: Table) -> bool:
            return table not in self.places and table.has_changed() and not self.is_undone(table, False)

        self.tables = [table for table in self.tables if not is_counter(table)]

    @contextmanager
    def revisited(self, substitutes: Mapping[int, Tensor]) -> Iterator[None]:
        """Go back to the snapshot for a while, with substitutes for some tensors, and then return to the present."""
        present = {table: table.read() for table in self.changed_tables(self.tables)}
        classes = list(map(type, self.objects))
        frames = threads.other_frames()
        originals = self.originals.copy()

        def restore_present() -> None:
            # A container that was empty has a new table each time, so it is listed twice. The later entry counts.
            changed = {table: table.saved for table in self.changed_tables(self.tables)}
            self.write(changed | present, frames)
            _set_classes(self.objects, classes)
            self.originals = originals

        with Undo(restore_present):
            for table in present:
                table.write(table.saved)
            _set_classes(self.objects, self.classes)
            self.substitute(substitutes)
            yield


def _set_classes(objects: list[object], classes: list[type]) -> None:
    if not all(map(operator.is_, map(type, objects), classes)):
        for value, kind in zip(objects, classes):
            if type(value) is not kind:
                object.__setattr__(value, "__class__", kind)


def _substituted(key: object, substitutes: Mapping[int, Tensor]) -> object:
    if type(key) is int:
        return id(substitutes[key]) if key in substitutes else key
    return substitutes.get(id(key), key)


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    """With those that a finished transform has left behind."""
    return [cast(Tensor, value) for value in Snapshot(values).seen.values() if issubclass(type(value), Tensor)]


def _differ_in_tensors(now: Contents, saved: Contents) -> bool:
    changed = [(key, value) for key, value in now.items() if saved.get(key, MISSING) is not value]
    changed += [(key, value) for key, value in saved.items() if now.get(key, MISSING) is not value]
    return bool(tensors_in(changed))


def _methods(kind: type, entries: list[object]) -> list[object]:
    """Some methods, and the methods and other attributes of their class that they mention, directly or not."""
    own = [vars(base) for base in kind.__mro__ if not base.__module__.startswith(("torch.", "builtins"))]
    if not own:
        return []
    found = {id(entry): entry for entry in entries}
    pending = list(entries)
    while pending:
        function = pending.pop()
        function = getattr(function, "__wrapped__", function)
        if not isinstance(function, types.FunctionType):
            continue
        for namespace in own:
            for name in namespace.keys() & names_in(function.__code__):
                if id(namespace[name]) not in found:
                    found[id(namespace[name])] = namespace[name]
                    pending.append(namespace[name])
    return list(found.values())
