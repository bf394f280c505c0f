"""Record one batch's product as a program, which does only the work that depends on the vector."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph

from funcgrad._curvature.batch_products import BatchProduct
from funcgrad._factors.factors import Uses, tensors_of, with_tensors, write_grads
from funcgrad._linalg.space import Space
from funcgrad._programs import graph
from funcgrad._programs.constants import Copies, FrozenValues
from funcgrad._programs.linearise import NotLinear, without_writes
from funcgrad._programs.program import Code, Program, nodes_of
from funcgrad._programs.recorder import Recorder
from funcgrad._rules import scope
from funcgrad._rules.checkpoint import checkpoint
from funcgrad._rules.flex_attention import long_flex_attention
from funcgrad._runtime import autocast
from funcgrad._runtime.memory import allocate
from funcgrad._runtime.sizes import norms_of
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
            write_grads(uses, expected := self.empty_products())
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

    def empty_products(self) -> list[Tensor]:
        return [allocate((1, *like.shape), like) for like in self.likes]

    def verification_error(self, program: Program, expected: list[Tensor], precision: float) -> str | None:
        """A tangent that went by where no operator shows it has been taken for a constant, and will not scale."""
        try:
            program.write(actual := self.empty_products(), [-2 * tangent[None] for tangent in self.tangents], False, 1)
        except (RuntimeError, TypeError, IndexError) as error:
            return f"its steps do not run alone ({str(error).partition(chr(10))[0]})"
        gaps = [a.add_(b, alpha=2) for a, b in zip(actual, expected)]
        size, gap = (math.hypot(*norms_of(tensors)) for tensors in (expected, gaps))
        if math.isfinite(size) and not gap <= min(0.1, 1000 * precision) * size:
            return "a tangent passes through code that torch's dispatcher does not see"
        return None
