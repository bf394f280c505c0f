"""Version 1 of the JSON that describes a saved operator. docs/file-format.md states it; nothing in it may change."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from funcgrad._engine import factors
from funcgrad._errors import TransformError
from funcgrad._linalg.space import Space
from funcgrad._programs import steps
from funcgrad._programs.program import Code, Ref, Step
from funcgrad._trees import tree

LONGEST = 64 << 20
DEEPEST = 32

_FACTORS = {
    "dense": factors.Dense,
    "linear": factors.Linear,
    "affine": factors.Affine,
    "embedding": factors.Embedding,
    "convolution": factors.Convolution,
}
_SYMBOLS = {
    str(value).removeprefix("torch."): value
    for value in vars(torch).values()
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format)
}


def require(condition: Any, what: str) -> None:
    if not condition:
        raise ValueError(what)


def whole(value: Any, below: float = 2**62) -> int:
    require(type(value) is int and 0 <= value < below, f"{value!r:.40} is not a count or index in range")
    return int(value)


def real(value: Any) -> float:
    require(type(value) in (int, float) and math.isfinite(value), f"{value!r:.40} is not a finite number")
    return float(value)


def symbol(value: Any) -> str:
    return str(value).removeprefix("torch.")


def dtype_named(name: Any) -> torch.dtype:
    require(isinstance(dtype := _SYMBOLS.get(name), torch.dtype), f"{name!r:.40} is not a dtype")
    return dtype  # type: ignore[return-value]


def check_size(text: str) -> None:
    """Before parsing, which recurses."""
    require(len(text) <= LONGEST, f"its description is longer than {LONGEST >> 20} MiB")
    outside_strings = "".join(re.sub(r"\\.", "", text).split('"')[::2])
    brackets = re.sub(r"[^\[\]{}]+", "", outside_strings)
    brackets = brackets.replace("{", "[").replace("}", "]")
    for _ in range(DEEPEST):
        brackets = brackets.replace("[]", "")
    require(not brackets, f"its description is nested more than {DEEPEST} deep, or is not JSON")


def _write_value(value: Any) -> Any:
    if isinstance(value, Ref):
        return {"value": value.index}
    if isinstance(value, list | tuple):
        return list(map(_write_value, value))
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return {type(value).__name__: repr(value)}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format | torch.device):
        return {"symbol": "device" if isinstance(value, torch.device) else symbol(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    raise TransformError(f"This operator cannot be saved, since one of its steps takes a {type(value).__name__}.")


def _read_value(value: Any, known: int, device: torch.device) -> Any:
    if isinstance(value, list):
        return [_read_value(item, known, device) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "value":
        return Ref(whole(content, known))
    if kind == "symbol":
        return device if content == "device" else _SYMBOLS[content]
    return {"float": float, "complex": complex}[kind](content)


def write_code(code: Code) -> dict[str, Any]:
    if odd := sorted({step.op for step in code.steps if not steps.is_allowed(step.op)}):
        raise TransformError(
            f"This operator cannot be saved, since a file may not name {', '.join(odd)}. Give the call behind that a "
            f"formula in basic torch operations with funcgrad.register_rule."
        )
    kinds = {kind: name for name, kind in _FACTORS.items()}
    return {
        "given": code.given,
        "traffic": code.traffic,
        "steps": [
            [op, _write_value(args), {k: _write_value(v) for k, v in kwargs.items()}] for op, args, kwargs in code.steps
        ],
        "outputs": [
            [index, kinds[type(use)], {f.name: _write_value(getattr(use, f.name)) for f in dataclasses.fields(use)}]
            for index, use in code.outputs
        ],
    }


def read_code(written: Any, parameters: int, device: torch.device) -> Code:
    given, found = whole(written["given"], LONGEST), list[Step]()
    for op, args, kwargs in written["steps"]:
        require(isinstance(op, str) and steps.is_allowed(op), f"it names {op!r:.80}, which is not an allowed operation")
        require(isinstance(args, list), "a step's arguments are not a list")
        known = given + len(found)
        found.append(
            Step(op, _read_value(args, known, device), {k: _read_value(v, known, device) for k, v in kwargs.items()})
        )
    outputs: factors.Uses = []
    for index, kind, fields in written["outputs"]:
        use = _FACTORS[kind](**{k: _read_value(v, given + len(found), device) for k, v in fields.items()})
        require(found and isinstance(use.cotangent, Ref) and isinstance(use.input, Ref | None), "an output is no value")
        outputs.append((whole(index, parameters), use))
    return Code(given, found, outputs, whole(written["traffic"]))


def write_space(space: Space) -> list[Any]:
    paths = [[key if isinstance(key, str | int) else str(key) for key in path] for path in space.spec.paths()]
    return [[path, symbol(like.dtype), list(like.shape)] for path, like in zip(paths, space.likes)]


def read_space(written: Any, device: torch.device) -> Space:
    """Containers come back as dicts, with their keys, indices or field names."""
    root: dict[Any, Any] = {}
    for path, dtype, shape in written:
        require(len(path) < DEEPEST and all(isinstance(key, str | int) for key in path), "a path is not valid")
        require(dtype_named(dtype).is_floating_point, "a parameter is not real")
        keys, table = [None, *path], root
        for key in keys[:-1]:
            table = table.setdefault(key, {})
        table[keys[-1]] = torch.zeros((), dtype=dtype_named(dtype), device=device).expand(list(map(whole, shape)))
    likes, spec = tree.flatten(root[None])
    require(list(map(list, spec.paths())) == [path for path, _, _ in written], "the paths do not form a tree")
    return Space(likes, spec)


def read_constant(written: Any, blocks: Sequence[Tensor]) -> Tensor:
    if isinstance(written, dict):
        indices, values = (read_constant(written[key], blocks) for key in ("indices", "values"))
        return torch.sparse_coo_tensor(indices, values, list(map(whole, written["shape"])), check_invariants=True)
    index, offset, shape, stride = written
    block, shape, stride = blocks[whole(index, len(blocks))], list(map(whole, shape)), list(map(whole, stride))
    reach = whole(offset) + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    require(0 in shape or reach < len(block), "a constant reaches beyond its tensor")
    return block.as_strided(shape, stride, block.storage_offset() + offset)
