"""The torch function mode for runs of the reference on copies: in a wider dtype, and with constants held fixed."""

from collections.abc import Callable, Container, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcgrad._torch import calls, levels
from funcgrad._trees import tree
from funcgrad._trees.tree import PyTree

_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)
_RANDOM_OPS = {"rand", "randn", "rand_like", "randn_like", "normal_", "uniform_", "exponential_"}
_DETACH_OPS = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]
_TO_PYTHON_OPS = (Tensor.item, Tensor.__float__)


class DetachedValues:
    """The values that the first of several runs detached.

    Later runs reuse them, since a derivative treats them as constants.
    """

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
        # An unchanged tensor is returned itself, so that an in-place write to it still takes effect.
        return value if first.shape != value.shape or first.equal(value) else first.clone()


class ReferenceMode(TorchFunctionMode):
    """Applies the dtype and the constants, and substitutes the tensors that could not be swapped on their holders."""

    def __init__(
        self,
        stand_ins: dict[int, Tensor],
        own_dtype: torch.dtype,
        dtype: torch.dtype | None,
        first_run: DetachedValues | None,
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

    def __torch_function__(
        self,
        func: Callable[..., PyTree],
        classes: Sequence[type],
        args: tuple[PyTree, ...] = (),
        kwargs: dict[str, PyTree] | None = None,
    ) -> PyTree:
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
        if calls.writes(func) or not _is_dense_float(result):
            return result
        if func is torch.nn.functional.embedding and (padding := kwargs.get("padding_idx")) is not None:
            is_padding = (args[0] == padding % len(args[1])).unsqueeze(-1)
            return result + is_padding * (self.first_run.constant(result) - result).detach()
        is_constant = func in _DETACH_OPS or not (torch.is_grad_enabled() or any(result is arg for arg in args))
        return self.first_run.constant(result) if is_constant else result

    def constant_operands(
        self, func: Callable[..., PyTree], args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
    ) -> list[Tensor]:
        """The operands that enter the graph or Python without a gradient, however they were detached."""
        if func in _TO_PYTHON_OPS:
            return list(filter(_is_dense_float, args))
        values = [*args, *kwargs.values()]
        tensors = [
            t for value in values for t in (value if type(value) in (list, tuple) else [value]) if _is_dense_float(t)
        ]
        if not any(t.requires_grad for t in tensors):
            return []
        target = args[0] if args and calls.writes(func) else None
        return [t for t in tensors if not (t.requires_grad or t is target or id(t) in self.never_shifted)]

    def call(self, func: Callable[..., PyTree], args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> PyTree:
        if self.dtype is None:
            return func(*args, **kwargs)
        if calls.name_of(func) in _RANDOM_OPS:
            # The numbers drawn depend on the dtype.
            narrow_args, narrow_kwargs = _cast_arguments((args, kwargs), (self.dtype,), self.own_dtype)
            drawn = func(*narrow_args, **narrow_kwargs)
            return args[0].copy_(drawn) if calls.writes(func) else drawn.to(self.dtype)
        if func in _CASTS:
            return args[0].to(self.dtype)
        narrow = (torch.float32, torch.float16, torch.bfloat16)
        args, kwargs = _cast_arguments((args, kwargs), narrow, self.dtype)
        result = func(*args, **kwargs)
        return _cast_arguments(result, narrow, self.dtype) if isinstance(result, Tensor) else result


def _is_dense_float(value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    return value.layout == torch.strided and not value.is_nested and value.is_floating_point()


def _cast_arguments(values: PyTree, kinds: tuple[torch.dtype, ...], dtype: torch.dtype) -> PyTree:
    """Cast the tensors of dtypes `kinds` to `dtype`, and replace those dtypes where they are arguments."""
    if type(values) in (list, tuple):
        return type(values)(_cast_arguments(value, kinds, dtype) for value in values)
    if type(values) is dict:
        return {key: _cast_arguments(value, kinds, dtype) for key, value in values.items()}
    if isinstance(values, Tensor):
        return values.to(dtype) if values.dtype in kinds else values
    return dtype if isinstance(values, torch.dtype) and values in kinds else values
