"""Launch the kernels in place of a `curvature` method, once they have agreed with it on a small input."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcgrad._primitives import triton_use
from funcgrad._primitives.kernel import Operand, Tensors
from funcgrad._primitives.second_order_op import SecondOrderOp
from funcgrad._torch import dispatch_modes, opaque, operators

_BLOCK = 1024

Launch = Callable[..., list[Tensor]]
"""(x, the cache beyond the output, g, dg, dx) -> [result]"""
Curvature = Callable[..., Tensors]


def normalise_curvature(x: Tensor, statistics: Tensors, *linear: Operand) -> list[Tensor]:
    width = x.shape[-1]
    block = min(_BLOCK, 1 << (width - 1).bit_length())
    return _launch("normalise_curvature", x.numel() // width, [x, *statistics, *linear], width, block)


def gelu_curvature(x: Tensor, statistics: Tensors, *linear: Operand) -> list[Tensor]:
    return _launch("gelu_curvature", math.ceil(x.numel() / _BLOCK), [x, *linear], x.numel(), _BLOCK)


def _launch(name: str, programs: int, tensors: Tensors, size: int, block: int) -> list[Tensor]:
    from funcgrad._primitives.row_triton import kernels

    operands = [None if t is None else operators.materialised(t).contiguous() for t in tensors]
    result = torch.empty_like(tensors[0], memory_format=torch.contiguous_format)
    with torch.cuda.device_of(result):
        getattr(kernels, name)[(programs,)](*operands, result, size, BLOCK=block, enable_fp_fusion=True)
    return [result]


_verdicts: dict[tuple[object, ...], bool] = {}
"""For each kernel, device, dtype and width, and with or without dg."""


def fused_by(launch: Launch) -> Callable[[Curvature], Curvature]:
    """For the `curvature` of a function of one tensor. The method itself runs wherever the kernel cannot."""

    def decorate(method: Curvature) -> Curvature:
        @functools.wraps(method)
        def run(smooth: SecondOrderOp, inputs: Tensors, cache: Tensors, g: Tensor, dg: Operand, *rest: Any) -> Tensors:
            x, dx = inputs[0], rest[0][0]
            arguments = x, cache[1:], g, dg, dx
            if x.numel() and triton_use.can_run_on(*arguments):
                case = launch, x.device, x.dtype, _trial_width(x.shape[-1:].numel()), dg is None
                if case not in _verdicts and triton_use.can_synchronise(x.device):
                    _verdicts[case] = _passes_trial(smooth, method, *case)
                if _verdicts.get(case):
                    return opaque.call(launch, *arguments)
            return method(smooth, inputs, cache, g, dg, *rest)

        return run

    return decorate


def _trial_width(width: int) -> int:
    """A small one for which the same code is compiled."""
    return width if width <= 2 * _BLOCK else _BLOCK + width % _BLOCK + 16


def _passes_trial(
    smooth: SecondOrderOp,
    method: Curvature,
    launch: Launch,
    device: torch.device,
    dtype: torch.dtype,
    width: int,
    lacks_dg: bool,
) -> bool:
    """Whether the kernel compiles, and agrees with the method in float64 on the CPU. If not, it warns."""
    try:
        with dispatch_modes.unrecorded():
            drawn = torch.randn(4, 5, width, generator=torch.Generator().manual_seed(0), dtype=dtype, device="cpu")
            x, g, dg, dx = drawn.double()
            [expected] = method(smooth, [x], smooth.forward([x]), g, None if lacks_dg else dg, [dx], [True])
            x, g, dg, dx = (t.to(device) for t in drawn)
            [found] = launch(x, smooth.forward([x])[1:], g, None if lacks_dg else dg, dx)
            # Over a width of one or two, a normalisation's curvature is zero or next to it.
            triton_use.require_close(found, expected, expected.norm().clamp(min=1), dtype, "torch's operations")
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Triton's compiler, its assembler and the C compiler each raise types of their own.
        triton_use.report(f"{launch.__name__} failed on {device}, for {dtype}", device, failure)
        return False
    return True
