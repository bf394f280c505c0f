"""A curvature matrix as a sum over batches."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from torch import Tensor

from funcgrad._linalg.linear_maps import LinearMap
from funcgrad._linalg.space import Space
from funcgrad._programs.program import Program
from funcgrad._runtime import autocast


class Unrecorded(Protocol):
    """A batch whose product is computed again each time."""

    def write(self, outs: list[Tensor], stacks: Sequence[Tensor], add: bool, chunk_size: int | None) -> None: ...

    def as_program(self) -> Program: ...


class BatchSum(LinearMap):
    """`scale` times the sum of its pieces, over all ranks."""

    def __init__(self, name: str, space: Space, precision: float, chunk_size: int | None = None) -> None:
        self.name = name
        self.space = space
        self.precision = precision
        self.chunk_size = chunk_size
        self.pieces: list[Program | Unrecorded] = []
        self.scale = 1.0

    def __repr__(self) -> str:
        kept = [piece for piece in self.pieces if isinstance(piece, Program)]
        size = sum({key: size for program in kept for key, size in program.memory().items()}.values())
        return f"{self.name} with {len(kept)} of {len(self.pieces)} batches linearised in {size / 2**20:,.1f} MiB"

    def write(self, outs: list[Tensor], stacks: Sequence[Tensor], scale: float) -> None:
        def work() -> None:
            for i, piece in enumerate(self.pieces):
                piece.write(outs, stacks, i > 0, self.chunk_size)
            for out in outs:
                if not self.pieces:
                    out.zero_()
                elif scale * self.scale != 1:
                    out.mul_(scale * self.scale)

        with autocast.without_autocast(outs[0].device):
            if self.ranks is None:
                work()
            else:
                self.ranks.add_up(work, outs, "The vectors", stacks)

    def programs(self) -> Iterator[tuple[Program, bool]]:
        """A program for each piece, and whether it was made just now."""
        for piece in self.pieces:
            if isinstance(piece, Program):
                yield piece, False
            else:
                yield piece.as_program(), True
