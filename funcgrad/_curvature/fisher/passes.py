"""Passes over an objective's data, which give its matrix as a sum of outer products v v'.

Each v is the gradient of one sample's prediction along one cotangent, and comes as factors.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from funcgrad._curvature.fisher import terms
from funcgrad._curvature.fisher.criterion import CriterionRoot
from funcgrad._curvature.fisher.sample_weights import NO_WEIGHT, CountingProblem, SampleWeights
from funcgrad._curvature.fisher.verification import FisherCheck
from funcgrad._curvature.objective import Objective, source_of
from funcgrad._data.samples import SampleGroup, Samples, expected_count, read_samples
from funcgrad._engine import pullbacks
from funcgrad._engine.outcome import Outcome
from funcgrad._engine.plan import Factoring
from funcgrad._engine.request import SampleRequest
from funcgrad._engine.sample_routes import Chunk, SampleProblem
from funcgrad._engine.tape import Tape
from funcgrad._factors.factors import Uses
from funcgrad._model.bound import BoundModel
from funcgrad._samples.reduction import Reduction

Fisher = Literal["exact", "sampled", "empirical"]


class FisherChunk(NamedTuple):
    """The vectors of some samples."""

    samples: int
    windows: Iterator[tuple[int, Uses]]
    """As from `pullbacks.windows`."""
    scale: float
    """Of their outer products."""
    why_no_factors: str | None
    """If the plan has given up on factors altogether."""
    user_weight: float = 1.0
    """The part of `scale` that comes from the user's `weight`."""


class FisherPasses:
    def __init__(
        self,
        objective: Objective,
        fisher: Fisher,
        samples: int,
        generator: torch.Generator | None,
        factoring: Factoring,
        chunk_size: int | None,
        progress: bool,
    ) -> None:
        self.source = source = source_of(objective)
        self.fisher = fisher
        self.samples = samples if fisher == "sampled" else 1
        bound, group = source.bound, None if source.ranks is None else source.ranks.group
        self.name = "the model's loss" if bound.loss is None else f"the loss {_name_of(bound.loss)}"
        self.job = job = Reduction(
            bound.model,
            bound.loss,
            bound.forward,
            objective.params,
            source.batch_dim,
            SampleRequest(chunk_size, "different", factoring=factoring, limits_cpu_chunks=True),
            group,
            progress,
            bound.verify,
            allows_terms=bound.allows_terms,
            make_problem=SampleProblem if fisher == "empirical" else self.gauss_newton_problem,
        )
        self.sample_weights = SampleWeights(source)
        self.noise = _sign_generator(job, generator) if fisher == "sampled" else None

    def gauss_newton_problem(self, bound: BoundModel, request: SampleRequest) -> SampleProblem:
        check = FisherCheck(bound, self.fisher == "exact", self.name)
        request = replace(request, work=self.work, check=check, model_needs="vjp")
        return CountingProblem(bound, request, lambda: self.sample_weights.keys)

    def work(self, tape: Tape) -> Outcome:
        """The cotangents are the columns of S, or S times random signs, where S S' is the criterion's Hessian."""
        root = CriterionRoot(tape, self.name)
        like = torch.empty((), dtype=self.job.widest.dtype, device=tape.loss.device).expand(sum(root.sizes))

        def columns(numbers: range) -> list[Tensor]:
            if self.noise is None:
                return root.times(pullbacks.unit_vectors(numbers, like))
            shape = len(numbers), len(like)
            bits = torch.randint(2, shape, generator=self.noise, dtype=torch.int8, device=self.noise.device)
            return root.times((2 * bits - 1).to(like))

        return pullbacks.pull_back(tape, root.edges, like.shape if self.noise is None else [self.samples], columns)

    def run(self, add: Callable[[FisherChunk], None]) -> float:
        """Hand each part of this rank's data to `add`. The matrix is the sum over all ranks, times the result."""
        job = self.job
        total = self.empirical(add) if self.fisher == "empirical" else self.gauss_newton(add)
        is_mean = not self.source.is_summed() if self.fisher == "empirical" else self.sample_weights.is_mean
        if job.ranks is not None:
            totals, means = zip(*job.ranks.gather((total, is_mean)))
            total, is_mean = sum(totals), any(means)
        if not total:
            raise ValueError(NO_WEIGHT)
        return 1 / (self.samples * (total if is_mean else 1))

    def empirical(self, add: Callable[[FisherChunk], None]) -> float:
        """It returns the number of samples."""
        count = 0
        for chunk, _ in self.job.chunks(self.source.data, numbered=False):
            windows = iter([(1, terms.with_one_cotangent(chunk.uses))])
            add(FisherChunk(len(chunk.places), windows, 1.0, chunk.plan.why_no_factors))
            count += len(chunk.places)
        return count

    def gauss_newton(self, add: Callable[[FisherChunk], None]) -> float:
        """It returns the sum of the samples' weights, or their number if the loss is a sum."""
        job = self.job
        sample_weights = self.sample_weights
        count = 0

        def groups() -> Iterator[SampleGroup]:
            for batch in self.source.batches():
                sample_weights.begin(batch)
                yield from read_samples(Samples([batch.value()]) if batch.size is None else batch, job.batch_dim)

        for chunk in job.tracked(job.problem.chunks(groups()), expected_count(self.source.data)):
            with job.users_autocast():
                weights = sample_weights.of(chunk)
            count += len(weights)
            if any(weights):
                windows, reason = self.weighted(chunk, weights), chunk.plan.why_no_factors
                add(FisherChunk(sum(map(bool, weights)), windows, max(weights), reason, sample_weights.factor))
        total = sample_weights.end()
        return total if sample_weights.is_mean else count

    def weighted(self, chunk: Chunk, weights: Sequence[float]) -> Iterator[tuple[int, Uses]]:
        """Weights relative to the largest go into the cotangents. A sample of no weight, maybe with NaN, is dropped."""
        kept, largest = [at for at, weight in enumerate(weights) if weight], max(weights)
        roots = self.job.widest.new_tensor([(weights[at] / largest) ** 0.5 for at in kept])
        for size, uses in pullbacks.windows(self.job.problem, chunk, self.job.users_autocast):
            if len(kept) < len(weights):
                uses = Outcome([], uses).map(lambda t: t[kept]).uses
            if any(weights[at] != largest for at in kept):
                uses = terms.with_cotangents(uses, lambda g: g * roots.to(g.device).view(-1, *[1] * (g.ndim - 1)))
            yield size, uses


def _sign_generator(job: Reduction, generator: torch.Generator | None) -> torch.Generator:
    """Seeded from the user's generator, and different on each rank."""
    device = torch.device("cpu") if generator is None else generator.device
    seed = int(torch.randint(2**62, (), generator=generator, device=device))
    signs = torch.Generator(job.widest.device if job.widest.is_cuda else "cpu")
    return signs.manual_seed(seed + (job.ranks.rank if job.ranks else 0))


def _name_of(loss: object) -> str:
    return getattr(loss, "__name__", None) or type(loss).__name__
