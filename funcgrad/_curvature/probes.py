"""Gradients of pieces of the data, in the model's real mode and with its noise pinned, to compare with each other."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from funcgrad._engine import tape
from funcgrad._engine.budget import Budget
from funcgrad._engine.driver import Driver, Route
from funcgrad._engine.plan import Attempt, Plan
from funcgrad._model.batch import Batch
from funcgrad._model.bound import BoundModel, Evaluation
from funcgrad._model.counts import Key, Tally
from funcgrad._model.stand_ins import usable
from funcgrad._rules import scope
from funcgrad._runtime import autocast
from funcgrad._runtime.random import RandomState
from funcgrad._runtime.sizes import norms_of
from funcgrad._torch import levels, operators
from funcgrad._torch.steady import PinnedNoise
from funcgrad._verify.tolerance import Tolerance, exceeding

Combination = Sequence[tuple[float, "Probe"]]
"""A weighted sum of probes."""

_SHIFT = 0.02
_MARGIN = 4


class Probe(NamedTuple):
    tensors: list[Tensor]
    """The loss, then each parameter's gradient. Zeros if the loss is not finite, as a mean over nothing is."""
    is_finite: bool
    counts: dict[Key, float]
    divisors: set[Key]
    noise: list[float]
    """How far each tensor may move for no reason."""

    @property
    def is_blank(self) -> bool:
        return not any(norms_of(self.tensors))


@contextmanager
def pinned(noise: PinnedNoise | None) -> Iterator[None]:
    """Inside, each sample gets the same noise wherever it stands in a batch."""
    with ExitStack() as stack:
        if noise is not None and operators.CAN_LISTEN:
            stack.enter_context(noise)
            stack.enter_context(scope.within(scope.WITHOUT_DROPOUT))
        yield


class Prober:
    """It probes at a point near the model's own, since a penalty may vanish, with its gradient, at that very point.

    Points other than the first are for a second look, and allow for all that varies between two runs on one batch.
    """

    def __init__(self, bound: BoundModel, point: int, random: RandomState, is_noisy: bool) -> None:
        self.bound = bound
        self.is_second_look = point > 0
        self.random = random
        self.is_noisy = is_noisy
        self.noise = PinnedNoise()
        values = [usable(levels.first_sample(p).detach(), False) for p in bound.values.values()]
        self.params = [_shifted(p, _SHIFT, point) for p in values]
        self.device = values[0].device
        self.dtypes = set(autocast.dtypes_used(bound.model.parameters(), self.device))
        plan = Plan(order=1, chunk_size=1, factoring="none")
        self.driver = Driver(plan, Budget(self.device, 0, 0, is_automatic=False), values, bound.model)

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance.of(self.dtypes | self.noise.dtypes, self.device, has_convolutions=True)

    def probe(self, batch: Batch) -> Probe:
        self.random.rewind()
        tensors, tally = self.run(batch, self.params)
        if self.random.has_moved() and not self.is_noisy:
            self.is_noisy = True
            return self.probe(batch)
        noise = [0.0] * len(tensors)
        if self.is_second_look:
            # The generators go on, so this also shows the noise that could not be pinned.
            nudge = min(32 * self.tolerance.eps, 2**-7)
            again, _ = self.run(batch, [_shifted(p, nudge, -1) for p in self.params])
            noise = [_MARGIN * gap if math.isfinite(gap) else 0 for gap in norms_of(map(torch.sub, tensors, again))]
        is_finite = all(map(math.isfinite, norms_of(tensors)))
        counts = tally.counts()
        return Probe(
            tensors if is_finite else [t.new_zeros(()).expand(t.shape) for t in tensors],
            is_finite,
            {key: float(count) for key, count in counts.items()},
            {key for key, count in counts.items() if count.is_divisor},
            noise,
        )

    def run(self, batch: Batch, params: list[Tensor]) -> tuple[list[Tensor], Tally]:
        def attempted(attempt: Attempt, items: range) -> tuple[tuple[list[Tensor], Tally], int]:
            tally, copies = Tally(batch.size or 0), attempt.plan.copies_parameters

            @contextmanager
            def evaluate(leaves: Sequence[Tensor]) -> Iterator[Evaluation]:
                values = dict(zip(self.bound.values, leaves))
                with ExitStack() as stack:
                    state = stack.enter_context(self.bound.borrowed([batch]))
                    stack.enter_context(tally.listening())
                    yield stack.enter_context(self.bound.evaluated(state, values, batch, attached=False, copies=copies))

            with pinned(self.noise if self.is_noisy or self.is_second_look else None):
                (loss,), uses = tape.record(evaluate, params, attempt, tape.gradient, functional=False)
            grads = {index: factors.cotangent for index, factors in uses}
            tensors = [loss, *(grads.get(i, p.new_zeros(()).expand(p.shape)) for i, p in enumerate(params))]
            return (tensors, tally), 1

        (done,) = self.driver.chunks(1, [Route("plain autograd", attempted)])
        self.dtypes.add(done.result[0][0].dtype)
        return done.result

    def vanishes(self, terms: Combination) -> bool:
        """Whether the sum is zero, in the loss and in each parameter's gradient, up to what the arithmetic explains."""
        sizes = [[abs(weight) * size for size in norms_of(probe.tensors)] for weight, probe in terms]
        allowed = self.tolerance.allowed([max(own) for own in zip(*sizes)])
        noises = [[abs(weight) * gap for gap in probe.noise] for weight, probe in terms]
        return not exceeding(norms_of(combined(terms)), [sum(parts) for parts in zip(allowed, *noises)])


def combined(terms: Combination) -> Iterator[Tensor]:
    """The tensors of the sum, one at a time, and in float32 or better."""
    for tensors in zip(*(probe.tensors for _, probe in terms)):
        wide = torch.promote_types(tensors[0].dtype, torch.float32)
        first, *others = (weight * tensor.to(wide) for (weight, _), tensor in zip(terms, tensors))
        yield sum(others, first)


def length(terms: Combination) -> float:
    return math.hypot(*norms_of(combined(terms)))


def inner_product(a: Combination, b: Combination) -> float:
    products = [(x.conj() * y).sum().real for x, y in zip(combined(a), combined(b))]
    return float(torch.stack([product.to(products[-1]) for product in products]).sum())


def _shifted(param: Tensor, step: float, point: int) -> Tensor:
    """Each entry moves by up to `step` of itself, and a zero by up to `step`. Signs and exact masks mostly survive."""
    count = param.shape[-1] if param.ndim else 1
    pattern = torch.arange(1, count + 1, dtype=torch.float32, device=param.device).mul_(2.4 + point).cos_().mul_(step)
    pattern = pattern.to(param.dtype).view(param.shape[-1:])
    return torch.where(param.any(), param * (1 + pattern), pattern)
