"""A linearised product: a graph from the tangent and some constants to the factors of the result."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph, Node

from funcgrad._factors.factors import Uses, tensors_of, with_tensors, write_grads
from funcgrad._programs import graph, linear_rewrites, steps
from funcgrad._programs.execution import Executable
from funcgrad._programs.operands import Argument, mapped, mapped_call
from funcgrad._programs.steps import Operation
from funcgrad._runtime import tuning
from funcgrad._runtime.memory import ALWAYS_FITS
from funcgrad._runtime.unwatched import Unwatched
from funcgrad._torch.operators import memory_of

Emit = Callable[[int, Uses], None]


def operation_of(step: Node) -> Operation:
    found: Argument = step.target
    return found


@dataclass(frozen=True)
class Code(Unwatched):
    """The graph of a program, without its constants. Batches of equal shapes share it."""

    graph: Graph
    """Its inputs are the tangents and then the constants."""
    outputs: Uses
    """Factors for one vector, with a node in place of each tensor."""
    traffic: int
    """The bytes of all steps' results."""

    @functools.cached_property
    def given(self) -> list[Node]:
        return [node for node in self.graph.nodes if node.op == "placeholder"]

    @functools.cached_property
    def steps(self) -> list[Node]:
        return [node for node in self.graph.nodes if node.op == "call_function"]

    def key(self) -> str:
        """Equal for equal codes."""
        return repr(
            [[(operation_of(step).name, step.args, step.kwargs) for step in self.steps], self.outputs, self.traffic]
        )

    @functools.cached_property
    def by_parameter(self) -> dict[int, Uses]:
        groups: dict[int, Uses] = defaultdict(list)
        for index, factors in self.outputs:
            groups[index].append((0, factors))
        return dict(groups)

    @functools.cached_property
    def can_vmap(self) -> bool:
        return all(operation_of(step).can_vmap for step in self.steps)

    @functools.cached_property
    def executable(self) -> Executable:
        """It emits each parameter's factors as soon as they are complete, so that they can be freed."""
        runnable = Graph()
        emit = graph.add_input(runnable)
        values = {node: graph.add_input(runnable) for node in self.given}
        inputs = [emit, *values.values()]
        current = lambda value: values[value] if isinstance(value, Node) else value
        positions = {step: at for at, step in enumerate(self.steps)}
        complete_after = defaultdict(list)
        for parameter, uses in self.by_parameter.items():
            complete_after[max(positions.get(node, 0) for node in nodes_of(uses))].append(parameter)
        emitted = set(nodes_of(self.outputs))
        for at, step in enumerate(self.steps):
            call = steps.fill_window if _may_fill_in_place(step, emitted) else operation_of(step).call
            values[step] = graph.add_call(runnable, call, *mapped_call(current, step.args, step.kwargs))
            for parameter in complete_after[at]:
                factors = mapped(current, nodes_of(self.by_parameter[parameter]))
                graph.add_call(runnable, operator.call, [emit, parameter, factors])
        return Executable(runnable.nodes, inputs, [])

    def run(self, values: list[Tensor], emit: Emit) -> None:
        """From the inputs and constants, call `emit(parameter, uses)` as soon as each parameter's are known."""
        self.executable.run(
            lambda parameter, tensors: emit(parameter, with_tensors(self.by_parameter[parameter], tensors)), *values
        )


def _may_fill_in_place(step: Node, emitted: set[Node]) -> bool:
    """Whether it writes into the result of the write before it, which nothing else reads.

    A loop that fills a tensor piece by piece would otherwise copy all of it for each piece.
    """
    if operation_of(step).name != "with_window" or len(step.all_input_nodes) != 2:
        return False
    before = step.all_input_nodes[0]
    return before.target is step.target and len(before.users) == 1 and before not in emitted


def nodes_of(uses: Uses) -> list[Node]:
    """The nodes that replace the factors' tensors."""
    nodes: list[Argument] = tensors_of(uses)
    return nodes


