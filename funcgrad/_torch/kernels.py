"""Fused kernels that have no public API. Callers have a slower fallback for a torch that lacks one."""

import math
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._torch.probe import optional

_flash = optional("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu")
_flash_backward = optional("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu_backward")
_cuda_flash = optional("torch:ops.aten._scaled_dot_product_flash_attention")
_cuda_flash_backward = optional("torch:ops.aten._scaled_dot_product_flash_attention_backward")
_efficient = optional("torch:ops.aten._scaled_dot_product_efficient_attention")
_efficient_backward = optional("torch:ops.aten._scaled_dot_product_efficient_attention_backward")
_softmax_backward = optional("torch._softmax_backward_data")
_unsafe_view = optional("torch:ops.aten._unsafe_view.default")
_count_dispatch_modes = optional("torch._C._len_torch_dispatch_stack")
_is_excluded = optional("torch._C._dispatch_tls_is_dispatch_key_excluded")
_python_key = optional("torch._C:DispatchKey.Python")

_LONGEST_GRID_AXIS = 65535


class Operands(NamedTuple):
    """The inputs of a fused attention kernel. Tensors are `(batch, heads, length, features)`, and `bias` broadcasts."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    causal: bool
    scale: float


class FusedAttention(Protocol):
    def forward(self, operands: Operands) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp `(batch, heads, length)`."""

    def backward(
        self, operands: Operands, cotangent: Tensor, output: Tensor, log_sum_exp: Tensor
    ) -> tuple[Tensor, ...]:
        """The gradients of query, key and value."""


class CpuFlash:
    def forward(self, operands: Operands) -> tuple[Tensor, Tensor]:
        query, key, value, bias, causal, scale = operands
        return _flash(query, key, value, 0.0, causal, attn_mask=bias, scale=scale)

    def backward(
        self, operands: Operands, cotangent: Tensor, output: Tensor, log_sum_exp: Tensor
    ) -> tuple[Tensor, ...]:
        query, key, value, bias, causal, scale = operands
        return _flash_backward(
            cotangent, query, key, value, output, log_sum_exp, 0.0, causal, attn_mask=bias, scale=scale
        )


class CudaFlash:
    def forward(self, operands: Operands) -> tuple[Tensor, Tensor]:
        query, key, value, _, causal, scale = operands
        return _cuda_flash(query, key, value, 0.0, causal, scale=scale)[:2]

    def backward(
        self, operands: Operands, cotangent: Tensor, output: Tensor, log_sum_exp: Tensor
    ) -> tuple[Tensor, ...]:
        query, key, value, _, causal, scale = operands
        lengths = None, None, query.shape[2], key.shape[2]
        seed = query.new_empty(2, dtype=torch.uint64)  # Read only for dropout.
        results = output, log_sum_exp.contiguous()
        return _cuda_flash_backward(
            cotangent, query, key, value, *results, *lengths, 0.0, causal, seed, seed, scale=scale
        )


class CudaEfficient:
    def forward(self, operands: Operands) -> tuple[Tensor, Tensor]:
        query, key, value, _, causal, scale = operands
        output, log_sum_exp = _efficient(query, key, value, self.bias(operands), True, 0.0, causal, scale=scale)[:2]
        return output, log_sum_exp[..., : query.shape[2]]

    def backward(
        self, operands: Operands, cotangent: Tensor, output: Tensor, log_sum_exp: Tensor
    ) -> tuple[Tensor, ...]:
        query, key, value, _, causal, scale = operands
        # The kernel reads these as its own forward lays them out, whichever implementation made them.
        output = output.transpose(1, 2).contiguous().transpose(1, 2)
        log_sum_exp = F.pad(log_sum_exp, (0, -query.shape[2] % 32), value=math.inf).contiguous()
        seed = torch.empty((), dtype=torch.int64, device="cpu")  # Read only for dropout.
        inputs = query, key, value, self.bias(operands)
        wanted = [True, True, True, False]
        return _efficient_backward(
            cotangent, *inputs, output, log_sum_exp, seed, seed, 0.0, wanted, causal, scale=scale
        )[:3]

    @staticmethod
    def bias(operands: Operands) -> Tensor | None:
        """The bias with all four axes at full size, and with rows aligned to a multiple of 16."""
        if (bias := operands.bias) is None:
            return None
        columns = operands.key.shape[2]
        bias = bias.expand(-1, -1, -1, columns)
        if columns % 16:
            bias = F.pad(bias, (0, -columns % 16))
        return bias.contiguous()[..., :columns].expand(*operands.query.shape[:3], columns)


def cpu_attention() -> FusedAttention | None:
    return CpuFlash() if _flash and _flash_backward else None


def cuda_attention(operands: Operands) -> FusedAttention | None:
    """The kernel that torch, and the user's `sdpa_kernel`, allow for a forward and a backward pass on an NVIDIA GPU."""
    query, key, value, bias, causal, _ = operands
    if max(query.shape[:2]) > _LONGEST_GRID_AXIS or query.shape[-1] % 8:
        return None
    # Some chips have a forward kernel for a head size and no backward one, which counts only if a gradient is needed.
    with torch.enable_grad():
        call = torch.backends.cuda.SDPAParams(query.detach().requires_grad_(), key, value, None, 0.0, causal, False)
        if bias is None and _cuda_flash and _cuda_flash_backward and torch.backends.cuda.can_use_flash_attention(call):
            return CudaFlash()
        if _efficient and _efficient_backward and torch.backends.cuda.can_use_efficient_attention(call):
            return CudaEfficient()
    return None


def is_traced() -> bool:
    """Whether anything intercepts the operators that run now: a tracer, a dispatch mode or the compiler."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    if not (_count_dispatch_modes and _is_excluded and _python_key):
        return True
    return _count_dispatch_modes() > 0 and not _is_excluded(_python_key)


def softmax_derivative(tangent: Tensor, softmax: Tensor) -> Tensor:
    """Apply the (symmetric) Jacobian of a softmax over the last axis."""
    if _softmax_backward:
        return _softmax_backward(tangent, softmax, -1, softmax.dtype)
    return softmax * (tangent - (softmax * tangent).sum(-1, keepdim=True))


def alias(tensor: Tensor) -> Tensor:
    """The same values under a new autograd node that is not a view, so in-place writes leave the old node in use."""
    return _unsafe_view(tensor, tensor.shape) if _unsafe_view else tensor.clone()
