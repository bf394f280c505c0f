"""Attention and its first two derivatives, a block of queries at a time.

For a block, with Q already scaled, M the dropout multiplier and * elementwise:

    S = Q K' + bias      P = softmax(S)      O = (M * P) V

A block sees all of its keys, so softmax needs nothing from other blocks. A leading d marks a tangent.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from funcgrad._primitives.kernel import Tensors
from funcgrad._primitives.smooth import Smooth
from funcgrad._torch.kernels import softmax_derivative

ROWS = 64
"""Up to this many queries, dropout's mask is drawn whole. Beyond, it is a hash of seeds."""


class _BlockSize(NamedTuple):
    rows: int
    scores: int
    """A block takes as many heads as keep it within this number of scores, and at least one."""


def _block_size(device: torch.device) -> _BlockSize:
    """On a CPU, the handful of block-sized temporaries should stay in cache. An accelerator wants few launches."""
    return _BlockSize(64, 1 << 17) if device.type == "cpu" else _BlockSize(512, 1 << 24)


def dropout_threshold(probability: float) -> int:
    """A weight is kept if its hash, an int32, is at least this."""
    return min(round(probability * 2**32), 2**32 - 1) - 2**31


def dropout_boost(probability: float) -> float:
    """What the weights that are kept are multiplied by."""
    return 1 / (1 - probability) if probability < 1 else 0.0


def fold(tensor: Tensor, lead: Sequence[int], ndim: int) -> Tensor:
    """With `ndim` axes, for a kernel that takes no other number. The first stands for all that are too many."""
    if tensor.ndim == ndim:
        return tensor
    if tensor.ndim < ndim:
        return tensor[(None,) * (ndim - tensor.ndim)]
    joined = tensor.ndim - ndim + 1
    if any(size > 1 for size in tensor.shape[:joined]):
        tensor = tensor.expand(*lead[:joined], *tensor.shape[joined:])
    return tensor.flatten(0, joined - 1)


@dataclass(frozen=True)
class _Block:
    """Some heads, some of their queries, and the keys that those can see. Indexes tensors `(heads, length, _)`."""

    heads: slice
    rows: slice
    columns: slice

    @property
    def queries(self) -> tuple[slice, slice]:
        return self.heads, self.rows

    @property
    def keys(self) -> tuple[slice, slice]:
        return self.heads, self.columns


class _Broadcast:
    """A mask, or its tangent or gradient, read block by block without expanding it over heads."""

    def __init__(self, tensor: Tensor, lead: Sequence[int]) -> None:
        # Axes that vmap has expanded are read once.
        tensor = tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride()[:-2])]
        self.flat = tensor.reshape(-1, *tensor.shape[-2:])
        self.owners = torch.arange(len(self.flat), device=tensor.device).view(tensor.shape[:-2]).expand(lead).flatten()

    def window(self, block: _Block) -> Tensor:
        return _window(self.flat, block.rows, block.columns)

    def __getitem__(self, block: _Block) -> Tensor:
        return self.window(block) if len(self.flat) == 1 else self.window(block)[self.owners[block.heads]]

    def add(self, block: _Block, scores: Tensor) -> None:
        window = self.window(block)
        window.index_add_(0, self.owners[block.heads], scores.sum_to_size(len(scores), *window.shape[1:]))


def _window(mask: Tensor, rows: slice, columns: slice) -> Tensor:
    return mask[..., rows if mask.shape[-2] > 1 else slice(None), columns]


def _heads(tensor: Tensor) -> Tensor:
    """As contiguous `(heads, length, features)`, in float32 or better."""
    wide = torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else tensor.dtype
    return tensor.to(wide).contiguous().view(-1, *tensor.shape[-2:])


def _like(flat: Tensor, tensor: Tensor) -> Tensor:
    return flat.view(tensor.shape).to(tensor.dtype).detach()


