"""`checkpoint`, to which `torch.utils.checkpoint` is routed.

The stock one raises under `torch.func`, and after `functional_call` it replays with the module's own weights.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from funcgrad._errors import warn
from funcgrad._primitives.checkpoint import run_checkpointed
from funcgrad._rules import scope
from funcgrad._rules.mode import composable
from funcgrad._rules.registry import redirects
from funcgrad._torch import calls, redirect

T = TypeVar("T")

_STOCK_OPTIONS = ("use_reentrant", "context_fn", "determinism_check", "debug", "early_stop", "preserve_rng_state")


def checkpoint(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """`fn(*args, **kwargs)`, whose intermediate values are computed again in the backward pass instead of kept.

    Arguments and results may be nested containers. Parameters and other tensors that `fn` holds get their gradients,
    also under `functional_call`. Dropout masks and autocast are the same in the replay. A function that cannot be run
    again safely, such as one that changes its input, runs without the saving and gives a `FallbackWarning`.

    >>> import torch
    >>> layer = torch.nn.Linear(3, 3)
    >>> torch.vmap(torch.func.grad(lambda x: checkpoint(layer, x).sum()))(torch.randn(5, 3)).shape
    torch.Size([5, 3])
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}. Pass the function and its arguments apart: checkpoint(fn, x).")
    outer = scope.current()
    if outer.on_checkpoint is not None and not outer.on_checkpoint():
        with composable():
            return fn(*args, **kwargs)

    @contextmanager
    def as_now() -> Iterator[None]:
        with scope.fresh(order=order, bypassed=bypassed, inside_checkpoint=True), composable():
            yield

    order, bypassed = outer.order, outer.bypassed
    with composable(), scope.changed(inside_checkpoint=True):
        result, hazard = run_checkpointed(fn, args, kwargs, as_now)
    if hazard and scope.first_time("checkpoint"):
        inner = getattr(fn, "func", fn)
        owner, code = getattr(inner, "__self__", inner), getattr(inner, "__code__", None)
        name = (
            type(owner).__name__ if code is None else f"{code.co_qualname} at {code.co_filename}:{code.co_firstlineno}"
        )
        warn(f"The checkpointed function {name} {hazard}.\nIt ran uncheckpointed, which is right but saves no memory.")
    return result


@redirects(lambda: redirect.of_function(calls.checkpoint_function()))
def _stock_checkpoint(original: Callable[..., Any], /, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    contexts = kwargs.get("context_fn")
    kwargs = {name: value for name, value in kwargs.items() if name not in _STOCK_OPTIONS}
    # A dispatch mode is a policy of selective checkpointing, which only chooses what to keep.
    if contexts is None or calls.is_dispatch_mode(contexts()[0]):
        return checkpoint(function, *args, **kwargs)

    def in_context(*args: Any, **kwargs: Any) -> Any:
        with contexts()[0]:
            return function(*args, **kwargs)

    return checkpoint(in_context, *args, **kwargs)


def bypass() -> tuple[redirect.Redirect, redirect.Handler]:
    """A redirect under which the stock checkpoint just calls its function."""

    def call(original: Any, /, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return function(*args, **{name: value for name, value in kwargs.items() if name not in _STOCK_OPTIONS})

    return redirect.of_function(calls.checkpoint_function()), call
