"""The loop over small samples, without the rules.

Looking for a rule costs more than a small torch call does, and a loop of plain autograd seldom needs one. So the first
sample of a model runs both ways. If the two agree, and the calls are small, its samples run as in a hand-written loop,
but on copies of all that the model holds. Whatever is then out of the ordinary sends the chunk back to the rules.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from funcgrad._data.batch import Batch
from funcgrad._data.samples import SampleGroup
from funcgrad._engine import tape
from funcgrad._engine.outcome import Outcome
from funcgrad._engine.plan import Attempt
from funcgrad._engine.sample_passes import SamplePasses
from funcgrad._factors.factors import Dense, write_rows
from funcgrad._model.loss import criterion, predict
from funcgrad._model.model_state import ModelState, private_copy
from funcgrad._rules import registry, scope
from funcgrad._runtime import autocast
from funcgrad._runtime.interrupts import causing_interrupt
from funcgrad._runtime.memory import ALWAYS_FITS, is_out_of_memory
from funcgrad._runtime.sizes import norms_of
from funcgrad._state.random import note_draw
from funcgrad._state.state_holders import ChangeDetector
from funcgrad._torch import dispatch_modes
from funcgrad._verify.reference import only_wrappers_redirected
from funcgrad._verify.tolerance import Tolerance, exceeding

# The rules take about as long for each call as writing this many bytes does.
_BYTES_PER_CALL = 128 << 10
_FEWEST_SAMPLES = 4

_verdicts: WeakIdKeyDictionary = WeakIdKeyDictionary()
"""For each model and kind of call, whether it runs without the rules."""


class _Counter(scope.Observer):
    def __init__(self) -> None:
        self.calls = 0
        self.size = 0

    def produced(self, size: int) -> None:
        self.calls += 1
        self.size += size


class PlainLoop:
    def __init__(self, passes: SamplePasses, attempt: Attempt, state: ModelState) -> None:
        self.passes = passes
        self.attempt = attempt
        self.state = state
        self.held = list(state.snapshot.tensors.values())

    def outcome(self, group: SampleGroup) -> Outcome | None:
        """Dense gradients for the group's first samples. None if they are to run under the rules."""
        passes, attempt = self.passes, self.attempt
        wants_gradients = passes.request.work is tape.gradient and attempt.plan.factoring != "all"
        if (
            not wants_gradients
            or passes.differentiator.functional
            or registry.FROM_USERS
            or dispatch_modes.has_dispatch_mode()
        ):
            return None
        if any(tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta for tensor in self.held):
            return None
        verdicts = _verdicts.setdefault(passes.bound.model, {})
        # Only the rules show the model its parameters' `.grad`.
        kind = passes.verifier.kind_of_model, any(p.grad is not None for p in passes.bound.originals.values())
        if kind not in verdicts and len(group.places) >= _FEWEST_SAMPLES:
            verdicts[kind] = self.is_usable(group.sample(0))
            attempt.random.rewind()
        if not verdicts.get(kind):
            return None
        room = ALWAYS_FITS // (4 * max(1, sum(p.nbytes for p in passes.params)))
        outcome = self.try_run([group.sample(i) for i in range(min(len(group.places), max(1, room)))])
        if outcome is None:
            attempt.random.rewind()
        return outcome

    def is_usable(self, sample: Batch) -> bool:
        """Whether the calls are small, and plain torch gives what the rules give."""
        passes = self.passes
        attempt = self.attempt
        counter = _Counter()
        with scope.changed(observers=scope.with_observer(counter)):
            ruled = passes.of_sample(attempt, self.state, sample).map(lambda t: t[None])
        if attempt.warnings or counter.size + sum(t.nbytes for t in self.held) > counter.calls * _BYTES_PER_CALL:
            return False
        attempt.random.rewind()
        if (plain := self.try_run([sample])) is None:
            return False
        device = passes.params[0].device
        rows = [p.new_empty(1, *p.shape) for p in passes.params]
        with autocast.without_autocast(device):
            write_rows(ruled.uses, rows)
        expected, found = [ruled.values[0], *rows], plain.tensors()
        allowed = Tolerance.of(autocast.dtypes_used(passes.params, device), device).allowed(norms_of(expected))
        return not exceeding(norms_of(map(torch.sub, found, expected)), allowed)

    def try_run(self, samples: Sequence[Batch]) -> Outcome | None:
        try:
            return self.run(samples)
        except Exception as error:
            # The rules avoid the error, or raise it again.
            if causing_interrupt(error) is not None or is_out_of_memory(error):
                raise
            return None

    def run(self, samples: Sequence[Batch]) -> Outcome | None:
        """None if the model has changed a tensor that it holds, has reached a real parameter, or gives a NaN."""
        passes = self.passes
        bound = self.passes.bound
        snapshot = self.state.snapshot
        originals = list(bound.originals.values())
        real = [p for p in originals if p.requires_grad]
        scope.note_generators(snapshot.generators)
        note_draw()
        with torch.enable_grad():
            given = {id(original): p.detach().requires_grad_() for original, p in zip(originals, passes.params)}
            with (
                self.state.running(given, attached=False, copies=True) as run,
                scope.fresh(),
                only_wrappers_redirected(),
                bound.saved_state(samples) as fresh,
            ):
                columns = []
                sweep = ChangeDetector(fresh.snapshot.tables)
                for sample in samples:
                    if passes.first_random is not None:
                        passes.first_random.rewind()
                    try:
                        loss = self.loss(sample)
                        run.derived.require_unused(loss)
                        grads = torch.autograd.grad(loss, [*given.values(), *real], allow_unused=True)
                    finally:
                        fresh.snapshot.restore(sweep)
                    if any(grad is not None for grad in grads[len(given) :]):
                        return None
                    columns.append([loss.detach(), *grads[: len(given)]])
        sources = {**snapshot.tensors, **given}
        if not all(torch.equal(copy, sources[key]) for key, copy in run.stand_ins.items()):
            return None
        if any(leaf.grad is not None for leaf in given.values()):
            return None
        losses, *by_parameter = zip(*columns)
        rows = [_stacked(own, p) for own, p in zip(by_parameter, passes.params)]
        outcome = Outcome([torch.stack(losses)], [(i, Dense(None, own)) for i, own in enumerate(rows)])
        return outcome if torch.stack([t.sum().isfinite() for t in outcome.tensors()]).all() else None

    def loss_alone(self, sample: Batch) -> Tensor:
        """One forward pass, on copies."""
        given = dict(zip(map(id, self.passes.bound.originals.values()), self.passes.params))
        with self.state.running(given, attached=False, copies=True), scope.fresh(), only_wrappers_redirected():
            return self.loss(sample)

    def loss(self, sample: Batch) -> Tensor:
        bound = self.passes.bound
        sample = sample.copied(private_copy(t, False) for t in sample.tensors)
        value = sample.value()
        return criterion(predict(bound.model, value, bound.forward), value, sample, bound.loss)


def _stacked(grads: Sequence[Tensor | None], param: Tensor) -> Tensor:
    return torch.stack([torch.zeros_like(param) if grad is None else grad.to_dense() for grad in grads])
