"""`torch.utils.checkpoint` raises under `torch.func`, and replays with the wrong weights after `functional_call`."""

from collections.abc import Callable
from typing import Any

from funcgrad._rules.registry import redirects
from funcgrad._torch import calls, redirect

_OPTIONS = ("use_reentrant", "context_fn", "determinism_check", "debug", "early_stop", "preserve_rng_state")


@redirects(lambda: redirect.of_function(calls.checkpoint_function()))
def _checkpoint(original: Callable[..., Any], /, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **{name: value for name, value in kwargs.items() if name not in _OPTIONS})
