"""Autograd's own entry points, called from a forward pass.

Under `torch.func`, autograd works on the wrappers of the innermost level. It cannot track a tensor that this level
does not wrap, nor anything under `vmap`, and would report such a tensor as unused. That is refused.
"""

from collections.abc import Callable, Sequence
from types import NotImplementedType

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from funcgrad._errors import TransformError
from funcgrad._rules import scope
from funcgrad._rules.mode import respecting_no_grad
from funcgrad._rules.operands import Result
from funcgrad._rules.registry import redirects, rule
from funcgrad._torch import calls, levels
from funcgrad._trees import tree
from funcgrad._trees.tree import PyTree

_Ends = Sequence[Tensor | GradientEdge]
_Gradients = tuple[Tensor | None, ...]

_UNDER_VMAP = (
    "Autograd cannot follow a tensor directly under vmap, so requires_grad_(), torch.autograd.grad and "
    "torch.autograd.functional do not work there. Use torch.func.grad, torch.func.jacrev or funcgrad.output_grads."
)
_FROM_OUTSIDE = (
    "The forward pass differentiates with respect to a tensor from outside the transform, which autograd cannot follow "
    "there. Pass the tensor as an argument or in the batch, or differentiate at x = tensor.detach().requires_grad_()."
)


@rule(torch.autograd.grad)
def _grad(
    outputs: _Ends, inputs: _Ends, grad_outputs: PyTree = None, **options: PyTree
) -> _Gradients | NotImplementedType:
    scope.note_inner_derivative()
    if scope.is_within(scope.OWN_GRADIENT):
        return NotImplemented
    if levels.depth():
        _require_one_level(tree.tensors(outputs), tree.tensors(inputs))
    if options.pop("is_grads_batched", False):
        grads = _batched_grad(outputs, inputs, grad_outputs, options)
    else:
        grads = torch.autograd.grad(outputs, inputs, grad_outputs, **options)  # type: ignore[arg-type]
    # Without create_graph the result is a constant, which stock forward mode does not know.
    if not options.get("create_graph") and levels.derivatives()[-1:] == ["grad"]:
        return tree.map_tensors(Tensor.detach, grads)
    return grads


def _require_one_level(outputs: list[Tensor], inputs: list[Tensor]) -> None:
    for output in outputs:
        level = levels.level_of(output)
        if level in levels.vmaps_of(output):
            raise TransformError(_UNDER_VMAP)
        if level > 0 and any(levels.level_of(tensor) < level for tensor in inputs):
            raise TransformError(_FROM_OUTSIDE)


def _batched_grad(outputs: PyTree, inputs: PyTree, cotangents: PyTree, options: dict[str, PyTree]) -> _Gradients:
    """Stock `is_grads_batched` uses a legacy vmap, which drops part of the graph where a backward calls a Function."""
    if cotangents is None or isinstance(cotangents, Tensor):
        cotangents = [cotangents]
    if all(cotangent is None for cotangent in cotangents):
        return torch.autograd.grad(outputs, inputs, cotangents, is_grads_batched=True, **options)
    is_used: list[bool] = []

    def pull_back(*cotangents: Tensor | None) -> list[Tensor]:
        grads = torch.autograd.grad(outputs, inputs, cotangents, **options)
        is_used.extend(grad is not None for grad in grads)
        return [grad for grad in grads if grad is not None]

    axes = tuple(None if cotangent is None else 0 for cotangent in cotangents)
    # Anomaly mode looks for NaN with `item`, which vmap cannot run, so the results are checked instead.
    looks_for_nan = torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
    with levels.nan_check_suspended():
        grads = torch.vmap(pull_back, axes, randomness="same")(*cotangents)
    if looks_for_nan and any(levels.physical(grad).isnan().any() for grad in grads):
        raise RuntimeError("torch.autograd.grad(..., is_grads_batched=True) returned nan values.")
    remaining = iter(grads)
    return tuple(next(remaining) if used else None for used in is_used)


@rule(torch.autograd.backward, Tensor.backward)
def _backward(*args: object, **kwargs: object) -> NotImplementedType:
    scope.note_inner_derivative()
    if levels.transforms():
        raise TransformError("backward() cannot run under torch.func. Use torch.autograd.grad in the forward pass.")
    return NotImplemented


@rule(Tensor.requires_grad_)
def _requires_grad(tensor: Tensor, requires_grad: bool = True) -> Result:
    """Transforms forbid it, though a level can track a new leaf of its own as well as plain autograd does."""
    if not levels.depth():
        return NotImplemented
    if requires_grad:
        if levels.transforms()[-1] not in ("grad", "jvp"):
            raise TransformError(_UNDER_VMAP)
        if levels.level_of(tensor) != levels.depth():
            raise TransformError(_FROM_OUTSIDE)
    with levels.allow_requires_grad(True):
        return tensor.requires_grad_(requires_grad)


@rule(Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _set_requires_grad(tensor: Tensor, requires_grad: bool) -> NotImplementedType | None:
    if _requires_grad(tensor, requires_grad) is NotImplemented:
        return NotImplemented
    return None


@redirects(calls.prepare_functional_inputs)
def _functional_inputs(
    original: Callable[..., tuple[Tensor, ...]], /, inputs: tuple[Tensor, ...], create_graph: bool, need_graph: bool
) -> tuple[Tensor, ...]:
    """`torch.autograd.functional` detaches an input that only an outer level tracks, and then finds zeros.

    A copy belongs to the innermost level, and keeps the tangents and graphs of the others.
    """
    if not levels.depth():
        return original(inputs, create_graph, need_graph)
    copies = tuple((tensor if create_graph else tensor.detach()).clone() for tensor in inputs)
    if need_graph:
        for copy in copies:
            _requires_grad(copy)
    return copies


# A transform turns its own derivative on again. Stock `no_grad` around it then holds for outer reverse levels only.
redirects(*calls.differentiating_transforms)(respecting_no_grad)


@rule(calls.make_dual)
def _make_dual(*args: object, **kwargs: object) -> NotImplementedType:
    scope.note_inner_derivative()
    scope.update(stops_tangents={**scope.current().stops_tangents, levels.depth(): torch.is_grad_enabled()})
    return NotImplemented
