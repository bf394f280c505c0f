"""A recorded program is a `torch.fx.Graph` of operators. This is what its nodes carry, and how to read them.

Views are nodes, writes stay writes, and nodes keep their order. A node's `meta` may have:

- "geometry": that of its tensor. The offset of a view counts from the tensor that it views, and an input has none.
- "is_view": it shares the memory of its first argument.
- "has_effect": it must run even if nothing uses what it gives or writes.
- "draw": it draws random numbers. The value has the labels of the generators' states before and after.
- "value": the object behind a `get_attr` node. With "is_captured", that is a tensor which the function reaches by
  itself, such as a parameter, and which each run reads anew. Otherwise it is a constant.
"""

import operator
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node

from funcgrad._programs import operands
from funcgrad._programs.operands import Argument, Geometry
from funcgrad._torch import opaque, operators
from funcgrad._torch.replaying import Operator

KNOWN_LIBRARIES = "aten", "prims", "mkldnn", opaque.NAMESPACE


class GuardFailure(Exception):
    """A guard has failed, so the rest of the program does not apply to these inputs."""


def expect_values(tensor: Tensor, values: object) -> None:
    """Guard: Python read these values from the tensor during the recording."""
    if tensor.tolist() != values:
        raise GuardFailure


def expect_result(result: object, expected: object) -> None:
    """Guard: an operator returned this number to Python during the recording."""
    if result != expected:
        raise GuardFailure


def expect_shape(tensor: Tensor, shape: Sequence[int]) -> None:
    if list(tensor.shape) != shape:
        raise GuardFailure


CHECKS = expect_values, expect_result, expect_shape


def window(base: Tensor, offset: int, shape: Sequence[int], stride: Sequence[int]) -> Tensor:
    """A view that no other operator describes. Unlike that of `as_strided`, the offset counts from the base."""
    return base.as_strided(shape, stride, base.storage_offset() + offset)


def add_call(
    graph: Graph,
    target: Operator,
    args: Iterable[Argument],
    kwargs: Mapping[str, Argument] | None = None,
    **meta: object,
) -> Node:
    node = graph.create_node("call_function", target, tuple(args), dict(kwargs or {}), name="v")
    node.meta.update(meta)
    return node


def add_constant(graph: Graph, value: object, **meta: object) -> Node:
    node = graph.create_node("get_attr", "", name="c")
    node.target = node.name
    node.meta.update(meta, value=value)
    if isinstance(value, Tensor):
        node.meta["geometry"] = Geometry.of(value)._replace(offset=0)
    return node


def add_input(graph: Graph, like: Tensor | None = None) -> Node:
    node = graph.create_node("placeholder", "", name="x")
    node.target = node.name
    if like is not None:
        node.meta["geometry"] = Geometry.of(like)._replace(offset=0)
    return node


def copy_of(graph: Graph) -> Graph:
    copied = Graph()
    copied.output(copied.graph_copy(graph, {}))
    return copied


def geometry(node: Node) -> Geometry:
    found: Geometry = node.meta["geometry"]
    return found


def outputs(graph: Graph) -> list[Node]:
    found: Argument = graph.output_node().args[0]
    return list(found)


def is_input(node: Node) -> bool:
    """Whether it is an argument or a captured tensor. All of those may share memory."""
    return node.op == "placeholder" or "is_captured" in node.meta


def is_constant(node: Node) -> bool:
    return node.op == "get_attr" and "is_captured" not in node.meta


def short_name(node: Node) -> str:
    """The operator's name, such as "add". Empty for a node that calls no operator."""
    return operators.facts(node.target).short if operators.is_operator(node.target) else ""


def operator_behind(node: Node) -> Argument:
    """The call target that produces the node, also where the node is one of several results."""
    call: Argument = node.args[0] if node.target is operator.getitem else node
    return call.target


def is_of_other_library(node: Node) -> bool:
    """Whether it comes from a third-party operator, whose side effects are unknown."""
    return operators.is_operator(func := operator_behind(node)) and func.namespace not in KNOWN_LIBRARIES


def viewed(view: Node) -> Node:
    """The tensor that it is a view of."""
    base: Argument = view.args[0]
    found: Node = base.args[0] if view.target is operator.getitem else base
    return found


def owner(node: Node) -> Node:
    """The node whose memory it uses."""
    while "is_view" in node.meta:
        node = viewed(node)
    return node


def written(node: Node) -> list[Node]:
    if not operators.is_operator(node.target):
        return []
    return list(operands.instances_in(operands.written(node.target, node.args, node.kwargs), Node))


def precision(graph: Graph) -> float:
    """The machine epsilon of the coarsest dtype. Hugging Face models use float32 inside, even in float64."""
    dtypes = {geometry(node).dtype for node in graph.nodes if node.op != "get_attr" and "geometry" in node.meta}
    return max((torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point), default=0.0)
