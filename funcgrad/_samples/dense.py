"""Per-sample gradients as dense tensors, for the calls that return them all."""

import itertools
from collections.abc import Mapping, Sequence

from torch import Tensor

from funcgrad._engine.sample_routes import SampleProblem
from funcgrad._factors.factors import Uses, dense_grads, write_grads
from funcgrad._factors.parameter_grads import ParameterGrads, accumulator_like
from funcgrad._runtime.memory import allocate
from funcgrad._samples.per_sample import PerSample


class DenseGrads:
    """`count` gradients of each parameter, which arrive as factors and in any order.

    They are written in place, into `out` if it is given. Under an outer transform or graph they are concatenated.
    """

    def __init__(self, call: str, problem: SampleProblem, count: int, out: Mapping[str, Tensor] | None = None) -> None:
        self.call = call
        self.verifier = problem.verifier
        self.params = problem.bound.values
        self.is_in_place = not (problem.differentiator.functional and count)
        self.parts = [PerSample() for _ in self.params]
        self.outs: list[Tensor] = []
        if self.is_in_place:
            self.outs = [out[name] if out else allocate((count, *p.shape), p) for name, p in self.params.items()]

    def add(self, places: Sequence[int], uses: Uses) -> None:
        if not self.is_in_place:
            for part, grads in zip(self.parts, dense_grads(uses, list(self.params.values()), len(places))):
                part.add(places, grads)
            return
        _write_at(places, uses, self.outs)
        if check := self.verifier.result_check(self.call):
            with check.running():
                likes = [accumulator_like(out[0]) for out in self.outs]
                check.written_grads(ParameterGrads.each(uses, likes, len(places)), self.outs, places[-1])

    def result(self) -> dict[str, Tensor]:
        return dict(zip(self.params, self.outs if self.is_in_place else [part.joined() for part in self.parts]))


def _write_at(places: Sequence[int], uses: Uses, outs: list[Tensor]) -> None:
    """Materialise the gradients at these indices, with one write for each run of consecutive ones."""
    start = 0
    for _, run in itertools.groupby(enumerate(places), lambda pair: pair[1] - pair[0]):
        first = places[start]
        count = len(list(run))
        part = uses
        if count < len(places):
            part = [(index, factors.part(slice(start, start + count))) for index, factors in uses]
        write_grads(part, [out[first : first + count] for out in outs])
        start += count
