"""`ctc_loss` has no second derivative, and reads its lengths as numbers. Here it is the forward recursion."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._rules import scope
from funcgrad._rules.registry import rule
from funcgrad._torch import levels

# Stands for the logarithm of zero, at which derivatives would be NaN.
_NEVER = -1e30


def _within(values: Tensor, highest: int) -> bool:
    plain = levels.physical(values)
    return bool(((plain >= 0) & (plain <= highest)).all())


@rule(F.ctc_loss)
def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Any:
    if scope.plain_first_order() or reduction not in ("none", "mean", "sum"):
        return NotImplemented
    scores = log_probs if log_probs.ndim == 3 else log_probs[:, None]
    steps, lengths = (
        torch.as_tensor(t, device=scores.device).reshape(-1).long() for t in (input_lengths, target_lengths)
    )
    fits = len(steps) == len(lengths) == scores.shape[1] and 0 <= blank < scores.shape[2]
    if not (fits and scores.numel() and _within(steps, len(scores)) and _within(lengths, targets.shape[-1])):
        return NotImplemented
    places, labels = torch.arange(int(levels.physical(lengths).max()), device=scores.device), targets.to(steps)
    if labels.ndim == 1:
        labels = labels[((lengths.cumsum(0) - lengths)[:, None] + places).clamp(max=max(len(labels) - 1, 0))]
    labels = torch.where(places < lengths[:, None], labels[:, : len(places)], blank)
    losses = -_log_likelihood(
        scores.to(torch.promote_types(scores.dtype, torch.float32)), labels, steps, lengths, blank
    )
    # The stock gradient also holds that of the total probability, which is constant after a log_softmax.
    total = (scores.exp().sum(2) * (torch.arange(len(scores), device=steps.device)[:, None] < steps)).sum(0)
    losses = losses + (total - total.detach())
    losses = losses.masked_fill(losses > -_NEVER / 2, 0.0 if zero_infinity else torch.inf)
    if reduction == "none":
        return losses if log_probs.ndim == 3 else losses[0]
    return (losses / lengths.clamp(min=1)).mean() if reduction == "mean" else losses.sum()


def _log_likelihood(scores: Tensor, labels: Tensor, steps: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """Over the labels with blanks around them, a path stays, moves on by one, or skips a blank between unequal ones."""
    path = F.pad(torch.stack([torch.full_like(labels, blank), labels], -1).flatten(1), (0, 1), value=blank)
    no_skip = path == F.pad(path, (2, 0), value=blank)[:, :-2]
    alpha = F.pad(scores.new_zeros(len(path), 1), (0, path.shape[1] - 1), value=_NEVER)
    for t, emitted in enumerate(scores.gather(2, path.expand(len(scores), -1, -1)).clamp(min=_NEVER).unbind()):
        earlier = F.pad(alpha, (2, 0), value=_NEVER)
        ways = torch.stack([alpha, earlier[:, 1:-1], earlier[:, :-2].masked_fill(no_skip, _NEVER)])
        alpha = torch.where((t < steps)[:, None], (ways.logsumexp(0) + emitted).clamp(min=_NEVER), alpha)
    ends = 2 * lengths[:, None] + torch.arange(2, device=lengths.device)
    return F.pad(alpha, (1, 0), value=_NEVER).gather(1, ends).logsumexp(1)
