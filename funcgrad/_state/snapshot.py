"""Everything that some code can reach, as it is now, so that it can be put back or visited again.

Every change to what is owned is undone. A change to the program around the model, such as a list that counts calls, is
undone only if it involves a tensor. Where another thread may have made a change, only the call's tensors are removed.
"""

import functools
import operator
import types
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from funcgrad._runtime.interrupts import Undo
from funcgrad._state import state_holders, threads
from funcgrad._state.memoised import MemoTable
from funcgrad._state.state_holders import MISSING, Contents, Table, are_same
from funcgrad._state.walker import ATOMIC_TYPES, Walker, is_installed, is_users_class, is_users_module
from funcgrad._torch import levels, modules

# The search is bounded, since a model may refer to its trainer, and a notebook's globals to anything.
_LONGEST_SEARCHED = 2000
_LONGEST_KEPT = 100_000
_LARGEST_ARRAY = 1 << 16
_LARGEST_OWNED_ARRAY = 1 << 20
_NESTED_OBJECTS = 3
_MOST_DEEP_OBJECTS = 1000
_MOST_VALUES_OF_LONG_CONTAINERS = 20_000
# A larger integer may be an `id`.
_LOWEST_ADDRESS = 1 << 20

# Objects that other threads change while a call runs, or that exist to count calls.
_SKIPPED_PACKAGES = frozenset(
    "_thread threading queue logging multiprocessing concurrent asyncio weakref unittest _pytest tqdm IPython "  # noqa: SIM905
    "ipykernel ipywidgets".split()
)


