"""Python code that looks at tensor values, which `vmap` cannot run."""

from collections.abc import Callable

import torch
from torch import Tensor

from funcgrad._errors import TransformError
from funcgrad._rules.registry import once_imported, redirects, rule
from funcgrad._torch import levels
from funcgrad._trees.tree import PyTree


@rule(Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__complex__, Tensor.__index__, takes_function=True)
@rule(Tensor.item, Tensor.tolist, takes_function=True)
def _read_out(method: Callable[[Tensor], object], tensor: Tensor) -> object:
    """A value that is the same in every sample, such as an assertion's outcome or a padded length, can be read."""
    stock_raises = method is Tensor.tolist and levels.depth() and torch.__version__ < "2.11"
    if not (levels.is_batched(tensor) or stock_raises):
        return NotImplemented
    value = levels.common_value(tensor.bool() if method is Tensor.__bool__ else tensor)
    if value is None:
        raise TransformError(
            "Python reads a value that differs between samples (data-dependent control flow), which vmap cannot "
            "follow. Use torch.where instead of a branch, and keep values in tensors."
        )
    with levels.outside_transforms():
        return method(value)


@rule(torch.is_nonzero, Tensor.is_nonzero)
def _is_nonzero(input: Tensor) -> object:
    return _read_out(Tensor.__bool__, input)


@rule(torch.equal, Tensor.equal)
def _equal(input: Tensor, other: Tensor) -> object:
    if not _any_is_batched(input, other):
        return NotImplemented
    return input.shape == other.shape and _is_nonzero((input == other).all())


@rule(torch.allclose, Tensor.allclose)
def _allclose(input: Tensor, other: Tensor, *args: PyTree, **kwargs: PyTree) -> object:
    if not _any_is_batched(input, other):
        return NotImplemented
    return _is_nonzero(torch.isclose(input, other, *args, **kwargs).all())


@rule(Tensor.__contains__)
def _contains(tensor: Tensor, element: Tensor | complex) -> object:
    return _is_nonzero((tensor == element).any()) if _any_is_batched(tensor, element) else NotImplemented


def _any_is_batched(*operands: object) -> bool:
    return any(isinstance(operand, Tensor) and levels.is_batched(operand) for operand in operands)


@once_imported("transformers.utils.import_utils:is_tracing", redirects)
def _is_tracing(original: Callable[..., bool], /, tensor: object = None) -> bool:
    """Hugging Face models read a padding mask to see if they can skip it, unless told that its values are unknown."""
    return (isinstance(tensor, Tensor) and levels.is_batched(tensor)) or original(tensor)
