"""`grad_dots`: the slope of each sample's loss along given directions."""

import functools
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from funcgrad._engine.driver import Route
from funcgrad._engine.outcome import Outcome
from funcgrad._engine.plan import Attempt
from funcgrad._engine.samples import VMAP, GroupRoute, Randomness, SampleProblem
from funcgrad._errors import TransformError
from funcgrad._model.batch import Batch
from funcgrad._model.loss import Forward, Loss
from funcgrad._model.parameters import Selection
from funcgrad._model.samples import SampleGroup
from funcgrad._model.stand_ins import Borrowed
from funcgrad._rules import scope
from funcgrad._runtime import interrupts
from funcgrad._samples.per_sample import PerSample
from funcgrad._samples.reduction import Reduction
from funcgrad._torch import levels
from funcgrad._trees import tree
from funcgrad._trees.layouts import Layout, read_tangents

_FORWARD_MODE = "forward mode"


@interrupts.safe
def grad_dots(
    model: nn.Module,
    data: Any,
    loss: Loss | None = None,
    *,
    direction: Any,
    layout: Layout = "auto",
    forward: Forward | None = None,
    params: Selection = None,
    batch_dim: Any = 0,
    chunk_size: int | None = None,
    randomness: Randomness = "different",
    group: Any = None,
    progress: bool = False,
    verify: bool | None = None,
) -> Tensor:
    """The inner product of each sample's gradient with `direction`: `(N,)`, or `(N, k)` for k directions.

    `direction` and `layout` are as `V` and `layout` in `hvp`. One direction takes a single forward-mode pass. Several
    share one backward pass, which is cheaper, and so does a model whose backward is not the derivative of its forward.
    The other arguments are those of `per_sample_norms`.

    >>> model, batch = nn.Linear(3, 2), (torch.randn(5, 3), torch.randint(2, (5,)))
    >>> grad_dots(model, batch, direction=torch.randn(8, 4)).shape
    torch.Size([5, 4])
    """
    job = Reduction(model, loss, forward, params, batch_dim, chunk_size, randomness, group, progress, verify)
    found = PerSample()
    with job.running():
        with job.together():
            leaves, spec = tree.flatten(job.values)
            if any(p.is_complex() for p in leaves):
                raise TypeError("grad_dots needs real parameters. Leave the complex ones out with params=.")
            tangents = read_tangents(direction, leaves, spec, layout, "direction")
            stacks = [job.problem.differentiator.prepared(stack) for stack in tangents.stacks]
            for chunk, rows in job.chunks(data, preferred=_forward_mode(job.problem, stacks)):
                if chunk.plan.route == _FORWARD_MODE:
                    dots = chunk.values[1].to(job.widest)[:, None]
                else:
                    dots = torch.stack([own.dots(stack).to(job.widest) for own, stack in zip(rows, stacks)]).sum(0)
                found.add(chunk.places, dots)
        dots = found.result(job.empty(0, tangents.count))
        return dots if tangents.has_axis else dots[:, 0]


def _forward_mode(problem: SampleProblem, stacks: list[Tensor]) -> list[GroupRoute]:
    """The route of one forward-mode pass, if it may serve. It gives way to the backward pass, which words any error."""
    # In half precision, forward mode would add up the slope in half precision too.
    is_precise = all(p.element_size() >= 4 for p in problem.params) and not problem.is_autocast
    if len(stacks[0]) != 1 or not is_precise or problem.hooks or problem.randomness == "error":
        return []
    tangents = tuple(stack[0].to(p) for stack, p in zip(stacks, problem.params))

    def run(group: SampleGroup, attempt: Attempt, items: range) -> tuple[Outcome, int]:
        watch = _OnlyFormulas()

        def of_sample(state: Borrowed, sample: Batch) -> Outcome:
            def loss(*params: Tensor) -> Tensor:
                with problem.evaluate(attempt, state, sample)(params) as evaluation:
                    return evaluation.loss

            rules = scope.with_rules({Tensor.register_hook: watch.refuse, torch.embedding: watch.embedding})
            with torch.enable_grad(), scope.changed(order=1, rules=rules, observers=(watch, attempt)):
                return Outcome([t.detach() for t in levels.jvp(loss, tuple(problem.params), tangents)], [])

        outcome = problem.mapped(group.part(items.start, items.stop), attempt, of_sample)
        # A mean over no labels has the tangent 0 / 0, but the gradient zero.
        if watch.has_refused or outcome.values[1].isnan().any():
            watch.refuse()
        return outcome, len(items)

    def route(problem: SampleProblem, group: SampleGroup) -> Route[Outcome] | None:
        if not group.is_uniform:
            return None
        # It runs the forward pass that `vmap` does, and only that route gives a gradient to compare.
        flaw = lambda plan: problem.flaw(group, (), replace(plan, route=VMAP))
        return Route(_FORWARD_MODE, functools.partial(run, group), is_optional=True, flaw=flaw)

    return [route]


class _OnlyFormulas(scope.Observer):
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
