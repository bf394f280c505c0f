"""Dispatch modes that remove the randomness from a run without putting any module in eval mode."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from funcgrad._torch import calls, dispatch_modes, operators

_NOT_NOISE = ("aten.bernoulli_.float", "aten.bernoulli.p", "aten.randperm.default", "aten.randperm.generator")


class WithoutDropout(operators.DispatchMode):
    """Replaces each dropout mask by its mean. Batched and looped runs draw in different orders, so masks differ."""

    def on_dispatch(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with calls.disable_torch_function():
            return _call_without_dropout(func, args, kwargs)


class PinnedNoise(WithoutDropout):
    """Any other draw repeats the first row of the first draw of its kind, so that all samples get the same noise."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: dict[Hashable, Tensor] = {}

    def on_dispatch(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = super().on_dispatch(func, args, kwargs)
        facts = operators.facts(func)
        if not (facts.is_random and isinstance(result, Tensor) and result.numel()) or facts.name in _NOT_NOISE:
            return result
        with calls.disable_torch_function():
            # The last axis is hardly ever that of the samples, unless it is the only one.
            row = result.reshape(-1, result.shape[-1] if result.ndim > 1 else 1)[0]
            settings = [value for value in args if isinstance(value, int | float)]
            key = facts.name, len(row), row.dtype, row.device, *settings
            if key not in self.rows:
                with dispatch_modes.unrecorded():
                    self.rows[key] = row.clone()
            return result.copy_(self.rows[key] if result.ndim else self.rows[key][0])


def _call_without_dropout(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = operators.facts(func).name
    if name in ("aten.bernoulli_.float", "aten.bernoulli.p"):
        target = args[0] if name == "aten.bernoulli_.float" else torch.empty_like(args[0])
        return target.fill_(args[1] if len(args) > 1 else kwargs.get("p", 0.5))
    if name == "aten.native_dropout.default":
        return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
    if name == "aten.native_dropout_backward.default":
        return func(args[0], args[1], 1.0)
    names = operators.argument_names(func)
    if "dropout_p" in names[: len(args)]:
        place = names.index("dropout_p")
        args = (*args[:place], 0.0, *args[place + 1 :])
    elif "dropout_p" in kwargs:
        kwargs = {**kwargs, "dropout_p": 0.0}
    return func(*args, **kwargs)
