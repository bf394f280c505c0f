"""Private parts of torch that only a family of rules needs."""

import functools

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from funcgrad._torch import levels
from funcgrad._torch.probe import optional, required

# A torch that lacks one of these cannot call it either.
prepare_functional_inputs = optional("torch.autograd.functional._grad_preprocess")
differentiating_transforms = [
    function
    for name in ("grad_and_value_impl", "_vjp_with_argnums", "_jvp_with_argnums")
    if (function := optional(f"torch._functorch.eager_transforms:{name}"))
]
"""Each transform of `torch.func` that takes a derivative goes through one of these."""
grouped_mm = optional("torch._grouped_mm")
average_pool_2d = optional("torch._C._nn.avg_pool2d")

_is_batched = required("torch._C._functorch.is_batchedtensor")
_pop_level = required("torch._C._functorch.pop_dynamic_layer_stack")
_push_level = required("torch._C._functorch.push_dynamic_layer_stack")
_interpreters = required("torch._functorch.pyfunctorch.retrieve_all_functorch_interpreters")
_has_kernel = required("torch._C._dispatch_has_kernel_for_dispatch_key")
_backend_key = required("torch._C._dispatch_key_for_device")


def has_tangent(tensor: Tensor) -> bool:
    """Whether the tensor has a tangent at any level. Being wrapped does not imply one: every result is wrapped."""
    if not (levels.is_wrapped(tensor) or levels.in_plain_forward_mode()):
        return False
    popped = []
    try:
        with levels.forward_grad_enabled(True):
            for layer in levels.layers(tensor):
                if _is_batched(layer):
                    continue
                # A level shows its tangents only while it is the innermost.
                while levels.depth() > max(levels.level_of(layer), 0):
                    popped.append(_pop_level())
                if unpack_dual(layer).tangent is not None:
                    return True
        return False
    finally:
        for level in reversed(popped):
            _push_level(level)


def vmap_randomness() -> set[str]:
    """The values of `randomness` that the active vmaps have."""
    return {level.randomness() for level in _interpreters() if level.key().name == "Vmap"}


@functools.cache
def is_on_autocast_list(operator: str, device_type: str) -> bool:
    """Whether autocast changes the dtypes of this aten operator, such as "layer_norm", on this kind of device."""
    return bool(_has_kernel(f"aten::{operator}", f"Autocast{_backend_key(device_type)}"))


def has_fused_settings(layer: torch.nn.TransformerEncoderLayer) -> bool:
    """Whether the layer's settings allow torch to run it as one inference kernel."""
    attention = layer.self_attn
    return (
        not layer.training
        and attention.batch_first
        and attention.in_proj_bias is not None
        and attention._qkv_same_embed_dim
        and attention.num_heads % 2 == 0
        and bool(layer.activation_relu_or_gelu)
        and layer.norm1.eps == layer.norm2.eps
        and not any(module._forward_hooks or module._forward_pre_hooks for module in layer.modules())
    )