class Snapshot(Walker):
    """A search from `owned` objects and from functions, through modules, containers, objects, closures and globals."""

    def __init__(self, owned: Iterable[object]) -> None:
        super().__init__()
        self.keyed: list[Table] = []
        """The dicts and sets whose keys are tensors, or may be their `id`s."""
        self.names: set[str] = set()
        """The globals and attributes that the code mentions."""
        self.originals: dict[int, tuple[Tensor, Tensor]] = {}
        """By the `id` of each substitute that is in place: itself, and the tensor that it stands for."""
        self.other_frames = threads.other_frames()
        self.deep_objects_left = _MOST_DEEP_OBJECTS
        self.long_values_left = _MOST_VALUES_OF_LONG_CONTAINERS
        self.python_modules: list[types.ModuleType] = []
        self.follow(list(owned)[::-1], 0, True)
        self.walk()
        while self.python_modules:
            namespace = vars(self.python_modules.pop())
            self.keep(state_holders.NamesTable(namespace, self.names, False), 1)
            self.walk()

    def open_container(self, container: Any, depth: int, is_owned: bool) -> None:
        if len(container) > _LONGEST_KEPT:
            if not isinstance(container, set):
                self.tables.append(state_holders.TailTable(container, is_owned))
            return
        table = (
            state_holders.DictTable(container, is_owned)
            if type(container) is dict
            else self.table_of(container, is_owned)
        )
        if len(container) > _LONGEST_SEARCHED:
            self.tables.append(table)
            self.follow_long(list(table.saved.values()), depth, is_owned)
            return
        self.keep(table, depth)
        key = next(iter(table.saved), None)
        if issubclass(type(key), Tensor) or (type(key) is int and key > _LOWEST_ADDRESS):
            self.keyed.append(table)
            self.follow(table.saved, depth, is_owned)

    def follow_long(self, values: list[object], depth: int, is_owned: bool) -> None:
        """Tensors and tuples in such numbers are data. Only what can be added to is searched."""
        kinds = {
            kind for kind in set(map(type, values)) - ATOMIC_TYPES if not issubclass(kind, Tensor | tuple | np.ndarray)
        }
        if kinds:
            found = [value for value in values if type(value) in kinds][: self.long_values_left]
            self.long_values_left -= len(found)
            self.follow(found, depth, is_owned)

    def open_tuple(self, values: Collection[object], depth: int, is_owned: bool) -> None:
        if len(values) <= _LONGEST_SEARCHED:
            self.follow(values, depth, is_owned)
        elif len(values) <= _LONGEST_KEPT:
            self.follow_long(list(values), depth, is_owned)

    def open_array(self, array: NDArray[np.generic], depth: int, is_owned: bool) -> None:
        limit = _LARGEST_OWNED_ARRAY if is_owned else _LARGEST_ARRAY
        if 0 < array.nbytes <= limit and array.flags.writeable and not array.dtype.hasobject:
            self.tables.append(state_holders.ArrayTable(array, is_owned))

    def open_memoised(self, cache: Any, depth: int, is_owned: bool) -> None:
        if cache.cache_info().currsize <= _LONGEST_KEPT:
            self.tables.append(MemoTable(cache, False))
        self.follow([cache.__wrapped__], depth, False)

    def open_object(self, value: object, depth: int, is_owned: bool) -> None:
        kind = type(value)
        if (kind.__module__ or "").partition(".")[0] in _SKIPPED_PACKAGES:
            return
        if depth >= _NESTED_OBJECTS:
            if not self.deep_objects_left:
                return
            self.deep_objects_left -= 1
        super().open_object(value, depth, is_owned)
        if callable(value) or is_users_class(kind):
            self.follow([kind], depth + 1, False)

    def open_method(
        self, method: types.MethodType | types.BuiltinMethodType | types.MethodWrapperType, depth: int, is_owned: bool
    ) -> None:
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
        namespace = function.__globals__
        if namespace.get("__name__", "").startswith(("torch.", "funcgrad.")):
            # These hold no state of the model's, but their decorators hold the user's functions.
            self.follow(_closed_over_functions(function), depth, False)
            return
        self.follow([function.__defaults__, function.__kwdefaults__, vars(function)], depth, False)
        self.keep_cells(function, depth)
        names = _names_in(function.__code__)
        self.names.update(names)
        table = state_holders.NamesTable(namespace, names, False)
        for name, value in table.saved.items():
            # The functions of other libraries are not searched.
            if type(value) is types.FunctionType and not _is_same_file_or_users(value, namespace):
                continue
            if issubclass(type(value), Tensor):
                self.places.setdefault(table, []).append(name)
            if not issubclass(type(value), type) or is_users_class(value):  # type: ignore[arg-type]
                self.follow([value], depth, False)
        self.tables.append(table)

    def substitute(self, substitutes: Mapping[int, Tensor]) -> None:
        """Put other tensors in the places of those with these `id`s."""
        for table, keys in self.places.items():
            changes: Contents = {}
            for key in keys:
                original: Any = table.saved[key]
                if id(original) in substitutes:
                    changes[key] = substitute = substitutes[id(original)]
                    self.originals[id(substitute)] = substitute, original
            if changes:
                table.update(changes)
        for table in self.keyed:
            table.write({_substituted(key, substitutes): value for key, value in table.read().items()})

    def assignable(self) -> set[int]:
        """The `id`s of the tensors that `substitute` reaches."""
        return {id(table.saved[key]) for table, keys in self.places.items() for key in keys}

    def restore(self, sweep: state_holders.ChangeDetector | None = None) -> None:
        """Undo what has changed since the snapshot. A sweep of its tables, made at once, speeds up many restores."""
        candidates = sweep.others if sweep is not None and sweep.is_identical() else self.tables
        writer = _ThreadAwareWriter(self, self.other_frames)
        for table in candidates:
            if not table.has_changed():
                continue
            if table.is_owned or table in self.keyed or _differ_in_tensors(table.read(), table.saved):
                writer.write(table, table.saved)
        for holder in filter(None, self.empty):
            table = self.table_of(holder, True)
            table.saved = {}
            writer.write(table, {})
        _set_classes(self.objects, self.classes)
        self.originals.clear()

    def ignore_counters(self) -> None:
        """Leave alone from now on what is not owned and has just been changed by the code itself, without tensors."""

        def is_counter(table: Table) -> bool:
            if table.is_owned or table in self.places or table in self.keyed:
                return False
            return table.has_changed() and not _differ_in_tensors(table.read(), table.saved)

        self.tables = [table for table in self.tables if not is_counter(table)]

    @contextmanager
    def revisited(self, substitutes: Mapping[int, Tensor]) -> Iterator[None]:
        """Go back to the snapshot for a while, with substitutes for some tensors, and then return to the present."""
        filled = [self.table_of(holder, True) for holder in filter(None, self.empty)]
        for table in filled:
            table.saved = {}
        present = {table: table.read() for table in [*filled, *self.tables] if table.has_changed()}
        classes = list(map(type, self.objects))
        frames = threads.other_frames()
        originals = self.originals.copy()

        def restore_present() -> None:
            writer = _ThreadAwareWriter(self, frames)
            for table in [*filled, *self.tables]:
                if table in present or table.has_changed():
                    writer.write(table, present.get(table, table.saved))
            refilled = {id(table.holder) for table in filled}
            for holder in filter(None, self.empty):
                if id(holder) not in refilled:
                    holder.clear()
            _set_classes(self.objects, classes)
            self.originals = originals

        with Undo(restore_present):
            for table in present:
                table.write(table.saved)
            _set_classes(self.objects, self.classes)
            self.substitute(substitutes)
            yield


