"""The small values in the JSON of an operator file: numbers, names, spaces and constants. Reading checks them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from funcgrad._linalg.space import Space
from funcgrad._trees import tree

Json = Any
"""What `json.loads` gives. Nothing about it is known until it has been checked."""

DEEPEST = 32
"""How deep a description may be nested."""


def symbol(value: object) -> str:
    """The name in a file of a dtype, a layout or a memory format."""
    return str(value).removeprefix("torch.")


SYMBOLS = {
    symbol(value): value
    for value in vars(torch).values()
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format)
}


def require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(what)


def read_index(value: Json, below: float = 2**62) -> int:
    require(type(value) is int and 0 <= value < below, f"{value!r:.40} is not a count or index in range")
    return int(value)


def read_real(value: Json) -> float:
    require(type(value) in (int, float) and math.isfinite(value), f"{value!r:.40} is not a finite number")
    return float(value)


def read_flag(value: Json) -> bool:
    require(type(value) is bool, f"{value!r:.40} is not true or false")
    return bool(value)


def read_dtype(name: Json) -> torch.dtype:
    dtype = SYMBOLS.get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r:.40} is not a dtype")
    return dtype


def write_space(space: Space) -> Json:
    paths = [[key if isinstance(key, str | int) else str(key) for key in path] for path in space.spec.paths()]
    return [[path, symbol(like.dtype), list(like.shape)] for path, like in zip(paths, space.likes)]


def read_space(written: Json, device: torch.device) -> Space:
    """Containers come back as dicts, with their keys, indices or field names."""
    root: dict[str | int | None, tree.PyTree] = {}
    for path, dtype, shape in written:
        require(len(path) < DEEPEST and all(isinstance(key, str | int) for key in path), "a path is not valid")
        require(read_dtype(dtype).is_floating_point, "a parameter is not real")
        keys = [None, *path]
        table = root
        for key in keys[:-1]:
            table = table.setdefault(key, {})
        table[keys[-1]] = torch.zeros((), dtype=read_dtype(dtype), device=device).expand(list(map(read_index, shape)))
    likes, spec = tree.flatten(root[None])
    require(list(map(list, spec.paths())) == [path for path, _, _ in written], "the paths do not form a tree")
    return Space(likes, spec)


def read_constant(written: Json, tensors: Sequence[Tensor]) -> Tensor:
    if isinstance(written, dict):
        indices, values = (read_constant(written[key], tensors) for key in ("indices", "values"))
        return torch.sparse_coo_tensor(indices, values, list(map(read_index, written["shape"])), check_invariants=True)
    index, offset, shape, stride = written
    flat = tensors[read_index(index, len(tensors))]
    shape = [read_index(size) for size in shape]
    stride = [read_index(step) for step in stride]
    last_index = read_index(offset) + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    require(0 in shape or last_index < len(flat), "a constant reaches beyond its tensor")
    return flat.as_strided(shape, stride, flat.storage_offset() + offset)
