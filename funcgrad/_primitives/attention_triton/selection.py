"""Whether attention's kernels run, and with which tiling: the fastest of a few that fit and pass their self-test."""

import itertools
from collections.abc import Callable, Iterator

import torch

from funcgrad._primitives import triton_use
from funcgrad._primitives.attention_blocks import BlockAttention
from funcgrad._primitives.attention_triton.launch import StageLaunch, Tiling
from funcgrad._primitives.attention_triton.self_test import Configuration, run_self_test
from funcgrad._primitives.kernel import Operand, Tensors

_MOST_FEATURES = 256
_TILINGS_TO_TIME = 3
_REPEATS = 4
_SCORES_WORTH_TUNING = 1 << 27
"""With fewer, a kernel takes about as long as its launch, which is then what a timing would measure."""

# By the bytes in a head's features. benchmarks/attention_tiles.py times these and others.
_FAST = {
    128: [(64, 32, 4, 3), (128, 32, 8, 3), (64, 64, 4, 2)],
    256: [(64, 32, 4, 2), (64, 16, 4, 2), (32, 32, 4, 2)],
    512: [(32, 32, 4, 1), (32, 16, 4, 1)],
    1024: [],
}
_SMALL = [(32, 16, 4, 1), (16, 16, 4, 1)]
"""For chips that have too little shared memory for those."""


def run_stage(stage: str, blocks: BlockAttention, inputs: Tensors, *arguments: Tensors | Operand) -> Tensors | None:
    """The tensors that `blocks` would give for the method called `stage`, or None where the kernels cannot be used."""
    query, _, value = inputs[:3]
    if max(query.shape[-1], value.shape[-1]) > _MOST_FEATURES or not triton_use.can_run_on(query, inputs, *arguments):
        return None
    if stage != "forward" and arguments[0][1] is None:
        # The blockwise implementation does not cache the log-sum-exp.
        cache = run_stage("forward", blocks, inputs)
        return cache and run_stage(stage, blocks, inputs, cache, *arguments[1:])
    configuration = Configuration.of(stage, inputs, blocks.causal, _is_worth_tuning(inputs))

    def time_of(launch: StageLaunch) -> float:
        return milliseconds(lambda: launch(blocks, inputs, *arguments), query.device)

    def tested_launch() -> StageLaunch:
        launches = (StageLaunch(stage, tiling) for tiling in _tested_tilings(configuration))
        if not configuration.is_tuned:
            return next(launches)
        return min(itertools.islice(launches, _TILINGS_TO_TIME), key=time_of)

    return triton_use.run(configuration, tested_launch, blocks, inputs, *arguments)


def candidates(configuration: Configuration) -> list[Tiling]:
    """The tilings to try, the most promising first."""
    size = max(configuration.features, configuration.value_features) * configuration.dtype.itemsize
    fast = next(tilings for most, tilings in _FAST.items() if size <= most)
    return [Tiling(*tiling) for tiling in dict.fromkeys(fast + _SMALL)]


def _is_worth_tuning(inputs: Tensors) -> bool:
    """Tilings round differently, so there is no autotuning when deterministic algorithms are requested."""
    query, key = inputs[:2]
    is_large = query.shape[:-1].numel() * key.shape[-2] >= _SCORES_WORTH_TUNING
    return is_large and query.is_cuda and not torch.are_deterministic_algorithms_enabled()


def _tested_tilings(configuration: Configuration) -> Iterator[Tiling]:
    """Each candidate that fits on the device, after its self-test. Raises if none fits, or one is wrong."""
    from triton.runtime.errors import OutOfResources

    *preferred, smallest = candidates(configuration)
    for tiling in preferred:
        try:
            run_self_test(configuration, tiling)
        except OutOfResources:
            continue
        yield tiling
    run_self_test(configuration, smallest)
    yield smallest


def milliseconds(call: Callable[[], object], device: torch.device) -> float:
    """The device's time for one call, after a first that may compile."""
    stream = torch.cuda.current_stream(device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    call()
    start.record(stream)
    for _ in range(_REPEATS):
        call()
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end) / _REPEATS
