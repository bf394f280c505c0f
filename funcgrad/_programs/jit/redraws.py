"""Where a call rewinds a generator to draw the same numbers again, as a checkpoint does, keep the first draw instead.

Neither a compiled program nor a CUDA graph can set a generator's state.
"""

import operator

import torch
from torch.fx import Graph, Node

from funcgrad._programs import graph
from funcgrad._programs.generators import Labels
from funcgrad._programs.graph import add_call, geometry
from funcgrad._programs.operands import Argument
from funcgrad._state.random import write_state

_aten = torch.ops.aten
# What these draw does not depend on the values of their first argument.
_IN_PLACE = {"bernoulli_", "normal_", "uniform_", "exponential_", "random_"}
_NEW = {"rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "randperm"}


def reuse_draws(program: Graph, end: Labels) -> None:
    """`end` is the state in which the call left the generators. Unless every rewind can go, all stay."""
    rewinds = [node for node in program.nodes if node.target is write_state]
    if not rewinds:
        return
    firsts: dict[Labels, Node] = {}
    repeats = []
    reached = (0,) * len(end)
    for node in program.nodes:
        if "draw" not in node.meta:
            continue
        before, after = node.meta["draw"]
        if before == reached and after != before:
            firsts[before], reached = node, after
        elif before in firsts and _draws_the_same(node, firsts[before]):
            repeats.append((node, firsts[before]))
        else:
            return
    if reached != end:
        return
    for node in rewinds:
        program.erase_node(node)
    for node, first in repeats:
        _reuse(node, first)


def _drawn(node: Node) -> Argument:
    """The node of the tensor that holds the numbers."""
    if graph.short_name(node) == "native_dropout":
        return next(user for user in node.users if user.target is operator.getitem and user.args[1] == 1)
    return node.args[0] if graph.short_name(node) in _IN_PLACE else node


def _draws_the_same(node: Node, first: Node) -> bool:
    def settings(draw: Node) -> list[object]:
        values: list[Argument] = [*draw.args[isinstance(draw.args[0], Node) :], *draw.kwargs.values()]
        is_generator = lambda value: isinstance(value, Node) and isinstance(value.meta.get("value"), torch.Generator)
        return [id(value.meta["value"]) if is_generator(value) else value for value in values]

    if node.target is not first.target or graph.short_name(node) not in {*_IN_PLACE, *_NEW, "native_dropout"}:
        return False
    has_tensors = any(isinstance(value, Node) for value in settings(node))
    is_same_layout = geometry(_drawn(node))[1:] == geometry(_drawn(first))[1:]
    return is_same_layout and settings(node) == settings(first) and not has_tensors


def _reuse(node: Node, first: Node) -> None:
    program, source = node.graph, _drawn(first)
    layout = geometry(source)._replace(offset=0)
    with program.inserting_after(max(first, source)):
        kept = add_call(program, _aten.clone.default, [source], geometry=layout)
    del node.meta["draw"], node.meta["has_effect"]
    node.kwargs = {}
    if graph.short_name(node) in _IN_PLACE:
        node.target, node.args = _aten.copy_.default, (node.args[0], kept)
    elif graph.short_name(node) in _NEW:
        node.target, node.args = _aten.clone.default, (kept,)
    else:
        input, probability = node.args[:2]
        scale = 0.0 if probability == 1 else 1 / (1 - probability)  # type: ignore[operator]
        for part in list(node.users):
            if part.args[1] == 0:
                part.target, part.args = _aten.native_dropout_backward.default, (input, kept, scale)
            else:
                part.target, part.args = _aten.clone.default, (kept,)
