"""Watch one product being computed, and keep the operations that depend on the tangent.

Whatever else they read is a constant, so the forward pass and the gradient drop out. Dependence is tracked by memory,
not by tensor, which turns writes through views into operations with no side effects.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from funcgrad._primitives import kernel
from funcgrad._programs import operands
from funcgrad._programs.graph import INPUT, Constant, Node, Value, is_zero
from funcgrad._programs.operands import Argument, Geometry, mapped, mapped_call, within
from funcgrad._torch import calls, operators
from funcgrad._torch.operators import Facts, memory_of, window
from funcgrad._torch.replaying import Operator

_IGNORE_VALUES = operands.IGNORE_VALUES | {"as_strided", "as_strided_", "_linalg_check_errors"}


class Copies:
    """Private copies of memory that was there before a recording, shared between the recordings of one operator."""

    def __init__(self, own: Iterable[Tensor]) -> None:
        self.own = {memory_of(t) for t in own}
        self.copies: dict[Hashable, Tensor] = {}

    def of(self, tensor: Tensor) -> UntypedStorage:
        """A storage with the same contents as the tensor's."""
        if (key := memory_of(tensor)) in self.own:
            return tensor.untyped_storage()
        now = window(tensor.untyped_storage(), tensor)
        if key not in self.copies or not torch.equal(self.copies[key].view(torch.uint8), now.view(torch.uint8)):
            self.copies[key] = now.clone()
        return self.copies[key].untyped_storage()


class _Varying:
    """A storage whose contents depend on the tangent."""

    def __init__(self, tensor: Tensor, value: Value, flat: Value | None = None) -> None:
        self.first = Geometry.of(tensor)
        self.windows = {self.first: value}
        """The value of each view of it that has been seen."""
        self.flat = flat
        """All of it as one vector, once that has been needed."""


class _Call(NamedTuple):
    """The arguments of an operator, with nodes and constants in the places of tensors."""

    args: list[Argument]
    kwargs: dict[str, Argument]


