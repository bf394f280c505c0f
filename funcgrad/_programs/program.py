"""A linearised product: a list of steps from the tangent and some constants to the factors of the result."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from funcgrad._engine.factors import Uses, tensors_of, with_tensors, write_rows
from funcgrad._programs import graph
from funcgrad._programs.graph import Constant, Node
from funcgrad._programs.operands import Argument, mapped, mapped_call, within
from funcgrad._programs.steps import operation
from funcgrad._runtime.memory import ALWAYS_FITS
from funcgrad._runtime.sizes import broadcasts_to
from funcgrad._torch.operators import memory_of
from funcgrad._torch.replaying import Operator

# Below this many bytes for an average step, calling it costs more than running it, so vectors share the calls.
_SMALL_STEP = {"cpu": 1 << 15}
_SMALL_STEP_ELSEWHERE = 1 << 24


@dataclass(frozen=True)
class Ref:
    """A value by its number. The inputs come first, then the constants, then the result of each step."""

    index: int


class Step(NamedTuple):
    op: str
    args: list[Argument]
    kwargs: dict[str, Argument]

    def reads(self) -> list[int]:
        return [ref.index for ref in within([*self.args, *self.kwargs.values()], Ref)]


class _Planned(NamedTuple):
    step: Step
    call: Operator
    in_place: Operator | None
    """Given only if nothing else needs the memory of the first argument."""
    finished: list[int]
    """The parameters whose factors are complete after it."""
    dead: list[int]
    """The values that nothing reads after it."""


@dataclass(frozen=True)
class Code:
    """What the programs of batches with equal shapes have in common."""

    given: int
    """The number of inputs and constants."""
    steps: list[Step]
    outputs: Uses
    """Factors for one vector, with a Ref in place of each tensor."""
    traffic: int
    """The bytes of all steps' results."""

    @functools.cached_property
    def by_parameter(self) -> dict[int, Uses]:
        groups: dict[int, Uses] = defaultdict(list)
        for index, factors in self.outputs:
            groups[index].append((0, factors))
        return dict(groups)

    @functools.cached_property
    def plan(self) -> list[_Planned]:
        """Values are freed after their last use, and a step overwrites its first argument if nothing else needs it."""
        lifetimes = _Lifetimes(self)
        plan = []
        for at, step in enumerate(self.steps):
            commutes = step.op in ("aten.add.Tensor", "aten.mul.Tensor") and not step.kwargs
            if commutes and not lifetimes.may_overwrite(step, at):
                swapped = step._replace(args=step.args[::-1])
                if lifetimes.may_overwrite(swapped, at):
                    step = swapped
            op = operation(step.op)
            in_place = op.in_place if op.in_place and lifetimes.may_overwrite(step, at) else None
            plan.append(_Planned(step, op.call, in_place, lifetimes.finished[at], lifetimes.dead[at]))
        return plan

    @functools.cached_property
    def can_vmap(self) -> bool:
        return all(operation(step.op).can_vmap for step in self.steps)

    def run(self, values: list[Argument], emit: Callable[[int, Uses], None], overwrite: bool) -> None:
        """From the inputs and constants, call `emit(parameter, uses)` as soon as each parameter's are known."""

        def fill(argument: Argument) -> Argument:
            kind = type(argument)
            if kind is Ref:
                return values[argument.index]
            return [fill(item) for item in argument] if kind is list else argument

        for step, call, in_place, finished, dead in self.plan:
            args = fill(step.args)
            if overwrite and in_place and (step.op == "with_window" or _holds_result(args)):
                call = in_place
            values.append(call(*args, **{key: fill(value) for key, value in step.kwargs.items()}))
            for parameter in finished:
                uses = self.by_parameter[parameter]
                emit(parameter, with_tensors(uses, fill(_operands(uses))))
            for index in dead:
                values[index] = None


class _Lifetimes:
    """When each value of a code is last read, and so when its memory is free. `at` is the position of a step."""

    def __init__(self, code: Code) -> None:
        self.given = code.given
        self.finished: dict[int, list[int]] = defaultdict(list)
        """For each step, the parameters whose factors are complete after it."""
        self.dead: dict[int, list[int]] = defaultdict(list)
        """For each step, the values that nothing reads after it."""
        self.owners = [{index} for index in range(code.given)]
        """For each value, those whose memory it may share."""
        self.writable: set[int] = set()
        """The results in which no two entries share memory, as they do after `expand`."""
        self.free_from: dict[int, int] = defaultdict(int)
        """For each owner, the first step that may overwrite its memory."""
        self.find_owners(code.steps)
        self.find_last_reads(code)

    def find_owners(self, steps: list[Step]) -> None:
        for index, step in enumerate(steps, self.given):
            if not operation(step.op).may_alias:
                self.owners.append({index})
                self.writable.add(index)
                continue
            self.owners.append({owner for read in step.reads() for owner in self.owners[read]})
            if step.op in ("reshape", "contiguous", "item") and self.writable.issuperset(step.reads()):
                self.writable.add(index)

    def find_last_reads(self, code: Code) -> None:
        last = {index: at for at, step in enumerate(code.steps) for index in step.reads()}
        emitted: dict[int, set[int]] = defaultdict(set)
        for parameter, uses in code.by_parameter.items():
            indices = [ref.index for ref in _operands(uses)]
            at = max(0, max(indices) - self.given)
            self.finished[at].append(parameter)
            emitted[at].update(indices)
            for index in indices:
                last[index] = max(at, last.get(index, 0))
        for index, at in last.items():
            self.dead[at].append(index)
            # A step may overwrite what it is the last to read, but not a factor that is emitted after it.
            free_from = at + 1 if index in emitted[at] else at
            for owner in self.owners[index]:
                self.free_from[owner] = max(self.free_from[owner], free_from)

    def may_overwrite(self, step: Step, at: int) -> bool:
        """Whether the step may put its result in its first argument."""
        if not (step.args and isinstance(step.args[0], Ref)):
            return False
        first, *others = step.reads()
        owners = self.owners[first]
        if first not in self.writable or any(owners & self.owners[other] for other in others):
            return False
        return all(owner >= self.given and self.free_from[owner] <= at for owner in owners)


