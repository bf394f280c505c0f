"""Which torch calls draw random numbers."""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F

from funcgrad._torch import calls, canonical_arguments


def is_random(func: Callable[..., object]) -> bool:
    """Whether torch tags an operator of this name as random."""
    packet = getattr(torch.ops.aten, calls.name_of(func), None)
    if not hasattr(packet, "overloads"):
        return False
    return any(torch.Tag.nondeterministic_seeded in getattr(packet, name).tags for name in packet.overloads())  # type: ignore[union-attr]


def has_dropout_off(func: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    """Whether this call has a dropout that is off, and so uses no random numbers."""
    args, kwargs = canonical_arguments.canonical(func, args, kwargs)
    if func is F.scaled_dot_product_attention:
        return not _argument(args, kwargs, 4, "dropout_p")
    if "dropout" in calls.name_of(func):
        return not (_argument(args, kwargs, 1, "p") and _argument(args, kwargs, 2, "train"))
    return False


def _argument(args: Sequence[object], kwargs: Mapping[str, object], position: int, name: str) -> object:
    return args[position] if position < len(args) else kwargs.get(name)
