"""What a device's arithmetic can do."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

# TF32 keeps 11 significant bits of each operand, and bfloat16 keeps 8.
_REDUCED_ROUNDOFF = {"tf32": 2.0**-11, "bf16": 2.0**-8}


class _Library(Protocol):
    """The settings of one library of kernels, in `torch.backends`."""

    fp32_precision: str


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """That in which values of this dtype are summed: float32 or better."""
    return torch.promote_types(dtype, torch.float32)


def widest_float(device: torch.device) -> torch.dtype:
    """float64, or float32 on a device that has none, such as Apple's."""
    if device.type in ("cpu", "cuda"):
        return torch.float64
    if device.type == "xpu":
        return torch.float64 if torch.xpu.get_device_properties(device).has_fp64 else torch.float32
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return torch.float32
    return torch.float64


def rounding(dtype: torch.dtype, device: torch.device) -> float:
    """The unit roundoff of matrix products and convolutions under the present settings.

    It is half of `torch.finfo(dtype).eps`, unless torch may compute float32 products in a shorter format. cuDNN does
    so by default. Autocast is not counted: pass the dtype that it casts to.
    """
    return _rounding(dtype, _libraries(device))


def matmul_rounding(dtype: torch.dtype, device: torch.device) -> float:
    """Like `rounding`, for matrix products alone."""
    return _rounding(dtype, _libraries(device)[:1])


def _rounding(dtype: torch.dtype, libraries: list[_Library]) -> float:
    roundoff = torch.finfo(dtype).eps / 2
    if dtype not in (torch.float32, torch.complex64):
        return roundoff
    return max([roundoff, *(_REDUCED_ROUNDOFF.get(library.fp32_precision, 0.0) for library in libraries)])


def _libraries(device: torch.device) -> list[_Library]:
    """The settings of those that may shorten float32 operands on this device. That for matrix products is first."""
    # Torch makes these attributes at run time.
    backends: Any = torch.backends
    if device.type == "cuda" and backends.cudnn.enabled:
        return [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    if device.type == "cuda":
        return [backends.cuda.matmul]
    if device.type in ("cpu", "xpu"):
        return [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    return []


def upload(values: Sequence[object], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A small tensor on the device. `torch.tensor(device=)` would wait for all the work that has been launched."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=device.type == "cuda")
