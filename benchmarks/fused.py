"""A program under `torch.compile`, which fuses its elementwise steps.

Only runs of plain operators are compiled. funcgrad's own kernels branch on values, which a trace would fix for good.
"""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from funcgrad._engine.factors import Uses, tensors_of, with_tensors
from funcgrad._programs.graph import mapped, within
from funcgrad._programs.program import Code, Ref, Step
from funcgrad._programs.steps import operation

_METHODS = {"reshape": "reshape", "contiguous": "contiguous", "cast": "to"}
_FUNCTIONS: dict[str, Any] = {"item": operator.getitem, "linear": F.linear}


def _is_plain(step: Step) -> bool:
    is_operator = step.op.startswith("aten.") and step.op != "aten.view_as_real.default"
    return is_operator or step.op in _METHODS or step.op in _FUNCTIONS


def _indices(uses: Uses) -> list[int]:
    return [ref.index for ref in within(tensors_of(uses), Ref)]


class _Run:
    """Consecutive steps, as one function from the values that they read to those that are needed afterwards."""

    def __init__(self, steps: dict[int, Step], needed_later: Callable[[int], bool], compiled: bool) -> None:
        self.places, graph = list(steps), torch.fx.Graph()
        self.reads = sorted({i for step in steps.values() for i in step.reads()} - steps.keys())
        self.writes = [index for index in steps if needed_later(index)]
        nodes = {index: graph.placeholder(f"value{index}") for index in self.reads}

        def fill(value: Any) -> Any:
            return mapped(lambda item: nodes[item.index] if isinstance(item, Ref) else item, value)

        for index, (op, args, kwargs) in steps.items():
            operands = tuple(fill(args)), {key: fill(value) for key, value in kwargs.items()}
            if op in _METHODS:
                nodes[index] = graph.call_method(_METHODS[op], *operands)
            else:
                nodes[index] = graph.call_function(_FUNCTIONS.get(op) or operation(op).call, *operands)
        graph.output([nodes[index] for index in self.writes])
        forward = torch.fx.GraphModule({}, graph).forward
        self.call = torch.compile(forward, dynamic=False) if compiled else forward


class Fused:
    """Runs as `Code.run` does."""

    def __init__(self, code: Code) -> None:
        self.code, self.runs = code, list[_Run]()
        numbered, outputs = list(enumerate(code.steps, code.given)), set(_indices(code.outputs))
        last = {i: index for index, step in numbered for i in step.reads()}
        for is_plain, group in itertools.groupby(numbered, lambda pair: _is_plain(pair[1])):
            end = max(steps := dict(group))
            self.runs.append(_Run(steps, lambda i, end=end: i in outputs or last.get(i, 0) > end, is_plain))

    def run(self, values: list[Any], emit: Callable[[int, Uses], None]) -> None:
        code = self.code
        values += [None] * len(code.steps)
        for run in self.runs:
            for index, value in zip(run.writes, run.call(*(values[i] for i in run.reads))):
                values[index] = value
            for planned in (code.plan[index - code.given] for index in run.places):
                for parameter in planned.finished:
                    uses = code.by_parameter[parameter]
                    emit(parameter, with_tensors(uses, (values[i] for i in _indices(uses))))
                for index in planned.dead:
                    values[index] = None
