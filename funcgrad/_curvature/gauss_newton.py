"""Products with the Gauss-Newton matrix J' H J, in three steps.

J is the Jacobian of the prediction with respect to the parameters, and H the Hessian of the criterion there.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from funcgrad._curvature.products import CurvatureKind, as_dense, second_backward
from funcgrad._engine.criterion import criterion_inputs
from funcgrad._engine.outcome import Outcome
from funcgrad._engine.tape import Tape, Work
from funcgrad._model.prediction import as_independent
from funcgrad._rules import scope
from funcgrad._torch import levels


def _with_tangents(tape: Tape) -> Outcome:
    # J v: forward mode has made it the tangent of the prediction.
    outputs = criterion_inputs(tape)
    edges = [output.edge for output in outputs]
    # H J v: the tangent of the criterion's gradient.
    with as_independent(outputs):
        slopes = tape.grad([tape.loss], [tape.seed], edges, retain_graph=True)
    curved = [None if slope is None else levels.tangent_below_top_level(slope) for slope in slopes]
    # J' H J v: a pullback of the prediction, in which tangents play no part.
    live = [i for i, cotangent in enumerate(curved) if cotangent is not None]
    with levels.forward_grad_enabled(False):
        uses = tape.pullback([edges[i] for i in live], [curved[i] for i in live], retain_graph=False)
    return Outcome([tape.loss], uses)


def _in_reverse_mode(tape: Tape, vectors: Sequence[Sequence[Tensor]]) -> list[Outcome]:
    outputs = criterion_inputs(tape)
    edges = [output.edge for output in outputs]
    # J' u is linear in u, so its gradient with respect to u, along v, is J v.
    dummies = [torch.zeros_like(output.tensor).requires_grad_() for output in outputs]
    transposed = tape.grad(edges, dummies, tape.leaves, retain_graph=True)
    with as_independent(outputs):
        slopes = tape.grad([tape.loss], [tape.seed], edges, retain_graph=True)
    outcomes = []
    for vector in vectors:
        pushed = second_backward(tape, transposed, vector, dummies)
        with as_independent(outputs):
            curved = second_backward(tape, slopes, pushed, edges)
        live = [i for i, cotangent in enumerate(curved) if cotangent is not None]
        roots, cotangents = [edges[i] for i in live], [curved[i] for i in live]
        outcomes.append(
            as_dense(tape.loss, tape.grad(roots, cotangents, tape.leaves, retain_graph=True, create_graph=False))
        )
    return outcomes


def _in_forward_mode(record: Callable[[Work], Outcome]) -> Outcome:
    with scope.within(scope.JACOBIAN_PRODUCT):
        return record(_with_tangents)


GAUSS_NEWTON = CurvatureKind(_in_forward_mode, _in_reverse_mode, model_needs="jvp and vjp")
