"""From a recorded product to a graph without writes, in the operations that a file can name.

Dependence is tracked by memory, not by tensor, which turns writes through views into operations with no side effects.
"""

import operator
from collections.abc import Sequence

import torch
from torch.fx import Graph, Node

from funcgrad._programs import graph, steps
from funcgrad._programs.graph import add_call, add_constant, geometry
from funcgrad._programs.linear_rewrites import drop_unused
from funcgrad._programs.operands import Argument, Geometry, instances_in, mapped_call
from funcgrad._torch import operators


class NotLinear(Exception):
    """The message says which operation a program cannot represent."""


def without_writes(recorded: Graph, results: Sequence[Node]) -> Graph:
    """A graph from the same inputs to these results. Every node in it is linear in the inputs."""
    rewriter = _Functionaliser()
    for node in recorded.nodes:
        rewriter.visit(node)
    rewriter.graph.output([rewriter.value(node) for node in results])
    drop_unused(rewriter.graph)
    return rewriter.graph


def _absolute_geometry(node: Node) -> Geometry:
    """Its geometry, with the offset counted from the start of the storage."""
    own = geometry(node)
    if "is_view" not in node.meta:
        return own
    base = _absolute_geometry(graph.viewed(node))
    return own._replace(offset=own.offset + base.offset * base.dtype.itemsize // own.dtype.itemsize)


class _Contents:
    """What a storage holds between two writes."""

    def __init__(self, place: Geometry, value: Node, flat: Node | None = None) -> None:
        self.first = place
        self.views = {place: value}
        self.flat = flat
        """All of it as one vector, once that has been needed."""


class _Functionaliser:
    def __init__(self) -> None:
        self.graph = Graph()
        self.contents: dict[Node, _Contents] = {}
        """By the recorded node that owns the storage."""
        self.others: dict[Node, Node] = {}
        """The constants, and the operations that have several results."""

    def add(self, name: str, args: Sequence[Argument], kwargs: dict[str, Argument], like: Geometry | None) -> Node:
        node = add_call(self.graph, steps.operation(name), args, kwargs)
        if like is not None:
            node.meta["geometry"] = like
        return node

    def copy(self, node: Node) -> Node:
        args, kwargs = mapped_call(self.value, node.args, node.kwargs)
        name, args = steps.as_step(node.target, args)
        return self.add(name, args, kwargs, node.meta.get("geometry"))

    def visit(self, node: Node) -> None:
        if node.op == "placeholder":
            self.contents[node] = _Contents(geometry(node), self.graph.node_copy(node))
        elif node.target in graph.CHECKS:
            _require_no_tangent_read(node)
        elif "draw" in node.meta:
            raise NotLinear(f"{node.target} draws random numbers from a tangent")
        elif targets := graph.written(node):
            self.write(node, targets)
        elif node.op != "call_function" or "is_view" in node.meta or _gives_views(node):
            return
        elif "geometry" in node.meta:
            self.contents[node] = _Contents(geometry(node), self.copy(node))
        elif node.target is not operator.getitem:
            self.others[node] = self.copy(node)

    def value(self, node: Argument) -> Argument:
        """The new node for what a recorded one holds now."""
        if not isinstance(node, Node):
            return node
        if node.op == "get_attr" and node not in self.others:
            self.others[node] = add_constant(self.graph, node.meta["value"])
        if node in self.others:
            return self.others[node]
        if "geometry" not in node.meta:
            return self.copy(node)
        views, place = self.contents[graph.owner(node)].views, _absolute_geometry(node)
        if place not in views:
            if self.can_view_again(node):
                views[place] = self.copy(node)
            else:
                views[place] = self.add("window", [self.flat(node), *place.window], {}, place)
        return views[place]

    def can_view_again(self, node: Node) -> bool:
        """Whether operators lead to this view from one whose present value is known, or is a window on the storage."""
        contents = self.contents[graph.owner(node)]
        # No window changes the dtype or conjugates.
        if "is_view" in node.meta and geometry(node).encoding != contents.first.encoding:
            return node.target is not graph.window
        while _absolute_geometry(node) not in contents.views:
            if "is_view" not in node.meta or node.target is graph.window:
                return False
            node = graph.viewed(node)
        return True

    def flat(self, node: Node) -> Node:
        """The node's whole storage, as a vector."""
        owner, place = graph.owner(node), _absolute_geometry(node)
        contents = self.contents[owner]
        if place.is_lazy or contents.first.is_lazy or contents.first.dtype != place.dtype:
            raise NotLinear("a view that changes the dtype or conjugates is written to")
        if contents.flat is None:
            size = owner.meta["storage_bytes"] // place.dtype.itemsize
            whole = place._replace(offset=0, shape=(size,), stride=(1,))
            zeros = add_constant(self.graph, torch.zeros((), dtype=place.dtype, device=place.device).expand(size))
            known = contents.views[contents.first]
            contents.flat = self.add("with_window", [zeros, known, *contents.first.window], {}, whole)
        return contents.flat

    def write(self, node: Node, targets: list[Node]) -> None:
        if len(targets) > 1:
            raise NotLinear(f"{node.target} writes a tangent in a way that cannot be followed")
        target, owner, place = targets[0], graph.owner(targets[0]), _absolute_geometry(targets[0])
        value = self.written_value(node, target)
        # A write to a part of a storage keeps the rest of it.
        flat = None
        if place.nbytes != owner.meta["storage_bytes"]:
            before = self.flat(target)
            flat = self.add("with_window", [before, value, *place.window], {}, geometry(before))
        self.contents[owner] = _Contents(place, value, flat)

    def written_value(self, node: Node, target: Node) -> Node:
        """What the target holds after an operation that casts and broadcasts to fit it."""
        place, short = _absolute_geometry(target), graph.short_name(node)
        if short == "zero_":
            return add_constant(self.graph, torch.zeros((), dtype=place.dtype, device=place.device).expand(place.shape))
        if short == "copy_":
            value: Node = self.value(node.args[1])
        else:
            out_of_place, keywords = operators.out_of_place_operator(node.target)
            if out_of_place is None:
                raise NotLinear(f"{node.target} has no out-of-place variant")
            args = node.args[:4] if "index_put" in short else node.args
            kwargs = {key: value for key, value in node.kwargs.items() if key in keywords}
            value = self.add(operators.facts(out_of_place).name, *mapped_call(self.value, args, kwargs), place)
        sources = [geometry(operand) for operand in instances_in(node.args, Node)]
        if any(
            source.dtype != place.dtype for source in sources if source.dtype.is_floating_point or source is sources[-1]
        ):
            value = self.add("cast", [value, place.dtype], {}, geometry(value)._replace(dtype=place.dtype))
        if geometry(value).shape != place.shape:
            value = self.add("aten.expand.default", [value, list(place.shape)], {}, place)
        return value


def _gives_views(node: Node) -> bool:
    return operators.is_operator(node.target) and operators.facts(node.target).is_view


def _require_no_tangent_read(check: Node) -> None:
    """A boolean test of a random tangent has the same outcome for almost every tangent, and so has a shape check."""
    checked: Argument = check.args[0]
    if check.target is graph.expect_values and geometry(checked).dtype != torch.bool:
        raise NotLinear("aten._local_scalar_dense.default takes a tangent out of torch")
    if check.target is graph.expect_result and not isinstance(check.args[1], bool):
        raise NotLinear(f"{checked.target} takes a tangent out of torch")
