"""A linearised product: a list of steps from the tangent and some constants to the factors of the result."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcgrad._engine.factors import Uses, tensors_of, with_tensors, write_rows
from funcgrad._programs import graph
from funcgrad._programs.graph import Constant, Node
from funcgrad._programs.operands import mapped, within
from funcgrad._programs.steps import operation
from funcgrad._runtime.memory import ALWAYS_FITS
from funcgrad._torch.operators import memory_of

# Below this many bytes for an average step, calling it costs more than running it, so vectors share the calls.
_SMALL_STEP = {"cpu": 1 << 15}
_SMALL_STEP_ELSEWHERE = 1 << 24


@dataclass(frozen=True)
class Ref:
    """A value by its number. The inputs come first, then the constants, then the result of each step."""

    index: int


class Step(NamedTuple):
    op: str
    args: list[Any]
    kwargs: dict[str, Any]

    def reads(self) -> list[int]:
        return [ref.index for ref in within([*self.args, *self.kwargs.values()], Ref)]


class _Planned(NamedTuple):
    step: Step
    call: Callable[..., Any]
    in_place: Callable[..., Any] | None
    finished: list[int]
    """The parameters whose factors are complete after it."""
    dead: list[int]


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
        last = {index: at for at, step in enumerate(self.steps) for index in step.reads()}
        finished, dead = defaultdict(list), defaultdict(list)
        for parameter, uses in self.by_parameter.items():
            indices = [ref.index for ref in _refs(uses)]
            finished[ready := max(0, max(indices) - self.given)].append(parameter)
            last.update({index: max(ready, last.get(index, 0)) for index in indices})
        # `owners` holds the values whose memory each one may share, and `whole` those that have no overlap inside.
        owners, whole, busy = [{i} for i in range(self.given)], set[int](), defaultdict[int, float](float)
        for index, step in enumerate(self.steps, self.given):
            shares = operation(step.op).may_alias
            owners.append(set().union(*(owners[i] for i in step.reads())) if shares else {index})
            if not shares or (step.op in ("reshape", "contiguous", "item") and whole.issuperset(step.reads())):
                whole.add(index)
        for index, at in last.items():
            dead[at].append(index)
            for owner in owners[index]:
                busy[owner] = max(
                    busy[owner],
                    at + 0.5 * any(index == r.index for p in finished[at] for r in _refs(self.by_parameter[p])),
                )

        def is_spare(step: Step, at: int) -> bool:
            first, *others = step.reads() if step.args and isinstance(step.args[0], Ref) else [0]
            shared = any(owners[first] & owners[other] for other in others)
            return first in whole and not shared and all(o >= self.given and busy[o] <= at for o in owners[first])

        plan = []
        for at, step in enumerate(self.steps):
            if step.op in ("aten.add.Tensor", "aten.mul.Tensor") and not step.kwargs and not is_spare(step, at):
                swapped = step._replace(args=step.args[::-1])
                step = swapped if is_spare(swapped, at) else step
            call, _, _, in_place = operation(step.op)
            plan.append(
                _Planned(step, call, in_place if in_place and is_spare(step, at) else None, finished[at], dead[at])
            )
        return plan

    @functools.cached_property
    def can_vmap(self) -> bool:
        return all(operation(step.op).can_vmap for step in self.steps)

    def run(self, values: list[Any], emit: Callable[[int, Uses], None], overwrite: bool) -> None:
        """From the inputs and constants, call `emit(parameter, uses)` as soon as each parameter's are known."""

        def fill(value: Any) -> Any:
            kind = type(value)
            return values[value.index] if kind is Ref else [fill(item) for item in value] if kind is list else value

        for step, call, in_place, finished, dead in self.plan:
            args = fill(step.args)
            call = in_place if overwrite and in_place and (step.op == "with_window" or _holds_result(args)) else call
            values.append(call(*args, **{key: fill(value) for key, value in step.kwargs.items()}))
            for parameter in finished:
                uses = self.by_parameter[parameter]
                emit(parameter, with_tensors(uses, fill(_refs(uses))))
            for index in dead:
                values[index] = None


def _refs(uses: Uses) -> list[Any]:
    return tensors_of(uses)


