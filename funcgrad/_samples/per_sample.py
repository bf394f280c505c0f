"""Results with an entry for each sample, which arrive by chunks and not always in order."""

from collections.abc import Sequence

import torch
from torch import Tensor

from funcgrad._engine.outcome import padded_cat


class PerSample:
    def __init__(self) -> None:
        self.places: list[Sequence[int]] = []
        self.values: list[Tensor] = []

    def add(self, places: Sequence[int], values: Tensor) -> None:
        self.places.append(places)
        self.values.append(values)

    def in_order(self, chunks: Sequence[Tensor]) -> Tensor:
        """Tensors that came with the same chunks as the values, in the order of the samples and padded with zeros."""
        joined = padded_cat(chunks, [len(chunk) for chunk in chunks])
        places = [i for own in self.places for i in own]
        return joined if places == sorted(places) else joined[torch.tensor(places, device=joined.device).argsort()]

    def result(self, empty: Tensor) -> Tensor:
        return self.in_order(self.values) if self.values else empty
