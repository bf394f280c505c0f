"""Watch one call and write down its trace. The call itself runs as it always does, whatever is found."""

import gc
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from funcgrad._programs import operands
from funcgrad._programs.jit.draws import Draws
from funcgrad._programs.jit.trace import Action, Guard, Origin, Seeded, Step, Trace, Window
from funcgrad._programs.operands import Argument, Geometry, mapped, mapped_call, within
from funcgrad._runtime.autocast import without_cast_cache
from funcgrad._runtime.interrupts import Undo
from funcgrad._torch import calls, opaque, operators, reads, redirect, replaying
from funcgrad._torch.operators import Facts, memory_of
from funcgrad._torch.replaying import Operator

# A result that depends on no input is kept as a constant up to this many bytes, and beyond it is computed each time.
_LARGEST_CONSTANT = 1 << 18
_COPY = torch.ops.aten.clone.default
_WITHOUT_EFFECTS = ("aten", "prims", "mkldnn", opaque.NAMESPACE)


class _Memory:
    """The values through which one storage, or one tensor from outside, is read: one for each encoding."""

    def __init__(self, number: int, geometry: Geometry) -> None:
        self.owner = number
        self.values = {geometry.encoding: (number, geometry.offset)}
        """Each with the offset that it has in this run."""
        self.is_constant = False
        self.is_numpy = False


