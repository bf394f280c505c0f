"""`composable()`: the torch function mode that takes each call to its rule."""

import enum
import types
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcgrad._errors import TransformError
from funcgrad._rules import forward_mode, in_place, registry, scope
from funcgrad._rules.scope import TorchFunction
from funcgrad._runtime.autocast import without_cast_cache
from funcgrad._runtime.random import note_draw
from funcgrad._torch import calls, compiled, draws, levels, redirect
from funcgrad._trees import tree


class _Kind(enum.Enum):
    PLAIN = enum.auto()
    WRITES = enum.auto()
    """It changes its first argument."""
    CALLS_OTHERS = enum.auto()
    """It is written in Python, and the torch calls inside it need their rules too."""
    CUSTOM_OPERATOR = enum.auto()


_KINDS: dict[TorchFunction, _Kind] = {Tensor.norm: _Kind.CALLS_OTHERS}
_COMPUTING = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
"""The types of torch's functions and methods, as against the look-up of an attribute such as `shape`."""
_RANDOM: set[TorchFunction] = set()
"""The functions in `_KINDS` that may draw random numbers."""


def _classify(func: TorchFunction) -> _Kind:
    if calls.custom_operator_name(func):
        kind = _Kind.CUSTOM_OPERATOR
    elif isinstance(func, types.FunctionType) and func.__module__ == "torch.nn.init":
        # These name their target by a keyword, and turn grad mode off inside.
        kind = _Kind.CALLS_OTHERS
    elif calls.writes(func):
        kind = _Kind.WRITES
    elif isinstance(func, types.FunctionType) and func.__module__ in ("torch.nn.functional", "torch.functional"):
        kind = _Kind.CALLS_OTHERS
    else:
        kind = _Kind.PLAIN
    if kind is _Kind.CUSTOM_OPERATOR or (kind is not _Kind.CALLS_OTHERS and draws.can_draw(func)):
        _RANDOM.add(func)
    return _KINDS.setdefault(func, kind)


def _stops_tangents() -> bool:
    """With grad mode off: whether the code being differentiated in forward mode turned it off, meaning "constant"."""
    kinds = levels.transforms()
    if "jvp" not in kinds:
        return False
    depth = len(kinds) - kinds[::-1].index("jvp")
    return "grad" in kinds[depth:] or scope.current().stops_tangents.get(depth, False)


