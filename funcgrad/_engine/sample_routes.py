"""The routes that give each sample its own pass: `vmap`, and a loop of plain autograd."""

import copy
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from funcgrad._data.batch import Batch
from funcgrad._data.samples import SampleGroup
from funcgrad._engine.batch_losses import BatchLossCheck
from funcgrad._engine.budget import Budget
from funcgrad._engine.driver import Driver, FinishedChunk, Route
from funcgrad._engine.graph_pass import GraphPass
from funcgrad._engine.outcome import Outcome, joined
from funcgrad._engine.plain_loop import loop_without_rules
from funcgrad._engine.plan import Attempt, Plan
from funcgrad._engine.request import SampleRequest
from funcgrad._engine.sample_passes import SamplePasses
from funcgrad._engine.sample_verification import SampleResult, WorkCheck
from funcgrad._engine.tape import Differentiator, Work
from funcgrad._engine.verification import refusal
from funcgrad._errors import TransformError
from funcgrad._factors.factors import Dense, Uses, dense_grads, write_grads
from funcgrad._model.bound import BoundModel
from funcgrad._model.model_state import ModelState
from funcgrad._rules import scope
from funcgrad._runtime import autocast, tuning
from funcgrad._runtime.memory import ALWAYS_FITS
from funcgrad._runtime.spool import Spool
from funcgrad._state.random import RandomState
from funcgrad._torch import modules, nodes
from funcgrad._verify.derivatives import Gradient
from funcgrad._verify.isolation import without_gradient_hooks
from funcgrad._verify.reference import Reference

GroupRoute = Callable[[SampleGroup], Route[Outcome] | None]
"""Gives a route for this group, if it has one."""
OfSample = Callable[[Attempt, ModelState, Batch], Outcome]

VMAP = "vmap"
LOOP = "a loop over the samples"
PADDED = "the samples with their padding"
UNTOUCHED = "a loop over the untouched model in plain autograd"

_FIRST_CHUNK = 1024
_PADDING_MATTERS = (
    "Samples.unpadded has cut that sample, and the padding may count: the model may number positions from the left, or "
    "ignore the mask. Pad on the right or pass position_ids."
)
_RANDOMNESS_FORBIDDEN = (
    'The model draws random numbers, but randomness="error". Use model.eval(), "different" or "same".'
)


@dataclass(frozen=True)
class Chunk:
    """The outcome of the work for some samples. Each tensor has them on its first axis."""

    group: SampleGroup
    values: list[Tensor]
    uses: Uses
    plan: Plan
    random: RandomState
    """The generators as they were before it."""

    @property
    def places(self) -> Sequence[int]:
        """The indices of its samples, in ascending order."""
        return self.group.places

    @property
    def losses(self) -> Tensor:
        return self.values[0]

    def kept(self, spool: Spool) -> Callable[[], "Chunk"]:
        """A function that gives the chunk without its results, for `SampleProblem.again`."""
        group, plan, random = self.group.kept(spool), self.plan, self.random
        return lambda: Chunk(group(), [], [], plan, random)


def _as_planned(group: SampleGroup, plan: Plan) -> SampleGroup:
    return group.padded() if plan.keeps_padding else group


def _first_plan(request: SampleRequest, differentiator: Differentiator) -> Plan:
    plan = Plan(
        differentiator.order,
        int(request.chunk_size or _FIRST_CHUNK),
        request.factoring,
        keeps_padding=request.keeps_padding,
    )
    return differentiator.adapted(plan)


def _budget(request: SampleRequest, params: Sequence[Tensor]) -> Budget:
    device = params[0].device
    # Any parameter may turn out to need a dense gradient beside its factors.
    fixed = sum(p.nbytes for p in params) if request.fixed_bytes is None else request.fixed_bytes
    cap = tuning.SAMPLE_CHUNK_BYTES.on(device) if request.limits_cpu_chunks else math.inf
    return Budget(device, fixed, 2, request.chunk_size is None, cap, splits_cotangents=request.splits_cotangents)


