"""The `forward` and `loss` arguments, and their defaults."""

import functools
import inspect
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from funcgrad._data.batch import Batch, field_of, target_of
from funcgrad._data.columns import UnreadableText, is_text
from funcgrad._torch import modules
from funcgrad._trees import tree
from funcgrad._trees.tree import PyTree

Forward = Callable[[Any, PyTree], PyTree]
"""From the model, which may be of any subclass of Module, and a batch, to its output."""
Loss = Callable[..., Tensor]
LossSource = Literal["loss", "output", "output.loss", "cross-entropy"]
"""Where the loss comes from: the `loss` argument, the model itself, or the default."""

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_signatures: weakref.WeakKeyDictionary[types.FunctionType, list[inspect.Parameter]] = weakref.WeakKeyDictionary()


class UnknownLoss(ValueError):
    """No `loss` is given, and the output neither is one nor suits cross-entropy."""


def _arguments(fn: Callable[..., object]) -> list[inspect.Parameter] | None:
    fn = fn.forward if isinstance(fn, nn.Module) else fn
    try:
        if isinstance(fn, types.MethodType) and isinstance(fn.__func__, types.FunctionType):
            found = _signatures.get(fn.__func__) or list(inspect.signature(fn).parameters.values())
            return _signatures.setdefault(fn.__func__, found)
        return list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        return None


def _required(fn: Callable[..., object]) -> int:
    """How many positional arguments a function or module must be given."""
    schema = getattr(getattr(fn, "forward", None), "schema", None)
    if schema is not None:
        return sum(not argument.has_default_value() for argument in schema.arguments[1:])
    return sum(a.kind in _POSITIONAL and a.default is a.empty for a in _arguments(fn) or ())


def default_forward(model: nn.Module, batch: PyTree) -> PyTree:
    if isinstance(batch, Mapping):
        return _call_with_keywords(model, batch)
    if not isinstance(batch, tuple | list):
        return model(batch)
    has_target = len(batch) > max(1, _required(modules.unwrapped(model)))
    return model(*batch[:-1]) if has_target else model(*batch)


def _call_with_keywords(model: nn.Module, batch: Mapping[str, PyTree]) -> PyTree:
    """`model(**batch)`, without the labels and the columns of text that the model cannot take."""
    text = [key for key, value in batch.items() if is_text(value) or isinstance(value, UnreadableText)]
    arguments = _arguments(modules.unwrapped(model)) if text or "labels" in batch else None
    if arguments is None:
        return model(**batch)
    left_out = set()
    if not any(argument.kind is argument.VAR_KEYWORD for argument in arguments):
        left_out = {*text, "labels"} - {argument.name for argument in arguments}
    while True:
        try:
            return model(**{key: value for key, value in batch.items() if key not in left_out})
        except TypeError as error:
            # A wrapper takes any keyword, and hands it on to a model that may not.
            rejected = {key for key in text if f"unexpected keyword argument '{key}'" in str(error)}
            if rejected <= left_out:
                raise
            left_out |= rejected


def require_whole_batch_used(model: nn.Module, value: PyTree, output: PyTree) -> None:
    """With the default `forward` and `loss`: a model that computes its own loss may have needed the last entry too."""
    if not isinstance(value, tuple | list) or _own_loss(output) is None:
        return
    model = modules.unwrapped(model)
    slots = [argument.name for argument in _arguments(model) or () if argument.kind in _POSITIONAL]
    if max(1, _required(model)) < len(value) <= len(slots):
        raise ValueError(
            f"batch[{len(value) - 1}] was held back as the target, but the model gave a scalar or a loss without it, "
            f"and could take it as {slots[len(value) - 1]!r}. If it should, pass forward=lambda model, batch: "
            f"model(*batch). If the output is a prediction, it has no loss yet. Add loss=. Otherwise leave that entry "
            f"out of the batch."
        )


def logits_or_all(output: PyTree) -> PyTree:
    logits = None if isinstance(output, Tensor) else field_of(output, "logits")
    return output if logits is None else logits


