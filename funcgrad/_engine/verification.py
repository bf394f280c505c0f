"""Hold a route against the untouched model, on a sample or two, once for each kind of call.

The driver asks after the first chunk that a route has computed, since only then is the plan for it complete.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from funcgrad._engine import culprit, failures
from funcgrad._engine.agreement import LOSS, Tensors, Tolerance, Untouched, exceeding, gaps
from funcgrad._engine.outcome import Outcome
from funcgrad._engine.parameter_rows import ParameterRows, widened
from funcgrad._engine.plan import Plan
from funcgrad._engine.reference import Reference
from funcgrad._model.batch import Batch
from funcgrad._model.bound import BoundModel
from funcgrad._model.loss import UnknownLoss
from funcgrad._rules import registry, scope
from funcgrad._runtime import autocast, sharing
from funcgrad._runtime.interrupts import Undo, interrupt_behind
from funcgrad._runtime.random import RandomState
from funcgrad._runtime.sizes import norms_of
from funcgrad._torch import calls, levels, listening, modules, operators
from funcgrad._torch.steady import WithoutDropout


class Trial(NamedTuple):
    """A few samples, and the route to try on them."""

    batches: Sequence[Batch]
    """Each as the untouched model is to get it."""
    run: Callable[[BoundModel, range], Outcome]
    """The route's losses and gradients for some of them, with one entry for each on the first axis."""


_verdicts: WeakIdKeyDictionary = WeakIdKeyDictionary()
"""For each model, what was found for each kind of call. The keys are hashes, so that nothing is kept alive."""


class _Inconclusive(Exception):
    """The samples have no finite loss, so a later call must try again."""


class Verifier:
    """For one call. `bound.verify` says whether it relies on earlier calls."""

    def __init__(self, bound: BoundModel) -> None:
        self.bound = bound
        self.found: dict[int, str | None] = {}
        bound.signs.forget()

    def flaw(self, plan: Plan, batch: Batch, trials: Callable[[], Iterable[Trial]]) -> str | None:
        """How the plan's route departs from the untouched model, if it does. The first trial that runs decides."""
        bound = self.bound
        if bound.signs.may_be_prediction:
            self.require_loss(batch)
        if bound.verify is False:
            return None
        kind = hash((plan.route, plan.order, plan.factoring, self.kind_of_model, _kind_of_batch(batch)))
        earlier = _verdicts.setdefault(bound.model, {})
        if kind not in self.found and bound.verify is None and kind in earlier:
            self.found[kind] = earlier[kind]
        if kind not in self.found:
            self.found[kind] = None
            # Inside `functional_call` under a transform, the model has no real parameters to run with.
            if not any(map(levels.is_wrapped, bound.model.parameters())):
                with suppress(_Inconclusive):
                    self.found[kind] = earlier[kind] = self.first_verdict(plan, trials)
        return self.found[kind]

    def require_loss(self, batch: Batch) -> None:
        """A squeezed prediction for one sample is a scalar, as a loss is. For two samples only a loss still is."""
        bound = self.bound
        kind, earlier = hash((self.kind_of_model, _kind_of_batch(batch))), _verdicts.setdefault(bound.model, {})
        if kind in earlier or any(map(levels.is_wrapped, bound.model.parameters())):
            return
        with apart(bound):
            try:
                Reference(bound.at_own_values(), copies=True).loss(plain_batch(batch).first_twice())
            except UnknownLoss as error:
                raise ValueError(f"The scalar for one sample is a prediction, as two samples show. {error}") from None
            except Exception as error:
                # A model may take only one sample at a time.
                if interrupt_behind(error) or failures.is_our_fault(error):
                    raise
        earlier[kind] = None

    @functools.cached_property
    def kind_of_model(self) -> int:
        bound = self.bound
        first = next(iter(bound.originals.values()))
        members: list[object] = [(type(module), module.training) for module in bound.members]
        codes = map(_code_of, (bound.model.forward, bound.forward, bound.loss, *registry.FROM_USERS.values()))
        setting = first.dtype, first.device, autocast.is_on(first.device)
        return hash((*members, *bound.originals, *codes, setting))

    def first_verdict(self, plan: Plan, trials: Callable[[], Iterable[Trial]]) -> str | None:
        with apart(self.bound) as random:
            for trial in trials():
                try:
                    return _Hearing(self.bound, plan, trial, random).verdict()
                except Exception as error:
                    # A model may reject so few samples, and plain torch may fail where a rule does not.
                    if isinstance(error, _Inconclusive) or interrupt_behind(error) or failures.is_our_fault(error):
                        raise
        return None


