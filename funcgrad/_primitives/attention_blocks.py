"""The blocks of `attention`: its mask, its causal order and its dropout, in the notation of `attention_derivatives`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from funcgrad._primitives.attention_derivatives import AttentionInputs, BlockDerivatives, QueryBlock, Weights
from funcgrad._primitives.kernel import Tensors
from funcgrad._runtime import tuning

MOST_QUERIES_FOR_WHOLE_MASK = 64
"""Up to this many queries, dropout's mask is drawn whole, as stock torch draws it. Beyond, it is a hash of seeds."""


def dropout_threshold(probability: float) -> int:
    """A weight is kept if its hash, an int32, is at least this."""
    return min(round(probability * 2**32), 2**32 - 1) - 2**31


def dropout_boost(probability: float) -> float:
    """What the weights that are kept are multiplied by."""
    return 1 / (1 - probability) if probability < 1 else 0.0


def fold(tensor: Tensor, lead: Sequence[int], ndim: int) -> Tensor:
    """Reshape to exactly `ndim` axes, as a kernel requires. Surplus leading axes are flattened into the first."""
    if tensor.ndim == ndim:
        return tensor
    if tensor.ndim < ndim:
        return tensor[(None,) * (ndim - tensor.ndim)]
    joined = tensor.ndim - ndim + 1
    if any(size > 1 for size in tensor.shape[:joined]):
        tensor = tensor.expand(*lead[:joined], *tensor.shape[joined:])
    return tensor.flatten(0, joined - 1)


