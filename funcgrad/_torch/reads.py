"""Tell a dispatch mode when Python reads a tensor without dispatching an operator, as `tolist()` does.

A torch function mode would miss reads in a backward pass and inside `torch.tensor([...])`. So while any thread
has a `ReadObserver` active, these attributes are replaced by wrappers, which pass every call on unchanged.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from funcgrad._errors import LIBRARIES, PACKAGE_DIR
from funcgrad._torch import calls, dispatch_modes, levels, operators
from funcgrad._torch.locks import new_lock

Kind = Literal["values", "array", "address", "grad", "version"]

_EXEMPT: dict[Kind, tuple[str, ...]] = {"address": (PACKAGE_DIR,), "grad": (PACKAGE_DIR,), "version": LIBRARIES}

_lock = new_lock()
_readers: set[int] = set()
_originals: dict[tuple[object, str], object] = {}
"""The attributes that are replaced now. None for one that is inherited."""


class ReadObserver(operators.DispatchMode):
    """A dispatch mode that is also notified of reads, between `start_observing_reads` and `stop_observing_reads`."""

    def start_observing_reads(self) -> None:
        # torch caches these lists for good when it first needs them, and they must not hold the wrappers.
        torch.overrides.get_overridable_functions()
        torch.overrides.get_default_nowrap_functions()
        with _lock:
            _readers.add(id(self))
            for (owner, name), wrapper in _wrappers().items():
                if (owner, name) not in _originals:
                    _originals[owner, name] = vars(owner).get(name)
                    setattr(owner, name, wrapper)

    def stop_observing_reads(self) -> None:
        """Calling it twice is safe."""
        with _lock:
            _readers.discard(id(self))
            if _readers:
                return
            for (owner, name), stock in _originals.items():
                if stock is not None:
                    setattr(owner, name, stock)
                elif name in vars(owner):
                    delattr(owner, name)
            _originals.clear()

    def on_read(self, kind: Kind, tensor: Tensor) -> None:
        raise NotImplementedError


def _report_read(kind: Kind, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        return
    for reader in dispatch_modes.active_dispatch_modes():
        if isinstance(reader, ReadObserver):
            with dispatch_modes.unrecorded(), calls.disable_torch_function(), levels.outside_transforms():
                reader.on_read(kind, levels.physical(tensor))


class _ReportingWrapper:
    """A function or method that reports a read of one argument. It equals the original, so rules still match it."""

    def __init__(self, original: Callable[..., Any], kind: Kind, position: int = 0, keyword: str = "self") -> None:
        functools.update_wrapper(self, original)
        self.original = original
        self.kind = kind
        self.position = position
        self.keyword = keyword

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.original(*args, **kwargs)
        # funcgrad's own code uses an address only to tell tensors apart, and leaves `grad` as it finds it.
        # It and torch use a version only to raise an error.
        if not sys._getframe(1).f_code.co_filename.startswith(_EXEMPT.get(self.kind, ())):
            _report_read(self.kind, args[self.position] if self.position < len(args) else kwargs.get(self.keyword))
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else types.MethodType(self, instance)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.original

    def __hash__(self) -> int:
        return hash(self.original)


def grad_of(tensor: Tensor) -> Tensor | None:
    """`tensor.grad`, read for the user's code, so that the read is reported."""
    _report_read("grad", tensor)
    return tensor.grad


def _wrappers() -> dict[tuple[object, str], object]:
    found: dict[tuple[object, str], object] = {}
    names: dict[Kind, list[str]] = {
        "values": ["tolist", "item", "__bool__", "__int__", "__index__", "__float__", "__complex__", "__repr__"],
        "array": ["numpy"],
        "address": ["data_ptr", "__dlpack__", "__reduce_ex__"],
    }
    for kind, methods in names.items():
        for name in methods:
            found[Tensor, name] = _ReportingWrapper(getattr(Tensor, name), kind)
    for owner in (torch, Tensor):
        found[owner, "tensor_split"] = _ReportingWrapper(owner.tensor_split, "values", 1, "tensor_indices_or_sections")
    grad: Any = Tensor.grad
    found[Tensor, "grad"] = property(
        _ReportingWrapper(grad.__get__, "grad"),
        _ReportingWrapper(grad.__set__, "grad"),
        _ReportingWrapper(grad.__delete__, "grad"),
    )
    version: Any = Tensor._version
    found[Tensor, "_version"] = property(_ReportingWrapper(version.__get__, "version"))
    return found
