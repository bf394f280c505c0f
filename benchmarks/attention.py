"""Attention's derivatives by the Triton kernels, by the blocks and by math attention, and flex_attention's."""

import math

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import funcgrad
from benchmarks import machine
from benchmarks.measure import Job, NotApplicable


def heads(dtype, features):
    """Query, key, value and a cotangent, then a tangent for each. The CPU gets fewer, in float32."""

    def make():
        if machine.device.type == "cuda":
            return tuple(torch.randn(4, 768 // features, 2048, features, device="cuda").to(dtype) for _ in range(8))
        if dtype != torch.float32:
            raise NotApplicable("it is for a GPU")
        return tuple(torch.randn(1, 2, 2048, features) for _ in range(8))

    return make


def causal(attention):
    return lambda q, k, v: attention(q, k, v, is_causal=True)


def backward(attention):
    def prepare(tensors):
        leaves = [t.detach().requires_grad_() for t in tensors[:3]]
        return lambda: torch.autograd.grad(causal(attention)(*leaves), leaves, tensors[3])

    return prepare


def tangent(attention):
    return lambda tensors: lambda: torch.func.jvp(causal(attention), tensors[:3], tensors[4:7])[1]


def curvature(attention):
    def gradient(q, k, v, cotangent):
        return torch.func.vjp(causal(attention), q, k, v)[1](cotangent, create_graph=False)

    return lambda tensors: lambda: torch.func.jvp(gradient, tensors[:4], tensors[4:])[1]


def by_math(prepare):
    return lambda problem: sdpa_kernel(SDPBackend.MATH)(prepare(problem))


def by_blocks(prepare):
    def prepare_without_triton(problem):
        if machine.device.type != "cuda":
            raise NotApplicable
        call = prepare(problem)

        def without_triton():
            with funcgrad.use_triton(False):
                return call()

        return without_triton

    return prepare_without_triton


def job(derivative, dtype, features):
    contenders = {
        "stock backward": backward(F.scaled_dot_product_attention),
        "funcgrad": derivative(funcgrad.attention),
        "funcgrad, blocks": by_blocks(derivative(funcgrad.attention)),
        "math attention": by_math(derivative(F.scaled_dot_product_attention)),
    }
    shrink = lambda tensors: tuple(t[..., :128, :] for t in tensors)
    return Job(heads(dtype, features), contenders, shrink, tolerance=1e-4 if dtype == torch.float32 else 2e-2)


JOBS = {
    f"attention/{derivative.__name__}/{str(dtype).removeprefix('torch.')}/{features}": job(derivative, dtype, features)
    for derivative in (tangent, curvature)
    for dtype, features in [(torch.bfloat16, 64), (torch.bfloat16, 128), (torch.float32, 64)]
}


def product(attend):
    """`hvp` in query, key and value. `attend(length, device)` gives the attention."""

    def prepare(tensors):
        attention = attend(tensors[0].shape[2], tensors[0].device)
        return lambda: funcgrad.hvp(lambda qkv: attention(*qkv).square().sum(), tensors[:3], tensors[3:])

    return prepare


def flex(mask_mod, score_mod=None):
    def attend(length, device):
        mask = create_block_mask(mask_mod, None, None, length, length, device)
        return lambda q, k, v: flex_attention(q, k, v, score_mod, mask)

    return attend


def in_window(b, h, i, j):
    return (i >= j) & (i - j < 256)


def soft_cap(score, b, h, i, j):
    return 20 * torch.tanh(score / 20)


JOBS["attention/window"] = Job(
    lambda: tuple(torch.randn(1, 4, 4096, 64) for _ in range(6)),
    {
        "funcgrad, causal": product(lambda *_: causal(F.scaled_dot_product_attention)),
        "funcgrad, causal flex_attention": product(flex(lambda b, h, i, j: i >= j)),
        "funcgrad, window of 256": product(flex(in_window)),
        "funcgrad, window of 256 and soft cap": product(flex(in_window, soft_cap)),
    },
    lambda tensors: tuple(t[..., :128, :] for t in tensors),
    tolerance=math.inf,  # They are different functions.
)
