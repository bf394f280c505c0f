"""Regression losses, whose fused backward has no forward-mode rule for a constant target."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._rules.registry import rule
from funcgrad._torch import levels

_REDUCTIONS: dict[str, Any] = {"none": lambda losses: losses, "mean": torch.mean, "sum": torch.sum}


def _needs_formula(input: Tensor, target: Tensor, reduction: str, options: dict[str, Any]) -> bool:
    plain = reduction in _REDUCTIONS and all(value is None for value in options.values())
    return plain and input.dtype == target.dtype and "jvp" in levels.transforms()


@rule(F.mse_loss)
def _mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", **options: Any) -> Any:
    if not _needs_formula(input, target, reduction, options):
        return NotImplemented
    return _REDUCTIONS[reduction]((input - target).square())


@rule(F.huber_loss)
def _huber_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", delta: float = 1.0, **options: Any) -> Any:
    if delta <= 0 or not _needs_formula(input, target, reduction, options):
        return NotImplemented
    size = (difference := input - target).abs()
    return _REDUCTIONS[reduction](torch.where(size < delta, 0.5 * difference.square(), delta * (size - 0.5 * delta)))
