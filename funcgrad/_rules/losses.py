"""Losses whose fused kernels lack a vmap rule, a forward-mode rule for a constant target, or a second derivative."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._primitives.cross_entropy import CrossEntropy
from funcgrad._rules import scope
from funcgrad._rules.autocast import autocast_as
from funcgrad._rules.operands import Result, count_temporaries, in_forward_mode, is_plain_float_tensor, physical_size
from funcgrad._rules.registry import rule
from funcgrad._runtime import autocast
from funcgrad._runtime.devices import wide_dtype
from funcgrad._torch import calls, levels

_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda losses: losses,
    "mean": torch.mean,
    "sum": torch.sum,
}


def _has_usual_options(reduction: str, options: dict[str, object]) -> bool:
    return reduction in _REDUCTIONS and all(value is None for value in options.values())


def _needs_formula(input: Tensor, target: Tensor, reduction: str, options: dict[str, object]) -> bool:
    return _has_usual_options(reduction, options) and input.dtype == target.dtype and in_forward_mode()


@rule(F.mse_loss)
@autocast_as("mse_loss")
def _mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", **options: object) -> Result:
    if not _needs_formula(input, target, reduction, options):
        return NotImplemented
    return _REDUCTIONS[reduction]((input - target).square())


@rule(F.huber_loss)
@autocast_as("huber_loss")
def _huber_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", delta: float = 1.0, **options: object
) -> Result:
    if delta <= 0 or not _needs_formula(input, target, reduction, options):
        return NotImplemented
    difference = input - target
    size = difference.abs()
    losses = torch.where(size < delta, 0.5 * difference.square(), delta * (size - 0.5 * delta))
    return _REDUCTIONS[reduction](losses)


@rule(F.soft_margin_loss)
@autocast_as("soft_margin_loss")
def _soft_margin_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", **options: object) -> Result:
    if input.shape != target.shape or not _needs_formula(input, target, reduction, options):
        return NotImplemented
    return _REDUCTIONS[reduction](-F.logsigmoid(input * target))


def _margin_needs_formula(input: Tensor, target: Tensor, reduction: str, options: dict[str, object]) -> bool:
    """Invalid arguments, including targets out of range, are left to stock torch's errors."""
    if scope.plain_first_order() or not _has_usual_options(reduction, options) or input.ndim > 2 or not input.numel():
        return False
    classes = input.shape[-1] if input.ndim else 1
    return bool((levels.physical(target) < classes).all())


@rule(F.multi_margin_loss)
@autocast_as("multi_margin_loss")
def _multi_margin_loss(
    input: Tensor, target: Tensor, *, p: int, margin: float, weight: Tensor | None, reduction: str, **options: object
) -> Result:
    if p not in (1, 2) or not _margin_needs_formula(input, target, reduction, options):
        return NotImplemented
    scores = torch.atleast_2d(input)
    chosen = target.reshape(-1, 1)
    is_other = torch.arange(scores.shape[1], device=scores.device) != chosen
    losses = ((margin - scores.gather(1, chosen) + scores).relu() ** p * is_other).mean(1)
    if weight is not None:
        losses = losses * weight[chosen[:, 0]]
    return _REDUCTIONS[reduction](losses.view(target.shape))


@rule(F.multilabel_margin_loss)
@autocast_as("multilabel_margin_loss")
def _multilabel_margin_loss(input: Tensor, target: Tensor, *, reduction: str, **options: object) -> Result:
    if input.numel() != target.numel() or not _margin_needs_formula(input, target, reduction, options):
        return NotImplemented
    input, target = torch.atleast_1d(input, target)
    # A row of targets ends at its first negative entry.
    listed = (target < 0).cumsum(-1) == 0
    chosen = target.clamp(min=0)
    is_other = torch.zeros_like(target).scatter_add(-1, chosen, listed.long()) == 0
    gaps = (1 - input.gather(-1, chosen).unsqueeze(-1) + input.unsqueeze(-2)).relu()
    count_temporaries(gaps, 2)
    is_pair = listed.unsqueeze(-1) & is_other.unsqueeze(-2)
    return _REDUCTIONS[reduction]((gaps * is_pair).sum(-2).mean(-1))


