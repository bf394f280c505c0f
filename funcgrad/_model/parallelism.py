"""Refuse a model that this process does not hold whole. Its hooks would undo the stand-ins, or wait for others.

The calls that take a model under `fully_shard` have made it a plain one by the time that it comes here.
"""

from collections.abc import Iterable, Mapping

import torch.distributed as dist
from torch import Tensor, nn

from funcgrad._torch import parallel

_WHOLE_MODEL = "each rank the whole model and a shard of the data, with group=."
_GATHER = (
    "To get the whole model, load torch.distributed.checkpoint.state_dict.get_model_state_dict(model, "
    "options=StateDictOptions(full_state_dict=True)) into a new one."
)
_FSDP1 = "is sharded by FullyShardedDataParallel (FSDP1), which funcgrad does not support. Use fully_shard instead"
_FSDP2_CALLS = (
    "Only per_sample_norms, clipped_grad_sum, grad_moments, grad_dots, projected_grads and objective take such a "
    "model, as their first argument, and only hvp, grad_and_hvp, hessian_operator and ggn_operator take its objective"
)


def require_no_pipeline(model: object) -> None:
    if parallel.is_pipeline(model):
        what = type(model).__name__
    elif isinstance(model, nn.Module) and parallel.is_stage_module(model):
        what = "pipeline stage's submodule"
    else:
        return
    raise ValueError(f"model is a {what}, but funcgrad does not support pipeline parallelism. Give {_WHOLE_MODEL}")


def require_unsharded(modules: Iterable[tuple[str, nn.Module]]) -> None:
    """The modules come with their names, which may be empty."""
    if not (dist.is_available() and dist.is_initialized()):
        return
    for name, module in modules:
        if (reason := _sharding_of(name, module)) is not None:
            raise _refusal(reason)
        require_no_other_library(name, module)


def require_no_other_library(name: str, module: nn.Module) -> None:
    if (method := parallel.split_by_other_library(module)) is not None:
        raise ValueError(
            f"{_label(name, module)} is split over processes by {method}, which funcgrad does not support. Load its "
            f"consolidated weights into a plain model. Then use fully_shard, or give {_WHOLE_MODEL}"
        )


def sharded_objective_refusal() -> ValueError:
    return _refusal(f"The objective's model is sharded by fully_shard (FSDP2). {_FSDP2_CALLS}")


def _refusal(reason: str) -> ValueError:
    return ValueError(f"{reason}. Otherwise, give {_WHOLE_MODEL} {_GATHER}")


def _label(name: str, module: nn.Module) -> str:
    return f'The module "{name}"' if name else f"The {type(module).__name__}"


def _sharding_of(name: str, module: nn.Module) -> str | None:
    label = _label(name, module)
    if parallel.is_fsdp1(module):
        return f"{label} {_FSDP1}"
    if parallel.is_fsdp2(module):
        return f"{label} is sharded by fully_shard (FSDP2). {_FSDP2_CALLS}"
    prefix = name or type(module).__name__
    for own, parameter in nn.Module.named_parameters(module, prefix, recurse=False):
        if parallel.belongs_to_fsdp1(parameter):
            return f"{own} {_FSDP1}"
        if parallel.is_dtensor(parameter):
            return (
                f"{own} is a DTensor, as under tensor parallelism, which funcgrad does not support. With fully_shard "
                f"(FSDP2), pass the module that it was applied to"
            )
    return None


def require_in_memory(model: nn.Module, originals: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    """A model on the meta device may be given its values. accelerate's hooks would load others over them."""
    for name, original in originals.items():
        if values[name].is_meta or (original.is_meta and any(hasattr(own, "_hf_hook") for own in model.modules())):
            raise ValueError(
                f"{name} is on the meta device: it is offloaded, as by accelerate's device_map, or was never loaded. "
                f"Keep the parameters that you differentiate in memory, or leave this one out with params=."
            )
