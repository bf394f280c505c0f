"""Python code that looks at tensor values, which `vmap` cannot run."""

import functools
import sys
import types
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from funcgrad._errors import TransformError
from funcgrad._rules.registry import redirects, rule
from funcgrad._torch import levels, redirect
from funcgrad._trees.tree import PyTree

_Branch = Callable[..., PyTree]


def _read_out(method: Callable[[Tensor], object], tensor: Tensor) -> object:
    """What is the same in every sample, such as an assertion's outcome or a padded length, needs no loop."""
    stock_raises = method is Tensor.tolist and levels.depth() and torch.__version__ < "2.11"
    if not (levels.is_batched(tensor) or stock_raises):
        return NotImplemented
    value = levels.unanimous(tensor.bool() if method is Tensor.__bool__ else tensor)
    if value is None:
        raise TransformError(
            "Python reads a value that differs between samples (data-dependent control flow), which vmap cannot "
            "follow. Use torch.where instead of a branch, and keep values in tensors."
        )
    with levels.outside_transforms():
        return method(value)


for _method in (Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__, Tensor.item, Tensor.tolist):
    rule(_method)(functools.partial(_read_out, _method))


@redirects(lambda: redirect.of_function(torch.cond))  # type: ignore[arg-type]
def _cond(
    original: _Branch, /, pred: Tensor | bool, true_fn: _Branch, false_fn: _Branch, operands: Sequence[PyTree] = ()
) -> PyTree:
    """It traces both branches with the compiler, which rules do not reach."""
    branch = true_fn if pred else false_fn
    return branch(*operands)


def _hugging_face_is_tracing() -> redirect.Redirect | None:
    function = getattr(sys.modules.get("transformers.utils.import_utils"), "is_tracing", None)
    return redirect.of_function(function) if isinstance(function, types.FunctionType) else None


@redirects(_hugging_face_is_tracing)
def _is_tracing(original: Callable[..., bool], /, tensor: object = None) -> bool:
    """Hugging Face models read a padding mask to see if they can skip it, unless told that its values are unknown."""
    return (isinstance(tensor, Tensor) and levels.is_batched(tensor)) or original(tensor)
