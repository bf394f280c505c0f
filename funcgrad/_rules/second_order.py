"""Refuse a hand-written backward that is right to first order only.

`once_differentiable`, a saved intermediate, or a backward in NumPy or C++ all make second derivatives silently wrong.
Nothing in a Function says which kind it is, so each call is checked: on copies of its inputs, the derivative that
autograd takes of its backward must match finite differences of that backward.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from funcgrad._errors import TransformError
from funcgrad._rules import scope
from funcgrad._state.random import RandomState
from funcgrad._torch import levels
from funcgrad._trees import tree

# (dtype, relative step, tolerance). The second is for code that cannot run in float64, or rounds inside.
_PRECISIONS = ((torch.float64, 1e-7, 1e-5), (torch.float32, 3e-3, 1e-2))


def require_second_order(
    name: str, apply: Callable[..., tree.PyTree], args: tuple[tree.Leaf, ...], in_inputs: bool = True
) -> None:
    """Without `in_inputs`, the backward is differentiated only in its cotangent, for a product with the Jacobian."""
    state = RandomState(a for a in args if isinstance(a, Tensor))
    with levels.outside_transforms(), state.replayed(), torch.enable_grad(), scope.changed(observers=()):
        for dtype, step, tolerance in _PRECISIONS:
            try:
                verdict = _BackwardCheck(apply, args, dtype, state).verdict(step, tolerance, in_inputs)
            except Exception:
                continue
            if verdict:
                return
            if verdict is not None:
                break
    raise TransformError(
        f"The backward of {name} is not itself differentiated correctly, so second derivatives through it would be "
        f"wrong. Write its backward in torch operations on saved inputs and outputs only, without "
        f"once_differentiable, or give it a formula with funcgrad.register_rule({name}.apply)."
    )


class _BackwardCheck:
    """A Function's backward, g(x, u), around the point x where it was called."""

    def __init__(
        self, apply: Callable[..., tree.PyTree], args: tuple[tree.Leaf, ...], dtype: torch.dtype, state: RandomState
    ) -> None:
        def plain(tensor: Tensor) -> Tensor:
            return levels.first_sample(tensor).detach().to(dtype if tensor.is_floating_point() else tensor.dtype)

        self.apply = apply
        self.state = state
        self.generator = torch.Generator().manual_seed(0)
        self.args = [plain(a) if isinstance(a, Tensor) else a for a in args]
        self.places = [i for i, a in enumerate(args) if isinstance(a, Tensor) and levels.is_tracked(a)]
        self.cotangents: list[Tensor] = []

    def noise(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self.generator, dtype=torch.float64, device="cpu").to(like)

    def gradient(self, point: list[Tensor]) -> Tensor:
        given = dict(zip(self.places, point))
        self.state.rewind()
        args = [given.get(i, arg).clone() if isinstance(arg, Tensor) else arg for i, arg in enumerate(self.args)]
        result = self.apply(*args)
        outputs = [t for t in tree.tensors(result) if t.requires_grad]
        self.cotangents = self.cotangents or [self.noise(t).requires_grad_() for t in outputs]
        return _join(_stock_grad(outputs, point, self.cotangents))

    def verdict(self, step: float, tolerance: float, in_inputs: bool) -> bool | None:
        """Whether autograd differentiates g correctly; None if the differences are too noisy to tell."""
        point = [self.args[i].clone().requires_grad_() for i in self.places]
        moves = [self.noise(x) * x.detach().abs().masked_fill(x == 0, 1) for x in point]
        gradient = self.gradient(point)
        terms = gradient * _join(moves)
        slopes = _stock_grad([terms.sum()], point + self.cotangents, None)
        # g is linear in u, so the slope along u is the value itself.
        linear = torch.dot(_join(slopes[len(point) :]), _join(self.cotangents))
        if not (linear - terms.sum()).abs() <= tolerance * terms.norm():
            return False
        if not in_inputs:
            return True
        # dg/dx is a Hessian, so by symmetry the slope of <g, move> is the derivative of g along the move.
        from_autograd = _join(slopes[: len(point)])

        def difference(h: float) -> Tensor:
            moved = [(x + h * move).detach().requires_grad_() for x, move in zip(point, moves)]
            return (self.gradient(moved) - gradient) / h

        ahead = difference(step)
        behind = difference(-step)
        # A kink or jump spoils the difference on one side only.
        error = (torch.stack([ahead, behind, (ahead + behind) / 2]) - from_autograd).abs().amin(0).norm()
        rounding = 10 * torch.finfo(gradient.dtype).eps / step * gradient.norm()
        if error <= tolerance * from_autograd.norm() + rounding:
            return True
        return False if (ahead - behind).norm() < 1e-2 * ahead.norm() else None


def _join(tensors: list[Tensor]) -> Tensor:
    return torch.cat([t.reshape(-1) for t in tensors])


def _stock_grad(outputs: list[Tensor], inputs: list[Tensor], cotangents: list[Tensor] | None) -> list[Tensor]:
    if not outputs[0].requires_grad:
        return [torch.zeros_like(t) for t in inputs]
    return list(torch.autograd.grad(outputs, inputs, cotangents, create_graph=True, materialize_grads=True))
