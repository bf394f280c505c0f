"""When a call is verified: once for each kind of call on a model, after the first chunk that a route has computed."""

import functools
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from funcgrad._data.batch import Batch
from funcgrad._engine import failures
from funcgrad._engine.plan import Attempt
from funcgrad._errors import TransformError, warn_unverified
from funcgrad._factors.factors import Uses
from funcgrad._factors.parameter_grads import ParameterGrads, accumulator_like
from funcgrad._model.bound import BoundModel
from funcgrad._rules import registry
from funcgrad._runtime import autocast
from funcgrad._runtime.interrupts import causing_interrupt
from funcgrad._runtime.memory import is_out_of_memory
from funcgrad._torch import levels
from funcgrad._trees.tree import with_matching_names
from funcgrad._verify.comparison import NO_MEMORY, Trial, Verdict, verdict
from funcgrad._verify.isolation import without_side_effects
from funcgrad._verify.reductions import ResultCheck
from funcgrad._verify.reference import Reference
from funcgrad._verify.sharded import for_reference

_verdicts: WeakIdKeyDictionary = WeakIdKeyDictionary()
"""For each model, what was found for each kind of call. The keys are hashes, so that nothing is kept alive."""
_remembered: WeakIdKeyDictionary = WeakIdKeyDictionary()
"""For each model, its `Verifier.remembered`."""

_TOO_LATE = (
    "Earlier chunks of this call have come from the same route, and could not be verified. Call it again: with "
    "verify=None, it avoids that route from the start."
)


class RouteResult(Protocol):
    """A chunk that a route has computed."""

    @property
    def attempt(self) -> Attempt: ...

    @property
    def kind(self) -> Hashable:
        """What it is, such as a gradient or a Hessian product."""

    @property
    def count(self) -> int:
        """How many samples or vectors it has."""

    def values(self) -> Mapping[str, Tensor]:
        """The parameters that it was computed at, where those are not the call's."""

    def trials(self, bound: BoundModel, batch: Batch, has_drawn: bool) -> Iterator[Sequence[Trial]]:
        """Trials that must all pass. Each further set is tried only if the one before could not be finished."""


