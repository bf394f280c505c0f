"""Reductions on a model under `fully_shard`."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from funcgrad._model.sharded import ShardedModel, is_sharded

P = ParamSpec("P")
T = TypeVar("T")


def accepts_sharded_model(reduction: Callable[P, T]) -> Callable[P, T]:
    """The reduction sees a plain model with lazy parameters, and `ShardedRanks` as its group."""
    signature = inspect.signature(reduction)

    @functools.wraps(reduction)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        model = args[0] if args else kwargs.get("model")
        if not is_sharded(model):
            return reduction(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        given = bound.arguments
        sharded = ShardedModel(model, given.get("params"), given.get("group"))
        with sharded.as_plain([given.get("loss"), given.get("forward")]) as (given["group"], given["params"]):
            return reduction(*bound.args, **bound.kwargs)

    return call
