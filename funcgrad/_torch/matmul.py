"""oneDNN's float32 matrix product, where it measures faster than torch's default. On some AMD chips it is twice so."""

import functools
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._torch import levels
from funcgrad._torch.probe import optional

_linear = optional("torch:ops.mkldnn._linear_pointwise")

_SMALLEST_PRODUCT = 1 << 23
_CLEAR_WIN = 1.3


def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` on plain tensors for which `is_faster` holds."""
    return _linear(input, weight, None if bias is None else bias.contiguous(), "none", [], "")


def is_faster(multiplications: int, *operands: Tensor) -> bool:
    """Whether to use `linear`. Never under `use_deterministic_algorithms`, as the answer comes from a timing."""
    return (
        multiplications >= _SMALLEST_PRODUCT
        and all(
            t.dtype == torch.float32 and t.device.type == "cpu" and type(t) in (Tensor, torch.nn.Parameter)
            for t in operands
        )
        and _linear is not None
        and bool(torch.backends.mkldnn.enabled)
        and not (torch.is_autocast_enabled("cpu") or torch.are_deterministic_algorithms_enabled())
        and _wins(torch.get_num_threads())
    )


@functools.cache
def _wins(threads: int) -> bool:
    def seconds(product: Callable[..., Tensor]) -> float:
        start = time.perf_counter()
        product(x, weight, None)
        return time.perf_counter() - start

    with levels.outside_transforms(), torch.no_grad():
        x, weight = (torch.ones(rows, 384, dtype=torch.float32, device="cpu") for rows in (256, 384))
        ours, stock = map(min, zip(*[(seconds(linear), seconds(F.linear)) for _ in range(5)]))
    return stock > _CLEAR_WIN * ours
