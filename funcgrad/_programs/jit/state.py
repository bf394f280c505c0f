"""The Python objects that a function can reach, and whether they are still as they were."""

import dis
import functools
import os
import sys
import sysconfig
import types
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from funcgrad._errors import LIBRARIES
from funcgrad._programs.jit.arguments import SIMPLE, simple_key
from funcgrad._runtime.snapshot import Snapshot, Unwatched
from funcgrad._runtime.tables import CellTable, Contents, NamesTable, SetTable, Sweep, Table, are_same
from funcgrad._torch import operators, replaying

_MOST_ITEMS = 300_000
_ARRAY_BYTES_PER_ITEM = 64
_INSTALLED = (*LIBRARIES, "<frozen", *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")))
_MISSING = object()


class _Computed(Table):
    """State that no container holds. The holder is a function that lists it."""

    __slots__ = ()

    def read(self) -> Contents:
        return dict(enumerate(self.holder()))


class _ClassTable(Table):
    __slots__ = ()

    def read(self) -> Contents:
        # Python keeps caches under names of its own.
        return {name: value for name, value in vars(self.holder).items() if callable(value) or name[:2] != "__"}


class State(Snapshot):
    """A snapshot that leaves out nothing that the user's code can read, or else says that it `is_too_large`.

    Beyond a `Snapshot`, it holds NumPy's arrays, and the classes and Python modules that are not installed.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self.size = 0
        self.classes: set[type] = set()
        self.names: dict[int, str] = {}
        """By `id`, the names of holders that no other table has a key for."""
        super().__init__([*roots, *replaying.global_hooks()])

    @property
    def is_too_large(self) -> bool:
        return self.size > _MOST_ITEMS

    def _keep(self, table: Table) -> Table:
        self.size += len(table.saved)
        return super()._keep(table)

    def _watch(self, table: Table) -> Iterable[object]:
        values = self._keep(table).saved.values()
        self._follow(values, 0, table.is_owned)
        return values

    def watch_computed(self, name: str, read: Callable[[], Iterable[object]]) -> None:
        self.names[id(read)] = name
        self._watch(_Computed(read, True))

    def _open(self, value: Any, depth: int, is_owned: bool) -> None:
        if self.is_too_large or isinstance(value, Unwatched):
            return
        if isinstance(value, dict | list | deque | set | tuple):
            if len(value) > _MOST_ITEMS // 3:
                self.size += _MOST_ITEMS
                return
            self._follow(dict.values(value) if isinstance(value, dict) else value, 0, is_owned)
        if isinstance(value, Tensor | dict | list | tuple) and getattr(value, "__dict__", None):
            self._follow([vars(value)], 0, is_owned)
        if isinstance(value, np.ndarray):
            self._open_array(value)
        elif isinstance(value, type):
            self._open_class(value)
        elif isinstance(value, property):
            self._follow([value.fget], 0, False)
        elif isinstance(value, staticmethod | classmethod):
            self._follow([value.__func__], 0, False)
        elif isinstance(value, types.BuiltinMethodType):
            self._follow([value.__self__], 0, is_owned)
        else:
            super()._open(value, 0, is_owned)
            self._open_class(type(value))
        if isinstance(value, torch.jit.ScriptModule):
            self.watch_computed("a scripted module", functools.partial(replaying.scripted_attributes, value))

    def _open_array(self, array: NDArray[np.generic]) -> None:
        self.size += array.nbytes // _ARRAY_BYTES_PER_ITEM
        if not self.is_too_large:
            self.watch_computed("a NumPy array", lambda: [str(array.shape), zlib.crc32(array.tobytes())])

    def _open_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base not in self.classes:
                self.classes.add(base)
                if base.__module__ == "__main__" or _is_users(sys.modules.get(base.__module__)):
                    self._watch(_ClassTable(base, False))

    def _open_function(self, function: types.FunctionType, depth: int) -> None:
        code = function.__code__
        variables: list[object] = []
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if id(cell) not in self.names:
                self.names[id(cell)] = name
                self._watch(CellTable(cell, False))
            variables += CellTable(cell, False).saved.values()
        if _is_installed(code.co_filename):
            return
        self._follow([function.__defaults__, function.__kwdefaults__, vars(function)], 0, False)
        loads = _loads(code)
        variables += self._open_globals(function.__globals__, [name for name, is_global in loads if is_global])
        self._open_python_modules(variables, [name for name, is_global in loads if not is_global])

    def _open_globals(self, namespace: dict[str, object], names: Sequence[str]) -> Iterable[object]:
        return self._watch(NamesTable(namespace, dict.fromkeys(names), False)) if names else []

    def _open_python_modules(self, variables: Iterable[object], attributes: Sequence[str]) -> None:
        """Settings such as `config.SCALE`, and `package.config.SCALE`."""
        pending = [value for value in variables if isinstance(value, types.ModuleType)]
        for module in pending:
            if _is_users(module):
                values = self._open_globals(vars(module), [name for name in attributes if name in vars(module)])
                pending += [value for value in values if isinstance(value, types.ModuleType) and value not in pending]

    def changes(self, tables: Iterable[Table]) -> Iterator[tuple[Table, Hashable]]:
        """Each table and key whose value is no longer what it was."""
        for table in tables:
            now = table.read()
            if are_same(now, table.saved) and list(now) == list(table.saved):
                continue
            keys = [key for key in {**table.saved, **now} if not _same(table.saved, now, key)]
            if not keys and not isinstance(table, SetTable):
                keys = [new for old, new in zip(table.saved, now) if old != new]
            yield from ((table, key) for key in keys)

    def changed(self) -> str | None:
        """The name of something that has changed, if anything has."""
        for holder in self.empty:
            if holder:
                return self.name_of(holder) or "a module"
        for table, key in self.changes(self.tables):
            return self.name_of(table.holder) or str(key)
        return None

    def name_of(self, holder: object) -> str | None:
        """The variable or attribute that holds it. None for a namespace, whose own keys are names."""
        if isinstance(holder, type):
            return None
        keys = (
            self.names.get(id(table.holder), key)
            for table in self.tables
            for key, value in table.saved.items()
            if value is holder
        )
        return self.names.get(id(holder)) or next(map(str, keys), None)


def _same(old: Contents, new: Contents, key: Hashable) -> bool:
    a = old.get(key, _MISSING)
    b = new.get(key, _MISSING)
    return a is b or (type(a) in SIMPLE and type(b) in SIMPLE and simple_key(a) == simple_key(b))


def _is_installed(file: str) -> bool:
    """Installed code is taken not to change its globals and classes."""
    return file.startswith(_INSTALLED) or "site-packages" in file or "dist-packages" in file


def _is_users(module: types.ModuleType | None) -> bool:
    """A module with no file is Python's own, or made by a program, which gives it no loader."""
    file = getattr(module, "__dict__", {}).get("__file__")
    return not _is_installed(file) if isinstance(file, str) else getattr(module, "__spec__", None) is None


def _nested(codes: Iterable[types.CodeType]) -> set[types.CodeType]:
    """These, and the functions that they define."""
    inner = [part for code in codes for part in code.co_consts if isinstance(part, types.CodeType)]
    return {*codes, *(_nested(inner) if inner else ())}


@functools.lru_cache(maxsize=4096)
def _own_loads(code: types.CodeType) -> list[tuple[str, bool]]:
    """Each mention that reads a global, an attribute or a variable of a closure, and whether it is of a global."""
    kinds = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD", "LOAD_DEREF"
    return [(each.argval, each.opname in kinds[:2]) for each in dis.get_instructions(code) if each.opname in kinds]


def _loads(code: types.CodeType) -> list[tuple[str, bool]]:
    return [load for part in _nested([code]) for load in _own_loads(part)]


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad


class StateGuard:
    """A state in the form that is quickest to check, with the layouts and hooks of the tensors that matter."""

    def __init__(self, state: State, used: Sequence[Tensor]) -> None:
        self.state = state
        parameters = [tensor for tensor in state.tensors.values() if isinstance(tensor, nn.Parameter)]
        self.tensors = list({id(t): t for t in [*used, *parameters] if operators.is_dense(t)}.values())
        self.layouts = list(map(_layout, self.tensors))
        tracked = [tensor for tensor in self.tensors if tensor.requires_grad]
        state.watch_computed("a tensor's hooks", functools.partial(replaying.hooks_of, tracked))
        self.sweep = Sweep(state.tables)

    def failure(self) -> str | None:
        """The name of something that has changed, if anything has."""
        if not self.sweep.is_identical() or any(self.state.empty):
            if (name := self.state.changed()) is not None:
                return name
            self.sweep.take_as_seen()
        for table, key in self.state.changes(self.sweep.others):
            return self.state.name_of(table.holder) or str(key)
        if list(map(_layout, self.tensors)) != self.layouts:
            return "the shape, dtype, device or requires_grad of a tensor"
        return None