def _holds_result(args: list[Any]) -> bool:
    """Whether the first argument of an elementwise operation has the shape and dtype of its result."""
    first = args[0]
    return first.is_floating_point() and all(
        t.dtype in (first.dtype, torch.bool)
        and (
            t.shape == first.shape
            or (t.ndim <= first.ndim and all(i in (1, j) for i, j in zip(t.shape[::-1], first.shape[::-1])))
        )
        for t in args[1:]
        if isinstance(t, Tensor)
    )


class Program:
    def __init__(self, code: Code, constants: list[Tensor], likes: list[Tensor]) -> None:
        self.code, self.constants, self.likes = code, constants, likes
        self.shares_calls = code.traffic < len(code.steps) * _SMALL_STEP.get(
            likes[0].device.type, _SMALL_STEP_ELSEWHERE
        )

    @classmethod
    def assemble(cls, inputs: list[Node], outputs: Uses, likes: list[Tensor]) -> "Program":
        """From recorded factors, which have a node or a constant in place of each tensor."""
        outputs = [use for use in outputs if any(within(_refs([use]), Node))]
        roots = iter(graph.simplify(list(within(_refs(outputs), Node))))
        ends = [next(roots) if isinstance(value, Node) else value for value in _refs(outputs)]
        nodes = [node for node in graph.needed(within(ends, Node))[0] if node.op is not None]
        operands = [value for node in nodes for value in (*node.args, *node.kwargs.values())]
        constants = list(dict.fromkeys(within([operands, ends], Constant)))
        refs = {value: Ref(i) for i, value in enumerate(itertools.chain(inputs, constants, nodes))}

        def ref(value: Any) -> Any:
            return refs[value] if isinstance(value, Node | Constant) else value

        steps = [Step(n.op, mapped(ref, n.args), {k: mapped(ref, v) for k, v in n.kwargs.items()}) for n in nodes]
        traffic = sum(n.shape.numel() * n.dtype.itemsize for n in nodes if n.dtype and not operation(n.op).may_alias)
        code = Code(len(inputs) + len(constants), steps, with_tensors(outputs, mapped(ref, ends)), traffic)
        return cls(code, [constant.tensor for constant in constants], likes)

    def memory(self) -> dict[Any, int]:
        """The bytes in each storage that it keeps."""
        return {key: t.untyped_storage().nbytes() for t in self.constants if (key := memory_of(t))}

    def ready(self) -> list[Tensor]:
        return self.constants

    def write(self, outs: list[Tensor], stacks: Sequence[Tensor], add: bool, chunk_size: int | None) -> None:
        """Put the products with the stacks in `outs`, or add them."""
        constants, count = self.ready(), len(stacks[0])
        for index, out in enumerate(outs):
            if not add and index not in self.code.by_parameter:
                out.zero_()
        step = chunk_size or max(1, ALWAYS_FITS // max(1, self.code.traffic))
        step = step if self.shares_calls and self.code.can_vmap else 1
        for start in range(0, count, step):
            inputs = [stack[start : start + step].to(like).contiguous() for stack, like in zip(stacks, self.likes)]
            targets = [out[start : start + step] for out in outs]
            if len(inputs[0]) == 1 or not self.together(inputs, constants, targets, add):
                for i in range(len(inputs[0])):
                    self.alone([t[i] for t in inputs], constants, [t[i : i + 1] for t in targets], add)

    def alone(self, inputs: list[Tensor], constants: list[Tensor], outs: list[Tensor], add: bool) -> None:
        self.code.run([*inputs, *constants], lambda index, uses: write_rows(uses, [outs[index]], add), True)

    def together(self, inputs: list[Tensor], constants: list[Tensor], outs: list[Tensor], add: bool) -> bool:
        found: Uses = []

        def one(*inputs: Tensor) -> list[Tensor]:
            self.code.run([*inputs, *constants], lambda i, uses: found.extend((i, use) for _, use in uses), False)
            return [t[0] for t in tensors_of(found)]

        try:
            tensors = torch.vmap(one)(*inputs)
        except RuntimeError:
            self.shares_calls = False
            return False
        uses = with_tensors(found, tensors)
        for index, group in itertools.groupby(uses, lambda use: use[0]):
            write_rows([(0, factors) for _, factors in group], [outs[index]], add)
        return True
