"""One recorded call, and the program that it becomes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from funcgrad._programs.jit import comparing
from funcgrad._programs.jit.arguments import SIMPLE, ArgumentCopies, Arguments, simple_key
from funcgrad._programs.jit.call_recorder import CallRecorder
from funcgrad._programs.jit.guard import PythonRun, StateGuard
from funcgrad._programs.jit.replay import Replay
from funcgrad._programs.jit.watching import AccessLog
from funcgrad._rules import registry
from funcgrad._torch import calls, replaying
from funcgrad._trees import tree
from funcgrad._trees.tree import PyTree


def roots_of(fn: Callable[..., PyTree], modules: Sequence[nn.Module], arguments: Arguments) -> list[object]:
    """Where the search for a call's state starts."""
    return [*modules, fn, *arguments.objects, *map(type, arguments.containers), registry.FROM_USERS]


class Recording:
    """What one call did. `known` is what earlier calls have accessed, which is the state that can be compared."""

    def __init__(
        self,
        fn: Callable[..., PyTree],
        modules: Sequence[nn.Module],
        arguments: Arguments,
        known: AccessLog,
        compiles: bool,
    ) -> None:
        self.fn = fn
        self.compiles = compiles
        self.arguments = ArgumentCopies(arguments)
        self.python = PythonRun(roots_of(fn, modules, arguments), known)
        before = self.python.before
        devices = [tensor.device for tensor in [*arguments.tensors, *before.tensors.values()]]
        generators = [generator for generator in before.generators if isinstance(generator, torch.Generator)]
        self.recorder = CallRecorder(self.arguments.tensors, [*devices, *generators], keeps_kernels_whole=compiles)
        self.graph = self.recorder.graph
        self.obstacle: str | None = None
        """Why the call cannot be replayed, or None."""

    def run(self) -> PyTree:
        """Call the function, once and with all its effects."""
        args, kwargs = self.arguments.values
        try:
            with self.python.watched(self.recorder.recording()):
                result = self.fn(*args, **kwargs)
        finally:
            changes_arguments = self.arguments.copy_changes_back()
        leaves, self.spec = tree.flatten(result)
        self.outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        self.template = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]

        self.obstacle = self.recorder.obstacle or self.python.obstacle
        stop = self.recorder.stop
        if changes_arguments:
            stop("it changes a list, dict or other container among its arguments")
        if any(tensor.requires_grad for tensor in self.outputs):
            stop("a result requires grad, and a replay makes no graph")
        for leaf in self.template:
            if leaf is not Tensor and type(leaf) not in SIMPLE:
                stop(f"it returns a {type(leaf).__name__}, which is not a tensor, a number, a string or a container")
        with calls.disable_torch_function():
            self.recorder.finish(self.outputs)
        captured = self.recorder.captured()
        grads = {id(t.grad) for t in [*self.python.after.tensors.values(), *captured] if t.is_leaf}
        if any(id(tensor) in grads for tensor in captured):
            stop("it uses the `grad` of a tensor")
        self.obstacle = self.obstacle or self.recorder.obstacle
        if any(id(leaf) in self.arguments.originals for leaf in self.outputs):
            return self.spec.unflatten(map(self.arguments.original, leaves))
        return result

    def difference(self, other: "Recording") -> str | None:
        """In what way the two calls were not the same program, if they were not."""
        with calls.disable_torch_function():
            found = comparing.difference(self.graph, other.graph)
        if found or self.spec != other.spec:
            return found or "the structure of its result differs between calls"
        if list(map(simple_key, self.template)) != list(map(simple_key, other.template)):
            return "it returns Python values that differ between calls"
        return None

    def as_program(self) -> "JitProgram | None":
        """Call it straight after `run`. None if the replay does not give what the call gave."""
        recorder, arguments = self.recorder, self.arguments.tensors
        captured = recorder.captured()
        with torch.inference_mode(False):
            replay = replaying.run_below_autograd(Replay, recorder.graph, recorder.draws, self.compiles)
        before = replaying.run_below_autograd(replay.as_before, arguments, recorder.overwritten)
        if not replaying.run_below_autograd(replay.reproduces, before, arguments, recorder.draws, self.outputs):
            return None
        compile_obstacle = replay.compile(before, recorder.draws)
        return JitProgram(replay, StateGuard(self.python.after, captured), self.spec, self.template, compile_obstacle)

    def forget_tensors(self) -> None:
        """Keep only what `difference` needs."""
        del self.outputs, self.arguments, self.python, self.recorder


@dataclass(eq=False)
class JitProgram:
    replay: Replay
    guard: StateGuard
    spec: tree.Spec
    template: list[object]
    """The leaves of the result, with the class Tensor in place of each output."""
    compile_obstacle: str | None
    """Why the recorded program runs, although a compiled one was asked for."""

    def result(self, outputs: list[Tensor]) -> PyTree:
        if len(outputs) == len(self.template):
            return self.spec.unflatten(outputs)
        remaining = iter(outputs)
        return self.spec.unflatten([next(remaining) if leaf is Tensor else leaf for leaf in self.template])
