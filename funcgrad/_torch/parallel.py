"""The marks that torch's ways of spreading a model over processes leave on it. None of them is imported."""

import sys
from typing import TYPE_CHECKING, TypeGuard

from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def _is_instance(value: object, package: str, name: str) -> bool:
    kind = getattr(sys.modules.get(f"torch.distributed.{package}"), name, None)
    return kind is not None and isinstance(value, kind)


def is_fsdp1(module: object) -> bool:
    return _is_instance(module, "fsdp", "FullyShardedDataParallel")


def belongs_to_fsdp1(parameter: Tensor) -> bool:
    """With `use_orig_params=True` it is a plain parameter, whose data is a slice of the flat one."""
    return _is_instance(parameter, "fsdp", "FlatParameter") or getattr(parameter, "_fsdp_flattened", False)


def is_fsdp2(module: object) -> bool:
    """Its parameters need not show it: after a forward pass the root's are whole and plain."""
    return _is_instance(module, "fsdp", "FSDPModule")


def is_dtensor(tensor: Tensor) -> TypeGuard["DTensor"]:
    return _is_instance(tensor, "tensor", "DTensor")


def is_pipeline(value: object) -> bool:
    """Whether it is a `Pipe`, a stage or a schedule. `PipeSequential` and the like are ordinary modules."""
    homes = {kind.__module__ for kind in type(value).__mro__}
    is_stage_or_schedule = bool(homes & {f"torch.distributed.pipelining.{name}" for name in ("stage", "schedules")})
    return is_stage_or_schedule or _is_instance(value, "pipelining", "Pipe")
