"""Rewrites that leave a trace with fewer and cheaper steps, and with the same results and effects."""

import math
from collections.abc import Hashable
from dataclasses import replace

import torch

from funcgrad._programs.jit.trace import Action, Guard, Origin, Step, Trace, Window
from funcgrad._programs.operands import Argument, mapped_call
from funcgrad._torch.replaying import Operator

_aten = torch.ops.aten
_ARITHMETIC: dict[Operator | Action, Operator] = {
    overload: packet.Tensor
    for packet in (_aten.add, _aten.sub, _aten.mul, _aten.div, _aten.add_, _aten.sub_, _aten.mul_, _aten.div_)
    for overload in (packet.Tensor, packet.Scalar)
}
_OUTSIDE = -1


def shorten(trace: Trace) -> Trace:
    trace = replace(trace, values=list(trace.values), tensors=dict(trace.tensors))
    for rewrite in (_without_dead_steps, _without_repeats, _without_dead_steps, _with_numbers_as_tensors):
        trace.steps = rewrite(trace)
    used = {window.value for step in trace.steps for window in step.operands()}
    used.update(window.value for window in trace.outputs)
    trace.tensors = {number: tensor for number, tensor in trace.tensors.items() if number in used}
    return trace


def _region(trace: Trace, window: Window) -> int:
    """Equal for windows that may overlap. Tensors from outside may all share memory."""
    owner = trace.owner(window)
    return _OUTSIDE if trace.values[owner].is_outside else owner


def _without_dead_steps(trace: Trace) -> list[Step]:
    values = {window.value for window in trace.outputs}
    regions = {_OUTSIDE, *(_region(trace, window) for window in trace.outputs)}
    restored = set()
    kept = []
    for step in reversed(trace.steps):
        if step.op is Action.RESTORE_DRAWS:
            restored.add(tuple(step.args))
        if (
            step.has_effect
            or step.guard is not Guard.NONE
            or (step.op is Action.SAVE_DRAWS and tuple(step.args) in restored)
            or any(number in values for number in step.made())
            or any(_region(trace, window) in regions for window in step.writes)
        ):
            kept.append(step)
            for window in step.operands():
                values.add(window.value)
                regions.add(_region(trace, window))
    return kept[::-1]


def _without_repeats(trace: Trace) -> list[Step]:
    """Drop a step whose result is there already: that of an equal step, or the operand that it only copies.

    Only memory that is never written again stands in for other memory, and no result of the call is replaced.
    """
    last_write = {_region(trace, window): at for at, step in enumerate(trace.steps) for window in step.writes}
    pinned = {trace.owner(window) for window in trace.outputs}
    pinned.update(value.owner for value in trace.values if value.origin is Origin.ALIAS)
    replaced: dict[int, Window] = {}
    earlier: dict[Hashable, Step] = {}
    constants = _Constants(trace)

    def current(value: Argument) -> Argument:
        if not isinstance(value, Window) or value.value not in replaced:
            return value
        source = replaced[value.value]
        return Window(source.value, source.offset + value.offset, value.shape, value.stride)

    kept = []
    for at, step in enumerate(trace.steps):
        args, kwargs = mapped_call(current, step.args, step.kwargs)
        step = replace(step, args=args, kwargs=kwargs)
        is_pure = not (step.has_effect or step.writes or step.op in (Action.ALLOCATE, Action.SAVE_DRAWS))
        is_settled = all(last_write.get(_region(trace, window), -1) < at for window in step.operands())
        if is_pure and is_settled and not any(number in last_write or number in pinned for number in step.made()):
            if (source := _copied(trace, step, constants)) is not None:
                replaced[step.results] = source
                continue
            twin = earlier.setdefault(repr((id(step.op), step.args, step.kwargs)), step)
            if twin is not step:
                replaced.update(zip(step.made(), map(trace.whole, twin.made())))
                continue
        kept.append(step)
    return kept


class _Constants:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.known: dict[tuple[int, float], bool] = {}

    def is_all(self, operand: Argument, number: float) -> bool:
        """Whether the operand is this number, or a constant that holds nothing else."""
        if not isinstance(operand, Window):
            return bool(operand == number)
        if self.trace.values[operand.value].origin is not Origin.CONSTANT:
            return False
        if (operand.value, number) not in self.known:
            self.known[operand.value, number] = bool((self.trace.tensors[operand.value] == number).all())
        return self.known[operand.value, number]


def _copied(trace: Trace, step: Step, constants: _Constants) -> Window | None:
    """The operand that the step's result equals, element by element and in the same layout."""
    arithmetic = _ARITHMETIC.get(step.op)
    candidates = []
    if step.op in (_aten.clone.default, _aten._to_copy.default):  # noqa: SLF001
        candidates = step.args[:1]
    elif arithmetic is not None and len(step.args) == 2 and not step.kwargs:
        neutral = 0 if arithmetic in (_aten.add.Tensor, _aten.sub.Tensor) else 1
        if constants.is_all(step.args[1], neutral):
            candidates.append(step.args[0])
        if arithmetic in (_aten.add.Tensor, _aten.mul.Tensor) and constants.is_all(step.args[0], neutral):
            candidates.append(step.args[1])
    for source in candidates:
        if isinstance(source, Window) and isinstance(step.results, int):
            value, result = trace.values[source.value], trace.values[step.results]
            same_type = (value.dtype, value.device) == (result.dtype, result.device) and not value.dtype.is_complex
            is_plain = value.origin is not Origin.ALIAS and not step.kwargs.get("pin_memory")
            if same_type and is_plain and source.shape == result.shape and _same_order(source, result.stride):
                return source
    return None


def _same_order(window: Window, stride: tuple[int, ...]) -> bool:
    return all(size == 1 or ours == theirs for size, ours, theirs in zip(window.shape, window.stride, stride))


def _with_numbers_as_tensors(trace: Trace) -> list[Step]:
    """Torch wraps a Python number in a tensor and casts that on each call, which costs more than a small kernel."""
    made: dict[tuple[str, torch.dtype], Window] = {}
    steps = []
    for step in trace.steps:
        if step.op in _ARITHMETIC and len(step.args) == 2 and isinstance(step.args[0], Window):
            tensor, number = step.args
            dtype = trace.values[tensor.value].dtype
            is_exact = dtype in (torch.float32, torch.float64) and type(number) in (int, float)
            if is_exact and (abs(number) < torch.finfo(dtype).max or math.isinf(number)):
                if (key := (repr(number), dtype)) not in made:
                    constant = torch.tensor(number, dtype=dtype, device="cpu")
                    made[key] = trace.whole(trace.add(constant, Origin.CONSTANT))
                step = replace(step, op=_ARITHMETIC[step.op], args=[tensor, made[key]])
        steps.append(step)
    return steps
