"""Let a step that was saved on one kind of device run on another.

An accelerator's kernels take operands that the CPU's refuse: half precision with float32 statistics or sums. They also
keep other things for their backward pass.
"""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from funcgrad._programs import steps
from funcgrad._programs.operands import Argument, instances_in, mapped_call
from funcgrad._torch import operators
from funcgrad._torch.replaying import Operator

_HALF = (torch.float16, torch.bfloat16)
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")


@functools.cache
def operation(name: str) -> steps.Operation:
    """The operation that a file names, in a form that every device can run."""
    found = steps.operation(name)
    if not name.startswith("aten."):
        return found
    func = operators.find(name)
    facts = operators.facts(func)
    if facts.short in _FORMULAS:
        return replace(found, call=_FORMULAS[facts.short])
    if facts.is_view or facts.is_pointwise:
        return found
    if facts.short in _PRODUCTS and name.endswith(".dtype"):
        return replace(found, call=functools.partial(_product_with_float32_sums, func))
    return replace(found, call=functools.partial(_retry_in_float32, func, found.call))


def _widened(value: Argument) -> Argument:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _HALF else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALF else value


def _product_with_float32_sums(func: Argument, *args: Argument, **kwargs: Argument) -> Tensor:
    """The product of two half-precision numbers is exact in float32, so widening first gives the same."""
    *operands, dtype = args
    if operands[0].device.type not in ("cpu", "mps"):
        return func(*args, **kwargs)
    return func.overloadpacket.default(*map(_widened, operands), **kwargs).to(dtype)


def _retry_in_float32(func: Operator, call: Operator, /, *args: Argument, **kwargs: Argument) -> Argument:
    try:
        return call(*args, **kwargs)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        dtypes = [t.dtype for t in instances_in(args, Tensor) if t.is_floating_point()]
        named = list(instances_in([*args, *kwargs.values()], torch.dtype))
        if not any(dtype in _HALF for dtype in dtypes + named):
            raise
    wide_args, wide_kwargs = mapped_call(_widened, args, kwargs)
    results = call(*wide_args, **wide_kwargs)
    first = (named or dtypes)[0]
    if isinstance(results, Tensor):
        return results.to(first)
    # The backward pass of a layer gives the gradient of its input, and then those of its parameters.
    weight = dict(zip(operators.argument_names(func), args)).get("weight")
    wanted = [first, *[first if weight is None else weight.dtype] * len(results)]
    return [None if result is None else result.to(dtype) for result, dtype in zip(results, wanted)]


def _log_sigmoid_backward(cotangent: Tensor, input: Tensor, buffer: Tensor) -> Tensor:
    """Only the CPU fills the buffer."""
    return cotangent * torch.sigmoid(-input)


def _rms_norm_backward(
    cotangent: Tensor, input: Tensor, shape: list[int], rstd: Tensor, weight: Tensor | None, wanted: list[bool]
) -> tuple[Tensor, Tensor | None]:
    """With u = x rstd and h = g w, the gradient of x is rstd (h - u mean(u h)), and that of w the sum of g u."""
    axes = list(range(-len(shape), 0))
    rstd = rstd.reshape(*input.shape[: -len(shape)], *[1] * len(shape))
    normalised, wide = input * rstd, _widened(cotangent)
    scaled = wide if weight is None else wide * weight
    grad_input = rstd * (scaled - normalised * (normalised * scaled).mean(axes, keepdim=True))
    grad_weight = (wide * normalised).sum_to_size(shape).to(weight.dtype) if weight is not None and wanted[1] else None
    return grad_input.to(input.dtype), grad_weight


_FORMULAS: dict[str, Operator] = {
    "log_sigmoid_backward": _log_sigmoid_backward,
    "_fused_rms_norm_backward": _rms_norm_backward,
}
