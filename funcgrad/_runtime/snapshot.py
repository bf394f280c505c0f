"""Everything that some code can reach, as it is now, so that it can be put back or visited again.

What hangs on a module or on a given object, through attributes and containers, is *owned*: every change to it is
undone. What is reached only through a closure or a global, such as a list that counts calls, belongs to the program
around the model. A change to that is undone only if it involves a tensor.
"""

import functools
import random
import types
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from funcgrad._runtime import tables
from funcgrad._runtime.interrupts import Undo
from funcgrad._runtime.random import Source
from funcgrad._runtime.tables import Contents, Table, are_same
from funcgrad._torch import modules

# The search is bounded, since a model may refer to its trainer, and a notebook's globals to anything.
_LONGEST_SEARCHED = 2000
_LONGEST_KEPT = 100_000
_LARGEST_ARRAY = 1 << 16
_LARGEST_OWNED_ARRAY = 1 << 20
_NESTED_OBJECTS = 3
_MOST_DEEP_VALUES = 100
# A larger integer may be an `id`.
_LOWEST_ADDRESS = 1 << 20

_INERT = frozenset(
    {str, bytes, int, float, bool, complex, types.NoneType, types.ModuleType, torch.dtype, torch.device, torch.Size}
)
_MEMOISED = type(functools.cache(len))
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
# Objects that other threads change while a call runs, or that exist to count calls.
_MACHINERY = frozenset(
    "_thread threading queue logging multiprocessing concurrent asyncio weakref unittest _pytest tqdm IPython "  # noqa: SIM905
    "ipykernel ipywidgets".split()
)

Reached = tuple[object, int, bool]
"""A value, how many objects lie on the way to it, and whether it is owned."""


class Unwatched:
    """For objects that a jitted function reaches but whose state means nothing to its result."""


