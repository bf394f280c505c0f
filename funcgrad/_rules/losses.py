"""Losses whose fused kernels lack a vmap rule, a forward-mode rule for a constant target, or a second derivative."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._rules import scope
from funcgrad._rules.registry import rule
from funcgrad._runtime import autocast
from funcgrad._torch import calls, levels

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


@rule(F.soft_margin_loss)
def _soft_margin_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", **options: Any) -> Any:
    if input.shape != target.shape or not _needs_formula(input, target, reduction, options):
        return NotImplemented
    return _REDUCTIONS[reduction](-F.logsigmoid(input * target))


def _margin_needs_formula(input: Tensor, target: Tensor, reduction: str, options: dict[str, Any]) -> bool:
    """Stock torch words the errors, for targets out of range too."""
    plain = reduction in _REDUCTIONS and all(value is None for value in options.values()) and input.ndim <= 2
    fits = plain and input.numel() > 0 and bool((levels.physical(target) < (1, *input.shape)[-1]).all())
    return fits and not scope.plain_first_order()


@rule(F.multi_margin_loss)
def _multi_margin_loss(
    input: Tensor, target: Tensor, *, p: int, margin: float, weight: Tensor | None, reduction: str, **options: Any
) -> Any:
    if p not in (1, 2) or not _margin_needs_formula(input, target, reduction, options):
        return NotImplemented
    scores, chosen = torch.atleast_2d(input), target.reshape(-1, 1)
    is_other = torch.arange(scores.shape[1], device=scores.device) != chosen
    losses = ((margin - scores.gather(1, chosen) + scores).relu() ** p * is_other).mean(1)
    losses = losses if weight is None else losses * weight[chosen[:, 0]]
    return _REDUCTIONS[reduction](losses.view(target.shape))


@rule(F.multilabel_margin_loss)
def _multilabel_margin_loss(input: Tensor, target: Tensor, *, reduction: str, **options: Any) -> Any:
    if input.numel() != target.numel() or not _margin_needs_formula(input, target, reduction, options):
        return NotImplemented
    input, target = torch.atleast_1d(input, target)
    # A row of targets ends at its first negative entry.
    listed, chosen = (target < 0).cumsum(-1) == 0, target.clamp(min=0)
    is_other = torch.zeros_like(target).scatter_add(-1, chosen, listed.long()) == 0
    gaps = (1 - input.gather(-1, chosen).unsqueeze(-1) + input.unsqueeze(-2)).relu()
    return _REDUCTIONS[reduction]((gaps * (listed.unsqueeze(-1) & is_other.unsqueeze(-2))).sum(-2).mean(-1))


@rule(calls.cross_entropy)
def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Any = None,
    reduction: int = 1,
    ignore_index: int = -100,
    smoothing: float = 0,
) -> Any:
    """Under vmap or jvp, stock torch makes several more passes over the logits, and label smoothing may raise."""
    axis = min(1, input.ndim - 1)
    fits = target.dtype == torch.int64 and target.shape == input.shape[:axis] + input.shape[axis + 1 :] and axis >= 0
    fits = fits and 0 <= smoothing <= 1 and (weight is None or weight.shape == input.shape[axis : axis + 1])
    if not (fits and target.numel() and (levels.is_batched(target) or "jvp" in levels.transforms())):
        return NotImplemented
    if autocast.is_on(input.device) and input.element_size() < 4:
        input = input.float()
    scores, counted = input.log_softmax(axis), target != ignore_index
    if reduction == 1 and weight is None and not smoothing and input.is_cpu and levels.physical(counted).all():
        return -scores.gather(axis, target.unsqueeze(axis)).mean()
    labels = target * counted
    gains = scores.gather(axis, labels.unsqueeze(axis)).squeeze(axis)
    if weight is not None:
        gains, scores = gains * weight[labels], scores * weight.view(-1, *[1] * (input.ndim - 1 - axis))
    gains = torch.where(counted, gains.lerp(scores.mean(axis), smoothing) if smoothing else gains, 0)
    if reduction == 0:
        return -gains
    # Half precision could hold neither the sum nor the count.
    total = -gains.sum(dtype=torch.promote_types(gains.dtype, torch.float32))
    count = 1 if reduction == 2 else (counted if weight is None else weight[labels] * counted).sum(dtype=total.dtype)
    return (total / count).to(gains.dtype)
