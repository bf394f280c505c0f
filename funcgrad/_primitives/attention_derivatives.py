"""Attention and its first two derivatives, a block of queries at a time.

For a block, with M the dropout multiplier and * elementwise:

    Z = scale Q K'      S = f(Z)      P = softmax(S)      O = (M * P) V

f masks the scores, adds a bias or is a `score_mod`, and a subclass supplies it. A block sees all of its keys, so
softmax needs nothing from other blocks. A leading d marks a tangent.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from funcgrad._primitives.kernel import Tensors
from funcgrad._primitives.second_order_op import SecondOrderOp
from funcgrad._runtime import tensor_cores
from funcgrad._runtime.devices import wide_dtype
from funcgrad._torch.kernels import softmax_derivative


@dataclass(frozen=True)
class QueryBlock:
    """Some heads, some of their queries, and the keys that those can see. Indexes tensors `(heads, length, _)`."""

    heads: slice
    rows: slice
    columns: slice | Tensor

    @property
    def queries(self) -> tuple[slice, slice]:
        return self.heads, self.rows

    @property
    def keys(self) -> tuple[slice, slice | Tensor]:
        return self.heads, self.columns


class Weights:
    """A block's P and M, and the derivatives of its f. Here they are the identity's, as for a constant mask.

    A subclass adds to the gradients of the other inputs of f. It may overwrite dZ.
    """

    def __init__(self, block: QueryBlock, p: Tensor, m: Tensor | None = None, statistics: Tensor | None = None) -> None:
        self.block = block
        self.p = p
        self.m = m
        self.statistics = statistics
        """Each query's log-sum-exp and largest score, `(heads, queries, 2)`, where the output includes them."""

    def dropped(self, weights: Tensor) -> Tensor:
        return weights if self.m is None else weights * self.m

    def pushforward(self, dz: Tensor) -> Tensor:
        """dS."""
        return dz

    def pullback(self, t: Tensor) -> Tensor:
        """The gradient of Z, from T, that of S."""
        return t

    def curvature(self, t: Tensor, dt: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient of Z and its tangent. `pushforward` comes first."""
        return t, dt


class AttentionInputs(NamedTuple):
    """Queries, keys and values, or their tangents, as `(heads, length, features)`."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    """What is left to apply to Q K'. Queries are scaled beforehand, unless that would round them to half precision."""

    def scores(self, block: QueryBlock) -> Tensor:
        """Z."""
        z = _product(self.q[block.queries], self.k[block.keys].mT)
        return z if self.scale == 1 else z.mul_(self.scale)


def _as_operand(tensor: Tensor) -> Tensor:
    return tensor_cores.as_operand(tensor, wide_dtype(tensor.dtype)).contiguous().view(-1, *tensor.shape[-2:])


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` accumulated in float32 or wider."""
    return _product_of_parts(_parts(left, right.dtype), right)


def _parts(weights: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Split weights into two bfloat16 terms for a half-precision operand, since a plain cast would add to the error."""
    return [weights] if weights.dtype == dtype else tensor_cores.bfloat16_parts(weights, 2)


def _product_of_parts(parts: Sequence[Tensor], right: Tensor) -> Tensor:
    if right.element_size() > 2:
        return torch.bmm(parts[0], right)
    return functools.reduce(Tensor.add_, (tensor_cores.product(part, right) for part in parts))


def _wide_zeros(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=wide_dtype(like.dtype))


@dataclass(frozen=True)
class BlockDerivatives(SecondOrderOp):
    """A function of (query, key, value, the other inputs of f and M)."""

    scale: float

    def weights(
        self, operands: AttentionInputs, inputs: Tensors, tangents: Tensors, sums: Tensors
    ) -> Iterator[Weights]:
        """The weights of each block. `tangents` and `sums`, the gradient buffers, have a tensor or None per input."""
        raise NotImplementedError

    def has_statistics(self) -> bool:
        """Whether the output is wide, and has the `Weights.statistics` as two more features. The last is a constant."""
        return False

    def operands(self, tensors: Tensors, inputs: Tensors) -> AttentionInputs:
        q, k, v = (_as_operand(torch.zeros_like(like) if t is None else t) for t, like in zip(tensors[:3], inputs))
        if tensor_cores.is_half(q):
            return AttentionInputs(q, k, v, self.scale)
        return AttentionInputs(q * self.scale, k, v, 1.0)

    def tangent_operands(self, primal: AttentionInputs, tangent: AttentionInputs) -> AttentionInputs:
        """The operands whose scores are dZ = scale (dQ K' + Q dK'), in one product."""
        return primal._replace(q=torch.cat([tangent.q, primal.q], -1), k=torch.cat([primal.k, tangent.k], -1))

    def empty_output(self, operands: AttentionInputs) -> Tensor:
        features = operands.v.shape[2] + 2 * self.has_statistics()
        return operands.v.new_zeros(*operands.q.shape[:2], features, dtype=wide_dtype(operands.v.dtype))

    def finished_output(self, output: Tensor, query: Tensor) -> Tensor:
        output = output.view(*query.shape[:-1], -1)
        return (output if self.has_statistics() else output.to(query.dtype)).detach()

    def split(self, cotangent: Tensor, value: Tensor) -> tuple[Tensor, Tensor | None]:
        """G, the cotangent of O, and l, that of the log-sum-exp."""
        if not self.has_statistics():
            return _as_operand(cotangent), None
        return _as_operand(cotangent[..., :-2].to(value.dtype)), _as_operand(cotangent[..., -2:-1])

    def forward(self, inputs: Tensors) -> tuple[Tensor | None, ...]:
        operands = self.operands(inputs, inputs)
        output = self.empty_output(operands)
        nothing = [None] * len(inputs)
        for weights in self.weights(operands, inputs, nothing, nothing):
            o = _product(weights.dropped(weights.p), operands.v[weights.block.keys])
            output[weights.block.queries] = o if weights.statistics is None else torch.cat([o, weights.statistics], -1)
        return (self.finished_output(output, inputs[0]),)

    def pullback(self, inputs: Tensors, cache: Tensors, cotangent: Tensor, wanted: Sequence[bool]) -> Tensors:
        # With A = M * (G V') the gradient of P, that of S is T = P * (A - rowsum(P * A) + l).
        operands = self.operands(inputs, inputs)
        g, of_lse = self.split(cotangent, inputs[2])
        grads = _Gradients(operands, inputs, wanted)
        for weights in self.weights(operands, inputs, [None] * len(inputs), grads.sums):
            block, p = weights.block, weights.p
            t = softmax_derivative(weights.dropped(_product(g[block.queries], operands.v[block.keys].mT)), p)
            if of_lse is not None:
                t.addcmul_(p, of_lse[block.queries])
            grads.add_scores(block, weights.pullback(t), operands)
            grads.add_weights(block, weights.dropped(p), g)
        return grads.finish(self.scale, operands.scale)

    def pushforward(self, inputs: Tensors, cache: Tensors, tangents: Tensors) -> Tensor:
        # dO = (M * dP) V + (M * P) dV,  where  dP = P * (dS - r)  and  r = rowsum(P * dS) is the log-sum-exp's tangent.
        operands, d_operands = self.operands(inputs, inputs), self.operands(tangents, inputs)
        joint = self.tangent_operands(operands, d_operands)
        result = self.empty_output(operands)
        features = operands.v.shape[2]
        for weights in self.weights(operands, inputs, tangents, [None] * len(inputs)):
            block, p = weights.block, weights.p
            ds = weights.pushforward(joint.scores(block))
            do = _product(weights.dropped(softmax_derivative(ds, p)), operands.v[block.keys])
            result[*block.queries, :features] = do.add_(_product(weights.dropped(p), d_operands.v[block.keys]))
            if self.has_statistics():
                result[*block.queries, features] = (p * ds).sum(-1)
        return self.finished_output(result, inputs[0])

    def curvature(
        self,
        inputs: Tensors,
        cache: Tensors,
        cotangent: Tensor,
        cotangent_tangent: Tensor | None,
        tangents: Tensors,
        wanted: Sequence[bool],
    ) -> Tensors:
        # The tangent of `pullback`. rowsum(P * A) - l = rowsum(G * O) - l =: D, and since rowsum(dP) = 0,
        #   dT = U - P (rowsum(U) - dl),  where  U = dP * (A - D) + P * dA  and  dA = M * (dG V' + G dV').
        operands, d_operands = self.operands(inputs, inputs), self.operands(tangents, inputs)
        joint = self.tangent_operands(operands, d_operands)
        g, of_lse = self.split(cotangent, inputs[2])
        dg, d_of_lse = (torch.zeros_like(g), None) if cotangent_tangent is None else self.split(cotangent_tangent, g)
        output = cache[0][..., : g.shape[2]].to(wide_dtype(g.dtype))
        d = (g * output.reshape(g.shape)).sum(-1, keepdim=True)
        if of_lse is not None:
            d.sub_(of_lse)
        left, right = torch.cat([dg, g], -1), torch.cat([operands.v, d_operands.v], -1)
        grads = _Gradients(operands, inputs, wanted)
        for weights in self.weights(operands, inputs, tangents, grads.sums):
            block, p = weights.block, weights.p
            dp = softmax_derivative(weights.pushforward(joint.scores(block)), p)
            centred = weights.dropped(_product(g[block.queries], operands.v[block.keys].mT)).sub_(d[block.queries])
            u = weights.dropped(_product(left[block.queries], right[block.keys].mT)).mul_(p).addcmul_(dp, centred)
            total = u.sum(-1, keepdim=True)
            if d_of_lse is not None:
                total.sub_(d_of_lse[block.queries])
            t, dt = weights.curvature(centred.mul_(p), u.addcmul_(p, total, value=-1))
            grads.add_scores(block, dt, operands)
            grads.add_scores(block, t, d_operands)
            grads.add_weights(block, weights.dropped(dp), g)
            grads.add_weights(block, weights.dropped(p), dg)
        return grads.finish(self.scale, operands.scale)


class _Gradients:
    """Running sums over blocks."""

    def __init__(self, operands: AttentionInputs, inputs: Tensors, wanted: Sequence[bool]) -> None:
        self.inputs = inputs
        self.wanted = wanted
        self.q, self.k, self.v = map(_wide_zeros, operands[:3])
        others = [_wide_zeros(t) if want else None for t, want in zip(inputs[3:], wanted[3:])]
        self.sums: Tensors = [self.q, self.k, self.v, *others]

    def add_scores(self, block: QueryBlock, scores: Tensor, operands: AttentionInputs) -> None:
        parts = _parts(scores, operands.k.dtype)
        self.q[block.queries].add_(_product_of_parts(parts, operands.k[block.keys]))
        _add_to_keys(self.k, block, _product_of_parts([part.mT for part in parts], operands.q[block.queries]))

    def add_weights(self, block: QueryBlock, weights: Tensor, cotangent: Tensor) -> None:
        _add_to_keys(self.v, block, _product(weights.mT, cotangent[block.queries]))

    def finish(self, query_scale: float, key_scale: float) -> Tensors:
        self.q.mul_(query_scale)
        if key_scale != 1:
            self.k.mul_(key_scale)
        wanted = [(total, tensor) for total, tensor, want in zip(self.sums, self.inputs, self.wanted) if want]
        return [total.view(tensor.shape).to(tensor.dtype).detach() for total, tensor in wanted]


def _add_to_keys(total: Tensor, block: QueryBlock, values: Tensor) -> None:
    if isinstance(block.columns, slice):
        total[block.keys].add_(values)
    else:
        total[block.heads].index_add_(1, block.columns, values)
