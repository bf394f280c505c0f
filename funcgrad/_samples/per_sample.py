"""Results with an entry for each sample, which arrive by chunks and not always in order."""

from collections.abc import Sequence

import torch
from torch import Tensor


class PerSample:
    def __init__(self) -> None:
        self.places: list[Sequence[int]] = []
        self.values: list[Tensor] = []

    def add(self, places: Sequence[int], values: Tensor) -> None:
        self.places.append(places)
        self.values.append(values)

    def in_order(self, chunks: Sequence[Tensor]) -> Tensor:
        """Tensors that came with the same chunks as the values, joined in the order of the samples."""
        joined = torch.cat(list(chunks))
        if all(before[-1] < after[0] for before, after in zip(self.places, self.places[1:])):
            return joined
        return joined[torch.tensor([i for places in self.places for i in places], device=joined.device).argsort()]

    def result(self, empty: Tensor) -> Tensor:
        return self.in_order(self.values) if self.values else empty
