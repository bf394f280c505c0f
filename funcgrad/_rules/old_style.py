"""Run a Function that has no `setup_context` under `torch.func`, which stock torch refuses.

Its `forward` runs once, with a fake `ctx`. The tensors that it stores there are returned as extra outputs, and are
put on another fake `ctx` for its `backward`. Code that a transform does not support raises, as it would anywhere.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from funcgrad._errors import TransformError
from funcgrad._primitives.kernel import Context, Operand, is_inexact
from funcgrad._rules import scope
from funcgrad._rules.mode import composable
from funcgrad._torch import compiled, levels
from funcgrad._trees import tree
from funcgrad._trees.tree import PyTree

_SIMPLE = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, enum.Enum)


def is_old_style(function: type[torch.autograd.Function]) -> bool:
    # Not by ordinary look-up, which may be redirected.
    found = type.__getattribute__(function, "setup_context")
    return found is type.__getattribute__(torch.autograd.Function, "setup_context")


def can_adapt(function: type[torch.autograd.Function], args: Sequence[object]) -> bool:
    """Whether it is old-style, and every derivative that will be taken of the call is known and supported."""
    if not levels.depth() or not is_old_style(function):
        return False
    # An object among the arguments, such as a module, may hold tensors that the transforms would lose track of.
    others = [arg for arg in args if not isinstance(arg, Tensor)]
    if not all(isinstance(leaf, _SIMPLE) for leaf in tree.flatten(others)[0]):
        return False
    order = scope.current().order
    derivatives = levels.derivatives()
    if order is None and any(isinstance(arg, Tensor) and levels.physical(arg).requires_grad for arg in args):
        return False
    if any(isinstance(arg, Tensor) and arg.is_complex() for arg in args):
        return False
    # Tangents come from the transpose of `backward`, which `require_second_order` has shown to be linear.
    return "jvp" not in derivatives or (derivatives == ["jvp", "grad"] and order == 2)


def adapted(function: type[torch.autograd.Function], args: Sequence[object]) -> PyTree:
    """`function.apply(*args)`"""
    call = _Call(function, args)
    remaining = iter(_Adapter.apply(call, *(arg for arg in args if isinstance(arg, Tensor))))
    results = tuple(next(remaining) if result is Tensor else result for result in call.record.results)
    return results if call.record.returns_tuple else results[0]


class _FakeContext:
    """Replaces `ctx`. It takes any attribute."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Tensor | None, ...] = ()
        self.non_differentiable: tuple[Tensor, ...] = ()
        self.materialize_grads = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """Its own `jvp` is never called."""

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.materialize_grads = value

    def mark_dirty(self, *tensors: Tensor) -> None:
        raise TransformError("A Function without setup_context changes its input in place.")


class _TensorIndex(int):
    """Replaces a tensor by its index among the adapter's inputs, followed by its outputs."""


class _ForwardRecord(NamedTuple):
    results: list[object]
    returns_tuple: bool
    is_constant: list[bool]
    """For each tensor among the results, whether it has no derivative."""
    context: PyTree
    """The attributes of `ctx`, with a `_TensorIndex` for each tensor."""


