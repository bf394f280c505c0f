"""The uses of a weight as sums of outer products, each of an input and a cotangent at one position.

Factors here have several cotangents for each sample, as in `_engine/pullbacks.py`.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._factors.factors import (
    Affine,
    Convolution,
    Embedding,
    Experts,
    Factors,
    Linear,
    Submatrix,
    TransposedConvolution,
    Uses,
)
from funcgrad._runtime import tensor_cores


class MatrixLayout(NamedTuple):
    """How a use reads the parameter's entries, in their order, as a matrix."""

    rows: int
    columns: int
    inputs_first: bool
    """Whether the rows belong to the inputs."""
    is_lookup: bool = False
    """Whether the inputs are indices of rows."""


def by_parameter(uses: Uses, count: int) -> list[list[Factors]]:
    found: list[list[Factors]] = [[] for _ in range(count)]
    for index, use in uses:
        if use.cotangent.numel():
            found[index].append(use)
    return found


def with_cotangents(uses: Uses, change: Callable[[Tensor], Tensor]) -> Uses:
    """With `change` applied to each cotangent. Factors that share a cotangent still do."""
    changed = {key: change(g) for key, g in {id(use.cotangent): use.cotangent for _, use in uses}.items()}
    return [(index, use.with_tensors(use.input, changed[id(use.cotangent)])) for index, use in uses]


def with_one_cotangent(uses: Uses) -> Uses:
    """The factors of ordinary gradients, with an axis for the cotangents."""
    return with_cotangents(uses, lambda cotangent: cotangent[:, None])


def layout_of(use: Factors, like: Tensor) -> MatrixLayout | None:
    """None for a use that is no product with a matrix."""
    if isinstance(use, Linear | Submatrix):
        columns = _columns(use)
        is_aligned = like.numel() % columns == 0 and getattr(use, "start", 0) % columns == 0
        return MatrixLayout(like.numel() // columns, columns, use.transposed) if is_aligned else None
    if isinstance(use, Experts):
        return MatrixLayout(like.numel() // like.shape[-1], like.shape[-1], use.transposed)
    if isinstance(use, Embedding):
        return MatrixLayout(len(like), like[0].numel(), inputs_first=True, is_lookup=True)
    if isinstance(use, Convolution) and use.groups == 1:
        return MatrixLayout(len(like), like[0].numel(), inputs_first=isinstance(use, TransposedConvolution))
    return None


def _columns(use: Linear | Submatrix) -> int:
    return use.cotangent.shape[-1] if use.transposed else use.input.shape[-1]


def inputs_of(use: Factors, like: Tensor) -> Tensor:
    """`(samples, positions, size)` for `tensor_cores.product`, or for a lookup `(samples, positions)`."""
    x = use.input
    assert x is not None
    if isinstance(use, Embedding):
        return x.reshape(len(x), -1).long()
    if isinstance(use, Experts):
        x = tensor_cores.as_operand(use.plain_input(), like.dtype)
        return _at_own_expert(x, use.numbers(), len(like)) if use.transposed else x
    x = tensor_cores.as_operand(x, like.dtype)
    if isinstance(use, TransposedConvolution):
        return _by_position(x)
    if isinstance(use, Convolution):
        return use.patches(x, like.shape[2:]).mT
    x = x.reshape(len(x), -1, x.shape[-1])
    return _in_all_rows(x, use, like) if isinstance(use, Submatrix) and use.transposed else x


def cotangents_of(use: Factors, like: Tensor) -> Tensor:
    """`(samples, k, positions, size)` for `tensor_cores.product`."""
    lead = use.cotangent.shape[:2]
    g = tensor_cores.as_operand(use.cotangent, like.dtype)
    if isinstance(use, TransposedConvolution):
        return use.patches(g.flatten(0, 1), like.shape[2:]).mT.unflatten(0, lead)
    if isinstance(use, Convolution):
        return _by_position(g.flatten(0, 1)).unflatten(0, lead)
    g = g.reshape(*lead, -1, g.shape[-1])
    if isinstance(use, Experts) and not use.transposed:
        return _at_own_expert(g, use.numbers()[:, None], len(like))
    if isinstance(use, Embedding) and use.padding_idx >= 0:
        return g.masked_fill((inputs_of(use, like) == use.padding_idx)[:, None, :, None], 0)
    return _in_all_rows(g, use, like) if isinstance(use, Submatrix) and not use.transposed else g


def _by_position(channels: Tensor) -> Tensor:
    """From `(samples, n, channels, *space)`."""
    return channels.transpose(1, 2).flatten(2).mT


def _in_all_rows(side: Tensor, use: Submatrix, like: Tensor) -> Tensor:
    """A use of some rows of the matrix, such as one expert's, is a use of all with zeros for the others."""
    columns = _columns(use)
    before = use.start // columns
    return F.pad(side, (before, like.numel() // columns - before - side.shape[-1]))


def _at_own_expert(side: Tensor, numbers: Tensor, count: int) -> Tensor:
    """As `_in_all_rows`, where each position has an expert of its own."""
    is_own = numbers[..., None] == torch.arange(count, device=side.device)
    return torch.where(is_own[..., None], side[..., None, :], 0).flatten(-2)


def is_bias_of(bias: Sequence[Factors], bias_like: Tensor, weight: Sequence[Factors]) -> bool:
    """Whether the first parameter is added to the product with the second, each time that either is used."""
    return len(bias) == len(weight) and all(_is_added(b, bias_like.numel(), w) for b, w in zip(bias, weight))


def _is_added(bias: Factors, size: int, weight: Factors) -> bool:
    if type(weight) not in (Linear, Convolution) or not isinstance(bias, Affine) or bias.input is not None:
        return False
    trailing = len(weight.stride) if isinstance(weight, Convolution) else 0
    ours, theirs = bias.cotangent, weight.cotangent
    if bias.trailing != trailing or theirs.shape[-1 - trailing] != size or math.prod(ours.shape) != theirs.numel():
        return False
    return ours is theirs or torch.equal(ours.reshape(theirs.shape), theirs.to(ours.dtype))
