"""Run a trace: all of it, or else in effect none of it."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from funcgrad._programs.jit import source
from funcgrad._programs.jit.draws import Draws
from funcgrad._programs.jit.shorten import shorten
from funcgrad._programs.jit.trace import Action, Guard, Origin, Trace
from funcgrad._programs.operands import Geometry
from funcgrad._runtime.random import note_draw, read_state, write_state
from funcgrad._torch import operators, replaying

_STALE = "funcgrad.jit: a value that Python read while this CUDA graph was captured has changed."


def _holds(tensor: Tensor, expected: object) -> bool:
    return tensor.tolist() == expected


def _without_overlap(tensor: Tensor) -> Tensor:
    """Each element of an expanded tensor once."""
    shape = [min(size, 1) if stride == 0 else size for size, stride in zip(tensor.shape, tensor.stride())]
    return tensor.as_strided(shape, tensor.stride())


def _expected_on_device(trace: Trace) -> dict[tuple[int, torch.dtype, torch.device], Tensor]:
    """What Python read from each CUDA tensor, by its `id`, as a tensor. A capture could not copy it to the device."""
    found = {}
    for step in trace.steps:
        if step.op is not Action.READ:
            continue
        value = trace.values[step.args[0].value]
        if value.device.type == "cuda":
            expected = torch.tensor(step.expected, dtype=value.dtype).to(value.device)
            found[id(step.expected), value.dtype, value.device] = expected
    return found


class Replay:
    def __init__(self, trace: Trace, draws: Draws) -> None:
        trace = replaying.run_bare(shorten, trace)
        arguments = [number for number, value in enumerate(trace.values) if value.origin is Origin.ARGUMENT]
        captured = [number for number in trace.tensors if trace.values[number].origin is Origin.CAPTURED]
        self.inputs = arguments + captured
        self.captured = [trace.tensors[number] for number in captured]
        self.flat: source.Flat = replaying.run_bare(source.as_function, trace, self.inputs, draws.streams)
        self.is_on_cuda = any(value.device.type == "cuda" for value in trace.values)

        guarded = [at for at, step in enumerate(trace.steps) if step.guard is not Guard.NONE]
        unsure = trace.steps[: max(guarded, default=-1) + 1]
        places = {number: place for place, number in enumerate(self.inputs)}
        written = {trace.owner(window) for step in trace.steps for window in step.writes}
        written_early = {trace.owner(window) for step in unsure for window in step.writes}
        self.written = [places[number] for number in written & places.keys()]
        self.written_early = [places[number] for number in written_early & places.keys()]
        """The places of the inputs that must be put back if a guard fails."""
        self.streams = draws.streams if any(step.draws for step in trace.steps) else []
        self.expected_on_device = _expected_on_device(trace)

    def __call__(self, arguments: Sequence[Tensor]) -> list[Tensor] | None:
        """The outputs. If a guard or a kernel fails, None, with every tensor and generator as it was."""
        inputs = [*arguments, *self.captured]
        if self.is_on_cuda and torch.cuda.is_current_stream_capturing():
            outputs = replaying.run_bare(self.flat, inputs, self.assert_later, False)
        else:
            outputs = replaying.run_bare(self.run_or_undo, inputs)
        if self.streams:
            note_draw()
        if outputs is not None and self.written:
            torch.autograd.graph.increment_version([inputs[place] for place in self.written])
        return outputs

    def run_or_undo(self, inputs: list[Tensor]) -> list[Tensor] | None:
        targets = [_without_overlap(inputs[place]) for place in self.written_early]
        contents = [target.clone() for target in targets]
        states = [read_state(stream) for stream in self.streams]
        try:
            outputs = self.flat(inputs, _holds, False)
        except Exception:
            if len(self.written_early) < len(self.written):
                raise
            # The function itself may catch the error, and otherwise raises it from the line that is at fault.
            outputs = None
        if outputs is None:
            for target, content in zip(targets, contents):
                target.copy_(content)
            for stream, state in zip(self.streams, states):
                write_state(stream, state)
        return outputs

    def assert_later(self, tensor: Tensor, expected: object) -> bool:
        """A CUDA graph cannot wait for a value, so the device itself checks it each time that the graph runs."""
        if not tensor.is_cuda:
            return _holds(tensor, expected)
        value = self.expected_on_device[id(expected), tensor.dtype, tensor.device]
        replaying.assert_on_device((tensor == value).all(), _STALE)
        return True

    def reproduces(
        self, arguments: Sequence[Tensor], overwritten: Mapping[int, Tensor], draws: Draws, outputs: Sequence[Tensor]
    ) -> bool:
        """Whether it gives what the recorded call gave. Work that no operator showed is missing from it."""
        inputs = [*arguments, *self.captured]
        expected = [*outputs, *(inputs[place] for place in self.written)]
        now = [read_state(stream) for stream in draws.streams]
        try:
            for stream, state in zip(draws.streams, draws.start):
                write_state(stream, state)
            replaying.run_bare(self.stand_in, inputs, overwritten)
            found = replaying.run_bare(self.flat, inputs, _holds, True)
        except (RuntimeError, TypeError, ValueError, IndexError):
            return False
        finally:
            for stream, state in zip(draws.streams, now):
                write_state(stream, state)
        if found is None:
            return False
        return bool(replaying.run_bare(_agree, [*found, *(inputs[place] for place in self.written)], expected))

    def stand_in(self, inputs: list[Tensor], overwritten: Mapping[int, Tensor]) -> None:
        """Replace each input that shares memory with a written one by a copy with the contents that it had at first."""
        copies = {operators.memory_of(inputs[p]): inputs[p].untyped_storage() for p in self.written}
        copies = {key: storage.clone() for key, storage in copies.items()}
        for place, tensor in enumerate(inputs):
            if (storage := copies.get(operators.memory_of(tensor))) is not None:
                inputs[place] = operators.window(storage, tensor, *Geometry.of(tensor).window)
        for number in reversed(list(overwritten)):
            if number in self.inputs:
                _without_overlap(inputs[self.inputs.index(number)]).copy_(_without_overlap(overwritten[number]))


def _agree(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Up to the rounding of kernels that add in no fixed order. A tensor may be all rounding, hence one scale."""
    if [(t.shape, t.dtype) for t in found] != [(t.shape, t.dtype) for t in expected]:
        return False
    pairs = [(a, b) for a, b in zip(found, expected) if not torch.equal(a, b)]
    if not all(b.is_floating_point() or b.is_complex() for _, b in pairs):
        return False
    if not pairs:
        return True
    sizes = [t.abs() for t in expected if t.numel() and (t.is_floating_point() or t.is_complex())]
    scale = max(float(size.nan_to_num(0, 0, 0).max()) for size in sizes)
    return all(torch.allclose(a, b, 0, scale * math.sqrt(torch.finfo(b.dtype).eps), equal_nan=True) for a, b in pairs)
