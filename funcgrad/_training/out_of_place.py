"""Run the in-place update code of `torch.optim` out of place, so that every transform can follow it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcgrad._runtime.devices import widest_float
from funcgrad._torch import calls, dispatch_modes, levels
from funcgrad._trees import tree

Number = Tensor | float


def _is_transformed(tensor: Tensor) -> bool:
    """Whether it may have a derivative, vary over a `vmap`, or change between the replays of a recorded program."""
    return (
        levels.is_wrapped(tensor)
        or tensor.requires_grad
        or levels.has_dual_level()
        or dispatch_modes.has_dispatch_mode()
    )


def _add(input: Tensor, other: Number, *, alpha: Number = 1) -> Tensor:
    return input + alpha * other if isinstance(alpha, Tensor) else input.add(other, alpha=alpha)


def _addcmul(input: Tensor, first: Tensor, second: Tensor, *, value: Number = 1) -> Tensor:
    return input + value * first * second if isinstance(value, Tensor) else input.addcmul(first, second, value=value)


def _addcdiv(input: Tensor, first: Tensor, second: Tensor, *, value: Number = 1) -> Tensor:
    return input + value * first / second if isinstance(value, Tensor) else input.addcdiv(first, second, value=value)


def _lerp(input: Tensor, end: Tensor, weight: Number) -> Tensor:
    return input + weight * (end - input) if isinstance(weight, Tensor) else input.lerp(end, weight)


def _sqrt(input: Tensor) -> Tensor:
    """With the derivative zero at zero.

    A second moment is zero only where the gradients are, so its root divides a zero and that derivative does not count.
    """
    if not _is_transformed(input):
        return input.sqrt()
    is_zero = input == 0
    return input.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)


def _item(input: Tensor) -> Number:
    """A tensor that stands in for a Python float has its precision."""
    return input.to(widest_float(input.device)) if _is_transformed(input) else input.item()


_FORMULAS: dict[str, Callable[..., Number]] = {
    # Torch takes `alpha` and `value` as Python numbers, which have no derivative.
    "add": _add,
    "addcmul": _addcmul,
    "addcdiv": _addcdiv,
    "lerp": _lerp,
    "sqrt": _sqrt,
    "item": _item,
    "copy": lambda input, source: source,
    # SGD starts its momentum from a detached gradient, only to keep it out of the user's graph.
    "detach": lambda input: input,
}


class OutOfPlace(TorchFunctionMode):
    """The code works on handles. An in-place operation gives its handle a new value, and writes to no memory."""

    def __init__(self) -> None:
        super().__init__()
        self.settings: set[int] = set()
        self.values: dict[int, Tensor] = {}
        """By the `id` of their handles."""
        self.grads: dict[int, Tensor] = {}
        self.handles: list[Tensor] = []
        """They are kept, so that no `id` is used twice."""

    def handle(self, value: Tensor, grad: Tensor | None = None) -> Tensor:
        """A new one, since the caller may pass one tensor in two places."""
        handle = self.assign(value.detach(), value)
        if grad is not None:
            self.grads[id(handle)] = self.handle(grad)
        return handle

    def setting(self, value: Tensor) -> Tensor:
        """The handle of a hyperparameter."""
        handle = self.handle(value.reshape(()))
        self.settings.add(id(handle))
        return handle

    def assign(self, handle: Tensor, value: Tensor) -> Tensor:
        self.handles.append(handle)
        self.values[id(handle)] = value
        return handle

    def value(self, handle: Tensor) -> Tensor:
        return self.values.get(id(handle), handle)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        classes: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        name = calls.name_of(func)
        if func == Tensor.grad.__get__:  # type: ignore[union-attr]
            return self.grads.get(id(args[0]))
        # The code skips a term whose setting is zero, but that term has a derivative in the setting.
        if name in ("ne", "gt") and id(args[0]) in self.settings:
            return True
        kwargs = dict(kwargs or {})
        target = kwargs.pop("out", None)
        if calls.writes(func):
            target = args[0]
            name = name.removesuffix("_")
            func = getattr(Tensor, name, func)
        args, kwargs = tree.substitute_arguments(args, kwargs, self.values)
        result = _FORMULAS.get(name, func)(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        if target is not None:
            return self.assign(target, result.to(target))
        # Torch rejects an `alpha` that requires grad before any mode sees the call.
        return self.handle(result) if result.requires_grad and not result.ndim else result
