"""Find the tensors that a function can reach without being passed them, and put others in their places for a while."""

import functools
import types
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from funcgrad._torch import modules

# The search is bounded. A tensor beyond its reach is noticed when it is used, and is never taken for a constant.
_LONGEST_CONTAINER = 2000
_NESTED_OBJECTS = 3
_INERT = (str, bytes, int, float, complex, type, types.ModuleType, types.NoneType, torch.dtype, torch.device)
_MISSING = object()


class _Cell:
    """A closure's variable, as a table with one entry."""

    def __init__(self, cell: types.CellType) -> None:
        self.cell = cell

    def __getitem__(self, _: Any) -> Any:
        try:
            return self.cell.cell_contents
        except ValueError:
            raise KeyError from None

    def __setitem__(self, _: Any, value: Any) -> None:
        self.cell.cell_contents = value

    def __delitem__(self, _: Any) -> None:
        del self.cell.cell_contents


class _Entries:
    """What a subclass of dict or list stores. Its own `[]` may compute something else, or have side effects."""

    def __init__(self, container: dict[Any, Any] | list[Any]) -> None:
        self.container = container
        self.kind: Any = next(kind for kind in (OrderedDict, dict, list) if isinstance(container, kind))

    def __getitem__(self, key: Any) -> Any:
        if self.kind is not list and not self.kind.__contains__(self.container, key):
            raise KeyError(key)
        return self.kind.__getitem__(self.container, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.kind.__setitem__(self.container, key, value)

    def __delitem__(self, key: Any) -> None:
        self.kind.__delitem__(self.container, key)


def _get(table: Any, key: Any) -> Any:
    try:
        return table[key]
    except LookupError:
        return _MISSING


class Captures:
    """What closures, bound methods, partials, globals, containers, objects and modules hold, as it is now.

    It has to be written down, since by the time of a replay `functional_call` has taken its weights back out, and a
    loop has moved its variable on to the next layer.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.assignable: set[int] = set()
        """Those that can be swapped in their place. The others are in tuples and the like."""
        self.scripted: set[int] = set()
        self.places: list[tuple[Any, Any, Any]] = []
        self.modules: list[nn.Module] = []
        seen: dict[int, Any] = {}
        pending = [(root, 0) for root in roots]
        for value, depth in pending:
            if isinstance(value, Tensor):
                self.tensors[id(value)] = value
            elif not isinstance(value, _INERT) and id(value) not in seen and depth <= _NESTED_OBJECTS:
                seen[id(value)] = value
                pending += self.open(value, depth)

    def keep(self, table: Any, keys: Iterable[Any], everything: bool = False) -> list[Any]:
        found = [(key, value) for key in keys if (value := _get(table, key)) is not _MISSING]
        self.places += [(table, key, v) for key, v in found if everything or isinstance(v, Tensor | nn.Module)]
        self.assignable.update(id(value) for _, value in found if isinstance(value, Tensor))
        return [value for _, value in found]

    def open(self, value: Any, depth: int) -> list[tuple[Any, int]]:
        if isinstance(value, nn.Module):
            inner = self.open_module(value)
        elif isinstance(value, types.FunctionType):
            inner = self.open_function(value)
        elif isinstance(value, types.MethodType):
            inner = [value.__self__, value.__func__]
        elif isinstance(value, functools.partial):
            inner = [value.func, value.args, value.keywords]
        elif isinstance(value, tuple | list | dict):
            keys = list(value) if isinstance(value, dict) else range(len(value))
            short = keys if len(keys) <= _LONGEST_CONTAINER else ()
            if isinstance(value, tuple):
                inner = [value[i] for i in short]
            else:
                inner = self.keep(value if type(value) in (list, dict) else _Entries(value), short)
        else:
            return [(vars(value), depth + 1)] if isinstance(getattr(value, "__dict__", None), dict) else []
        return [(item, depth) for item in inner]

    def open_module(self, module: nn.Module) -> list[Any]:
        self.modules.append(module)
        slots = modules.slots([module])
        tensors = [tensor for slot in slots for tensor in self.keep(slot.table, [slot.name])]
        if isinstance(module, torch.jit.ScriptModule):
            self.scripted.update(map(id, tensors))
            return [*tensors, *module.children()]
        self.keep(vars(module), ["training"], everything=True)
        return [*tensors, *module.children(), type(module).forward, *modules.other_attributes(module)]

    def open_function(self, function: types.FunctionType) -> list[Any]:
        if (function.__module__ or "").startswith("torch.nn."):
            return []
        inner = [function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            # A loop's index is as much a part of the function as the layer that it picks.
            inner += self.keep(_Cell(cell), [None], everything=True)
        codes, scope = [function.__code__], function.__globals__
        for code in codes:
            codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
            for value in self.keep(scope, code.co_names, everything=scope.get("__name__") == "__main__"):
                if not isinstance(value, types.FunctionType) or value.__globals__ is scope:
                    inner.append(value)
        return inner

    def forget_changes(self) -> None:
        """Drop the Python values, such as counters, that the function has just changed itself."""
        self.places = [
            (table, key, value)
            for table, key, value in self.places
            if isinstance(value, Tensor | nn.Module) or _get(table, key) is value
        ]

    @contextmanager
    def restored(self, substitutes: Mapping[int, Tensor]) -> Iterator[None]:
        """Put everything back where it was found, with substitutes by `id`. Tensors left on modules are undone too."""
        undo = [(vars(module), dict(vars(module))) for module in self.modules]
        current: list[tuple[Any, Any, Any]] = []
        try:
            for table, key, value in self.places:
                now, value = _get(table, key), substitutes.get(id(value), value)
                if now is not value or isinstance(value, Tensor):
                    with suppress(IndexError):
                        table[key] = value
                        current.append((table, key, now))
            yield
        finally:
            for table, before in undo:
                current[:0] = [
                    (table, key, before.get(key, _MISSING)) for key, v in table.items() if isinstance(v, Tensor)
                ]
            for table, key, value in reversed(current):
                with suppress(LookupError):
                    table.__delitem__(key) if value is _MISSING else table.__setitem__(key, value)
