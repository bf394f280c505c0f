"""Launch the kernels in place of a `curvature` method, once they have agreed with it on a small input."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from funcgrad._primitives import triton_use
from funcgrad._primitives.kernel import Operand, Tensors
from funcgrad._primitives.second_order_op import SecondOrderOp
from funcgrad._primitives.triton_use import Launch
from funcgrad._torch import operators

_BLOCK = 1024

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


class Configuration(NamedTuple):
    launch: Launch
    """(x, the cache beyond the output, g, dg, dx) -> [result]"""
    device: torch.device
    dtype: torch.dtype
    width: int
    """That of the input, or a smaller one for which the same code is compiled."""
    has_dg: bool

    def __str__(self) -> str:
        return self.launch.__name__


def fused_by(launch: Launch) -> Callable[[Curvature], Curvature]:
    """For the `curvature` of a function of one tensor. The method itself runs wherever the kernel cannot."""

    def decorate(method: Curvature) -> Curvature:
        @functools.wraps(method)
        def curvature(
            op: SecondOrderOp,
            inputs: Tensors,
            cache: Tensors,
            g: Tensor,
            dg: Tensor | None,
            tangents: Tensors,
            wanted: Sequence[bool],
        ) -> Tensors:
            x = inputs[0]
            arguments = x, cache[1:], g, dg, tangents[0]
            results = None
            if triton_use.can_run_on(*arguments):
                configuration = Configuration(launch, x.device, x.dtype, _test_width(x), dg is not None)
                results = triton_use.run(configuration, lambda: _tested_launch(configuration, op, method), *arguments)
            return results or method(op, inputs, cache, g, dg, tangents, wanted)

        return curvature

    return decorate


def _test_width(x: Tensor) -> int:
    width = x.shape[-1:].numel()
    return width if width <= 2 * _BLOCK else _BLOCK + width % _BLOCK + 16


def _tested_launch(configuration: Configuration, op: SecondOrderOp, method: Curvature) -> Launch:
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randn(4, 5, configuration.width, generator=generator, dtype=configuration.dtype, device="cpu")
    x, g, dg, dx = drawn.double()
    tangent_of_g = dg if configuration.has_dg else None
    cache = op.forward([x])
    expected = method(op, [x], cache, g, tangent_of_g, [dx], [True])
    arguments = x, [statistic.float() for statistic in cache[1:]], g, tangent_of_g, dx
    # Over a width of one or two, a normalisation's curvature is zero or next to it.
    triton_use.self_test(configuration.launch, configuration, arguments, expected, may_be_zero=True)
    return configuration.launch
