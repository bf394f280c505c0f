"""`torch.cond`, `while_loop`, `scan`, `map` and `associative_scan`, as Python branches and loops.

Stock torch has the compiler trace their bodies, to find the tensors that those capture. No rule would reach inside, and
with the compiler off the captured tensors would get no gradient.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from funcgrad._errors import TransformError
from funcgrad._rules.registry import redirects
from funcgrad._torch import calls, levels
from funcgrad._trees.tree import PyTree

_Body = Callable[..., PyTree]


def _is_true(condition: Tensor | bool, name: str) -> bool:
    if isinstance(condition, Tensor) and levels.is_batched(condition) and levels.common_value(condition.bool()) is None:
        raise TransformError(
            f"The condition of {name} differs between samples, which vmap cannot follow. Compute both outcomes, and "
            f"choose with torch.where."
        )
    return bool(condition)


def _stacked(steps: Sequence[Sequence[Tensor | None]]) -> list[Tensor | None]:
    return [None if column[0] is None else torch.stack(column) for column in zip(*steps)]


@redirects(calls.control_flow["cond"])
def _cond(
    original: _Body, /, pred: Tensor | bool, true_fn: _Body, false_fn: _Body, operands: Sequence[PyTree] = ()
) -> PyTree:
    branch = true_fn if _is_true(pred, "torch.cond") else false_fn
    return branch(*operands)


@redirects(calls.control_flow["while_loop"])
def _while_loop(
    original: _Body,
    /,
    cond_fn: _Body,
    body_fn: _Body,
    carried_inputs: Sequence[PyTree],
    additional_inputs: Sequence[Tensor] = (),
) -> PyTree:
    carried = carried_inputs
    while _is_true(cond_fn(*carried, *additional_inputs), "torch.while_loop"):
        carried = body_fn(*carried, *additional_inputs)
        if isinstance(carried, Tensor):
            carried = (carried,)
    return tuple(carried)


def _scan(
    original: _Body,
    /,
    combine_fn: _Body,
    init: Sequence[Tensor],
    xs: Sequence[Tensor],
    additional_inputs: Sequence[Tensor],
) -> PyTree:
    """The operator takes flat lists, scans the first axis, and gives results in the structure of the body's."""
    carry = list(init)
    steps = []
    for slices in zip(*map(torch.unbind, xs), strict=True):
        leaves, spec = calls.tree_flatten(combine_fn(*carry, *slices, *additional_inputs))
        carry = leaves[: len(init)]
        steps.append(leaves[len(init) :])
    return spec.unflatten([*carry, *_stacked(steps)])


def _map(original: _Body, /, f: _Body, xs: Sequence[Tensor], args: Sequence[Tensor]) -> PyTree:
    return _scan(original, f, [], xs, args)


@redirects(calls.control_flow["associative_scan"])
def _associative_scan(
    original: _Body, /, combine_fn: _Body, xs: PyTree, dim: int, reverse: bool = False, combine_mode: str = "pointwise"
) -> PyTree:
    """Its generic mode is written in ordinary operations."""
    return original(combine_fn, xs, dim, reverse, "generic")


def _redirect_operator(name: str, replacement: _Body) -> None:
    """An exported program calls the operators themselves, and `scan` and `map` always do."""

    @redirects(calls.control_flow_operators[name])
    def call(original: _Body, operator: object, /, *args: object, **kwargs: object) -> PyTree:
        return replacement(original, *args, **kwargs)


_redirect_operator("cond", _cond)
_redirect_operator("while_loop", _while_loop)
_redirect_operator("scan", _scan)
_redirect_operator("map", _map)
