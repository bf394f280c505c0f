"""Write a trace as one straight Python function, which costs less for each step than any loop over the steps."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcgrad._programs.jit.draws import Stream
from funcgrad._programs.jit.trace import Action, Guard, Origin, Seeded, Step, Trace, Value, Window
from funcgrad._programs.operands import Argument, mapped_call
from funcgrad._runtime.memory import allocate
from funcgrad._runtime.random import read_state, write_state
from funcgrad._torch import replaying

Check = Callable[[Tensor, object], bool]
"""Whether a tensor holds these values."""
Flat = Callable[[Sequence[Tensor], Check, bool], list[Tensor] | None]
"""From the tensors from outside to the outputs, or to None as soon as a guard fails. The flag fills unset memory with
NaN."""

_LARGE = 1 << 20

_entry_points: dict[Hashable, replaying.Operator] = {}
"""For each operator and kinds of arguments."""


def as_function(trace: Trace, inputs: list[int], streams: list[Stream]) -> Flat:
    """`inputs` are the values that the function is to take."""
    writer = _Writer(trace, streams)
    writer.line(f"[{', '.join(f'v{number}' for number in inputs)}] = inputs")
    for step in trace.steps:
        writer.step(step)
    for window in trace.outputs:
        writer.window(window)
    writer.line(f"return [{', '.join(map(writer.window, trace.outputs))}]")
    exec(compile(writer.source(), "<funcgrad.jit>", "exec"), writer.names)
    flat: Flat = writer.names.pop("replay")
    return flat


def _large_empty(value: Value) -> Tensor:
    like = torch.empty(0, dtype=value.dtype, device=value.device)
    reach = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride))
    return allocate([reach], like).as_strided(value.shape, value.stride)


class _Writer:
    """The text holds only integers and names made here. Every other object is bound in `names`."""

    def __init__(self, trace: Trace, streams: list[Stream]) -> None:
        self.trace = trace
        self.streams = streams
        self.names: dict[str, Any] = {}
        self.bound: dict[int, str] = {}
        self.lines: list[str] = []
        self.windows: dict[Window, str] = {}
        self.last_use: dict[str, int] = {}
        """For each local variable, the line after which it can go."""

    def bind(self, thing: object) -> str:
        name = self.bound.setdefault(id(thing), f"c{len(self.bound)}")
        self.names[name] = thing
        return name

    def line(self, text: str) -> None:
        self.lines.append(text)

    def use(self, name: str) -> str:
        self.last_use[name] = len(self.lines)
        return name

    def source(self) -> str:
        dead = defaultdict(list)
        for name, at in self.last_use.items():
            dead[at].append(name)
        body = []
        for at, line in enumerate(self.lines):
            body.append(line)
            if dead[at]:
                body.append(f"del {', '.join(dead[at])}")
        return "\n    ".join(["def replay(inputs, check, poisons):", *body])

    def window(self, window: Window) -> str:
        """A name for the operand. Call it for all operands of a line before `argument`, as it may add a line."""
        value = self.trace.values[window.value]
        is_whole = window == self.trace.whole(window.value)
        if value.origin is Origin.CONSTANT:
            if window not in self.windows:
                tensor = self.trace.tensors[window.value]
                view = tensor.as_strided(window.shape, window.stride, tensor.storage_offset() + window.offset)
                self.windows[window] = self.bind(view)
            return self.windows[window]
        if is_whole:
            return self.use(f"v{window.value}")
        if window not in self.windows:
            base = self.use(f"v{window.value}")
            start = f"{base}.storage_offset() + {window.offset}"
            geometry = f"{window.shape}, {window.stride}" + (f", {start}" if window.offset else "")
            self.windows[window] = f"w{len(self.windows)}"
            self.line(f"{self.windows[window]} = {base}.as_strided({geometry})")
        return self.use(self.windows[window])

    def argument(self, value: Argument) -> str:
        if isinstance(value, Window):
            return self.window(value)
        if isinstance(value, Seeded):
            return f"{self.bind(value)}.generator()"
        if isinstance(value, list):
            return f"({''.join(f'{self.argument(item)}, ' for item in value)})"
        return repr(value) if value is None or type(value) in (int, bool) else self.bind(value)

    def target(self, results: Argument) -> str:
        if isinstance(results, list):
            return f"[{', '.join(map(self.target, results))}]"
        return self.use("_" if results is None else f"v{results}")

    def step(self, step: Step) -> None:
        for window in step.operands():
            self.window(window)
        if step.op is Action.READ:
            self.line(f"if not check({self.argument(step.args[0])}, {self.bind(step.expected)}): return None")
        elif step.op is Action.ALLOCATE:
            self.line(f"{self.target(step.results)} = {self.allocation(self.trace.values[step.results])}")
            self.line(f"if poisons: {self.target(step.results)}.untyped_storage().fill_(255)")
        elif step.op is Action.SAVE_DRAWS:
            stream, label = step.args
            self.line(f"state{stream}_{label} = {self.bind(read_state)}({self.bind(self.streams[stream])})")
        elif step.op is Action.RESTORE_DRAWS:
            stream, label = step.args
            self.line(f"{self.bind(write_state)}({self.bind(self.streams[stream])}, state{stream}_{label})")
        elif step.guard is Guard.RESULT:
            self.line(f"if {self.call(step)} != {self.bind(step.expected)}: return None")
        elif next(step.made(), None) is None:
            self.line(self.call(step))
        else:
            self.line(f"{self.target(step.results)} = {self.call(step)}")
        if step.guard is Guard.SHAPES:
            for number in step.made():
                self.line(f"if {self.use(f'v{number}')}.shape != {self.trace.values[number].shape}: return None")

    def allocation(self, value: Value) -> str:
        if value.device.type == "cpu" and math.prod(value.shape) * value.dtype.itemsize >= _LARGE:
            return f"{self.bind(_large_empty)}({self.bind(value)})"
        key = f"like_{value.dtype}_{value.device}".replace(".", "_").replace(":", "_")
        if key not in self.names:
            self.names[key] = torch.empty(0, dtype=value.dtype, device=value.device)
        return f"{key}.new_empty_strided({value.shape}, {value.stride})"

    def call(self, step: Step) -> str:
        keywords = [f"{key}={self.argument(value)}" for key, value in step.kwargs.items()]
        return f"{self.bind(self.entry_point(step))}({', '.join([*map(self.argument, step.args), *keywords])})"

    def entry_point(self, step: Step) -> replaying.Operator:
        def kind(value: Argument) -> object:
            """All that torch's argument parser looks at."""
            if isinstance(value, Window):
                return self.trace.values[value.value].dtype, bool(value.shape), math.prod(value.shape) == 1
            return tuple(map(kind, value[:4])) if isinstance(value, list) else type(value)

        def dummy(value: Argument) -> Argument:
            if not isinstance(value, Window):
                return value.generator() if isinstance(value, Seeded) else value
            like = self.trace.values[value.value]
            return torch.empty((), dtype=like.dtype, device=like.device).expand(value.shape)

        key = step.op, *map(kind, step.args), *((name, kind(value)) for name, value in step.kwargs.items())
        if key not in _entry_points:
            args, kwargs = mapped_call(dummy, step.args, step.kwargs)
            _entry_points[key] = replaying.entry_point(step.op, tuple(args), kwargs)
        return _entry_points[key]
