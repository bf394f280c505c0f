"""Refuse a value that is no loss of a sample alone: one that couples samples, or a squeezed prediction.

A batch of one shows neither, so the first samples of a call also run as one batch, once for each kind of call.
"""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from funcgrad._data.batch import Batch
from funcgrad._data.samples import ListedGroup, SampleGroup, with_rows
from funcgrad._engine import failures
from funcgrad._engine.coupling import MOST_SAMPLES, CouplingTest, JoinedSamples
from funcgrad._engine.forward_passes import ForwardPasses
from funcgrad._errors import TransformError
from funcgrad._model import outputs
from funcgrad._model.bound import BoundModel
from funcgrad._model.loss import UnknownLoss, is_stock_loss
from funcgrad._model.loss_checks import TargetUse
from funcgrad._runtime.interrupts import causing_interrupt
from funcgrad._runtime.memory import is_out_of_memory
from funcgrad._state.random import RandomState
from funcgrad._torch import dispatch_modes, levels
from funcgrad._verify.isolation import isolated, outside_the_call, plain_batch, plain_tensor
from funcgrad._verify.reference import Reference

_examined: WeakIdKeyDictionary = WeakIdKeyDictionary()
"""For each model and kind of call, how many samples have been examined."""

_COUPLED = (
    "The loss compares the samples of a batch with each other, as InfoNCE does with in-batch negatives. On a sample "
    "alone that term is constant or has another value, so per-sample gradients would leave it out or change it. For "
    "the gradient of each sample's term within the batch, call per_sample_jacobians(model, funcgrad.Samples([batch]), "
    'forward=terms), where terms(model, batch) is the loss with reduction="none". Clipping those bounds no sample\'s '
    "effect, since each is a part of every term. For that, drop the term, or give each sample negatives of its own."
)


class CoupledLoss(ValueError, TransformError):
    """The loss is unsuitable, and no route is right for it. `check` reports it as it does other refusals."""


class BatchLossCheck:
    """For one call. `kind_of_model` is equal for calls that run the same code."""

    def __init__(self, bound: BoundModel, kind_of_model: int) -> None:
        self.bound = bound
        self.kind_of_model = kind_of_model
        self.examined: dict[int, int] = {} if bound.verify else _examined.setdefault(bound.model, {})
        self.samples: JoinedSamples | None = None
        self.seen: Counter[int] = Counter()
        """How many samples of each kind have been looked at. `samples` has those that could be joined."""
        self.chunk_size = 1

    def kind_of(self, batch: Batch) -> int:
        """A model may give a loss for a batch with labels, and a prediction for one without."""
        return hash((self.kind_of_model, *batch.spec.paths()))

    def add(self, group: SampleGroup, losses: Sequence[Tensor]) -> None:
        """Keep the first samples of a group, given the losses of its chunks. Once there are enough, examine them."""
        kind = self.kind_of(group.batches[0])
        count = min(len(group.places), MOST_SAMPLES - self.seen.total())
        if not (count and self.is_due(kind, len(group.places))):
            return
        with outside_the_call(), dispatch_modes.unrecorded():
            values = torch.cat(list(map(plain_tensor, losses)))[:count].tolist()
            if self.has_stock_criterion() and len(set(filter(math.isfinite, values))) > 1:
                self.examined[kind] = MOST_SAMPLES
                return
            self.seen[kind] += count
            self.chunk_size = max(self.chunk_size, *map(len, losses))
            self.keep(group.part(0, count), values)
        if self.seen.total() == MOST_SAMPLES:
            self.conclude()

    def is_due(self, kind: int, count: int) -> bool:
        """A call is examined again if it has several times as many samples as any before it."""
        examined = self.examined.get(kind, 0)
        is_new = examined < 2 or (examined < MOST_SAMPLES and count >= 4 * examined)
        # Inside `functional_call` under a transform, the model has no real parameters to run with.
        return is_new and not any(map(levels.is_wrapped, self.bound.model.parameters()))

    def has_stock_criterion(self) -> bool:
        """Whether all that follows the model is known to treat each sample by itself."""
        loss = self.bound.loss
        is_stock = is_stock_loss(loss) or loss is outputs.projection or self.bound.loss_checks.source == "cross-entropy"
        return is_stock and self.bound.forward is None

    def keep(self, group: SampleGroup, losses: list[float]) -> None:
        remaining = iter(losses)
        for own in group.batches:
            batch = plain_batch(own.uncut or own)
            is_listed = batch.size is None
            rows = with_rows(batch, batch.row_axis)
            ends = [rows.size or 0] if isinstance(group, ListedGroup) else list(range(1, len(losses) + 1))
            own_losses = list(itertools.islice(remaining, len(ends)))
            before = self.samples
            if not rows.size:
                continue
            if before is not None and before.batch.can_join(rows):
                ends = before.ends + [before.ends[-1] + end for end in ends]
                self.samples = JoinedSamples(before.batch.joined(rows), ends, before.losses + own_losses, is_listed)
            elif before is None or len(before.ends) == 1:
                self.samples = JoinedSamples(rows.cloned(), ends, own_losses, is_listed)

    def conclude(self) -> None:
        """Examine the samples that have been kept."""
        samples, self.samples = self.samples, None
        is_coupled = False
        if samples is not None and len(samples.ends) > 1:
            with dispatch_modes.unrecorded(), self.passes_on_several(samples.alone(0)) as (forward, random):
                is_coupled = CouplingTest(forward, samples, random).finds_coupling(self.chunk_size)
        elif samples is not None:
            self.require_loss(samples.batch)
        if is_coupled:
            raise CoupledLoss(_COUPLED)
        for kind, count in self.seen.items():
            self.examined[kind] = max(count, self.examined.get(kind, 0))

    def require_loss(self, batch: Batch) -> None:
        """A squeezed prediction for one sample is a scalar, as a loss is. For two samples only a loss still is."""
        may_be_prediction = self.bound.loss is None and self.bound.loss_checks.source in (None, "output")
        kind = self.kind_of(batch)
        if may_be_prediction and batch.size == 1 and kind not in self.examined and self.is_due(kind, 1):
            with self.passes_on_several(batch) as (forward, random):
                forward.run(plain_batch(batch).first_twice(), random)
            self.examined[kind] = 1

    @contextmanager
    def passes_on_several(self, sample: Batch) -> Iterator[tuple[ForwardPasses, RandomState]]:
        """Around forward passes on batches that hold this sample. It ends early if the model cannot take them."""
        bound = self.bound.at_own_values()
        with isolated(bound) as random:
            try:
                yield ForwardPasses(bound, bound.values, None, with_magnitudes=True), random
            except UnknownLoss as error:
                if not _compares_with_target(bound, plain_batch(sample)):
                    raise ValueError(
                        f"The scalar for one sample is a prediction, as a batch of several shows. {error}\nTo "
                        f"differentiate the prediction itself, pass loss=lambda output, target: output.sum()."
                    ) from None
            except Exception as error:
                if causing_interrupt(error) or (failures.is_our_fault(error) and not is_out_of_memory(error)):
                    raise


def _compares_with_target(bound: BoundModel, sample: Batch) -> bool:
    """Whether the output is a squeezed loss: the batch's target is used, and only after the model's last layer."""
    use = TargetUse(bound.forward)
    watched = copy.copy(bound)
    watched.forward = use.forward
    Reference(watched, copies=True).loss(sample)
    return use.is_after_layers
