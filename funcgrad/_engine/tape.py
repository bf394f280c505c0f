"""One forward pass with its autograd graph, which can be pulled back several times.

A tape lives at a reverse-mode level of `torch.func`, or in plain autograd. It is the same on every route: `vmap`,
`jvp` or a loop goes around it. Its tensors have no sample axis yet.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from funcgrad._engine.outcome import Outcome
from funcgrad._engine.plan import Attempt, Plan
from funcgrad._errors import TransformError
from funcgrad._factors import views
from funcgrad._factors.factors import Dense, Uses
from funcgrad._factors.site_rules import rules_of
from funcgrad._factors.sites import Sites
from funcgrad._model.bound import Evaluation
from funcgrad._model.model_state import as_autograd_input
from funcgrad._model.prediction import Output, Prediction
from funcgrad._primitives.checkpoint import Rerun
from funcgrad._primitives.kernel import Tensors, dense, spread
from funcgrad._rules import scope
from funcgrad._rules.checkpoint import checkpoint, checkpointed
from funcgrad._runtime.interrupts import Undo
from funcgrad._torch import flat_transforms, grad_mode, levels

Evaluate = Callable[[Sequence[Tensor]], AbstractContextManager[Evaluation]]
"""Runs a forward pass with these parameters. Its stand-ins stay in place inside the context."""

Work = Callable[["Tape"], Outcome]
Root = Tensor | GradientEdge


class Differentiator:
    """How a call stands to the transforms around it, and to the caller's graph."""

    def __init__(self, order: int, create_graph: bool) -> None:
        outer = levels.derivatives()
        self.order = order + len(outer) + create_graph
        self.recording = create_graph or (bool(outer) and torch.is_grad_enabled())
        self.functional = create_graph or levels.depth() > 0
        """Whether results must be built by out-of-place operations, for an outer transform or graph."""

    @contextmanager
    def grad_mode(self) -> Iterator[None]:
        """Transforms turn grad mode on for themselves. Outside them it decides if a graph outlives the call."""
        with (
            scope.changed(copies_inference_tensors=torch.is_inference_mode_enabled()),
            levels.outside_inference_mode(),
            torch.set_grad_enabled(self.recording),
        ):
            yield

    def adapted(self, plan: Plan) -> Plan:
        """The plan without factors, if the result has to carry a graph."""
        if self.functional:
            return replace(plan, factoring="none", why_no_factors="the result is to be differentiated")
        return plan

    def prepared(self, tensor: Tensor) -> Tensor:
        return as_autograd_input(tensor, self.recording)


def gradient(tape: "Tape") -> Outcome:
    """The usual work: the loss and its gradient."""
    return Outcome([tape.loss], tape.pullback([tape.loss], [tape.seed], retain_graph=False))


def record(
    evaluate: Evaluate,
    params: Sequence[Tensor],
    attempt: Attempt,
    work: Work,
    *,
    functional: bool,
    for_products: bool = False,
) -> Outcome:
    """Run a forward pass, and then `work` on its tape."""
    plan = attempt.plan
    outer = scope.current()
    with _new_leaves(params, [] if plan.factoring == "none" else params, functional) as (leaves, twins, unwrap):
        known = [views.of_parameter(i, *pair) for i, pair in enumerate(zip(leaves, twins))]
        known = [view for view in known if view.parameter not in plan.dense_parameters]
        is_lean = plan.factoring == "lean"
        has_one_pullback = work is gradient and plan.order == 1 and not (functional or for_products)
        sites = Sites(known, is_lean=is_lean, for_products=for_products, has_one_pullback=has_one_pullback)
        recorder = SiteRecorder(sites)
        rules = scope.with_rules(recorder.rules() if twins else {})
        with (
            Undo(sites.release),
            scope.changed(order=plan.order, rules=rules, observers=(*outer.observers, attempt, sites)),
            evaluate(leaves) as evaluation,
        ):
            if not sites.inputs_are_intact():
                attempt.abandon(factoring="none", why_no_factors="code that no rule sees writes to a layer's input")
            with scope.changed(rules=outer.rules, observers=outer.observers):
                outcome = work(Tape(attempt, leaves, recorder, evaluation, functional))
        return outcome.map(unwrap)


