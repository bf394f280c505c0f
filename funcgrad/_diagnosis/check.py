"""`check`: compare `per_sample_grads` and `hvp` on a model with plain autograd."""

import contextlib
import math
from collections.abc import Callable, Iterator

from torch import nn

from funcgrad._data.batch import Batch
from funcgrad._data.samples import Samples, read_samples
from funcgrad._diagnosis import failing_module, independence, plans
from funcgrad._diagnosis.comparisons import CallOutcome, ComparisonResult, ModelUnderCheck
from funcgrad._diagnosis.non_finite import first_nan, is_finite
from funcgrad._diagnosis.report import Finding, Report
from funcgrad._model.bound import BoundModel
from funcgrad._model.loss import Forward, Loss
from funcgrad._model.parameters import Selection
from funcgrad._runtime import interrupts
from funcgrad._runtime.docstrings import shared_arguments
from funcgrad._state import module_locks
from funcgrad._state.random import RandomState
from funcgrad._trees.tree import PyTree
from funcgrad._verify.reference import NamedTensors
from funcgrad._verify.tolerance import dot, norms

_FINDING_NAMES = "finite", "repeatable", "independence", "rows", "hvp", "symmetry"


@shared_arguments
@interrupts.safe
def check(
    model: nn.Module,
    batch: PyTree,
    loss: Loss | None = None,
    *,
    forward: Forward | None = None,
    params: Selection = None,
    batch_dim: PyTree = 0,
    max_samples: int = 4,
) -> Report:
    """Try `per_sample_grads` and `hvp` on a model, and name the module behind anything that is wrong.

    The report has `.ok`, the route and plan of each call, the reason for each parameter that has no factors, and
    these findings:

    - "finite": the loss and gradient of the batch, and of each sample, have no NaN or infinity.
    - "repeatable": the same seed gives the same results.
    - "independence": samples do not influence each other.
    - "rows": `per_sample_grads` equals a plain autograd loop.
    - "hvp": it equals finite differences in float64, in which stop-gradients stay constant.
    - "symmetry": u' H v equals v' H u.

    All but the first use `max_samples` samples, with dropout off.

    Args:
        max_samples: How many samples are compared with the references.

    Returns:
        A `Report`, which is true if no finding failed. `report["hvp"]` is the finding of that name.

    Raises:
        TransformError: Never. A refusal is a finding.
        ValueError: If the batch has no samples, or the loss cannot be inferred.

    >>> import torch
    >>> check(nn.Linear(3, 2), (torch.randn(5, 3), torch.randint(2, (5,)))).ok
    True
    """
    if isinstance(max_samples, bool) or not isinstance(max_samples, int) or max_samples < 1:
        raise ValueError(f"max_samples is {max_samples!r}. Pass a positive int.")
    bound = BoundModel(model, loss, forward, params)
    if any(p.is_complex() for p in bound.values.values()):
        raise TypeError("check needs real parameters. Leave the complex ones out with params=.")
    random = RandomState(bound.values.values())
    with module_locks.held(bound.members), random.replayed(), _restoring_train_modes(model):
        checks = _Checks(bound, random, batch, batch_dim, max_samples)
        found = {finding.name: finding for finding in checks.findings()}
    findings = (
        found.get(name) or Finding(name, None, "An earlier failure leaves nothing to compare.")
        for name in _FINDING_NAMES
    )
    return Report(tuple(findings), checks.routes, checks.plans, checks.without_factors)


