"""Embeddings: the padding row is a constant, and gradients are dense."""

from collections.abc import Callable
from types import NotImplementedType

import torch
from torch import Tensor

from funcgrad._errors import TransformError
from funcgrad._primitives.segments import Extreme, SegmentSum
from funcgrad._rules import scope
from funcgrad._rules.autocast import autocast_as
from funcgrad._rules.operands import Result
from funcgrad._rules.registry import call_with_all_rules, redirects, rule
from funcgrad._torch import calls, levels


@redirects(calls.renormalise_rows)
def _max_norm(
    original: Callable[..., Tensor], /, weight: Tensor, indices: Tensor, limit: float, order: float
) -> Tensor:
    """In a funcgrad call, each sample gets a table of its own, with the rows that it uses cut down to `limit`."""
    now = scope.current()
    has_own_table = now.substitutes and levels.is_batched(indices) and torch.is_grad_enabled()
    if not has_own_table or scope.is_within(scope.CHECKPOINT):
        return original(weight, indices, limit, order)
    weight = now.substitutes.get(id(weight), weight)
    used = indices.new_zeros(len(weight)).scatter(0, indices.flatten().long(), 1).bool()
    rows = weight.detach().clone()
    norms = torch.linalg.vector_norm(rows, order, 1)
    change = torch.where(used & (norms > limit), limit / (norms + 1e-7) - 1, 0)
    return weight.add_(rows * change[:, None])


@rule(torch.embedding_renorm_)
def _renorm(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Result:
    if levels.is_batched(indices) and not levels.is_batched(weight):
        raise TransformError(
            "An embedding with max_norm rewrites the rows that each sample uses, in a table that vmap shares between "
            "them. Set max_norm=None and renormalise the table after each optimiser step."
        )
    return NotImplemented


@rule(torch.embedding)
def _embedding(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Result:
    transforms = levels.transforms()
    if scope.current().order is None and not transforms:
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
@autocast_as("embedding_bag")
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
) -> tuple[Tensor, ...] | NotImplementedType:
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
    rows = call_with_all_rules(torch.embedding, weight, indices, padding)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    # Padding, and what lies beyond the last offset, go to one more bag, which is dropped.
    starts = offsets.long()
    starts_at = starts.new_zeros(len(indices) + 1).scatter_add(0, starts, torch.ones_like(starts))
    bag = (starts_at.cumsum(0)[:-1] - 1).masked_fill(indices == padding, bags)[:, None]
    if mode == _MAX:
        rows = torch.where(_is_first_largest(rows, bag, bags + 1), rows, 0)
    add_up = SegmentSum(-2, bags + 1)
    result = add_up(rows, bag)[0]
    sizes = add_up(torch.ones_like(bag), bag)[0]
    if mode == _MEAN:
        result = result / sizes.clamp(min=1)
    return result[:bags], bag[:, 0], sizes[:bags, 0], sizes[:bags, 0]


def _is_first_largest(rows: Tensor, bag: Tensor, bags: int) -> Tensor:
    """As in the stock kernel, the first of several largest entries of a bag gets the gradient."""
    places = torch.arange(len(rows), device=rows.device)[:, None]
    largest = Extreme(-2, bags, "amax")(rows.detach(), bag)[0]
    is_largest = (rows == largest[bag[:, 0]]) | rows.isnan()
    first = Extreme(-2, bags, "amin")(torch.where(is_largest, places, len(rows)), bag)[0]
    return first[bag[:, 0]] == places
