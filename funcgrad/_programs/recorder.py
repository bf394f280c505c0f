"""Watch one product being computed, and keep the operations that depend on the tangent.

Whatever else they read is a constant, so the forward pass and the gradient drop out. Dependence is tracked by memory,
not by tensor, which turns writes through views into operations with no side effects.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from funcgrad._primitives import kernel
from funcgrad._programs.graph import Constant, Node, is_zero
from funcgrad._programs.operands import ASK_SHAPES, FILLED, UNSET, Geometry, mapped, with_memory, within, written
from funcgrad._torch import calls, operators
from funcgrad._torch.operators import Facts, memory_of, window

_IGNORE_VALUES = UNSET | FILLED | ASK_SHAPES | {"as_strided", "as_strided_", "_linalg_check_errors"}


class Copies:
    """Private copies of memory that was there before a recording, shared between the recordings of one operator."""

    def __init__(self, own: Iterable[Tensor]) -> None:
        self.own = {memory_of(t) for t in own}
        self.copies: dict[Hashable, Tensor] = {}

    def of(self, tensor: Tensor) -> Any:
        """A storage with the same contents as the tensor's."""
        if (key := memory_of(tensor)) in self.own:
            return tensor.untyped_storage()
        now = window(tensor.untyped_storage(), tensor)
        if key not in self.copies or not torch.equal(self.copies[key].view(torch.uint8), now.view(torch.uint8)):
            self.copies[key] = now.clone()
        return self.copies[key].untyped_storage()


