"""Autograd's own entry points, called from a forward pass."""

from typing import Any

import torch
from torch import Tensor

from funcgrad._errors import TransformError
from funcgrad._rules import scope
from funcgrad._rules.registry import rule
from funcgrad._torch import calls, levels
from funcgrad._trees import tree


@rule(torch.autograd.grad)
def _grad(outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
    scope.note_inner_derivative()
    if scope.is_within(scope.OWN_GRADIENT):
        return NotImplemented
    if options.pop("is_grads_batched", False):
        grads = _batched_grad(outputs, inputs, grad_outputs, options)
    else:
        grads = torch.autograd.grad(outputs, inputs, grad_outputs, **options)
    # Without create_graph the result is a constant, which stock forward mode does not know.
    constant = not options.get("create_graph") and levels.derivatives()[-1:] == ["grad"]
    return tree.map_tensors(Tensor.detach, grads) if constant else grads


def _batched_grad(outputs: Any, inputs: Any, cotangents: Any, options: dict[str, Any]) -> tuple[Tensor | None, ...]:
    """Stock `is_grads_batched` uses a legacy vmap, which drops part of the graph where a backward calls a Function."""
    cotangents = [cotangents] if cotangents is None or isinstance(cotangents, Tensor) else list(cotangents)
    if all(c is None for c in cotangents):
        return torch.autograd.grad(outputs, inputs, cotangents, is_grads_batched=True, **options)
    used: list[bool] = []

    def one(*cotangents: Tensor | None) -> list[Tensor]:
        grads = torch.autograd.grad(outputs, inputs, cotangents, **options)
        used.extend(g is not None for g in grads)
        return [g for g in grads if g is not None]

    # Anomaly mode looks for NaN with `item`, which vmap cannot run, so the results are checked instead.
    checking = torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
    with levels.nan_check_suspended():
        found = torch.vmap(one, tuple(None if c is None else 0 for c in cotangents), randomness="same")(*cotangents)
    if checking and any(levels.physical(g).isnan().any() for g in found):
        raise RuntimeError("torch.autograd.grad(..., is_grads_batched=True) returned nan values.")
    return tuple(found.pop(0) if is_used else None for is_used in used)


@rule(torch.autograd.backward, Tensor.backward)
def _backward(*args: Any, **kwargs: Any) -> Any:
    scope.note_inner_derivative()
    if levels.transforms():
        raise TransformError("backward() cannot run under torch.func. Use torch.autograd.grad in the forward pass.")
    return NotImplemented


@rule(Tensor.requires_grad_)
def _requires_grad(tensor: Tensor, requires_grad: bool = True) -> Any:
    """Transforms forbid it, though a reverse-mode level can follow a new leaf as well as plain autograd does."""
    if not levels.depth():
        return NotImplemented
    with levels.allow_requires_grad(True):
        return tensor.requires_grad_(requires_grad)


@rule(Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _set_requires_grad(tensor: Tensor, requires_grad: bool) -> Any:
    return NotImplemented if _requires_grad(tensor, requires_grad) is NotImplemented else None


@rule(calls.make_dual)
def _make_dual(*args: Any, **kwargs: Any) -> Any:
    scope.note_inner_derivative()
    scope.update(stops_tangents={**scope.current().stops_tangents, levels.depth(): torch.is_grad_enabled()})
    return NotImplemented


@rule(Tensor.data.__get__)  # type: ignore[attr-defined]
def _data(tensor: Tensor) -> Any:
    """On a transform's wrapper, stock `.data` raises or keeps the tangent."""
    return tensor.detach() if levels.is_wrapped(tensor) else NotImplemented