# How torch's kernels number the reductions.
_NONE, _MEAN, _SUM = range(3)
# With fewer logits, the passes that the kernel saves cost less than its call. In forward mode it always pays:
# stock torch multiplies by a symbolic zero there, and works out the shape of that product in Python.
FEWEST_LOGITS = 1 << 17


@rule(calls.cross_entropy)
def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0,
) -> Result:
    """Under vmap or jvp, stock torch makes several more passes over the logits, and label smoothing may raise."""
    if not (levels.is_batched(target) or in_forward_mode()) or not _are_class_labels(input, target, weight):
        return NotImplemented
    if not 0 <= label_smoothing <= 1:
        return NotImplemented
    dtype = wide_dtype(input.dtype) if autocast.is_on(input.device) else input.dtype
    is_counted = target != ignore_index
    # Looking at the values is free only on the CPU.
    counts_all = input.is_cpu and bool(levels.physical(is_counted).all())
    labels = target if counts_all else target * is_counted
    losses = _label_losses(input, labels, weight, label_smoothing, dtype)
    if not counts_all:
        losses = torch.where(is_counted, losses, 0)
    if reduction == _NONE:
        return losses
    if reduction == _MEAN and counts_all and weight is None:
        return losses.mean()
    # Half precision could hold neither the sum nor the count.
    wide = wide_dtype(losses.dtype)
    total = losses.sum(dtype=wide)
    if reduction == _MEAN:
        label_weights = is_counted if weight is None else _weights_of(labels, weight) * is_counted
        total = total / label_weights.sum(dtype=wide)
    return total.to(losses.dtype)


def _are_class_labels(input: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    if input.ndim == 0 or target.dtype != torch.int64 or not target.numel():
        return False
    axis = min(1, input.ndim - 1)
    fits = target.shape == input.shape[:axis] + input.shape[axis + 1 :]
    return fits and (weight is None or weight.shape == (input.shape[axis],))


def _weights_of(labels: Tensor, weight: Tensor) -> Tensor:
    """An index without axes would be read as a number, which vmap cannot do."""
    return weight[labels[None]][0]


def _label_losses(
    logits: Tensor, labels: Tensor, weight: Tensor | None, smoothing: float, dtype: torch.dtype
) -> Tensor:
    """The loss for each label, before any is ignored, computed in this dtype or a wider one."""
    axis = min(1, logits.ndim - 1)
    is_worth_it = is_plain_float_tensor(logits) and (physical_size(logits) >= FEWEST_LOGITS or in_forward_mode())
    if is_worth_it and not smoothing and axis == logits.ndim - 1 and scope.known_order() <= 2:
        # float16 has too little range for probabilities, and a CPU copies operands of mixed dtypes anyway.
        if logits.dtype == torch.float16 or logits.is_cpu:
            logits = logits.to(dtype)
        count_temporaries(logits, 2)
        losses = CrossEntropy()(logits, labels.unsqueeze(-1)).squeeze(-1).to(dtype)
        return losses if weight is None else losses * _weights_of(labels, weight)
    scores = logits.to(dtype).log_softmax(axis)
    count_temporaries(scores, 2)
    log_likelihoods = scores.gather(axis, labels.unsqueeze(axis)).squeeze(axis)
    if weight is not None:
        log_likelihoods = log_likelihoods * _weights_of(labels, weight)
    if smoothing:
        if weight is not None:
            scores = scores * weight.view(-1, *[1] * (logits.ndim - 1 - axis))
        log_likelihoods = log_likelihoods.lerp(scores.mean(axis), smoothing)
    return -log_likelihoods
