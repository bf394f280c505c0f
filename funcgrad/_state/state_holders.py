"""The places where Python keeps values, each read and written as a dict: containers, attributes and variables."""

import functools
import itertools
import operator
import types
from collections import OrderedDict, deque
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any, cast

import numpy as np

Contents = dict[Hashable, object]

CONTAINERS = dict, list, deque, set, tuple, frozenset

MISSING = object()
"""Stands for the value of a key that is absent."""


def are_same(a: Contents, b: Contents) -> bool:
    """Whether both have the very same objects under the same keys."""
    return a.keys() == b.keys() and all(map(operator.is_, a.values(), b.values()))


def differences(old: Contents, new: Contents) -> Contents:
    """The entries of `new` that `old` does not have, and `MISSING` for those that have gone."""
    found = {key: value for key, value in new.items() if not _is_same(old.get(key, MISSING), value)}
    return found | dict.fromkeys(old.keys() - new.keys(), MISSING)


def _is_same(a: object, b: object) -> bool:
    """Each read of an array makes new bytes."""
    return a is b or (type(a) is bytes and type(b) is bytes and a == b)


def patched(contents: Contents, changes: Contents) -> Contents:
    """The inverse of `differences`."""
    return {key: value for key, value in (contents | changes).items() if value is not MISSING}


def items_of(container: Collection[object]) -> list[object]:
    """The values of a dict, or the members of another container. No method of a subclass runs."""
    if isinstance(container, dict):
        return list(dict.values(container))
    return list(vars(_built_in_base(type(container)))["__iter__"](container))


def length_of(container: Collection[object]) -> int:
    """No method of a subclass runs. That of e3nn's `Irrep`, a tuple, raises."""
    return vars(_built_in_base(type(container)))["__len__"](container)


@functools.lru_cache(maxsize=1024)
def _built_in_base(kind: type) -> type:
    return next(base for base in kind.__mro__ if base in CONTAINERS)


class Table:
    """`saved` is what the holder contained when the table was made."""

    __slots__ = ("holder", "is_owned", "saved")

    def __init__(self, holder: Any, is_owned: bool) -> None:
        self.holder = holder
        self.is_owned = is_owned
        self.saved: Contents = holder.copy() if type(self) is DictTable and type(holder) is dict else self.read()

    def read(self) -> Contents:
        raise NotImplementedError

    def write(self, contents: Contents) -> None:
        raise NotImplementedError

    def update(self, changes: Contents) -> None:
        self.write(self.read() | changes)

    def has_changed(self) -> bool:
        return not are_same(self.read(), self.saved)

    def identity(self) -> Hashable:
        """Equal for two tables of the same entries."""
        return type(self).__name__, id(self.holder)


class DictTable(Table):
    """It bypasses the methods of a subclass, which may compute entries or have side effects."""

    __slots__ = ()

    def kind(self) -> Any:
        return OrderedDict if isinstance(self.holder, OrderedDict) else dict

    def read(self) -> Contents:
        if type(self.holder) is dict:
            return self.holder.copy()
        return dict(self.kind().items(self.holder))

    def write(self, contents: Contents) -> None:
        holder = self.holder
        kind = dict if type(holder) is dict else self.kind()
        if kind is dict and dict.keys(holder) == contents.keys():
            dict.update(holder, contents)
        else:
            for key in kind.keys(holder) - contents.keys():
                kind.__delitem__(holder, key)
            for key, value in contents.items():
                kind.__setitem__(holder, key, value)
        if not all(map(operator.is_, kind.keys(holder), contents)):
            for key, value in contents.items():
                kind.__delitem__(holder, key)
                kind.__setitem__(holder, key, value)

    def update(self, changes: Contents) -> None:
        if type(self.holder) is dict:
            self.holder.update(changes)
        else:
            super().update(changes)

    def has_changed(self) -> bool:
        # Every call runs this twice for each module, so it makes no copy and no further Python call.
        holder, saved = self.holder, self.saved
        if type(holder) is not dict:
            return super().has_changed()
        return holder.keys() != saved.keys() or not all(map(operator.is_, holder.values(), saved.values()))


class ListTable(Table):
    __slots__ = ()

    def read(self) -> Contents:
        return dict(enumerate(items_of(self.holder)))

    def has_changed(self) -> bool:
        now = items_of(self.holder)
        return len(now) != len(self.saved) or not all(map(operator.is_, now, self.saved.values()))

    def write(self, contents: Contents) -> None:
        if isinstance(self.holder, list):
            list.__setitem__(self.holder, slice(None), contents.values())
        else:
            deque.clear(self.holder)
            deque.extend(self.holder, contents.values())


class TailTable(Table):
    """What is added at the end of a list, deque or dict that is too long to copy in each call."""

    __slots__ = ("length",)

    def __init__(self, holder: Any, is_owned: bool) -> None:
        self.length = len(holder)
        super().__init__(holder, is_owned)

    def read(self) -> Contents:
        count = max(0, len(self.holder) - self.length)
        if isinstance(self.holder, dict):
            return dict(list(itertools.islice(reversed(self.holder.items()), count))[::-1])
        return dict(enumerate(list(itertools.islice(reversed(self.holder), count))[::-1]))

    def write(self, contents: Contents) -> None:
        holder = self.holder
        while len(holder) > self.length:
            if isinstance(holder, dict):
                holder.popitem()
            else:
                holder.pop()
        if isinstance(holder, dict):
            holder.update(contents)
        else:
            holder.extend(contents.values())


