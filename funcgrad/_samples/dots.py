"""`grad_dots`: the slope of each sample's loss along given directions."""

import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NoReturn

import torch
from torch import Tensor, nn

from funcgrad._data.batch import Batch
from funcgrad._data.samples import Randomness, SampleGroup, expected_count
from funcgrad._engine import pullbacks, tape
from funcgrad._engine.driver import Route
from funcgrad._engine.outcome import Outcome
from funcgrad._engine.plan import Attempt, Plan
from funcgrad._engine.request import SampleRequest
from funcgrad._engine.sample_routes import Chunk
from funcgrad._engine.sample_verification import GRADIENT, Claim, WorkCheck
from funcgrad._engine.tape import Evaluate, Tape
from funcgrad._errors import TransformError
from funcgrad._factors.factors import Uses
from funcgrad._model.loss import Forward, Loss
from funcgrad._model.model_state import ModelState
from funcgrad._model.outputs import without_sample_axis
from funcgrad._model.parameters import Selection
from funcgrad._rules import scope
from funcgrad._runtime import interrupts
from funcgrad._runtime.docstrings import shared_arguments
from funcgrad._runtime.ranks import Group
from funcgrad._samples.jacobians import pullback_claim
from funcgrad._samples.per_sample import PerSample
from funcgrad._samples.reduction import Reduction
from funcgrad._samples.sharded import accepts_sharded_model
from funcgrad._torch import levels
from funcgrad._trees import tree
from funcgrad._trees.layouts import Layout, read_tangents
from funcgrad._trees.tree import PyTree
from funcgrad._verify.derivatives import DirectionalDerivatives, probe_values, weighted_sum
from funcgrad._verify.reference import NamedTensors

FORWARD_MODE = "forward mode"


@shared_arguments
@interrupts.safe
@accepts_sharded_model
def grad_dots(
    model: nn.Module,
    data: PyTree,
    loss: Loss | None = None,
    *,
    direction: PyTree,
    layout: Layout = "auto",
    forward: Forward | None = None,
    params: Selection = None,
    batch_dim: PyTree = 0,
    chunk_size: int | None = None,
    randomness: Randomness = "different",
    group: Group = None,
    progress: bool = False,
    verify: bool | None = None,
) -> Tensor:
    """The inner product of each sample's gradient with a direction: the slope of its loss along that direction.

    One direction takes a single forward-mode pass. Several share one backward pass, which is cheaper, and so does a
    model whose backward is not the derivative of its forward.

    Args:
        loss: `loss(output, target)`. By default the model's own loss, or cross-entropy for integer targets. It may
            give a term for each token, of shape `(1, *rest)` for a batch of one. Each then gets its own score.
        direction: One vector or k of them, with the keys of the selected parameters, or flat.

    Returns:
        `(N,)`, or `(N, k)` for k directions. With terms it is `(N, *rest)` or `(N, *rest, k)`, and samples with fewer
        terms than others end in zeros.

    Raises:
        ValueError: If `direction` does not fit the parameters.

    >>> model, batch = nn.Linear(3, 2), (torch.randn(5, 7, 3), torch.randint(2, (5, 7)))
    >>> grad_dots(model, batch, direction=torch.randn(8, 4)).shape
    torch.Size([5, 4])
    >>> by_token = lambda logits, labels: nn.functional.cross_entropy(logits.mT, labels, reduction="none")
    >>> grad_dots(model, batch, by_token, direction=torch.randn(8)).shape
    torch.Size([5, 7])
    """
    request = SampleRequest(chunk_size, randomness)
    job = Reduction(model, loss, forward, params, batch_dim, request, group, progress, verify, allows_terms=True)
    found = PerSample()
    with job.running():
        leaves, spec = tree.flatten(job.values)
        if job.sharded is not None:
            direction, layout = job.sharded.lazy(direction, layout, "direction"), "auto"
        if any(p.is_complex() for p in leaves):
            raise TypeError("grad_dots needs real parameters. Leave the complex ones out with params=.")
        tangents = read_tangents(direction, leaves, spec, layout, "direction")
        for chunk, dots in Dots(job, tangents.stacks).of(job.groups(data), expected_count(data)):
            found.add(chunk.places, dots)
        dots = found.result(job.empty(0, tangents.count))
        return dots if tangents.has_axis else dots[..., 0]


