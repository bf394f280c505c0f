"""Which axis of the prediction holds the classes: the one that the loss normalises over, followed through its graph."""

import math

from torch import Tensor
from torch.autograd.graph import Node

from funcgrad._primitives.cross_entropy import CrossEntropy
from funcgrad._primitives.second_order_op import second_order_op_of
from funcgrad._torch import nodes
from funcgrad._torch.nodes import Edge

UNKNOWN_AXIS = 0
"""Marks an axis that cannot be traced through the graph. Real axes are negative, counted from the end."""


def class_axes(loss: Tensor, prediction: Edge) -> set[int]:
    """The axes of the prediction that the loss treats as classes. Empty if it treats all entries alike."""
    pending: list[tuple[Edge, int | None]] = [] if loss.grad_fn is None else [((loss.grad_fn, loss.output_nr), None)]
    seen = set()
    found = set()
    while pending:
        edge, axis = state = pending.pop()
        if state in seen:
            continue
        seen.add(state)
        if edge == prediction:
            found |= set() if axis is None else {axis}
            continue
        for operand in nodes.operands(edge[0]):
            before = nodes.shape(operand)
            own = _class_axis(edge[0], len(before), is_known=axis is not None)
            pending.append((operand, own or (axis and _operand_axis(edge[0], axis, nodes.shape(edge), before))))
    return found


def _class_axis(node: Node, ndim: int, is_known: bool) -> int | None:
    """The axis of its operand that this operation takes for classes. A `gather` may pick positions too."""
    operation = nodes.operation(node)
    if operation in ("LogSoftmax", "Softmax", "Logsumexp") or (operation == "Gather" and not is_known):
        axes = nodes.axes(node, "dim", ndim)
        return axes[0] if len(axes) == 1 else None
    if operation in ("NllLoss", "NllLoss2D", "MultiMarginLoss", "MultilabelMarginLoss"):
        return min(1, ndim - 1) - ndim
    return -1 if isinstance(second_order_op_of(node), CrossEntropy) else None


def _operand_axis(node: Node, axis: int, after: list[int], before: list[int]) -> int:
    """The axis of the operand that became this axis of the result."""
    operation, ndim = nodes.operation(node), len(before)
    if operation in nodes.RESHAPES:
        same = (i for i in range(-1, -ndim - 1, -1) if before[i] == after[axis])
        return next((i for i in same if math.prod(before[i:]) == math.prod(after[axis:])), UNKNOWN_AXIS)
    if operation == "Permute":
        return nodes.axes(node, "dims", ndim)[axis]
    if operation in ("T", "Transpose"):
        first, second = (
            (-1, -ndim) if operation == "T" else nodes.axes(node, "dim0", ndim) + nodes.axes(node, "dim1", ndim)
        )
        return {first: second, second: first}.get(axis, axis)
    if operation in ("Select", "Unbind", "Sum", "Mean") and 0 < len(after) < ndim:
        dropped = nodes.axes(node, "dim", ndim)
        return [i for i in range(-ndim, 0) if i not in dropped][axis]
    if operation == "Index" and len(after) != ndim:
        return axis if nodes.indexes_leading_axes(node) and before[axis:] == after[axis:] else UNKNOWN_AXIS
    if operation == "Stack":
        (new,) = nodes.axes(node, "dim", len(after))
        return UNKNOWN_AXIS if axis == new else axis + (axis < new)
    return axis if -axis <= ndim <= len(after) else UNKNOWN_AXIS