class SetTable(Table):
    __slots__ = ()

    def read(self) -> Contents:
        return {member: member for member in set.copy(self.holder)}

    def write(self, contents: Contents) -> None:
        set.clear(self.holder)
        set.update(self.holder, contents)

    def has_changed(self) -> bool:
        return set.copy(self.holder) != self.saved.keys()


class ArrayTable(Table):
    """A NumPy array, as a single entry with its bytes."""

    __slots__ = ()

    def read(self) -> Contents:
        return {None: self.holder.tobytes()}

    def write(self, contents: Contents) -> None:
        values = cast(bytes, contents[None])
        self.holder[...] = np.frombuffer(values, self.holder.dtype).reshape(self.holder.shape)

    def has_changed(self) -> bool:
        return self.read() != self.saved


class CellTable(Table):
    """A variable of a closure."""

    __slots__ = ("name",)

    def __init__(self, holder: types.CellType, name: str) -> None:
        self.name = name
        super().__init__(holder, False)

    def read(self) -> Contents:
        try:
            return {self.name: self.holder.cell_contents}
        except ValueError:
            return {}

    def write(self, contents: Contents) -> None:
        if contents:
            self.holder.cell_contents = contents[self.name]
        else:
            del self.holder.cell_contents


class NamesTable(Table):
    """Some entries of a namespace, present or not: the globals that code mentions, or a scripted module's tensors."""

    __slots__ = ("names",)

    def __init__(self, holder: object, names: Iterable[str], is_owned: bool) -> None:
        self.names = list(names)
        super().__init__(holder, is_owned)

    def read(self) -> Contents:
        return {name: self.holder[name] for name in self.names if name in self.holder}

    def identity(self) -> Hashable:
        return super().identity(), *self.names

    def write(self, contents: Contents) -> None:
        for name in self.names:
            if name in contents:
                self.holder[name] = contents[name]
            elif name in self.holder:
                del self.holder[name]


class ClassTable(Table):
    """The attributes of a class, without the caches that Python keeps under names of its own."""

    __slots__ = ()

    def read(self) -> Contents:
        return {name: value for name, value in vars(self.holder).items() if name[:2] != "__" or callable(value)}

    def write(self, contents: Contents) -> None:
        present = self.read()
        for name in present.keys() - contents.keys():
            delattr(self.holder, str(name))
        for name, value in contents.items():
            if present.get(name, MISSING) is not value:
                setattr(self.holder, str(name), value)


class SlotsTable(Table):
    """The attributes of an object that has `__slots__`. The keys are their descriptors."""

    __slots__ = ("slots",)

    def __init__(self, holder: object, is_owned: bool) -> None:
        declaring = [kind for kind in type(holder).__mro__ if "__slots__" in vars(kind)]
        members = [member for kind in declaring for member in vars(kind).values()]
        self.slots = [member for member in members if isinstance(member, types.MemberDescriptorType)]
        super().__init__(holder, is_owned)

    def read(self) -> Contents:
        contents: Contents = {}
        for slot in self.slots:
            try:
                contents[slot] = slot.__get__(self.holder)
            except AttributeError:
                continue
        return contents

    def write(self, contents: Contents) -> None:
        present = self.read()
        for slot in self.slots:
            if slot in contents:
                slot.__set__(self.holder, contents[slot])
            elif slot in present:
                slot.__delete__(self.holder)


class ChangeDetector:
    """Tells whether many tables have changed, over live views, which takes no Python call for each."""

    def __init__(self, tables: Iterable[Table]) -> None:
        end = (object(),)
        self.views: list[Iterable[object]] = []
        self.namespaces: list[dict[str, object]] = []
        self.names: list[str] = []
        self.others: list[Table] = []
        """The tables that it does not cover."""
        for table in tables:
            holder = table.holder
            if isinstance(table, NamesTable) and type(holder) is dict:
                self.namespaces += [holder] * len(table.names)
                self.names += table.names
            elif isinstance(table, ClassTable) or (type(table) is DictTable and type(holder) in (dict, OrderedDict)):
                mapping: Mapping[object, object] = vars(holder) if isinstance(table, ClassTable) else holder
                self.views += [mapping, mapping.values(), end]
            elif isinstance(table, ListTable | SetTable) and type(holder) in (list, set):
                self.views += [holder, end]
            else:
                self.others.append(table)
        self.mark_unchanged()

    def present(self) -> Iterable[object]:
        named = map(dict.get, self.namespaces, self.names, itertools.repeat(MISSING))
        return itertools.chain(named, itertools.chain.from_iterable(self.views))

    def mark_unchanged(self) -> None:
        self.items = list(self.present())

    def is_identical(self) -> bool:
        # Each container ends in a sentinel, so a change of length is detected.
        return all(map(operator.is_, self.present(), self.items))
