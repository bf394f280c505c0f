"""Where in a plain pass a NaN first appears."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from funcgrad._data.batch import Batch
from funcgrad._torch import saved
from funcgrad._trees import tree
from funcgrad._trees.tree import PyTree
from funcgrad._verify.reference import Reference
from funcgrad._verify.tracing import ModuleCall, float_tensors, tracing


def _any(test: Callable[[Tensor], Tensor], values: PyTree) -> bool:
    return any(test(t).any() for t in float_tensors(values))


def is_finite(values: PyTree) -> bool:
    return not _any(lambda t: ~t.isfinite(), values)


def first_nan(reference: Reference, batch: Batch) -> tuple[str, ModuleCall | None]:
    """Where a loss or gradient that is not finite comes from, in words, and the call at fault."""
    if name := next((name for name, p in reference.bound.model.named_parameters() if not is_finite(p.detach())), None):
        return f"The parameter {name!r} is not finite", None
    for i, leaf in enumerate(batch.leaves):
        if _any(torch.isnan, leaf):
            return f"{tree.leaf_name('batch', batch.spec, i)} holds a NaN", None
    with tracing(reference.bound.model) as ended, reference.running(batch) as run:
        return (
            _in_backward(run.loss, list(run.variables.values()), ended) if run.loss.isfinite() else _in_forward(ended)
        )


def _in_forward(ended: list[ModuleCall]) -> tuple[str, ModuleCall | None]:
    # Infinities come second, since masks hold them on purpose.
    for test, what in ((torch.isnan, "NaN"), (torch.isinf, "infinity")):
        call = next((call for call in ended if _any(test, call.output)), None)
        while call is not None and _any(test, call.inputs):
            call = call.parent
        if call is not None:
            return f"The first {what} arises in {call}", call
    return (
        "The loss is not finite, though every module's output is. A mean over labels that are all ignored is NaN",
        None,
    )


def _in_backward(loss: Tensor, params: list[Tensor], ended: list[ModuleCall]) -> tuple[str, ModuleCall | None]:
    failing_nodes: list[tuple[str, int]] = []

    def check_node(name: str, number: int, grad_inputs: PyTree, grad_outputs: PyTree) -> None:
        if is_finite(grad_outputs) and not is_finite(grad_inputs):
            failing_nodes.append((name, number))

    for node in saved.nodes_since(0, [loss.grad_fn]):
        node.register_hook(functools.partial(check_node, node.name(), saved.node_number(node)))
    torch.autograd.grad(loss, params, allow_unused=True)
    if not failing_nodes:
        return "The gradient is not finite, though that of every operation is", None
    name, number = failing_nodes[0]
    call = next((call for call in ended if number in call.nodes), None)
    return f"The loss is finite, but {name} in {call or 'the loss'} gives a gradient that is not", call