class Snapshot:
    """A search from `owned` objects and from functions, through modules, containers, objects, closures and globals."""

    def __init__(self, owned: Iterable[object]) -> None:
        self.tables: list[Table] = []
        self.empty: list[Any] = []
        """Owned dicts and sets with nothing in them. A module has a dozen, so they get no table each."""
        self.tensors: dict[int, Tensor] = {}
        self.places: dict[Table, list[Hashable]] = {}
        """The keys under which each table holds a tensor. A tensor in a tuple has no place."""
        self.keyed: list[Table] = []
        """The dicts and sets whose keys are tensors, or may be their `id`s."""
        self.modules: list[nn.Module] = []
        self.generators: list[Source] = []
        self.scripted: set[int] = set()
        """The tensors of TorchScript modules, whose uses no rule sees."""
        self._seen: dict[int, object] = {}
        self._pending: deque[Reached] = deque((root, 0, True) for root in owned)
        deep_values_left = _MOST_DEEP_VALUES
        while self._pending:
            value, depth, is_owned = self._pending.popleft()
            if id(value) in self._seen:
                continue
            if depth > _NESTED_OBJECTS:
                if not (is_owned and deep_values_left):
                    continue
                deep_values_left -= 1
            self._seen[id(value)] = value
            self._open(value, depth, is_owned)

    def _follow(self, values: Iterable[object], depth: int, is_owned: bool) -> None:
        found = [(value, depth, is_owned) for value in values if type(value) not in _INERT]
        # Owned values go first, so that one that a closure refers to as well counts as owned.
        if is_owned:
            self._pending.extendleft(found)
        else:
            self._pending.extend(found)

    def _keep(self, table: Table) -> Table:
        self.tables.append(table)
        keys = [key for key, value in table.saved.items() if isinstance(value, Tensor)]
        if keys:
            self.places[table] = keys
        return table

    def _open(self, value: Any, depth: int, is_owned: bool) -> None:
        if isinstance(value, Tensor):
            self._open_tensor(value, depth)
        elif isinstance(value, nn.Module):
            self._open_module(value, depth)
        elif isinstance(value, dict | list | deque | set):
            self._open_container(value, depth, is_owned)
        elif isinstance(value, tuple):
            self._follow(value[:_LONGEST_SEARCHED], depth, is_owned)
        elif isinstance(value, types.FunctionType):
            self._open_function(value, depth)
        elif isinstance(value, types.MethodType):
            self._follow([value.__self__, *_methods(type(value.__self__), value.__func__)], depth, is_owned)
        elif isinstance(value, functools.partial):
            self._follow([value.func, value.args, value.keywords], depth, is_owned)
        elif isinstance(value, np.ndarray):
            limit = _LARGEST_OWNED_ARRAY if is_owned else _LARGEST_ARRAY
            if 0 < value.nbytes <= limit and value.flags.writeable and not value.dtype.hasobject:
                self.tables.append(tables.ArrayTable(value, is_owned))
        elif isinstance(value, _MEMOISED):
            if value.cache_info().currsize <= _LONGEST_SEARCHED:
                self.tables.append(tables.MemoTable(value, True))
        elif isinstance(value, weakref.WeakKeyDictionary):
            self._follow([vars(value)["data"]], depth, is_owned)
        elif isinstance(value, _GENERATORS):
            self.generators.append(value)
        elif not isinstance(value, type) and (type(value).__module__ or "").partition(".")[0] not in _MACHINERY:
            self._open_object(value, depth, is_owned)

    def _open_tensor(self, tensor: Tensor, depth: int) -> None:
        """Libraries keep state in a parameter's attributes, such as the scales of a quantised weight."""
        self.tensors[id(tensor)] = tensor
        if isinstance(tensor, nn.Parameter):
            if attributes := vars(tensor):
                self._follow([attributes], depth, True)
            else:
                self.empty.append(attributes)

    def _open_container(self, container: Sized, depth: int, is_owned: bool) -> None:
        if len(container) > _LONGEST_KEPT:
            return
        if isinstance(container, dict):
            table = self._keep(tables.DictTable(container, is_owned))
        elif isinstance(container, list | deque):
            table = self._keep(tables.ListTable(container, is_owned))
        else:
            table = self._keep(tables.SetTable(container, is_owned))
        if len(table.saved) <= _LONGEST_SEARCHED:
            self._follow(table.saved.values(), depth, is_owned)
            key = next(iter(table.saved), None)
            if isinstance(key, Tensor) or (type(key) is int and key > _LOWEST_ADDRESS):
                self.keyed.append(table)
                self._follow(table.saved, depth, is_owned)

    def _open_object(self, value: object, depth: int, is_owned: bool) -> None:
        if isinstance(getattr(value, "__dict__", None), dict):
            self._follow([vars(value)], depth + 1, is_owned)
        if getattr(type(value), "__slots__", None):
            self._follow(self._keep(tables.SlotsTable(value, is_owned)).saved.values(), depth + 1, is_owned)
        if callable(value):
            self._follow(_methods(type(value), type(value).__call__), depth + 1, False)

    def _open_module(self, module: nn.Module, depth: int) -> None:
        """A module owns what it holds, however it was reached."""
        self.modules.append(module)
        attributes = tables.DictTable(vars(module), True)
        if isinstance(module, torch.jit.ScriptModule):
            self.tables.append(attributes)
            for holder, names in modules.scripted_tables(module):
                tensors = self._keep(tables.NamesTable(holder, names, True)).saved.values()
                self.scripted.update(map(id, tensors))
                self._follow(tensors, depth, True)
            self._follow([*module.children(), *modules.hook_tables(module)], depth, True)
            return
        for value in self._keep(attributes).saved.values():
            if type(value) in _INERT:
                continue
            if type(value) in modules.TABLE_TYPES and not value:
                self.empty.append(value)
            else:
                self._pending.appendleft((value, depth, True))
        if id(type(module)) not in self._seen:
            self._seen[id(type(module))] = type(module)
            self._follow(_methods(type(module), type(module).forward), depth, False)

    def _open_function(self, function: types.FunctionType, depth: int) -> None:
        if function.__globals__.get("__name__", "").startswith(("torch.", "funcgrad.")):
            # These hold no state of the model's, but their decorators hold the user's functions.
            self._follow(_closed_over_functions(function), depth, False)
            return
        found: list[object] = [function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            found += self._keep(tables.CellTable(cell, False)).saved.values()
        namespace = function.__globals__
        names = [name for name in _names_in(function.__code__) if name in namespace]
        if names:
            for value in self._keep(tables.NamesTable(namespace, names, False)).saved.values():
                # The functions of other libraries are not searched.
                if not isinstance(value, types.FunctionType) or value.__globals__ is namespace:
                    found.append(value)
        self._follow(found, depth, False)

    def substitute(self, substitutes: Mapping[int, Tensor]) -> None:
        """Put other tensors in the places of those with these `id`s."""
        for table, keys in self.places.items():
            changes = {key: substitutes[id(table.saved[key])] for key in keys if id(table.saved[key]) in substitutes}
            if changes:
                table.write(table.read() | changes)
        for table in self.keyed:
            table.write({_substituted(key, substitutes): value for key, value in table.read().items()})

    def assignable(self) -> set[int]:
        """The `id`s of the tensors that `substitute` reaches."""
        return {id(table.saved[key]) for table, keys in self.places.items() for key in keys}

    def restore(self, sweep: tables.Sweep | None = None) -> None:
        """Undo what has changed since the snapshot. A sweep of its tables, made at once, speeds up many restores."""
        suspects = sweep.others if sweep is not None and sweep.is_identical() else self.tables
        for table in suspects:
            now = table.read()
            if are_same(now, table.saved):
                continue
            if table.is_owned or table in self.keyed or _differ_in_tensors(now, table.saved):
                table.write(table.saved)
        for filled in filter(None, self.empty):
            filled.clear()

    def forget_counters(self) -> None:
        """Leave alone from now on what is not owned and has just been changed by the code itself, without tensors."""

        def is_counter(table: Table) -> bool:
            if table.is_owned or table in self.places or table in self.keyed:
                return False
            now = table.read()
            return not are_same(now, table.saved) and not _differ_in_tensors(now, table.saved)

        self.tables = [table for table in self.tables if not is_counter(table)]

    @contextmanager
    def revisited(self, substitutes: Mapping[int, Tensor]) -> Iterator[None]:
        """Go back to the snapshot for a while, with substitutes for some tensors, and then return to the present."""
        present = [(table, table.read()) for table in self.tables]
        filled = [(holder, holder.copy()) for holder in self.empty if holder]

        def come_back() -> None:
            for table, contents in present:
                if not are_same(table.read(), contents):
                    table.write(contents)
            for holder in filter(None, self.empty):
                holder.clear()
            for holder, contents in filled:
                holder.update(contents)

        with Undo(come_back):
            for table, contents in present:
                if not are_same(contents, table.saved):
                    table.write(table.saved)
            for holder, _ in filled:
                holder.clear()
            self.substitute(substitutes)
            yield


def _substituted(key: object, substitutes: Mapping[int, Tensor]) -> object:
    if type(key) is int:
        return id(substitutes[key]) if key in substitutes else key
    return substitutes.get(id(key), key)


def _differ_in_tensors(now: Contents, saved: Contents) -> bool:
    changed = [value for key, value in now.items() if key not in saved or saved[key] is not value]
    changed += [value for key, value in saved.items() if key not in now or now[key] is not value]
    return bool(Snapshot(changed).tensors)


def _closed_over_functions(function: types.FunctionType) -> list[object]:
    values = [value for cell in function.__closure__ or () for value in tables.CellTable(cell, False).saved.values()]
    values += [item for value in values if isinstance(value, list | tuple) for item in value[:_LONGEST_SEARCHED]]
    return list(filter(callable, values))


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    """The globals and attributes that some code mentions, with those of the functions that it defines."""
    inner = [name for part in code.co_consts if isinstance(part, types.CodeType) for name in _names_in(part)]
    return tuple(dict.fromkeys([*code.co_names, *inner]))


def _methods(kind: type, entry: object) -> list[object]:
    """A method, and the methods and other attributes of its class that it mentions, directly or through those."""
    own = [vars(base) for base in kind.__mro__ if not base.__module__.startswith(("torch.", "builtins"))]
    if not own:
        return []
    found = {id(entry): entry}
    pending = [entry]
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
