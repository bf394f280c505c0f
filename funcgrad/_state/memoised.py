"""The entries of a `functools.lru_cache`, which offers no way to read them or to take out only some."""

import functools
import gc
import itertools
import types
from collections.abc import Hashable
from typing import TypeAlias

from funcgrad._state.state_holders import Contents, Table
from funcgrad._torch import redirect

MEMOISED = type(functools.cache(len))
Memoised: TypeAlias = "functools._lru_cache_wrapper[object]"  # noqa: SLF001


class MemoTable(Table):
    """The cached results, by the cache's own keys. `gc.get_referents` exposes both."""

    __slots__ = ()

    def entries(self) -> dict[Hashable, object]:
        """The cache's dict. The results of a bounded cache, which may be dicts too, are listed before it."""
        own = vars(self.holder)
        return [part for part in gc.get_referents(self.holder) if type(part) is dict and part is not own][-1]

    def is_bounded(self) -> bool:
        return self.holder.cache_info().maxsize is not None

    def read(self) -> Contents:
        entries = self.entries().copy()
        if not self.is_bounded():
            return entries
        # Its dict holds the links of a list. Each link lists its key, and then its result.
        pairs = list(itertools.pairwise(gc.get_referents(self.holder)))
        results = {id(key): result for key, result in reversed(pairs)}
        return {key: results.get(id(key)) for key in entries}

    def write(self, contents: Contents) -> None:
        function = _python_function(self.holder.__wrapped__)
        if not self.is_bounded():
            entries = self.entries()
            for key in entries.keys() - contents.keys():
                del entries[key]
            entries.update(contents)
        elif not contents:
            self.holder.cache_clear()
        elif function is not None:
            self.refill(function, contents)
        else:
            # The link of such an entry stays until the cache is cleared, but is never found again.
            for key in self.entries().keys() - contents.keys():
                del self.entries()[key]

    def refill(self, function: types.FunctionType, contents: Contents) -> None:
        """Only a call adds a link. So call the cache, while the function behind it gives the old results unrun."""
        results = iter(contents.values())
        with redirect.redirected([(redirect.of_function(function), lambda *args, **kwargs: next(results))]):
            self.holder.cache_clear()
            for key in contents:
                args, kwargs = self.arguments_of(key)
                self.holder(*args, **kwargs)

    def arguments_of(self, key: Hashable) -> tuple[list[object], dict[str, object]]:
        """A key is a lone number or string, or: the arguments, a mark, keywords and values in turn, and any types."""
        if type(key) is not tuple:
            return [key], {}
        mark = [part for part in gc.get_referents(self.holder) if type(part) is object][-1]
        count = next((i for i, part in enumerate(key) if part is mark), None)
        is_typed = self.holder.cache_parameters()["typed"]
        if count is None:
            return list(key[: len(key) // 2] if is_typed else key), {}
        keywords = (len(key) - 2 * count - 1) // 3 if is_typed else (len(key) - count - 1) // 2
        pairs = key[count + 1 : count + 1 + 2 * keywords]
        return list(key[:count]), dict(zip(pairs[::2], pairs[1::2]))


def _python_function(function: object) -> types.FunctionType | None:
    if isinstance(function, types.MethodType):
        return _python_function(function.__func__)
    if isinstance(function, functools.partial):
        return _python_function(function.func)
    return function if isinstance(function, types.FunctionType) else None