def unexpanded(tensor: Tensor) -> Tensor:
    """With size 1 on each leading axis that has been expanded, as vmap does, so that it is read once."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride()[:-2])]


class Broadcast:
    """A mask, or its tangent or gradient, read block by block without expanding it over heads."""

    def __init__(self, tensor: Tensor, lead: Sequence[int]) -> None:
        tensor = unexpanded(tensor)
        self.flat = tensor.reshape(-1, *tensor.shape[-2:])
        self.owners = torch.arange(len(self.flat), device=tensor.device).view(tensor.shape[:-2]).expand(lead).flatten()

    def __getitem__(self, block: QueryBlock) -> Tensor:
        window = _window(self.flat, block.rows, block.columns)
        return window if len(self.flat) == 1 else window[self.owners[block.heads]]

    def add(self, block: QueryBlock, scores: Tensor) -> None:
        window = _window(self.flat, block.rows, block.columns)
        window.index_add_(0, self.owners[block.heads], scores.sum_to_size(len(scores), *window.shape[1:]))


def _window(mask: Tensor, rows: slice, columns: slice | Tensor) -> Tensor:
    return mask[..., rows if mask.shape[-2] > 1 else slice(None), columns]


class _BiasedWeights(Weights):
    """f(Z) = Z + bias"""

    def __init__(
        self,
        block: QueryBlock,
        p: Tensor,
        m: Tensor | None,
        bias_tangent: Broadcast | None,
        bias_gradient: Broadcast | None,
    ) -> None:
        super().__init__(block, p, m)
        self.bias_tangent = bias_tangent
        self.bias_gradient = bias_gradient

    def pushforward(self, dz: Tensor) -> Tensor:
        return dz if self.bias_tangent is None else dz.add_(self.bias_tangent[self.block])

    def pullback(self, t: Tensor) -> Tensor:
        if self.bias_gradient is not None:
            self.bias_gradient.add(self.block, t)
        return t

    def curvature(self, t: Tensor, dt: Tensor) -> tuple[Tensor, Tensor]:
        return t, self.pullback(dt)


@dataclass(frozen=True)
class BlockAttention(BlockDerivatives):
    """A function of (query, key, value, mask, row seeds, column seeds). The last three may be None."""

    causal: bool
    dropout: float

    @staticmethod
    def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
        """For scores of this dtype. A wider mask keeps its own, since a bias such as ALiBi's needs its digits."""
        if mask.dtype != torch.bool:
            return mask.to(torch.promote_types(mask.dtype, dtype))
        return torch.where(mask, torch.zeros((), dtype=dtype, device=mask.device), -math.inf)

    def spans(self, query: Tensor, key: Tensor) -> Iterator[tuple[slice, slice]]:
        """Slices of queries, each with the keys that it can see."""
        rows, columns = query.shape[-2], key.shape[-2]
        step = tuning.ATTENTION_QUERIES.on(query.device)
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            yield slice(start, stop), slice(0, min(stop, columns) if self.causal else columns)

    def masked_softmax(self, scores: Tensor, mask: Tensor, rows: slice) -> Tensor:
        bias = self.additive(mask, scores.dtype)
        if self.causal:
            is_future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=bias.device).triu(rows.start + 1)
            bias = torch.where(is_future, -math.inf, bias)
        sees_no_key = bias.isneginf().all(-1, keepdim=True)
        return (scores + bias.masked_fill(sees_no_key, 0)).softmax(-1) * ~sees_no_key

    def kept(self, row_seeds: Tensor, column_seeds: Tensor | None, rows: slice, columns: slice, like: Tensor) -> Tensor:
        """M, from a hash of each pair of seeds, so that any block of it can be made again with no generator.

        Without `column_seeds`, `row_seeds` is the boolean mask itself.
        """
        if column_seeds is None:
            keep = row_seeds[..., rows, columns]
        else:
            bits = (row_seeds[..., rows, :] ^ column_seeds[..., columns]) * 0x7FEB352D
            bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * 0x31848BAB
            keep = bits >= dropout_threshold(self.dropout)
        return keep.to(like.dtype) * dropout_boost(self.dropout)

    def formula(self, *inputs: Tensor) -> Tensor:
        query, key, value, mask, row_seeds, column_seeds = inputs
        mask = query.new_zeros(1, 1) if mask is None else mask
        outputs = []
        for rows, columns in self.spans(query, key):
            scores = (query[..., rows, :] * self.scale) @ key[..., columns, :].mT
            weights = self.masked_softmax(scores, _window(mask, rows, columns), rows)
            if self.dropout:
                weights = weights * self.kept(row_seeds, column_seeds, rows, columns, weights)
            outputs.append(weights.to(value.dtype) @ value[..., columns, :])
        return torch.cat(outputs, -2)

    def weights(
        self, operands: AttentionInputs, inputs: Tensors, tangents: Tensors, sums: Tensors
    ) -> Iterator[Weights]:
        lead = inputs[0].shape[:-2]
        mask, tangent, gradient = (None if t[3] is None else Broadcast(t[3], lead) for t in (inputs, tangents, sums))
        seeds = [None if t is None else t.reshape(-1, *t.shape[-2:]) for t in inputs[4:]]
        most_scores = tuning.ATTENTION_SCORES.on(operands.q.device)
        for rows, columns in self.spans(operands.q, operands.k):
            step = max(1, most_scores // ((rows.stop - rows.start) * columns.stop))
            diagonal = slice(min(rows.start, columns.stop), columns.stop)
            future = None
            if self.causal and mask is None:
                shape = rows.stop - rows.start, diagonal.stop - diagonal.start
                future = operands.q.new_full(shape, -math.inf).triu_(1)
            for start in range(0, len(operands.q), step):
                block = QueryBlock(slice(start, start + step), rows, columns)
                scores = operands.scores(block)
                if mask is not None:
                    p = self.masked_softmax(scores, mask[block], rows)
                else:
                    if future is not None:
                        scores[..., diagonal].add_(future)
                    p = scores.softmax(-1)
                row_seeds, column_seeds = (None if t is None else t[block.heads] for t in seeds)
                m = None if row_seeds is None else self.kept(row_seeds, column_seeds, rows, columns, p)
                yield _BiasedWeights(block, p, m, tangent, gradient)
