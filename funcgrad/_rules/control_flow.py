"""Python code that looks at tensor values, which `vmap` cannot run."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcgrad._errors import TransformError
from funcgrad._rules.registry import redirects, rule
from funcgrad._torch import levels, redirect


def _read_out(method: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    """What is the same in every sample, such as an assertion's outcome or a padded length, needs no loop."""
    if not levels.is_batched(tensor):
        return NotImplemented
    if (value := levels.unanimous(tensor.bool() if method is Tensor.__bool__ else tensor)) is None:
        raise TransformError(
            "Python reads a value that differs between samples (data-dependent control flow), which vmap cannot "
            "follow. Use torch.where instead of a branch, and keep values in tensors."
        )
    with levels.outside_transforms():
        return method(value)


for _method in (Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__, Tensor.item, Tensor.tolist):
    rule(_method)(functools.partial(_read_out, _method))


@redirects(lambda: redirect.of_function(torch.cond))  # type: ignore[arg-type]
def _cond(original: Any, /, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    """It traces both branches with the compiler, which rules do not reach."""
    return (true_fn if pred else false_fn)(*operands)


def _hugging_face_is_tracing() -> redirect.Redirect | None:
    function = getattr(sys.modules.get("transformers.utils.import_utils"), "is_tracing", None)
    return redirect.of_function(function) if isinstance(function, types.FunctionType) else None


@redirects(_hugging_face_is_tracing)
def _is_tracing(original: Callable[..., bool], /, tensor: Any = None) -> bool:
    """Hugging Face models read a padding mask to see if they can skip it, unless told that its values are unknown."""
    return (isinstance(tensor, Tensor) and levels.is_batched(tensor)) or original(tensor)