class Program:
    """A code with the constants of one batch. The tensors in `likes` have the shapes and dtypes of its inputs."""

    def __init__(self, code: Code, constants: list[Tensor], likes: list[Tensor]) -> None:
        self.code = code
        self.constants = constants
        self.likes = likes
        self.batches_vectors = code.traffic < len(code.steps) * tuning.SMALL_STEP_BYTES.on(likes[0].device)

    @classmethod
    def assemble(cls, product: Graph, uses: Uses, likes: list[Tensor]) -> "Program":
        """From a graph without writes, whose outputs are the tensors of these factors. It takes the constants over."""
        linear_rewrites.simplify(product)
        constants = [node for node in product.nodes if graph.is_constant(node)]
        assembled = Graph()
        given = [*(node for node in product.nodes if node.op == "placeholder"), *constants]
        values = {node: graph.add_input(assembled) for node in given}
        current = lambda value: values[value] if isinstance(value, Node) else value
        traffic = 0
        for step in product.nodes:
            if step.op == "call_function":
                values[step] = graph.add_call(assembled, step.target, *mapped_call(current, step.args, step.kwargs))
                if "geometry" in step.meta and not operation_of(step).may_alias:
                    traffic += graph.geometry(step).nbytes
        code = Code(assembled, with_tensors(uses, mapped(current, graph.outputs(product))), traffic)
        return cls(code, [node.meta.pop("value") for node in constants], likes)

    def memory(self) -> dict[Hashable, int]:
        """The bytes in each storage that it keeps."""
        return {key: t.untyped_storage().nbytes() for t in self.constants if (key := memory_of(t))}

    def ready(self) -> list[Tensor]:
        """The constants, ready for a run. A program in a file reads them only now."""
        return self.constants

    def write(self, outs: list[Tensor], stacks: Sequence[Tensor], add: bool, chunk_size: int | None) -> None:
        """Put the products with the stacks in `outs`, or add them."""
        constants = self.ready()
        for index, out in enumerate(outs):
            if not add and index not in self.code.by_parameter:
                out.zero_()
        size = self.vectors_at_once(chunk_size)
        for start in range(0, len(stacks[0]), size):
            inputs = [stack[start : start + size].to(like).contiguous() for stack, like in zip(stacks, self.likes)]
            targets = [out[start : start + size] for out in outs]
            count = len(inputs[0])
            if count > 1 and self.try_vmapped(inputs, constants, targets, add):
                continue
            for i in range(count):
                self.run_single([t[i] for t in inputs], constants, [t[i : i + 1] for t in targets], add)

    def vectors_at_once(self, chunk_size: int | None) -> int:
        if not (self.batches_vectors and self.code.can_vmap):
            return 1
        return chunk_size or max(1, ALWAYS_FITS // max(1, self.code.traffic))

    def run_single(self, inputs: list[Tensor], constants: list[Tensor], outs: list[Tensor], add: bool) -> None:
        def emit(index: int, uses: Uses) -> None:
            write_grads(uses, [outs[index]], add)

        self.code.run([*inputs, *constants], emit)

    def try_vmapped(self, inputs: list[Tensor], constants: list[Tensor], outs: list[Tensor], add: bool) -> bool:
        """Run several vectors under `vmap`. False, with nothing written, if that cannot be done."""
        found: Uses = []

        def emit(index: int, uses: Uses) -> None:
            found.extend((index, factors) for _, factors in uses)

        def of_one(*inputs: Tensor) -> list[Tensor]:
            self.code.run([*inputs, *constants], emit)
            return [t[0] for t in tensors_of(found)]

        try:
            tensors = torch.vmap(of_one)(*inputs)
        except RuntimeError:
            self.batches_vectors = False
            return False
        uses = with_tensors(found, tensors)
        for index, group in itertools.groupby(uses, lambda use: use[0]):
            write_grads([(0, factors) for _, factors in group], [outs[index]], add)
        return True
