"""First-order attention by the device's own fused kernels. Each function returns None where they do not apply.

They are never used with dropout, since no other implementation could reproduce their masks for a second derivative.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._primitives.attention_blocks import BlockAttention, fold
from funcgrad._primitives.kernel import Tensors
from funcgrad._torch import kernels


def forward(settings: BlockAttention, inputs: Tensors) -> tuple[Tensor, Tensor | None] | None:
    """The output and the log-sum-exp."""
    if (operands := _operands(settings, inputs)) is None:
        return None
    rows = inputs[0].shape[:-1]
    if kernel := _kernel(operands):
        output, log_sum_exp = kernel.forward(operands)
        return _from_4d(output, (*rows, output.shape[-1])), _from_4d(log_sum_exp, rows)
    if _has_only_public_kernel(operands):
        return _from_4d(_public_attention(operands, operands[:3]), (*rows, -1)), None
    return None


def pullback(
    settings: BlockAttention, inputs: Tensors, cache: Tensors, cotangent: Tensor, wanted: Sequence[bool]
) -> Tensors | None:
    """The wanted gradients among those of query, key and value."""
    output, log_sum_exp = cache
    if (operands := _operands(settings, inputs)) is None or _has_saturated_row(inputs[3], log_sum_exp):
        return None
    lead = output.shape[:-2]
    cotangent = _to_4d(cotangent, lead)
    if log_sum_exp is not None and (kernel := _kernel(operands)):
        grads = kernel.backward(operands, cotangent, _to_4d(output, lead), fold(log_sum_exp, lead, 3))
    elif _has_only_public_kernel(operands):
        with torch.enable_grad():
            leaves = [t.detach().requires_grad_() for t in operands[:3]]
            grads = torch.autograd.grad(_public_attention(operands, leaves), leaves, cotangent)
    else:
        return None
    return [_from_4d(grad, t.shape) for grad, t, want in zip(grads, inputs, wanted) if want]


def _operands(settings: BlockAttention, inputs: Tensors) -> kernels.Operands | None:
    query, key, value, mask = inputs[:4]
    if settings.dropout or query.shape[-1] != value.shape[-1] or query.device.type not in ("cpu", "cuda", "xpu"):
        return None
    # Fused kernels scale after they have masked with minus infinity, and after they have found the largest score.
    if not settings.scale >= torch.finfo(torch.float32).tiny:
        return None
    # An additive mask may saturate a row (see `_has_saturated_row`), and checking would synchronise the device.
    if mask is not None and mask.is_floating_point() and not (query.is_cpu and kernels.cpu_attention()):
        return None
    lead = query.shape[:-2]
    bias = None if mask is None else fold(settings.additive(mask, query.dtype), lead, 4)
    if bias is not None and bias.stride(-1) != 1:
        bias = bias.contiguous()
    query, key, value = [_to_4d(t, lead) for t in (query, key, value)]
    return kernels.Operands(query, key, value, bias, settings.causal, settings.scale)


def _to_4d(tensor: Tensor, lead: Sequence[int]) -> Tensor:
    """As `(batch, heads, rows, columns)`, which is all that fused kernels take. Vmapped axes join the batch."""
    tensor = fold(tensor, lead, 4)
    # CUDA's kernels load 16 bytes at a time.
    is_misaligned = tensor.is_cuda and math.gcd(tensor.storage_offset(), *tensor.stride()[:-1]) % 8
    if is_misaligned or tensor.stride(-1) != 1:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def _from_4d(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Forward mode cannot give a tangent to a Function's output that is a view, hence `detach`."""
    return (tensor if tensor.shape == shape else tensor.reshape(shape)).detach()


def _is_nvidia(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.version.hip is None


def _kernel(operands: kernels.Operands) -> kernels.FusedAttention | None:
    if operands.query.is_cpu:
        return kernels.cpu_attention()
    return kernels.cuda_attention(operands) if _is_nvidia(operands.query) else None


def _has_only_public_kernel(operands: kernels.Operands) -> bool:
    """As on AMD's and Intel's GPUs. It does not return the log-sum-exp, so backward repeats the forward pass."""
    if _is_nvidia(operands.query) or _kernel(operands):
        return False
    return operands.bias is None or not operands.causal


def _public_attention(operands: kernels.Operands, tensors: Tensors) -> Tensor:
    query, key, value = tensors
    return F.scaled_dot_product_attention(query, key, value, operands.bias, 0.0, operands.causal, scale=operands.scale)


def _has_saturated_row(mask: Tensor | None, log_sum_exp: Tensor | None) -> bool:
    """Whether a row is masked throughout by a huge finite number, such as `finfo.min`.

    Its log-sum-exp then rounds to that number, and the fused backward takes each weight to be 1, not 1 / S.
    """
    if mask is None or log_sum_exp is None or mask.dtype == torch.bool:
        return False
    return bool(log_sum_exp.min() * torch.finfo(log_sum_exp.dtype).eps < -1e-4)
