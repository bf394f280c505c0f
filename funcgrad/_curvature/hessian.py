"""Products with the Hessian: the derivative of the gradient along a vector."""

import functools
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from funcgrad._curvature.products import CurvatureKind, as_dense, second_backward
from funcgrad._engine import tape
from funcgrad._engine.outcome import Outcome
from funcgrad._engine.tape import Tape, Work
from funcgrad._factors.factors import Uses


def _in_forward_mode(with_gradient: bool, record: Callable[[Work], Outcome]) -> Outcome:
    """A site's gradient is bilinear, G(x, g), so its tangent is G(x, dg) + G(dx, g). The gradient is not formed."""
    values, uses = record(tape.gradient)
    found: Uses = []
    for index, factors in uses:
        x, dx = (None, None) if factors.input is None else unpack_dual(factors.input)
        g, dg = unpack_dual(factors.cotangent)
        if dg is not None:
            found.append((index, factors.with_tensors(x, dg)))
        if dx is not None:
            found.append((index, factors.with_tensors(dx, g)))
        if with_gradient:
            found.append((~index, factors.with_tensors(x, g)))
    return Outcome(values, found)


def _in_reverse_mode(with_gradient: bool, recorded: Tape, vectors: Sequence[Sequence[Tensor]]) -> list[Outcome]:
    grads = recorded.grad([recorded.loss], [recorded.seed], recorded.leaves, retain_graph=True)
    outcomes = [
        as_dense(recorded.loss, second_backward(recorded, grads, vector, recorded.leaves)) for vector in vectors
    ]
    if with_gradient:
        outcomes[0].uses.extend((~index, factors) for index, factors in as_dense(recorded.loss, grads).uses)
    return outcomes


HESSIAN = CurvatureKind(functools.partial(_in_forward_mode, False), functools.partial(_in_reverse_mode, False))
HESSIAN_AND_GRADIENT = CurvatureKind(
    functools.partial(_in_forward_mode, True), functools.partial(_in_reverse_mode, True)
)
"""The first vector's outcome also has the factors of the gradient, those of parameter i under the number `~i`."""
