"""The places where Python keeps values, each read and written as a dict: containers, attributes and variables."""

import gc
import itertools
import operator
import types
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from torch import Tensor

Contents = dict[Hashable, object]


def are_same(a: Contents, b: Contents) -> bool:
    """Whether both have the very same objects under the same keys."""
    return a.keys() == b.keys() and all(map(operator.is_, a.values(), b.values()))


class Table:
    """`saved` is what the holder contained when the table was made."""

    __slots__ = ("holder", "is_owned", "saved")

    def __init__(self, holder: Any, is_owned: bool) -> None:
        self.holder = holder
        self.is_owned = is_owned
        self.saved = self.read()

    def read(self) -> Contents:
        raise NotImplementedError

    def write(self, contents: Contents) -> None:
        raise NotImplementedError


class DictTable(Table):
    """It goes around the methods of a subclass, which may compute entries or have side effects."""

    __slots__ = ()

    def read(self) -> Contents:
        if type(self.holder) is dict:
            return self.holder.copy()
        return dict(self.kind().items(self.holder))

    def kind(self) -> Any:
        return OrderedDict if isinstance(self.holder, OrderedDict) else dict

    def write(self, contents: Contents) -> None:
        holder, kind = self.holder, self.kind()
        if type(holder) is dict and holder.keys() == contents.keys():
            holder.update(contents)
        else:
            for key in kind.keys(holder) - contents.keys():
                kind.__delitem__(holder, key)
            for key, value in contents.items():
                kind.__setitem__(holder, key, value)
        if not all(map(operator.is_, kind.keys(holder), contents)):
            for key, value in contents.items():
                kind.__delitem__(holder, key)
                kind.__setitem__(holder, key, value)


class ListTable(Table):
    __slots__ = ()

    def kind(self) -> Any:
        return deque if isinstance(self.holder, deque) else list

    def read(self) -> Contents:
        return dict(enumerate(self.kind().__iter__(self.holder)))

    def write(self, contents: Contents) -> None:
        self.kind().clear(self.holder)
        self.kind().extend(self.holder, contents.values())


class SetTable(Table):
    __slots__ = ()

    def read(self) -> Contents:
        return dict.fromkeys(set.copy(self.holder))

    def write(self, contents: Contents) -> None:
        set.clear(self.holder)
        set.update(self.holder, contents)


class ArrayTable(Table):
    """A NumPy array. Its bytes are the one key, since keys are compared by value."""

    __slots__ = ()

    def read(self) -> Contents:
        return {self.holder.tobytes(): None}

    def write(self, contents: Contents) -> None:
        values: Any = next(iter(contents))
        self.holder[...] = np.frombuffer(values, self.holder.dtype).reshape(self.holder.shape)


class MemoTable(Table):
    """The tensors that `functools.lru_cache` holds. A single entry cannot be taken out, so a write empties it."""

    __slots__ = ()

    def read(self) -> Contents:
        held = gc.get_referents(self.holder)
        held += [result for part in held if type(part) is dict for result in part.values()]
        held += [item for part in held if type(part) in (tuple, list) for item in part]
        return {id(t): t for t in held if isinstance(t, Tensor)}

    def write(self, contents: Contents) -> None:
        self.holder.cache_clear()


class CellTable(Table):
    """A variable of a closure."""

    __slots__ = ()

    def read(self) -> Contents:
        try:
            return {None: self.holder.cell_contents}
        except ValueError:
            return {}

    def write(self, contents: Contents) -> None:
        if contents:
            self.holder.cell_contents = contents[None]
        else:
            del self.holder.cell_contents


class NamesTable(Table):
    """Some entries of a namespace: the globals that a function mentions, or the tensors of a scripted module."""

    __slots__ = ("names",)

    def __init__(self, holder: Any, names: Iterable[str], is_owned: bool) -> None:
        self.names = list(names)
        super().__init__(holder, is_owned)

    def read(self) -> Contents:
        return {name: self.holder[name] for name in self.names if name in self.holder}

    def write(self, contents: Contents) -> None:
        for name, value in contents.items():
            self.holder[name] = value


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


class Sweep:
    """Tells whether Python's own containers have changed, over live views, which takes no Python per container."""

    def __init__(self, tables: Iterable[Table]) -> None:
        end = (object(),)
        self.views: list[Iterable[object]] = []
        self.others: list[Table] = []
        """The tables that it does not cover."""
        for table in tables:
            if type(table.holder) in (dict, OrderedDict) and not isinstance(table, NamesTable):
                self.views += [table.holder, table.holder.values(), end]
            elif type(table.holder) in (list, set):
                self.views += [table.holder, end]
            else:
                self.others.append(table)
        self.take_as_seen()

    def take_as_seen(self) -> None:
        self.items = list(itertools.chain.from_iterable(self.views))

    def is_identical(self) -> bool:
        # Each container ends in a mark, so one of another length shows.
        return all(map(operator.is_, itertools.chain.from_iterable(self.views), self.items))
