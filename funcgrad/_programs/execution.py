"""Turn a graph into one straight Python function, which costs less for each node than any loop over the nodes."""

import math
import operator
import types
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node

from funcgrad._programs import graph
from funcgrad._programs.graph import add_call, add_constant, geometry
from funcgrad._programs.operands import Argument, mapped, mapped_call
from funcgrad._runtime.memory import allocate
from funcgrad._torch import operators, replaying
from funcgrad._torch.replaying import Operator

_LARGE = 1 << 20

_entry_points: dict[Hashable, Operator] = {}
"""The fastest entry point, cached by operator and argument types."""

new_empty = Tensor.new_empty_strided


def new_large_empty(like: Tensor, shape: Sequence[int], stride: Sequence[int]) -> Tensor:
    length = 1 + sum((size - 1) * step for size, step in zip(shape, stride))
    return allocate([length], like).as_strided(shape, stride)


class Executable:
    """`run(*inputs)` computes the nodes in order, and gives the outputs. It frees each value after its last use.

    A recorded view is taken when it is first needed, and a chain of them in one step.
    """

    def __init__(self, nodes: Iterable[Node], inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        lowering = _Lowering(inputs)
        for node in nodes:
            if node.op == "call_function" and not _is_lazy(node):
                lowering.values[node] = lowering.call(node)
        lowering.graph.output(mapped(lowering.value, outputs))
        code = lowering.graph.python_code(root_module="self")
        self.names = {
            name: value.call if isinstance(value, _CallablePlaceholder) else value
            for name, value in code.globals.items()
        }
        self.names["__name__"] = __name__
        # Unlike a GraphModule, this keeps no copy of the source for the life of the process.
        found: dict[str, types.FunctionType] = {}
        exec(compile(code.src, "<funcgrad program>", "exec"), self.names, found)
        self.code = found["forward"].__code__
        self.constants = types.SimpleNamespace(**lowering.constants)
        self.run = self.replacing({})

    def replacing(self, calls: Mapping[Operator, Operator]) -> Callable[..., list[Tensor]]:
        """The same function, with the callables in `calls` replaced."""
        names = {name: calls.get(value, value) if callable(value) else value for name, value in self.names.items()}
        return types.MethodType(types.FunctionType(self.code, names), self.constants)


def _is_lazy(node: Node) -> bool:
    return "is_view" in node.meta or (bool(node.users) and all(_is_part_of_view(user) for user in node.users))


def _is_part_of_view(node: Node) -> bool:
    return node.target is operator.getitem and "is_view" in node.meta


class _CallablePlaceholder:
    """Stands for a callable in the source. `torch.fx` would look torch's own up by a dotted path in each call."""

    def __init__(self, call: Operator, number: int) -> None:
        self.call = call
        self.__name__ = f"f{number}"

    def __call__(self) -> None:
        raise NotImplementedError


class _Lowering:
    """A copy of a graph in which each node calls the quickest entry point, and every argument is a name or a number."""

    def __init__(self, inputs: Sequence[Node]) -> None:
        self.graph = Graph()
        self.values = {node: graph.add_input(self.graph) for node in inputs}
        self.names: dict[int, _CallablePlaceholder] = {}
        self.constants: dict[str, object] = {}
        self.settings: dict[Hashable, Node] = {}

    def constant(self, value: object) -> Node:
        node = add_constant(self.graph, None)
        self.constants[node.name] = value
        return node

    def value(self, value: Argument) -> Argument:
        if value is None or type(value) in (int, bool, float):
            return value
        if not isinstance(value, Node):
            if (key := repr(value)) not in self.settings:
                self.settings[key] = self.constant(value)
            return self.settings[key]
        if value not in self.values:
            self.values[value] = self.constant(value.meta["value"]) if value.op == "get_attr" else self.view(value)
        return self.values[value]

    def add(self, call: Operator, *args: Argument, **kwargs: Argument) -> Node:
        if call is not operator.getitem:
            call = self.names.setdefault(id(call), _CallablePlaceholder(call, len(self.names)))
        return add_call(self.graph, call, args, kwargs)

    def call(self, node: Node) -> Node:
        if node.target is torch.ops.aten.empty_strided.default:
            made = geometry(node)
            like = torch.empty(0, dtype=made.dtype, device=made.device)
            is_large = like.is_cpu and math.prod(made.shape) * like.itemsize >= _LARGE
            return self.add(new_large_empty if is_large else new_empty, self.constant(like), *node.args)
        args, kwargs = mapped_call(self.value, node.args, node.kwargs)
        target: Argument = node.target
        return self.add(_entry_point(node) if operators.is_operator(target) else target, *args, **kwargs)

    def view(self, node: Node) -> Node:
        own = geometry(node)
        base, offset = node, 0
        while "is_view" in base.meta and geometry(graph.viewed(base)).encoding == own.encoding:
            offset += geometry(base).offset
            base = graph.viewed(base)
        if base is node:
            return self.call(node)
        layout = tuple(own.shape), own.stride
        if graph.is_constant(base):
            return self.constant(graph.window(base.meta["value"], offset, *layout))
        if offset:
            return self.add(graph.window, self.value(base), offset, *layout)
        return self.add(Tensor.as_strided, self.value(base), *layout)


def _entry_point(node: Node) -> Operator:
    if not all("geometry" in operand.meta for operand in node.all_input_nodes):
        return replaying.without_python_wrapper(node.target)

    def kind(value: Argument) -> object:
        """All that torch's argument parser looks at."""
        if isinstance(value, Node):
            like = geometry(value)
            return like.dtype, bool(like.shape), math.prod(like.shape) == 1
        return tuple(map(kind, value[:4])) if isinstance(value, list) else type(value)

    def dummy(value: Argument) -> Argument:
        if not isinstance(value, Node):
            return value
        like = geometry(value)
        return torch.empty((), dtype=like.dtype, device=like.device).expand(like.shape)

    key = node.target, *map(kind, node.args), *((name, kind(value)) for name, value in node.kwargs.items())
    if key not in _entry_points:
        args, kwargs = mapped_call(dummy, node.args, node.kwargs)
        _entry_points[key] = replaying.entry_point(node.target, tuple(args), kwargs)
    return _entry_points[key]
