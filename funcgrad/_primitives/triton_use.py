"""When a Triton kernel runs: the user's switch, the tensors that it can take, and the self-test that it must pass."""

import functools
import importlib.util
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Protocol

import optree
import torch
from torch import Tensor

from funcgrad._errors import warn
from funcgrad._torch import dispatch_modes, opaque
from funcgrad._trees import tree

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
"""The dtypes that the kernels take, and the relative error that a self-test allows."""

_PLAIN = Tensor, torch.nn.Parameter

Launch = Callable[..., Sequence[Tensor]]
"""Runs kernels on its arguments, and returns their results."""


class Configuration(Protocol):
    """What a kernel is compiled for. It is hashable, and its `str` names the kernel in a warning."""

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...


_chosen: bool | None = None
_launches: dict[Configuration, Launch | None] = {}
"""The launch that has passed its self-test, or None after a failure."""
_reported: set[tuple[torch.device, type]] = set()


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
    return _has_triton(like.device) and is_enabled() and like.dtype in _TOLERANCES


def can_run_on(first: Tensor, *others: tree.PyTree) -> bool:
    """Whether a kernel may read these tensors, and compute in the dtype of the first."""
    if not is_available(first) or not first.numel():
        return False
    # Tensor subclasses intercept torch's operators, and would not see what a kernel reads or writes.
    tensors = tree.tensors([first, *others])
    return opaque.is_possible() and all(type(t) in _PLAIN and t.device == first.device for t in tensors)


def run(
    configuration: Configuration, tested_launch: Callable[[], Launch], *arguments: tree.PyTree
) -> Sequence[Tensor] | None:
    """The kernel's results, or None if torch operations have to compute them.

    `tested_launch` runs on the first use of a configuration, and calls `self_test`. If it raises, or the kernel later
    does, that configuration is not tried again.
    """
    try:
        if configuration not in _launches and _can_synchronise(configuration.device):
            with dispatch_modes.unrecorded():
                _launches[configuration] = tested_launch()
        launch = _launches.get(configuration)
        return None if launch is None else opaque.call(launch, *arguments)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler, its assembler and the C compiler each raise types of their own.
        _launches[configuration] = None
        _report(configuration, error)
        return None


def self_test(
    launch: Launch, configuration: Configuration, arguments: tree.PyTree, expected: Sequence[Tensor], may_be_zero: bool
) -> None:
    """Raise unless the launch gives the expected results. Those and the arguments are in float64, on the CPU.

    Each error is relative to its own result. If a result `may_be_zero`, all are relative to the largest, or to one.
    """
    found = launch(*on_device(arguments, configuration))
    sizes = [result.norm().item() for result in expected]
    if may_be_zero:
        sizes = [max(1, *sizes)] * len(sizes)
    for ours, reference, size in zip(found, expected, sizes, strict=True):
        error = (ours.cpu().double() - reference).norm().item() / size
        if not error < _TOLERANCES[configuration.dtype]:
            raise ArithmeticError(f"It differs from torch's operations by {error:.1e} on a test input.")


def on_device(arguments: tree.PyTree, configuration: Configuration) -> tree.PyTree:
    """The arguments of a self-test as the kernel takes them: float64 becomes the configuration's dtype."""

    def move(value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        return value.to(configuration.device, configuration.dtype if value.dtype == torch.float64 else value.dtype)

    return optree.tree_map(move, arguments)


def _can_synchronise(device: torch.device) -> bool:
    """Whether the host may synchronise, as self-tests and autotuning do. It may not during CUDA graph capture."""
    return not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def _report(configuration: Configuration, error: Exception) -> None:
    """Warn once for each device and kind of error, since one cause tends to stop all kernels."""
    if (cause := (configuration.device, type(error))) in _reported:
        return
    _reported.add(cause)
    reason = str(error).strip().rpartition("\n")[2]
    warn(
        f"The Triton kernel for {configuration} failed on {configuration.device}, in {configuration.dtype}. "
        f"{type(error).__name__}: {reason}\n"
        "Torch operations run instead, which is right but slower. To skip the kernels, call "
        "funcgrad.use_triton(False) or set FUNCGRAD_TRITON=0."
    )
