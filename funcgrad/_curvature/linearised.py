"""Turn each batch's product into a program if that fits in memory, and else keep it to be computed again."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph

from funcgrad._curvature.batch_products import BatchProduct
from funcgrad._curvature.batch_sum import BatchSum
from funcgrad._curvature.frozen import Frozen
from funcgrad._errors import TransformError, warn
from funcgrad._factors.factors import Uses, tensors_of, with_tensors, write_rows
from funcgrad._linalg.space import Space
from funcgrad._programs import graph
from funcgrad._programs.constants import Copies, FrozenValues
from funcgrad._programs.linearise import NotLinear, without_writes
from funcgrad._programs.program import Code, Program, nodes_of
from funcgrad._programs.recorder import Recorder
from funcgrad._rules import scope
from funcgrad._rules.checkpoint import checkpoint, without_checkpoints
from funcgrad._rules.flex_attention import long_flex_attention
from funcgrad._runtime import autocast
from funcgrad._runtime.memory import ALWAYS_FITS, allocate
from funcgrad._runtime.sizes import norms_of
from funcgrad._runtime.spool import Spool
from funcgrad._state.random import RandomState
from funcgrad._torch import operators

# A recording holds more than its program will, until it is simplified.
_SLACK = 1.5


class NoProgram(NamedTuple):
    obstacle: str | None
    """None if that is by design: the program would not fit, or would keep what the model takes care not to."""


class Recorded(NamedTuple):
    graph: Graph
    """It has no writes."""
    outputs: Uses
    """Factors whose tensors are the outputs of the graph."""
    uses: Uses
    """The factors that the recorded run gave."""


class Lineariser:
    """Makes programs from products. Each new list of steps is first tried against the computation that it replaces."""

    def __init__(self, params: list[Tensor], space: Space) -> None:
        self.likes = space.likes
        self.copies = Copies(params)
        self.codes: dict[str, Code] = {}
        generator = torch.Generator().manual_seed(0)
        self.tangents = [torch.randn(p.shape, generator=generator, device="cpu").to(p) for p in params]

    def __call__(self, product: BatchProduct, room: float) -> Program | NoProgram:
        if not operators.HAS_DISPATCH_MODES:
            return NoProgram(f"torch {torch.__version__} has no dispatch modes")
        recorded = self.record(product, room)
        if isinstance(recorded, NoProgram):
            return recorded
        recorded_graph, outputs, uses = recorded
        product.precision = max(product.precision, graph.precision(recorded_graph))
        with autocast.without_autocast(self.likes[0].device):
            write_rows(uses, expected := self.rows())
            uses.clear()
            program = Program.assemble(recorded_graph, outputs, self.likes)
            key = program.code.key()
            if key not in self.codes and product.has_weight():
                if obstacle := self.verification_error(program, expected, product.precision):
                    return NoProgram(obstacle)
                self.codes[key] = program.code
        program.code = self.codes.get(key, program.code)
        return program

    def record(self, product: BatchProduct, room: float) -> Recorded | NoProgram:
        frozen = FrozenValues(self.copies, _SLACK * room)
        recorder = Recorder(self.tangents, frozen=frozen)
        saves_memory = []

        def stop(*args: object, **kwargs: object) -> object:
            saves_memory.append(True)
            recorder.stop("the model computes values again in place of keeping them")
            return NotImplemented

        # A file needs a program, whatever it keeps.
        rules = scope.with_rules({checkpoint: stop} | ({long_flex_attention: stop} if room < math.inf else {}))

        uses: Uses = []
        outputs: Uses = []
        with scope.changed(rules=rules), recorder.recording():
            for _, found in product.multiply([tangent[None] for tangent in self.tangents]):
                uses += found
                outputs += with_tensors(found, map(recorder.present_value, tensors_of(found)))
        if recorder.has_stopped:
            return NoProgram(None if saves_memory else recorder.obstacle)
        # The product is linear in the tangent, so factors that are all constant add up to nothing.
        outputs = [use for use in outputs if not all(map(graph.is_constant, nodes_of([use])))]
        try:
            return Recorded(without_writes(recorder.graph, nodes_of(outputs)), outputs, uses)
        except NotLinear as error:
            return NoProgram(str(error))
        finally:
            frozen.release()

    def rows(self) -> list[Tensor]:
        return [allocate((1, *like.shape), like) for like in self.likes]

    def verification_error(self, program: Program, expected: list[Tensor], precision: float) -> str | None:
        """A tangent that went by where no operator shows it has been taken for a constant, and will not scale."""
        try:
            program.write(actual := self.rows(), [-2 * tangent[None] for tangent in self.tangents], False, 1)
        except (RuntimeError, TypeError, IndexError) as error:
            return f"its steps do not run alone ({str(error).partition(chr(10))[0]})"
        gaps = [a.add_(b, alpha=2) for a, b in zip(actual, expected)]
        size, gap = (math.hypot(*norms_of(tensors)) for tensors in (expected, gaps))
        if math.isfinite(size) and not gap <= min(0.1, 1000 * precision) * size:
            return "a tangent passes through code that torch's dispatcher does not see"
        return None


class Recomputed:
    """A batch that runs again for each product, with the state and the random numbers of its first run."""

    def __init__(
        self, product: BatchProduct, frozen: Frozen, spool: Spool, lineariser: Callable[[], Lineariser]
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
                    write_rows(uses, [out[items.start : items.stop] for out in outs], add)


class Builder:
    """Fills a `BatchSum` within `room` bytes. `freeze` runs when the first batch has to be kept."""

    def __init__(self, total: BatchSum, params: list[Tensor], room: float, freeze: Callable[[], Frozen]) -> None:
        self.total = total
        self.params = params
        self.room = room
        self.freeze = functools.cache(freeze)
        self.lineariser = Lineariser(params, total.space) if room else None
        self.for_saving = functools.cache(functools.partial(Lineariser, params, total.space))
        self.counted = {operators.memory_of(p) for p in params}
        self.spool = Spool(ALWAYS_FITS)

    def add(self, product: BatchProduct) -> None:
        product.precision = max(product.precision, self.total.precision)
        random = RandomState(self.params)
        piece: Program | Recomputed | None = self.linearised(product)
        if piece is None:
            random.rewind()
            piece = Recomputed(product, self.freeze(), self.spool, self.for_saving)
        self.total.precision = product.precision
        if product.has_weight():
            self.total.pieces.append(piece)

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
