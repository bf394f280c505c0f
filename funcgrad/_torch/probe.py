"""Look private torch APIs up by name, so that a torch that lacks one still imports and says what is wrong."""

import operator
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from funcgrad._errors import TransformError

TESTED_TORCH = "2.13.0"


def optional(path: str) -> Any:
    """The object at a dotted path, or None. The caller has a slower fallback for None."""
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return None


def if_imported(path: str) -> Any:
    """The object at "module:name", or None. It never imports the module."""
    module, _, name = path.partition(":")
    if sys.modules.get(module) is None:
        return None
    try:
        return operator.attrgetter(name)(sys.modules[module])
    except AttributeError:
        return None


def required(path: str) -> Any:
    """The object at a dotted path, or a function that raises a clear error when it is first needed."""
    found = optional(path)
    return _missing(path) if found is None else found


def has_attribute(example: object, name: str) -> bool:
    """Whether objects like `example` have a private attribute. The caller has a slower fallback if not."""
    return hasattr(example, name)


def attribute(example: object, name: str) -> Callable[[Any], Any]:
    """A function that reads a private attribute from objects like `example`, or raises a clear error if it has none."""
    return operator.attrgetter(name) if has_attribute(example, name) else _missing(_path_of(example, name))


def _path_of(example: object, name: str) -> str:
    if isinstance(example, types.ModuleType):
        return f"{example.__name__}.{name}"
    kind = example if isinstance(example, type) else type(example)
    return f"{kind.__module__}.{kind.__qualname__}.{name}"


def _missing(path: str) -> Callable[..., NoReturn]:
    def missing(*args: object, **kwargs: object) -> NoReturn:
        raise TransformError(
            f"funcgrad needs {path}, which torch {torch.__version__} does not have. "
            f"Install a torch that it is tested with: pip install torch=={TESTED_TORCH}"
        )

    return missing
