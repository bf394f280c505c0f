"""Backward hooks. Forward mode ignores them, and module hooks use a Function that no transform supports."""

from collections.abc import Callable, Sequence
from types import NotImplementedType

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from funcgrad._errors import TransformError
from funcgrad._primitives.kernel import Apply, Kernel, Tensors, VmapInfo, batch_axis_first
from funcgrad._rules import scope
from funcgrad._rules.registry import redirects, rule
from funcgrad._torch import calls, dispatch, levels
from funcgrad._trees import tree

_Hook = Callable[..., object]


class _Identity(Kernel):
    def formula(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(t.clone() for t in inputs)

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        return [_or_zeros(cotangent, t) if want else None for t, cotangent, want in zip(saved, cotangents, wanted)]

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        return self(*map(_or_zeros, tangents, saved))

    def vmap(self, info: VmapInfo, in_dims: Sequence[int | None], inputs: Tensors) -> Tensors:
        return self(*(batch_axis_first(t, axis, info.batch_size) for t, axis in zip(inputs, in_dims)))


def _or_zeros(value: Tensor | None, like: Tensor) -> Tensor:
    return like.new_zeros(like.shape) if value is None else value


class BackwardHookFunction(Apply):
    """Torch finds the node for the hooks by this name."""


_apply = dispatch.quick_apply(BackwardHookFunction)


@rule(calls.hook_function)
def _hook_point(*tensors: Tensor) -> Tensors | NotImplementedType:
    """The hooks attach to the innermost reverse level only, so they act once, on the gradient."""
    if levels.transforms()[-1:] != ["grad"] or not dispatch.AVAILABLE:
        return NotImplemented
    with calls.disable_torch_function():
        return _apply(_Identity(), *tensors)


def _only_observing(hook: _Hook) -> _Hook:
    """The hook, which raises if it changes a gradient. Tangents have not gone through it."""

    def checked(*args: object) -> None:
        gradients = tree.tensors(args)
        versions = list(map(levels.version, gradients))
        returned = hook(*args)
        # What a hook returns takes the place of its first argument after the module.
        given = args[isinstance(args[0], nn.Module)]
        is_replaced = returned is not None and [*map(id, tree.tensors(returned))] != [*map(id, tree.tensors(given))]
        if is_replaced or versions != list(map(levels.version, gradients)):
            raise TransformError("A backward hook changes a gradient, and forward mode would leave that change out.")

    return checked


@rule(Tensor.register_hook)
def _register_hook(tensor: Tensor, hook: _Hook) -> RemovableHandle | NotImplementedType:
    return tensor.register_hook(_only_observing(hook)) if scope.is_within(scope.JACOBIAN_PRODUCT) else NotImplemented


@redirects(calls.register_node_hook)
def _register_node_hook(original: Callable[..., object], /, hooks: object, hook: _Hook) -> object:
    """Autograd calls this for `register_hook` and `register_prehook` of any `grad_fn`, however it was reached."""
    # Torch's own call the full backward hooks of a module, which `_hooks_of` has seen.
    if str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(("funcgrad.", "torch.utils.hooks")):
        return original(hooks, hook)
    scope.note_custom_backward()
    scope.note_node_hook()
    return original(hooks, _only_observing(hook) if scope.is_within(scope.JACOBIAN_PRODUCT) else hook)


@redirects(*calls.backward_hook_getters)
def _hooks_of(original: Callable[..., object], /, module: nn.Module) -> object:
    scope.note_custom_backward()
    hooks = original(module)
    if scope.is_within(scope.JACOBIAN_PRODUCT):
        leaves, spec = tree.flatten(hooks)
        hooks = spec.unflatten(map(_only_observing, leaves))
    if not (isinstance(hooks, tuple) and hooks[1]):
        return hooks
    scope.note_node_hook()
    if levels.depth():
        raise TransformError(
            "A hook from register_backward_hook sees the module's last operation, which is another one under "
            "torch.func. Use register_full_backward_hook."
        )
    return hooks
