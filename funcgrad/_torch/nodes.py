"""What the nodes of autograd's graph tell about the operations that made them."""

import functools
import math
import re
from typing import TypeAlias

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from funcgrad._torch import examples
from funcgrad._torch.probe import attribute

Edge: TypeAlias = tuple[Node, int]
"""A tensor in the graph: the node that made it, and its place among that node's results."""

FUNCTION = "Function"
"""The operation of any `autograd.Function`."""

_metadata = attribute(examples.BUILT_IN_NODE, "_input_metadata")


def operation(node: Node) -> str:
    """As "Mean" for a `MeanBackward0`."""
    return FUNCTION if isinstance(node, BackwardCFunction) else _without_suffix(node.name())


@functools.cache
def _without_suffix(name: str) -> str:
    return re.sub(r"(Backward\d*)+$", "", name.rpartition("::")[2])


def operands(node: Node) -> list[Edge]:
    """Those that have a gradient."""
    return [(child, number) for child, number in node.next_functions if child is not None]


def shape(edge: Edge) -> list[int]:
    """For a nested tensor, only its number of rows."""
    metadata = _metadata(edge[0])[edge[1]]
    return list(metadata.shape[:1] if metadata.is_nested_tensor else metadata.shape)


def entries(edge: Edge) -> int:
    return math.prod(shape(edge))


def argument(node: Node, name: str) -> Tensor | float | None:
    """An argument of the operation, by its name in torch's schema. None if the node has not saved it."""
    return getattr(node, f"_saved_{name}", None)
