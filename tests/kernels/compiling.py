"""Compile the kernels for chips that are not here: `python -m tests.kernels.compiling` does so for every size.

A driver that only names its chip takes the place of CUDA's, so the code is that which a real launch would compile.
"""

import contextlib
import itertools
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from funcgrad._primitives import triton_use
from funcgrad._primitives.attention_triton import selection, self_test
from funcgrad._primitives.attention_triton.launch import StageLaunch

SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}
"""The most that one program may have, by compute capability."""
STAGES = "forward", "pullback", "pushforward", "curvature"


class AbsentChip:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return f"sm_{self.capability}"

    def get_current_stream(self, device):
        return 0


@contextlib.contextmanager
def compiling_for(capability):
    """Gives a list, to which each launch adds its compiled kernel instead of running it."""
    compiled = []

    def on_grid(kernel, grid):
        return lambda *args, **kwargs: compiled.append(kernel.warmup(*args, grid=grid, **kwargs))

    with (
        mock.patch.object(type(triton.runtime.driver), "active", AbsentChip(capability)),
        mock.patch.object(triton.JITFunction, "__getitem__", on_grid),
    ):
        yield compiled


def configuration(stage, dtype, features, with_everything):
    """Causal, and perhaps with an additive mask and dropout, which take the most memory."""
    q = torch.empty(16, features, dtype=dtype)
    mask, seeds = (q[:, :16], torch.empty(16, 1, dtype=torch.int32)) if with_everything else (None, None)
    return self_test.Configuration.of(stage, [q, q, q, mask, seeds, seeds], causal=True, is_tuned=False)


def first_that_fits(case, capability):
    """The tiling that a first use on this chip would take, and its kernels."""
    arguments = triton_use.on_device(self_test.example_arguments(case), case)
    for tiling in selection.candidates(case):
        with compiling_for(capability) as kernels:
            StageLaunch(case.stage, tiling)(*arguments)
        if all(kernel.metadata.shared <= SHARED_MEMORY[capability] for kernel in kernels):
            return tiling, kernels
    raise AssertionError(f"No tiling fits on sm_{capability}, for {case!r}")


if __name__ == "__main__":
    sizes = itertools.product([torch.bfloat16, torch.float16, torch.float32], [64, 80, 256], [False, True])
    for size, stage, capability in itertools.product(sizes, STAGES, SHARED_MEMORY):
        tiling, kernels = first_that_fits(configuration(stage, *size), capability)
        print(*size, stage, f"sm_{capability}", tiling, [kernel.metadata.shared for kernel in kernels], flush=True)
