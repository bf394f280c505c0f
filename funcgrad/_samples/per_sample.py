"""Results with an entry for each sample, which arrive by chunks and not always in order."""

from collections.abc import Sequence

import torch
from torch import Tensor

from funcgrad._engine.outcome import padded_cat


class PerSample:
    def __init__(self) -> None:
        self.places: list[int] = []
        self.values: list[Tensor] = []

    def add(self, places: Sequence[int], values: Tensor) -> None:
        self.places += places
        self.values.append(values)

    def joined(self) -> Tensor:
        """In the order of the samples, and padded with zeros to the largest."""
        joined = padded_cat(self.values, [len(values) for values in self.values])
        if self.places == sorted(self.places):
            return joined
        return joined[torch.tensor(self.places, device=joined.device).argsort()]

    def result(self, empty: Tensor) -> Tensor:
        return self.joined() if self.values else empty
