"""Whether two recordings are the same program, and whether two runs gave the same results."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node

from funcgrad._programs import graph

_READS_DIFFER = "Python reads a value or a size from a tensor, and it differs between calls"


def difference(ours: Graph, theirs: Graph) -> str | None:
    """In what way two graphs are not the same program, if they are not."""
    for a, b in zip(ours.nodes, theirs.nodes):
        # The names of nodes count them in order. A NaN among the arguments is not equal to itself, but its text is.
        if (a.target, repr(a.args), repr(a.kwargs)) != (b.target, repr(b.args), repr(b.kwargs)):
            if a.target is b.target and a.target in graph.CHECKS:
                return _READS_DIFFER
            return "the operations, or the Python numbers in them, differ between calls"
        if (a.meta.get("geometry"), graph.is_input(a)) != (b.meta.get("geometry"), graph.is_input(b)):
            is_checked = any(user.target is graph.expect_shape for user in a.users)
            return _READS_DIFFER if is_checked else "the operations differ between calls"
        if a.op == "get_attr" and (found := _difference_of_values(a, b)):
            return found
    return None


def _difference_of_values(ours: Node, theirs: Node) -> str | None:
    a, b = ours.meta["value"], theirs.meta["value"]
    if graph.is_input(ours):
        return None if a is b else "it uses a tensor that is neither an argument nor the same in each call"
    if isinstance(a, Tensor):
        return None if _same_bytes(a, b) else "it makes a tensor from Python or NumPy values that differ between calls"
    if a == b:
        return None
    return "it draws from a generator whose seed differs between calls" if isinstance(a, bytes) else _READS_DIFFER


def _same_bytes(a: Tensor, b: Tensor) -> bool:
    flat = [t.resolve_conj().resolve_neg().flatten().clone(memory_format=torch.contiguous_format) for t in (a, b)]
    return a.numel() == 0 or torch.equal(flat[0].view(torch.uint8), flat[1].view(torch.uint8))


def agree(found: Sequence[Tensor], expected: Sequence[Tensor], precision: float = 0.0) -> bool:
    """Up to the rounding of sums in another order, in each tensor's own dtype or at a coarser `precision`.

    A tensor may be pure rounding error, as the gradient of a key's bias is. So each may also have that of the largest.
    """
    if [(t.shape, t.dtype) for t in found] != [(t.shape, t.dtype) for t in expected]:
        return False
    pairs = [(a, b) for a, b in zip(found, expected) if not torch.equal(a, b)]
    if not all(b.is_floating_point() or b.is_complex() for _, b in pairs):
        return False
    if not pairs:
        return True
    largest = max(_size(t) for t in expected if t.numel() and (t.is_floating_point() or t.is_complex()))
    for a, b in pairs:
        eps = max(precision, torch.finfo(b.dtype).eps)
        tolerance = math.sqrt(eps) * _size(b) + min(100 * eps, math.sqrt(eps)) * largest
        if not torch.allclose(a, b, 0, tolerance, equal_nan=True):
            return False
    return True


def _size(tensor: Tensor) -> float:
    return float(tensor.abs().nan_to_num(0, 0, 0).max())