class Verifier:
    """For one call. `bound.verify` says whether it relies on earlier calls."""

    def __init__(self, bound: BoundModel) -> None:
        self.bound = bound
        self.found: dict[int, str | None] = {}
        self.earlier: dict[int, str | None] = _verdicts.setdefault(bound.model, {})
        self.remembered: dict[Hashable, bool] = _remembered.setdefault(bound.model, {})
        """What routes have learnt of the model in any call. Each key includes `kind_of_model`."""
        self.obstacles: dict[int, str] = {}
        """For each kind of chunk that has been let through unverified, the reason."""
        self.chunks_seen: Counter[int] = Counter()
        bound.loss_checks.forget()

    def verification_error(self, result: RouteResult, batch: Batch) -> str | None:
        """How the result departs from the untouched model, if it does."""
        if self.bound.verify is False:
            return None
        plan = result.attempt.plan
        kind = hash((plan.route, plan.order, plan.factoring, result.kind, self.kind_of_model, _kind_of_batch(batch)))
        # One sample or vector shows no fault of `vmap`, so its verdict does not hold for several.
        of_one = hash((kind, "one"))
        own = of_one if result.count == 1 and self.is_due(kind) else kind
        if not self.is_due(own):
            return self.found[own]
        # There is no model to compare with, as for a plain function. Only `verify=True` is told so.
        if self.bound.verify is None and self.has_no_real_parameters():
            return self.found.setdefault(own, None)
        # A check that cannot finish is tried again on the 2nd, 4th, 8th chunk and so on, so that it costs little.
        self.chunks_seen[own] += 1
        if self.chunks_seen[own].bit_count() > 1:
            return None
        error, obstacle = self.verdict_on(result, batch)
        if obstacle is None:
            self.earlier[own] = error
        elif error is None:
            self.obstacles[own] = obstacle
            return None
        if error is not None and self.obstacles.keys() & {kind, of_one}:
            raise TransformError(f"{error}\n{_TOO_LATE}")
        for covered in (own, of_one):
            self.obstacles.pop(covered, None)
        self.found[own] = error
        return error

    def conclude(self) -> None:
        """After the last chunk: warn if a check has never finished."""
        obstacles = list(self.obstacles.values())
        self.obstacles.clear()
        if obstacles:
            warn_unverified(obstacles[0])

    def result_check(self, call: str) -> ResultCheck | None:
        """For the first chunk of a reduction, if that is to be verified. `call` names it."""
        if self.bound.verify is False or not self.is_due(kind := hash((call, self.kind_of_model))):
            return None
        self.found[kind] = None
        device = next(iter(self.bound.originals.values())).device
        return ResultCheck(call, device, functools.partial(self.earlier.update, {kind: None}))

    def is_due(self, kind: int) -> bool:
        if self.bound.verify is None and kind in self.earlier:
            self.found.setdefault(kind, self.earlier[kind])
        return kind not in self.found

    def verdict_on(self, result: RouteResult, batch: Batch) -> Verdict:
        if self.has_no_real_parameters():
            return Verdict(obstacle="the model's parameters come from a transform")
        attempt = result.attempt
        bound = self.bound.with_values(self.bound.values | with_matching_names(result.values(), self.bound.values))
        has_drawn = attempt.random.has_moved()
        with attempt.random.replayed(), without_side_effects(bound) as random:
            verified = for_reference(bound, with_matching_names(result.values(), bound.values) or bound.values)
            reference = Reference(verified, attempt.plan.copies_parameters, random)
            for trials in result.trials(bound, batch, has_drawn):
                try:
                    found = _joint_verdict(reference, trials)
                except Exception as error:
                    if causing_interrupt(error) or failures.is_our_fault(error):
                        raise
                    found = Verdict(obstacle=f"the run in plain torch failed with {failures.summary(error)}")
                    if is_out_of_memory(error):
                        break
                if found.error is not None or found.obstacle in (None, NO_MEMORY):
                    break
        return found

    def has_no_real_parameters(self) -> bool:
        """As inside `functional_call` under a transform."""
        return any(map(levels.is_wrapped, self.bound.model.parameters()))

    @functools.cached_property
    def kind_of_model(self) -> int:
        bound = self.bound
        first = next(iter(bound.originals.values()))
        members: list[object] = [(type(module), module.training) for module in bound.members]
        codes = map(_code_of, (bound.model.forward, bound.forward, bound.loss, *registry.FROM_USERS.values()))
        setting = first.dtype, first.device, autocast.is_on(first.device)
        return hash((*members, *bound.originals, *codes, setting))


def _joint_verdict(reference: Reference, trials: Sequence[Trial]) -> Verdict:
    obstacle = None
    for trial in trials:
        found = verdict(reference, trial)
        if found.error is not None:
            return found
        obstacle = obstacle or found.obstacle
    return Verdict(obstacle=obstacle)


def _code_of(fn: object) -> object:
    """Equal for two closures that one `lambda` has made."""
    inner = getattr(fn, "func", fn)
    return getattr(inner, "__code__", None) or (type(inner), getattr(inner, "__name__", None))


def _kind_of_batch(batch: Batch) -> object:
    leaves = [(leaf.dtype, leaf.ndim) if isinstance(leaf, Tensor) else type(leaf) for leaf in batch.leaves]
    return *batch.spec.paths(), *leaves, *batch.axes.items(), batch.cut


def dense_gradient(uses: Uses, index: int, param: Tensor, sample: int) -> Tensor:
    """One sample's gradient for one parameter, in float32 or better."""
    own = [(0, factors.part(slice(sample, sample + 1))) for i, factors in uses if i == index]
    (grads,) = ParameterGrads.each(own, [accumulator_like(param.detach())], 1)
    with autocast.without_autocast(param.device):
        grad = grads.dense().view(grads.like.shape)
    return torch.view_as_complex(grad) if param.is_complex() else grad


def refusal(reason: str) -> str:
    return (
        f"{reason}\nNo route agrees with plain torch. The code probably acts on how it is run, or reaches a parameter "
        f"in a way that cannot be followed. Mend that, or pass verify=False if the difference is meant."
    )
