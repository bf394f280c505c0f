"""The marks that the ways of spreading a model over processes leave on it. None of their packages is imported."""

import gc
import sys
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from funcgrad._torch import modules

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_PIPELINE_CLASSES = {
    "torch.distributed.pipelining.stage": "_PipelineStageBase",
    "torch.distributed.pipelining.schedules": "_PipelineSchedule",
    "torch.distributed.pipelining._IR": "Pipe",
    "deepspeed.runtime.pipe.module": "PipelineModule",
    "deepspeed.runtime.pipe.engine": "PipelineEngine",
}

_WHOLE_SIZES = {
    "input_size_per_partition": ("input_size", "in_features"),
    "output_size_per_partition": ("output_size", "out_features"),
    "num_embeddings_per_partition": ("num_embeddings",),
    "embedding_dim_per_partition": ("embedding_dim",),
}
"""The attributes with a layer's size on one rank and in all, in Megatron, FairScale and those that follow them."""

_outside_pipelines: WeakIdKeyDictionary = WeakIdKeyDictionary()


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
    """Whether it is a whole pipeline, a stage or a schedule. `PipeSequential` and the like are ordinary modules."""
    is_known = any(_PIPELINE_CLASSES.get(kind.__module__) == kind.__name__ for kind in type(value).__mro__)
    return is_known and getattr(value, "num_stages", None) != 1


def is_stage_module(module: nn.Module) -> bool:
    """Whether it is the `submod` of one of several pipeline stages.

    A stage leaves no mark on its module, so it is looked for among all objects. That is slow, and is done only once
    for a module, and only where a stage can exist. Hugging Face's libraries import the pipelines in any program.
    """
    may_have_stages = "torch.distributed.pipelining" in sys.modules and torch.distributed.is_initialized()
    if not may_have_stages or module in _outside_pipelines:
        return False
    if _is_held_by_stage(module):
        # The stage may be garbage.
        gc.collect()
        if _is_held_by_stage(module):
            return True
    _outside_pipelines[module] = True
    return False


def _is_held_by_stage(module: nn.Module) -> bool:
    for holder in gc.get_referrers(module):
        # An object refers to its attributes itself, or through its `__dict__`.
        state = vars(holder) if is_pipeline(holder) else holder
        if type(state) is dict and state.get("submod") is module and state.get("num_stages", 1) > 1:
            return True
    return False


def split_by_other_library(module: nn.Module) -> str | None:
    """The method by which this rank holds only a part of the module's own parameters, if it is not one of torch's."""
    params = modules.parameters_of([module])
    if any(hasattr(parameter, "ds_id") for parameter in params):
        return "DeepSpeed ZeRO-3"
    state = vars(module)
    sizes = [
        (state[part], state[whole])
        for part, wholes in _WHOLE_SIZES.items()
        for whole in wholes
        if part in state and whole in state
    ]
    if sizes:
        is_split = any(part != whole for part, whole in sizes)
    else:
        # Megatron marks a weight also where one rank holds all of it. Transformer Engine's layers then say so.
        is_marked = any(getattr(parameter, "tensor_model_parallel", False) for parameter in params)
        is_split = is_marked and state.get("tp_size") != 1
    return "Megatron-style tensor parallelism" if is_split else None