def _code_of(fn: object) -> object:
    """Equal for two closures that one `lambda` has made."""
    inner = getattr(fn, "func", fn)
    return getattr(inner, "__code__", None) or (type(inner), getattr(inner, "__name__", None))


def _kind_of_batch(batch: Batch) -> object:
    leaves = [(leaf.dtype, leaf.ndim) if isinstance(leaf, Tensor) else type(leaf) for leaf in batch.leaves]
    return *batch.spec.paths(), *leaves, *batch.axes.items(), batch.cut


def plain_batch(batch: Batch) -> Batch:
    """The batch outside the transforms that the call is in. Call it inside `trials`."""
    if not any(map(levels.is_wrapped, batch.tensors)):
        return batch
    plain = batch.with_tensors(levels.first_sample(t).detach() for t in batch.tensors)
    return replace(plain, uncut=batch.uncut and plain_batch(batch.uncut))


class _Unheard(scope.Silent):
    def __init__(self, random: RandomState) -> None:
        self.random = random

    def reaches(self, generators: Iterable[object]) -> None:
        self.random.include(generators)


@contextmanager
def apart(bound: BoundModel) -> Iterator[RandomState]:
    """Apart from the call in progress: from its transforms, recordings, warnings and random streams."""
    params = list(bound.originals.values())
    random = RandomState(params)
    with ExitStack() as stack:
        stack.enter_context(sharing.held(bound.members))
        stack.enter_context(listening.unrecorded())
        stack.enter_context(levels.outside_transforms())
        stack.enter_context(calls.without_function_modes())
        stack.enter_context(levels.outside_inference_mode())
        stack.enter_context(torch.no_grad())
        stack.enter_context(autocast.as_now(p.device for p in params)())
        stack.enter_context(scope.fresh(observers=(_Unheard(random),)))
        stack.enter_context(without_gradient_hooks(params))
        stack.enter_context(Undo(random.rewind))
        yield random


@contextmanager
def without_gradient_hooks(params: Sequence[Tensor]) -> Iterator[None]:
    """A parameter's hooks are for the gradients that the user has asked for, and may count them or add noise."""
    tables = [(table, table.copy()) for table in map(modules.gradient_hook_table, params) if table]

    def restore() -> None:
        for table, hooks in tables:
            table.update(hooks)

    with Undo(restore):
        for table, _ in tables:
            table.clear()
        yield


