"""Verification for the routes over samples: the first and the last sample of the first chunk."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from funcgrad._data.batch import Batch
from funcgrad._data.samples import SampleGroup
from funcgrad._engine.outcome import Outcome
from funcgrad._engine.plan import Attempt, Plan
from funcgrad._engine.tape import Work, gradient
from funcgrad._engine.verification import dense_gradient
from funcgrad._factors.factors import Uses
from funcgrad._model.bound import BoundModel
from funcgrad._torch import levels
from funcgrad._verify.comparison import Trial
from funcgrad._verify.derivatives import Derivative, Gradient
from funcgrad._verify.isolation import outside_the_call, plain_batch, plain_tensor
from funcgrad._verify.reference import NamedTensors
from funcgrad._verify.tolerance import LOSS, TensorLookup

# If the first or the last sample has no reference, this many with a finite loss are tried in their place.
_MOST_OTHER_SAMPLES = 3

Reader = Callable[[NamedTensors, Outcome, str], Tensor]
"""From the parameters and the outcome of one sample, its part of the derivative of that name."""
Weights = Callable[[Sequence[int], Tensor], Tensor]
"""Gives numbers of this shape, on the device of the tensor."""


def read_gradient(params: NamedTensors, outcome: Outcome, name: str) -> Tensor:
    return dense_gradient(outcome.uses, list(params).index(name), params[name], 0)


def read_pullbacks(weights: Weights, params: NamedTensors, outcome: Outcome, name: str) -> Tensor:
    """The weighted sum of the gradients of a sample that has k cotangents."""
    index = list(params).index(name)
    uses: Uses = []
    for _, factors in (use for use in outcome.uses if use[0] == index):
        stacks = factors.cotangent.movedim(1, -1)
        total = (stacks * weights(stacks.shape[-1:], stacks)).sum(-1).to(stacks.dtype)
        uses.append((index, factors.with_tensors(factors.input, total)))
    return dense_gradient(uses, index, params[name], 0)


class Claim(NamedTuple):
    """What a sample's outcome is, by definition."""

    derivative: Derivative
    read: Reader
    work: Work | None = None
    """If the outcome cannot be compared, other work that shares its computation and can."""


GRADIENT = Claim(Gradient(), read_gradient)


class WorkCheck:
    """How one kind of work is verified. By default it gives the gradient of the loss."""

    has_terms = False
    """Whether the work has turned out to give a result for each term of the loss, and not for their sum."""

    @property
    def kind(self) -> Hashable:
        return type(self).__name__

    def claim(self, plan: Plan, outcome: Outcome) -> Claim:
        return GRADIENT


@dataclass
class SampleResult:
    """A chunk of samples, as the verifier sees it."""

    check: WorkCheck
    params: NamedTensors
    group: SampleGroup
    attempt: Attempt
    items: range
    outcome: Outcome
    alone: Callable[[Work | None, int], Outcome]
    """Runs one sample again on the same route: with this work, or else with the call's own."""

    @property
    def kind(self) -> Hashable:
        return self.check.kind

    @property
    def count(self) -> int:
        return len(self.items)

    def values(self) -> Mapping[str, Tensor]:
        return {}

    def trials(self, bound: BoundModel, batch: Batch, has_drawn: bool) -> Iterator[Sequence[Trial]]:
        claim = self.check.claim(self.attempt.plan, self.outcome)
        # Only a sample by itself draws the numbers that it would draw in plain torch.
        runs_alone = has_drawn or claim.work is not None
        is_returned = not runs_alone or (claim.work is None and self.count == 1)
        ends = [self.items[0]] if runs_alone else dict.fromkeys([self.items[0], self.items[-1]])
        yield [self.trial(claim, item, is_returned) for item in ends]
        with outside_the_call():
            is_finite = plain_tensor(self.outcome.values[0]).isfinite().tolist()
        for item in list(itertools.compress(self.items, is_finite))[::-1][:_MOST_OTHER_SAMPLES]:
            yield [self.trial(claim, item, is_returned)]

    def trial(self, claim: Claim, item: int, is_returned: bool) -> Trial:
        with levels.outside_transforms():
            sample = replace(self.group, batches=list(map(plain_batch, self.group.batches))).sample(item)
        result = self.found(claim, self.outcome, item - self.items.start) if is_returned else None
        rerun = lambda: self.found(claim, self.alone(claim.work, item), 0)
        fallback = None
        if claim.derivative.needs_second_derivative:
            fallback = self.trial(GRADIENT._replace(work=gradient), item, is_returned=False)
        return Trial(sample.uncut or sample, claim.derivative, result, rerun, fallback, self.attempt.size * self.count)

    def found(self, claim: Claim, outcome: Outcome, sample: int) -> TensorLookup:
        with levels.outside_transforms():
            own = outcome.map(lambda t: plain_tensor(t)[sample : sample + 1])
        read = functools.partial(claim.read, self.params, own)
        return lambda name: own.values[0][0] if name == LOSS else read(name)
