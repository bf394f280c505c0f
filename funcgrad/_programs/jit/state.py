"""All the Python state that a call can have read, and whether it is still as it was."""

import contextvars
import functools
import logging
import operator
import os
import random
import sys
import threading
import types
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from funcgrad._programs.jit import native
from funcgrad._programs.jit.arguments import SIMPLE, simple_key
from funcgrad._programs.jit.watching import AccessLog, Namespace, is_watched, package_of
from funcgrad._state.memoised import MemoTable
from funcgrad._state.random import RandomSource, read_state
from funcgrad._state.state_holders import (
    MISSING,
    ClassTable,
    Contents,
    DictTable,
    NamesTable,
    SetTable,
    Table,
    are_same,
    items_of,
    length_of,
)
from funcgrad._state.walker import Descriptor, Walker, is_installed, is_users_module
from funcgrad._torch import replaying

_MOST_ITEMS = 300_000
_BYTES_PER_ITEM = 64
_TORCH_GETTERS = torch.initial_seed, torch.get_num_threads, torch.cuda.initial_seed, torch.cuda.current_device
"""Torch's own code is not watched. These are called again before each replay."""
_DEFINITION = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")


class _ComputedTable(Table):
    """GuardedState that no container holds. The holder is a function that lists it."""

    __slots__ = ()

    def read(self) -> Contents:
        return dict(enumerate(self.holder()))