class SampleProblem(SamplePasses):
    """Carries out a request on all samples, chunk by chunk. It lists the routes, and its driver chooses among them."""

    def __init__(self, bound: BoundModel, request: SampleRequest) -> None:
        super().__init__(bound, request)
        values = list(bound.values.values())
        self.is_autocast = autocast.is_on(values[0].device)
        self.driver = Driver(_first_plan(request, self.differentiator), _budget(request, values), values, bound.model)
        # A hook on a parameter acts on the gradient of the loss, and on nothing else.
        originals = bound.originals.values() if request.wants_gradient else ()
        self.hooks = {i: hooks for i, p in enumerate(originals) if (hooks := modules.gradient_hooks(p))}

    def with_work(self, work: Work, check: WorkCheck, wraps_gradient: bool) -> Self:
        """A copy that does other work. It shares the plan, the verdicts and the gradient hooks with this one."""
        other = copy.copy(self)
        other.request = replace(self.request, work=work, check=check, wraps_gradient=wraps_gradient)
        return other

    def chunks(self, groups: Iterable[SampleGroup], preferred: Sequence[GroupRoute] = ()) -> Iterator[Chunk]:
        """Each sample exactly once. `preferred` routes are tried before the usual ones.

        The factors of a chunk are emptied when the next is asked for, so that one is in memory at a time.
        """
        batch_loss = BatchLossCheck(self.bound, self.verifier.kind_of_model)
        for group in groups:
            losses = []
            verification_error = functools.partial(self.verification_error, group, preferred)
            routes = [
                route._replace(verification_error=route.verification_error or verification_error)
                for route in self.routes(group, preferred)
            ]
            for done in self.driver.chunks(len(group.places), routes, self.first_random, self.request.model_needs):
                chunk = self.finished(group, done)
                losses.append(chunk.losses)
                yield chunk
                chunk.uses.clear()
                done.result.uses.clear()
            batch_loss.add(group, losses)
        batch_loss.conclude()
        self.bound.loss_checks.conclude()
        self.verifier.conclude()

    def again(self, chunk: Chunk) -> Uses:
        """The factors of a chunk once more, with the same dropout masks. Its own factors need not have been kept."""
        count = len(chunk.places)
        plan = replace(chunk.plan, chunk_size=count)
        driver = Driver(plan, self.driver.budget.for_rerun(), self.params, self.bound.model, self.driver.warned)
        with chunk.random.replayed():
            before = chunk.random if self.first_random else None
            finished = driver.chunks(count, self.routes(chunk.group), before, self.request.model_needs)
            parts = [self.finished(chunk.group, done) for done in finished]
            has_other_masks = chunk.random.has_moved() and (len(parts) > 1 or parts[0].plan.route != chunk.plan.route)
        if has_other_masks and self.request.randomness == "different":
            raise RuntimeError(
                "A chunk with dropout has to be computed again, but no longer runs as it did, so its masks would "
                "differ. Pass a smaller chunk_size, or call model.eval()."
            )
        return joined([Outcome([], part.uses) for part in parts], [len(part.places) for part in parts]).uses

    def routes(self, group: SampleGroup, preferred: Sequence[GroupRoute] = ()) -> list[Route[Outcome]]:
        offered = [*(offer(group) for offer in preferred), GraphPass.offer(self, group, self.driver.plan.chunk_size)]
        routes = [route for route in offered if route is not None]
        if group.is_uniform:
            routes.append(Route(VMAP, functools.partial(self.by_vmap, self.of_sample, group)))
        routes.append(Route(LOOP, functools.partial(self.by_loop, group), is_batched=False))
        if group.batches[0].cut is not None:
            run = functools.partial(self.by_loop, group.padded())
            routes.append(Route(PADDED, run, is_batched=False, is_reserve=True))
        is_at_own_values = all(map(operator.is_, self.bound.values.values(), self.bound.originals.values()))
        if self.request.wants_gradient and is_at_own_values and not self.differentiator.functional:
            run = functools.partial(self.untouched, group)
            # It gives only the gradient of the sum of a loss's terms.
            verification_error = lambda *_: self.driver.plan.ruled_out[LOOP] if self.request.check.has_terms else None
            routes.append(
                Route(
                    UNTOUCHED,
                    run,
                    is_batched=False,
                    verification_error=verification_error,
                    is_reserve=True,
                    why_no_factors="the model runs untouched",
                )
            )
        return routes

    def verification_error(
        self, group: SampleGroup, preferred: Sequence[GroupRoute], attempt: Attempt, items: range, outcome: Outcome
    ) -> str | None:
        first = group.batches[0]
        if attempt.plan.keeps_padding:
            first = first.uncut or first
        alone = functools.partial(self.alone, group, preferred, attempt)
        result = SampleResult(self.request.check, self.bound.originals, group, attempt, items, outcome, alone)
        verification_error = self.verifier.verification_error(result, first)
        is_cut = first.uncut is not None and attempt.plan.route != PADDED
        return f"{verification_error} {_PADDING_MATTERS}" if verification_error and is_cut else verification_error

    def alone(
        self, group: SampleGroup, preferred: Sequence[GroupRoute], attempt: Attempt, work: Work | None, item: int
    ) -> Outcome:
        """One sample's outcome on the route of this attempt: of `work`, or else of the request's own."""
        request, plan = self.request, replace(attempt.plan, chunk_size=1)
        problem = self if work is None else self.with_work(work, request.check, request.wraps_gradient)
        (route,) = (route for route in problem.routes(group, preferred) if route.name == plan.route)
        run = lambda attempt, _: route.run(attempt, range(item, item + 1))
        driver = Driver(plan, self.driver.budget.for_rerun(), self.params, self.bound.model)
        (done,) = driver.chunks(1, [route._replace(run=run)], model_needs=request.model_needs)
        return done.result

    def by_vmap(self, of_sample: OfSample, group: SampleGroup, attempt: Attempt, items: range) -> tuple[Outcome, int]:
        part = _as_planned(group.part(items.start, items.stop), attempt.plan)
        with (
            self.runner.saved_state(attempt, part.batches) as state,
            scope.within(scope.ONE_SAMPLE),
            part.under_vmap(self.request.randomness) as (sample, unwrap),
        ):
            outcome = of_sample(attempt, state, sample).map(unwrap)
        if self.request.randomness == "error" and attempt.random.has_moved():
            raise TransformError(_RANDOMNESS_FORBIDDEN)
        if self.request.randomness == "different" and len(items) > 1 and attempt.random.has_moved_outside_torch():
            raise TransformError(
                "The model draws random numbers from Python or NumPy, and under vmap all samples would share one draw. "
                'Draw them with torch, or pass randomness="same".'
            )
        if not self.differentiator.functional and any(t.requires_grad for t in outcome.tensors()):
            outcome = outcome.map(Tensor.detach)
        return outcome, len(items)

    def by_loop(self, group: SampleGroup, attempt: Attempt, items: range) -> tuple[Outcome, int]:
        part = _as_planned(group, attempt.plan).part(items.start, items.stop)
        with self.runner.saved_state(attempt, part.batches) as state, scope.within(scope.ONE_SAMPLE):
            outcome = loop_without_rules(self, attempt, state, part) or self.one_by_one(part, attempt, state)
        if self.request.randomness == "error" and attempt.random.has_moved():
            raise TransformError(_RANDOMNESS_FORBIDDEN)
        return outcome, len(outcome.values[0])

    def one_by_one(self, group: SampleGroup, attempt: Attempt, state: ModelState) -> Outcome:
        """It stops early once the factors that it has gathered, padded to the largest, would take much memory."""
        outcomes: list[Outcome] = []
        largest = 0
        for i in range(len(group.places)):
            if self.first_random is not None:
                self.first_random.rewind()
            outcome = self.of_sample(attempt, state, group.sample(i))
            outcomes.append(outcome.map(lambda t: t[None]))
            largest = max(largest, sum(t.numel() * t.element_size() for t in outcome.tensors()))
            if 4 * largest * len(outcomes) > ALWAYS_FITS:
                break
        return joined(outcomes, [1] * len(outcomes))

    def untouched(self, group: SampleGroup, attempt: Attempt, items: range) -> tuple[Outcome, int]:
        """One sample, with dense gradients. The parameters' hooks act later, as on every route."""
        sample = group.sample(items.start)
        reference = Reference(self.bound, attempt.plan.copies_parameters)
        with (
            scope.changed(observers=scope.with_observer(attempt)),
            without_gradient_hooks(list(self.bound.originals.values())),
            autocast.context_factory(p.device for p in self.params)(),
            reference.running(sample.uncut or sample) as run,
        ):
            # A derivative that plain torch lacks, or is known to get wrong, is no way out.
            is_wrong = nodes.has_singular_det(nodes.walk([run.loss.grad_fn]))
            grads = {} if is_wrong else Gradient().unless_unsupported(run)
            loss = run.loss.detach()
        if not grads:
            raise TransformError(refusal(self.driver.plan.ruled_out[LOOP] or ""))
        return Outcome([loss[None]], [(i, Dense(None, grad[None])) for i, grad in enumerate(grads.values())]), 1

    def finished(self, group: SampleGroup, done: FinishedChunk[Outcome]) -> Chunk:
        values, uses = done.result
        part = _as_planned(group, done.plan).part(done.items.start, done.items.stop)
        is_gradient = len(values) == 1
        return Chunk(part, values, self.hooked(uses, len(done.items)) if is_gradient else uses, done.plan, done.random)

    def hooked(self, uses: Uses, count: int) -> Uses:
        """Pass each sample's gradient through its parameter's gradient hooks, as `backward` on that sample would."""
        for index, hooks in self.hooks.items():
            own, param = [(0, factors) for i, factors in uses if i == index], self.params[index]
            if self.differentiator.functional:
                (grads,) = dense_grads(own, [param], count)
            else:
                grads = param.new_empty((count, *param.shape))
                write_grads(own, [grads])
            for hook in hooks:
                grads = torch.stack([grad if (result := hook(grad)) is None else result for grad in grads])
            uses = [*(use for use in uses if use[0] != index), (index, Dense(None, grads))]
        return uses