class Dots(WorkCheck):
    """The slopes along k directions: of each sample's loss, or of each of its terms. `job` must allow terms."""

    def __init__(self, job: Reduction, stacks: Sequence[Tensor]) -> None:
        self.job = job
        self.problem = job.problem.with_work(self.backward, self, wraps_gradient=True)
        self.stacks = [self.problem.differentiator.prepared(stack) for stack in stacks]
        # Several directions share the backward pass of a scalar loss. Whether it is one shows in the first pass.
        self.awaits_terms = len(stacks[0]) != 1

    def of(self, groups: Iterable[SampleGroup], expected: int | None) -> Iterator[tuple[Chunk, Tensor]]:
        """Each chunk with its slopes `(samples, *terms, k)`. The progress bar counts up to `expected` samples."""
        chunks = self.problem.chunks(groups, [self.route] if self.allows_forward_mode() else [])
        for chunk in self.job.tracked(chunks, expected):
            if chunk.plan.route == FORWARD_MODE:
                yield chunk, chunk.values[1].to(self.job.widest)
            elif len(chunk.values) == 1:
                yield chunk, self.from_factors(chunk.uses, len(chunk.places))
            else:
                yield chunk, self.from_pullbacks(chunk)

    @property
    def kind(self) -> Hashable:
        # Several directions nest one `vmap` in another.
        return type(self).__name__, len(self.stacks[0]) > 1

    def claim(self, plan: Plan, outcome: Outcome) -> Claim:
        if plan.route != FORWARD_MODE:
            return GRADIENT if len(outcome.values) == 1 else pullback_claim(plan, lambda run: run.terms)

        def read(params: NamedTensors, own: Outcome, name: str) -> Tensor:
            slopes = own.values[1].reshape(-1, len(self.stacks[0]))
            return probe_values([len(slopes)], slopes) @ slopes

        return Claim(DirectionalDerivatives(lambda run: weighted_sum(run.terms), self.stacks), read)

    def terms(self, recorded: Tape) -> Tensor | None:
        """None for a scalar loss."""
        terms = recorded.evaluation.terms
        self.has_terms |= terms is not None
        return None if terms is None else without_sample_axis(terms, self.job.batch_dim)

    def backward(self, recorded: Tape) -> Outcome:
        terms = self.terms(recorded)
        if terms is None:
            return tape.gradient(recorded)
        if self.awaits_terms:
            self.awaits_terms = False
            ruled_out = recorded.attempt.plan.ruled_out
            recorded.attempt.abandon(ruled_out={name: why for name, why in ruled_out.items() if name != FORWARD_MODE})
        return pullbacks.of_each_entry(recorded, terms)

    def from_factors(self, uses: Uses, count: int) -> Tensor:
        grads = self.job.grads(uses, count)
        dots = torch.stack([own.dots(stack).to(self.job.widest) for own, stack in zip(grads, self.stacks)]).sum(0)
        if check := self.job.result_check("grad_dots"):
            with check.running():
                check.dots(grads, self.stacks, dots)
        return dots

    def from_pullbacks(self, chunk: Chunk) -> Tensor:
        count = len(chunk.places)

        def of_window(size: int, uses: Uses) -> Tensor:
            of_terms = self.problem.hooked(pullbacks.folded(uses), count * size)
            return self.from_factors(of_terms, count * size).view(count, size, -1)

        windows = [of_window(*window) for window in pullbacks.windows(self.problem, chunk, self.job.users_autocast)]
        present = pullbacks.present(chunk)
        dots = self.job.empty(*present.shape, len(self.stacks[0])).zero_()
        sizes = present.reshape(count, -1).sum(1)
        if windows:
            dots[present] = torch.cat(windows, 1)[torch.arange(int(sizes.max())) < sizes[:, None]]
        return dots

    def allows_forward_mode(self) -> bool:
        # In half precision, forward mode would add up the slope in half precision too.
        problem = self.problem
        is_precise = all(p.element_size() >= 4 for p in problem.params) and not problem.is_autocast
        # Its verification needs whole gradients of all parameters.
        if self.job.sharded is not None:
            return False
        return is_precise and len(self.stacks[0]) > 0 and not problem.hooks and problem.request.randomness != "error"

    def route(self, group: SampleGroup) -> Route[Outcome] | None:
        """One forward-mode pass. If it fails, the backward pass runs instead, and reports any error."""
        if not group.is_uniform:
            return None
        return Route(FORWARD_MODE, functools.partial(self.forward, group), is_optional=True)

    def forward(self, group: SampleGroup, attempt: Attempt, items: range) -> tuple[Outcome, int]:
        if self.awaits_terms:
            raise TransformError(
                "Several directions share the backward pass, unless that shows the loss to have terms."
            )
        guard = _CustomBackwardGuard()
        problem = self.problem
        stacks = [stack.to(p) for stack, p in zip(self.stacks, problem.params)]

        def of_sample(attempt: Attempt, state: ModelState, sample: Batch) -> Outcome:
            along = functools.partial(self.along, attempt, problem.runner.forward_pass(attempt, sample, state))
            rules = scope.with_rules({Tensor.register_hook: guard.refuse, torch.embedding: guard.embedding})
            # The attempt counts what the pass produces once for each direction.
            with (
                torch.enable_grad(),
                scope.changed(order=1, rules=rules, observers=(guard, *[attempt] * len(stacks[0]))),
            ):
                if len(stacks[0]) == 1:
                    loss, slopes = along(*(stack[0] for stack in stacks))
                    return Outcome([loss.detach(), slopes.detach()[..., None]], [])
                losses, slopes = torch.vmap(along, out_dims=(0, -1), randomness="same")(*stacks)
                return Outcome([losses[0].detach(), slopes.detach()], [])

        outcome, count = problem.by_vmap(of_sample, group, attempt, items)
        # A mean over no labels has the tangent 0 / 0, but the gradient zero.
        if guard.has_refused or outcome.values[1].isnan().any():
            guard.refuse()
        return outcome, count

    def along(self, attempt: Attempt, evaluate: Evaluate, *tangents: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and the tangent of its terms."""

        def terms(*params: Tensor) -> tuple[Tensor, Tensor]:
            with evaluate(params) as evaluation:
                if evaluation.terms is None:
                    return evaluation.loss, evaluation.loss
                return evaluation.loss, without_sample_axis(evaluation.terms, self.job.batch_dim)

        (loss, _), (_, slopes) = levels.jvp(terms, tuple(self.problem.params), tangents)
        return loss, slopes


class _CustomBackwardGuard(scope.Observer):
    """Stops a pass whose gradient may not be the derivative of its forward computation."""

    has_refused = False

    def refuse(self, *args: object, **kwargs: object) -> NoReturn:
        self.has_refused = True
        raise TransformError("Forward mode would not give what the backward pass does.")

    def differentiates(self) -> None:
        self.refuse()

    def customises_backward(self) -> None:
        self.refuse()

    def embedding(
        self, weight: Tensor, indices: Tensor, padding_idx: int = -1, by_frequency: bool = False, *_: bool
    ) -> object:
        return self.refuse() if by_frequency else NotImplemented