class _Call:
    """What one call has besides tensors. In `args` and `results`, the class Tensor stands for each tensor."""

    def __init__(self, function: type[torch.autograd.Function], args: Sequence[object]) -> None:
        self.function = function
        self.args = [Tensor if isinstance(arg, Tensor) else arg for arg in args]
        self.needs_input_grad = tuple(isinstance(arg, Tensor) and levels.is_tracked(arg) for arg in args)
        self.record: _ForwardRecord
        """Set by `forward`, since a Function can return only tensors through a transform."""

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        ctx = _FakeContext(self.needs_input_grad)
        remaining = iter(inputs)
        result = self.function.forward(ctx, *(next(remaining) if arg is Tensor else arg for arg in self.args))
        results = result if isinstance(result, tuple) else (result,)
        without_tensors = [Tensor if isinstance(each, Tensor) else each for each in results]
        if tree.tensors(without_tensors):
            raise TransformError("A Function without setup_context returns tensors inside a container.")
        outputs = [each for each in results if isinstance(each, Tensor)]
        is_constant = [not is_inexact(t) or any(t is c for c in ctx.non_differentiable) for t in outputs]

        # As in autograd, a saved tensor that is both an input and an output is the output.
        known = [*inputs, *outputs]
        places = {id(tensor): place for place, tensor in enumerate(known)}
        leaves, spec = tree.flatten(vars(ctx))
        for leaf in leaves:
            if isinstance(leaf, Tensor) and id(leaf) not in places:
                places[id(leaf)] = len(known)
                known.append(leaf)
            elif not isinstance(leaf, (Tensor, *_SIMPLE)):
                raise TransformError(f"A Function without setup_context keeps a {type(leaf).__name__} on its ctx.")
        stored = [_TensorIndex(places[id(leaf)]) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.record = _ForwardRecord(without_tensors, isinstance(result, tuple), is_constant, spec.unflatten(stored))
        # Copies, since a Function with rules for transforms may not return an input or a view of one.
        return tuple(tensor.clone() for tensor in known[len(inputs) :])

    def backward(self, tensors: Sequence[Tensor], cotangents: Sequence[Operand]) -> list[Operand]:
        """From the adapter's inputs and outputs, the gradient of each input."""
        ctx = _FakeContext(self.needs_input_grad)
        leaves, spec = tree.flatten(self.record.context)
        vars(ctx).update(spec.unflatten(tensors[leaf] if isinstance(leaf, _TensorIndex) else leaf for leaf in leaves))
        outputs = tensors[self.args.count(Tensor) :]
        given = [
            torch.zeros_like(output) if cotangent is None and ctx.materialize_grads else cotangent
            for output, cotangent in zip(outputs, cotangents[: len(self.record.is_constant)])
        ]
        remaining = iter(given)
        by_result = [next(remaining) if result is Tensor else None for result in self.record.results]
        # The rules refuse what forward mode would get wrong in it.
        with scope.within(scope.FUNCTION), composable():
            grads = self.function.backward(ctx, *by_result)
        grads = grads if isinstance(grads, tuple) else (grads,)
        if len(grads) < len(self.args) or any(grad is not None for grad in grads[len(self.args) :]):
            raise TransformError(f"The backward of {self.function.__name__} does not give one gradient for each input.")
        return [grad for grad, arg in zip(grads, self.args) if arg is Tensor]

    def tangents(self, tensors: Sequence[Tensor], tangents: Sequence[Operand]) -> list[Operand]:
        """`backward` is u -> J' u, so its own pullback, at any u, is v -> J v."""
        outputs = tensors[len(tangents) :]
        varying = [place for place, constant in enumerate(self.record.is_constant) if not constant]

        def slope(*cotangents: Tensor) -> Tensor:
            given = dict(zip(varying, cotangents))
            grads = self.backward(tensors, [given.get(place) for place in range(len(outputs))])
            terms = [(grad * v).sum() for grad, v in zip(grads, tangents) if grad is not None and v is not None]
            return sum(terms, cotangents[0].new_zeros(()))

        zeros = [torch.zeros_like(outputs[place]) for place in varying]
        found = dict(zip(varying, torch.func.grad(slope, tuple(range(len(zeros))))(*zeros))) if zeros else {}
        return [found.get(place) for place in range(len(outputs))]


class _Adapter(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        return call.forward(inputs)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[PyTree, ...], outputs: tuple[Tensor, ...]) -> None:
        ctx.call = call = inputs[0]
        # The outputs after the results are what it has saved.
        is_constant = call.record.is_constant + [True] * (len(outputs) - len(call.record.is_constant))
        ctx.mark_non_differentiable(*(output for output, constant in zip(outputs, is_constant) if constant))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:], *outputs)
        ctx.save_for_forward(*inputs[1:], *outputs)

    @staticmethod
    def backward(ctx: Context, *cotangents: Operand) -> tuple[Operand, ...]:
        return None, *ctx.call.backward(ctx.saved_tensors, cotangents)

    @staticmethod
    def jvp(ctx: Context, _: None, *tangents: Operand) -> tuple[Operand, ...]:
        return tuple(ctx.call.tangents(ctx.saved_tensors, tangents))


compiled.exclude_from_compilation(_Adapter)
