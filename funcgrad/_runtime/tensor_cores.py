"""Matrix products in the precision that the model ran in, with float32 sums.

Tensor cores multiply half-precision matrices about 13 times as fast as float32 ones. The product of two such numbers is
exact in float32, so widening them first gains nothing. The same goes for float32 numbers that were rounded to TF32.
"""

import functools
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from funcgrad._runtime import devices
from funcgrad._torch import dispatch_modes

_HALF_SPEEDUP = 13
_TF32_SPEEDUP = 7
# Each bfloat16 part takes 8 significant bits.
_BFLOAT16_PARTS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}


def is_half(tensor: Tensor) -> bool:
    """Whether the tensor is in half precision, on a device that can multiply it with float32 sums."""
    return not tensor.is_cpu and tensor.element_size() == 2 and _has_float32_sums(tensor.device, tensor.dtype)


@functools.cache
def _has_float32_sums(device: torch.device, dtype: torch.dtype) -> bool:
    """`out_dtype` depends on the backend, the chip and the version of torch, so it is tried."""
    try:
        with dispatch_modes.unrecorded():
            matrices = torch.empty(1, 8, 8, dtype=dtype, device=device)
            torch.bmm(matrices, matrices, torch.float32)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return True


def is_tf32(tensor: Tensor) -> bool:
    """Whether the user has let matrix products round this float32 tensor to a shorter format."""
    return tensor.dtype == torch.float32 and _significant_bits(tensor) < 24


def _significant_bits(tensor: Tensor) -> int:
    return round(-math.log2(devices.matmul_rounding(tensor.dtype, tensor.device)))


def speedup(tensor: Tensor) -> int:
    """About how many times as fast its products are as full float32 ones. The figures are those of an H100."""
    if is_half(tensor):
        return _HALF_SPEEDUP
    return _TF32_SPEEDUP if is_tf32(tensor) else 1


def as_operand(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor as `product` takes it, for a result of this dtype."""
    return tensor if dtype == torch.float32 and is_half(tensor) else tensor.to(dtype)


def rounded(tensor: Tensor) -> Tensor:
    """The values that a matrix product keeps. Every kernel then multiplies the same numbers, however it rounds."""
    if not is_tf32(tensor):
        return tensor
    last_kept = 1 << (24 - _significant_bits(tensor))
    return (tensor.view(torch.int32) + last_kept // 2).bitwise_and_(-last_kept).view(torch.float32)


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for two matrices or two stacks of them, in float32 if either `is_half`."""
    if not (is_half(left) or is_half(right)):
        return left @ right
    if left.dtype == right.dtype:
        return _half_product(left, right)
    if not _has_float32_sums(left.device, torch.bfloat16):
        return left.float() @ right.float()
    # Pairs of parts whose product is below float32's rounding are left out.
    rights = bfloat16_parts(right)
    pairs = [(part, other) for i, part in enumerate(bfloat16_parts(left)) for other in rights[: 3 - i]]
    return functools.reduce(Tensor.add_, (_half_product(*pair) for pair in pairs))


def write_product(out: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    """Put the `product` of two stacks in `out`, or add it."""
    if add:
        out.add_(product(left, right))
    elif left.dtype == right.dtype and is_half(left) and out.is_contiguous():
        torch.bmm(left, right, torch.float32, out=out)
    else:
        out.copy_(product(left, right))


def _half_product(left: Tensor, right: Tensor) -> Tensor:
    multiply = torch.mm if left.ndim == 2 else torch.bmm
    return multiply(left, right, torch.float32)


def bfloat16_parts(values: Tensor, most: int = 3) -> list[Tensor]:
    """Tensors that add up to `values`, the largest first. Unlike float16, they have float32's range."""
    count = min(most, _BFLOAT16_PARTS[values.dtype])
    parts = [values.bfloat16()]
    for _ in range(count - 2):
        values = values - parts[-1]
        parts.append(values.bfloat16())
    if count > 1:
        parts.append(stored_like(parts[-1], torch.sub, values, parts[-1]))
    return parts


def stored_like(like: Tensor, operation: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """One kernel that computes in the operands' widest dtype and rounds as it writes. A recording takes no `out`."""
    if like.element_size() > 2 or dispatch_modes.has_dispatch_mode():
        return operation(*operands).to(like.dtype)
    return operation(*operands, out=torch.empty_like(like))


def as_bfloat16_terms(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """The same sum of outer products, `left.mT @ right`, in four times the terms. Each vector keeps 16 bits.

    That holds the square of a bfloat16 number exactly.
    """
    lefts = bfloat16_parts(left, 2)
    rights = bfloat16_parts(right, 2)
    pairs = list(itertools.product(lefts, rights))
    return torch.cat([part for part, _ in pairs], -2), torch.cat([part for _, part in pairs], -2)


def unrounded_product(short: Tensor, wide: Tensor) -> Tensor:
    """`product`, where `short` is already `rounded` and `wide` must keep all its digits, also under TF32.

    The setting belongs to the whole process, so it is not switched off. `wide` is cut into parts that TF32 holds.
    """
    if not is_tf32(short):
        return product(short, wide)
    parts = []
    for _ in range(round(24 / _significant_bits(short)) - 1):
        parts.append(rounded(wide))
        wide = wide - parts[-1]
    return functools.reduce(Tensor.add_, (short @ part for part in (*parts, wide)))


def truncation_bound(device: torch.device, terms: int) -> float:
    """By what fraction at most a sum of this many squares comes out too small on tensor cores.

    They add a few products at a time to a float32 sum, and may cut off its last digit where other kernels round it.
    """
    return torch.finfo(torch.float32).eps * terms / 8 if device.type in ("cuda", "xpu") else 0.0
