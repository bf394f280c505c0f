"""Run a recorded graph atomically: if a check fails, nothing has changed."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from funcgrad._programs import execution, graph
from funcgrad._programs.execution import Executable
from funcgrad._programs.generators import GeneratorTracker
from funcgrad._programs.graph import GuardFailure
from funcgrad._programs.jit import capture, checks, compiling, simplify
from funcgrad._programs.jit.comparing import agree
from funcgrad._programs.jit.redraws import reuse_draws
from funcgrad._programs.operands import Geometry, fills_storage
from funcgrad._state.random import GeneratorState, note_draw, read_state, write_state
from funcgrad._torch import operators, replaying

FlatFunction = Callable[..., list[Tensor]]
"""From the arguments and the captured tensors to the results with their own memory. It may raise `GuardFailure`."""

_ALIGNMENT = 16


class _Runner(NamedTuple):
    flat: FlatFunction
    written_early: list[int]
    """The places of the inputs that it writes to before all its checks are known to hold."""
    can_be_undone: bool
    """Whether no kernel can fail after a write to another input."""


class Replay:
    """It takes the graph over. `compiled` has Inductor's version once `compile` has succeeded."""

    def __init__(self, program: Graph, draws: GeneratorTracker, will_compile: bool) -> None:
        reuse_draws(program, tuple(draws.current))
        simplify.shorten(program)
        self.inputs = [node for node in program.nodes if graph.is_input(node)]
        self.captured: list[Tensor] = [node.meta["value"] for node in self.inputs if node.op != "placeholder"]
        outputs = graph.outputs(program)
        self.is_on_input = [graph.is_input(graph.owner(node)) for node in outputs]
        """Which results are inputs or views of them. Those are taken afterwards, from the caller's own tensors."""
        on_inputs = [node for node, is_on_input in zip(outputs, self.is_on_input) if is_on_input]
        self.views = Executable([], self.inputs, on_inputs).run if on_inputs else None
        program.output_node().args = ([node for node in outputs if not graph.is_input(graph.owner(node))],)
        self.for_compiler = graph.copy_of(program) if will_compile else None

        checks.move_to_device(program, for_compiler=False)
        simplify.drop_dead_nodes(program)
        nodes = list(program.nodes)
        self.executable = Executable(nodes, self.inputs, graph.outputs(program))
        self.written = self.written_positions(nodes)
        last_check = max(
            (at for at, node in enumerate(nodes) if node.target in (*graph.CHECKS, checks.confirm)), default=0
        )
        written_early = self.written_positions(nodes[:last_check])
        self.recorded = _Runner(self.executable.run, written_early, can_be_undone=written_early == self.written)
        self.compiled: _Runner | None = None
        self.random_sources = draws.sources if any("draw" in node.meta for node in nodes) else []
        self.devices = {graph.geometry(node).device for node in nodes if "geometry" in node.meta}
        self.capture_obstacle = capture.obstacle_in(program)

    def written_positions(self, nodes: Sequence[Node]) -> list[int]:
        owners = {graph.owner(target) for node in nodes for target in graph.written(node)}
        return [place for place, node in enumerate(self.inputs) if node in owners]

    def __call__(self, arguments: Sequence[Tensor], is_captured: bool) -> list[Tensor] | None:
        """The results. If a check or a kernel fails, None, with every tensor and generator as it was."""
        inputs = [*arguments, *self.captured]
        if is_captured and capture.concerns(self.devices):
            capture.admit(self, self.capture_obstacle)
            results = replaying.run_below_autograd(
                self.executable.replacing({checks.confirm: capture.assert_later}), *inputs
            )
        else:
            # The compiler assumes that no input shares the memory that another's write changes.
            is_compiled = self.compiled is not None and not _overlap(inputs, self.written)
            results = replaying.run_below_autograd(
                self.run_or_roll_back, self.compiled if is_compiled else self.recorded, inputs
            )
        if self.random_sources:
            note_draw()
        if results is None:
            return None
        if self.written:
            torch.autograd.graph.increment_version([inputs[place] for place in self.written])
        return self.with_views(results, inputs)

    def with_views(self, results: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        if self.views is None:
            return results
        own, views = iter(results), iter(replaying.run_below_autograd(self.views, *inputs))
        return [next(views if is_on_input else own) for is_on_input in self.is_on_input]

    def run_or_roll_back(self, runner: _Runner, inputs: list[Tensor]) -> list[Tensor] | None:
        given = _with_copies(inputs, runner.written_early) if runner.written_early else inputs
        states = [read_state(source) for source in self.random_sources]
        try:
            results = runner.flat(*given)
        except Exception as error:
            if not (runner.can_be_undone or isinstance(error, GuardFailure)):
                raise
            # The function itself may catch the error, and otherwise raises it from the line that is at fault.
            for source, state in zip(self.random_sources, states):
                write_state(source, state)
            return None
        for place in self.written:
            if given[place] is not inputs[place]:
                _without_overlap(inputs[place]).copy_(_without_overlap(given[place]))
        return results

    def trial(self, flat: FlatFunction, inputs: list[Tensor], draws: GeneratorTracker) -> list[Tensor]:
        """The results and the written inputs of a run on copies, with the random numbers of the recorded call."""
        given = _with_copies(inputs, self.written)
        with _with_generator_states(draws, draws.start):
            return [*self.with_views(flat(*given), given), *(given[place] for place in self.written)]

    def as_before(self, arguments: Sequence[Tensor], overwritten: Mapping[Node, Tensor]) -> list[Tensor]:
        """The inputs of the call that has just been recorded, with the contents that they had at its start."""
        inputs = _with_copies([*arguments, *self.captured], self.written)
        for node in reversed(list(overwritten)):
            if node in self.inputs:
                _without_overlap(inputs[self.inputs.index(node)]).copy_(_without_overlap(overwritten[node]))
        return inputs

    def reproduces(
        self, before: list[Tensor], arguments: Sequence[Tensor], draws: GeneratorTracker, results: list[Tensor]
    ) -> bool:
        """Whether it gives what the recorded call gave. Work that no operator showed is missing from it."""
        allocators = execution.new_empty, execution.new_large_empty
        flat = self.executable.replacing({each: functools.partial(_filled_with_nan, each) for each in allocators})
        try:
            found = self.trial(flat, before, draws)
        except (GuardFailure, RuntimeError, TypeError, ValueError, IndexError):
            return False
        inputs = [*arguments, *self.captured]
        return agree(found, [*results, *(inputs[place] for place in self.written)])

    def compile(self, before: list[Tensor], draws: GeneratorTracker) -> str | None:
        """Use Inductor's version from now on, if it gives what this one gives. Otherwise, say why not."""
        program, self.for_compiler = self.for_compiler, None
        if program is None or not any(node.op == "call_function" for node in program.nodes):
            return None
        if _overlap(before, self.written):
            return "it writes to a tensor that shares its memory with another one that it uses"
        precision = graph.precision(program)
        try:
            flat = compiling.compiled(program, before, self.written)
            found = replaying.run_below_autograd(self.trial, flat, before, draws)
        except compiling.NotCompilable as error:
            return str(error)
        except GuardFailure:
            return "a value that Python read comes out otherwise in the compiled program"
        except Exception as error:  # Inductor and the C++ compiler raise types of their own.
            return f"Inductor fails with {type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"
        expected = replaying.run_below_autograd(self.trial, self.recorded.flat, before, draws)
        if not replaying.run_below_autograd(agree, found, expected, precision):
            return "the compiled program gives other values than the recorded one"
        self.compiled = _Runner(flat, [], can_be_undone=True)
        return None


@contextmanager
def _with_generator_states(draws: GeneratorTracker, states: Sequence[GeneratorState]) -> Iterator[None]:
    now = [read_state(source) for source in draws.sources]
    try:
        for source, state in zip(draws.sources, states):
            write_state(source, state)
        yield
    finally:
        for source, state in zip(draws.sources, now):
            write_state(source, state)


def _filled_with_nan(allocate: Callable[..., Tensor], *args: object) -> Tensor:
    """Allocate memory and fill it with NaN, so that a read of uninitialised entries shows."""
    tensor = allocate(*args)
    _as_bytes(tensor).fill_(255)
    return tensor


def _as_bytes(tensor: Tensor) -> Tensor:
    """All of its storage."""
    return operators.tensor_on_storage(tensor.untyped_storage(), torch.empty(0, dtype=torch.uint8))


def _without_overlap(tensor: Tensor) -> Tensor:
    """Each element of an expanded tensor once."""
    shape = [min(size, 1) if stride == 0 else size for size, stride in zip(tensor.shape, tensor.stride())]
    return tensor.as_strided(shape, tensor.stride())


def _overlap(inputs: Sequence[Tensor], places: Collection[int]) -> bool:
    """Whether one of the inputs at these places has the storage of another input."""
    if not places:
        return False
    storages = [id(tensor.untyped_storage()) for tensor in inputs]
    written = {storages[place] for place in places}
    return sum(storage in written for storage in storages) > len(written)


def _with_copies(inputs: Sequence[Tensor], places: Collection[int]) -> list[Tensor]:
    """With copies of those at these places, and of all that share their memory. The copies share it as they do."""
    sharing: dict[int, list[int]] = {id(inputs[place].untyped_storage()): [] for place in places}
    for place, tensor in enumerate(inputs):
        sharing.get(id(tensor.untyped_storage()), []).append(place)
    found = list(inputs)
    for group in sharing.values():
        if len(group) == 1 and fills_storage(inputs[group[0]]):
            found[group[0]] = inputs[group[0]].detach().clone()
            continue
        # Only the part that they cover is copied, since they may be slices of a whole data set.
        spans = [_byte_range(inputs[place]) for place in group]
        start = min(start for start, _ in spans) // _ALIGNMENT * _ALIGNMENT
        copy = _as_bytes(inputs[group[0]])[start : max(stop for _, stop in spans)].clone().untyped_storage()
        for place in group:
            offset, shape, stride = Geometry.of(inputs[place]).window
            found[place] = operators.tensor_on_storage(
                copy, inputs[place], offset - start // inputs[place].itemsize, shape, stride
            )
    return found


def _byte_range(tensor: Tensor) -> tuple[int, int]:
    """The first byte of its storage that it uses, and the end of the last."""
    reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride())) if tensor.numel() else 0
    first = int(tensor.storage_offset())
    return first * tensor.itemsize, (first + reach) * tensor.itemsize
