"""Refuse a hand-written backward that is right to first order only.

`once_differentiable`, a saved intermediate, or a backward in NumPy or C++ all make second derivatives silently wrong.
Nothing in a Function says which kind it is, so each call is checked: on copies of its inputs, the derivative that
autograd takes of its backward must match finite differences of that backward.

Where a second derivative is known to come, the check runs at the call. Plain autograd gives no such notice, so there
the check is a node of the gradient's graph, and runs only if a second backward pass reaches it.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from funcgrad._errors import TransformError
from funcgrad._primitives.kernel import Context
from funcgrad._rules import scope
from funcgrad._state.random import RandomState
from funcgrad._torch import calls, compiled, dispatch_modes, levels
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


class DoubleBackwardGuard:
    """A hook for the node of one call of a Function. Make it before the call, which may change its inputs in place.

    It multiplies the Function's gradients by ones that depend on its inputs and on its cotangents. So a derivative of
    those gradients reaches the check, even if the Function's backward has cut them off from the graph.
    """

    def __init__(self, name: str, apply: Callable[..., tree.PyTree], args: tuple[tree.Leaf, ...]) -> None:
        inputs = [arg for arg in args if isinstance(arg, Tensor)]
        self.has_tangents = levels.in_plain_forward_mode() and any(map(levels.has_tangent, inputs))
        with _in_plain_autograd():
            values = tuple(_as_leaf(arg) if isinstance(arg, Tensor) else arg for arg in args)
        self.check = functools.partial(require_second_order, name, apply, values)
        self.one_from_inputs = _checked_one(functools.partial(self.check, True), inputs)

    def __call__(
        self, grads: Sequence[Tensor | None], cotangents: Sequence[Tensor | None]
    ) -> tuple[Tensor | None, ...]:
        if self.has_tangents:
            self.check(True)
        if not torch.is_grad_enabled():
            return tuple(grads)
        one = self.one_from_inputs * _checked_one(functools.partial(self.check, False), tree.tensors(cotangents))
        return tuple(None if grad is None else grad * one.to(grad.dtype) for grad in grads)


class _CheckInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, check: Callable[[], None], *tensors: Tensor) -> Tensor:
        ctx.check = check
        return torch.ones((), dtype=torch.float32, device="cpu")

    @staticmethod
    def backward(ctx: Context, cotangent: Tensor) -> tuple[None, ...]:
        with dispatch_modes.unrecorded(), scope.within(scope.FUNCTION):
            ctx.check()
        return (None,) * len(ctx.needs_input_grad)


compiled.exclude_from_compilation(DoubleBackwardGuard, _CheckInBackward)


def _checked_one(check: Callable[[], None], tensors: list[Tensor]) -> Tensor:
    """The number one, which runs `check` when plain autograd differentiates it with respect to these tensors."""
    with _in_plain_autograd():
        return _CheckInBackward.apply(check, *map(levels.physical, tensors))


def _as_leaf(tensor: Tensor) -> Tensor:
    return levels.first_sample(tensor).detach().requires_grad_(levels.is_tracked(tensor))


@contextmanager
def _in_plain_autograd() -> Iterator[None]:
    with (
        calls.disable_torch_function(),
        scope.within(scope.FUNCTION),
        levels.outside_transforms(),
        levels.forward_grad_enabled(False),
        torch.enable_grad(),
    ):
        yield


class _BackwardCheck:
    """A Function's backward, g(x, u), around the point x where it was called."""

    def __init__(
        self, apply: Callable[..., tree.PyTree], args: tuple[tree.Leaf, ...], dtype: torch.dtype, state: RandomState
    ) -> None:
        def plain(tensor: Tensor) -> Tensor:
            value = levels.first_sample(tensor).detach()
            if value.is_complex():
                return value.to(dtype.to_complex())
            return value.to(dtype) if value.is_floating_point() else value

        self.apply = apply
        self.state = state
        self.generator = torch.Generator().manual_seed(0)
        self.args = [plain(a) if isinstance(a, Tensor) else a for a in args]
        self.places = [i for i, a in enumerate(args) if isinstance(a, Tensor) and levels.is_tracked(a)]
        self.cotangents: list[Tensor] = []

    def noise(self, like: Tensor) -> Tensor:
        dtype = torch.complex128 if like.is_complex() else torch.float64
        return torch.randn(like.shape, generator=self.generator, dtype=dtype, device="cpu").to(like)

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
    """One real vector of all entries."""
    real = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors]
    return torch.cat([t.reshape(-1) for t in real])


def _stock_grad(outputs: list[Tensor], inputs: list[Tensor], cotangents: list[Tensor] | None) -> list[Tensor]:
    if not outputs[0].requires_grad:
        return [torch.zeros_like(t) for t in inputs]
    return list(torch.autograd.grad(outputs, inputs, cotangents, create_graph=True, materialize_grads=True))
