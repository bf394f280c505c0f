"""An iterator cannot be rewound, so the code runs on a stand-in and the iterator itself stays where it is."""

import ast
import copy
import itertools
from collections.abc import Iterator
from typing import Self

from funcgrad._errors import TransformError


def is_native_iterator(kind: type) -> bool:
    """Whether it is an iterator that keeps its position where no attribute shows it."""
    return kind.__module__ in ("builtins", "itertools", "_collections") and hasattr(kind, "__next__")


def remaining_items(iterator: Iterator[object]) -> Iterator[object] | None:
    """What it has yet to give, as a `tee`, which can be copied. None if that cannot be had without advancing it."""
    try:
        if type(iterator) is itertools.count:
            # Newer versions of Python refuse to copy a count. Its repr has its arguments.
            return itertools.tee(itertools.count(*ast.literal_eval(f"[{repr(iterator)[6:-1]}]")))[0]
        # Those that know their length run over a container. A copy of `map` or `zip` would share its source.
        if type(iterator).__module__ == "builtins" and hasattr(iterator, "__length_hint__"):
            return itertools.tee(copy.copy(iterator))[0]
    except (ValueError, RuntimeError):
        pass
    return None


class IteratorStandIn:
    """Its position is an attribute, which a snapshot restores like any other."""

    def __init__(self, description: str, remaining: Iterator[object] | None) -> None:
        self._description = description
        self._remaining_items = remaining

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> object:
        if self._remaining_items is None:
            raise TransformError(
                f"The forward pass takes an item from {self._description}, which cannot be rewound. funcgrad runs the "
                f"model several times, and must leave it as it was. Pass the item in the batch, or keep the items in a "
                f"list and the position in an attribute."
            )
        self._remaining_items = copy.copy(self._remaining_items)
        return next(self._remaining_items)

    def send(self, value: object) -> object:
        """Only generators have this method, and they are refused."""
        return next(self)
