"""Products with the Hessian: the derivative of the gradient along a vector."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from funcgrad._curvature.products import Matrix, as_dense, second_backward
from funcgrad._engine import tape
from funcgrad._engine.factors import Uses
from funcgrad._engine.outcome import Outcome
from funcgrad._engine.tape import Tape, Work


def _in_forward_mode(record: Callable[[Work], Outcome]) -> Outcome:
    """A site's gradient is bilinear, G(x, g), so its tangent is G(x, dg) + G(dx, g). The gradient is never formed."""
    values, uses = record(tape.gradient)
    tangents: Uses = []
    for index, factors in uses:
        x, dx = (None, None) if factors.input is None else unpack_dual(factors.input)
        g, dg = unpack_dual(factors.cotangent)
        if dg is not None:
            tangents.append((index, factors.with_tensors(x, dg)))
        if dx is not None:
            tangents.append((index, factors.with_tensors(dx, g)))
    return Outcome(values, tangents)


def _in_reverse_mode(plain: Tape, vectors: Sequence[Sequence[Tensor]]) -> list[Outcome]:
    grads = plain.grad([plain.loss], [plain.seed], plain.leaves, retain_graph=True)
    return [as_dense(plain.loss, second_backward(plain, grads, vector, plain.leaves)) for vector in vectors]


HESSIAN = Matrix(_in_forward_mode, _in_reverse_mode)