class GuardedState(Walker):
    """A search from the roots and from what was accessed. It leaves nothing out, or else has an `obstacle`."""

    def __init__(self, roots: Iterable[object], accessed: AccessLog) -> None:
        super().__init__()
        self.accessed = accessed
        self.size = 0
        self.functions: list[types.FunctionType] = []
        """The functions that have run."""
        self.unreadable: list[object] = []
        self.weakly_held: set[int] = set()
        self.labels: dict[int, str] = {}
        """By `id`, the names of holders that no table has a fitting key for."""
        self.seen[id(sys.modules)] = sys.modules
        self.follow([*roots, *replaying.global_hooks()], 0, True)
        self.opened = AccessLog()
        """The part of `accessed` that outlives a call. Generated code may have new globals each time."""
        for namespace in accessed.namespaces.values():
            module = sys.modules.get(str(namespace.get("__name__")))
            if namespace is sys.modules or getattr(module, "__dict__", None) is namespace:
                self.open_namespace(namespace)
        self.walk()
        # Reloading a file, as IPython's autoreload does, gives the old functions new code.
        own = [function for function in self.functions if not is_installed(function.__code__.co_filename)]
        self.watch("a function's code", lambda: [part for parts in map(_DEFINITION, own) for part in parts])

    @property
    def is_too_large(self) -> bool:
        return self.size > _MOST_ITEMS

    @property
    def obstacle(self) -> str | None:
        if self.is_too_large:
            return "it reaches too many Python objects to watch, such as a whole data set"
        for value in self.unreadable:
            if isinstance(value, type) or callable(value):
                module = getattr(value, "__module__", None) or "builtins"
                name = f"{module}.{getattr(value, '__name__', type(value).__name__)}"
                return f"it uses `{name.removeprefix('builtins.')}`, whose inputs and effects jit cannot see"
            place = f"`{holder}`, " if (holder := self.name_of(value)) else ""
            return f"it reaches {place}a {type(value).__name__}, whose state jit cannot read"
        return None

    def keep(self, table: Table, depth: int) -> None:
        self.size += len(table.saved)
        if not self.is_too_large:
            super().keep(table, depth)

    def watch(self, label: str, read: Callable[[], Iterable[object]]) -> None:
        self.labels[id(read)] = label
        self.keep(_ComputedTable(read, False), 0)

    def open_namespace(self, namespace: Namespace) -> None:
        if id(namespace) not in self.opened.names:
            used = self.accessed.names.get(id(namespace), ())
            self.opened.add(namespace, used)
            if names := [name for name in sorted(used, key=str) if not _is_internal(namespace, name)]:
                self.keep(NamesTable(namespace, names, False), 0)

    def open_instance(self, value: object) -> None:
        """The attributes and the class of a container that may be of a subclass."""
        if type(value).__module__ not in ("builtins", "collections"):
            super().open_object(value, 0, True)
            self.follow([type(value)], 0, True)

    def open_container(self, container: Collection[object], depth: int, is_owned: bool) -> None:
        length = length_of(container)
        if length > _MOST_ITEMS:
            self.size += length
            return
        table = self.table_of(container, True)
        self.keep(table, depth)
        if isinstance(container, dict):
            self.follow(table.saved, depth, True)
        if isinstance(container, defaultdict):
            self.follow([container.default_factory], depth, True)
        self.open_instance(container)

    def open_tuple(self, values: Collection[object], depth: int, is_owned: bool) -> None:
        self.size += length_of(values)
        if not self.is_too_large:
            self.follow(items_of(values), depth, True)
            self.open_instance(values)

    def open_tensor(self, tensor: Tensor, depth: int, is_owned: bool) -> None:
        super().open_tensor(tensor, depth, True)
        if not vars(tensor) and not isinstance(tensor, nn.Parameter):
            self.empty.append(vars(tensor))

    def open_scripted_module(self, module: nn.Module, depth: int, is_owned: bool) -> None:
        super().open_scripted_module(module, depth, is_owned)
        self.watch("a scripted module", functools.partial(replaying.scripted_attributes, module))

    def open_array(self, array: NDArray[np.generic], depth: int, is_owned: bool) -> None:
        self.size += array.nbytes // _BYTES_PER_ITEM
        if self.is_too_large:
            return
        self.watch("a NumPy array", lambda: [str((array.shape, array.dtype.str)), zlib.crc32(array.tobytes())])
        if array.dtype.hasobject:
            self.follow(array.flat, depth, True)

    def open_function(self, function: types.FunctionType, depth: int, is_owned: bool) -> None:
        is_torchs = package_of(function.__globals__) == "torch"
        # A decorator of torch's takes the module's name of the function that it wraps.
        if is_torchs and str(function.__module__).startswith("torch"):
            self.open_unwatched_function(function)
        # Before the first call, any function may yet run.
        has_run = id(function.__code__) in self.accessed.codes or not self.accessed.codes
        if has_run:
            self.functions.append(function)
            self.keep_cells(function, depth)
        if has_run and not is_torchs:
            self.open_namespace(function.__globals__)
            self.follow([function.__defaults__, function.__kwdefaults__], depth, True)
        if (has_run and not is_torchs) or not is_installed(function.__code__.co_filename):
            self.follow([vars(function)], depth, True)

    def open_unwatched_function(self, function: Callable[..., object]) -> None:
        if function in _TORCH_GETTERS:
            self.watch(f"{function.__module__}.{function.__name__}()", lambda: [function()])
        elif not native.is_pure(function):
            self.unreadable.append(function)

    def open_method(self, method: types.MethodType, depth: int, is_owned: bool) -> None:
        if native.is_free_function(method):
            self.open_unwatched_function(method)
        else:
            super().open_method(method, depth, is_owned)

    def open_descriptor(self, descriptor: Descriptor, depth: int, is_owned: bool) -> None:
        super().open_descriptor(descriptor, depth, is_owned)
        if isinstance(descriptor, property):
            self.follow([descriptor.fset, descriptor.fdel], depth, True)

    def open_class(self, kind: type, depth: int, is_owned: bool) -> None:
        package = kind.__module__.partition(".")[0]
        if native.is_native_class(kind):
            if not native.is_pure(kind):
                self.unreadable.append(kind)
        elif package not in ("torch", "funcgrad") or issubclass(kind, nn.Module):
            self.keep(ClassTable(kind, False), depth)
            self.follow(
                [base for base in (*kind.__bases__, type(kind)) if not native.is_native_class(base)], depth, True
            )

    def open_python_module(self, module: types.ModuleType, depth: int, is_owned: bool) -> None:
        """A module that no watcher reports on is compared as a whole.

        An installed one may load lazily, and is not searched.
        """
        namespace = vars(module)
        if is_watched(module) or package_of(namespace) == "torch":
            return
        if is_users_module(module):
            self.seen[id(namespace.get("__builtins__"))] = namespace.get("__builtins__")
            self.follow([namespace, type(module)], depth, True)
        else:
            self.tables.append(DictTable(namespace, False))

    def open_memoised(self, cache: Callable[..., object], depth: int, is_owned: bool) -> None:
        function = vars(cache)["__wrapped__"]
        # The standard library's caches change no result, and that of `typing` holds the types of the whole process.
        if not _is_standard(getattr(function, "__globals__", {})):
            self.keep(MemoTable(cache, False), depth)
        self.follow([function], depth, True)

    def open_weak_reference(self, reference: object, depth: int, is_owned: bool) -> None:
        self.weakly_held.add(id(self.referent_of(reference)))
        self.watch("a weak reference", lambda: [type(Walker.referent_of(reference))])
        super().open_weak_reference(reference, depth, is_owned)

    def open_thread_local(self, local: threading.local, depth: int, is_owned: bool) -> None:
        # Each thread has a dict of its own.
        self.watch("a thread-local variable", lambda: [*vars(local), *vars(local).values()])
        self.follow([type(local)], depth, True)

    def open_generator(self, generator: RandomSource, depth: int, is_owned: bool) -> None:
        super().open_generator(generator, depth, is_owned)
        if isinstance(generator, random.SystemRandom):
            self.unreadable.append(generator)
        elif not isinstance(generator, torch.Generator):
            self.watch("a random generator", lambda: [hash(read_state(generator))])

    def open_object(self, value: object, depth: int, is_owned: bool) -> None:
        kind = type(value)
        if isinstance(value, logging.Logger):
            # It reaches every handler and stream, but does nothing unless its level lets it.
            self.watch("a logger's level", lambda: [value.getEffectiveLevel(), value.disabled, value.manager.disable])
        elif value is os.environ:
            self.labels.update({id(part): "os.environ" for part in vars(value).values() if type(part) is dict})
            self.follow([vars(value)], depth, True)
        elif kind.__module__ not in replaying.MODULES_OF_OPERATORS:
            super().open_object(value, depth, True)
            if not native.is_native_class(kind):
                self.follow([kind], depth, True)
            if native.has_native_state(kind):
                self.open_native_object(value)

    def open_native_object(self, value: object) -> None:
        if isinstance(value, contextvars.ContextVar):
            self.watch(value.name, lambda: [value.get(MISSING)])
        elif isinstance(value, types.MappingProxyType):
            self.watch("a mapping", lambda: [*value, *value.values()])
        elif isinstance(value, slice):
            self.follow([value.start, value.stop, value.step], 0, True)
        elif native.is_stateless(value):
            return
        elif not callable(value) and (memory := native.memory_of(value)) is not None:
            self.size += len(memory) // _BYTES_PER_ITEM
            self.watch(f"a {type(value).__name__}", lambda: [native.memory_of(value)])
        else:
            self.unreadable.append(value)

    def changes(self, tables: Iterable[Table]) -> Iterator[str]:
        """The name of each value that is no longer what it was."""
        for table in tables:
            now = table.read()
            if are_same(now, table.saved) and list(now) == list(table.saved):
                continue
            keys = [key for key in {**table.saved, **now} if not _is_same_entry(table.saved, now, key)]
            if not keys and not isinstance(table, SetTable):
                keys = [new for old, new in zip(table.saved, now) if old != new]
            yield from (self.name_of_entry(table, key) for key in keys)

    def changed(self) -> str | None:
        """The name of something that has changed, if anything has."""
        for holder in filter(None, self.empty):
            return self.name_of(holder) or str(next(iter(holder)))
        if list(map(type, self.objects)) != self.classes:
            return "__class__"
        return next(self.changes(self.tables), None)

    def name_of(self, value: object) -> str | None:
        """The variable or attribute that holds it, if one does."""
        keys = (key for table in self.tables for key, held in table.saved.items() if held is value)
        return self.labels.get(id(value)) or next((key for key in keys if isinstance(key, str)), None)

    def name_of_entry(self, table: Table, key: Hashable) -> str:
        text = os.fsdecode(key) if isinstance(key, bytes) else key
        if isinstance(table, NamesTable | ClassTable) or (name := self.name_of(table.holder)) is None:
            return str(getattr(text, "__name__", text))
        return f"{name}[{text!r}]" if isinstance(text, str) else name

    def forget_weakly_held(self) -> None:
        """Let objects die that the program refers to only weakly. The tables of their attributes remain."""
        self.objects = [value for value in self.objects if id(value) not in self.weakly_held]
        self.classes = list(map(type, self.objects))
        self.modules.clear()
        self.seen.clear()


def _is_standard(namespace: Namespace) -> bool:
    return package_of(namespace) in sys.stdlib_module_names and is_installed(str(namespace.get("__file__")))


def _is_internal(namespace: Namespace, name: str) -> bool:
    """The standard library's dicts are caches and registries, such as those of `re` and `copy`."""
    is_cache = isinstance(namespace.get(name), dict | weakref.WeakKeyDictionary | weakref.WeakSet)
    return name == "__builtins__" or (_is_standard(namespace) and is_cache)


def _is_same_entry(old: Contents, new: Contents, key: Hashable) -> bool:
    a = old.get(key, MISSING)
    b = new.get(key, MISSING)
    return a is b or (type(a) in SIMPLE and type(b) in SIMPLE and simple_key(a) == simple_key(b))
