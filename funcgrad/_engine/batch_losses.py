"""Refuse a loss that has a gradient on a batch and none on a sample alone, as InfoNCE with in-batch negatives does.

Alone, such a loss is a constant. So samples whose losses are all alike are examined: they are run together in plain
autograd, and a parameter that has a gradient there must have one for some sample alone too.
"""

import functools
import math
from collections.abc import Hashable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from funcgrad._data.batch import Batch
from funcgrad._data.samples import SampleGroup, with_rows
from funcgrad._engine import failures
from funcgrad._model.bound import BoundModel
from funcgrad._runtime import autocast
from funcgrad._runtime.devices import rounding
from funcgrad._runtime.interrupts import causing_interrupt
from funcgrad._runtime.sizes import norms_of
from funcgrad._state.random import RandomState
from funcgrad._torch import levels
from funcgrad._verify.isolation import isolated, plain_batch
from funcgrad._verify.reference import Reference

# A supervised contrastive or triplet loss needs enough samples for a pair of one class.
_BATCH_SIZES = (2, 8, 64)
_LARGEST_MARGIN = 2

_have_gradients: WeakIdKeyDictionary = WeakIdKeyDictionary()
"""For each model, the kinds of call in which a sample alone has been seen to have a loss of its own."""

_REFUSAL = (
    "The loss has a gradient on a batch but none on a sample alone, so per-sample gradients would be zero. It "
    "compares the samples of a batch with each other, as InfoNCE does. For the gradient of each sample's term, with "
    "the rest of the batch as its negatives, call per_sample_jacobians(model, funcgrad.Samples([batch]), "
    'forward=terms), where terms(model, batch) is the loss with reduction="none". Clipping those bounds no sample\'s '
    "effect, since each is a part of every term. For that, give each sample negatives of its own."
)


class BatchLossCheck:
    """For one call. `kind` is equal for calls that run the same code."""

    def __init__(self, bound: BoundModel, kind: Hashable) -> None:
        self.bound = bound
        self.kind = kind
        self.known = _have_gradients.setdefault(bound.model, set())
        self.samples: list[Batch] = []
        self.losses: list[Tensor] = []
        self.tried = 1
        """The size of the largest batch that has been run."""

    def add(self, group: SampleGroup, losses: list[Tensor]) -> None:
        """Look at the first samples of a group, given the losses of its chunks."""
        room = _BATCH_SIZES[-1] - len(self.samples)
        if self.kind in self.known or not (room and losses):
            return
        # Inside `functional_call` under a transform, the model has no real parameters to run with.
        if any(map(levels.is_wrapped, self.bound.model.parameters())):
            return
        with isolated(self.bound) as random:
            self.losses += torch.cat([levels.first_sample(own).detach() for own in losses])[:room].unbind()
            if len(self.losses) > 1 and self.losses_differ():
                self.known.add(self.kind)
                return
            try:
                self.samples += [_as_rows(group.sample(i)) for i in range(min(room, len(group.places)))]
                has_only_batch_gradient = self.has_only_batch_gradient(random)
            except Exception as error:
                # A model may take only one sample at a time, and then it has no gradient on a batch.
                if causing_interrupt(error) or failures.is_our_fault(error):
                    raise
                return
        if has_only_batch_gradient:
            raise ValueError(_REFUSAL)

    @functools.cached_property
    def tolerance(self) -> float:
        """Terms that cancel in a sample's loss leave their rounding behind."""
        params = list(self.bound.originals.values())
        device = params[0].device
        return math.sqrt(max(rounding(dtype, device) for dtype in autocast.dtypes_used(params, device)))

    def losses_differ(self) -> bool:
        """A constant may carry the rounding of terms that cancel, if it is zero or a margin. A larger one does not."""
        losses = torch.stack(self.losses)
        finite = [loss for loss in losses.tolist() if math.isfinite(loss)]
        if not finite:
            return False
        size = max(map(abs, finite))
        own_rounding = min(64 * torch.finfo(losses.dtype).eps, self.tolerance) * size
        return max(finite) - min(finite) > max(own_rounding, self.tolerance if size <= _LARGEST_MARGIN else 0)

    def has_only_batch_gradient(self, random: RandomState) -> bool:
        joinable = [sample for sample in self.samples if sample.size and self.samples[0].can_join(sample)]
        for size in sorted({min(size, len(joinable)) for size in _BATCH_SIZES}):
            if size <= self.tried:
                continue
            self.tried = size
            samples = joinable[:size]
            of_batch = self.gradient_norms(functools.reduce(Batch.joined, samples), random)
            total = math.hypot(*of_batch)
            if not total > 0:
                continue
            alone = [self.gradient_norms(sample, random) for sample in samples]
            if random.has_moved():
                # Other draws may leave other parameters out, so only the whole gradient is compared.
                of_batch, alone = [total], [[math.hypot(*norms)] for norms in alone]
            # The gradient of a sum is at most `size` times that of its largest term.
            share = min(self.tolerance, 0.5 / size)
            for norm, *own in zip(of_batch, *alone):
                if norm > self.tolerance * total and not any(each > share * norm for each in own):
                    return True
            self.known.add(self.kind)
            break
        return False

    def gradient_norms(self, batch: Batch, random: RandomState) -> list[float]:
        """For each parameter."""
        random.rewind()
        _, grads = Reference(self.bound.at_own_values(), copies=True).gradient(batch)
        return norms_of(grads.values())


def _as_rows(sample: Batch) -> Batch:
    """A copy that can be joined with others."""
    sample = plain_batch(sample.uncut or sample).cloned()
    return sample if sample.size else with_rows(sample, sample.row_axis)
