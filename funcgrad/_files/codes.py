"""The description of a program's code in an operator file. docs/file-format.md states it; nothing in it may change."""

import keyword
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from funcgrad._errors import TransformError
from funcgrad._factors import factors
from funcgrad._files import portable
from funcgrad._files.fields import SYMBOLS, Json, read_flag, read_index, require, symbol
from funcgrad._programs import graph, steps
from funcgrad._programs.operands import Argument
from funcgrad._programs.program import Code, operation_of

Known = Sequence[Node]
"""The values of a code so far, by their numbers: the inputs, the constants, then the result of each step."""


def _write_value(value: object, numbers: Mapping[Node, int]) -> Json:
    if isinstance(value, Node):
        return {"value": numbers[value]}
    if isinstance(value, list | tuple):
        return [_write_value(item, numbers) for item in value]
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return {type(value).__name__: repr(value)}
    if isinstance(value, torch.device):
        return {"symbol": "device"}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"symbol": symbol(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    raise TransformError(f"This operator cannot be saved, since one of its steps takes a {type(value).__name__}.")


def _read_value(value: Json, known: Known, device: torch.device) -> Argument:
    if isinstance(value, list):
        return [_read_value(item, known, device) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "value":
        return known[read_index(content, len(known))]
    if kind == "symbol":
        return device if content == "device" else SYMBOLS[content]
    return {"float": float, "complex": complex}[kind](content)


def _value(written: Json, known: Known) -> Node:
    require(isinstance(written, dict) and list(written) == ["value"], "an output is no value")
    return known[read_index(written["value"], len(known))]


def _value_or_null(written: Json, known: Known) -> Node | None:
    return None if written is None else _value(written, known)


def _null(written: Json, known: Known) -> None:
    require(written is None, f"{written!r:.40} is not null")


def _flag(written: Json, known: Known) -> bool:
    return read_flag(written)


def _integer(written: Json, known: Known) -> int:
    require(type(written) is int, f"{written!r:.40} is not an integer")
    return int(written)


def _count(written: Json, known: Known) -> int:
    return read_index(written)


def _counts(written: Json, known: Known) -> tuple[int, ...]:
    require(isinstance(written, list), f"{written!r:.40} is not a list")
    return tuple(read_index(item) for item in written)


class _OutputKind(NamedTuple):
    """One kind of output in a file, and the engine's class that computes it."""

    factor_class: Callable[..., factors.Factors]
    fields: dict[str, Callable[[Json, Known], object]]
    """For each field, what checks and reads it, given the values that the code has."""


_OUTPUT_KINDS = {
    "dense": _OutputKind(factors.Dense, {"input": _null, "cotangent": _value}),
    "linear": _OutputKind(factors.Linear, {"input": _value, "cotangent": _value, "transposed": _flag}),
    "affine": _OutputKind(factors.Affine, {"input": _value_or_null, "cotangent": _value, "trailing": _count}),
    "embedding": _OutputKind(factors.Embedding, {"input": _value, "cotangent": _value, "padding_idx": _integer}),
    "convolution": _OutputKind(
        factors.Convolution,
        {
            "input": _value,
            "cotangent": _value,
            "stride": _counts,
            "padding": _counts,
            "dilation": _counts,
            "groups": _count,
        },
    ),
}


def _read_output(kind: Json, written: Json, known: Known) -> factors.Factors:
    require(kind in _OUTPUT_KINDS, f"{kind!r:.40} is not a kind of output")
    factor_class, fields = _OUTPUT_KINDS[kind]
    require(set(written) == set(fields), f"a {kind} output does not have the fields {', '.join(fields)}")
    return factor_class(**{name: read(written[name], known) for name, read in fields.items()})


def _write_output(use: factors.Factors, numbers: Mapping[Node, int]) -> tuple[str, Json]:
    """The kind and the fields. They must read back as the same factors, so that nothing is lost unnoticed."""
    message = f"This operator cannot be saved, since a file has no form for a product that ends in {use!r:.300}"
    for kind, (factor_class, fields) in _OUTPUT_KINDS.items():
        if type(use) is not factor_class:
            continue
        written = {name: _write_value(getattr(use, name), numbers) for name in fields}
        try:
            require(_read_output(kind, written, list(numbers)) == use, "it has further settings")
        except ValueError as error:
            raise TransformError(f"{message}: {error}.") from None
        return kind, written
    raise TransformError(f"{message}.")


def write_code(code: Code) -> Json:
    names = [operation_of(step).name for step in code.steps]
    if forbidden := sorted({name for name in names if not steps.is_allowed(name)}):
        raise TransformError(
            f"This operator cannot be saved, since a file may not name {', '.join(forbidden)}. Give the call behind "
            f"that a formula in basic torch operations with funcgrad.register_rule."
        )
    numbers = {node: number for number, node in enumerate([*code.given, *code.steps])}
    return {
        "given": len(code.given),
        "traffic": code.traffic,
        "steps": [
            [name, _write_value(step.args, numbers), {k: _write_value(v, numbers) for k, v in step.kwargs.items()}]
            for name, step in zip(names, code.steps)
        ],
        "outputs": [[index, *_write_output(use, numbers)] for index, use in code.outputs],
    }


def read_code(written: Json, parameters: int, most_constants: int, device: torch.device) -> Code:
    found = Graph()
    known = [graph.add_input(found) for _ in range(read_index(written["given"], parameters + most_constants + 1))]
    for op, args, kwargs in written["steps"]:
        require(isinstance(op, str) and steps.is_allowed(op), f"it names {op!r:.80}, which is not an allowed operation")
        require(isinstance(args, list), "a step's arguments are not a list")
        # Keywords are the only text of a file that goes into the source of the function that runs the graph.
        require(all(key.isidentifier() and not keyword.iskeyword(key) for key in kwargs), "a keyword is not a name")
        keywords = {key: _read_value(value, known, device) for key, value in kwargs.items()}
        known.append(graph.add_call(found, portable.operation(op), _read_value(args, known, device), keywords))
    outputs: factors.Uses = []
    for index, kind, fields in written["outputs"]:
        require(written["steps"], "a code has outputs but no steps")
        outputs.append((read_index(index, parameters), _read_output(kind, fields, known)))
    return Code(found, outputs, read_index(written["traffic"]))
