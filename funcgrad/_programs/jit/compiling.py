"""Hand a recorded graph to Inductor."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from funcgrad._programs import graph
from funcgrad._programs.generators import seeded_generator
from funcgrad._programs.graph import add_call, geometry
from funcgrad._programs.jit import capture, checks, simplify
from funcgrad._programs.operands import Argument
from funcgrad._state.random import write_state
from funcgrad._torch import foreach, inductor, opaque

_aten = torch.ops.aten


class NotCompilable(Exception):
    """The message says why Inductor cannot compile the program."""


def compiled(program: Graph, inputs: Sequence[Tensor], written: Sequence[int]) -> Callable[..., list[Tensor]]:
    """A function of inputs like these. It writes to those at the places `written` only after all its checks have held.

    It changes the graph.
    """
    nodes = [node for node in program.nodes if graph.is_input(node)]
    count = len(graph.outputs(program))
    _replace_writes_by_outputs(program, [nodes[place] for place in written])
    checks.move_to_device(program, for_compiler=True)
    _replace_confirmations_by_outputs(program)
    simplify.drop_dead_nodes(program)
    _translate(program)
    uses_cuda_graphs = _suits_cuda_graphs(program)

    # What is bound to the module keeps its address, so a CUDA graph reads it in place and need not copy it.
    places = [place for place, node in enumerate(nodes) if node.op == "placeholder" or place in written]
    module = _as_module(program, [nodes[place] for place in places])
    function = inductor.compile_module(module, [inputs[place] for place in places], uses_cuda_graphs)

    def flat(*given: Tensor) -> list[Tensor]:
        found = list(function(*[given[place] for place in places]))
        results, contents, flags = found[:count], found[count : count + len(written)], found[count + len(written) :]
        for holds in flags:
            checks.confirm(holds)
        if written:
            foreach.copy([given[place] for place in written], contents)
        if not (uses_cuda_graphs and results):
            return results
        # The next run of a CUDA graph writes to the same memory.
        foreach.copy(copies := list(map(torch.empty_like, results)), results)
        return copies

    return flat


def _suits_cuda_graphs(program: Graph) -> bool:
    devices = {geometry(node).device for node in program.nodes if "geometry" in node.meta} - {torch.device("cpu")}
    return [device.type for device in devices] == ["cuda"] and capture.obstacle_in(program) is None


def _replace_writes_by_outputs(program: Graph, written: Sequence[Node]) -> None:
    """Work on copies of these inputs, and append their last contents to the outputs."""
    copies = []
    for node in written:
        if any(size > 1 and stride == 0 for size, stride in zip(geometry(node).shape, geometry(node).stride)):
            raise NotCompilable("it writes to an expanded tensor")
        users = list(node.users)
        with program.inserting_before(min(users)):
            copies.append(_add_copy(node))
        for user in users:
            user.replace_input_with(node, copies[-1])
    program.output_node().args = ([*graph.outputs(program), *copies],)


def _add_copy(node: Node) -> Node:
    """With the same strides, at the start of a storage of its own."""
    like = geometry(node)
    layout, settings = [list(like.shape), list(like.stride)], {"dtype": like.dtype, "device": like.device}
    copy = add_call(node.graph, _aten.empty_strided.default, layout, settings, geometry=like)
    add_call(node.graph, _aten.copy_.default, [copy, node])
    return copy


def _replace_confirmations_by_outputs(program: Graph) -> None:
    """Append the boolean scalars that the caller is to confirm to the outputs."""
    flags = []
    for node in list(program.nodes):
        if node.target is checks.confirm:
            flags.append(node.args[0])
            program.erase_node(node)
        elif node.target is graph.expect_shape and graph.is_of_other_library(node.all_input_nodes[0]):
            # Inductor asserts that such a result has the size that its fake implementation gave.
            program.erase_node(node)
    program.output_node().args = ([*graph.outputs(program), *flags],)


def _translate(program: Graph) -> None:
    """Inductor chooses its own layouts, so nodes that rely on the recorded ones must declare them or be rewritten."""
    written = {graph.owner(target) for node in program.nodes for target in graph.written(node)}
    for node in list(program.nodes):
        args: Argument = node.args
        if node.target in graph.CHECKS:
            raise NotCompilable(f"the result of {graph.operator_behind(args[0])} has a size that depends on values")
        if node.target in (write_state, seeded_generator) or isinstance(node.meta.get("value"), torch.Generator):
            raise NotCompilable("it draws from a generator other than the default one, or sets a generator's state")
        if node.target is graph.window:
            _translate_window(node)
        elif node.target in (_aten.view.default, _aten._unsafe_view.default, _aten._reshape_alias.default):  # noqa: SLF001
            node.target = _aten.view.default if graph.owner(node) in written else _aten.reshape.default
            node.args = args[0], list(geometry(node).shape)
        elif opaque.is_call(node.target):
            parts = {user.args[1]: geometry(user) for user in node.users if "geometry" in user.meta}
            layouts = {index: (part.shape, part.stride, part.dtype, part.device) for index, part in parts.items()}
            node.args = opaque.with_layouts(args, layouts)
        elif graph.is_of_other_library(node) and not node.users and not graph.written(node):
            raise NotCompilable(f"{node.target} is called only for its effects")


def _translate_window(node: Node) -> None:
    """The offset of `as_strided` counts from the start of the storage, where an input may not begin."""
    base: Argument = node.args[0]
    offset, shape, stride = node.args[1:]
    if "is_view" in base.meta or geometry(base).offset:
        raise NotCompilable("it uses as_strided on a tensor whose place in memory the compiler does not keep")
    if graph.is_input(base):
        with node.graph.inserting_before(node):
            base = _add_copy(base)
    node.target = _aten.as_strided.default
    node.args = base, shape, stride, offset


def _as_module(program: Graph, inputs: Sequence[Node]) -> GraphModule:
    """With these inputs. Every other tensor from outside is an attribute."""
    plain = Graph()
    values = {node: graph.add_input(plain) for node in inputs}
    attributes = {}
    for node in program.nodes:
        if node not in values:
            values[node] = plain.node_copy(node, values.__getitem__)
            values[node].meta = {}
            if node.op == "get_attr":
                attributes[node.target] = node.meta["value"]
    return GraphModule(attributes, plain)
