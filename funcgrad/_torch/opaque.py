"""Work that torch's dispatcher does not see, such as a Triton kernel, as one operator that a listener can replay."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from funcgrad._torch import calls, kernels, listening, reads
from funcgrad._torch.locks import new_lock

NAMESPACE = "funcgrad"


class _Call(NamedTuple):
    """A call without its tensors."""

    function: Callable[..., list[Tensor]]
    spec: optree.PyTreeSpec
    leaves: tuple[Hashable, ...]
    """Of the arguments, with the class Tensor in place of each tensor."""


_lock = new_lock()
_calls: list[_Call] = []
"""An operator cannot take a Python function, so it takes a place in this list."""


def is_possible() -> bool:
    """Unless a tracer listens that is not ours: it might differentiate the operator, batch it or export it."""
    return not kernels.is_traced() or _is_recorded()


def _is_recorded() -> bool:
    listeners = listening.listeners()
    return len(listeners) == 1 and isinstance(listeners[0], reads.Reader) and not torch.compiler.is_compiling()


def call(function: Callable[..., list[Tensor]], *arguments: Any) -> list[Tensor]:
    """`function(*arguments)`. It must change nothing, and give new tensors whose layout follows that of its own."""
    if not _is_recorded():
        return function(*arguments)
    leaves, spec = optree.tree_flatten(arguments)  # type: ignore[arg-type, var-annotated]
    known = _Call(function, spec, tuple(Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves))
    with _lock:
        if known not in _calls:
            _calls.append(known)
        _library()
    with calls.unobserved():
        return list(torch.ops.funcgrad.call(_calls.index(known), [t for t in leaves if isinstance(t, Tensor)]))


def _run(place: int, tensors: list[Tensor]) -> list[Tensor]:
    function, spec, leaves = _calls[place]
    remaining = iter(tensors)
    arguments: Any = spec.unflatten(next(remaining) if leaf is Tensor else leaf for leaf in leaves)
    return function(*arguments)


@functools.cache
def _library() -> torch.library.Library:
    """The operator exists for as long as this object does."""
    library = torch.library.Library(NAMESPACE, "FRAGMENT")
    library.define("call(int place, Tensor[] tensors) -> Tensor[]")
    library.impl("call", _run, "CompositeExplicitAutograd")
    return library
