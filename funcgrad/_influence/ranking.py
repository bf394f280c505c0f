"""Scores that arrive by chunks of training samples: all of them, or the largest for each query."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from funcgrad._engine.outcome import padded_cat
from funcgrad._runtime.display import Result
from funcgrad._samples.per_sample import PerSample


@dataclass(frozen=True, repr=False)
class TopInfluence(Result):
    """The result of `influence` with `top_k`: for each query, the training samples with the largest scores."""

    scores: Tensor
    """`(Q, k)` in descending order, or with `per_token` `(Q, k, T)` in the order of their sums. NaN comes last."""
    indices: Tensor
    """`(Q, k)`: the samples' indices in the data."""


class AllScores:
    """Scores come as `(samples, terms, queries)`."""

    def __init__(self, empty: Tensor) -> None:
        self.empty = empty
        self.found = PerSample()

    def add(self, places: Sequence[int], scores: Tensor) -> None:
        self.found.add(places, scores)

    def result(self) -> list[Tensor]:
        """`(queries, samples, terms)`"""
        return [self.found.result(self.empty).permute(2, 0, 1)]


class TopScores:
    def __init__(self, empty: Tensor, k: int) -> None:
        self.k = k
        self.scores = empty
        self.indices = torch.zeros(0, empty.shape[2], dtype=torch.int64, device=empty.device)

    def add(self, places: Sequence[int], scores: Tensor) -> None:
        numbers = torch.tensor(places, device=scores.device)[:, None].expand(-1, scores.shape[2])
        scores = padded_cat([self.scores, scores], [len(self.scores), len(scores)])
        totals = scores.sum(1)
        # An ascending sort of the negated totals puts NaN last. Ties go by sample number, whatever the chunks were.
        order = torch.cat([self.indices, numbers]).argsort(dim=0)
        order = order.gather(0, totals.gather(0, order).neg().argsort(dim=0, stable=True))
        best = order[: self.k]
        self.indices = torch.cat([self.indices, numbers]).gather(0, best)
        self.scores = scores.gather(0, best[:, None].expand(-1, scores.shape[1], -1))

    def result(self) -> list[Tensor]:
        """The scores `(queries, k, terms)` and the indices `(queries, k)`."""
        return [self.scores.permute(2, 0, 1), self.indices.T]
