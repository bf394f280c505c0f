"""Rewrites that leave a graph with fewer and cheaper nodes, and with the same results and effects."""

import operator
from collections.abc import Hashable

import torch
from torch.fx import Graph, Node

from funcgrad._programs import graph
from funcgrad._programs.graph import geometry
from funcgrad._programs.operands import Argument
from funcgrad._torch import operators
from funcgrad._torch.replaying import Operator

_aten = torch.ops.aten
_ARITHMETIC: dict[object, Operator] = {
    overload: packet.Tensor
    for packet in (_aten.add, _aten.sub, _aten.mul, _aten.div)
    for overload in (packet.Tensor, packet.Scalar)
}


def shorten(program: Graph) -> None:
    drop_dead_nodes(program)
    _eliminate_common_subexpressions(program)
    drop_dead_nodes(program)


def _region(node: Node) -> Node | None:
    """Equal for tensors that may overlap. None for those from outside, which may all share memory."""
    owner = graph.owner(node)
    return None if graph.is_input(owner) else owner


def drop_dead_nodes(program: Graph) -> None:
    """A write is alive only if a later node reads that memory, or the caller can."""
    read: set[Node | None] = {None}
    for node in reversed(program.nodes):
        is_needed = node.users or node.op in ("placeholder", "output") or "has_effect" in node.meta
        if is_needed or any(_region(target) in read for target in graph.written(node)):
            read.update(map(_region, node.all_input_nodes))
        else:
            node.meta.pop("value", None)
            program.erase_node(node)


def _with_parts(node: Node) -> list[Node]:
    return [node, *(user for user in node.users if user.target is operator.getitem)]


def _eliminate_common_subexpressions(program: Graph) -> None:
    """Drop a node whose result is there already: that of an equal node, or the operand that it only copies.

    Only memory that is never written again stands in for other memory, and no result of the call is replaced.
    """
    nodes = list(program.nodes)
    last_write = {_region(target): at for at, node in enumerate(nodes) for target in graph.written(node)}
    returned = set(map(graph.owner, graph.outputs(program)))
    earlier: dict[Hashable, Node] = {}
    for at, node in enumerate(nodes):
        is_pure = operators.is_operator(node.target) or node.target in (operator.getitem, graph.window)
        if not is_pure or "has_effect" in node.meta or node.target is _aten.empty_strided.default:
            continue
        parts = [graph.owner(node)] if "is_view" in node.meta else _with_parts(node)
        if returned.intersection(parts):
            continue
        if "is_view" not in node.meta:
            is_settled = all(last_write.get(_region(operand), -1) < at for operand in node.all_input_nodes)
            if not is_settled or any(part in last_write for part in parts):
                continue
        equal = _equal_operand(node) or earlier.setdefault(repr((id(node.target), node.args, node.kwargs)), node)
        if equal is not node:
            node.replace_all_uses_with(equal)


def _is_all(operand: Argument, number: float) -> bool:
    """Whether the operand is this number, or a constant that holds nothing else."""
    if not isinstance(operand, Node):
        return bool(operand == number)
    owner = graph.owner(operand)
    if not graph.is_constant(owner) or geometry(operand).encoding != geometry(owner).encoding:
        return False
    if (key := f"is_all_{number}") not in owner.meta:
        owner.meta[key] = bool((owner.meta["value"] == number).all())
    return bool(owner.meta[key])


def _equal_operand(node: Node) -> Node | None:
    """The operand that the node's result equals, element by element and in the same layout."""
    arithmetic = _ARITHMETIC.get(node.target)
    candidates: list[Argument] = []
    if graph.short_name(node) in ("clone", "_to_copy") and not node.kwargs.get("pin_memory"):
        candidates.append(node.args[0])
    elif arithmetic is not None and len(node.args) == 2 and not node.kwargs:
        neutral = 0 if arithmetic in (_aten.add.Tensor, _aten.sub.Tensor) else 1
        if _is_all(node.args[1], neutral):
            candidates.append(node.args[0])
        if arithmetic in (_aten.add.Tensor, _aten.mul.Tensor) and _is_all(node.args[0], neutral):
            candidates.append(node.args[1])
    return next((source for source in candidates if isinstance(source, Node) and _is_laid_out_as(source, node)), None)


def _is_laid_out_as(source: Node, node: Node) -> bool:
    ours, theirs = geometry(source), geometry(node)
    if (ours.shape, ours.encoding, ours.device) != (theirs.shape, theirs.encoding, theirs.device):
        return False
    # A kernel on an accelerator may count on the alignment that a copy has.
    is_aligned = ours.device.type == "cpu" or not ("is_view" in source.meta or graph.is_input(source))
    is_same_order = all(size == 1 or a == b for size, a, b in zip(ours.shape, ours.stride, theirs.stride))
    return is_same_order and not ours.dtype.is_complex and (is_aligned or graph.short_name(node) != "clone")