@contextmanager
def _new_leaves(
    params: Sequence[Tensor], twins: Sequence[Tensor], keeps_graph: bool
) -> Iterator[tuple[list[Tensor], list[Tensor], flat_transforms.Unwrap]]:
    """Leaves with these values, and a function that takes a result out of their graph.

    They are at a new level inside a transform, and else in plain autograd.
    """
    if levels.depth():
        with flat_transforms.vjp([*params, *twins]) as (leaves, unwrap):
            yield leaves[: len(params)], leaves[len(params) :], unwrap
        return

    def leaf(p: Tensor) -> Tensor:
        return p.view_as(p) if p.requires_grad and keeps_graph else p.detach().requires_grad_()

    with torch.enable_grad():
        yield list(map(leaf, params)), list(map(leaf, twins)), (lambda t: t) if keeps_graph else Tensor.detach


@dataclass(frozen=True, eq=False)
class Tape:
    attempt: Attempt
    leaves: Sequence[Tensor]
    recorder: "SiteRecorder"
    evaluation: Evaluation
    functional: bool

    @property
    def order(self) -> int:
        return self.attempt.plan.order

    @property
    def loss(self) -> Tensor:
        return self.evaluation.loss

    @property
    def seed(self) -> Tensor | None:
        """The cotangent of the loss. None means one."""
        return None if self.evaluation.scale == 1 else torch.full_like(self.loss, self.evaluation.scale)

    @property
    def prediction(self) -> Prediction:
        assert self.evaluation.prediction is not None, "only a model has a prediction"
        return self.evaluation.prediction

    def outputs(self) -> list[Output]:
        """The tensors of the prediction that the criterion is a function of."""
        return self.prediction.inputs_of(self.loss)

    def grad(
        self,
        roots: Sequence[Root],
        cotangents: Sequence[Tensor | None],
        inputs: Sequence[Root],
        *,
        retain_graph: bool,
        create_graph: bool | None = None,
    ) -> Sequence[Tensor | None]:
        """Autograd's gradients, with None where there is no path. By default they have a graph if one is needed."""
        live = [i for i, root in enumerate(roots) if not isinstance(root, Tensor) or root.requires_grad]
        if not (live and inputs):
            return [None] * len(inputs)
        if create_graph is None:
            create_graph = self.order > 1
            if self.order == 2 and not self.functional and "jvp" in levels.transforms():
                create_graph = not grad_mode.ignores_grad_mode([self.loss])
        retain_graph = retain_graph or (create_graph and self.functional)
        scope.note_inner_derivative()
        return _grad([roots[i] for i in live], [cotangents[i] for i in live], inputs, retain_graph, create_graph)

    def pullback(
        self,
        roots: Sequence[Root],
        cotangents: Sequence[Tensor | None],
        *,
        retain_graph: bool = True,
        create_graph: bool | None = None,
    ) -> Uses:
        """The parameters' gradients for these cotangents of the loss, or of the prediction, as factors."""
        sites, count = self.recorder.sites, len(self.leaves)
        inputs: list[Root] = [*self.leaves, *sites.edges]
        if self.evaluation.before_pullback is not None:
            self.evaluation.before_pullback(roots, self.leaves)
        grads = self.grad(roots, cotangents, inputs, retain_graph=retain_graph, create_graph=create_graph)
        uses: Uses = []
        for index, (leaf, grad) in enumerate(zip(self.leaves, grads)):
            # A Function whose backward calls backward(), as in reversible nets, leaves its part in `.grad`.
            if not levels.depth() and leaf.is_leaf and leaf.grad is not None:
                grad = leaf.grad if grad is None else grad + leaf.grad
                leaf.grad = None
            if grad is not None:
                uses.append((index, Dense(None, dense(grad))))
        uses += [*sites.factors(grads[count:]), *self.recorder.replayed]
        self.recorder.replayed.clear()
        return uses

    def window(self, count: int) -> range:
        """Which of a sample's `count` cotangents this pass serves."""
        factored = {site.parameter for site in self.recorder.sites.sites}
        dense = sum(p.numel() * p.element_size() for i, p in enumerate(self.leaves) if i not in factored)
        return self.attempt.window(count, dense)

    def pullback_each(self, roots: Sequence[Root], stacks: Sequence[Tensor]) -> Uses:
        """`pullback` for k cotangents of each root, stacked. Each `cotangent` of the result has k as its first axis.

        The inputs are those of the one forward pass, and have no such axis.
        """
        count = len(stacks[0])
        inputs: list[Tensor | None] = []
        is_batched = count > 1 and levels.depth() and not self.recorder.has_checkpoints

        def one(*cotangents: Tensor) -> Outcome:
            uses = self.pullback(roots, cotangents, retain_graph=count > 1, create_graph=self.functional)
            inputs[:] = [factors.input for _, factors in uses]
            return Outcome([], [(i, factors.with_tensors(None, factors.cotangent)) for i, factors in uses])

        if is_batched:
            with flat_transforms.vmap(stacks, [0] * len(stacks), "same") as (batched, unwrap):
                outcome = one(*batched).map(unwrap)
        else:
            each = [one(*cotangents) for cotangents in zip(*stacks)]
            outcome = each[0].with_tensors(_stacked([own.tensors() for own in each]))
        return [(i, factors.with_tensors(x, factors.cotangent)) for (i, factors), x in zip(outcome.uses, inputs)]


