"""A curvature matrix as a sum over batches, each kept as a program if that fits, and else computed again."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcgrad._curvature.batch_sum import BatchSum
from funcgrad._curvature.frozen import Frozen
from funcgrad._curvature.shares import BatchProduct
from funcgrad._engine.factors import Uses, tensors_of, with_tensors, write_rows
from funcgrad._errors import TransformError, warn
from funcgrad._linalg.space import Space
from funcgrad._programs import graph
from funcgrad._programs.program import Code, Program
from funcgrad._programs.recorder import Copies, Recorder
from funcgrad._rules import scope
from funcgrad._runtime import autocast
from funcgrad._runtime.memory import ALWAYS_FITS, allocate
from funcgrad._runtime.random import RandomState
from funcgrad._runtime.spool import Spool
from funcgrad._torch import operators

# A recording holds more than its program will, until it is simplified.
_SLACK = 1.5


class NotRecorded(Exception):
    """A product has no program. Its argument is the obstacle, unless that was by design."""


def _stay_recomputed() -> bool:
    raise NotRecorded


class Lineariser:
    """Makes programs from shares. Each new list of steps is first tried against the computation that it replaces."""

    def __init__(self, params: list[Tensor], space: Space) -> None:
        self.likes, self.copies = space.likes, Copies(params)
        self.codes: dict[str, Code] = {}
        generator = torch.Generator().manual_seed(0)
        self.tangents = [torch.randn(p.shape, generator=generator, device="cpu").to(p) for p in params]

    def __call__(self, share: BatchProduct, room: float, on_checkpoint: Callable[[], bool]) -> Program:
        inputs, outputs, expected = self.record(share, room, on_checkpoint)
        share.precision = max(share.precision, graph.precision(graph.within(tensors_of(outputs), graph.Node)))
        with autocast.without_autocast(self.likes[0].device):
            program = Program.assemble(inputs, outputs, self.likes)
            del outputs
            if (key := repr(program.code)) not in self.codes and share.counts():
                self.verify(program, expected, share.precision)
                self.codes[key] = program.code
        program.code = self.codes.get(key, program.code)
        return program

    def record(
        self, share: BatchProduct, room: float, on_checkpoint: Callable[[], bool]
    ) -> tuple[Any, Uses, list[Tensor]]:
        """The nodes of the tangents, the recorded factors, and the product that they gave."""
        if not operators.CAN_LISTEN:
            raise NotRecorded(f"torch {torch.__version__} has no dispatch modes")
        recorder = Recorder(self.tangents, self.copies, _SLACK * room)
        uses: Uses = []
        outputs: Uses = []

        def consume(start: int, stop: int, found: Uses) -> None:
            uses.extend(found)
            with operators.no_dispatch_mode():
                outputs.extend(with_tensors(found, map(recorder.value, tensors_of(found))))

        with scope.changed(on_checkpoint=on_checkpoint), recorder.recording():
            share.multiply([tangent[None] for tangent in self.tangents], consume)
        if recorder.obstacle is not None:
            raise NotRecorded(recorder.obstacle)
        if recorder.out_of_room:
            raise NotRecorded
        with autocast.without_autocast(self.likes[0].device):
            write_rows(uses, expected := self.rows())
        return recorder.inputs, outputs, expected

    def rows(self) -> list[Tensor]:
        return [allocate((1, *like.shape), like) for like in self.likes]

    def verify(self, program: Program, expected: list[Tensor], precision: float) -> None:
        """A tangent that went by where no operator shows it has been taken for a constant, and will not scale."""
        try:
            program.write(actual := self.rows(), [-2 * tangent[None] for tangent in self.tangents], False, 1)
        except (RuntimeError, TypeError, IndexError) as error:
            raise NotRecorded(f"its steps do not run alone ({str(error).partition(chr(10))[0]})") from None
        size = math.hypot(*(float(t.norm(dtype=torch.float64)) for t in expected))
        gap = math.hypot(*(float(a.add_(b, alpha=2).norm(dtype=torch.float64)) for a, b in zip(actual, expected)))
        if math.isfinite(size) and not gap <= min(0.1, 1000 * precision) * size:
            raise NotRecorded("a tangent passes through code that torch's dispatcher does not see")


class Recomputed:
    def __init__(
        self, share: BatchProduct, state: RandomState, frozen: Frozen, lineariser: Callable[[], Lineariser]
    ) -> None:
        self.share, self.state, self.frozen, self.lineariser = share, state, frozen, lineariser

    def as_program(self) -> Program:
        try:
            with self.frozen.restored(), self.state.replayed():
                return self.lineariser()(self.share, math.inf, lambda: False)
        except NotRecorded as obstacle:
            raise TransformError(
                f"This operator cannot be saved, since {obstacle}. Give that code a formula in torch operations "
                f"with funcgrad.register_rule."
            ) from None

    def write(self, outs: list[Tensor], stacks: Sequence[Tensor], add: bool, chunk_size: int | None) -> None:
        def consume(start: int, stop: int, uses: Uses) -> None:
            with autocast.without_autocast(outs[0].device):
                write_rows(uses, [out[start:stop] for out in outs], add=True)

        for out in () if add else outs:
            out.zero_()
        with self.frozen.restored(), self.state.replayed():
            self.share.multiply(stacks, consume)


class Builder:
    """Fills a `BatchSum` within `room` bytes. `freeze` runs when the first share has to be kept."""

    def __init__(self, pieces: BatchSum, params: list[Tensor], room: float, freeze: Callable[[], Frozen]) -> None:
        self.pieces, self.params, self.room, self.freeze = pieces, params, room, functools.cache(freeze)
        self.for_saving = functools.cache(functools.partial(Lineariser, params, pieces.space))
        self.lineariser = Lineariser(params, pieces.space) if room else None
        self.counted, self.spool = {operators.memory_of(p) for p in params}, Spool(ALWAYS_FITS)

    def add(self, share: BatchProduct) -> None:
        share.precision, state = self.pieces.precision, RandomState(self.params)
        piece: Program | Recomputed | None = self.linearised(share)
        if piece is None:
            state.rewind()
            piece = Recomputed(share, state, self.freeze(), self.for_saving)
            with piece.frozen.restored():
                share.keep(self.spool)
        self.pieces.precision = share.precision
        if share.counts():
            self.pieces.pieces.append(piece)

    def linearised(self, share: BatchProduct) -> Program | None:
        if self.lineariser is None:
            return None
        try:
            program = self.lineariser(share, self.room, _stay_recomputed)
            new = {key: size for key, size in program.memory().items() if key not in self.counted}
            if sum(new.values()) <= self.room:
                self.room -= sum(new.values())
                self.counted.update(new)
                return program
        except NotRecorded as obstacle:
            if obstacle.args:
                warn(
                    f"The product cannot be linearised, since {obstacle}.\n"
                    "Each one computes the gradient again, which is right but slower."
                )
        self.lineariser = None
        return None