def _operands(uses: Uses) -> list[Argument]:
    """What stands in the places of the factors' tensors: nodes and constants, or later refs."""
    return tensors_of(uses)


def _holds_result(args: list[Argument]) -> bool:
    """Whether the first argument of an elementwise operation has the shape and dtype of its result."""
    first = args[0]
    if not first.is_floating_point():
        return False
    for other in args[1:]:
        if not isinstance(other, Tensor):
            continue
        if other.dtype not in (first.dtype, torch.bool) or not broadcasts_to(other.shape, first.shape):
            return False
    return True


class Program:
    """A code with the constants of one batch. `likes` have the shapes and dtypes of its inputs."""

    def __init__(self, code: Code, constants: list[Tensor], likes: list[Tensor]) -> None:
        self.code = code
        self.constants = constants
        self.likes = likes
        small_step = _SMALL_STEP.get(likes[0].device.type, _SMALL_STEP_ELSEWHERE)
        self.shares_calls = code.traffic < len(code.steps) * small_step

    @classmethod
    def assemble(cls, inputs: list[Node], outputs: Uses, likes: list[Tensor]) -> "Program":
        """From recorded factors, which have a node or a constant in place of each tensor."""
        # The product is linear in the tangent, so factors that are all constant add up to nothing.
        outputs = [use for use in outputs if any(within(_operands([use]), Node))]
        roots = iter(graph.simplify(list(within(_operands(outputs), Node))))
        ends = [next(roots) if isinstance(value, Node) else value for value in _operands(outputs)]
        needed, _ = graph.needed(within(ends, Node))
        nodes = [node for node in needed if node.op != graph.INPUT]
        operands = [value for node in nodes for value in (*node.args, *node.kwargs.values())]
        constants = list(dict.fromkeys(within([operands, ends], Constant)))
        refs = {value: Ref(i) for i, value in enumerate(itertools.chain(inputs, constants, nodes))}

        def ref(value: Argument) -> Argument:
            return refs[value] if isinstance(value, Node | Constant) else value

        steps = [Step(node.op, *mapped_call(ref, node.args, node.kwargs)) for node in nodes]
        traffic = sum(node.nbytes for node in nodes if not operation(node.op).may_alias)
        code = Code(len(inputs) + len(constants), steps, with_tensors(outputs, mapped(ref, ends)), traffic)
        return cls(code, [constant.tensor for constant in constants], likes)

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
            if count > 1 and self.try_together(inputs, constants, targets, add):
                continue
            for i in range(count):
                self.run_alone([t[i] for t in inputs], constants, [t[i : i + 1] for t in targets], add)

    def vectors_at_once(self, chunk_size: int | None) -> int:
        if not (self.shares_calls and self.code.can_vmap):
            return 1
        return chunk_size or max(1, ALWAYS_FITS // max(1, self.code.traffic))

    def run_alone(self, inputs: list[Tensor], constants: list[Tensor], outs: list[Tensor], add: bool) -> None:
        def emit(index: int, uses: Uses) -> None:
            write_rows(uses, [outs[index]], add)

        self.code.run([*inputs, *constants], emit, overwrite=True)

    def try_together(self, inputs: list[Tensor], constants: list[Tensor], outs: list[Tensor], add: bool) -> bool:
        """Run several vectors under `vmap`. False, with nothing written, if that cannot be done."""
        found: Uses = []

        def emit(index: int, uses: Uses) -> None:
            found.extend((index, factors) for _, factors in uses)

        def of_one(*inputs: Tensor) -> list[Tensor]:
            self.code.run([*inputs, *constants], emit, overwrite=False)
            return [t[0] for t in tensors_of(found)]

        try:
            tensors = torch.vmap(of_one)(*inputs)
        except RuntimeError:
            self.shares_calls = False
            return False
        uses = with_tensors(found, tensors)
        for index, group in itertools.groupby(uses, lambda use: use[0]):
            write_rows([(0, factors) for _, factors in group], [outs[index]], add)
        return True
