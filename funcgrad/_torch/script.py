"""TorchScript's executor, which no torch function mode can see into."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from funcgrad._errors import TransformError
from funcgrad._torch.probe import TESTED_TORCH, has_attribute, optional

T = TypeVar("T")
Scripted = Any
"""A scripted function or method. Torch declares none of the attributes that are used here."""

CALLABLE_TYPES = [t for t in (optional("torch._C.ScriptFunction"), optional("torch._C.ScriptMethod")) if t]
_CAN_FLUSH = all(has_attribute(kind, "_debug_flush_compilation_cache") for kind in CALLABLE_TYPES)


def operators(scripted: Scripted) -> set[str]:
    """The names of the operators in a scripted function or method, such as "aten::linear"."""

    def walk(block: "torch.Graph | torch.Block") -> Iterator[str]:
        for node in block.nodes():
            yield node.kind()
            for inner in node.blocks():
                yield from walk(inner)

    graph = scripted.inlined_graph  # Nodes do not keep their graph alive.
    return set(walk(graph))


def run_unoptimised(scripted: Scripted, call: Callable[[], T]) -> T:
    """Run `call` with `scripted` interpreted operator by operator, then let it optimise itself again.

    An executor caches its first execution plan, so its cache is flushed on both sides.
    """
    if not _CAN_FLUSH:
        raise TransformError(
            f"torch {torch.__version__} cannot turn off TorchScript's optimiser, which gives zero second derivatives. "
            f"Use the unscripted model, or torch {TESTED_TORCH}."
        )

    def flush() -> None:
        try:
            scripted._debug_flush_compilation_cache()
        except RuntimeError as error:
            # The simple executor has no cache, and nothing to optimise.
            if "Not Implemented" not in str(error):
                raise

    flush()
    try:
        with torch.jit.optimized_execution(False):
            return call()
    finally:
        flush()
