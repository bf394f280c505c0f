"""`attention`: its arguments, and the choice between the fused kernel and blocks of queries."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from funcgrad._primitives.attention_blocks import ROWS, BlockAttention
from funcgrad._primitives.kernel import Kernel, Tensors
from funcgrad._primitives.smooth import STAGES
from funcgrad._runtime import autocast
from funcgrad._torch import kernels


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

    Shapes are query `(..., L, E)`, key `(..., S, E)` and value `(..., S, Ev)`; the result is `(..., L, Ev)`.
    `attn_mask` broadcasts to `(..., L, S)` and is boolean (True attends) or added to the scores. With `is_causal`,
    query i sees keys 0 to i, within the mask if there is one. A query that sees no key gives zeros.

    First order runs torch's fused kernel. Second order works on blocks of queries, so its memory is linear in the
    length. Beyond 64 queries, dropout draws other masks than stock attention would from the same seed.

    >>> q = torch.randn(2, 4, 8, 16)
    >>> torch.func.hessian(lambda s: attention(s * q, q, q, is_causal=True).sum())(torch.tensor(1.0)).shape
    torch.Size([])
    """
    if autocast.is_on(query.device):
        low = torch.get_autocast_dtype(query.device.type)
        query, key, value = (t if t.dtype == torch.float64 else t.to(low) for t in (query, key, value))
        with autocast.without_autocast(query.device):
            return attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    _check(query, key, value, dropout_p)
    if enable_gqa:
        key, value = _repeat_heads(key, query, "key"), _repeat_heads(value, query, "value")
    lead = _leading_shape(query, key, value)
    query, key, value = (t if t.shape[:-2] == lead else t.expand(*lead, -1, -1) for t in (query, key, value))
    rows, columns = query.shape[-2], key.shape[-2]
    mask = None if attn_mask is None else _aligned_mask(attn_mask, (*lead, rows, columns), query.dtype)
    if 0 in query.shape[:-1] or 0 in value.shape:
        return query @ key.mT @ value
    seeds: tuple[Tensor | None, ...] = (None, None)
    # Drawn here, in the open, so that vmap's `randomness` applies to them.
    if dropout_p > 0 and rows <= ROWS:
        seeds = torch.dropout(query.new_ones(*lead, rows, columns), dropout_p, True) != 0, None
    elif dropout_p > 0:
        seeds = tuple(
            torch.randint(-(2**31), 2**31, (*lead, *shape), dtype=torch.int32, device=query.device)
            for shape in ((rows, 1), (1, columns))
        )
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else float(scale)
    return _Attention(scale, bool(is_causal), float(dropout_p))(query, key, value, mask, *seeds)


def _check(query: Tensor, key: Tensor, value: Tensor, dropout_p: float) -> None:
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p is {dropout_p}. Pass a probability from 0 to 1.")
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
        return shapes[0] if shapes[0] == shapes[1] == shapes[2] else torch.broadcast_shapes(*shapes)
    except RuntimeError:
        raise ValueError(
            f"The leading axes of query, key and value, {[tuple(s) for s in shapes]}, do not broadcast. "
            f"For fewer key and value heads than query heads, pass enable_gqa=True."
        ) from None


def _aligned_mask(mask: Tensor, scores: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"attn_mask is {mask.dtype}. Pass a boolean mask (True attends) or a floating one to add.")
    shape = (1,) * (len(scores) - mask.ndim) + tuple(mask.shape)
    if len(shape) > len(scores) or any(size not in (1, full) for size, full in zip(shape, scores)):
        raise ValueError(f"attn_mask has shape {tuple(mask.shape)}. Pass one that broadcasts to the scores, {scores}.")
    mask = mask.reshape(shape)
    return mask if mask.dtype == torch.bool else mask.to(dtype)


def _fold(tensor: Tensor, lead: Sequence[int]) -> Tensor:
    """As (batch, heads, rows, columns), which is all that fused kernels take. Vmapped axes join the batch."""
    tensor = tensor if tensor.stride(-1) == 1 else tensor.contiguous()
    if tensor.ndim <= 4:
        return tensor[(None,) * (4 - tensor.ndim)]
    if any(size > 1 for size in tensor.shape[:-3]):
        tensor = tensor.expand(*lead[:-1], -1, -1, -1)
    return tensor.flatten(0, -4)


def attention_stage(stage: str, scale: float, causal: bool, dropout: float, cached: int, wanted: list[bool]) -> Kernel:
    """The kernel that `as_step` describes."""
    return STAGES[stage](_Attention(scale, causal, dropout), 6, cached, wanted)


class _Attention(BlockAttention):
    def as_step(self) -> tuple[str, dict[str, Any]]:
        return "attention", dataclasses.asdict(self)

    def fused_operands(self, inputs: Tensors) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor | None] | None:
        query, key, value, mask = inputs[:4]
        # Only the CPU kernel takes a mask together with is_causal.
        unsupported = mask is not None and self.causal and not kernels.has_cpu_attention(query)
        if self.dropout or query.shape[-1] != value.shape[-1] or unsupported:
            return None
        lead = query.shape[:-2]
        bias = None if mask is None else _fold(self.additive(mask, query.dtype), lead)
        return (_fold(query, lead), _fold(key, lead), _fold(value, lead)), bias

    def forward(self, inputs: Tensors) -> tuple[Any, ...]:
        if (operands := self.fused_operands(inputs)) is None:
            return *super().forward(inputs), None
        output, log_sum_exp = kernels.fused_attention(*operands[0], operands[1], self.causal, self.scale)
        rows = inputs[0].shape[:-1]
        # Forward mode cannot give a tangent to a Function's output that is a view, hence `detach`.
        return output.reshape(*rows, -1).detach(), None if log_sum_exp is None else log_sum_exp.reshape(rows).detach()

    def pullback(self, inputs: Tensors, cache: Tensors, cotangent: Tensor, wanted: Sequence[bool]) -> Tensors:
        output, log_sum_exp = cache
        operands = None if wanted[3] or _swamped(inputs[3], log_sum_exp) else self.fused_operands(inputs)
        if operands is None:
            return super().pullback(inputs, cache, cotangent, wanted)
        lead = output.shape[:-2]
        results = _fold(output, lead), None if log_sum_exp is None else _fold(log_sum_exp[..., None], lead)[..., 0]
        grads = kernels.fused_attention_backward(_fold(cotangent, lead), *operands, self.causal, self.scale, results)
        return [grad.reshape(t.shape).detach() for grad, t, want in zip(grads, inputs, wanted) if want]


def _swamped(mask: Tensor | None, log_sum_exp: Tensor | None) -> bool:
    """Whether a row is masked throughout by a huge finite number, such as `finfo.min`.

    Its log-sum-exp then rounds to that number, and the fused backward takes each weight to be 1, not 1 / S.
    """
    if mask is None or log_sum_exp is None or mask.dtype == torch.bool:
        return False
    return bool(log_sum_exp.min() * torch.finfo(log_sum_exp.dtype).eps < -1e-4)
