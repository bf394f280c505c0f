"""Elementwise functions whose stock second derivative is missing, wrong or NaN somewhere."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._rules import scope
from funcgrad._rules.registry import rule


@rule(torch.sinc, Tensor.sinc, torch.special.sinc)
def _sinc(input: Tensor, **options: Any) -> Any:
    """Stock curvature at zero is 0 or NaN, not -pi^2 / 3, and it loses digits nearby: use the Taylor series there."""
    if scope.first_order_only() or options or not input.is_floating_point():
        return NotImplemented
    near = input.abs() < 0.1
    square = (math.pi * input.masked_fill(~near, 0)).square()
    series = torch.ones_like(input)
    for n in range(14, 0, -2):
        series = 1 - square * series / (n * (n + 1))
    return torch.where(near, series, input.masked_fill(near, 1).sinc())


@rule(F.mish)
def _mish(input: Tensor, inplace: bool = False) -> Any:
    """Stock curvature is NaN for large inputs."""
    if scope.first_order_only():
        return NotImplemented
    x = input.clone() if inplace else input
    result = x * F.softplus(x).tanh()
    return input.copy_(result) if inplace else result


@rule(F.hardsigmoid)
def _hardsigmoid(input: Tensor, inplace: bool = False) -> Any:
    """It has no second derivative in stock torch."""
    if scope.first_order_only():
        return NotImplemented
    result = F.relu6(input + 3) / 6
    return input.copy_(result) if inplace else result


@rule(F.rrelu)
def _rrelu(input: Tensor, *, lower: float, upper: float, training: bool, inplace: bool) -> Any:
    """It has no vmap rule, even in eval mode, where it draws nothing."""
    return NotImplemented if training else F.leaky_relu(input, (lower + upper) / 2, inplace)


@rule(torch.logaddexp, Tensor.logaddexp)
def _logaddexp(input: Tensor, other: Tensor, **options: Any) -> Any:
    """Stock curvature is NaN where one argument is -inf."""
    if scope.first_order_only() or options or not input.is_floating_point():
        return NotImplemented
    top = torch.maximum(input, other).detach()
    infinite = top.isinf()
    terms = [(x - top).masked_fill(infinite, 0).exp() for x in (input, other)]
    return top + (terms[0] + terms[1]).log()
