"""One search through Python objects, which copies each container and set of attributes that it meets into a table.

`Snapshot` uses the tables to put state back, and `jit`'s guard to see that it has not changed. They differ only in how
far they search, and in how they learn which globals matter. `Usage` makes no tables, and follows the names in the code.

What a module or a root holds, through attributes and containers, is *owned*. What is reached only through a
closure, a global or a weak reference belongs to the program around the model.
"""

import functools
import inspect
import os
import random
import sys
import sysconfig
import threading
import types
import weakref
from collections import deque
from collections.abc import Collection, Hashable, Iterable
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from funcgrad._errors import LIBRARIES
from funcgrad._runtime.unwatched import Unwatched
from funcgrad._state import state_holders
from funcgrad._state.memoised import MEMOISED, Memoised
from funcgrad._state.random import RandomSource
from funcgrad._state.state_holders import Table
from funcgrad._torch import modules

Descriptor: TypeAlias = "property | staticmethod[..., object] | classmethod[object, ..., object]"

ATOMIC_TYPES = frozenset({str, bytes, int, float, bool, complex, types.NoneType, torch.dtype, torch.device, torch.Size})
"""Types that hold nothing to search."""

LONGEST_SEARCHED = 2000
"""A longer container is likely to be data."""

# Their objects are changed by other threads while a call runs, or exist to count calls.
_SKIPPED_PACKAGES = frozenset(
    "_thread threading queue logging multiprocessing concurrent asyncio weakref unittest _pytest tqdm IPython "  # noqa: SIM905
    "ipykernel ipywidgets".split()
)
_INSTALLED = (*LIBRARIES, "<frozen", *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")))


_OPENERS: list[tuple[type | types.UnionType | tuple[type, ...], str]] = [
    (Unwatched, "skip"),
    # It cannot change, and its annotations lead to whole libraries. Decorators keep one in their closure.
    (inspect.Signature, "skip"),
    (Tensor, "open_tensor"),
    (torch.jit.ScriptModule, "open_scripted_module"),
    (nn.Module, "open_module"),
    (dict | list | deque | set, "open_container"),
    (tuple | frozenset, "open_tuple"),
    (types.FunctionType, "open_function"),
    (types.MethodType | types.BuiltinMethodType | types.MethodWrapperType, "open_method"),
    (functools.partial, "open_partial"),
    (property | staticmethod | classmethod, "open_descriptor"),
    (type, "open_class"),
    (types.ModuleType, "open_python_module"),
    (np.ndarray, "open_array"),
    (MEMOISED, "open_memoised"),
    (weakref.ref | weakref.ProxyType | weakref.CallableProxyType, "open_weak_reference"),
    (weakref.WeakKeyDictionary | weakref.WeakValueDictionary | weakref.WeakSet, "open_weak_container"),
    (threading.local, "open_thread_local"),
    ((torch.Generator, random.Random, np.random.Generator, np.random.RandomState), "open_generator"),
]


@functools.lru_cache(maxsize=1024)
def _opener(kind: type) -> str:
    """The method for objects of this type. `isinstance` would run their own code, and proxies fake their class."""
    return next((name for kinds, name in _OPENERS if issubclass(kind, kinds)), "open_object")


class Walker:
    """Each `open_` method takes a value, how many objects lie on the way to it, and whether it is owned."""

    def __init__(self) -> None:
        self.tables: list[Table] = []
        self.empty: list[Collection[object]] = []
        """Owned containers with nothing in them. A module has a dozen, so they get no table each."""
        self.tensors: dict[int, Tensor] = {}
        self.places: dict[Table, list[Hashable]] = {}
        """The keys under which each table holds a tensor. A tensor in a tuple has no place."""
        self.modules: list[nn.Module] = []
        self.objects: list[object] = []
        self.classes: list[type] = []
        """That of each of the `objects`. Code may assign another, as `parametrize` does."""
        self.generators: list[RandomSource] = []
        self.scripted: set[int] = set()
        """The tensors of TorchScript modules, whose uses no rule sees."""
        self.seen: dict[int, object] = {}
        self.pending: deque[tuple[object, int, bool]] = deque()

    def walk(self) -> None:
        """Open all that is pending, and what that leads to."""
        pending, seen = self.pending, self.seen
        while pending:
            value, depth, is_owned = pending.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                kind: type = type(value)
                getattr(self, _opener(kind))(value, depth, is_owned)

    def follow(self, values: Iterable[object], depth: int, is_owned: bool) -> None:
        # Owned values go first, so that one that a closure refers to as well counts as owned.
        add = self.pending.appendleft if is_owned else self.pending.append
        for value in values:
            if type(value) not in ATOMIC_TYPES:
                add((value, depth, is_owned))

    def keep(self, table: Table, depth: int) -> None:
        """Add a table, and follow its values."""
        self.tables.append(table)
        is_owned = table.is_owned
        add = self.pending.appendleft if is_owned else self.pending.append
        for key, value in table.saved.items():
            kind = type(value)
            if kind in ATOMIC_TYPES:
                continue
            if is_owned and kind in modules.TABLE_TYPES and not value:
                self.empty.append(value)  # type: ignore[arg-type]
                continue
            if issubclass(kind, Tensor):
                self.places.setdefault(table, []).append(key)
            add((value, depth, is_owned))

    def skip(self, value: object, depth: int, is_owned: bool) -> None:
        pass

    def open_tensor(self, tensor: Tensor, depth: int, is_owned: bool) -> None:
        """Libraries keep state in a parameter's attributes, such as the scales of a quantised weight."""
        is_parameter = issubclass(type(tensor), nn.Parameter)
        if not is_parameter and modules.has_escaped(tensor):
            return
        self.tensors[id(tensor)] = tensor
        if vars(tensor):
            self.follow([vars(tensor)], depth, is_owned or is_parameter)
        elif is_parameter:
            self.empty.append(vars(tensor))

    def open_module(self, module: nn.Module, depth: int, is_owned: bool) -> None:
        """A module owns what it holds, however it was reached."""
        kind = type(module)
        self.modules.append(module)
        self.objects.append(module)
        self.classes.append(kind)
        self.seen[id(vars(module))] = vars(module)
        self.keep(state_holders.DictTable(vars(module), True), depth)
        if id(kind) not in self.seen:
            self.pending.append((kind, depth, False))

    def open_scripted_module(self, module: nn.Module, depth: int, is_owned: bool) -> None:
        self.modules.append(module)
        self.tables.append(state_holders.DictTable(vars(module), True))
        for holder, names in modules.scripted_tables(module):
            table = state_holders.NamesTable(holder, names, True)
            self.keep(table, depth)
            self.scripted.update(map(id, table.saved.values()))
        self.follow([*module.children(), *modules.hook_tables(module)], depth, True)

    def table_of(self, container: object, is_owned: bool) -> Table:
        if isinstance(container, dict):
            return state_holders.DictTable(container, is_owned)
        if isinstance(container, list | deque):
            return state_holders.ListTable(container, is_owned)
        return state_holders.SetTable(container, is_owned)

    def open_method(self, method: types.MethodType, depth: int, is_owned: bool) -> None:
        if not isinstance(method.__self__, types.ModuleType):
            self.follow([method.__self__, getattr(method, "__func__", None)], depth, is_owned)

    def open_partial(self, partial: functools.partial[object], depth: int, is_owned: bool) -> None:
        self.follow([partial.func, partial.args, partial.keywords], depth, is_owned)

    def open_descriptor(self, descriptor: Descriptor, depth: int, is_owned: bool) -> None:
        self.follow([descriptor.fget if isinstance(descriptor, property) else descriptor.__func__], depth, False)

    @staticmethod
    def referent_of(reference: Any) -> object:
        try:
            # A proxy hands out the methods of its referent, bound to that.
            return reference() if issubclass(type(reference), weakref.ref) else reference.__repr__.__self__
        except (ReferenceError, AttributeError):
            return None

    def open_weak_reference(self, reference: object, depth: int, is_owned: bool) -> None:
        self.follow([self.referent_of(reference)], depth + 1, False)

    def open_weak_container(self, container: object, depth: int, is_owned: bool) -> None:
        self.follow([vars(container)["data"]], depth, is_owned)

    def open_thread_local(self, local: threading.local, depth: int, is_owned: bool) -> None:
        self.follow([vars(local)], depth, is_owned)

    def open_generator(self, generator: RandomSource, depth: int, is_owned: bool) -> None:
        self.generators.append(generator)

    def open_object(self, value: object, depth: int, is_owned: bool) -> None:
        self.objects.append(value)
        self.classes.append(type(value))
        if (attributes := attributes_of(value)) is not None:
            self.follow([attributes], depth + 1, is_owned)
        if hasattr(type(value), "__slots__"):
            self.keep(state_holders.SlotsTable(value, is_owned), depth + 1)

    def keep_cells(self, function: types.FunctionType, depth: int) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if id(cell) not in self.seen:
                self.seen[id(cell)] = cell
                self.keep(state_holders.CellTable(cell, name), depth)

    def open_container(self, container: Collection[object], depth: int, is_owned: bool) -> None:
        raise NotImplementedError

    def open_tuple(self, values: Collection[object], depth: int, is_owned: bool) -> None:
        raise NotImplementedError

    def open_function(self, function: types.FunctionType, depth: int, is_owned: bool) -> None:
        raise NotImplementedError

    def open_class(self, kind: type, depth: int, is_owned: bool) -> None:
        raise NotImplementedError

    def open_python_module(self, module: types.ModuleType, depth: int, is_owned: bool) -> None:
        raise NotImplementedError

    def open_array(self, array: NDArray[np.generic], depth: int, is_owned: bool) -> None:
        pass

    def open_memoised(self, cache: Memoised, depth: int, is_owned: bool) -> None:
        raise NotImplementedError


def attributes_of(value: object) -> dict[str, object] | None:
    attributes = getattr(value, "__dict__", None) if type(value).__dictoffset__ else None
    return attributes if isinstance(attributes, dict) else None


def is_of_skipped_package(kind: type) -> bool:
    return (kind.__module__ or "").partition(".")[0] in _SKIPPED_PACKAGES


def is_torchs_or_ours(function: types.FunctionType) -> bool:
    """Such a function holds no state of the model's, but as a decorator it holds the user's functions."""
    return str(function.__globals__.get("__name__")).startswith(("torch.", "funcgrad."))


def closed_over_functions(function: types.FunctionType) -> list[object]:
    values = [
        value for cell in function.__closure__ or () for value in state_holders.CellTable(cell, "").saved.values()
    ]
    for sequence in [value for value in values if isinstance(value, list | tuple)]:
        if state_holders.length_of(sequence) <= LONGEST_SEARCHED:
            values += state_holders.items_of(sequence)
    return list(filter(callable, values))


def is_searched(value: object, namespace: dict[str, object]) -> bool:
    """Whether a search follows this global. It leaves out libraries' classes, and their functions from other files."""
    if type(value) is types.FunctionType:
        return value.__globals__ is namespace or not is_installed(value.__code__.co_filename)
    return not issubclass(type(value), type) or is_users_class(value)  # type: ignore[arg-type]


def is_installed(file: str) -> bool:
    """Whether a source file is Python's or a package's, and not the user's own."""
    return file.startswith(_INSTALLED) or "site-packages" in file or "dist-packages" in file


def is_users_module(module: types.ModuleType | None) -> bool:
    """A module with no file is Python's own, or made by a program, which gives it no loader."""
    file = getattr(module, "__dict__", {}).get("__file__")
    return not is_installed(file) if isinstance(file, str) else getattr(module, "__spec__", None) is None


def is_users_class(kind: type) -> bool:
    return kind.__module__ == "__main__" or is_users_module(sys.modules.get(kind.__module__))
