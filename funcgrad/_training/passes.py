"""The model's passes on one training batch: its gradient, and the derivative of that in the parameters and weights."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, TypeVar

from torch import Tensor

from funcgrad._curvature.hessian import HESSIAN
from funcgrad._curvature.products import DOUBLE_BACKWARD, ProductChunk, as_dense
from funcgrad._curvature.verification import LossResult, ProductResult
from funcgrad._data.batch import Batch
from funcgrad._engine.batch_statistics import BatchNormCheck
from funcgrad._engine.driver import BatchDriver, FinishedChunk
from funcgrad._engine.plan import Attempt
from funcgrad._engine.runner import Runner
from funcgrad._engine.tape import Tape
from funcgrad._engine.verification import Verifier
from funcgrad._factors.parameter_grads import accumulator_like
from funcgrad._model.bound import BoundModel
from funcgrad._runtime.autocast import without_autocast
from funcgrad._runtime.devices import wide_dtype
from funcgrad._runtime.sizes import norms_of
from funcgrad._state.random import RandomState
from funcgrad._state.snapshot import Snapshot
from funcgrad._training import sample_cut
from funcgrad._training.carried_state import Changes, PassChanges
from funcgrad._training.sample_cut import CutEdge, Outline
from funcgrad._verify.reference import NamedTensors

T = TypeVar("T")
Weighting = Callable[[Tensor], AbstractContextManager[None]]
"""Makes a context in which a backward pass gives the samples these weights."""


class BatchGradient(NamedTuple):
    loss: Tensor
    grads: NamedTensors
    """Without the parameters that the pass did not use, which an optimiser skips."""
    random: RandomState
    """The generators that the pass has drawn from, as they were before it."""
    changes: Changes
    """What it would have left in the model."""


class BatchProducts(NamedTuple):
    """For each vector v: the derivatives of `v . gradient`."""

    loss: Tensor
    products: list[NamedTensors]
    """In the parameters: the Hessian times v."""
    slopes: Tensor | None
    """In the samples' weights, `(vectors, samples)`. None if the graph has no cut."""


