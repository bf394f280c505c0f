"""oneDNN's float32 matrix product, on the chips where it is faster than torch's default.

The default is MKL's, which leaves AVX-512 unused on AMD's chips, so oneDNN runs about twice as fast there. The choice
follows from the chip and from no timing, so that results repeat on one machine.
"""

import functools
import platform
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._torch import levels
from funcgrad._torch.probe import optional

_linear = optional("torch:ops.mkldnn._linear_pointwise")

_SMALLEST_PRODUCT = 1 << 23
FEWEST_ROWS = 128
"""A product is not cut into blocks with fewer rows, which would be slow."""


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, by oneDNN where that is faster. Its kernel has no derivative and no vmap rule."""
    operands = [t for t in (input, weight, bias) if t is not None]
    if not is_faster(input.numel() * len(weight), *operands) or levels.depth() or _needs_graph(operands):
        return F.linear(input, weight, bias)
    return _linear(input, weight, None if bias is None else bias.contiguous(), "none", [], "")


def add_own_row_products(out: Tensor, rows: Tensor, scale: float = 1.0) -> None:
    """Add `rows @ rows.T` to the lower triangle of `out`. What lies above the diagonal may or may not get its part."""
    if len(rows) < 2 * FEWEST_ROWS or not rows.is_cpu:
        out.add_(linear(rows, rows), alpha=scale)
        return
    rows = rows.contiguous()
    half = len(rows) // 2
    out[half:, :half].add_(linear(rows[half:], rows[:half]), alpha=scale)
    add_own_row_products(out[:half, :half], rows[:half], scale)
    add_own_row_products(out[half:, half:], rows[half:], scale)


def is_faster(multiplications: int, *operands: Tensor) -> bool:
    """Whether oneDNN wins here. `torch.backends.mkldnn.enabled = False` and deterministic algorithms rule it out."""
    if multiplications < _SMALLEST_PRODUCT or _linear is None or not all(map(_is_plain_float32, operands)):
        return False
    if torch.is_autocast_enabled("cpu") or torch.are_deterministic_algorithms_enabled():
        return False
    return bool(torch.backends.mkldnn.enabled) and _wins(torch.backends.cpu.get_cpu_capability())


def _needs_graph(operands: list[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(t.requires_grad for t in operands)


def _is_plain_float32(tensor: Tensor) -> bool:
    """Not a sharded model's weight: oneDNN would copy it, and the heap keep the memory of those copies."""
    if tensor.dtype != torch.float32 or tensor.device.type != "cpu":
        return False
    return type(levels.physical(tensor)) in (Tensor, torch.nn.Parameter)


@functools.cache
def _wins(instruction_set: str) -> bool:
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and instruction_set == "AVX512" and "AuthenticAMD" in _processor()


def _processor() -> str:
    """A text that names the chip's vendor, on Linux and Windows."""
    try:
        with Path("/proc/cpuinfo").open() as file:
            return file.read(1024)
    except OSError:
        return platform.processor()