@dataclass(frozen=True)
class BlockAttention(Smooth):
    """A function of (query, key, value, mask, row seeds, column seeds). The last three may be None."""

    scale: float
    causal: bool
    dropout: float

    @staticmethod
    def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
        if mask.dtype != torch.bool:
            return mask.to(dtype)
        return torch.where(mask, torch.zeros((), dtype=dtype, device=mask.device), -math.inf)

    def spans(self, query: Tensor, key: Tensor) -> Iterator[tuple[slice, slice]]:
        """Runs of queries, each with the keys that it can see."""
        rows, columns = query.shape[-2], key.shape[-2]
        step = _block_size(query.device).rows
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            yield slice(start, stop), slice(0, min(stop, columns) if self.causal else columns)

    def future(self, rows: slice, columns: slice, device: torch.device) -> Tensor:
        """Where a key comes after the query."""
        shape = rows.stop - rows.start, columns.stop - columns.start
        return torch.ones(shape, dtype=torch.bool, device=device).triu(rows.start - columns.start + 1)

    def masked_softmax(self, scores: Tensor, mask: Tensor, rows: slice, columns: slice) -> Tensor:
        bias = self.additive(mask, scores.dtype)
        if self.causal:
            bias = torch.where(self.future(rows, columns, bias.device), -math.inf, bias)
        blind = bias.isneginf().all(-1, keepdim=True)
        return (scores + bias.masked_fill(blind, 0)).softmax(-1) * ~blind

    def kept(self, row_seeds: Tensor, column_seeds: Tensor | None, rows: slice, columns: slice, like: Tensor) -> Tensor:
        """M, from a hash of each pair of seeds, so that any block of it can be made again with no generator.

        For up to `ROWS` queries, `row_seeds` is the boolean mask itself.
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
            weights = self.masked_softmax(scores, _window(mask, rows, columns), rows, columns)
            if self.dropout:
                weights = weights * self.kept(row_seeds, column_seeds, rows, columns, weights)
            outputs.append(weights @ value[..., columns, :])
        return torch.cat(outputs, -2)

    def weights(self, q: Tensor, k: Tensor, inputs: Tensors) -> Iterator[tuple[_Block, Tensor, Tensor | None]]:
        """Each block, with its P and M."""
        mask = None if inputs[3] is None else _Broadcast(inputs[3], inputs[0].shape[:-2])
        seeds = [None if t is None else _heads(t) for t in inputs[4:]]
        budget = _block_size(q.device).scores
        for rows, columns in self.spans(q, k):
            step = max(1, budget // ((rows.stop - rows.start) * columns.stop))
            diagonal = slice(min(rows.start, columns.stop), columns.stop)
            future = None
            if self.causal and mask is None:
                future = q.new_full((rows.stop - rows.start, diagonal.stop - diagonal.start), -math.inf).triu_(1)
            for start in range(0, len(q), step):
                block = _Block(slice(start, start + step), rows, columns)
                scores = torch.bmm(q[block.queries], k[block.keys].mT)
                if mask is not None:
                    p = self.masked_softmax(scores, mask[block], rows, columns)
                else:
                    if future is not None:
                        scores[..., diagonal].add_(future)
                    p = scores.softmax(-1)
                row_seeds, column_seeds = (None if t is None else t[block.heads] for t in seeds)
                yield block, p, None if row_seeds is None else self.kept(row_seeds, column_seeds, rows, columns, p)

    def operands(self, tensors: Tensors, inputs: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        """Scaled queries, keys and values, or their tangents."""
        q, k, v = (_heads(torch.zeros_like(like) if t is None else t) for t, like in zip(tensors[:3], inputs))
        return q * self.scale, k, v

    def forward(self, inputs: Tensors) -> tuple[Tensor | None, ...]:
        q, k, v = self.operands(inputs, inputs)
        output = v.new_empty(*q.shape[:2], v.shape[2])
        for block, p, m in self.weights(q, k, inputs):
            output[block.queries] = torch.bmm(_dropped(p, m), v[block.keys])
        return (output.view(*inputs[0].shape[:-1], -1).to(inputs[0].dtype).detach(),)

    def pullback(self, inputs: Tensors, cache: Tensors, cotangent: Tensor, wanted: Sequence[bool]) -> Tensors:
        # With A = M * (G V') the gradient of P, that of S is T = P * (A - rowsum(P * A)).
        (q, k, v), g = self.operands(inputs, inputs), _heads(cotangent)
        grads = _Gradients(q, k, v, inputs, wanted)
        for block, p, m in self.weights(q, k, inputs):
            t = softmax_derivative(_dropped(torch.bmm(g[block.queries], v[block.keys].mT), m), p)
            grads.add_scores(block, t, q, k)
            grads.add_bias(block, t)
            grads.add_weights(block, _dropped(p, m), g)
        return grads.finish(self.scale)

    def weight_tangents(
        self, q: Tensor, k: Tensor, dq: Tensor, dk: Tensor, inputs: Tensors, bias_tangent: Tensor | None
    ) -> Iterator[tuple[_Block, Tensor, Tensor, Tensor | None]]:
        """Each block, with its P, dP and M. dS = dQ K' + Q dK' + dbias, and dP = P * (dS - rowsum(P * dS))."""
        left, right = torch.cat([dq, q], -1), torch.cat([k, dk], -1)
        dbias = None if bias_tangent is None else _Broadcast(bias_tangent, inputs[0].shape[:-2])
        for block, p, m in self.weights(q, k, inputs):
            ds = torch.bmm(left[block.queries], right[block.keys].mT)
            yield block, p, softmax_derivative(ds if dbias is None else ds.add_(dbias[block]), p), m

    def pushforward(self, inputs: Tensors, cache: Tensors, tangents: Tensors) -> Tensor:
        # dO = (M * dP) V + (M * P) dV
        (q, k, v), (dq, dk, dv) = self.operands(inputs, inputs), self.operands(tangents, inputs)
        result = v.new_empty(*q.shape[:2], v.shape[2])
        for block, p, dp, m in self.weight_tangents(q, k, dq, dk, inputs, tangents[3]):
            result[block.queries] = torch.bmm(_dropped(dp, m), v[block.keys]).baddbmm_(_dropped(p, m), dv[block.keys])
        return _like(result, cache[0])

    def curvature(
        self,
        inputs: Tensors,
        cache: Tensors,
        cotangent: Tensor,
        cotangent_tangent: Tensor | None,
        tangents: Tensors,
        wanted: Sequence[bool],
    ) -> Tensors:
        # The tangent of `pullback`. rowsum(P * A) = rowsum(G * O) =: D, and since rowsum(dP) = 0,
        #   dT = U - P rowsum(U),  where  U = dP * (A - D) + P * dA  and  dA = M * (dG V' + G dV').
        (q, k, v), (dq, dk, dv) = self.operands(inputs, inputs), self.operands(tangents, inputs)
        g = _heads(cotangent)
        dg = torch.zeros_like(g) if cotangent_tangent is None else _heads(cotangent_tangent)
        d = (g * _heads(cache[0])).sum(-1, keepdim=True)
        left, right = torch.cat([dg, g], -1), torch.cat([v, dv], -1)
        grads = _Gradients(q, k, v, inputs, wanted)
        for block, p, dp, m in self.weight_tangents(q, k, dq, dk, inputs, tangents[3]):
            centred = _dropped(torch.bmm(g[block.queries], v[block.keys].mT), m).sub_(d[block.queries])
            u = _dropped(torch.bmm(left[block.queries], right[block.keys].mT), m).mul_(p).addcmul_(dp, centred)
            dt = u.addcmul_(p, u.sum(-1, keepdim=True), value=-1)
            grads.add_scores(block, dt, q, k)
            grads.add_scores(block, centred.mul_(p), dq, dk)
            grads.add_bias(block, dt)
            grads.add_weights(block, _dropped(dp, m), g)
            grads.add_weights(block, _dropped(p, m), dg)
        return grads.finish(self.scale)


def _dropped(weights: Tensor, multiplier: Tensor | None) -> Tensor:
    return weights if multiplier is None else weights * multiplier


class _Gradients:
    """Running sums, over blocks, for query, key, value and bias."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, inputs: Tensors, wanted: Sequence[bool]) -> None:
        self.inputs, self.wanted = inputs, wanted
        self.q = torch.zeros_like(q)
        self.k = torch.zeros_like(k)
        self.v = torch.zeros_like(v)
        self.bias = _Broadcast(q.new_zeros(inputs[3].shape), inputs[0].shape[:-2]) if wanted[3] else None

    def add_scores(self, block: _Block, scores: Tensor, q: Tensor, k: Tensor) -> None:
        self.q[block.queries].add_(torch.bmm(scores, k[block.keys]))
        self.k[block.keys].add_(torch.bmm(scores.mT, q[block.queries]))

    def add_weights(self, block: _Block, weights: Tensor, cotangent: Tensor) -> None:
        self.v[block.keys].add_(torch.bmm(weights.mT, cotangent[block.queries]))

    def add_bias(self, block: _Block, scores: Tensor) -> None:
        if self.bias is not None:
            self.bias.add(block, scores)

    def finish(self, scale: float) -> Tensors:
        sums = self.q.mul_(scale), self.k, self.v, *([] if self.bias is None else [self.bias.flat])
        return [_like(total, tensor) for total, tensor, want in zip(sums, self.inputs, self.wanted) if want]
