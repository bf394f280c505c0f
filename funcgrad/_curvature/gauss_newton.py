"""The Gauss-Newton matrix as a Hessian.

With y the model's output and g the gradient of the loss there, held constant, L(y) - <g, y> has a gradient of zero at
y. The model's own curvature is weighted by that gradient, so only J' H J is left.
"""

from typing import Any

from torch import Tensor

from funcgrad._rules import scope
from funcgrad._trees import tree


class OutputCut:
    """For one forward pass."""

    def __init__(self) -> None:
        self.edges: set[tuple[Any, int]] = set()

    def __call__(self, output: Any, own_loss: Tensor | None) -> None:
        for tensor in {id(t): t for t in tree.tensors(output) if t is not own_loss and t.requires_grad}.values():
            tensor.register_hook(_without_value)
            self.edges.add((tensor.grad_fn, tensor.output_nr))

    def require_no_way_around(self, loss: Tensor) -> None:
        pending = [(loss.grad_fn, loss.output_nr)]
        seen = set(pending)
        while pending:
            node, _ = edge = pending.pop()
            if node is None or edge in self.edges:
                continue
            if hasattr(node, "variable"):
                raise ValueError(
                    "The loss depends on the parameters other than through the model's output, so it has no "
                    "Gauss-Newton matrix. Let forward= return the output and pass loss= apart. For a penalty, add "
                    ".damped(amount) or its own hessian_operator."
                )
            pending += set(node.next_functions) - seen
            seen.update(node.next_functions)


def _without_value(cotangent: Tensor | None) -> Tensor | None:
    # The second pass of a double backward comes through here too, and must be left alone.
    return cotangent - cotangent.detach() if cotangent is not None and scope.current().own_gradient else None
