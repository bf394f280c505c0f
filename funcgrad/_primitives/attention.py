"""`attention`: its arguments, and the choice of an implementation for each of its stages."""

import dataclasses
import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor

from funcgrad._primitives import attention_fused
from funcgrad._primitives.attention_blocks import MOST_QUERIES_FOR_WHOLE_MASK, BlockAttention
from funcgrad._primitives.attention_triton.selection import run_stage
from funcgrad._primitives.kernel import Kernel, Tensors
from funcgrad._primitives.second_order_op import STAGES
from funcgrad._runtime import autocast
from funcgrad._runtime.devices import wide_dtype
from funcgrad._runtime.sizes import broadcasts_to

if TYPE_CHECKING:
    from torch.nn.attention.bias import CausalBias

_MASK = 3
"""The mask's index among the inputs. Only `BlockAttention` takes derivatives with respect to it."""


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention` with derivatives of every order and a vmap rule.

    It computes `dropout(softmax(scale * query @ key' + mask)) @ value`. A query that sees no key gives zeros.

    First order runs torch's fused kernel where that applies. Second order runs Triton kernels on NVIDIA GPUs, and
    elsewhere works on blocks of queries. Either way its memory is linear in the length.

    Args:
        query: `(..., L, E)`.
        key: `(..., S, E)`.
        value: `(..., S, Ev)`.
        attn_mask: Broadcasts to `(..., L, S)`. It is boolean (True attends), added to the scores, or a `CausalBias`.
            A float32 mask stays float32 beside half-precision inputs, except that autocast casts it.
        dropout_p: The chance that a weight is dropped. Every derivative sees the same mask, which need not be the one
            that stock attention would draw from the same seed.
        is_causal: Query i sees keys 0 to i, within the mask if there is one.
        scale: By default `1 / sqrt(E)`.
        enable_gqa: Let groups of query heads, on axis -3, share a head of `key` and `value`.

    Returns:
        `(..., L, Ev)`.

    Raises:
        ValueError: If the shapes do not fit together, or `dropout_p` is no probability.
        TypeError: If the dtypes differ or are not floating.

    >>> q = torch.randn(2, 4, 8, 16)
    >>> torch.func.hessian(lambda s: attention(s * q, q, q, is_causal=True).sum())(torch.tensor(1.0)).shape
    torch.Size([])
    """
    if autocast.is_on(query.device):
        query, key, value = map(autocast.cast_for_matmul, (query, key, value))
        if attn_mask is not None and not is_causal_bias(attn_mask):
            attn_mask = autocast.cast_for_matmul(attn_mask)
        with autocast.without_autocast(query.device):
            return attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if attn_mask is not None and is_causal_bias(attn_mask):
        if is_causal:
            raise ValueError("attn_mask is a CausalBias and is_causal is True. Pass only one of them.")
        return _with_causal_bias(query, key, value, attn_mask, dropout_p, scale, enable_gqa)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p is {dropout_p}. Pass a probability from 0 to 1.")
    query, key, value = with_equal_heads(query, key, value, enable_gqa)
    lead = query.shape[:-2]
    rows, columns = query.shape[-2], key.shape[-2]
    mask = None if attn_mask is None else _aligned_mask(attn_mask, (*lead, rows, columns), query.dtype)
    if 0 in query.shape[:-1] or 0 in value.shape:
        return query @ key.mT @ value
    seeds: tuple[Tensor | None, ...] = (None, None)
    # Drawn here, outside the autograd Function, so that vmap's `randomness` applies to them.
    if dropout_p > 0 and rows <= MOST_QUERIES_FOR_WHOLE_MASK:
        seeds = torch.dropout(query.new_ones(*lead, rows, columns), dropout_p, True) != 0, None
    elif dropout_p > 0:
        seeds = tuple(
            torch.randint(-(2**31), 2**31, (*lead, *shape), dtype=torch.int32, device=query.device)
            for shape in ((rows, 1), (1, columns))
        )
    return _Attention(scale_of(query, scale), bool(is_causal), float(dropout_p))(query, key, value, mask, *seeds)


def is_causal_bias(mask: Tensor) -> TypeGuard["CausalBias"]:
    """Whether it is a `CausalBias`. Its shape and values are meaningless, and a copy of it is no longer a mask."""
    # Importing that module takes seconds, and there is no CausalBias before it is imported.
    module = sys.modules.get("torch.nn.attention.bias")
    return module is not None and isinstance(mask, module.CausalBias)


def _with_causal_bias(
    query: Tensor, key: Tensor, value: Tensor, bias: "CausalBias", dropout_p: float, scale: float | None, gqa: bool
) -> Tensor:
    rows, columns = bias.seq_len_q, bias.seq_len_kv
    if rows == columns or bias.variant.name == "UPPER_LEFT":
        return attention(query, key, value, None, dropout_p, True, scale=scale, enable_gqa=gqa)
    # Counted from the last, query i sees key j if i + j < S. So all rows of that mask are windows of one vector.
    steps = torch.arange(rows + columns - 1, device=query.device)
    mask = BlockAttention.additive(steps < columns, query.dtype).unfold(0, columns, 1)
    return attention(query.flip(-2), key, value, mask, dropout_p, scale=scale, enable_gqa=gqa).flip(-2)


def scale_of(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else float(scale)


def with_equal_heads(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Query, key and value, checked and with the same leading axes."""
    _check(query, key, value)
    if enable_gqa:
        key, value = _repeat_heads(key, query, "key"), _repeat_heads(value, query, "value")
    if not query.shape[:-2] == key.shape[:-2] == value.shape[:-2]:
        lead = _leading_shape(query, key, value)
        query, key, value = (t.expand(*lead, -1, -1) for t in (query, key, value))
    return query, key, value


def _check(query: Tensor, key: Tensor, value: Tensor) -> None:
    if not (query.is_floating_point() and query.dtype == key.dtype == value.dtype):
        raise TypeError(
            f"query, key and value are {query.dtype}, {key.dtype} and {value.dtype}. Cast them to one floating dtype."
        )
    if (
        min(query.ndim, key.ndim, value.ndim) < 2
        or query.shape[-1] != key.shape[-1]
        or key.shape[-2] != value.shape[-2]
    ):
        raise ValueError(
            f"query, key and value have shapes {tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}. "
            f"Pass (..., L, E), (..., S, E) and (..., S, Ev)."
        )


def _repeat_heads(tensor: Tensor, query: Tensor, name: str) -> Tensor:
    if min(tensor.ndim, query.ndim) < 3 or query.shape[-3] % tensor.shape[-3]:
        raise ValueError(
            f"query has shape {tuple(query.shape)} and {name} {tuple(tensor.shape)}. With enable_gqa, axis -3 counts "
            f"heads: give query a multiple of the number that {name} has."
        )
    repeats = query.shape[-3] // tensor.shape[-3]
    return tensor if repeats == 1 else tensor.repeat_interleave(repeats, -3)


def _leading_shape(query: Tensor, key: Tensor, value: Tensor) -> torch.Size:
    shapes = [t.shape[:-2] for t in (query, key, value)]
    try:
        return torch.broadcast_shapes(*shapes)
    except RuntimeError:
        raise ValueError(
            f"The leading axes of query, key and value, {[tuple(s) for s in shapes]}, do not broadcast. "
            f"For fewer key and value heads than query heads, pass enable_gqa=True."
        ) from None


def _aligned_mask(mask: Tensor, scores: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"attn_mask is {mask.dtype}. Pass a boolean mask (True attends) or a floating one to add.")
    shape = (1,) * (len(scores) - mask.ndim) + tuple(mask.shape)
    if not broadcasts_to(shape, scores):
        raise ValueError(f"attn_mask has shape {tuple(mask.shape)}. Pass one that broadcasts to the scores, {scores}.")
    mask = mask.reshape(shape)
    return mask if mask.dtype in (torch.bool, dtype) else mask.to(wide_dtype(dtype))


def attention_stage(stage: str, scale: float, causal: bool, dropout: float, cached: int, wanted: list[bool]) -> Kernel:
    """The kernel that `as_step` describes."""
    return STAGES[stage](_Attention(scale, causal, dropout), 6, cached, wanted)


class _Attention(BlockAttention):
    """Each stage runs the first implementation that applies: torch's fused kernel, Triton, or `BlockAttention`.

    The cache is the output and each query's log-sum-exp, or None if the implementation does not return that. Each
    implementation can continue from the cache of any other.
    """

    def as_step(self) -> tuple[str, dict[str, object]]:
        return "attention", dataclasses.asdict(self)

    def forward(self, inputs: Tensors) -> tuple[Tensor | None, ...]:
        cache = attention_fused.forward(self, inputs) or run_stage("forward", self, inputs)
        return (*super().forward(inputs), None) if cache is None else tuple(cache)

    def pullback(self, inputs: Tensors, cache: Tensors, cotangent: Tensor, wanted: Sequence[bool]) -> Tensors:
        grads = None
        if not wanted[_MASK]:
            arguments = inputs, cache, cotangent, wanted
            grads = attention_fused.pullback(self, *arguments) or run_stage("pullback", self, *arguments)
        return grads or super().pullback(inputs, cache, cotangent, wanted)

    def pushforward(self, inputs: Tensors, cache: Tensors, tangents: Tensors) -> Tensor:
        if tangents[_MASK] is None and (results := run_stage("pushforward", self, inputs, cache, tangents)):
            return results[0]
        return super().pushforward(inputs, cache, tangents)

    def curvature(
        self,
        inputs: Tensors,
        cache: Tensors,
        cotangent: Tensor,
        cotangent_tangent: Tensor | None,
        tangents: Tensors,
        wanted: Sequence[bool],
    ) -> Tensors:
        arguments = inputs, cache, cotangent, cotangent_tangent, tangents, wanted
        if tangents[_MASK] is None and not wanted[_MASK] and (grads := run_stage("curvature", self, *arguments)):
            return grads
        return super().curvature(*arguments)