class BatchPasses:
    """In plain autograd under funcgrad's rules, so that dropout draws what it does in the user's own loop."""

    def __init__(self, bound: BoundModel) -> None:
        self.bound = bound
        self.batch_norm_check = BatchNormCheck(bound, "a sample has no part of the loss that could be given a weight")
        self.runner = Runner(bound, batch_norm_check=self.batch_norm_check)
        self.verifier = Verifier(bound)
        self.cuts: dict[tuple[object, ...], list[CutEdge] | None] = {}
        params = list(bound.values.values())
        self.like = max((accumulator_like(p.detach()) for p in params), key=Tensor.element_size)
        """It has the dtype and device of weights and scores."""
        self.drivers = {order: BatchDriver(order, params, bound.model) for order in (1, 2)}

    def gradient(self, params: NamedTensors, batch: Batch) -> BatchGradient:
        by_id = {id(self.bound.originals[name]): p for name, p in params.items()}

        def work(recorded: Tape, snapshot: Snapshot) -> tuple[Tensor, NamedTensors, PassChanges]:
            return recorded.loss.detach(), _gradient(list(params), recorded), PassChanges(snapshot, by_id)

        def verification_error(attempt: Attempt, result: tuple[Tensor, NamedTensors, PassChanges]) -> str | None:
            return self.verifier.verification_error(LossResult(attempt, params, result[0]), batch)

        done = self.run(1, params, batch, work, verification_error)
        done.random.forget_unused()
        loss, grads, changes = done.result
        return BatchGradient(loss, grads, done.random, changes.to_carry())

    def weighted_gradient(self, params: NamedTensors, batch: Batch, weights: Tensor) -> NamedTensors | None:
        """None if the graph has no cut."""

        def work(recorded: Tape, weighted: Weighting | None) -> NamedTensors | None:
            if weighted is None:
                return None
            with weighted(weights):
                return _gradient(list(params), recorded)

        return self.run_with_cut(1, params, batch, work)

    def products(
        self, params: NamedTensors, batch: Batch, vectors: Sequence[NamedTensors], verifies: bool = True
    ) -> BatchProducts:
        """All vectors share one forward and one backward pass."""

        def work(recorded: Tape, weighted: Weighting | None) -> BatchProducts:
            weights = self.like.new_ones(batch.size or 0).requires_grad_()
            with nullcontext() if weighted is None else weighted(weights):
                grads = recorded.grad([recorded.loss], [None], recorded.leaves, retain_graph=True)
            used = {name: grad.to_dense() for name, grad in zip(params, grads) if grad is not None}
            products = []
            slopes = self.like.new_zeros(len(vectors), len(weights))
            for number, vector in enumerate(vectors):
                names = [name for name in vector if name in used]
                scale = _scale_for(vector)
                *product, slope = recorded.grad(
                    [used[name] for name in names],
                    [(vector[name] * scale).to(used[name].dtype) for name in names],
                    [*recorded.leaves, weights],
                    retain_graph=number < len(vectors) - 1,
                    create_graph=False,
                )
                products.append({name: wide(t.to_dense()) / scale for name, t in zip(params, product) if t is not None})
                if slope is not None:
                    slopes[number] = slope / scale
            return BatchProducts(recorded.loss.detach(), products, None if weighted is None else slopes)

        def verification_error(attempt: Attempt, result: BatchProducts) -> str | None:
            outcome = as_dense(result.loss, [result.products[0].get(name) for name in params]).map(lambda t: t[None])
            stacks = [vectors[0].get(name, p.new_zeros(()).expand_as(p))[None] for name, p in params.items()]
            chunk = ProductChunk(attempt, HESSIAN, list(params.values()), stacks, range(1), outcome)
            return self.verifier.verification_error(
                ProductResult(chunk, lambda leaves: dict(zip(params, leaves))), batch
            )

        return self.run_with_cut(2, params, batch, work, verification_error if verifies else None)

    def run_with_cut(
        self,
        order: int,
        params: NamedTensors,
        batch: Batch,
        work: Callable[[Tape, Weighting | None], T],
        verification_error: Callable[[Attempt, T], str | None] | None = None,
    ) -> T:
        """`work` also gets a context that gives the samples weights. A new kind of graph first needs its cut found."""
        size = batch.size or 0

        def work_if_known(recorded: Tape, snapshot: Snapshot) -> T | _NewGraph:
            graph = sample_cut.nodes_in_order(recorded.loss)
            outline = sample_cut.outline_of(graph)
            kind = sample_cut.kind_of_graph(outline, size)
            if kind not in self.cuts:
                return _NewGraph(kind, outline)
            cut = self.cuts[kind]
            return work(recorded, None if cut is None else functools.partial(sample_cut.weighted, graph, cut))

        def error_if_known(attempt: Attempt, result: T | _NewGraph) -> str | None:
            if verification_error is None or isinstance(result, _NewGraph):
                return None
            return verification_error(attempt, result)

        while True:
            done = self.run(order, params, batch, work_if_known, error_if_known)
            if not isinstance(done.result, _NewGraph):
                return done.result
            done.random.rewind()
            outline_of = lambda recorded, _: sample_cut.outline_of(sample_cut.nodes_in_order(recorded.loss))
            larger = self.run(order, params, batch.joined(batch.part(0, 1)), outline_of)
            larger.random.rewind()
            self.cuts[done.result.kind] = sample_cut.find_cut(done.result.outline, larger.result, size)

    def run(
        self,
        order: int,
        params: NamedTensors,
        batch: Batch,
        work: Callable[[Tape, Snapshot], T],
        verification_error: Callable[[Attempt, T], str | None] | None = None,
    ) -> FinishedChunk[T]:
        def compute(attempt: Attempt) -> T:
            def backward_pass(recorded: Tape) -> T:
                # A training loop leaves autocast before its backward pass.
                with without_autocast(self.like.device):
                    return work(recorded, state.snapshot)

            with self.runner.saved_state(attempt, [batch]) as state:
                return self.runner.on_tape(attempt, batch, params, backward_pass, state)

        name = DOUBLE_BACKWARD if order == 2 else "a backward pass"
        return self.drivers[order].run(name, compute, verification_error)


class _NewGraph(NamedTuple):
    kind: tuple[object, ...]
    outline: Outline


def _gradient(names: Sequence[str], recorded: Tape) -> NamedTensors:
    uses = recorded.pullback([recorded.loss], [None], retain_graph=False, create_graph=False)
    return {names[index]: factors.cotangent for index, factors in uses}


def wide(tensor: Tensor) -> Tensor:
    """In float32 or better."""
    return tensor.to(wide_dtype(tensor.dtype))


def _scale_for(vector: NamedTensors) -> float:
    """A power of two that brings its norm near one. A learning rate times a gradient would underflow in float16."""
    norm = math.hypot(*norms_of(vector.values()))
    return 2.0 ** -max(math.frexp(norm)[1], -100)
