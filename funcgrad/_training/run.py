"""A training run that can be replayed and differentiated.

A step maps the state s = (parameters p, optimiser state) to U(s, g), with g the gradient of the batch's loss at p. If a
is the derivative of a measure in the new state, and v = a dU/dg, then its derivative in s is a dU/ds plus H v in the
parameters, and that in a sample's weight is v times the gradient of the sample's part of the loss.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from funcgrad._data.batch import Batch
from funcgrad._errors import TransformError
from funcgrad._runtime import autocast
from funcgrad._runtime.devices import rounding
from funcgrad._runtime.ranks import Ranks
from funcgrad._runtime.spool import Spool
from funcgrad._state.random import RandomState
from funcgrad._training.carried_state import CarriedState, require_same_result
from funcgrad._training.checkpoints import Checkpoints, StateStore
from funcgrad._training.loss_parts import LossParts
from funcgrad._training.optimizer import OptimizerState, ParameterUpdates, Settings
from funcgrad._training.passes import BatchGradient, BatchPasses, wide
from funcgrad._trees import tree
from funcgrad._verify.reference import NamedTensors, backward

TrainingState = tuple[NamedTensors, OptimizerState]
"""The parameters and the optimiser's state."""
Adjoint = dict[tuple[str, str], Tensor]
"""The derivative of one measure in a training state, by parameter name and state entry. What is missing is zero."""
Advance = Callable[[int], object]
"""Counts steps on a progress bar."""

_PARAMETER = ""
_DEPEND_ONLY_ON_STEP = ("step", "mu_product")
# As in torch.nn.utils.clip_grad_norm_.
_CLIPPING_EPS = 1e-6
_DEPENDS_ON_PARAMETERS = (
    "Its value comes from the parameters of earlier steps, in a way that is not differentiated. Put that module in "
    "eval mode, or turn off what updates it."
)
_DIFFERS_BETWEEN_RANKS = "Each rank of a group would have its own value. Pass it in the batch."


@dataclass(frozen=True)
class TrainingStep:
    """What a replay needs."""

    batch: Callable[[], Batch] | None
    """None on a rank that has nothing to add to this step."""
    samples: slice
    share: float
    """What the batch's loss counts among those of all ranks."""
    groups: list[Settings]
    random: RandomState
    loss: Tensor | None
    changes_state: bool = False

    @property
    def has_drawn(self) -> bool:
        return bool(self.random.states)