class Recorder(operators.Listener):
    """Never interrupts the computation. If it cannot follow, it stops recording, and what it has is of no use.

    Afterwards, `obstacle` is what it could not follow, and `out_of_room` says that the constants exceeded `room` bytes.
    """

    def __init__(self, tangents: Sequence[Tensor], copies: Copies, room: float) -> None:
        super().__init__()
        self.copies = copies
        self.room = room
        self.obstacle: str | None = None
        self.out_of_room = False
        self.inputs = [Node(INPUT, (), {}, tangent) for tangent in tangents]
        self.varying = {memory_of(t): _Varying(t, node) for t, node in zip(tangents, self.inputs)}
        self.made: set[Hashable] = set()
        """The memory that was allocated during the recording, which needs no private copy."""
        self.constants: dict[Hashable, dict[Geometry, Constant]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self, kernel.watched(self.run_kernel):
            yield

    @property
    def has_stopped(self) -> bool:
        return self.obstacle is not None or self.out_of_room

    def stop(self, obstacle: str) -> None:
        if not self.has_stopped:
            self.obstacle = obstacle

    def value(self, t: Argument) -> Argument:
        """The node or constant that a tensor holds now. Once the recording has stopped, the tensor itself."""
        if self.has_stopped or not isinstance(t, Tensor):
            return t
        if (varying := self.varying.get(memory_of(t))) is None:
            return self.constant(t)
        if (geometry := Geometry.of(t)) not in varying.windows:
            varying.windows[geometry] = Node("window", [self.flat(t), *geometry.window], {}, t)
        return varying.windows[geometry]

    def constant(self, t: Tensor) -> Constant:
        if operators.is_symbolic_zero(t):
            return Constant(operands.with_memory(t))
        key = memory_of(t)
        if key is None:
            return Constant(t.detach().clone())
        # A view of less than half of its storage is copied, so as not to keep the rest alive.
        storage_bytes = t.untyped_storage().nbytes()
        if key not in self.constants:
            if key not in self.copies.own:
                self.room -= min(storage_bytes, 2 * t.nbytes)
            if self.room < 0:
                self.out_of_room = True
                return Constant(t)
        known = self.constants.setdefault(key, {})
        geometry = Geometry.of(t)
        if geometry not in known:
            if geometry.is_lazy or 2 * t.nbytes < storage_bytes:
                known[geometry] = Constant(t.detach().resolve_conj().resolve_neg().clone())
            else:
                storage = t.untyped_storage() if key in self.made else self.copies.of(t)
                known[geometry] = Constant(window(storage, t, *geometry.window))
        return known[geometry]

    def flat(self, t: Tensor) -> Value:
        """The tensor's whole storage, as a vector."""
        whole = window(t.untyped_storage(), t)
        varying = self.varying.get(memory_of(t))
        if Geometry.of(t).is_lazy or (varying and (varying.first.dtype != t.dtype or varying.first.is_lazy)):
            self.stop("a view that changes the dtype or conjugates is written to")
        if varying is None:
            return self.constant(whole)
        if varying.flat is None:
            contents = varying.windows[varying.first]
            varying.flat = Node("with_window", [_zeros_like(whole), contents, *varying.first.window], {}, whole)
        return varying.flat

    def rescue(self, target: Tensor) -> None:
        """Move the constants out of memory that is about to be written."""
        key = memory_of(target)
        copy = None
        for geometry, constant in self.constants.pop(key, {}).items():
            if key is None or memory_of(constant.tensor) != key:
                continue
            if copy is None:
                copy = target.untyped_storage().clone()
            constant.tensor = window(copy, constant.tensor, *geometry.window)

    def hear(self, func: Operator, args: tuple[Argument, ...], kwargs: dict[str, Argument]) -> Argument:
        with calls.unobserved():
            facts = operators.facts(func)
            ignores_values = facts.short in _IGNORE_VALUES
            if not (facts.is_view or ignores_values):
                args = tuple(map(operands.with_memory, args))
            if self.has_stopped:
                self.varying.clear()
                self.constants.clear()
                return func(*args, **kwargs)
            keys = [memory_of(t) for t in within([*args, *kwargs.values()], Tensor)]
            targets = operands.written(facts, args, kwargs)
            # Torch works out some shapes on the meta device.
            if ignores_values or str(kwargs.get("device")) == "meta" or not self.reads_tangent(keys):
                if not facts.reshapes_in_place:
                    for target in targets:
                        self.rescue(target)
                result = func(*args, **kwargs)
                self.note_made(result, keys)
                # Unset memory must not end up in a file.
                return result.zero_() if facts.short in operands.UNSET else result
            call = _Call(*mapped_call(self.value, args, kwargs))
            if facts.is_random:
                self.stop(f"{facts.name} draws random numbers from a tangent")
            if self.has_stopped:
                return func(*args, **kwargs)
            if targets:
                return self.run_write(func, args, kwargs, call)
            result = func(*args, **kwargs)
            self.note(facts.name, call, result, keys)
            return result

    def reads_tangent(self, keys: list[Hashable]) -> bool:
        return any(key in self.varying for key in keys)

    def note_made(self, result: Argument, keys: list[Hashable]) -> None:
        self.made.update({memory_of(t) for t in within([result], Tensor)}.difference(keys))

    def note(self, op: str, call: _Call, result: Argument, keys: list[Hashable]) -> None:
        """Add the node of an operation that has read a tangent. `keys` are the memory of its arguments."""
        tensors = list(within([result], Tensor))
        if not tensors:
            # A test of a random tangent has the outcome that it has for almost every tangent.
            if not isinstance(result, bool):
                self.stop(f"{op} takes a tangent out of torch")
            return
        # So has being zero, where a constant explains it.
        vanishes = any(c.is_zero for c in within(call.args, Constant)) and all(map(is_zero, tensors))
        node = Node(op, call.args, call.kwargs, result)
        for t, value in _parts(node, result):
            key = memory_of(t)
            if key is None:
                self.stop(f"{op} gives a tangent that is not a dense tensor")
                return
            if key in self.varying:
                self.varying[key].windows.setdefault(Geometry.of(t), value)
            elif key not in keys:
                self.made.add(key)
                if not vanishes:
                    self.varying[key] = _Varying(t, value)

    def run_write(
        self, func: Operator, args: tuple[Argument, ...], kwargs: dict[str, Argument], call: _Call
    ) -> Argument:
        """Run an in-place operation, and record its twin that returns the new values instead."""
        facts = operators.facts(func)
        target = args[0]
        twin, call = _out_of_place(facts, call)
        writes_first_only = [position for position, _ in facts.written] == [0]
        if not writes_first_only or not operators.is_dense(target) or facts.short in ("set_", "resize_"):
            self.stop(f"{facts.name} writes a tangent in a way that cannot be followed")
        if facts.short not in ("copy_", "zero_") and (twin == facts.name or operators.find(twin) is None):
            self.stop(f"{facts.name} has no twin that leaves its argument alone")
        if self.has_stopped:
            return func(*args, **kwargs)
        if facts.reshapes_in_place:
            result = func(*args, **kwargs)
            self.note(twin, call, result, [])
            return result

        # A write to a part of a storage keeps the rest of it.
        flat = None if target.nbytes == target.untyped_storage().nbytes() else self.flat(target)
        if self.has_stopped:
            return func(*args, **kwargs)
        self.rescue(target)
        result = func(*args, **kwargs)
        value = _written_value(facts, twin, args, call)
        if flat is not None:
            flat = Node("with_window", [flat, value, *Geometry.of(target).window], {}, flat)
        if flat is None and isinstance(value, Constant):
            self.varying.pop(memory_of(target))
        else:
            self.varying[memory_of(target)] = _Varying(target, value, flat)
        return result

    def run_kernel(self, block: kernel.Kernel, inputs: kernel.Tensors) -> tuple[kernel.Operand, ...]:
        """A building block that has a name is one step, so that its temporaries are not kept."""
        step = block.as_step()
        if step is None:
            return block.run(*inputs)
        name, settings = step
        with operators.no_dispatch_mode(), calls.unobserved():
            keys = [memory_of(t) for t in within(inputs, Tensor)]
            results = block.run(*inputs)
            if not self.has_stopped and self.reads_tangent(keys):
                call = _Call(mapped(self.value, inputs), settings)
                self.note(name, call, results[0] if name == "linear" else results, keys)
            self.note_made(results, keys)
            return results


def _zeros_like(tensor: Tensor) -> Constant:
    return Constant(tensor.new_zeros(()).expand(tensor.shape))


def _parts(node: Node, result: Argument) -> list[tuple[Tensor, Node]]:
    """Each tensor of an operation's result, with the node that stands for it."""
    if isinstance(result, Tensor):
        return [(result, node)]
    return [(t, Node("item", [node, i], {}, t)) for i, t in enumerate(result) if isinstance(t, Tensor)]


def _out_of_place(facts: Facts, call: _Call) -> tuple[str, _Call]:
    """The name and arguments of an in-place operator's twin, if it has one."""
    if facts.short == "transpose_":
        return "aten.transpose.int", call
    if facts.short in ("_index_put_impl_", "index_put_"):
        return "aten.index_put.default", _Call(call.args[:4], {})
    return facts.name.replace(facts.short, facts.short.removesuffix("_"), 1), call


def _written_value(facts: Facts, twin: str, args: tuple[Argument, ...], call: _Call) -> Value:
    """What the first argument holds after an in-place operation, which casts and broadcasts to fit it."""
    target = args[0]
    if facts.short == "zero_":
        return _zeros_like(target)
    value: Value = call.args[1] if facts.short == "copy_" else Node(twin, call.args, call.kwargs, target)
    sources = [t for t in within(args, Tensor) if t.is_floating_point() or t is args[-1]]
    if any(t.dtype != target.dtype for t in sources):
        value = Node("cast", [value, target.dtype], {}, Geometry(0, value.shape, (), target.dtype))
    if value.shape != target.shape:
        value = Node("aten.expand.default", [value, list(target.shape)], {}, target)
    return value
