"""Average pooling, whose stock kernel for contiguous images on a CPU takes one number at a time.

With AVX-512, where convolutions are quick, this takes about a quarter off `hvp` on the benchmarks' `cnn`.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._primitives.pooling import MeanOfBlocks
from funcgrad._rules.operands import Result, is_plain_float_tensor, physical_size
from funcgrad._rules.registry import rule
from funcgrad._torch import levels

# With fewer entries, the kernel saves less time than calling it costs.
FEWEST_ENTRIES = 1 << 17


@rule(F.avg_pool2d)
def _avg_pool2d(
    input: Tensor,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    *more: object,
    **named: object,
) -> Result:
    """Only the usual case: blocks of 2 x 2 that tile the image."""
    if not (levels.depth() and is_plain_float_tensor(input) and input.is_cpu) or physical_size(input) < FEWEST_ENTRIES:
        return NotImplemented
    options = dict(zip(("padding", "ceil_mode", "count_include_pad", "divisor_override"), more)) | named
    is_plain = options.get("padding", 0) in (0, (0, 0), [0, 0]) and options.get("divisor_override") is None
    is_halving = all(size in (2, (2, 2), [2, 2]) for size in (kernel_size, stride or kernel_size))
    if not (is_plain and is_halving) or input.ndim not in (3, 4) or input.shape[-2] % 2 or input.shape[-1] % 2:
        return NotImplemented
    if input.dtype not in (torch.float32, torch.float64) or not levels.physical(input).is_contiguous():
        return NotImplemented
    return MeanOfBlocks()(input)[0]