def _stacked(lists: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """The stack of each place in the lists. Places that hold the same tensors share one."""
    stacks: dict[int, Tensor] = {}
    for same in zip(*lists):
        if id(same[0]) not in stacks:
            stacks[id(same[0])] = torch.stack(same) if len(same) > 1 else same[0][None]
    return [stacks[id(tensor)] for tensor in lists[0]]


def _grad(
    roots: Sequence[Root],
    cotangents: Sequence[Tensor | None],
    inputs: Sequence[Root],
    retain_graph: bool,
    create_graph: bool,
) -> Sequence[Tensor | None]:
    # On an accelerator, autograd would use a thread of its own, which has no scope.
    with scope.within(scope.OWN_GRADIENT), torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(roots, inputs, cotangents, retain_graph, create_graph, allow_unused=True)  # type: ignore[arg-type]


class SiteRecorder:
    """Fills the sites of a forward pass. A checkpoint keeps no activations, so its sites are found in its replay."""

    def __init__(self, sites: Sites) -> None:
        self.sites = sites
        self.replayed: Uses = []
        """The factors that replays have given in the backward pass in progress."""
        self.has_checkpoints = False

    def rules(self) -> dict[scope.TorchFunction, scope.Rule]:
        return rules_of(self.sites) | {checkpoint: self.checkpoint}

    def checkpoint(self, fn: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        sites = self.sites
        if not sites.is_own_pass():
            return NotImplemented
        self.has_checkpoints = True
        sites.is_paused = True
        try:
            # A product sums over the batch, so its dense gradient is always the smaller.
            return checkpointed(fn, args, kwargs, None if sites.for_products else self.pull_back_replay)
        finally:
            sites.is_paused = False

    def pull_back_replay(
        self, rerun: Rerun, originals: Tensors, inputs: Tensors, cotangents: Tensors, wanted: Sequence[bool]
    ) -> Tensors:
        places = [i for i, want in enumerate(wanted) if want]
        known = {i: view for i in places if (view := self.sites.views.get(id(originals[i]))) is not None}
        with _new_leaves([inputs[i] for i in places], [inputs[i] for i in known], False) as (leaves, twins, unwrap):
            given = dict(zip(places, leaves))
            inner = [
                replace(view, tensor=given[i], twin=functools.partial(twins.__getitem__, at))
                for at, (i, view) in enumerate(known.items())
            ]
            sites = Sites(inner, is_lean=self.sites.is_lean, for_products=False, in_replay=True)
            recorder = SiteRecorder(sites)
            recording = lambda: scope.changed(rules=scope.with_rules(recorder.rules()), observers=(sites,))
            outputs = rerun([given.get(i, t) for i, t in enumerate(inputs)], recording)
            if not sites.inputs_are_intact():
                raise TransformError("Code that no rule sees writes to a layer's input inside a checkpoint.")
            live = [(y, g) for y, g in zip(outputs, cotangents) if g is not None and y.requires_grad]
            targets = [*leaves, *sites.edges]
            grads = _grad(*zip(*live), targets, False, False) if live else [None] * len(targets)  # type: ignore[call-arg]
            has_gradient = [grad is not None for grad in grads[: len(leaves)]]
            values = [dense(grad) for grad in grads[: len(leaves)] if grad is not None]
            uses = sites.factors(grads[len(leaves) :]) + recorder.replayed
            sites.release()
            outcome = Outcome(values, uses).map(unwrap)
        self.replayed += outcome.uses
        return spread(spread(outcome.values, has_gradient), wanted)
