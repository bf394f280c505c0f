"""What several families of rules ask about their operands."""

from types import NotImplementedType

import torch
from torch import Tensor, nn

from funcgrad._rules import scope
from funcgrad._torch import levels

Result = Tensor | NotImplementedType
"""What a rule returns. NotImplemented leaves the call to the next rule, and in the end to torch."""

Dims = int | tuple[int, ...] | list[int] | None


def in_forward_mode() -> bool:
    return levels.depth() > 0 and "jvp" in levels.transforms()


def tangent_is_differentiated(tensor: Tensor) -> bool:
    """Whether a transform or a graph outside forward mode may differentiate the tensor's tangent."""
    kinds = levels.derivatives()
    if "jvp" not in kinds or not levels.is_wrapped(tensor):
        return False
    return "jvp" in kinds[1:] or levels.physical(tensor).requires_grad


def is_constant(tensor: Tensor) -> bool:
    """Whether the tensor neither requires grad nor has a tangent, at any level."""
    return not (levels.is_tracked(tensor) or levels.has_tangent(tensor))


def is_plain_float_tensor(tensor: object) -> bool:
    """Whether this is a dense tensor of real numbers, and no subclass with kernels of its own."""
    if not isinstance(tensor, Tensor) or type(tensor) not in (Tensor, nn.Parameter):
        return False
    return tensor.is_floating_point() and tensor.layout == torch.strided and not tensor.is_nested


def count_temporaries(like: Tensor, count: int = 1) -> None:
    """No mode sees inside a rule. Report, for automatic chunk sizes, that it makes `count` tensors of this size."""
    scope.count_bytes(count * like.numel() * like.element_size())


def physical_size(tensor: Tensor) -> int:
    """The number of entries, those of all vmapped samples included."""
    return levels.physical(tensor).numel()
