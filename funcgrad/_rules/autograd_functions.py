"""Calls of hand-written `autograd.Function`s: use their rule if they have one, or else check their backward."""

import functools
import inspect
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node

from funcgrad._primitives.kernel import Apply, Context
from funcgrad._rules import mode, old_style, registry, scope
from funcgrad._rules.backward_check import DoubleBackwardGuard, require_second_order
from funcgrad._state.random import note_draw
from funcgrad._torch import calls, levels, nodes, redirect, saved
from funcgrad._trees import tree
from funcgrad._trees.tree import PyTree

_Function = type[torch.autograd.Function]


def _apply(original: scope.TorchFunction, function: _Function, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    is_in_backward = calls.in_backward() and not mode.has_rule_mode()
    if issubclass(function, Apply) or scope.is_within(scope.FUNCTION) or is_in_backward:
        return original(function, *args, **kwargs)
    args = tree.substitute(args, scope.current().substitutes)
    if (result := registry.dispatch(function, args, kwargs)) is not NotImplemented:
        return result
    scope.note_custom_backward()
    note_draw()

    def stock_apply(*values: PyTree) -> PyTree:
        return original(function, *values, **kwargs)

    def run() -> PyTree:
        if not kwargs and old_style.can_adapt(function, args):
            return mode.respecting_no_grad(old_style.adapted, function, args)
        return mode.respecting_no_grad(original, function, *args, **kwargs)

    with scope.within(scope.FUNCTION):
        if torch.is_grad_enabled() and _may_get_double_backward(args):
            return _with_node_hook(DoubleBackwardGuard(function.__name__, stock_apply, args), run, (args, kwargs))
        result = run()
        if scope.known_order() > 1 and any(map(levels.is_tracked, tree.tensors(result))):
            check = functools.partial(require_second_order, function.__name__, stock_apply, args)
            scope.run_backward_check(tree.tensors(result), check)
    return result


def _may_get_double_backward(args: Sequence[object]) -> bool:
    """Whether no second derivative is known to come, though plain autograd could take one."""
    if scope.current().order is not None or scope.known_order() > 1:
        return False
    return any(isinstance(arg, Tensor) and levels.is_tracked(arg) for arg in args)


def _with_node_hook(hook: DoubleBackwardGuard, run: Callable[[], PyTree], arguments: PyTree) -> PyTree:
    """Run a Function, and hook the nodes that it adds to the graph of each level."""
    inputs = [layer for tensor in tree.tensors(arguments) for layer in levels.layers(tensor)]
    with calls.disable_torch_function():
        earlier = {tensor.grad_fn for tensor in (*inputs, *map(saved.base_of, inputs))}
    result = run()
    outputs = [output for output in (result if isinstance(result, tuple) else [result]) if isinstance(output, Tensor)]
    with calls.disable_torch_function():
        roots = [layer.grad_fn for output in outputs for layer in levels.layers(output)]
    for node in nodes.walk(roots, lambda node: node not in earlier and not nodes.is_leaf(node)):
        node.register_hook(hook)
    return result


def _under_transforms(original: scope.TorchFunction, operator: object, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    def stock(function: _Function, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        # An old-style Function got here with a fake `setup_context`. Its own `apply` raises the error.
        if old_style.is_old_style(function):
            return function.apply(*args, **kwargs)
        return original(operator, function, *args, **kwargs)

    return _apply(stock, *args, **kwargs)


def _attribute(original: scope.TorchFunction, function: type, name: str, /) -> object:
    """Outside transforms, the look-up of its methods is the one sign of a call through an earlier `f = F.apply`.

    Under them, such a call raises for an old-style Function before `_under_transforms`, so `setup_context` is faked.
    """
    method = original(function, name)
    if name not in ("forward", "setup_context") or scope.is_within(scope.FUNCTION) or calls.in_backward():
        return method
    if issubclass(function, Apply) or not issubclass(function, torch.autograd.Function):
        return method
    if name == "forward":
        return _checked_forward(function, method)
    if old_style.is_old_style(function):
        return functools.partial(method) if levels.depth() else method

    def setup_context(ctx: Context, inputs: tuple[PyTree, ...], output: PyTree) -> None:
        _guard_node(function, ctx, inputs)
        method(ctx, inputs, output)

    return setup_context


def _checked_forward(function: _Function, method: scope.TorchFunction) -> scope.TorchFunction:
    @functools.wraps(method)
    def forward(*args: PyTree, **kwargs: PyTree) -> PyTree:
        has_context = bool(args) and isinstance(args[0], torch.autograd.function.FunctionCtx)
        inputs = args[has_context:]
        is_tracked = any(args[0].needs_input_grad) if has_context else any(map(levels.is_tracked, tree.tensors(inputs)))
        scope.note_custom_backward()
        with scope.within(scope.FUNCTION):
            if (scope.current().order or 0) > 1 and is_tracked:
                require_second_order(function.__name__, functools.partial(function.apply, **kwargs), inputs)
            if has_context:
                _guard_node(function, args[0], inputs)
            return method(*args, **kwargs)

    if levels.depth() and old_style.is_old_style(function):
        # `apply` binds its arguments to this signature, and they have no `ctx`.
        forward.__signature__ = inspect.signature(lambda *args, **kwargs: None)  # type: ignore[attr-defined]
    return forward


def _guard_node(function: _Function, ctx: Context, inputs: tuple[PyTree, ...]) -> None:
    """In plain autograd, `ctx` is the node. Code that calls a Function's method by hand may pass something else."""
    if isinstance(ctx, Node) and _may_get_double_backward(inputs):
        ctx.register_hook(DoubleBackwardGuard(function.__name__, function.apply, inputs))


if calls.function_apply is not None:
    registry.redirects(calls.function_apply)(_apply)
else:
    registry.redirects(redirect.of_method(torch.autograd.Function, "apply"))(_apply)
    registry.redirects(calls.function_under_transforms)(_under_transforms)
    registry.redirects(redirect.of_method(type(torch.autograd.Function), "__getattribute__"))(_attribute)