class _Varying:
    """A storage whose contents depend on the tangent."""

    def __init__(self, tensor: Tensor, value: Any, flat: Any = None) -> None:
        self.first, self.flat = Geometry.of(tensor), flat
        self.windows = {self.first: value}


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
        self.inputs = [Node(None, (), {}, tangent) for tangent in tangents]
        self.varying = {memory_of(t): _Varying(t, node) for t, node in zip(tangents, self.inputs)}
        self.made: set[Hashable] = set()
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

    def value(self, t: Any) -> Any:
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
            return Constant(with_memory(t))
        if (key := memory_of(t)) is None:
            return Constant(t.detach().clone())
        if key not in self.constants:
            self.room -= 0 if key in self.copies.own else min(t.untyped_storage().nbytes(), 2 * t.nbytes)
            if self.room < 0:
                self.out_of_room = True
                return Constant(t)
        known, geometry = self.constants.setdefault(key, {}), Geometry.of(t)
        if geometry not in known:
            if geometry.is_lazy or 2 * t.nbytes < t.untyped_storage().nbytes():
                known[geometry] = Constant(t.detach().resolve_conj().resolve_neg().clone())
            else:
                storage = t.untyped_storage() if key in self.made else self.copies.of(t)
                known[geometry] = Constant(window(storage, t, *geometry.window))
        return known[geometry]

    def flat(self, t: Tensor) -> Any:
        """The tensor's whole storage, as a vector."""
        whole, varying = window(t.untyped_storage(), t), self.varying.get(memory_of(t))
        if Geometry.of(t).is_lazy or (varying and (varying.first.dtype != t.dtype or varying.first.is_lazy)):
            self.stop("a view that changes the dtype or conjugates is written to")
        if varying is None:
            return self.constant(whole)
        if varying.flat is None:
            zeros = Constant(t.new_zeros(()).expand(whole.shape))
            varying.flat = Node(
                "with_window", [zeros, varying.windows[varying.first], *varying.first.window], {}, whole
            )
        return varying.flat

    def rescue(self, target: Tensor) -> None:
        """Move the constants out of memory that is about to be written."""
        key, copy = memory_of(target), None
        for geometry, constant in self.constants.pop(key, {}).items():
            if key is not None and memory_of(constant.tensor) == key:
                copy = target.untyped_storage().clone() if copy is None else copy
                constant.tensor = window(copy, constant.tensor, *geometry.window)

    def hear(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with calls.unobserved():
            facts = operators.facts(func)
            if not (facts.is_view or facts.short in _IGNORE_VALUES):
                args = tuple(with_memory(arg) for arg in args)
            if self.has_stopped:
                self.varying.clear()
                self.constants.clear()
                return func(*args, **kwargs)
            keys = [memory_of(t) for t in within([*args, *kwargs.values()], Tensor)]
            targets = written(facts, args, kwargs)
            # Torch works out some shapes on the meta device.
            if (
                facts.short in _IGNORE_VALUES
                or str(kwargs.get("device")) == "meta"
                or not any(key in self.varying for key in keys)
            ):
                if not facts.reshapes_in_place:
                    for target in targets:
                        self.rescue(target)
                result = func(*args, **kwargs)
                self.made.update({memory_of(t) for t in within([result], Tensor)}.difference(keys))
                # Unset memory must not end up in a file.
                return result.zero_() if facts.short in UNSET else result
            values = mapped(self.value, args), {key: mapped(self.value, value) for key, value in kwargs.items()}
            if facts.is_random:
                self.stop(f"{facts.name} draws random numbers from a tangent")
            if self.has_stopped:
                return func(*args, **kwargs)
            if targets:
                return self.write(func, facts, args, kwargs, values)
            return self.note(facts.name, values, func(*args, **kwargs), keys)

    def note(self, op: str, values: tuple[Any, Any], result: Any, keys: list[Hashable]) -> Any:
        results = list(within([result], Tensor))
        # A test of a random tangent has the outcome that it has for almost every tangent.
        if not results and not isinstance(result, bool):
            self.stop(f"{op} takes a tangent out of torch")
        # So has being zero, where a constant explains it.
        vanishes = any(c.is_zero for c in within(values[0], Constant)) and all(map(is_zero, results))
        node = Node(op, *values, result)
        for i, t in enumerate([result] if isinstance(result, Tensor) else result if results else ()):
            if not isinstance(t, Tensor):
                continue
            value, key = node if t is result else Node("item", [node, i], {}, t), memory_of(t)
            if key is None:
                self.stop(f"{op} gives a tangent that is not a dense tensor")
                break
            if key in self.varying:
                self.varying[key].windows.setdefault(Geometry.of(t), value)
            elif key not in keys:
                self.made.add(key)
                self.varying.update({} if vanishes else {key: _Varying(t, value)})
        return result

    def write(self, func: Any, facts: Facts, args: Any, kwargs: Any, values: tuple[Any, Any]) -> Any:
        target, pure = args[0], facts.name.replace(facts.short, facts.short.removesuffix("_"), 1)
        pure = "aten.transpose.int" if facts.short == "transpose_" else pure
        if facts.short in ("_index_put_impl_", "index_put_"):
            pure, values = "aten.index_put.default", (values[0][:4], {})
        if [i for i, _ in facts.written] != [0] or not operators.is_dense(target) or facts.short in ("set_", "resize_"):
            self.stop(f"{facts.name} writes a tangent in a way that cannot be followed")
        if facts.short not in ("copy_", "zero_") and (pure == facts.name or operators.find(pure) is None):
            self.stop(f"{facts.name} has no twin that leaves its argument alone")
        if self.has_stopped:
            return func(*args, **kwargs)
        if facts.reshapes_in_place:
            return self.note(pure, values, func(*args, **kwargs), [])
        flat = None if target.nbytes == target.untyped_storage().nbytes() else self.flat(target)
        if self.has_stopped:
            return func(*args, **kwargs)
        self.rescue(target)
        result, geometry = func(*args, **kwargs), Geometry.of(target)
        value: Any
        if facts.short == "zero_":
            value = Constant(target.new_zeros(()).expand(target.shape))
        else:
            value = values[0][1] if facts.short == "copy_" else Node(pure, *values, target)
            if any(t.dtype != target.dtype for t in within(args, Tensor) if t.is_floating_point() or t is args[-1]):
                value = Node("cast", [value, target.dtype], {}, Geometry(0, value.shape, (), target.dtype))
            if value.shape != target.shape:
                value = Node("aten.expand.default", [value, list(target.shape)], {}, target)
        if flat is not None:
            flat = Node("with_window", [flat, value, *geometry.window], {}, flat)
        if flat is None and isinstance(value, Constant):
            self.varying.pop(memory_of(target))
        else:
            self.varying[memory_of(target)] = _Varying(target, value, flat)
        return result

    def run_kernel(self, block: kernel.Kernel, inputs: Sequence[Any]) -> Any:
        """A building block that has a name is one step, so that its temporaries are not kept."""
        if (named := block.as_step()) is None:
            return block.run(*inputs)
        with operators.no_dispatch_mode(), calls.unobserved():
            keys, results = [memory_of(t) for t in within(inputs, Tensor)], block.run(*inputs)
            if not self.has_stopped and any(key in self.varying for key in keys):
                self.note(
                    named[0],
                    (mapped(self.value, inputs), named[1]),
                    results[0] if named[0] == "linear" else results,
                    keys,
                )
            self.made.update({memory_of(t) for t in within(results, Tensor)}.difference(keys))
            return results
