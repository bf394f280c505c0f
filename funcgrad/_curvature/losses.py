"""The value of each term of an objective, from a forward pass."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack

import torch
from torch import Tensor

from funcgrad._curvature.stream import TermStream
from funcgrad._curvature.terms import Term
from funcgrad._curvature.verification import LossResult
from funcgrad._engine.driver import BatchDriver
from funcgrad._engine.plan import Attempt
from funcgrad._engine.tape import Differentiator
from funcgrad._model.model_state import as_autograd_input
from funcgrad._rules import scope
from funcgrad._torch import levels


def weighted_losses(stream: TermStream, params: Mapping[str, Tensor], like: Tensor) -> Iterator[tuple[Tensor, float]]:
    """Each loss with its weight. `like` is on the model's device."""
    # The caller sets the order, so a derivative in the forward pass matters only if there is no graph.
    has_graph = levels.depth() > 0 or (stream.attached and torch.is_grad_enabled())
    driver = BatchDriver(0, [like], stream.model, has_inner_derivative=has_graph)
    for term in stream:
        run = functools.partial(_loss_of, term, params if has_graph else stream.completed(params))
        verification_error = functools.partial(_verification_error_of, term, params)
        yield driver.run("a forward pass", run, verification_error).result, term.weight


def _loss_of(term: Term, params: Mapping[str, Tensor], attempt: Attempt) -> Tensor:
    needs_own_graph = attempt.plan.order > 0
    with ExitStack() as stack:
        if needs_own_graph:
            stack.enter_context(Differentiator(1, create_graph=False).grad_mode())
            stack.enter_context(torch.enable_grad())
            params = {name: as_autograd_input(p, False).detach().requires_grad_() for name, p in params.items()}
        # The model gets views, since stand-ins take on the class and attributes of the parameters.
        views = {name: p.view_as(p) for name, p in params.items()}
        stack.enter_context(scope.changed(observers=scope.with_observer(attempt)))
        loss = stack.enter_context(term.evaluated(attempt, views)).loss
        return loss.detach() if needs_own_graph else loss


def _verification_error_of(term: Term, params: Mapping[str, Tensor], attempt: Attempt, loss: Tensor) -> str | None:
    return term.verification_error(LossResult(attempt, params, loss))
