"""The directional derivative of a scalar loss, split over the tokens of the prediction."""

import functools

import torch
from torch import Tensor

from funcgrad._engine import tape
from funcgrad._engine.outcome import Outcome
from funcgrad._engine.plan import Attempt, Plan
from funcgrad._engine.sample_verification import GRADIENT, Claim, read_pullbacks
from funcgrad._engine.tape import Evaluate, Tape
from funcgrad._influence.class_axis import UNKNOWN_AXIS, class_axes
from funcgrad._model.prediction import Output
from funcgrad._rules import scope
from funcgrad._samples.dots import FORWARD_MODE, Dots
from funcgrad._torch import flat_transforms, levels
from funcgrad._verify.derivatives import DirectionalDerivatives, Gradient, loss_of


class TokenDots(Dots):
    """The terms of a scalar loss are z times the loss's gradient at z, held constant, for the logits z of each token.

    Their gradients add up to that of the loss. If the loss is a sum over tokens, each is that of its token's term.
    """

    has_terms = True

    def claim(self, plan: Plan, outcome: Outcome) -> Claim:
        """The sum over the tokens is compared with the derivative of the loss."""
        if plan.route == FORWARD_MODE:
            read = lambda params, own, name: own.values[1].flatten(0, -2).sum(0)
            return Claim(DirectionalDerivatives(loss_of, self.stacks), read)
        if len(plan.cotangents) < outcome.values[1][0].numel():
            return GRADIENT._replace(work=tape.gradient)
        return Claim(Gradient(), functools.partial(read_pullbacks, lambda shape, like: like.new_ones(shape)))

    def terms(self, recorded: Tape) -> Tensor:
        if recorded.evaluation.terms is not None:
            return recorded.evaluation.terms.reshape(-1)
        outputs = recorded.outputs()
        if len(outputs) != 1 or recorded.prediction.is_overwritten():
            raise ValueError(
                "per_token=True needs a loss that reads one tensor of the model's output, and does not overwrite it. "
                'Or pass a loss that returns a term for each token, as with reduction="none".'
            )
        ((z, edge),) = outputs
        with scope.changed(observers=()), levels.forward_grad_enabled(False):
            (slope,) = recorded.grad([recorded.loss], [None], [edge], retain_graph=True, create_graph=False)
        assert slope is not None
        products = slope.detach() * z
        axis = _class_axis(recorded, outputs[0])
        return (products if axis is None else products.sum(axis)).reshape(-1)

    def along(self, attempt: Attempt, evaluate: Evaluate, *directions: Tensor) -> tuple[Tensor, Tensor]:
        def work(recorded: Tape) -> Outcome:
            terms = self.terms(recorded)
            slopes = levels.tangent_below_top_level(terms)
            return Outcome([recorded.loss, torch.zeros_like(terms) if slopes is None else slopes], [])

        with flat_transforms.jvp(self.problem.params, directions) as (duals, unwrap):
            outcome = tape.record(evaluate, duals, attempt, work, functional=False, for_products=True)
            loss, slopes = outcome.map(unwrap).values
        return loss, slopes


def _class_axis(recorded: Tape, output: Output) -> int | None:
    """For a loss without classes it is the last axis, unless each token has a single number, as its target has."""
    axes = class_axes(recorded.loss, output.key)
    if UNKNOWN_AXIS in axes or len(axes) > 1:
        raise ValueError(
            "per_token=True cannot tell from the loss which axis of the model's output holds the classes. Pass a loss "
            'that returns a term for each token, as with reduction="none".'
        )
    if axes:
        return axes.pop()
    ndim, target = output.tensor.ndim, recorded.evaluation.target
    return None if ndim == 0 or (ndim == 2 and isinstance(target, Tensor) and target.ndim == 2) else -1
