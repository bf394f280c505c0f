"""When the kernels may run: the user's switch, what they cover, and the trial that each configuration must pass."""

import functools
import importlib.util
import os
from contextlib import AbstractContextManager, ExitStack

import torch
from torch import Tensor

from funcgrad._errors import warn
from funcgrad._primitives.attention_blocks import BlockAttention
from funcgrad._primitives.attention_triton import tuning
from funcgrad._primitives.attention_triton.launch import Tiling, TritonAttention
from funcgrad._primitives.attention_triton.trial import TOLERANCES, Configuration
from funcgrad._primitives.kernel import Operand, Tensors
from funcgrad._torch import listening, opaque
from funcgrad._trees import tree

_MOST_FEATURES = 256
_PLAIN = Tensor, torch.nn.Parameter

_chosen: bool | None = None


def use_triton(enabled: bool) -> AbstractContextManager[object]:
    """Switch attention's Triton kernels on or off, for good or for the length of a `with` block.

    With them off, blocks of ordinary torch operations give the same derivatives and dropout masks, more slowly. They
    start on, unless the environment has `FUNCGRAD_TRITON=0`. The switch holds for all threads, since a backward pass
    runs on the device's own.

    Args:
        enabled: Whether the kernels may run. Where there is no Triton or no NVIDIA GPU, they never do.

    Returns:
        A context that puts the earlier setting back when it ends.

    Raises:
        TypeError: If `enabled` is not a bool.

    >>> from funcgrad import attention
    >>> q = torch.randn(1, 2, 8, 16)
    >>> with use_triton(False):
    ...     output, tangent = torch.func.jvp(lambda q: attention(q, q, q), (q,), (q,))
    >>> tangent.shape
    torch.Size([1, 2, 8, 16])
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled is {enabled!r}. Pass True or False.")
    restore = ExitStack()
    restore.callback(_choose, _chosen)
    _choose(enabled)
    return restore


def _choose(enabled: bool | None) -> None:
    global _chosen
    _chosen = enabled


def is_enabled() -> bool:
    if _chosen is not None:
        return _chosen
    return os.environ.get("FUNCGRAD_TRITON", "1").lower() not in ("0", "false", "off", "no")


@functools.cache
def _has_triton(device: torch.device) -> bool:
    if device.type == "cuda":
        is_suitable = torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        is_suitable = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    return is_suitable and importlib.util.find_spec("triton") is not None


_tilings: dict[tuple[str, Configuration, bool], Tiling] = {}
"""For each stage and configuration, on small inputs and on those that are worth tuning for."""
_failed: set[Configuration] = set()
_reported: set[tuple[torch.device, type]] = set()


def run_stage(stage: str, blocks: BlockAttention, inputs: Tensors, *arguments: Tensors | Operand) -> Tensors | None:
    """The tensors that `blocks` would give for the method called `stage`, or None where the kernels cannot be used."""
    if not _covers(inputs, arguments):
        return None
    configuration = Configuration.of(inputs, blocks.causal)
    if configuration in _failed:
        return None
    if stage != "forward" and arguments[0][1] is None:
        # The blocks leave no log-sum-exp in their cache.
        cache = run_stage("forward", blocks, inputs)
        return cache and run_stage(stage, blocks, inputs, cache, *arguments[1:])

    def run(tiling: Tiling) -> Tensors:
        route = TritonAttention(blocks.scale, blocks.causal, blocks.dropout, tiling)
        return opaque.call(_results, route, stage, inputs, *arguments)

    tunes = tuning.is_worth_tuning(inputs)
    case = stage, configuration, tunes
    # Trials and timings wait for the device, which is forbidden while a CUDA graph is captured.
    if case not in _tilings and inputs[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    try:
        if case not in _tilings:
            with listening.unrecorded():
                proven = tuning.proven(stage, configuration)
                _tilings[case] = tuning.fastest(proven, run, configuration.device) if tunes else next(proven)
        return run(_tilings[case])
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler, its assembler and the C compiler each raise types of their own.
        _give_up(stage, configuration, error)
        return None


def _results(route: TritonAttention, stage: str, *arguments: Tensors | Operand) -> list[Tensor]:
    return tree.tensors(getattr(route, stage)(*arguments))


def _covers(inputs: Tensors, arguments: Tensors) -> bool:
    query, _, value = inputs[:3]
    if not (_has_triton(query.device) and is_enabled()) or query.dtype not in TOLERANCES:
        return False
    if max(query.shape[-1], value.shape[-1]) > _MOST_FEATURES or query.numel() == 0:
        return False
    # Tensor subclasses follow torch's operators, and would not see what a kernel reads or writes.
    tensors = tree.tensors([inputs, *arguments])
    return opaque.is_possible() and all(type(t) in _PLAIN and t.device == query.device for t in tensors)


def _give_up(stage: str, configuration: Configuration, error: Exception) -> None:
    _failed.add(configuration)
    if (cause := (configuration.device, type(error))) in _reported:
        return
    _reported.add(cause)
    reason = str(error).strip().rpartition("\n")[2]
    warn(
        f"The Triton kernel for attention's {stage} failed on {configuration.device}, for {configuration.dtype} heads "
        f"of size {configuration.features}. {type(error).__name__}: {reason}\n"
        "Blocks of torch operations run instead, which is right but slower. To skip the kernels, call "
        "funcgrad.use_triton(False) or set FUNCGRAD_TRITON=0."
    )
