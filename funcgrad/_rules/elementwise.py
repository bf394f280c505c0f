"""Elementwise functions whose stock derivatives are missing, wrong, NaN or costly somewhere."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._primitives import triton_use
from funcgrad._primitives.activations import Gelu, Silu
from funcgrad._rules import scope
from funcgrad._rules.autocast import autocast_as
from funcgrad._rules.operands import Result, count_temporaries, in_forward_mode, is_plain_float_tensor, physical_size
from funcgrad._rules.registry import rule
from funcgrad._torch import levels


@rule(torch.sinc, Tensor.sinc, torch.special.sinc)
def _sinc(input: Tensor, **out: Tensor | None) -> Result:
    """Stock curvature at zero is 0 or NaN, not -pi^2 / 3, and it loses digits nearby: use the Taylor series there."""
    if scope.first_order_only() or out or not input.is_floating_point():
        return NotImplemented
    near = input.abs() < 0.1
    square = (math.pi * input.masked_fill(~near, 0)).square()
    series = torch.ones_like(input)
    for n in range(14, 0, -2):
        series = 1 - square * series / (n * (n + 1))
    return torch.where(near, series, input.masked_fill(near, 1).sinc())


@rule(torch.special.i1)
def _bessel_i1(input: Tensor, **out: Tensor | None) -> Result:
    """Its stock slope divides by x and is a constant at zero, which loses the third derivative there."""
    if scope.first_order_only() or out or not input.is_floating_point():
        return NotImplemented
    near = input.abs() < 0.5
    half = input.masked_fill(~near, 0) / 2
    series = torch.ones_like(input)
    for k in range(8, 0, -1):
        series = 1 + half.square() * series / (k * (k + 1))
    return torch.where(near, half * series, torch.special.i1(input.masked_fill(near, 1)))


@rule(F.mish)
@autocast_as("mish")
def _mish(input: Tensor, inplace: bool = False) -> Result:
    """Stock curvature is NaN for large inputs."""
    if scope.first_order_only():
        return NotImplemented
    x = input.clone() if inplace else input
    result = x * F.softplus(x).tanh()
    return input.copy_(result) if inplace else result


@rule(F.silu)
def _silu(input: Tensor, inplace: bool = False) -> Result:
    """Forward mode can differentiate its stock backward only with `create_graph`, which doubles the model's memory."""
    if not (in_forward_mode() and is_plain_float_tensor(input)) or scope.known_order() > 2:
        return NotImplemented
    if inplace:
        return input.copy_(Silu()(input.clone()))
    return Silu()(input)


# An estimate, not timed on a GPU, of the size below which the saved passes cost less than the rule's overhead.
FEWEST_FOR_GELU = 1 << 22


@rule(F.gelu)
def _gelu(input: Tensor, approximate: str = "none", **out: Tensor | None) -> Result:
    """Stock curvature makes eleven passes over a transformer's widest tensors, some of them in float32."""
    if approximate != "none" or out or not is_plain_float_tensor(input):
        return NotImplemented
    if input.is_cpu and not triton_use.is_available(input):
        return NotImplemented
    if physical_size(input) < FEWEST_FOR_GELU or scope.known_order() != 2 or not in_forward_mode():
        return NotImplemented
    return Gelu()(input)


@rule(F.hardsigmoid)
def _hardsigmoid(input: Tensor, inplace: bool = False) -> Result:
    """It has no second derivative in stock torch."""
    if scope.first_order_only():
        return NotImplemented
    result = F.relu6(input + 3) / 6
    return input.copy_(result) if inplace else result


@rule(F.rrelu)
def _rrelu(input: Tensor, *, lower: float, upper: float, training: bool, inplace: bool) -> Result:
    """It has no vmap rule, even in eval mode, where it draws nothing."""
    return NotImplemented if training else F.leaky_relu(input, (lower + upper) / 2, inplace)


@rule(torch.prelu, Tensor.prelu)
def _prelu(input: Tensor, weight: Tensor) -> Result:
    """The vmap rule of its backward takes the axis of one vmap for that of another."""
    if not levels.depth() or weight.dtype != input.dtype or weight.ndim > 1:
        return NotImplemented
    if weight.numel() == 1:
        slope = weight.reshape(())
    elif weight.shape == input.shape[1:2]:
        slope = weight.view(-1, *[1] * (input.ndim - 2))
    else:
        return NotImplemented
    count_temporaries(input)
    return input * torch.where(input > 0, 1, slope)


@rule(torch.logaddexp, Tensor.logaddexp)
@autocast_as("logaddexp")
def _logaddexp(input: Tensor, other: Tensor, **out: Tensor | None) -> Result:
    """Stock curvature is NaN where one argument is -inf."""
    if scope.first_order_only() or out or not input.is_floating_point():
        return NotImplemented
    top = torch.maximum(input, other).detach()
    infinite = top.isinf()
    first = (input - top).masked_fill(infinite, 0).exp()
    second = (other - top).masked_fill(infinite, 0).exp()
    return top + (first + second).log()


@rule(
    torch.pow, Tensor.pow, Tensor.__pow__, Tensor.__rpow__, torch.float_power, Tensor.float_power, takes_function=True
)
def _complex_power(func: Callable[..., Tensor], /, input: object, exponent: object, **out: Tensor | None) -> Result:
    """Forward mode drops the imaginary part of the slope along a real operand of a complex power."""
    if out or not (_is_complex(input) or _is_complex(exponent)) or not in_forward_mode():
        return NotImplemented
    dtype = torch.result_type(input, exponent)  # type: ignore[call-overload]
    return func(*[operand.to(dtype) if isinstance(operand, Tensor) else operand for operand in (input, exponent)])


def _is_complex(operand: object) -> bool:
    return operand.is_complex() if isinstance(operand, Tensor) else isinstance(operand, complex)
