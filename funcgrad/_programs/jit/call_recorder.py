"""Record one whole call: besides its operators, what Python reads from tensors and the call's side effects."""

import gc
import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.fx import Node

from funcgrad._primitives import kernel
from funcgrad._programs import graph, operands, steps
from funcgrad._programs.generators import GeneratorTracker, TorchSource
from funcgrad._programs.operands import Argument, Geometry, instances_in
from funcgrad._programs.recorder import Memory, Recorder
from funcgrad._runtime.autocast import without_cast_cache
from funcgrad._runtime.interrupts import Undo
from funcgrad._torch import calls, opaque, operators, reads, redirect, replaying
from funcgrad._torch.operators import OperatorInfo, memory_of
from funcgrad._torch.replaying import Operator

# A building block on fewer elements is left to the compiler, which fuses its few small operators with their neighbours.
_MIN_ELEMENTS_FOR_OPAQUE_KERNEL = 1 << 13
# Later versions prepare every running function anew when the trace function changes.
_CAN_PAUSE_TRACING = sys.version_info < (3, 12)


class CallRecorder(Recorder, reads.ReadObserver):
    """With `keeps_kernels_whole`, large attentions and recurrences are one operator each."""

    draws: GeneratorTracker

    def __init__(
        self, arguments: Sequence[Tensor], generators: Iterable[TorchSource], keeps_kernels_whole: bool
    ) -> None:
        self.roots: dict[Node, tuple[Tensor, Geometry, Hashable]] = {}
        """The arguments and captured tensors, as they were first seen."""
        super().__init__(arguments, generators)
        self.keeps_kernels_whole = keeps_kernels_whole
        self.overwritten: dict[Node, Tensor] = {}
        """The original contents of the roots that the call writes to."""
        self.kernel_settings = replaying.kernel_settings()
        self.arrays: dict[Memory, tuple[Tensor, Tensor]] = {}
        """The tensors that share memory with NumPy, and what they held."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        def seed(original: Operator, /, *args: object, **kwargs: object) -> object:
            # The state alone does not show a seed that the caller has just set too.
            self.draws.was_seeded = True
            return original(*args, **kwargs)

        seeders: list[Argument] = [torch.manual_seed, torch.cuda.manual_seed, torch.cuda.manual_seed_all]
        seeding = [(redirect.of_function(seeder), seed) for seeder in seeders]
        # A cast from autocast's cache would hide the weight that it came from.
        with redirect.redirected(seeding), without_cast_cache(), Undo(self.stop_observing_reads):
            self.start_observing_reads()
            with super().recording():
                yield

    def add_outside(self, node: Node, tensor: Tensor) -> Memory:
        self.roots[node] = tensor, Geometry.of(tensor), memory_of(tensor)
        return super().add_outside(node, tensor)

    def on_dispatch(self, func: Argument, args: tuple[Argument, ...], kwargs: dict[str, Argument]) -> Argument:
        if func is torch.ops.aten.lift_fresh.default:
            with calls.disable_torch_function():
                return self.record_literal(args[0])
        trace = sys.gettrace()
        if not _CAN_PAUSE_TRACING or trace is None:
            return super().on_dispatch(func, args, kwargs)
        # A trace function slows all Python down, and what runs in an operator runs in each replay too.
        try:
            sys.settrace(None)
            return super().on_dispatch(func, args, kwargs)
        finally:
            sys.settrace(trace)

    def record_literal(self, tensor: Tensor) -> Tensor:
        """Record a tensor that `torch.tensor` or `torch.from_numpy` has made."""
        is_known = memory_of(tensor) in self.inside or id(tensor) in self.outside
        if self.has_stopped or is_known or tensor.is_meta or not operators.is_dense(tensor):
            return tensor
        if tensor.untyped_storage().resizable():
            self.record_constant(tensor)
            return tensor
        constant = operators.tensor_on_storage(tensor.untyped_storage().clone(), tensor, *Geometry.of(tensor).window)
        self.arrays[self.add_result(graph.add_constant(self.graph, constant), tensor)] = tensor, constant
        return tensor

    def before_write(self, target: Tensor) -> None:
        super().before_write(target)
        if self.has_stopped:
            return
        memory = self.memory(target)
        if memory in self.arrays:
            self.stop("it writes to a tensor that shares memory with a NumPy array")
        if memory.owner in self.roots and memory.owner not in self.overwritten:
            self.overwritten[memory.owner] = self.roots[memory.owner][0].detach().clone()

    def record_results(
        self, node: Node, facts: OperatorInfo, tensors: list[Tensor], targets: list[Tensor], result: Argument
    ) -> None:
        if not facts.is_pointwise and replaying.kernel_settings() != self.kernel_settings:
            self.stop("it changes a setting of torch.backends")
        if "draw" in node.meta and any(t.device not in self.draws.devices for t in instances_in([result], Tensor)):
            self.stop("it draws random numbers on a device that holds none of its arguments or modules")
        super().record_results(node, facts, tensors, targets, result)
        if facts.short == "_pack_padded_sequence":
            # Recurrent layers read the batch sizes straight from memory.
            self.note_read(result[1])

    def run_kernel(self, block: kernel.Kernel, inputs: kernel.Tensors) -> tuple[kernel.Operand, ...]:
        step = block.as_step() if self.keeps_kernels_whole else None
        if step is None or step[0] == "linear" or inputs[0].numel() < _MIN_ELEMENTS_FOR_OPAQUE_KERNEL:
            return block.run(*inputs)
        return tuple(opaque.call(_run_step, *step, [operands.materialize_zeros(tensor) for tensor in inputs]))

    def on_read(self, kind: reads.Kind, tensor: Tensor) -> None:
        if self.has_stopped or tensor.is_meta:
            return
        if kind == "grad":
            if memory_of(tensor) not in self.inside:
                self.stop("it uses the `grad` of a tensor")
        elif kind == "version":
            self.stop("it reads the `_version` of a tensor")
        elif kind == "address":
            self.stop("it hands a tensor's memory to code outside torch")
        elif not operators.is_symbolic_zero(tensor):
            self.note_read(tensor)
            if kind == "array" and not self.has_stopped:
                self.arrays.setdefault(self.memory(tensor), (tensor, tensor.detach().clone()))

    def captured(self) -> list[Tensor]:
        return [tensor for node, (tensor, _, _) in self.roots.items() if node.op != "placeholder"]

    def finish(self, outputs: Sequence[Tensor]) -> None:
        """Note the results, and look for effects that no operator showed."""
        self.draws.follow_rewinds()
        if self.draws.was_seeded:
            self.stop("it seeds or sets a random generator")
        if not all(torch.equal(tensor, before) for tensor, before in self.arrays.values()):
            self.stop("NumPy writes to a tensor's memory")
        nodes = list(map(self.output, outputs))
        if self.has_stopped:
            return
        self.graph.output(nodes)
        if any(self.memory(tensor) in self.arrays for tensor in outputs if operators.is_dense(tensor)):
            self.stop("it returns a tensor that shares memory with a NumPy array")
        self.arrays.clear()
        for tensor, geometry, key in self.roots.values():
            if (Geometry.of(tensor), memory_of(tensor)) != (geometry, key):
                self.stop("it changes the shape or the `data` of a tensor from outside")
        if self.keeps_more_than(outputs):
            self.stop("it keeps a tensor other than its results, as `backward` does in `grad`")

    def output(self, tensor: Tensor) -> Argument:
        """A new object on the memory of an input, as `detach` gives, is a new object in each replay too."""
        node = self.operand(tensor)
        if self.has_stopped or node not in self.roots or self.roots[node][0] is tensor:
            return node
        return graph.add_call(
            self.graph, torch.ops.aten.alias.default, [node], geometry=graph.geometry(node), is_view=True
        )

    def keeps_more_than(self, outputs: Iterable[Tensor]) -> bool:
        others: list[Argument] = list(self.inside.keys() - set(map(memory_of, outputs)))
        others = [key for key in others if not key.expired()]
        if others:
            gc.collect()
        return not all(key.expired() for key in others)


def _run_step(name: str, settings: dict[str, Argument], inputs: kernel.Tensors) -> Sequence[kernel.Operand]:
    results: Sequence[kernel.Operand] = steps.operation(name)(*inputs, **settings)
    return results