class _Router(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.history = in_place.History()

    @compiled.never_compiled
    def __torch_function__(
        self,
        func: TorchFunction,
        classes: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        now = scope.current()
        recording = torch.is_grad_enabled()
        args, kwargs = tree.substitute_arguments(args, kwargs or {}, now.substitutes)
        kind = _KINDS.get(func) or _classify(func)
        if now.unused and func is not Tensor.to and isinstance(func, _COMPUTING):
            now.unused.difference_update(map(id, tree.tensors((args, kwargs))))
        if func in _RANDOM and not draws.is_switched_off(func, args, kwargs):
            note_draw()
            scope.note_generators([kwargs["generator"]] if kwargs.get("generator") else [])
        if now.copies_inference_tensors and kind is _Kind.PLAIN and recording:
            args = tree.substitute(args, {id(t): t.clone() for t in tree.tensors(args) if t.is_inference()})
        if now.observers and (kind is _Kind.WRITES or "out" in kwargs):
            _announce_writes(now, [args[:1] if kind is _Kind.WRITES else None, kwargs.get("out")])
        if recording:
            return self.run(func, kind, classes, args, kwargs, now)
        # A cast of a parameter that is made here has no derivative, so autocast must not keep it for later calls.
        with without_cast_cache():
            if not _stops_tangents():
                return self.run(func, kind, classes, args, kwargs, now)
            # Stock forward mode ignores no_grad.
            with levels.forward_grad_enabled(False):
                result = self.route(func, kind, classes, args, kwargs)
            return _detached(result, args)

    def run(
        self,
        func: TorchFunction,
        kind: _Kind,
        classes: Sequence[type],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        now: scope.Scope,
    ) -> Any:
        if kind is _Kind.WRITES:
            return self.history.write(func, args, kwargs, lambda args: self.route(func, kind, classes, args, kwargs))
        result = self.route(func, kind, classes, args, kwargs)
        if kind is not _Kind.CALLS_OTHERS or func in registry.BUILT_IN:
            results = result if isinstance(result, tuple) else (result,)
            for tensor in results:
                if type(tensor) is Tensor:
                    self.note(tensor, now)
        return result

    def note(self, result: Tensor, now: scope.Scope) -> None:
        self.history.note(result)
        if now.observers:
            size = result.numel() * result.element_size()
            for observer in now.observers:
                observer.produced(size)
        if result.ndim == 0 and result.requires_grad:
            forward_mode.keep_tangent_dtype(result)

    def route(
        self, func: TorchFunction, kind: _Kind, classes: Sequence[type], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if (result := registry.dispatch(func, args, kwargs, self)) is not NotImplemented:
            return result
        if kind is _Kind.CALLS_OTHERS and all(k is Tensor for k in classes):
            with self:
                return calls.redispatch(func, classes, args, kwargs)
        if kind is _Kind.CUSTOM_OPERATOR:
            _refuse_in_forward_mode(func, (args, kwargs))
        return call_stock(func, args, kwargs)


def call_stock(func: TorchFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An error raised right here is that of the user's own call, though this frame is the last in its traceback."""
    return func(*args, **kwargs)


def _detached(result: tree.PyTree, args: tuple[object, ...]) -> tree.PyTree:
    """A view would still find its base's tangent. An argument that is handed back stays itself."""
    if not (isinstance(result, Tensor | tuple | list) and tree.tensors(result)):
        return result
    return tree.map_tensors(lambda t: t if any(t is arg for arg in args) else t.detach(), result)


def _announce_writes(now: scope.Scope, targets: tree.PyTree) -> None:
    for target in tree.tensors(targets):
        for observer in now.observers:
            observer.writes(target)


def _refuse_in_forward_mode(operator: TorchFunction, arguments: tree.PyTree) -> None:
    if "jvp" not in levels.transforms():
        return
    if any(t.is_floating_point() and levels.is_wrapped(t) for t in tree.tensors(arguments)):
        raise TransformError(
            f"The operator {calls.custom_operator_name(operator)} has no forward-mode rule, and torch would take its "
            f"tangent to be zero. Give it a formula in torch operations with funcgrad.register_rule."
        )


def is_listening() -> bool:
    """Whether torch calls made here reach the rules. They do not inside a built-in rule or a backward pass."""
    return any(isinstance(mode, _Router) for mode in calls.mode_stack())


def composable() -> compiled.EagerContext:
    """Route stock calls that break `torch.func` to rules that do not. A context manager, and a decorator.

    Use it around your own transforms or double backward; funcgrad's calls enter it themselves. It affects the current
    thread only, and leaves torch as it was. Under `torch.compile`, the code inside it runs eagerly.

    Returns:
        A context manager, which also serves as a decorator. It can be nested.

    Raises:
        TransformError: Inside it, for a call that no rule can make right under the present transforms.

    >>> import torch.nn.functional as F
    >>> x = torch.randn(1, 2, 4, 8)
    >>> with composable():
    ...     hessian = torch.func.hessian(lambda q: F.scaled_dot_product_attention(q, x, x).sum())(x)
    >>> hessian.shape == x.shape * 2
    True
    """
    return compiled.EagerContext(_rules_active)


@contextmanager
def _rules_active() -> Iterator[None]:
    with ExitStack() as stack:
        known = scope.current().stops_tangents
        running = dict.fromkeys(range(1, levels.depth() + 1), torch.is_grad_enabled())
        stack.enter_context(scope.changed(stops_tangents={**running, **known}))
        if not is_listening():
            stack.enter_context(redirect.redirected(registry.handlers()))
            stack.enter_context(_Router())
        yield
