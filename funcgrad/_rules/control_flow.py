"""Python code that looks at tensor values, which `vmap` cannot run."""

import sys
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor

from funcgrad._rules.registry import redirects, rule
from funcgrad._torch import levels, redirect


@rule(Tensor.__bool__)
def _unanimous(condition: Tensor) -> Any:
    """A branch that every sample takes the same way, such as an assertion, needs no loop."""
    if not levels.is_batched(condition) or condition.numel() != 1:
        return NotImplemented
    votes = levels.physical(condition)
    return True if votes.all() else NotImplemented if votes.any() else False


def _hugging_face_is_tracing() -> redirect.Redirect | None:
    function = getattr(sys.modules.get("transformers.utils.import_utils"), "is_tracing", None)
    return redirect.of_function(function) if isinstance(function, types.FunctionType) else None


@redirects(_hugging_face_is_tracing)
def _is_tracing(original: Callable[..., bool], /, tensor: Any = None) -> bool:
    """Hugging Face models read a padding mask to see if they can skip it, unless told that its values are unknown."""
    return (isinstance(tensor, Tensor) and levels.is_batched(tensor)) or original(tensor)
