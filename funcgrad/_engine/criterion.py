"""Make sure that the criterion of a forward pass can be differentiated twice. The model needs only one derivative."""

from torch.autograd.graph import Node

from funcgrad._engine.tape import Tape
from funcgrad._model.prediction import Output, walk_back
from funcgrad._primitives.second_order_op import second_order_op_of
from funcgrad._rules import scope
from funcgrad._torch import grad_mode, nodes

_TWICE_DIFFERENTIABLE = grad_mode.SAME_IN_BOTH_MODES | {
    *("MseLoss", "BinaryCrossEntropy", "BinaryCrossEntropyWithLogits", "SmoothL1Loss", "HuberLoss", "LogSigmoid"),
    *("Abs", "Clamp", "ClampMin", "Logsumexp", "Xlogy", "Log1P"),
}
"""Operations whose second derivative needs none of the rules that are skipped at first order."""


def criterion_inputs(tape: Tape) -> list[Output]:
    """The prediction. If the pass was not run as its criterion needs, this ends the attempt for one that is."""
    attempt = tape.attempt
    sites = tape.recorder.sites
    backward_checks = attempt.take_backward_checks()
    try:
        outputs = tape.outputs()
    except ValueError:
        # A site computes with a parameter's twin, which hides that the loss reads a parameter that is an output.
        views = (sites.views.get(id(output.tensor)) for output in tape.prediction.outputs.values())
        if returned := {view.parameter for view in views if view is not None}:
            attempt.abandon(dense_parameters=attempt.plan.dense_parameters | returned)
        raise
    root = [] if tape.loss.grad_fn is None else [(tape.loss.grad_fn, tape.loss.output_nr)]
    for node, _ in walk_back(root, {output.key for output in outputs}).passed:
        if tape.order < 2 and not _is_twice_differentiable(node):
            attempt.abandon(order=2)
        if node in backward_checks:
            with scope.within(scope.FUNCTION):
                backward_checks.pop(node)()
    return outputs


def _is_twice_differentiable(node: Node) -> bool:
    # The operation of a "GeluBackwardBackward0" reads "Gelu", but it is the backward kernel, which is not listed.
    is_listed = nodes.operation(node) in _TWICE_DIFFERENTIABLE and node.name().count("Backward") == 1
    return is_listed or second_order_op_of(node) is not None