class _ThreadAwareWriter:
    """Writes old contents back, but keeps what another thread may have put there since the snapshot's were in place.

    Python does not say which thread wrote. A write counts as another thread's only if that thread's code reaches the
    place, and if the place is owned, only if that code names it and the call's own does not.
    """

    def __init__(self, snapshot: Snapshot, earlier_frames: list[types.FrameType]) -> None:
        self.snapshot = snapshot
        self.frames = [*earlier_frames, *threads.other_frames()]

    @functools.cached_property
    def others(self) -> threads.OtherThreads:
        return threads.OtherThreads(self.frames)

    @functools.cached_property
    def reached(self) -> set[int]:
        found = Snapshot(self.others.values)
        return {*found.seen, *map(id, found.empty), *self.others.namespaces}

    def write(self, table: Table, contents: Contents) -> None:
        if self.frames and not isinstance(table, state_holders.ArrayTable) and table not in self.snapshot.keyed:
            contents = self.with_foreign_changes(table, contents)
        table.write(contents)

    def with_foreign_changes(self, table: Table, contents: Contents) -> Contents:
        originals, saved = self.snapshot.originals, table.saved
        now = {key: originals[id(v)][1] if id(v) in originals else v for key, v in table.read().items()}
        if are_same(now, saved):
            return contents
        may_be_foreign = self.foreign_keys(table)
        if isinstance(table.holder, list | deque):
            if not may_be_foreign(None):
                return contents
            old, new = list(saved.values()), list(now.values())
            is_extended = len(new) >= len(old) and all(map(operator.is_, new, old))
            start, rest = (list(contents.values()), new[len(old) :]) if is_extended else ([], new)
            known = set(map(id, old))
            return dict(
                enumerate(start + [value for value in rest if id(value) in known or not self.holds_call_tensor(value)])
            )
        merged = dict(contents)
        for key in filter(may_be_foreign, {**saved, **now}):
            if key not in now:
                merged.pop(key, None)
            elif now[key] is not saved.get(key, MISSING) and not self.holds_call_tensor(now[key]):
                merged[key] = now[key]
        return merged

    def foreign_keys(self, table: Table) -> Callable[[Hashable], bool]:
        """Tells for each key of the table whether another thread may have written it."""
        others, own_names = self.others, self.snapshot.names
        if isinstance(table, state_holders.CellTable | state_holders.NamesTable):
            return lambda key: key in others.assigned
        if id(table.holder) not in self.reached:
            return lambda key: False
        if not table.is_owned:
            return lambda key: True
        labels = {key for each in self.snapshot.tables for key, value in each.saved.items() if value is table.holder}
        if not labels:
            return lambda key: key in others.assigned and key not in own_names
        is_referenced = any(value is table.holder for value in others.values) or bool(labels & others.names)
        return lambda key: is_referenced and not labels & own_names

    def holds_call_tensor(self, value: object) -> bool:
        """Whether it holds a tensor that belongs to a transform, or was computed from the call's parameters."""
        own = [*self.snapshot.tensors.values(), *(substitute for substitute, _ in self.snapshot.originals.values())]
        leaves = {leaf for tensor in own if tensor.requires_grad for leaf in modules.leaves_of(tensor) or [id(tensor)]}
        return any(levels.is_wrapped(t) or modules.leaves_of(t) & leaves for t in _tensors_in([value]))


def _set_classes(objects: list[object], classes: list[type]) -> None:
    if not all(map(operator.is_, map(type, objects), classes)):
        for value, kind in zip(objects, classes):
            if type(value) is not kind:
                object.__setattr__(value, "__class__", kind)


def _substituted(key: object, substitutes: Mapping[int, Tensor]) -> object:
    if type(key) is int:
        return id(substitutes[key]) if key in substitutes else key
    return substitutes.get(id(key), key)


def _tensors_in(values: list[object]) -> list[Any]:
    """With those that a finished transform has left behind."""
    return [value for value in Snapshot(values).seen.values() if issubclass(type(value), Tensor)]


def _differ_in_tensors(now: Contents, saved: Contents) -> bool:
    changed = [(key, value) for key, value in now.items() if saved.get(key, MISSING) is not value]
    changed += [(key, value) for key, value in saved.items() if now.get(key, MISSING) is not value]
    return bool(_tensors_in(list(changed)))


def _is_same_file_or_users(function: types.FunctionType, namespace: dict[str, object]) -> bool:
    """Whether it is from the same file, or from another of the user's own."""
    return function.__globals__ is namespace or not is_installed(function.__code__.co_filename)


def _closed_over_functions(function: types.FunctionType) -> list[object]:
    values = [
        value for cell in function.__closure__ or () for value in state_holders.CellTable(cell, "").saved.values()
    ]
    values += [item for value in values if isinstance(value, list | tuple) for item in value[:_LONGEST_SEARCHED]]
    return list(filter(callable, values))


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    """The globals and attributes that some code mentions, with those of the functions that it defines."""
    inner = [name for part in code.co_consts if isinstance(part, types.CodeType) for name in _names_in(part)]
    return tuple(dict.fromkeys([*code.co_names, *inner]))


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
            for name in namespace.keys() & _names_in(function.__code__):
                if id(namespace[name]) not in found:
                    found[id(namespace[name])] = namespace[name]
                    pending.append(namespace[name])
    return list(found.values())
