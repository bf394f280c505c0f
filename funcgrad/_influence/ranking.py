"""The largest scores of each query, among scores that arrive by chunks of training samples."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from funcgrad._engine.outcome import padded_cat
from funcgrad._runtime.display import Result


@dataclass(frozen=True, repr=False)
class TopInfluence(Result):
    """The result of `influence` with `top_k`: for each query, the training samples with the largest scores."""

    scores: Tensor
    """`(Q, k)` in descending order, or with `per_token` `(Q, k, T)` in the order of their sums. NaN comes last."""
    indices: Tensor
    """`(Q, k)`: the samples' indices in the data."""


def top_scores(chunks: Iterable[tuple[Sequence[int], Tensor]], k: int, empty: Tensor) -> tuple[Tensor, Tensor]:
    """The best scores `(k, terms, queries)` and their samples' indices `(k, queries)`.

    A chunk has the indices of some samples and their scores `(samples, terms, queries)`. `empty` is those of none.
    """
    best = empty
    indices = torch.zeros(0, empty.shape[2], dtype=torch.int64, device=empty.device)
    for places, new in chunks:
        scores = padded_cat([best, new], [len(best), len(new)])
        indices = torch.cat([indices, indices.new_tensor(places)[:, None].expand(-1, new.shape[2])])
        # An ascending sort of the negated totals puts NaN last. Ties go by sample number, whatever the chunks were.
        order = indices.argsort(dim=0)
        order = order.gather(0, scores.sum(1).gather(0, order).neg().argsort(dim=0, stable=True))[:k]
        indices = indices.gather(0, order)
        best = scores.gather(0, order[:, None].expand(-1, scores.shape[1], -1))
    return best, indices