class TrainingRun:
    def __init__(
        self,
        passes: BatchPasses,
        updates: ParameterUpdates,
        max_grad_norm: float | None,
        store: StateStore,
        spool: Spool | None,
        ranks: Ranks | None,
    ) -> None:
        self.passes = passes
        self.parts = LossParts(passes)
        self.updates = updates
        self.max_grad_norm = max_grad_norm
        self.store = store
        self.spool = spool
        self.checkpoints = Checkpoints(store)
        self.ranks = ranks
        self.steps: list[TrainingStep] = []
        self.sample_count = 0
        self.carried = CarriedState(passes.bound.members)
        """After the steps so far."""
        self.control = self.carried
        """What those steps would have left if the parameters had stayed as they began. In a group, nothing."""
        self.carried_at_checkpoints: dict[int, CarriedState] = {}

    def train(
        self, state: TrainingState, batches: Iterator[Batch], settings: Iterator[list[Settings]], advance: Advance
    ) -> NamedTensors:
        """The first run. It reads each batch just before its step, so a loader draws what it does in a plain loop."""
        start = state[0]
        for batch in batches if self.ranks is None else _until_all_end(self.ranks, batches):
            self.checkpoints.offer(len(self.steps), state)
            earlier = self.carried_at_checkpoints
            self.carried_at_checkpoints = {step: earlier.get(step, self.carried) for step in self.checkpoints.steps}
            share = 1.0 if self.ranks is None else self.parts.share_of_rank(self.ranks, batch)
            groups = next(settings)
            record = functools.partial(self.record, state[0], start, batch, share, groups)
            (grads,) = self.added_up(state[0], 1, record)
            state = self.updated(state, grads, groups)
            advance(1)
        return state[0]

    def record(
        self, params: NamedTensors, start: NamedTensors, batch: Batch | None, share: float, groups: list[Settings]
    ) -> list[NamedTensors]:
        """Add a step, and return this rank's part of its gradient. `start` are the parameters of the first step."""
        size = 0 if batch is None else batch.size or 0
        samples = slice(self.sample_count, self.sample_count + size)
        self.sample_count += size
        if batch is None or not share:
            self.steps.append(TrainingStep(None, samples, 0.0, groups, RandomState(), None))
            return [{}]
        kept = (lambda: batch) if self.spool is None else batch.kept(self.spool)
        with self.carried.applied():
            gradient = self.passes.gradient(params, batch)
            step = TrainingStep(kept, samples, share, groups, gradient.random, gradient.loss, bool(gradient.changes))
            if not any(earlier.batch for earlier in self.steps):
                with step.random.replayed():
                    self.parts.require_parts(params, batch, step.has_drawn)
        self.steps.append(step)

        def in_state(carried: CarriedState) -> NamedTensors:
            return _with_loss(self.gradient_again(params, carried, step, batch))

        self.require_exact(in_state, _with_loss(gradient))
        self.carried = self.carried.followed_by(gradient.changes)
        if params is start and self.ranks is None:
            self.control = self.carried
        elif step.changes_state and self.ranks is None:
            self.control = self.control.followed_by(self.gradient_again(start, self.control, step, batch).changes)
        return [_scaled(gradient.grads, share)]

    def require_exact(
        self, compute: Callable[[CarriedState], NamedTensors], expected: NamedTensors | None = None
    ) -> None:
        """Raise if a result depends on the parameters of earlier steps through the carried state."""
        remedy = _DEPENDS_ON_PARAMETERS if self.ranks is None else _DIFFERS_BETWEEN_RANKS
        require_same_result(self.carried, self.control, compute, remedy, expected)

    def gradient_again(
        self, params: NamedTensors, carried: CarriedState, step: TrainingStep, batch: Batch
    ) -> BatchGradient:
        with carried.applied(), step.random.replayed():
            return self.passes.gradient(params, batch)

    def replayed_gradient(
        self, params: NamedTensors, carried: CarriedState, step: TrainingStep, weights: Tensor | None = None
    ) -> tuple[NamedTensors, CarriedState]:
        """The gradient, and the carried state after the step. `weights` are for all samples of the run."""
        after = carried

        def own() -> list[NamedTensors]:
            nonlocal after
            if step.batch is None:
                return [{}]
            batch = step.batch()
            if weights is None or step.changes_state:
                _, grads, _, changes = self.gradient_again(params, carried, step, batch)
                after = carried.followed_by(changes)
            if weights is not None:
                with carried.applied(), step.random.replayed():
                    grads = self.parts.weighted_gradient(params, batch, weights[step.samples], step.has_drawn)
            return [_scaled(grads, step.share)]

        (total,) = self.added_up(params, 1, own)
        return total, after

    def added_up(
        self, params: NamedTensors, count: int, compute: Callable[[], list[NamedTensors]]
    ) -> list[NamedTensors]:
        """`count` vectors, each summed over the ranks. A parameter is missing only if it is on all."""
        if self.ranks is None:
            return compute()
        totals = [{name: torch.zeros_like(wide(p)) for name, p in params.items()} for _ in range(count)]
        uses = self.passes.like.new_zeros(len(params))
        vectors = compute()
        for total, vector in zip(totals, vectors):
            for name, tensor in vector.items():
                total[name].copy_(tensor)
        uses.copy_(uses.new_tensor([any(name in vector for vector in vectors) for name in params]))
        self.ranks.add_up([*tree.tensors(totals), uses])
        used = [name for name, use in zip(params, uses.tolist()) if use]
        return [{name: total[name] for name in used} for total in totals]

    def updated(self, state: TrainingState, grads: NamedTensors, groups: list[Settings]) -> TrainingState:
        params, optimizer_state = state
        grads = {name: grad.to(params[name].dtype) for name, grad in grads.items()}
        if self.max_grad_norm is not None and grads:
            norms = [torch.linalg.vector_norm(grad).to(self.passes.like) for grad in grads.values()]
            factor = (self.max_grad_norm / (torch.linalg.vector_norm(torch.stack(norms)) + _CLIPPING_EPS)).clamp(max=1)
            grads = {name: grad * factor.to(grad) for name, grad in grads.items()}
        return self.updates(params, grads, optimizer_state, groups)

    def retrained(self, weights: Tensor, advance: Advance) -> NamedTensors:
        """The parameters after the same run with these weights on the samples."""
        state, carried = self.store.get(0), self.carried_at_checkpoints[0]
        for step in self.steps:
            grads, carried = self.replayed_gradient(state[0], carried, step, weights)
            state = self.updated(state, grads, step.groups)
            advance(1)
        return state[0]

    def weight_derivatives(self, gradients: Sequence[NamedTensors], advance: Advance) -> Tensor:
        """`(measures, samples)`, from the measures' gradients in the trained parameters."""
        adjoints: list[Adjoint] = [{(name, _PARAMETER): t for name, t in own.items()} for own in gradients]
        derivatives = self.passes.like.new_zeros(len(adjoints), self.sample_count)
        for step, state, carried, grads in self.in_reverse():
            vectors = self.through_update(adjoints, state, grads, step.groups)
            compute = functools.partial(self.through_gradient, state[0], carried, step, vectors, derivatives)
            for adjoint, product in zip(adjoints, self.added_up(state[0], len(vectors), compute)):
                for name, tensor in product.items():
                    adjoint[name, _PARAMETER] = adjoint[name, _PARAMETER] + tensor
            del vectors, compute
            advance(1)
        return derivatives

    def in_reverse(self) -> Iterator[tuple[TrainingStep, TrainingState, CarriedState, NamedTensors]]:
        """Each step with the state before it and its gradient, computed again from the checkpoint before it."""
        for start, stop in reversed(list(itertools.pairwise([*self.checkpoints.steps, len(self.steps)]))):
            state = self.store.get(start)
            carried = {start: self.carried_at_checkpoints[start]}
            for number in range(start, stop):
                grads, carried[number + 1] = self.replayed_gradient(state[0], carried[number], self.steps[number])
                self.store.put(("replay", number), (state, grads))
                if number + 1 < stop:
                    state = self.updated(state, grads, self.steps[number].groups)
            for number in reversed(range(start, stop)):
                state, grads = self.store.pop(("replay", number))
                yield self.steps[number], state, carried[number], grads

    def through_update(
        self, adjoints: list[Adjoint], state: TrainingState, grads: NamedTensors, groups: list[Settings]
    ) -> list[NamedTensors]:
        """Take each adjoint back through the optimiser's step, in place, and return its derivative in the gradient."""
        state, grads = tree.map_tensors(lambda t: wide(t).detach(), (state, grads))
        inputs = _differentiable(state)
        leaves = [tensor.requires_grad_() for tensor in (*inputs.values(), *grads.values())]
        with torch.enable_grad():
            outputs = _differentiable(self.updated(state, grads, groups))
        vectors = []
        for number, adjoint in enumerate(adjoints):
            roots = [outputs[key] for key in adjoint]
            found = backward(roots, leaves, list(adjoint.values()), retain_graph=number < len(adjoints) - 1)
            adjoints[number] = {key: t for key, t in zip(inputs, found) if t is not None}
            vectors.append({name: t for name, t in zip(grads, found[len(inputs) :]) if t is not None})
        return vectors

    def through_gradient(
        self,
        params: NamedTensors,
        carried: CarriedState,
        step: TrainingStep,
        vectors: list[NamedTensors],
        derivatives: Tensor,
    ) -> list[NamedTensors]:
        """Fill in the derivatives in the step's weights, and return this rank's part of the Hessian products."""
        if step.batch is None or step.loss is None:
            return [{} for _ in vectors]
        with carried.applied(), step.random.replayed():
            loss, products, slopes = self.parts.products(params, step.batch(), vectors, step.has_drawn)
        assert slopes is not None, "either route gives them"
        self.require_same_loss(float(step.loss), float(loss))
        derivatives[:, step.samples] = step.share * slopes
        return [_scaled(product, step.share) for product in products]

    def require_same_loss(self, first: float, now: float) -> None:
        """The pass for second derivatives rounds in its own way, and an accelerator adds in no fixed order."""
        device = self.passes.like.device
        dtypes = autocast.dtypes_used(self.passes.bound.values.values(), device)
        tolerance = 10 * math.sqrt(max(rounding(dtype, device) for dtype in dtypes))
        # A loss near zero still has the rounding of the terms that cancel in it.
        initial = next(float(step.loss) for step in self.steps if step.loss is not None)
        if abs(now - first) > min(tolerance, 0.2) * max(abs(first), abs(initial)):
            raise TransformError(
                f"A training step had the loss {first:.6g}, and has {now:.6g} when it is replayed, so the derivative "
                f"would be that of another run. The code reads state that cannot be put back, such as a file or the "
                f"clock. Pass that in the batch."
            )


def _differentiable(state: TrainingState) -> dict[tuple[str, str], Tensor]:
    params, optimizer_state = state
    tensors = {(name, _PARAMETER): p for name, p in params.items()}
    for name in params:
        tensors |= {(name, key): t for key, t in optimizer_state[name].items() if key not in _DEPEND_ONLY_ON_STEP}
    return tensors


def _with_loss(gradient: BatchGradient) -> NamedTensors:
    """The loss is under the empty name, which no parameter has."""
    return {"": gradient.loss, **gradient.grads}


def _scaled(vector: NamedTensors, factor: float) -> NamedTensors:
    return vector if factor == 1 else {name: factor * tensor for name, tensor in vector.items()}


def _until_all_end(ranks: Ranks, batches: Iterator[Batch]) -> Iterable[Batch | None]:
    """A rank whose batches have run out still takes part in the steps of the others."""
    while True:
        batch = next(batches, None)
        if not any(ranks.gather(batch is not None)):
            return
        yield batch if batch is not None and batch.size else None
