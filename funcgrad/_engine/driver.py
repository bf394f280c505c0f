"""The one retry loop. It rewinds the random state, changes the plan, and yields a chunk only once it has succeeded."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor, nn

from funcgrad._engine import failures
from funcgrad._engine.budget import Budget
from funcgrad._engine.plan import Attempt, AttemptAbandoned, ModelNeeds, Plan
from funcgrad._engine.verification import refusal
from funcgrad._errors import FallbackWarning, TransformError
from funcgrad._model.model_state import WritesHeldTensor
from funcgrad._rules import scope
from funcgrad._runtime.interrupts import causing_interrupt
from funcgrad._runtime.memory import ResultTooLarge, is_out_of_memory
from funcgrad._state.random import RandomState

T = TypeVar("T")


class Route(NamedTuple, Generic[T]):
    """One way to compute a chunk."""

    name: str
    """As in "Used {name} instead"."""
    run: Callable[[Attempt, range], tuple[T, int]]
    """The result for these items, and how many of them it covers: all, or some from the start."""
    is_batched: bool = True
    """Whether the passes of all items are in memory at once."""
    is_optional: bool = False
    """Whether the next route is as good, so that this one is left without a warning."""
    verification_error: Callable[[Attempt, range, T], str | None] | None = None
    """Verifies the result for these items, and says how it departs from the untouched model if it does."""
    is_reserve: bool = False
    """Whether it serves only where the others fail verification, and not where they raise."""
    why_no_factors: str | None = None
    """Given if it has only dense gradients, whatever the plan says."""


class FinishedChunk(NamedTuple, Generic[T]):
    items: range
    result: T
    plan: Plan
    random: RandomState
    """The generators as they were before it."""


class Driver:
    """It holds the plan of one call. Routes leave no trace when they fail, so an attempt can simply be made again."""

    def __init__(
        self,
        plan: Plan,
        budget: Budget,
        params: Sequence[Tensor],
        model: nn.Module | None,
        warned: set[str] | None = None,
    ) -> None:
        self.plan = plan
        self.budget = budget
        self.params = params
        self.model = model
        self.warned = set() if warned is None else warned
        """The topics that the call has warned of. Drivers of one call may share it."""
        self.place = failures.BACKWARD
        """Where the last route that was ruled out failed."""

    def chunks(
        self,
        count: int,
        routes: Sequence[Route[T]],
        random: RandomState | None = None,
        model_needs: ModelNeeds = "order",
    ) -> Iterator[FinishedChunk[T]]:
        """Results that cover `range(count)`, each item once and in order. With `random`, all chunks draw from there."""
        start, ran_out = 0, False
        while start < count:
            route = self._choose(routes)
            items = range(start, min(count, start + self.plan.chunk_size))
            if random is not None:
                random.rewind()
            at_once = len(items) if route.is_batched else 1
            plan = self.plan
            if route.why_no_factors is not None:
                plan = replace(plan, factoring="none", why_no_factors=route.why_no_factors)
            attempt = Attempt(plan, random or RandomState(self.params), self.budget, at_once, model_needs)
            try:
                attempt.produced(0)
                result, covered = route.run(attempt, items)
                if attempt.wanted is not None:
                    del result
                    raise AttemptAbandoned
            except Exception as error:
                if causing_interrupt(error) is not None:
                    raise
                if attempt.wanted is None and is_out_of_memory(error):
                    # One item gets a second try, since the failed attempt has freed memory.
                    if ran_out and len(items) == 1:
                        raise
                    ran_out = len(items) == 1
                    self.plan = replace(self.plan, chunk_size=self.budget.limit_items(len(items) // 2))
                elif revised := self._revised(error, attempt, route, self._is_last(route, routes)):
                    self.plan = revised
                else:
                    raise
                attempt.random.rewind()
                continue
            if route.verification_error is not None and (
                verification_error := route.verification_error(attempt, items[:covered], result)
            ):
                del result
                self.plan = self.plan.without(route.name, None if route.is_optional else verification_error)
                attempt.random.rewind()
                continue
            self._warn(attempt, routes)
            start, ran_out = start + covered, False
            if self.budget.is_automatic and start < count:
                self.plan = replace(self.plan, chunk_size=self.budget.items(attempt.size if route.is_batched else 0))
            yield FinishedChunk(items[:covered], result, attempt.plan, attempt.random)

    def _open(self, routes: Sequence[Route[T]]) -> list[Route[T]]:
        return [route for route in routes if route.name not in self.plan.ruled_out]

    def _is_last(self, route: Route[T], routes: Sequence[Route[T]]) -> bool:
        return all(other is route or other.is_reserve for other in self._open(routes))

    def _choose(self, routes: Sequence[Route[T]]) -> Route[T]:
        if not (left := self._open(routes)):
            raise TransformError(refusal(self.plan.ruled_out[routes[-1].name] or ""))
        if self.plan.route != left[0].name:
            self.plan = replace(self.plan, route=left[0].name)
        return left[0]

    def _revised(self, error: Exception, attempt: Attempt, route: Route[T], is_last: bool) -> Plan | None:
        """The plan to try next. None if the error stands."""
        if attempt.wanted is not None:
            return attempt.wanted
        if isinstance(error, WritesHeldTensor) and not self.plan.copies_parameters:
            return replace(self.plan, copies_parameters=True)
        # The first two come from an enclosing call, and are for its driver.
        if isinstance(
            error, AttemptAbandoned | WritesHeldTensor | FallbackWarning | ResultTooLarge
        ) or failures.is_our_fault(error):
            return None
        if is_last:
            # An error that the last route meets too is the user's own, unless it is a refusal.
            failures.add_place(error, self.model, self.place)
            return None
        if route.is_optional:
            return self.plan.without(route.name, None)
        self.place = failures.locate(error, self.model)
        return self.plan.without(route.name, f"torch.func cannot run the code {self.place}. {failures.summary(error)}")

    def _warn(self, attempt: Attempt, routes: Sequence[Route[T]]) -> None:
        warnings = dict(attempt.warnings)
        for route in reversed(routes):
            if reason := self.plan.ruled_out.get(route.name):
                warnings.setdefault("route", f"{reason}\nUsed {self.plan.route} instead, which is right but slower.")
        for topic, message in warnings.items():
            if topic not in self.warned:
                self.warned.add(topic)
                scope.warn(topic, message)


class BatchDriver(Driver):
    """For passes over a whole batch, which have one route, no factors, and nothing that could be split."""

    def __init__(
        self, order: int, params: Sequence[Tensor], model: nn.Module, has_inner_derivative: bool = False
    ) -> None:
        plan = Plan(order, chunk_size=1, factoring="none", has_inner_derivative=has_inner_derivative)
        super().__init__(plan, Budget(params[0].device, fixed=0, factor=0, is_automatic=False), params, model)

    def run(
        self,
        name: str,
        compute: Callable[[Attempt], T],
        verification_error: Callable[[Attempt, T], str | None] | None = None,
    ) -> FinishedChunk[T]:
        """`compute` is the route of this name."""

        def verified(attempt: Attempt, items: range, result: T) -> str | None:
            return None if verification_error is None else verification_error(attempt, result)

        route = Route(name, lambda attempt, items: (compute(attempt), 1), verification_error=verified)
        (done,) = self.chunks(1, [route])
        return done
