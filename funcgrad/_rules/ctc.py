"""`ctc_loss` has no second derivative, and reads its lengths as numbers. Here it is the forward recursion."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._rules import scope
from funcgrad._rules.autocast import autocast_as
from funcgrad._rules.operands import Result, count_temporaries
from funcgrad._rules.registry import rule
from funcgrad._runtime.devices import wide_dtype
from funcgrad._torch import levels

# Stands for the logarithm of zero, at which derivatives would be NaN.
_LOG_ZERO = -1e30
# Autograd keeps about this many tensors of the size of `alpha` for each step.
_KEPT_PER_STEP = 7


def _within(values: Tensor, highest: int) -> bool:
    plain = levels.physical(values)
    return bool(((plain >= 0) & (plain <= highest)).all())


@rule(F.ctc_loss)
@autocast_as("ctc_loss.Tensor")
def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Result:
    if scope.plain_first_order() or reduction not in ("none", "mean", "sum"):
        return NotImplemented
    scores = log_probs if log_probs.ndim == 3 else log_probs[:, None]
    steps = torch.as_tensor(input_lengths, device=scores.device).reshape(-1).long()
    lengths = torch.as_tensor(target_lengths, device=scores.device).reshape(-1).long()
    fits = len(steps) == len(lengths) == scores.shape[1] and 0 <= blank < scores.shape[2]
    if not (fits and scores.numel() and _within(steps, len(scores)) and _within(lengths, targets.shape[-1])):
        return NotImplemented

    labels = _padded_labels(targets.to(steps), lengths, blank)
    wide_scores = scores.to(wide_dtype(scores.dtype))
    losses = -_log_likelihood(wide_scores, labels, steps, lengths, blank)
    # The stock gradient also holds that of the total probability, which is constant after a log_softmax.
    is_live = torch.arange(len(scores), device=steps.device)[:, None] < steps
    total = (scores.exp().sum(2) * is_live).sum(0)
    losses = losses + (total - total.detach())
    is_impossible = losses > -_LOG_ZERO / 2
    losses = losses.masked_fill(is_impossible, 0.0 if zero_infinity else torch.inf)

    if reduction == "mean":
        return (losses / lengths.clamp(min=1)).mean()
    if reduction == "sum":
        return losses.sum()
    return losses if log_probs.ndim == 3 else losses[0]


def _padded_labels(targets: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """One row for each sequence, filled up with blanks. The targets may come as rows, or all in one vector."""
    places = torch.arange(int(levels.physical(lengths).max()), device=lengths.device)
    if targets.ndim == 1:
        starts = lengths.cumsum(0) - lengths
        last = max(len(targets) - 1, 0)
        targets = targets[(starts[:, None] + places).clamp(max=last)]
    return torch.where(places < lengths[:, None], targets[:, : len(places)], blank)


def _log_likelihood(scores: Tensor, labels: Tensor, steps: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """Over the labels with blanks around them, a path stays, moves on by one, or skips a blank between unequal ones."""
    blank_then_label = torch.stack([torch.full_like(labels, blank), labels], -1).flatten(1)
    path = F.pad(blank_then_label, (0, 1), value=blank)
    cannot_skip = path == F.pad(path, (2, 0), value=blank)[:, :-2]
    emissions = scores.gather(2, path.expand(len(scores), -1, -1)).clamp(min=_LOG_ZERO)
    count_temporaries(emissions, _KEPT_PER_STEP)

    alpha = F.pad(scores.new_zeros(len(path), 1), (0, path.shape[1] - 1), value=_LOG_ZERO)
    for t, emitted in enumerate(emissions.unbind()):
        shifted = F.pad(alpha, (2, 0), value=_LOG_ZERO)
        moved = shifted[:, 1:-1]
        skipped = shifted[:, :-2].masked_fill(cannot_skip, _LOG_ZERO)
        updated = torch.stack([alpha, moved, skipped]).logsumexp(0) + emitted
        alpha = torch.where((t < steps)[:, None], updated.clamp(min=_LOG_ZERO), alpha)
    # A path ends on the last label, or on the blank after it.
    ends = 2 * lengths[:, None] + torch.arange(2, device=lengths.device)
    return F.pad(alpha, (1, 0), value=_LOG_ZERO).gather(1, ends).logsumexp(1)
