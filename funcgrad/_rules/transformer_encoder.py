"""The inference paths of `nn.TransformerEncoder` and its layer, which any mode switches off.

Plain torch takes them in eval mode where nothing requires grad, as in a frozen encoder under a trained head. They
compute another function than the ordinary path does, so they are written out here.
"""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from funcgrad._rules.operands import is_constant
from funcgrad._rules.registry import redirects, rule
from funcgrad._torch import calls, modules


@rule(calls.mask_is_left_aligned)
def _mask_is_left_aligned(source: Tensor, mask: Tensor) -> bool:
    """The encoder reads the padding mask to choose its nested path, which it never takes under a mode."""
    return False


def _is_inference(layer: nn.TransformerEncoderLayer, src: Tensor) -> bool:
    """The conditions that both paths share."""
    if layer.training or src.ndim != 3 or not torch.backends.mha.get_fastpath_enabled() or torch.is_autocast_enabled():
        return False
    if src.device.type in ("mps", "meta"):
        return False
    if not torch.is_grad_enabled():
        return True
    tensors = [src, layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias]
    for part in (layer.self_attn.out_proj, layer.norm1, layer.norm2, layer.linear1, layer.linear2):
        tensors += [part.weight, part.bias]
    # A tensor with a tangent counts as one that requires grad, so that both modes see one function.
    return all(tensor is None or (not tensor.requires_grad and is_constant(tensor)) for tensor in tensors)


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    return torch.where(mask, -torch.inf, 0.0).to(like.dtype)


@redirects(nn.TransformerEncoder.forward)
def _encoder(
    original: Callable[..., Tensor],
    /,
    self: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    """The nested path keeps as many leading tokens as are not padded, and gives zeros for the rest."""
    padding = src_key_padding_mask
    if padding is None or not getattr(self, "use_nested_tensor", False):
        return original(self, src, mask, padding, is_causal)
    # On this copy, torch does not read the values of the mask, which vmap could not follow.
    ordinary = copy.copy(self)
    ordinary.use_nested_tensor = False
    if mask is not None or not _is_inference(self.layers[0], src):
        return original(ordinary, src, mask, padding, is_causal)

    is_padded = padding != 0
    lengths = (~is_padded).sum(1, keepdim=True)
    is_cut = torch.arange(src.shape[1], device=src.device) >= lengths
    padding = _additive(padding, src)
    if getattr(self, "mask_check", True):
        # Torch takes the ordinary path unless all padding is at the end.
        is_nested = (is_cut == is_padded).all()
        is_cut = is_cut & is_nested
        padding = torch.where(is_nested, _additive(is_cut, src), padding)
    else:
        padding = _additive(is_cut, src)
    vars(ordinary)["norm"] = None
    output = original(ordinary, src, None, padding, is_causal).masked_fill(is_cut.unsqueeze(-1), 0)
    return output if self.norm is None else self.norm(output)


@redirects(nn.TransformerEncoderLayer.forward)
def _layer(
    original: Callable[..., Tensor],
    /,
    self: nn.TransformerEncoderLayer,
    src: Tensor,
    src_mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool = False,
) -> Tensor:
    if not (_is_inference(self, src) and modules.has_fused_settings(self)):
        return original(self, src, src_mask, src_key_padding_mask, is_causal)
    if src.is_nested:
        with calls.disable_torch_function():
            return original(self, src, src_mask, src_key_padding_mask, is_causal)
    return _fused_layer(self, src, src_mask, src_key_padding_mask)


def _fused_layer(layer: nn.TransformerEncoderLayer, x: Tensor, mask: Tensor | None, padding: Tensor | None) -> Tensor:
    """The kernel reads weights and calls no submodule. It takes any nonzero entry of a float mask to mean "hidden"."""
    attention = layer.self_attn
    activation = F.gelu if layer.activation_relu_or_gelu == 2 else F.relu
    hidden = torch.zeros(1, 1, dtype=torch.bool, device=x.device)
    if mask is not None:
        hidden = (mask if mask.ndim == 2 else mask.unflatten(0, (len(x), -1))) != 0
    if padding is not None:
        hidden = hidden | (padding != 0)[:, None, None]
    visible = None if mask is None and padding is None else ~hidden

    def attend(x: Tensor) -> Tensor:
        projected = F.linear(x, attention.in_proj_weight, attention.in_proj_bias)
        query, key, value = projected.unflatten(-1, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, visible)
        return F.linear(mixed.transpose(1, 2).flatten(2), attention.out_proj.weight, attention.out_proj.bias)

    def feed_forward(x: Tensor) -> Tensor:
        wide = activation(F.linear(x, layer.linear1.weight, layer.linear1.bias))
        return F.linear(wide, layer.linear2.weight, layer.linear2.bias)

    for block, norm in ((attend, layer.norm1), (feed_forward, layer.norm2)):
        settings = x.shape[-1:], norm.weight, norm.bias, norm.eps
        if layer.norm_first:
            x = x + block(F.layer_norm(x, *settings))
        else:
            x = F.layer_norm(x + block(x), *settings)
    return x