class Tracer(reads.Reader):
    """Afterwards `obstacle` says why the trace is of no use, or is None.

    Memory that the call allocates is known by its storage. Tensors from outside may share a storage in this call and
    not in the next, so they and their views are known by identity.
    """

    def __init__(self, arguments: Sequence[Tensor], draws: Draws) -> None:
        super().__init__()
        self.draws = draws
        self.trace = Trace(steps=draws.first_steps())
        self.obstacle: str | None = None
        self.inside: dict[Hashable, _Memory] = {}
        self.outside: dict[int, tuple[Tensor, _Memory]] = {}
        self.roots: dict[int, tuple[Tensor, Geometry, Hashable]] = {}
        """The arguments and captured tensors, as they were first seen."""
        self.overwritten: dict[int, Tensor] = {}
        """The first contents of those that the call writes to."""
        self.kernel_settings = replaying.kernel_settings()
        self.arrays: list[tuple[Tensor, Tensor]] = []
        """The tensors that share memory with NumPy, and what they held."""
        for tensor in arguments:
            self.add_root(tensor, Origin.ARGUMENT)

    @contextmanager
    def recording(self) -> Iterator[None]:
        def seed(original: Operator, /, *args: object, **kwargs: object) -> object:
            # The state alone does not show a seed that the caller has just set too.
            self.draws.was_seeded = True
            return original(*args, **kwargs)

        seeders: list[Any] = [torch.manual_seed, torch.cuda.manual_seed, torch.cuda.manual_seed_all]
        seeding = [(redirect.of_function(seeder), seed) for seeder in seeders]
        # A cast that autocast has kept would hide the weight that it came from.
        with redirect.redirected(seeding), without_cast_cache(), Undo(self.stop_announcing):
            self.start_announcing()
            with self:
                yield

    def stop(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def add_root(self, tensor: Tensor, origin: Origin) -> _Memory:
        number = self.trace.add(tensor, origin)
        memory = _Memory(number, Geometry.of(tensor))
        self.roots[number] = tensor, Geometry.of(tensor), memory_of(tensor)
        self.outside[id(tensor)] = tensor, memory
        return memory

    def add_result(self, tensor: Tensor) -> int:
        number = self.trace.add(tensor, Origin.RESULT)
        self.inside[memory_of(tensor)] = _Memory(number, Geometry.of(tensor))
        return number

    def memory(self, tensor: Tensor) -> _Memory:
        if (memory := self.inside.get(memory_of(tensor))) is not None:
            return memory
        if id(tensor) in self.outside:
            return self.outside[id(tensor)][1]
        return self.add_root(tensor, Origin.CAPTURED)

    def operand(self, value: Argument) -> Argument:
        """What stands for one argument in a step."""
        if isinstance(value, torch.Generator):
            return self.draws.operand(value)
        if not isinstance(value, Tensor):
            return value
        if operators.is_symbolic_zero(value):
            return self.trace.whole(self.trace.add(operands.with_memory(value), Origin.CONSTANT))
        if not operators.is_dense(value):
            self.stop("it uses a sparse, nested or quantised tensor, or a subclass of Tensor")
            return None
        geometry = Geometry.of(value)
        if (found := self.memory(value).values.get(geometry.encoding)) is None:
            self.stop("it reads a tensor's memory as another dtype, with no operator that shows it")
            return None
        return Window(found[0], geometry.offset - found[1], tuple(geometry.shape), geometry.stride)

    def hear(self, func: Any, args: tuple[Argument, ...], kwargs: dict[str, Argument]) -> Argument:
        with calls.unobserved():
            facts = operators.facts(func)
            tensors = list(within([*args, *kwargs.values()], Tensor))
            if tensors and replaying.traits(func).is_composite:
                with self:
                    return replaying.take_apart(func, args, kwargs)
            reads_values = not (facts.is_view or facts.short in operands.IGNORE_VALUES)
            given = tuple(map(operands.with_memory, args)) if reads_values else args
            if func.namespace in ("c10d", "_c10d_functional"):
                self.stop("it communicates with other processes")
            # Torch works out some shapes on the meta device.
            is_meta = str(kwargs.get("device")) == "meta" or (tensors and all(t.is_meta for t in tensors))
            if self.obstacle or is_meta or func.namespace == "profiler" or facts.short in operands.ASK_SHAPES:
                return func(*given, **kwargs)
            if facts.short == "lift_fresh":
                return self.note_literal(args[0])
            if facts.short in operands.UNSET:
                return self.note_allocation(func(*given, **kwargs))
            if facts.reshapes_in_place or facts.short in ("resize_", "resize_as_", "set_"):
                return self.run_reshape(func, given, kwargs)
            step = Step(func, *mapped_call(self.operand, args, kwargs))
            if self.obstacle:
                return func(*given, **kwargs)
            if facts.is_view:
                return self.note_view(step, args[0], func(*given, **kwargs))
            return self.run_step(step, facts, tensors, given, kwargs)

    def note_literal(self, tensor: Tensor) -> Tensor:
        """`torch.tensor` or `torch.from_numpy` has made it."""
        if not operators.is_dense(tensor) or memory_of(tensor) in self.inside or id(tensor) in self.outside:
            return tensor
        number = self.add_result(tensor)
        if tensor.untyped_storage().resizable():
            self.note_constant(number, tensor)
            return tensor
        constant = operators.window(tensor.untyped_storage().clone(), tensor, *Geometry.of(tensor).window)
        self.inside[memory_of(tensor)] = _Memory(self.trace.add(constant, Origin.CONSTANT), Geometry.of(tensor))
        self.inside[memory_of(tensor)].is_numpy = True
        self.arrays.append((tensor, constant))
        return tensor

    def note_constant(self, number: int, tensor: Tensor) -> None:
        """The value is a copy of a constant, since it may yet be written to or returned."""
        constant = self.trace.add(tensor.detach().clone(), Origin.CONSTANT)
        self.trace.steps.append(Step(_COPY, [self.trace.whole(constant)], results=number))
        self.inside[memory_of(tensor)].is_constant = True

    def note_allocation(self, tensor: Tensor) -> Tensor:
        if operators.is_dense(tensor):
            self.trace.steps.append(Step(Action.ALLOCATE, [], results=self.add_result(tensor)))
        return tensor

    def note_view(self, step: Step, base: Tensor, result: Argument) -> Argument:
        if operators.is_symbolic_zero(base):
            return result
        memory = self.memory(base)
        for view in within([result], Tensor):
            if memory_of(view) != memory_of(base):
                self.stop(f"{step.op} may give a view, but gave a copy")
            elif memory_of(view) not in self.inside:
                self.outside.setdefault(id(view), (view, memory))
            if (geometry := Geometry.of(view)).encoding not in memory.values:
                step.results = self.trace.add(view, Origin.ALIAS, memory.owner)
                memory.values[geometry.encoding] = step.results, geometry.offset
                self.trace.steps.append(step)
        return result

    def run_reshape(self, func: Operator, args: tuple[Argument, ...], kwargs: dict[str, Argument]) -> Argument:
        """Later operands show the new geometry, so there is no step unless the memory has changed."""
        target = args[0]
        if not operators.is_dense(target):
            return func(*args, **kwargs)
        self.memory(target)
        key, size = memory_of(target), target.untyped_storage().nbytes()
        result = func(*args, **kwargs)
        if memory_of(target) != key:
            if memory_of(target) not in self.inside:
                self.stop("it points a tensor at other memory with set_")
        elif target.untyped_storage().nbytes() != size:
            self.note_growth(target, was_empty=size == 0)
        return result

    def note_growth(self, tensor: Tensor, was_empty: bool) -> None:
        if was_empty and memory_of(tensor) in self.inside:
            self.note_allocation(tensor)
        else:
            self.stop("it resizes a tensor")

    def run_step(
        self, step: Step, facts: Facts, tensors: list[Tensor], args: tuple[Argument, ...], kwargs: dict[str, Argument]
    ) -> Argument:
        func: Any = step.op
        traits = replaying.traits(func)
        targets = operands.written(facts, args, kwargs)
        if traits.statistics and (traits.training is None or args[traits.training]):
            targets += within([args[position] for position in traits.statistics], Tensor)
        for target in targets:
            self.before_write(target)
        shapes = [target.shape for target in targets]
        is_foreign = func.namespace not in _WITHOUT_EFFECTS
        may_draw = facts.is_random or is_foreign
        if may_draw:
            self.trace.steps += self.draws.rewinds()
        if not facts.is_pointwise and replaying.kernel_settings() != self.kernel_settings:
            self.stop("it changes a setting of torch.backends")
        try:
            result = func(*args, **kwargs)
        except Exception:
            self.stop(f"it catches an error of {facts.name}")
            raise
        moves = self.draws.after_draw() if may_draw else []

        if facts.short.startswith(("_foreach", "_fused")):
            # These count their writes in the kernel, where a listener has turned the counting off.
            torch.autograd.graph.increment_version(targets)
        for target, shape in zip(targets, shapes):
            if target.shape != shape:
                self.note_growth(target, was_empty=shape.numel() == 0 and not traits.is_sized_by_values)
                step.kwargs = {key: mapped(self.operand, value) for key, value in kwargs.items()}
        step.writes = mapped(self.operand, targets)
        # Attention counts as random even without dropout.
        is_seeded = any(within([*step.args, *step.kwargs.values()], Seeded))
        step.draws = bool(moves) or (facts.is_random and "attention" not in facts.short and not is_seeded)
        step.has_effect = step.draws or is_foreign or (result is None and not targets)
        if step.draws and any(t.device not in self.draws.devices for t in within([result], Tensor)):
            self.stop("it draws random numbers on a device that holds none of its arguments or modules")
        self.note_results(step, facts, tensors, result)
        self.trace.steps += moves
        if facts.short == "_pack_padded_sequence":
            # Recurrent layers read the batch sizes straight from memory.
            self.hear_read("values", result[1])
        return result

    def before_write(self, target: Tensor) -> None:
        memory = self.memory(target)
        memory.is_constant = False
        if memory.is_numpy:
            self.stop("it writes to a tensor that shares memory with a NumPy array")
        if memory.owner in self.roots and memory.owner not in self.overwritten:
            self.overwritten[memory.owner] = self.roots[memory.owner][0].detach().clone()

    def note_results(self, step: Step, facts: Facts, tensors: list[Tensor], result: Argument) -> None:
        is_constant = facts.short in operands.FILLED or all(map(self.is_constant, tensors))
        is_constant = is_constant and not (step.has_effect or step.writes)
        if facts.short == "_local_scalar_dense":
            self.hear_read("values", tensors[0])
            return
        if isinstance(result, int | float | complex):
            if not is_constant:
                step.guard = Guard.RESULT
                step.expected = result
                self.trace.steps.append(step)
            return
        given = {memory_of(tensor): tensor for tensor in tensors}

        def number(value: Argument) -> int | None:
            if value is None or (isinstance(value, Tensor) and operators.is_symbolic_zero(value)):
                return None
            if not (isinstance(value, Tensor) and operators.is_dense(value)):
                self.stop(f"{facts.name} gives something other than dense tensors")
                return None
            if (key := memory_of(value)) in self.inside:
                return None
            if key in given:
                self.outside.setdefault(id(value), (value, self.memory(given[key])))
                return None
            return self.add_result(value)

        step.results = mapped(number, result)
        is_small = isinstance(step.results, int) and result.nbytes <= _LARGEST_CONSTANT
        if is_constant and is_small and operands.fills_storage(result):
            self.note_constant(step.results, result)
            return
        if replaying.traits(step.op).is_sized_by_values or (step.has_effect and not step.draws):
            step.guard = Guard.SHAPES
        self.trace.steps.append(step)

    def is_constant(self, tensor: Tensor) -> bool:
        return operators.is_symbolic_zero(tensor) or self.memory(tensor).is_constant

    def hear_read(self, kind: reads.Kind, tensor: Tensor) -> None:
        if self.obstacle or tensor.is_meta:
            return
        if kind == "grad":
            if memory_of(tensor) not in self.inside:
                self.stop("it uses the `grad` of a tensor")
            return
        if kind == "version":
            self.stop("it reads the `_version` of a tensor")
        window = self.operand(tensor)
        if kind == "address":
            self.stop("it hands a tensor's memory to code outside torch")
        if self.obstacle or operators.is_symbolic_zero(tensor):
            return
        if not self.is_constant(tensor):
            self.trace.steps.append(Step(Action.READ, [window], guard=Guard.RESULT, expected=tensor.tolist()))
        if kind == "array":
            self.memory(tensor).is_numpy = True
            self.arrays.append((tensor, tensor.detach().clone()))

    def finish(self, outputs: Sequence[Tensor]) -> None:
        """Note the results, and look for effects that no operator showed."""
        self.trace.steps += self.draws.rewinds()
        if self.draws.was_seeded:
            self.stop("it seeds or sets a random generator")
        if not all(torch.equal(tensor, before) for tensor, before in self.arrays):
            self.stop("NumPy writes to a tensor's memory")
        self.arrays.clear()
        self.trace.outputs = mapped(self.output, outputs)
        if self.obstacle:
            return
        if any(self.memory(tensor).is_numpy for tensor in outputs if operators.is_dense(tensor)):
            self.stop("it returns a tensor that shares memory with a NumPy array")
        for tensor, geometry, key in self.roots.values():
            if (Geometry.of(tensor), memory_of(tensor)) != (geometry, key):
                self.stop("it changes the shape or the `data` of a tensor from outside")
        if self.keeps_more_than(outputs):
            self.stop("it keeps a tensor other than its results, as `backward` does in `grad`")

    def output(self, tensor: Tensor) -> Window | None:
        """A new object on the memory of an input, as `detach` gives, is a new object in each replay too."""
        window: Window | None = self.operand(tensor)
        if window is None or window.value not in self.roots or self.roots[window.value][0] is tensor:
            return window
        number = self.trace.add(tensor, Origin.ALIAS, window.value)
        self.trace.steps.append(Step(torch.ops.aten.alias.default, [window], results=number))
        return self.trace.whole(number)

    def keeps_more_than(self, outputs: Iterable[Tensor]) -> bool:
        others: list[Any] = list(self.inside.keys() - set(map(memory_of, outputs)))
        others = [key for key in others if not key.expired()]
        if others:
            gc.collect()
        return not all(key.expired() for key in others)
