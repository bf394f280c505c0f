"""What a device's arithmetic can do."""

from typing import Any

import torch

# TF32 keeps 11 significant bits of each operand, and bfloat16 keeps 8.
_REDUCED_ROUNDOFF = {"tf32": 2.0**-11, "bf16": 2.0**-8}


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
    roundoff = torch.finfo(dtype).eps / 2
    if dtype not in (torch.float32, torch.complex64):
        return roundoff
    return max([roundoff, *(_REDUCED_ROUNDOFF.get(name, 0.0) for name in _float32_formats(device))])


def _float32_formats(device: torch.device) -> list[str]:
    """The format that each of the device's libraries may use for float32 operands."""
    # Torch makes these attributes at run time.
    backends: Any = torch.backends
    libraries = []
    if device.type == "cuda":
        libraries.append(backends.cuda.matmul)
        if backends.cudnn.enabled:
            libraries += [backends.cudnn.conv, backends.cudnn.rnn]
    elif device.type in ("cpu", "xpu"):
        libraries += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    return [library.fp32_precision for library in libraries]