class _Hearing:
    """One trial. Only a disagreement costs more than one pass on each side."""

    def __init__(self, bound: BoundModel, plan: Plan, trial: Trial, random: RandomState) -> None:
        self.bound = bound.at_own_values()
        self.trial = trial
        self.random = random
        self.params = list(bound.originals.values())
        self.device = self.params[0].device
        self.dtypes = set(autocast.dtypes_used(bound.model.parameters(), self.device))
        self.reference = Reference(self.bound, needs_copies(bound, plan))

    def verdict(self) -> str | None:
        everyone = range(len(self.trial.batches))
        outcome = self.ours(everyone)
        if self.random.has_moved() and len(everyone) > 1:
            # Only a single sample draws the numbers that it would draw in plain torch.
            everyone = range(1)
            outcome = self.ours(everyone)
        is_conclusive = False
        for sample in everyone:
            plain = self.untouched(sample).tensors()
            is_conclusive |= bool(plain[LOSS].isfinite())
            differences = gaps(self.tensors_of(outcome, sample), plain)
            if exceeding(differences, self.tolerance().allowed(norms_of(plain))):
                del plain
                if flaw := self.second_look(everyone, sample):
                    return flaw
        if not is_conclusive:
            raise _Inconclusive
        return None

    def second_look(self, everyone: range, sample: int) -> str | None:
        """Without dropout, and with room for all that varies in the plain model too."""
        untouched = self.untouched(sample)
        with ExitStack() as steady:
            if operators.CAN_LISTEN:
                with WithoutDropout() as listener:
                    untouched.loss()
                self.dtypes |= listener.dtypes
                untouched.loss()
                if self.random.has_moved():
                    steady.enter_context(WithoutDropout())
                    steady.enter_context(scope.within(scope.WITHOUT_DROPOUT))
            ours = self.tensors_of(self.ours(everyone), sample)
            plain = untouched.tensors()
            tolerance = self.tolerance()
            sizes, differences = norms_of(plain), gaps(ours, plain)
            allowed = tolerance.allowed(sizes)
            if exceeding(differences, allowed):
                allowed = [sum(parts) for parts in zip(allowed, untouched.variation(plain, tolerance))]
            places = exceeding(differences, allowed)
            if not places or (LOSS not in places and untouched.sides_with(ours, plain, places, tolerance)):
                return None
            run = functools.partial(self.ours, range(sample, sample + 1))
            module = culprit.first_to_differ(self.bound.model, run, untouched.loss, tolerance.relative)
        if LOSS in places:
            what = f"the loss of a sample is {float(ours(LOSS)):.6g}, and in plain torch {float(plain[LOSS]):.6g}"
        else:
            # The backward pass meets the last parameter first.
            place, names = places[-1], list(self.bound.originals)
            share = differences[place] / sizes[place] if sizes[place] else math.inf
            what = f'the gradient of "{names[place - 1]}" differs from plain autograd\'s by {share:.2g} of its size'
        where = f"The first output to differ is that of {module}." if module else "All modules give the same outputs."
        return f"The model computes something else under funcgrad: {what}. {where}"

    def ours(self, samples: range) -> Outcome:
        self.random.rewind()
        outcome = self.trial.run(self.bound, samples)
        self.dtypes.update(tensor.dtype for tensor in outcome.tensors())
        return outcome

    def untouched(self, sample: int) -> Untouched:
        return Untouched(self.reference, self.trial.batches[sample], self.random)

    def tolerance(self) -> Tolerance:
        return Tolerance.of(self.dtypes, self.device)

    def tensors_of(self, outcome: Outcome, sample: int) -> Tensors:
        rows = ParameterRows.each(outcome.uses, [widened(p) for p in self.params], len(outcome.values[LOSS]))

        def tensor(place: int) -> Tensor:
            if place == LOSS:
                return outcome.values[LOSS][sample]
            own = rows[place - 1].part(slice(sample, sample + 1))
            with autocast.without_autocast(self.device):
                row = own.dense().view(own.like.shape)
            return torch.view_as_complex(row) if self.params[place - 1].is_complex() else row

        return tensor


def needs_copies(bound: BoundModel, plan: Plan) -> bool:
    """Whether the real parameters are unsafe, or cannot have a graph. Writes inside TorchScript cannot be seen."""
    is_scripted = any(isinstance(module, torch.jit.ScriptModule) for module in bound.members)
    return plan.copies_parameters or is_scripted or any(p.is_inference() for p in bound.model.parameters())


def refusal(flaw: str) -> str:
    return (
        f"{flaw}\nNo route agrees with plain torch. The code probably acts on how it is run, or reaches a parameter in "
        f"a way that cannot be followed. Mend that, or pass verify=False if the difference is meant."
    )
