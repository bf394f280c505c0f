"""The torch function mode for runs of the reference on copies: in a wider dtype, and with constants held fixed."""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcgrad._torch import calls, levels
from funcgrad._trees import tree
from funcgrad._trees.tree import PyTree

_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)
_DRAWS = {"rand", "randn", "rand_like", "randn_like", "normal_", "uniform_", "exponential_"}
_STOPS = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]
_READS = (Tensor.item, Tensor.__float__)


class FirstRun:
    """What the first of several runs cut off from autograd. Later runs get the same values, as a derivative assumes."""

    def __init__(self) -> None:
        self.constants: list[Tensor] = []
        self.position = 0
        self.has_hooks = False
        """Whether the forward pass registers a gradient hook."""

    def constant(self, value: Tensor) -> Tensor:
        if self.position == len(self.constants):
            self.constants.append(value.detach().clone())
        first = self.constants[self.position]
        self.position += 1
        # One that is the same stays itself, so that a write through it still arrives.
        return value if first.shape != value.shape or first.equal(value) else first.clone()


class Adjustments(TorchFunctionMode):
    """It also puts in the stand-ins that could not be swapped where they are held."""

    def __init__(
        self,
        stand_ins: dict[int, Tensor],
        own_dtype: torch.dtype,
        dtype: torch.dtype | None,
        first_run: FirstRun | None,
        never_shifted: Container[int],
    ) -> None:
        """`never_shifted` has the `id`s of tensors that are the same in every run, and so need no record."""
        super().__init__()
        self.stand_ins = stand_ins
        self.own_dtype = own_dtype
        self.dtype = dtype
        self.first_run = first_run
        self.never_shifted = never_shifted
        if first_run is not None:
            first_run.position = 0

    def __torch_function__(self, func: Any, kinds: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        args, kwargs = tree.substitute_arguments(args, kwargs or {}, self.stand_ins)
        # Autograd cannot save a tensor that was made in inference mode.
        copies = {id(t): t.clone() for t in (*args, *kwargs.values()) if isinstance(t, Tensor) and t.is_inference()}
        args, kwargs = tree.substitute_arguments(args, kwargs, copies)
        if self.first_run is None or levels.depth() or not levels.is_forward_grad_enabled():
            return self.call(func, args, kwargs)
        self.first_run.has_hooks |= func is Tensor.register_hook
        constants = {id(t): self.first_run.constant(t) for t in self.constant_operands(func, args, kwargs)}
        args, kwargs = tree.substitute_arguments(args, kwargs, constants)
        result = self.call(func, args, kwargs)
        if calls.writes(func) or not _is_real(result):
            return result
        if func is torch.nn.functional.embedding and (padding := kwargs.get("padding_idx")) is not None:
            is_padding = (args[0] == padding % len(args[1])).unsqueeze(-1)
            return result + is_padding * (self.first_run.constant(result) - result).detach()
        is_constant = func in _STOPS or not (torch.is_grad_enabled() or any(result is arg for arg in args))
        return self.first_run.constant(result) if is_constant else result

    def constant_operands(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """Those that enter the graph or Python here without a gradient, however they were cut off."""
        if func in _READS:
            return list(filter(_is_real, args))
        values = [*args, *kwargs.values()]
        tensors = [t for value in values for t in (value if type(value) in (list, tuple) else [value]) if _is_real(t)]
        if not any(t.requires_grad for t in tensors):
            return []
        target = args[0] if args and calls.writes(func) else None
        return [t for t in tensors if not (t.requires_grad or t is target or id(t) in self.never_shifted)]

    def call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.dtype is None:
            return func(*args, **kwargs)
        if calls.name_of(func) in _DRAWS:
            # The numbers drawn depend on the dtype.
            narrow_args, narrow_kwargs = _retyped((args, kwargs), (self.dtype,), self.own_dtype)
            drawn = func(*narrow_args, **narrow_kwargs)
            return args[0].copy_(drawn) if calls.writes(func) else drawn.to(self.dtype)
        if func in _CASTS:
            return args[0].to(self.dtype)
        narrow = (torch.float32, torch.float16, torch.bfloat16)
        args, kwargs = _retyped((args, kwargs), narrow, self.dtype)
        result = func(*args, **kwargs)
        return _retyped(result, narrow, self.dtype) if isinstance(result, Tensor) else result


def _is_real(value: object) -> bool:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested
    return is_dense and value.is_floating_point()  # type: ignore[attr-defined]


def _retyped(values: PyTree, kinds: tuple[torch.dtype, ...], dtype: torch.dtype) -> PyTree:
    """Arguments in which tensors and dtypes of these kinds have become another."""
    if type(values) in (list, tuple):
        return type(values)(_retyped(value, kinds, dtype) for value in values)
    if type(values) is dict:
        return {key: _retyped(value, kinds, dtype) for key, value in values.items()}
    if isinstance(values, Tensor):
        return values.to(dtype) if values.dtype in kinds else values
    return dtype if isinstance(values, torch.dtype) and values in kinds else values
