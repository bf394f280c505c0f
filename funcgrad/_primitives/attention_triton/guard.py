"""When attention's kernels run: what they cover, and the self-test that each configuration must pass."""

import torch
from torch import Tensor

from funcgrad._primitives import triton_use
from funcgrad._primitives.attention_blocks import BlockAttention
from funcgrad._primitives.attention_triton import tuning
from funcgrad._primitives.attention_triton.launch import Tiling, TritonAttention
from funcgrad._primitives.attention_triton.self_test import Configuration
from funcgrad._primitives.kernel import Operand, Tensors
from funcgrad._torch import dispatch_modes, opaque
from funcgrad._trees import tree

_MOST_FEATURES = 256

_tilings: dict[tuple[str, Configuration, bool], Tiling] = {}
"""For each stage and configuration, on small inputs and on those that are worth tuning for."""
_failed: set[Configuration] = set()


def run_stage(stage: str, blocks: BlockAttention, inputs: Tensors, *arguments: Tensors | Operand) -> Tensors | None:
    """The tensors that `blocks` would give for the method called `stage`, or None where the kernels cannot be used."""
    if not _covers(inputs, arguments):
        return None
    configuration = Configuration.of(inputs, blocks.causal)
    if configuration in _failed:
        return None
    if stage != "forward" and arguments[0][1] is None:
        # The blockwise implementation does not cache the log-sum-exp.
        cache = run_stage("forward", blocks, inputs)
        return cache and run_stage(stage, blocks, inputs, cache, *arguments[1:])

    def run(tiling: Tiling) -> Tensors:
        implementation = TritonAttention(blocks.scale, blocks.causal, blocks.dropout, tiling)
        return opaque.call(_results, implementation, stage, inputs, *arguments)

    tunes = tuning.is_worth_tuning(inputs)
    case = stage, configuration, tunes
    if case not in _tilings and not triton_use.can_synchronise(configuration.device):
        return None
    try:
        if case not in _tilings:
            with dispatch_modes.unrecorded():
                proven = tuning.tested_tilings(stage, configuration)
                _tilings[case] = tuning.fastest(proven, run, configuration.device) if tunes else next(proven)
        return run(_tilings[case])
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler, its assembler and the C compiler each raise types of their own.
        _failed.add(configuration)
        case_name = f"attention's {stage} failed on {configuration.device}, for {configuration.dtype} heads"
        triton_use.report(f"{case_name} of size {configuration.features}", configuration.device, error)
        return None


def _results(implementation: TritonAttention, stage: str, *arguments: Tensors | Operand) -> list[Tensor]:
    return tree.tensors(getattr(implementation, stage)(*arguments))


def _covers(inputs: Tensors, arguments: Tensors) -> bool:
    query, _, value = inputs[:3]
    fits = max(query.shape[-1], value.shape[-1]) <= _MOST_FEATURES and query.numel() > 0
    return fits and triton_use.can_run_on(query, inputs, *arguments)
