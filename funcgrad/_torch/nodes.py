"""What the nodes of autograd's graph tell about the operations that made them."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from funcgrad._torch import levels
from funcgrad._torch.probe import attribute

Edge: TypeAlias = tuple[Node, int]
"""A tensor in the graph: the node that made it, and its index among that node's outputs."""

FUNCTION = "Function"
"""The operation of any `autograd.Function`."""

RESHAPES = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"}

# The import may happen under `no_grad` or `inference_mode`.
with torch.inference_mode(False), torch.enable_grad():
    EXAMPLE = torch.zeros((), device="cpu", requires_grad=True).sin().grad_fn
    """A node on which to probe the private attributes that its class does not show."""

_metadata = attribute(EXAMPLE, "_input_metadata")


def walk(roots: Iterable[Node | None], enters: Callable[[Node], bool] = lambda node: True) -> Iterator[Node]:
    """Each node that can be reached from the roots, once. It skips, and does not pass, those that `enters` rejects."""
    pending = list(roots)
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and enters(node):
            seen.add(node)
            yield node
            pending += [child for child, _ in node.next_functions]


def operation(node: Node) -> str:
    """The name of the forward operation, such as "Mean" for a `MeanBackward0`."""
    return FUNCTION if isinstance(node, BackwardCFunction) else _without_suffix(node.name())


@functools.cache
def _without_suffix(name: str) -> str:
    return re.sub(r"(Backward\d*)+$", "", name.rpartition("::")[2])


def operands(node: Node) -> list[Edge]:
    """The inputs of the operation that require grad."""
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


def tensor_argument(node: Node, name: str) -> Tensor:
    """A tensor argument that the node is known to save. The operation's output is named "result"."""
    tensor = argument(node, name)
    assert isinstance(tensor, Tensor), f"{node.name()} saves {name}"
    return tensor


def axes(node: Node, name: str, ndim: int) -> list[int]:
    """An argument that names one or several axes, counted from the end. Torch saves a negative one as unsigned."""
    saved = getattr(node, f"_saved_{name}")
    numbers = saved if isinstance(saved, tuple) else [saved]
    return [(number - 2**64 if number >= 2**63 else number) % max(1, ndim) - ndim for number in numbers]


def indexes_leading_axes(node: Node) -> bool:
    """For an "Index": as in `x[mask]`, and not as in `x[:, rows]`."""
    return all(index is not None for index in node._saved_indices)  # type: ignore[attr-defined]


def dtype(edge: Edge) -> torch.dtype:
    return _metadata(edge[0])[edge[1]].dtype


def is_leaf(node: Node) -> bool:
    return operation(node) == "AccumulateGrad"


def has_singular_det(graph: Iterable[Node]) -> bool:
    """Whether one of these nodes is a det of zero. Stock torch gives it a gradient of zero, which is wrong."""
    results = (tensor_argument(node, "result") for node in graph if operation(node) == "LinalgDet")
    return any(not levels.physical(result).all() for result in results)
