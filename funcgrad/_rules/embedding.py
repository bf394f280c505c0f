"""Embeddings: the padding row is a constant, and gradients are dense."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcgrad._errors import TransformError
from funcgrad._primitives.segments import Extreme, Sum
from funcgrad._rules import scope
from funcgrad._rules.registry import redirects, routed, rule
from funcgrad._torch import calls, levels, redirect


@redirects(lambda: calls.renormalise_rows and redirect.of_function(calls.renormalise_rows))
def _max_norm(original: Callable[..., Any], /, weight: Tensor, indices: Tensor, limit: float, order: float) -> Any:
    """In a funcgrad call, each sample gets a table of its own, with the rows that it uses cut down to `limit`."""
    now = scope.current()
    has_own_table = now.substitutes and levels.is_batched(indices) and torch.is_grad_enabled()
    if not has_own_table or scope.is_within(scope.CHECKPOINT):
        return original(weight, indices, limit, order)
    weight = now.substitutes.get(id(weight), weight)
    used = indices.new_zeros(len(weight)).scatter(0, indices.flatten().long(), 1).bool()
    rows = weight.detach().clone()
    norms = torch.linalg.vector_norm(rows, order, 1)
    return weight.add_(rows * torch.where(used & (norms > limit), limit / (norms + 1e-7) - 1, 0)[:, None])


@rule(torch.embedding_renorm_)
def _renorm(weight: Tensor, indices: Tensor, *args: Any, **kwargs: Any) -> Any:
    if levels.is_batched(indices) and not levels.is_batched(weight):
        raise TransformError(
            "An embedding with max_norm rewrites the rows that each sample uses, in a table that vmap shares between "
            "them. Set max_norm=None and renormalise the table after each optimiser step."
        )
    return NotImplemented


@rule(torch.embedding)
def _embedding(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Any:
    order, transforms = scope.current().order, levels.transforms()
    if order is None and not transforms:
        return NotImplemented
    if scale_grad_by_freq and levels.is_tracked(weight) and scope.known_order() > 1:
        raise TransformError(
            "An embedding with scale_grad_by_freq=True gives a gradient that is not the gradient of any loss, so it "
            "has no Hessian. Set scale_grad_by_freq=False."
        )
    # No transform supports sparse gradients.
    rows = torch.embedding(weight, indices, padding_idx, scale_grad_by_freq, False)
    if padding_idx >= 0 and "jvp" in transforms:
        # Stock forward mode gives the padding row a tangent.
        return torch.where((indices == padding_idx).unsqueeze(-1), rows.detach(), rows)
    return rows


_SUM, _MEAN, _MAX = range(3)


@rule(torch.embedding_bag)
def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    """It has no vmap rule, forward mode or second derivative. Of its four results, `nn` uses only the first."""
    bags = len(offsets) - include_last_offset
    if scope.plain_first_order() or indices.ndim != 1 or min(bags, len(indices)) < 1:
        return NotImplemented
    if scale_grad_by_freq:
        # The stock kernel counts frequencies in a way of its own.
        if levels.depth():
            raise TransformError("An embedding bag with scale_grad_by_freq=True cannot run under torch.func.")
        return NotImplemented
    padding = -1 if padding_idx is None else padding_idx % len(weight)
    rows = routed(torch.embedding, weight, indices, padding)
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    places = torch.arange(len(indices), device=indices.device)
    # Padding, and what lies beyond the last offset, go to one more bag, which is dropped.
    starts = offsets.long()
    bag = starts.new_zeros(len(indices) + 1).scatter_add(0, starts, torch.ones_like(starts)).cumsum(0)[:-1] - 1
    bag = bag.masked_fill(indices == padding, bags)[:, None]
    add_up = lambda values: Sum(-2, bags + 1)(values, bag)[0]
    if mode == _MAX:
        # As in the stock kernel, the first of several largest entries gets the gradient.
        largest = Extreme(-2, bags + 1, "amax")(rows.detach(), bag)[0][bag[:, 0]]
        candidates = torch.where((rows == largest) | rows.isnan(), places[:, None], len(places))
        rows = torch.where(Extreme(-2, bags + 1, "amin")(candidates, bag)[0][bag[:, 0]] == places[:, None], rows, 0)
    result, sizes = add_up(rows), add_up(torch.ones_like(bag))
    result = result / sizes.clamp(min=1) if mode == _MEAN else result
    return result[:bags], bag[:, 0], sizes[:bags, 0], sizes[:bags, 0]
