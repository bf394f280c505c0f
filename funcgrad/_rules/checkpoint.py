"""`checkpoint`, to which `torch.utils.checkpoint` is routed.

The stock one raises under `torch.func`, and after `functional_call` it replays with the module's own weights.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from funcgrad._errors import LIBRARIES
from funcgrad._primitives.checkpoint import ReplayPullback, run_checkpointed
from funcgrad._rules import registry, scope
from funcgrad._rules.mode import composable
from funcgrad._rules.registry import redirects
from funcgrad._torch import calls, redirect
from funcgrad._trees.tree import PyTree

T = TypeVar("T")

_STOCK_OPTIONS = ("use_reentrant", "context_fn", "determinism_check", "debug", "early_stop", "preserve_rng_state")


def checkpoint(fn: Callable[..., T], /, *args: object, **kwargs: object) -> T:
    """`fn(*args, **kwargs)`, whose intermediate values are computed again in the backward pass instead of kept.

    Arguments and results may be nested containers. Parameters and other tensors that `fn` holds get their gradients,
    also under `functional_call`. Dropout masks and autocast are the same in the replay. `fn` may take gradients, as a
    training step does. A function that cannot be run again safely, such as one that changes its input, runs without
    checkpointing and gives a `FallbackWarning`.

    Args:
        fn: A module or any function.
        *args: Its arguments.
        **kwargs: Its keyword arguments, all passed on.

    Returns:
        What `fn` returns.

    Raises:
        TransformError: In the backward pass, if the replay no longer computes what the first run did.

    >>> import torch
    >>> layer = torch.nn.Linear(3, 3)
    >>> torch.vmap(torch.func.grad(lambda x: checkpoint(layer, x).sum()))(torch.randn(5, 3)).shape
    torch.Size([5, 3])
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}. Pass the function, then its arguments: checkpoint(fn, x).")
    result = registry.dispatch(checkpoint, (fn, *args), kwargs)
    return checkpointed(fn, args, kwargs) if result is NotImplemented else result


def checkpointed(
    fn: Callable[..., T], args: tuple[object, ...], kwargs: dict[str, object], pull_back: ReplayPullback | None = None
) -> T:
    """`checkpoint` itself. `pull_back` takes the gradient of the replay, for a caller that needs to intercept it."""
    order = scope.current().order
    inside = scope.current().inside | {scope.CHECKPOINT}

    @contextmanager
    def as_now() -> Iterator[None]:
        with scope.fresh(order=order, inside=inside), composable():
            yield

    scope.note_checkpoint()
    with composable(), scope.within(scope.CHECKPOINT):
        result, obstacle = run_checkpointed(fn, args, kwargs, as_now, pull_back)
    if obstacle:
        message = f"The checkpointed function {_name_of(fn)} {obstacle}."
        scope.warn("checkpoint", f"{message}\nIt ran uncheckpointed, which is right but saves no memory.")
    return result


def _name_of(fn: Callable[..., object]) -> str:
    inner = inspect.unwrap(fn)
    if isinstance(inner, functools.partial):
        return _name_of(inner.func)
    code = getattr(inner, "__code__", None)
    if code is None or code.co_filename.startswith(LIBRARIES):
        owner = inner.__self__ if inspect.ismethod(inner) else inner
        return getattr(owner, "__name__", type(owner).__name__)
    return f"{code.co_qualname} at {code.co_filename}:{code.co_firstlineno}"


def _inline(fn: Callable[..., T], /, *args: object, **kwargs: object) -> T:
    with composable():
        return fn(*args, **kwargs)


def without_checkpoints() -> dict[scope.TorchFunction, tuple[scope.Rule, ...]]:
    """Scope rules under which a checkpoint just calls its function."""
    return scope.with_rules({checkpoint: _inline})


def _for_function(kwargs: dict[str, T]) -> dict[str, T]:
    """The keywords that are not options of the stock checkpoint."""
    return {name: value for name, value in kwargs.items() if name not in _STOCK_OPTIONS}


@redirects(calls.checkpoint_function())
def _stock_checkpoint(original: object, /, function: Callable[..., T], *args: object, **kwargs: PyTree) -> T:
    contexts = kwargs.get("context_fn")
    kwargs = _for_function(kwargs)
    # A dispatch mode is a policy of selective checkpointing, which only chooses what to keep.
    if contexts is None or calls.is_dispatch_mode(contexts()[0]):
        return checkpoint(function, *args, **kwargs)

    @functools.wraps(function, updated=())
    def in_context(*args: object, **kwargs: object) -> T:
        with contexts()[0]:
            return function(*args, **kwargs)

    return checkpoint(in_context, *args, **kwargs)


def bypass() -> tuple[redirect.Redirect, redirect.Handler]:
    """A redirect under which the stock checkpoint just calls its function."""

    def call(original: object, /, function: Callable[..., T], *args: object, **kwargs: object) -> T:
        return function(*args, **_for_function(kwargs))

    return redirect.of_function(calls.checkpoint_function()), call
