"""Verification for the routes of products, and for an objective's own value.

A small problem is compared as it is returned. A large one runs again on a few samples, since a plain double backward
takes several times the memory of a product.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from funcgrad._curvature.gauss_newton import GAUSS_NEWTON
from funcgrad._curvature.hessian import HESSIAN_AND_GRADIENT
from funcgrad._curvature.products import (
    DOUBLE_BACKWARD,
    FORWARD_OVER_REVERSE,
    CurvatureKind,
    ProductChunk,
    Products,
    as_dense,
)
from funcgrad._data.batch import Batch
from funcgrad._engine import tape
from funcgrad._engine.outcome import Outcome, joined
from funcgrad._engine.plan import Attempt, Plan
from funcgrad._engine.runner import Runner
from funcgrad._engine.tape import Tape
from funcgrad._engine.verification import dense_gradient
from funcgrad._model.bound import BoundModel, Evaluation
from funcgrad._runtime.memory import ALWAYS_FITS
from funcgrad._runtime.sizes import norms_of
from funcgrad._trees.tree import PyTree, with_matching_names
from funcgrad._verify.comparison import Trial
from funcgrad._verify.derivatives import (
    Derivative,
    GaussNewtonProduct,
    Gradient,
    HessianProduct,
    probe_values,
    random_direction,
)
from funcgrad._verify.isolation import outside_the_call, plain_batch, plain_tensor
from funcgrad._verify.reference import NamedTensors
from funcgrad._verify.sharded import verified_names
from funcgrad._verify.tolerance import LOSS, TensorLookup

# In bytes that the forward pass produces.
_SMALL_PROBLEM = ALWAYS_FITS // 4
# Up to this many of a chunk's products are compared, as one weighted sum.
_MOST_VECTORS = 4


def _gradient(recorded: Tape, vectors: Sequence[Sequence[Tensor]]) -> list[Outcome]:
    return [as_dense(recorded.loss, recorded.grad([recorded.loss], [None], recorded.leaves, retain_graph=False))]


_GRADIENT = CurvatureKind(lambda record: record(tape.gradient), _gradient)


@dataclass(frozen=True)
class _Problem:
    """A route on one batch, outside the call's transforms."""

    bound: BoundModel
    plan: Plan
    batch: Batch
    names: Sequence[str]
    """The parameters that are differentiated."""
    is_whole: bool

    def run(self, matrix: CurvatureKind, stacks: Sequence[Tensor]) -> Outcome:
        runner = Runner(self.bound.at_own_values())
        point = {name: plain_tensor(p) for name, p in self.bound.values.items()}

        def evaluated(attempt: Attempt, leaves: Sequence[Tensor]) -> AbstractContextManager[Evaluation]:
            return runner.evaluated(attempt, self.batch, {**point, **dict(zip(self.names, leaves))})

        with outside_the_call():
            other = DOUBLE_BACKWARD if self.plan.route == FORWARD_OVER_REVERSE else FORWARD_OVER_REVERSE
            plan = replace(self.plan, chunk_size=len(stacks[0]), ruled_out={other: None})
            products = Products([point[name] for name in self.names], plan.chunk_size, False, self.bound.model, plan)
            # The factors of each chunk are emptied when the next is asked for.
            parts = [done.result.map(Tensor.detach) for done in products.chunks(matrix, evaluated, stacks)]
            return joined(parts, [len(part.values[0]) for part in parts])

    def found(self, outcome: Outcome, weights: Mapping[int, float]) -> TensorLookup:
        """The weighted sum of the outcome's products with these indices."""

        def tensor(name: str) -> Tensor:
            if name == LOSS:
                return outcome.values[0][0]
            product = functools.partial(
                dense_gradient, outcome.uses, self.names.index(name), self.bound.originals[name]
            )
            return functools.reduce(torch.add, (weight * product(number) for number, weight in weights.items()))

        return tensor

    def gradient_trial(self, result: TensorLookup | None = None) -> Trial:
        def rerun() -> TensorLookup:
            with outside_the_call():
                params = [self.bound.originals[name] for name in self.names]
                zeros = [p.new_zeros(()).expand(1, *p.shape) for p in params]
            return self.found(self.run(_GRADIENT, zeros), {0: 1.0})

        return Trial(self.batch.uncut or self.batch, Gradient(names=self.names), result, rerun)


