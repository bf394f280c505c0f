"""Each building block, beside a plain formula and arguments for both. A new block is one more line."""

import functools
import itertools
import math

import torch
import torch.nn.functional as F

import funcgrad
from funcgrad._primitives.activations import Gelu, Silu
from funcgrad._primitives.cross_entropy import CrossEntropy
from funcgrad._primitives.grouped import GroupedProduct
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


def plain_scatter(src, index, reduce, size=3):
    """Along axis 0, by a dense membership matrix."""
    member = (index[:, None] == torch.arange(size)).view(len(index), size, *[1] * (src.ndim - 1))
    masked = lambda fill: torch.where(member, src[:, None], fill)
    if reduce == "mul":
        return functools.reduce(torch.mul, masked(1).unbind())
    if reduce in ("min", "max"):
        best = masked(math.inf).amin(0) if reduce == "min" else masked(-math.inf).amax(0)
        return torch.where(member.any(0), best, 0)
    return masked(0).sum(0) / (member.sum(0).clamp(min=1) if reduce == "mean" else 1)


def plain_softmax(src, index):
    return src.exp() / ((index[:, None] == index).to(src.dtype) @ src.exp())


def groups(zeros=False):
    return lambda: [
        torch.randn(5, 2) * (torch.arange(10).view(5, 2) > 2 if zeros else 1),
        torch.tensor([2, 2, 0, 2, 0]),
    ]


def scatter_block(reduce):
    ours = lambda src, index: funcgrad.scatter(src, index, 0, dim_size=3, reduce=reduce)
    return ours, functools.partial(plain_scatter, reduce=reduce), groups(zeros=reduce == "mul")


def plain_scan(fn, carry, xs):
    ys = []
    for x in xs:
        carry, y = fn(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


def plain_recurrence(a, b, initial, reverse=False):
    steps = list(zip(*torch.broadcast_tensors(a, b)))[:: -1 if reverse else 1]
    states = plain_scan(lambda h, ab: (ab[0] * h + ab[1],) * 2, initial, steps)[1]
    return states.flip(0) if reverse else states


def through_a_cell(scan):
    return lambda h, xs, w: scan(lambda h, x: ((h @ w + x).tanh(), h * x), h, xs)


def through_a_layer(checkpoint):
    def block(x, w, scale):
        inner = lambda h: F.silu(h @ w)
        return checkpoint(lambda parts, *, by: {"y": checkpoint(inner, parts[0]) * by}, [x], by=scale)["y"]

    return block


def plain_output_grads(x, w):
    return (x @ w).sin(), (x @ w).cos().T[:, :, None] * w.T[:, None]


BLOCKS = {
    "checkpoint": (
        through_a_layer(funcgrad.checkpoint),
        through_a_layer(lambda fn, *args, **kwargs: fn(*args, **kwargs)),
        random((2, 3), (3, 2), (2,)),
    ),
    **{f"scatter_{reduce}": scatter_block(reduce) for reduce in ("sum", "mean", "min", "max", "mul")},
    "scatter_softmax": (lambda src, index: funcgrad.scatter_softmax(src, index, 0, 3), plain_softmax, groups()),
    "output_grads": (
        lambda x, w: funcgrad.output_grads(lambda x: (x @ w).sin(), x),
        plain_output_grads,
        random((2, 3), (3, 2)),
    ),
    "scan": (
        through_a_cell(functools.partial(funcgrad.scan, checkpoint_every=2)),
        through_a_cell(plain_scan),
        random((2,), (3, 2), (2, 2)),
    ),
    "associative_scan": (
        lambda xs: funcgrad.associative_scan(torch.matmul, xs / 2),
        lambda xs: torch.stack(list(itertools.accumulate(xs / 2, torch.matmul))),
        random((5, 2, 2)),
    ),
    "linear_recurrence": (
        lambda a, b, h: funcgrad.linear_recurrence(a / 2, b, initial=h),
        lambda a, b, h: plain_recurrence(a / 2, b, h),
        random((4, 1), (4, 2), (2,)),
    ),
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
    "silu": (Silu(), lambda x: x / (1 + (-x).exp()), random((2, 3))),
    "gelu": (Gelu(), lambda x: x * torch.erfc(-x / 2**0.5) / 2, random((2, 3))),
    "cross_entropy": (
        CrossEntropy(),
        lambda x, labels: x.exp().sum(-1, keepdim=True).log() - x.gather(-1, labels),
        lambda: [torch.randn(2, 3), torch.tensor([[2], [0]])],
    ),
    "grouped_product": (
        lambda x, matrices, groups: GroupedProduct()(x, matrices, groups)[0],
        lambda x, matrices, groups: (x[:, None] @ matrices[groups])[:, 0],
        lambda: [torch.randn(4, 2), torch.randn(3, 2, 3), torch.tensor([2, 0, 2, 2])],
    ),
}
