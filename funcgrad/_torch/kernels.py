"""Fused kernels that have no public entry, each with a slower public route."""

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._torch.probe import optional

_flash = optional("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu")
_flash_backward = optional("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu_backward")
_softmax_backward = optional("torch._softmax_backward_data")
_unsafe_view = optional("torch:ops.aten._unsafe_view.default")


def has_cpu_attention(query: Tensor) -> bool:
    """Whether `fused_attention` will call the CPU kernel directly."""
    return bool(_flash and _flash_backward) and query.device.type == "cpu"


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor | None]:
    """Attention on `(batch, heads, length, features)`, and its log-sum-exp where the kernel gives that out."""
    if has_cpu_attention(query):
        return tuple(_flash(query, key, value, 0.0, causal, attn_mask=bias, scale=scale))
    return F.scaled_dot_product_attention(query, key, value, bias, is_causal=causal, scale=scale), None


def fused_attention_backward(
    cotangent: Tensor,
    primals: tuple[Tensor, Tensor, Tensor],
    bias: Tensor | None,
    causal: bool,
    scale: float,
    results: tuple[Tensor, Tensor | None],
) -> tuple[Tensor, ...]:
    """Gradients of query, key and value, given the `results` of `fused_attention`."""
    if results[1] is not None and has_cpu_attention(cotangent):
        return tuple(_flash_backward(cotangent, *primals, *results, 0.0, causal, attn_mask=bias, scale=scale))
    with torch.enable_grad():
        query, key, value = (t.detach().requires_grad_() for t in primals)
        output = F.scaled_dot_product_attention(query, key, value, bias, is_causal=causal, scale=scale)
        return torch.autograd.grad(output, (query, key, value), cotangent)


def softmax_derivative(tangent: Tensor, softmax: Tensor) -> Tensor:
    """Apply the (symmetric) Jacobian of a softmax over the last axis."""
    if _softmax_backward:
        return _softmax_backward(tangent, softmax, -1, softmax.dtype)
    return softmax * (tangent - (softmax * tangent).sum(-1, keepdim=True))


def alias(tensor: Tensor) -> Tensor:
    """The same values under a new autograd node that is not a view, so in-place writes leave the old node in use."""
    return _unsafe_view(tensor, tensor.shape) if _unsafe_view else tensor.clone()
