"""Find each sample's part of a batch's loss in the loss's autograd graph.

Between the model and the loss, the graph has last tensors that still have a sample axis: the cut. Multiplying row j of
their cotangents by a weight gives the gradient of the loss with that weight on sample j, within the one pass over the
batch and with its dropout masks. The sample axis is the one that grows by one when the batch does.
"""

import functools
import graphlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from funcgrad._torch import nodes, saved

# By these a penalty, which belongs to no sample, joins the loss.
_ADDITIONS = ("Add", "Sub", "Rsub", "Stack", "Cat")


class Operand(NamedTuple):
    place: int
    """Among the node's arguments."""
    source: int
    """The number of the node that made it."""
    shape: tuple[int, ...]


class Operation(NamedTuple):
    name: str
    operands: tuple[Operand, ...]


class CutEdge(NamedTuple):
    """The operand at `place` of the node with the number `consumer`."""

    consumer: int
    place: int
    axis: int


Outline = list[Operation]
"""A graph without its tensors. Each operation comes after its operands, so the loss is the last."""


def nodes_in_order(loss: Tensor) -> list[Node]:
    sources = {node: [source for source, _ in nodes.operands(node)] for node in saved.nodes_since(-1, [loss.grad_fn])}
    return list(graphlib.TopologicalSorter(sources).static_order())


def outline_of(graph: Sequence[Node]) -> Outline:
    numbers = {node: number for number, node in enumerate(graph)}

    def operands(node: Node) -> Iterator[Operand]:
        for place, (source, output) in enumerate(node.next_functions):
            if source is not None:
                yield Operand(place, numbers[source], tuple(nodes.shape((source, output))))

    return [Operation(nodes.operation(node), tuple(operands(node))) for node in graph]


def kind_of_graph(outline: Outline, size: int) -> tuple[object, ...]:
    """Equal for batches that have the same cut, whatever their sizes and the lengths of their texts."""
    return tuple(
        (name, *((place, source, *(length == size for length in shape)) for place, source, shape in operands))
        for name, operands in outline
    )


def find_cut(outline: Outline, larger: Outline, size: int) -> list[CutEdge] | None:
    """From the graphs of a batch and of one with a sample more. None if part of a sample's gradient would miss it."""
    cut = []
    partners = {len(outline) - 1: len(larger) - 1}
    """The operations between the cut and the loss, each with its counterpart in the larger graph."""
    grows: set[int] = set()
    """Those of them whose results grow with the batch, such as logits that are flattened over samples and tokens."""
    behind_cut: set[int] = set()
    for number, own in reversed(list(enumerate(outline))):
        if number in behind_cut:
            behind_cut.update(operand.source for operand in own.operands)
        if number not in partners:
            continue
        other = larger[partners[number]]
        if own.name != other.name or [o.place for o in own.operands] != [o.place for o in other.operands]:
            return None
        for operand, counterpart in zip(own.operands, other.operands):
            if (axis := _sample_axis(operand.shape, counterpart.shape, size)) is not None:
                cut.append(CutEdge(number, operand.place, axis))
                behind_cut.add(operand.source)
                continue
            partners[operand.source] = counterpart.source
            if operand.shape != counterpart.shape:
                grows.add(operand.source)
    # The weight would apply twice to what passes one edge of the cut and then another.
    if any(edge.consumer in behind_cut for edge in cut):
        return None
    return cut if _covers_samples(outline, cut, sorted(partners), grows) else None


def _sample_axis(shape: Sequence[int], larger: Sequence[int], size: int) -> int | None:
    differing = [axis for axis, (own, other) in enumerate(zip(shape, larger)) if own != other]
    if len(shape) != len(larger) or len(differing) != 1:
        return None
    (axis,) = differing
    return axis if (shape[axis], larger[axis]) == (size, size + 1) else None


def _covers_samples(outline: Outline, cut: list[CutEdge], between: list[int], grows: set[int]) -> bool:
    """Whether every other path from the loss to a parameter is that of a penalty."""
    edges = {(edge.consumer, edge.place) for edge in cut}
    has_samples: set[int] = set()
    for number in between:
        name, operands = outline[number]
        from_samples = [(number, operand.place) in edges or operand.source in has_samples for operand in operands]
        if any(from_samples):
            has_samples.add(number)
            if not all(from_samples) and (number in grows or name not in _ADDITIONS):
                return False
    return bool(cut) and grows <= has_samples


@contextmanager
def weighted(graph: Sequence[Node], cut: Sequence[CutEdge], weights: Tensor) -> Iterator[None]:
    """Inside, a backward pass gives each sample its weight."""

    def scale(edge: CutEdge, cotangents: Sequence[Tensor | None], _: object) -> tuple[Tensor | None, ...]:
        scaled = list(cotangents)
        if (cotangent := cotangents[edge.place]) is not None:
            along_axis = weights.to(cotangent.device).view(-1, *[1] * (cotangent.ndim - edge.axis - 1))
            scaled[edge.place] = (cotangent * along_axis).to(cotangent.dtype)
        return tuple(scaled)

    with ExitStack() as hooks:
        for edge in cut:
            hooks.enter_context(graph[edge.consumer].register_hook(functools.partial(scale, edge)))
        yield
