"""Wrap code that bypasses the dispatcher, such as a Triton kernel, in an operator that can be replayed or compiled."""

import functools
import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from funcgrad._torch import calls, dispatch_modes, kernels, reads
from funcgrad._torch.locks import new_lock

NAMESPACE = "funcgrad"
_ABSENT = (0, 0, 0, 0, 0, 0, 0)
"""The shape of the tensor that stands for a result that is None."""

Results = Sequence[Any]
"""Tensors, some of which may be None."""
Layout = tuple[Sequence[int], Sequence[int], torch.dtype, torch.device]
"""A shape, its strides, a dtype and a device."""


class _Call(NamedTuple):
    """A call without its tensors."""

    function: Callable[..., Results]
    spec: optree.PyTreeSpec
    leaves: tuple[Hashable, ...]
    """The leaves of the arguments, with the class Tensor in place of each tensor."""


_lock = new_lock()
_calls: list[_Call] = []
"""An operator cannot take a Python function, so it takes an index into this list."""


def is_possible() -> bool:
    """False under any tracer but funcgrad's own, since that might differentiate, batch or export the operator."""
    return not kernels.is_traced() or _is_recorded()


def _is_recorded() -> bool:
    modes = dispatch_modes.active_dispatch_modes()
    return len(modes) == 1 and isinstance(modes[0], reads.ReadObserver) and not torch.compiler.is_compiling()


def call(function: Callable[..., Results], *arguments: object) -> Results:
    """`function(*arguments)`. It must have no side effects, and its input layouts must fix its output layouts."""
    if not _is_recorded():
        return function(*arguments)
    leaves, spec = optree.tree_flatten(arguments)  # type: ignore[arg-type, var-annotated]
    known = _Call(function, spec, tuple(Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves))
    with _lock:
        if known not in _calls:
            _calls.append(known)
        _library()
    with calls.disable_torch_function():
        results = torch.ops.funcgrad.call(_calls.index(known), [t for t in leaves if isinstance(t, Tensor)], "")
    return [None if result.shape == _ABSENT else result for result in results]


def is_call(target: object) -> bool:
    return getattr(target, "namespace", None) == NAMESPACE


def with_layouts(arguments: Sequence[object], layouts: Mapping[Any, Layout]) -> tuple[object, ...]:
    """The operator's arguments, with the layouts that a recording found for the results at these indices.

    A compiler needs those beforehand. As an argument, they are also part of the key of its cache.
    """
    listed = [
        (place, tuple(shape), stride, str(dtype), str(device))
        for place, (shape, stride, dtype, device) in layouts.items()
    ]
    return *arguments[:2], json.dumps(listed)


def _empty_results(place: int, tensors: list[Tensor], layouts: str) -> list[Tensor]:
    """The fake implementation."""
    found = {
        index: torch.empty_strided(shape, stride, dtype=getattr(torch, dtype.removeprefix("torch.")), device=device)
        for index, shape, stride, dtype, device in json.loads(layouts)
    }
    return [found[index] if index in found else tensors[0].new_empty(_ABSENT) for index in range(max(found) + 1)]


def _run(place: int, tensors: list[Tensor], layouts: str) -> list[Tensor]:
    function, spec, leaves = _calls[place]
    remaining = iter(tensors)
    arguments: Any = spec.unflatten(next(remaining) if leaf is Tensor else leaf for leaf in leaves)
    results = [tensors[0].new_empty(_ABSENT) if result is None else result for result in function(*arguments)]
    if layouts:
        strides = {index: stride for index, _, stride, _, _ in json.loads(layouts)}
        results = [
            _with_stride(result, strides[index]) if index in strides else tensors[0].new_empty(_ABSENT)
            for index, result in enumerate(results[: max(strides) + 1])
        ]
    # An operator's results must share memory neither with its arguments nor with each other.
    taken = [tensor.untyped_storage() for tensor in tensors]
    for index, result in enumerate(results):
        if result.storage_offset() or any(result.untyped_storage() is storage for storage in taken):
            results[index] = result.clone()
        taken.append(result.untyped_storage())
    return results


def _with_stride(tensor: Tensor, stride: Sequence[int]) -> Tensor:
    return tensor if list(tensor.stride()) == stride else tensor.new_empty_strided(tensor.shape, stride).copy_(tensor)


@functools.cache
def _library() -> torch.library.Library:
    """The operator exists for as long as this object does."""
    library = torch.library.Library(NAMESPACE, "FRAGMENT")
    library.define("call(int place, Tensor[] tensors, str layouts) -> Tensor[]")
    library.impl("call", _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::call", _empty_results, lib=library)
    return library