class _Checks:
    def __init__(
        self, bound: BoundModel, random: RandomState, batch: PyTree, batch_dim: PyTree, max_samples: int
    ) -> None:
        self.batch_dim = batch_dim
        self.routes: dict[str, str] = {}
        self.plans: dict[str, str] = {}
        self.without_factors: dict[str, str] = {}
        groups = read_samples(batch, batch_dim)
        placed = {at: group.sample(i) for group in groups for i, at in enumerate(group.places)}
        if not placed:
            raise ValueError("batch has no samples, so there is nothing to check. Pass at least one.")
        count = min(max_samples, len(placed))
        self.samples = [placed[at] for at in sorted(placed)]
        self.compared = self.samples[:count]
        self.is_listed = isinstance(batch, Samples)
        # Listed samples never share a forward pass.
        self.whole = self.samples[0] if self.is_listed else Batch.read(batch, batch_dim)
        self.head = self.whole if self.is_listed else self.whole.part(0, count)
        self.given = Samples(batch.items[:count]) if self.is_listed else self.head.value()
        self.checked = ModelUnderCheck(bound, random, self.whole)

    def findings(self) -> Iterator[Finding]:
        checked = self.checked
        yield (finite := self.finite())
        if not finite.ok:
            return
        v, u = checked.direction(0), checked.direction(1)
        run = lambda: {
            "per_sample_grads": checked.per_sample_grads(self.given, self.batch_dim),
            "hvp": checked.product(self.head, v),
        }
        outcomes = run()
        self.routes = {call: outcome.route for call, outcome in outcomes.items()}
        self.record_plans(outcomes)
        yield (repeatable := self.repeatable(outcomes, run()))
        if not repeatable.ok:
            return
        if self.is_random():
            _turn_dropout_off(checked.bound.model)
            outcomes = run()
        if self.is_listed or len(self.samples) < 2:
            yield Finding("independence", None, "No two samples share a batch.")
        else:
            yield self.independence()
        grads, product = outcomes.values()
        yield self.comparison_finding(
            "rows",
            grads,
            lambda grads: checked.compare_per_sample_grads(grads, self.compared),
            failing_module.per_sample_grads_fail,
        )
        yield self.comparison_finding(
            "hvp", product, lambda Hv: checked.compare_product(Hv, self.head, v), failing_module.hvp_fails
        )
        if (Hv := product.result) is not None and (Hu := checked.product(self.head, u).result) is not None:
            # The typical size of either side, which its terms may have cancelled.
            typical = math.hypot(
                *(size for a, b in ((u, Hv), (v, Hu)) for size in norms({n: a[n] * b[n] for n in a}).values())
            )
            gap = abs(dot(u, Hv) - dot(v, Hu)) / max(typical, 1e-30)
            yield Finding("symmetry", gap < checked.tolerance, f"u' H v and v' H u are {gap:.1e} apart.")

    def record_plans(self, outcomes: dict[str, CallOutcome]) -> None:
        bound = self.checked.bound
        if outcomes["per_sample_grads"].result is not None:
            plan, self.without_factors = plans.plan_of_per_sample_grads(bound, read_samples(self.given, self.batch_dim))
            self.plans["per_sample_grads"] = str(plan)
        if outcomes["hvp"].result is not None:
            self.plans["hvp"] = str(plans.plan_of_hvp(bound, self.head))

    def is_random(self) -> bool:
        self.checked.reference.gradient(self.head)
        return self.checked.random.has_moved()

    def finite(self) -> Finding:
        reference = self.checked.reference
        whole = reference.gradient(self.whole)
        for i, sample in enumerate(self.samples):
            # BatchNorm may reject a batch of one, which the other findings tell.
            with contextlib.suppress(ValueError):
                if not is_finite(reference.gradient(sample)):
                    cause, call = first_nan(reference, sample)
                    return Finding("finite", False, f"In sample {i}: {cause}.", call.name if call else None)
        if not is_finite(whole):
            cause, call = first_nan(reference, self.whole)
            return Finding("finite", False, f"{cause}.", call.name if call else None)
        rules = " Stock autograd raises on this model, so the references use funcgrad's rules." * reference.uses_rules
        return Finding("finite", True, f"The losses and gradients of {len(self.samples)} samples are finite.{rules}")

    def repeatable(self, first: dict[str, CallOutcome], second: dict[str, CallOutcome]) -> Finding:
        pairs = [(a.result, b.result) for a, b in zip(first.values(), second.values())]
        pairs.append((self.checked.reference.gradient(self.head)[1], self.checked.reference.gradient(self.head)[1]))
        gap = max(
            self.checked.distance(a, b) for a, b in pairs if a is not None and b is not None and is_finite((a, b))
        )
        if gap < self.checked.tolerance / 10:
            return Finding("repeatable", True, f"Two runs from one seed are {gap:.1e} apart.")
        call = independence.first_to_vary(self.checked, self.head)
        detail = (
            f"Two runs from one seed are {gap:.1e} apart{f', starting in {call}' if call else ''}. The code keeps "
            f"state outside its modules, or draws random numbers that are not torch's."
        )
        return Finding("repeatable", False, detail, call.name if call else None)

    def independence(self) -> Finding:
        try:
            return independence.independence(self.checked, self.samples[0], self.samples[1], self.is_random())
        except (RuntimeError, ValueError, IndexError) as error:
            return Finding("independence", None, f"The model does not run on two samples: {error}")

    def comparison_finding(
        self,
        name: str,
        outcome: CallOutcome,
        compare: Callable[[NamedTensors], ComparisonResult],
        fails: Callable[[ModelUnderCheck, Batch], bool],
    ) -> Finding:
        ok, detail = (False, "It is refused.") if outcome.result is None else compare(outcome.result)
        if ok is not False:
            return Finding(name, ok, detail)
        call = failing_module.find_failing_call(self.checked, self.head, fails)
        where = f"The cause is in {call}." if call else "No module fails alone, which leaves the loss."
        return Finding(name, False, f"{detail} {where}", call.name if call else None)


@contextlib.contextmanager
def _restoring_train_modes(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def _turn_dropout_off(model: nn.Module) -> None:
    """Dropout masks depend on the batch's shape. Layers with running statistics keep their mode."""
    for module in model.modules():
        if not hasattr(module, "running_mean"):
            module.training = False
