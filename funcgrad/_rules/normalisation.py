"""Normalisation layers beyond first order.

Their stock backward treats the saved mean and variance as constants, so third derivatives and `jvp(jvp)` are silently
wrong, and `group_norm` has no forward mode for channels-last inputs. All of them are written here on one primitive.
"""

from typing import Any

import torch
from torch import Tensor

from funcgrad._errors import TransformError
from funcgrad._primitives.normalise import Normalise
from funcgrad._rules import scope
from funcgrad._rules.registry import built_in, rule
from funcgrad._torch import calls, levels


def affine(normalised: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    """Scale and shift. `trailing` axes follow those that the weight covers."""
    weight, bias = (t if t is None or not trailing else t.view(-1, *[1] * trailing) for t in (weight, bias))
    scaled = normalised if weight is None else normalised * weight
    if bias is not None:
        # In place spares an allocation, but only a first-order call is sure that the bias is not vmapped.
        scaled = (
            scaled.add_(bias)
            if weight is not None and scope.first_order_only() and not levels.is_batched(bias)
            else scaled + bias
        )
    return scaled.to(normalised.dtype)


def _normalised(x: Tensor, kept: tuple[int, ...], eps: float) -> Tensor:
    """Normalise each of the parts that x has when reshaped to `(*kept, -1)`."""
    return Normalise(eps)(x.reshape(*kept, -1)).view(x.shape)


def _leave_stock(input: Tensor, shape: Any, *per_feature: Tensor | None) -> bool:
    """Stock torch is right at first order, and words the errors for shapes that do not fit."""
    fits = all(t is None or t.shape == tuple(shape) for t in per_feature)
    return scope.first_order_only() or not fits or input.is_nested or input.numel() == 0


@rule(torch.layer_norm)
def _layer_norm(
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    kept = input.ndim - len(normalized_shape)
    if _leave_stock(input, normalized_shape, weight, bias) or input.shape[kept:] != tuple(normalized_shape):
        return NotImplemented
    return affine(_normalised(input, input.shape[:kept], eps), weight, bias)


@rule(torch.group_norm)
def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:
    if _leave_stock(input, input.shape[1:2], weight, bias) or input.shape[1] % num_groups:
        return NotImplemented
    return affine(_normalised(input, (len(input), num_groups), eps), weight, bias, input.ndim - 2)


def _with_statistics(stock: Any, across_samples: bool) -> Any:
    def normalise(
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        from_input: bool,
        momentum: float,
        eps: float,
        cudnn_enabled: bool,
    ) -> Any:
        if from_input and running_mean is not None and scope.current().order and levels.is_batched(input):
            # vmap cannot update shared statistics, and a funcgrad call would throw the update away.
            return built_in(stock, input, weight, bias, None, None, True, momentum, eps, cudnn_enabled)
        if _leave_stock(input, input.shape[1:2], weight, bias, running_mean, running_var):
            return NotImplemented
        trailing = input.ndim - 2
        if not from_input:
            if running_mean is None or running_var is None:
                return NotImplemented
            scale = (running_var + eps).rsqrt()
            return affine(affine(input, scale, -running_mean * scale, trailing), weight, bias, trailing)
        if running_mean is not None:
            with torch.no_grad(), levels.forward_grad_enabled(False):
                stock(input.detach(), None, None, running_mean, running_var, True, momentum, eps, cudnn_enabled)
        if across_samples:
            normalised = _normalised(input.transpose(0, 1), input.shape[1:2], eps).transpose(0, 1).contiguous()
        else:
            normalised = _normalised(input, input.shape[:2], eps)
        return affine(normalised, weight, bias, trailing)

    return normalise


rule(torch.batch_norm)(_with_statistics(torch.batch_norm, across_samples=True))
rule(torch.instance_norm)(_with_statistics(torch.instance_norm, across_samples=False))


@rule(torch.rms_norm)
def _rms_norm(input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Any:
    """Accelerators fuse it in the same way; the CPU runs this formula anyway."""
    if input.device.type == "cpu" or _leave_stock(input, normalized_shape, weight):
        return NotImplemented
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    mean_square = wide.square().mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    scale = (mean_square + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return affine((wide * scale).to(input.dtype), weight, None)


@rule(torch.native_layer_norm, torch.native_batch_norm, torch.native_group_norm)
def _native(*args: Any, **kwargs: Any) -> Any:
    if scope.known_order() > 2 or "jvp" in levels.derivatives()[1:]:
        raise TransformError(
            "torch's native_*_norm functions have wrong derivatives at this order. Call layer_norm, batch_norm or "
            "group_norm from torch.nn.functional."
        )
    return NotImplemented


@rule(calls.weight_norm)
def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """Its fused kernel has a wrong double backward, and no vmap or forward-mode rule."""
    return v * (g / torch.norm_except_dim(v, 2, dim))
