"""Draw the same dropout mask however a derivative is computed.

The order of the draws differs. Plain dropout on the CPU follows memory order, and under a transform it follows index
order. CUDA has a fused kernel, which `vmap(randomness="same")` replaces by `bernoulli_`. A replay, a fallback or a
chunk of one vector would then see another mask than the first pass did. So the plain kernel draws a shared mask.
"""

import torch
from torch import Tensor

from funcgrad._rules import scope
from funcgrad._rules.operands import Result, is_plain_float_tensor
from funcgrad._rules.registry import built_in, rule
from funcgrad._torch import levels


@rule(torch.dropout)
def _dropout(input: Tensor, p: float, train: bool) -> Result:
    if not (train and 0 < p < 1 and levels.depth() and is_plain_float_tensor(input)):
        return NotImplemented
    randomness = levels.vmap_randomness()
    if randomness <= {"same"}:
        with levels.outside_transforms():
            scaled_mask = torch.dropout(torch.ones_like(levels.first_sample(input)), p, train)
        return built_in(torch.mul, input, scaled_mask)
    if scope.is_within(scope.CHECKPOINT) and not input.is_cpu:
        # Each sample has its own mask, and a replay may come under one more vmap. `rand` draws alike under any.
        is_kept = torch.rand(input.shape, dtype=torch.float32, device=input.device) >= p
        return input * is_kept / (1 - p)
    return NotImplemented
