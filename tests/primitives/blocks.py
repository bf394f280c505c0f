"""Each building block, beside a plain formula and arguments for both. A new block is one more line."""

import math

import torch

import funcgrad
from funcgrad._primitives.normalise import Normalise


def plain_attention(q, k, v, mask=None, is_causal=False, scale=None, enable_gqa=False):
    if enable_gqa:
        k, v = (t.repeat_interleave(q.shape[-3] // t.shape[-3], -3) for t in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    seen = torch.ones(scores.shape[-2:], dtype=torch.bool)
    seen = seen.tril() if is_causal else seen
    if mask is not None:
        seen = seen & (mask if mask.dtype == torch.bool else mask != -math.inf)
        scores = scores if mask.dtype == torch.bool else scores + mask.masked_fill(~seen, 0)
    weights = scores.exp() * seen
    return weights / (weights.sum(-1, keepdim=True) + ~seen.any(-1, keepdim=True)) @ v


def plain_normalise(x):
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 0.1).sqrt()


def random(*shapes):
    return lambda: [torch.randn(shape) for shape in shapes]


def with_blind_row():
    return [*random((2, 3, 2), (2, 4, 2))(), torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0]]).bool()]


BLOCKS = {
    "attention_causal": (
        lambda q, k, v: funcgrad.attention(q, k, v, is_causal=True),
        lambda q, k, v: plain_attention(q, k, v, is_causal=True),
        random((1, 2, 3, 2), (1, 2, 4, 2), (1, 2, 4, 2)),
    ),
    "attention_bias": (funcgrad.attention, plain_attention, random((2, 2, 3, 2), (2, 4, 2), (2, 2, 4, 3), (2, 1, 4))),
    "attention_blind_row": (
        lambda q, k, mask: funcgrad.attention(q, k, k, mask),
        lambda q, k, mask: plain_attention(q, k, k, mask),
        with_blind_row,
    ),
    "normalise": (Normalise(0.1), plain_normalise, random((2, 4))),
}