def _problems(bound: BoundModel, plan: Plan, batch: Batch, names: Sequence[str], size: int) -> Iterator[_Problem]:
    """The first few samples of a large batch, and then the whole, for a model that has no reference on those."""
    # BatchNorm maps two samples to plus and minus one, and leaves the layers before it only rounding.
    few = 8 if any(module.training and hasattr(module, "running_mean") for module in bound.members) else 2
    names = verified_names(bound, names)
    with outside_the_call():
        batch = plain_batch(batch)
        is_large = size > _SMALL_PROBLEM and (batch.size or 0) > few and not batch.undecided
        head = batch.part(0, few) if is_large else None
    if head is not None:
        yield _Problem(bound, plan, head, names, is_whole=False)
    yield _Problem(bound, plan, batch, names, is_whole=True)


@dataclass
class ProductResult:
    """`as_params` puts the leaves that are differentiated into a dict, and the loss was multiplied by `scale`."""

    chunk: ProductChunk
    as_params: Callable[[Sequence[Tensor]], PyTree]
    scale: float = 1.0

    @property
    def attempt(self) -> Attempt:
        return self.chunk.attempt

    @property
    def kind(self) -> Hashable:
        return self.chunk.matrix

    @property
    def count(self) -> int:
        return len(self.chunk.items)

    def values(self) -> Mapping[str, Tensor]:
        return self.as_params(self.chunk.params)

    def trials(self, bound: BoundModel, batch: Batch, has_drawn: bool) -> Iterator[Sequence[Trial]]:
        name_of = {id(p): name for name, p in with_matching_names(self.values(), bound.values).items()}
        names = [name_of[id(p)] for p in self.chunk.params]
        for problem in _problems(bound, self.attempt.plan, batch, names, self.attempt.size):
            with outside_the_call():
                trials = self.trials_of(problem)
            yield trials

    def trials_of(self, problem: _Problem) -> list[Trial]:
        chunk = self.chunk
        returned = chunk.outcome.map(plain_tensor)
        numbers = sorted({(self.count - 1) * i // (_MOST_VECTORS - 1) for i in range(_MOST_VECTORS)})
        point = {name: plain_tensor(problem.bound.values[name]) for name in problem.names}
        is_returned = problem.is_whole and self.scale != 0 and len(point) == len(chunk.params)
        given = [stack[chunk.items.start : chunk.items.stop] for stack in chunk.stacks if is_returned]
        stacks = [plain_tensor(stack)[numbers].to(p) for stack, p in zip(given, point.values())]
        has_own_vectors = is_returned and _shows_everything(stacks)
        if not has_own_vectors:
            directions = [random_direction(point, seed) for seed in range(min(2, self.count))]
            stacks = [torch.stack([direction[name] for direction in directions]) for name in point]
        weights = probe_values([len(stacks[0])], torch.ones((), device="cpu")).tolist()
        vector: NamedTensors = {
            name: functools.reduce(torch.add, map(torch.mul, stack, weights)) for name, stack in zip(point, stacks)
        }
        result = None
        if has_own_vectors:
            result = problem.found(returned, {number: w / self.scale for number, w in zip(numbers, weights)})
        rerun = lambda: problem.found(problem.run(chunk.matrix, stacks), dict(enumerate(weights)))
        product = GaussNewtonProduct(vector) if chunk.matrix is GAUSS_NEWTON else HessianProduct(vector)
        gradient = problem.gradient_trial()
        kept_bytes = 0 if self.attempt.has_checkpoints else self.attempt.size
        trials = [Trial(gradient.batch, product, result, rerun, gradient, kept_bytes)]
        if chunk.matrix is HESSIAN_AND_GRADIENT:
            uses = [(~index, factors) for index, factors in returned.uses if index < 0]
            own = problem.found(returned._replace(uses=uses), {0: 1.0}) if is_returned else None
            trials.append(problem.gradient_trial(own))
        return trials


def _shows_everything(stacks: Sequence[Tensor]) -> bool:
    """Whether the vectors have a part in every parameter, and products that stand out from rounding."""
    sizes = norms_of(stack for stack in stacks if stack.numel())
    return all(sizes) and 0.01 <= math.hypot(*sizes) < math.inf


@dataclass
class LossResult:
    """An objective's value. The caller differentiates it, and the nearest route to that is autograd on stand-ins."""

    attempt: Attempt
    params: Mapping[str, Tensor]
    loss: Tensor
    kind = "loss"
    count = 1

    def values(self) -> Mapping[str, Tensor]:
        return self.params

    def trials(self, bound: BoundModel, batch: Batch, has_drawn: bool) -> Iterator[Sequence[Trial]]:
        plan = replace(self.attempt.plan, route=DOUBLE_BACKWARD, order=1, has_inner_derivative=False)
        for problem in _problems(bound, plan, batch, list(bound.values), self.attempt.size):
            trial = problem.gradient_trial()
            if problem.is_whole and not has_drawn:
                yield [Trial(trial.batch, Derivative(), lambda _: plain_tensor(self.loss), trial.rerun), trial]
            else:
                yield [trial]
