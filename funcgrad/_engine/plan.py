"""Every choice that is made for a call, and what one attempt finds out about those choices."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import Node

from funcgrad._engine.budget import Budget
from funcgrad._rules import scope
from funcgrad._state.random import RandomState
from funcgrad._torch import calls

Factoring = Literal["none", "lean", "all"]
"""Which uses of parameters give factors. "lean" leaves out those where dense gradients are faster or smaller."""

ModelNeeds = Literal["order", "jvp and vjp", "vjp"]
"""The derivatives of the model: all of the plan's order, or only first ones while the criterion has a second."""


@dataclass(frozen=True)
class Plan:
    """It starts with the fastest choices. What the driver changes after a failed attempt lasts for the whole call."""

    order: int
    """The order of the derivative that the rules must be right for."""
    chunk_size: int
    factoring: Factoring
    route: str = ""
    ruled_out: Mapping[str, str | None] = field(default_factory=dict)
    """The routes that are not to be tried, each with the reason if the user is to be warned of it."""
    copies_parameters: bool = False
    """The model writes to a parameter or to another tensor that it holds, so it runs on copies."""
    has_inner_derivative: bool = False
    has_batch_statistics: bool = False
    """The model calls BatchNorm in training mode, so it has to be shown that this mixes no samples."""
    keeps_padding: bool = False
    """The result may have an entry for each position, so `Samples.unpadded` cuts nothing off."""
    why_no_factors: str | None = None
    dense_parameters: frozenset[int] = frozenset()
    """Those that get no factors, since the model returns them."""
    cotangents: range = range(sys.maxsize)
    """Of the many cotangents that a sample may have: those that one forward pass serves."""

    def without(self, route: str, reason: str | None) -> "Plan":
        """Skip this route from now on. With a reason, the user is warned once another has succeeded."""
        return replace(self, ruled_out={**self.ruled_out, route: reason})

    def __str__(self) -> str:
        facts = [self.route, f"derivatives of order {self.order}", f"chunks of up to {self.chunk_size}"]
        if self.copies_parameters:
            facts.append("on copies of the parameters")
        return ", ".join(facts)


class AttemptAbandoned(Exception):
    """Ends an attempt that needs another plan. If the model catches it, the attempt still counts as ended."""


class Attempt(scope.Observer):
    """One try at one chunk. It watches the forward pass, and may ask for another plan."""

    def __init__(self, plan: Plan, random: RandomState, budget: Budget, items: int, model_needs: ModelNeeds) -> None:
        """`items` is how many samples or vectors are in memory at once."""
        self.plan = plan
        self.random = random
        self.budget = budget
        self.items = items
        self.model_needs = model_needs
        self.size = 0
        """The bytes that the forward pass has produced for each item."""
        self.has_checkpoints = False
        self.warnings: dict[str, str] = {}
        self.backward_checks: dict[Node | None, Callable[[], None]] = {}
        """For each Function's node, the check that it needs if it turns out to be in the criterion."""
        self.wanted: Plan | None = None
        """The plan that it was abandoned for."""

    def abandon(self, **changes: object) -> NoReturn:
        """End this attempt, for one whose plan has these changes."""
        self.wanted = replace(self.wanted or self.plan, **changes)  # type: ignore[arg-type]
        raise AttemptAbandoned

    def produced(self, size: int, dtype: torch.dtype | None = None) -> None:
        self.size += size
        if not self.budget.allows(self.items, self.size):
            # The pass is only part of the way through, hence the margin.
            self.abandon(chunk_size=max(1, min(self.items, self.budget.items(self.size)) // 4))

    def window(self, count: int, dense: int) -> range:
        """Which of `count` cotangents to pull back now. Each gives `dense` bytes of gradients beside its factors.

        If they do not fit, it is first the chunk that shrinks, so that one forward pass still serves them all.
        """
        window = self.plan.cotangents[: max(0, count - self.plan.cotangents.start)]
        fit = self.budget.pullbacks(self.items * len(window), self.size + dense)
        if len(window) < 2 or fit == self.items * len(window):
            return window
        if self.items > 1 and self.budget.is_automatic:
            self.abandon(chunk_size=self.budget.limit_items(fit // len(window)))
        if self.budget.splits_cotangents:
            self.abandon(cotangents=window[: max(1, fit // self.items)])
        return window

    def differentiates(self) -> None:
        """That raises the order, and its backward pass uses the weights where no site sees it."""
        if not self.plan.has_inner_derivative:
            self.abandon(
                has_inner_derivative=True,
                order=self.plan.order + 1,
                factoring="none",
                why_no_factors="the forward pass takes a derivative of its own",
            )

    def checkpoints(self) -> None:
        self.has_checkpoints = True

    def hooks_a_node(self) -> None:
        if self.plan.factoring != "none":
            self.abandon(
                factoring="none",
                why_no_factors="a hook on a grad_fn, or from register_backward_hook, may change any gradient",
            )

    def needs_criterion(self) -> bool:
        return self.model_needs != "order"

    def postpones_backward_check(self, results: list[Tensor], check: scope.BackwardCheck) -> bool:
        if not self.needs_criterion() or self.plan.has_inner_derivative:
            return False
        if self.model_needs == "jvp and vjp":
            check(False)
        with calls.disable_torch_function():
            self.backward_checks |= {result.grad_fn: functools.partial(check, True) for result in results}
        return True

    def take_backward_checks(self) -> dict[Node | None, Callable[[], None]]:
        """They hold the graph, which must not outlive the pass."""
        backward_checks = self.backward_checks
        self.backward_checks = {}
        return backward_checks

    def reaches(self, generators: Iterable[object]) -> None:
        self.random.include(generators)

    def postpones_warning(self, topic: str, message: str) -> bool:
        self.warnings.setdefault(topic, message)
        return True
