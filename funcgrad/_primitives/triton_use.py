"""What all Triton kernels share: the user's switch, the tensors that they can take, and the warning if one fails."""

import functools
import importlib.util
import os
from contextlib import AbstractContextManager, ExitStack

import torch
from torch import Tensor

from funcgrad._errors import warn
from funcgrad._torch import opaque
from funcgrad._trees import tree

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
"""The dtypes that the kernels take, and the relative error that a self-test allows."""

_PLAIN = Tensor, torch.nn.Parameter

_chosen: bool | None = None


def use_triton(enabled: bool) -> AbstractContextManager[object]:
    """Switch funcgrad's Triton kernels on or off, permanently or for the duration of a `with` block.

    With them off, ordinary torch operations give the same derivatives and dropout masks, more slowly. They
    start on, unless the environment has `FUNCGRAD_TRITON=0`. The switch holds for all threads, since a backward pass
    runs on the device's own thread.

    Args:
        enabled: Whether the kernels may run. Where there is no Triton or no NVIDIA GPU, they never do.

    Returns:
        A context that puts the earlier setting back when it ends.

    Raises:
        TypeError: If `enabled` is not a bool.

    >>> from funcgrad import attention
    >>> q = torch.randn(1, 2, 8, 16)
    >>> with use_triton(False):
    ...     output, tangent = torch.func.jvp(lambda q: attention(q, q, q), (q,), (q,))
    >>> tangent.shape
    torch.Size([1, 2, 8, 16])
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled is {enabled!r}. Pass True or False.")
    restore = ExitStack()
    restore.callback(_choose, _chosen)
    _choose(enabled)
    return restore


def _choose(enabled: bool | None) -> None:
    global _chosen
    _chosen = enabled


def is_enabled() -> bool:
    if _chosen is not None:
        return _chosen
    return os.environ.get("FUNCGRAD_TRITON", "1").lower() not in ("0", "false", "off", "no")


@functools.cache
def _has_triton(device: torch.device) -> bool:
    if device.type == "cuda":
        is_suitable = torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        is_suitable = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    return is_suitable and importlib.util.find_spec("triton") is not None


def is_available(like: Tensor) -> bool:
    """Whether there are kernels for this device and dtype, and they are switched on."""
    return _has_triton(like.device) and is_enabled() and like.dtype in TOLERANCES


def can_run_on(first: Tensor, *others: tree.PyTree) -> bool:
    """Whether a kernel may read these tensors, and compute in the dtype of the first."""
    if not is_available(first):
        return False
    # Tensor subclasses intercept torch's operators, and would not see what a kernel reads or writes.
    tensors = tree.tensors([first, *others])
    return opaque.is_possible() and all(type(t) in _PLAIN and t.device == first.device for t in tensors)


def require_close(found: Tensor, expected: Tensor, scale: Tensor, dtype: torch.dtype, reference: str) -> None:
    """Raise unless a kernel's result in `dtype` matches the float64 one on the CPU, relative to `scale`."""
    error = ((found.cpu().double() - expected).norm() / scale).item()
    if not error < TOLERANCES[dtype]:
        raise ArithmeticError(f"It differs from {reference} by {error:.1e} on a trial input.")


def can_synchronise(device: torch.device) -> bool:
    """Whether the host may synchronise, as self-tests and autotuning do. It may not during CUDA graph capture."""
    return not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


_reported: set[tuple[torch.device, type]] = set()


def report(failure: str, device: torch.device, error: Exception) -> None:
    """Warn once for each device and kind of error, since one cause tends to stop all kernels."""
    if (cause := (device, type(error))) in _reported:
        return
    _reported.add(cause)
    reason = str(error).strip().rpartition("\n")[2]
    warn(
        f"The Triton kernel for {failure}. {type(error).__name__}: {reason}\n"
        "Torch operations run instead, which is right but slower. To skip the kernels, call "
        "funcgrad.use_triton(False) or set FUNCGRAD_TRITON=0."
    )
