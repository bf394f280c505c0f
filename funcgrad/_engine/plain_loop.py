"""The loop over small samples, without the rules. It takes about half the time on small graphs.

Looking for a rule costs more than a small torch call does, and a loop of plain autograd seldom needs one. So the first
sample of a model runs both ways. If the two agree, and the calls are small, its samples run as in a hand-written loop,
but on copies of all that the model holds. Whatever is then out of the ordinary sends the chunk back to the rules.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from funcgrad._data.batch import Batch
from funcgrad._data.samples import SampleGroup
from funcgrad._engine import tape
from funcgrad._engine.outcome import Outcome
from funcgrad._engine.plan import Attempt
from funcgrad._engine.sample_passes import SamplePasses
from funcgrad._engine.verification import dense_gradient
from funcgrad._factors.factors import Dense
from funcgrad._model.loss import criterion, predict
from funcgrad._model.model_state import ModelState, private_copy
from funcgrad._rules import registry, scope
from funcgrad._runtime import autocast
from funcgrad._runtime.interrupts import causing_interrupt
from funcgrad._runtime.memory import ALWAYS_FITS, is_out_of_memory
from funcgrad._state.random import note_draw
from funcgrad._state.state_holders import ChangeDetector
from funcgrad._torch import dispatch_modes, nodes
from funcgrad._verify.reference import NamedTensors, only_wrappers_redirected
from funcgrad._verify.tolerance import LOSS, Discrepancy, Tolerance

# The rules take about as long for each call as writing this many bytes does.
_BYTES_PER_CALL = 128 << 10
_FEWEST_SAMPLES = 4


def loop_without_rules(passes: SamplePasses, attempt: Attempt, state: ModelState, group: SampleGroup) -> Outcome | None:
    """Dense gradients for the group's first samples. None if they are to run under the rules."""
    wants_gradients = passes.request.work is tape.gradient and attempt.plan.factoring != "all"
    if not wants_gradients or passes.differentiator.functional:
        return None
    if registry.FROM_USERS or dispatch_modes.has_dispatch_mode():
        return None
    if any(t.layout != torch.strided or t.is_nested or t.is_meta for t in state.snapshot.tensors.values()):
        return None
    # Only the rules show the model its parameters' `.grad`.
    has_grads = any(p.grad is not None for p in passes.bound.originals.values())
    remembered, key = passes.verifier.remembered, ("runs without rules", passes.verifier.kind_of_model, has_grads)
    if key not in remembered and len(group.places) >= _FEWEST_SAMPLES:
        remembered[key] = _is_usable(passes, attempt, state, group.sample(0))
        attempt.random.rewind()
    if not remembered.get(key):
        return None
    room = ALWAYS_FITS // (4 * max(1, sum(p.nbytes for p in passes.params)))
    outcome = _try_run(passes, state, [group.sample(i) for i in range(min(len(group.places), max(1, room)))])
    if outcome is None:
        attempt.random.rewind()
    return outcome


class _CallCounter(scope.Observer):
    def __init__(self) -> None:
        self.calls = 0
        self.size = 0

    def produced(self, size: int, dtype: torch.dtype | None = None) -> None:
        self.calls += 1
        self.size += size


def _is_usable(passes: SamplePasses, attempt: Attempt, state: ModelState, sample: Batch) -> bool:
    """Whether the calls are small, and plain torch gives what the rules give."""
    counter = _CallCounter()
    with scope.changed(observers=scope.with_observer(counter)):
        under_rules = passes.of_sample(attempt, state, sample).map(lambda t: t[None])
    held = sum(t.nbytes for t in state.snapshot.tensors.values())
    if attempt.warnings or counter.size + held > counter.calls * _BYTES_PER_CALL:
        return False
    attempt.random.rewind()
    if (plain := _try_run(passes, state, [sample])) is None:
        return False

    def named(outcome: Outcome) -> NamedTensors:
        grads = (dense_gradient(outcome.uses, i, p, 0) for i, p in enumerate(passes.params))
        return {LOSS: outcome.values[0], **dict(zip(passes.bound.values, grads))}

    device = passes.params[0].device
    tolerance = Tolerance.of(autocast.dtypes_used(passes.params, device), device)
    return not Discrepancy.between(named(plain).__getitem__, named(under_rules), tolerance).too_large


def _try_run(passes: SamplePasses, state: ModelState, samples: Sequence[Batch]) -> Outcome | None:
    try:
        return _run(passes, state, samples)
    except Exception as error:
        # The rules avoid the error, or raise it again.
        if causing_interrupt(error) is not None or is_out_of_memory(error):
            raise
        return None


def _run(passes: SamplePasses, state: ModelState, samples: Sequence[Batch]) -> Outcome | None:
    """None if the model changes a tensor that it holds, reaches a real parameter, or needs a rule for its gradient."""
    bound = passes.bound
    originals = list(bound.originals.values())
    real = [p for p in originals if p.requires_grad]
    given = {id(original): p.detach().requires_grad_() for original, p in zip(originals, passes.params)}
    scope.note_generators(state.snapshot.generators)
    note_draw()
    columns = []
    with (
        torch.enable_grad(),
        state.running(given, attached=False, copies=True) as run,
        scope.fresh(),
        only_wrappers_redirected(),
        bound.saved_state(samples) as on_copies,
    ):
        changes = ChangeDetector(on_copies.snapshot.tables)
        for sample in samples:
            if passes.first_random is not None:
                passes.first_random.rewind()
            try:
                own = sample.copied(private_copy(t, False) for t in sample.tensors)
                value = own.value()
                loss = criterion(predict(bound.model, value, bound.forward), value, own, bound.loss)
                run.derived.require_unused(loss)
                if nodes.has_singular_det(nodes.walk([loss.grad_fn])):
                    return None
                grads = torch.autograd.grad(loss, [*given.values(), *real], allow_unused=True)
            finally:
                on_copies.snapshot.restore(changes)
            if any(grad is not None for grad in grads[len(given) :]):
                return None
            columns.append([loss.detach(), *grads[: len(given)]])
    sources = {**state.snapshot.tensors, **given}
    if not all(torch.equal(copy, sources[key]) for key, copy in run.stand_ins.items()):
        return None
    if any(leaf.grad is not None for leaf in given.values()):
        return None
    losses, *by_parameter = zip(*columns)
    stacks = map(_stacked, by_parameter, passes.params)
    outcome = Outcome([torch.stack(losses)], [(i, Dense(None, stack)) for i, stack in enumerate(stacks)])
    return outcome if torch.stack([t.sum().isfinite() for t in outcome.tensors()]).all() else None


def _stacked(grads: Sequence[Tensor | None], param: Tensor) -> Tensor:
    return torch.stack([torch.zeros_like(param) if grad is None else grad.to_dense() for grad in grads])
