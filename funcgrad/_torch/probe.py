"""Look private torch APIs up by name, so that a torch that lacks one still imports and says what is wrong."""

import pkgutil
from typing import Any, NoReturn

import torch

from funcgrad._errors import TransformError

TESTED_TORCH = "2.13.0"

PROBED: dict[str, bool] = {}
"""Every name asked for, and whether this torch has it."""


def optional(path: str) -> Any:
    """The object at a dotted path, or None. The caller has a slower route for None."""
    try:
        found = pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        found = None
    PROBED[path] = found is not None
    return found


def required(path: str) -> Any:
    """The object at a dotted path, or a function that raises a clear error when it is first needed."""

    def missing(*args: Any, **kwargs: Any) -> NoReturn:
        raise TransformError(
            f"funcgrad needs {path}, which torch {torch.__version__} does not have. "
            f"Install a torch that it is tested with: pip install torch=={TESTED_TORCH}"
        )

    found = optional(path)
    return missing if found is None else found