def predict(model: nn.Module, value: PyTree, forward: Forward | None) -> PyTree:
    """The model's output for a batch in the user's own containers."""
    return (forward or default_forward)(model, value)


def criterion(output: PyTree, value: PyTree, batch: Batch, loss: Loss | None, terms: bool = False) -> Tensor:
    """The loss of an output: a scalar, or with `terms` of any shape. `value` is the batch as the model got it."""
    require = functools.partial(require_scalar, or_terms=terms)
    target = target_of(value)
    if loss is None:
        own = _own_loss(output)
        if own is not None:
            return require(own, "output.loss")
        return _cross_entropy(logits_or_all(output), target, _sample_axis(target, batch))
    is_stock = is_stock_loss(loss)
    if target is None and is_stock:
        raise ValueError(
            'loss needs a target, but the batch has none. Pass (inputs, targets), or add a "labels" entry.'
        )
    arguments = _arguments(loss) if not is_stock and (target is None or len(batch.leaves) == 1) else None
    if arguments is not None and len(arguments) == 1 and arguments[0].kind in _POSITIONAL:
        return require(loss(output), "loss(output)")
    return require(loss(logits_or_all(output) if is_stock else output, target), "loss(output, target)")


def is_stock_loss(loss: Loss | None) -> bool:
    return getattr(loss, "__module__", None) in ("torch.nn.functional", "torch.nn.modules.loss")


def loss_source(output: PyTree, loss: Loss | None) -> LossSource:
    if loss is not None:
        return "loss"
    if _own_loss(output) is None:
        return "cross-entropy"
    return "output" if isinstance(output, Tensor) else "output.loss"


def _own_loss(output: PyTree) -> PyTree:
    """The loss that the model has computed itself, or None."""
    if isinstance(output, Tensor):
        return output if output.ndim == 0 else None
    return field_of(output, "loss")


def _sample_axis(target: object, batch: Batch) -> int | None:
    for i, axis in batch.axes.items():
        if batch.leaves[i] is target:
            return axis
    return 0 if batch.graphs else batch.row_axis


def require_scalar(value: object, what: str, or_terms: bool = False) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{what} must be a scalar tensor, but is a {type(value).__name__}. Return the loss as a tensor."
        )
    if value.ndim != 0 and not or_terms:
        raise ValueError(
            f"{what} must be a scalar, but has shape {tuple(value.shape)}. Reduce it with .mean() or .sum(), "
            f'or use reduction="mean". For several outputs call per_sample_jacobians or ntk, and for a score for each '
            f"token grad_dots."
        )
    if not value.is_floating_point():
        raise TypeError(f"{what} is {value.dtype}, which has no gradient. Return a real floating-point scalar.")
    return value


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return "missing" if value is None else f"a {type(value).__name__} of {len(tree.tensors(value))} tensors"


def _cross_entropy(output: PyTree, target: PyTree, sample_axis: int | None) -> Tensor:
    facts = (
        f"Cannot tell the loss: the output is {_describe(output)}, not a scalar, and the target is {_describe(target)}."
    )
    is_index = isinstance(target, Tensor) and not (target.is_floating_point() or target.dtype == torch.bool)
    if not (is_index and isinstance(output, Tensor)):
        raise UnknownLoss(
            f"{facts} Add loss=, such as loss=torch.nn.functional.mse_loss, or loss=lambda output, target: ..."
        )
    shape = tuple(output.shape)
    axes = [i for i, size in enumerate(shape) if size > 1 and shape[:i] + shape[i + 1 :] == target.shape]
    if len(axes) > 1:
        axes = [axis for axis in axes if axis != sample_axis]
    if len(axes) != 1:
        problem = f"Axes {axes} could each hold the classes." if axes else "No axis of classes is left over."
        raise UnknownLoss(
            f"{facts} {problem} Add loss=, such as, for classes on the last axis, "
            f"loss=lambda output, target: torch.nn.functional.cross_entropy(output.flatten(0, -2), target.flatten())"
        )
    return F.cross_entropy(output.movedim(axes[0], -1).reshape(-1, shape[axes[0]]), target.reshape(-1).long())
