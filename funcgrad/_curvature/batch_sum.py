"""A curvature matrix as a sum over batches. Each is a program if that fits in memory, and else is computed again."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from funcgrad._curvature.batch_products import BatchProduct
from funcgrad._curvature.frozen import FrozenState
from funcgrad._curvature.linearised import Lineariser, NoProgram
from funcgrad._errors import TransformError, warn
from funcgrad._factors.factors import write_grads
from funcgrad._linalg.linear_maps import LinearMap
from funcgrad._linalg.space import Space
from funcgrad._programs.program import Program
from funcgrad._rules import scope
from funcgrad._rules.checkpoint import without_checkpoints
from funcgrad._runtime import autocast
from funcgrad._runtime.memory import ALWAYS_FITS
from funcgrad._runtime.ranks import Ranks, fail_together
from funcgrad._runtime.spool import Spool
from funcgrad._state.random import RandomState
from funcgrad._torch import operators


class Recomputed:
    """A batch that runs again for each product, with the state and the random numbers of its first run."""

    def __init__(
        self, product: BatchProduct, frozen: FrozenState, spool: Spool, lineariser: Callable[[], Lineariser]
    ) -> None:
        self.product = product
        self.frozen = frozen
        self.lineariser = lineariser
        self.random = RandomState([*frozen.copies.values(), *frozen.snapshot.tensors.values(), *frozen.replaced])
        self.random.include(frozen.snapshot.generators)
        with frozen.restored():
            product.keep(spool)
            frozen.snapshot.ignore_counters()
        self.random.forget_unused()

    def as_program(self) -> Program:
        with self.frozen.restored(), self.random.replayed(), scope.changed(rules=without_checkpoints()):
            program = self.lineariser()(self.product, math.inf)
        if isinstance(program, NoProgram):
            raise TransformError(
                f"This operator cannot be saved, since {program.obstacle}. Give that code a formula in torch "
                f"operations with funcgrad.register_rule."
            )
        return program

    def write(self, outs: list[Tensor], stacks: Sequence[Tensor], add: bool, chunk_size: int | None) -> None:
        with self.frozen.restored(), self.random.replayed():
            for items, uses in self.product.multiply(stacks):
                with autocast.without_autocast(outs[0].device):
                    write_grads(uses, [out[items.start : items.stop] for out in outs], add)


@dataclass(frozen=True, eq=False, repr=False)
class BatchSum(LinearMap):
    """`scale` times the sum of its pieces, over all ranks."""

    name: str
    space: Space
    precision: float
    pieces: Sequence[Program | Recomputed]
    scale: float = 1.0
    chunk_size: int | None = None
    ranks: Ranks | None = None

    def __repr__(self) -> str:
        kept = [piece for piece in self.pieces if isinstance(piece, Program)]
        size = sum({key: size for program in kept for key, size in program.memory().items()}.values())
        return f"{self.name} with {len(kept)} of {len(self.pieces)} batches linearised in {size / 2**20:,.1f} MiB"

    def write(self, outs: list[Tensor], stacks: Sequence[Tensor], scale: float) -> None:
        with fail_together(self.ranks), autocast.without_autocast(outs[0].device):
            for i, piece in enumerate(self.pieces):
                piece.write(outs, stacks, i > 0, self.chunk_size)
            for out in outs:
                if not self.pieces:
                    out.zero_()
                elif scale * self.scale != 1:
                    out.mul_(scale * self.scale)
            if self.ranks is not None:
                self.ranks.add_up(outs, same=stacks, what="The vectors")


class PieceBuilder:
    """Makes the pieces of a `BatchSum` within `room` bytes. `freeze` runs when the first batch has to be kept."""

    def __init__(self, params: list[Tensor], space: Space, room: float, freeze: Callable[[], FrozenState]) -> None:
        self.params = params
        self.room = room
        self.freeze = functools.cache(freeze)
        self.pieces: list[Program | Recomputed] = []
        self.precision = max(torch.finfo(dtype).eps for dtype in autocast.dtypes_used(params, params[0].device))
        self.lineariser = Lineariser(params, space) if room else None
        self.for_saving = functools.cache(functools.partial(Lineariser, params, space))
        self.counted = {operators.memory_of(p) for p in params}
        self.spool = Spool(ALWAYS_FITS)

    def add(self, product: BatchProduct) -> None:
        product.precision = max(product.precision, self.precision)
        random = RandomState(self.params)
        piece: Program | Recomputed | None = self.linearised(product)
        if piece is None:
            random.rewind()
            piece = Recomputed(product, self.freeze(), self.spool, self.for_saving)
        self.precision = product.precision
        if product.has_weight():
            self.pieces.append(piece)

    def linearised(self, product: BatchProduct) -> Program | None:
        """None, from the first batch on that has no program or does not fit."""
        if self.lineariser is None:
            return None
        program = self.lineariser(product, self.room)
        if isinstance(program, Program):
            new = {key: size for key, size in program.memory().items() if key not in self.counted}
            if sum(new.values()) <= self.room:
                self.room -= sum(new.values())
                self.counted.update(new)
                return program
        elif program.obstacle is not None:
            warn(
                f"The product cannot be linearised, since {program.obstacle}.\n"
                "Each one computes the gradient again, which is right but slower."
            )
        self.lineariser = None
        return None
