"""Autocast's settings: keep them for a replay, or keep them out of funcgrad's own arithmetic."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch


def is_on(device: torch.device) -> bool:
    kind = _kind_with_autocast(device)
    return kind is not None and torch.is_autocast_enabled(kind)


@functools.cache
def _kind_with_autocast(device: torch.device) -> str | None:
    """Cached, since many rules call this and torch's query takes longer than a small operation."""
    return device.type if torch.amp.is_autocast_available(device.type) else None


def dtypes_used(params: Iterable[torch.Tensor], device: torch.device) -> list[torch.dtype]:
    """Those of the parameters, and the one that autocast casts them to."""
    dtypes = [p.dtype for p in params if p.is_floating_point() or p.is_complex()]
    if is_on(device):
        dtypes.append(torch.get_autocast_dtype(device.type))
    return dtypes


def cast_for_matmul(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as a matrix product takes it under the present settings. Autocast leaves float64 alone."""
    if not is_on(tensor.device) or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    return tensor.to(torch.get_autocast_dtype(tensor.device.type))


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if is_on(device) else nullcontext()


@contextmanager
def without_cast_cache() -> Iterator[None]:
    """Autocast keeps its first cast of each parameter for later calls. In here it neither keeps nor uses one."""
    before = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def context_factory(devices: Iterable[torch.device]) -> Callable[[], AbstractContextManager[object]]:
    """A factory of contexts with the present settings.

    Their cache is off, as a cached cast belongs to another graph.
    """
    settings = [
        (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        for kind in {"cpu", *(device.type for device in devices)}
        if torch.amp.is_autocast_available(kind)
    ]
    return functools.partial(_entered, settings)


def _entered(settings: list[tuple[str, torch.dtype, bool]]) -> ExitStack:
    with ExitStack() as stack:
        for setting in settings:
            stack.enter_context(torch.autocast(*setting, cache_enabled=False))
        return stack.pop_all()
