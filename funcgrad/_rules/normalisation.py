"""Normalisation layers.

Their stock backward treats the saved mean and variance as constants, so third derivatives and `jvp(jvp)` are silently
wrong, and `group_norm` has no forward mode for channels-last inputs. All of them are written here on one primitive.
At first order the stock kernels run, wherever they are right.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from funcgrad._errors import TransformError
from funcgrad._primitives.normalise import Normalise
from funcgrad._rules import scope
from funcgrad._rules.autocast import autocast_as
from funcgrad._rules.operands import Result, count_temporaries, tangent_is_differentiated
from funcgrad._rules.registry import built_in, rule
from funcgrad._runtime.devices import wide_dtype
from funcgrad._torch import calls, levels


def affine(normalised: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    """Scale and shift. `trailing` axes follow those that the weight covers."""
    result = normalised
    if weight is not None:
        result = result * _before_axes(weight, trailing)
    if bias is not None:
        # In place saves an allocation, but only a first-order call is sure that the bias is not vmapped.
        if weight is not None and scope.first_order_only() and not levels.is_batched(bias):
            result = result.add_(_before_axes(bias, trailing))
        else:
            result = result + _before_axes(bias, trailing)
    return result if result.dtype == normalised.dtype else result.to(normalised.dtype)


def _before_axes(vector: Tensor, count: int) -> Tensor:
    return vector.view(-1, *[1] * count) if count else vector


def _normalised(x: Tensor, kept: Sequence[int], eps: float) -> Tensor:
    """Normalise each of the parts that x has when reshaped to `(*kept, -1)`."""
    count_temporaries(x)
    if x.shape[:-1] == kept:
        return Normalise(eps)(x)
    return Normalise(eps)(x.reshape(*kept, -1)).view(x.shape)


def _has_valid_shapes(input: Tensor, shape: Sequence[int], *per_feature: Tensor | None) -> bool:
    """If not, the call is left to stock torch, which raises its own error."""
    for tensor in per_feature:
        if tensor is not None and tensor.shape != tuple(shape):
            return False
    return not input.is_nested and input.numel() > 0


def _ends_in(input: Tensor, shape: Sequence[int]) -> bool:
    return len(shape) > 0 and input.shape[-len(shape) :] == tuple(shape)


@rule(torch.layer_norm)
@autocast_as("layer_norm")
def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Result:
    if scope.first_order_only() or not _has_valid_shapes(input, normalized_shape, weight, bias):
        return NotImplemented
    if not _ends_in(input, normalized_shape):
        return NotImplemented
    return affine(_normalised(input, input.shape[: -len(normalized_shape)], eps), weight, bias)


@rule(torch.group_norm)
@autocast_as("group_norm")
def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Result:
    is_contiguous = input.is_contiguous() and levels.physical(input).is_contiguous()
    if scope.first_order_only() and levels.is_batched(input) and not is_contiguous:
        # Its backward would ask for channels-last memory, which vmap cannot give, and allows no gaps between samples.
        input = input.clone(memory_format=torch.contiguous_format)
        return torch.group_norm(input, num_groups, weight, bias, eps, cudnn_enabled)
    if (
        scope.first_order_only()
        or not _has_valid_shapes(input, input.shape[1:2], weight, bias)
        or input.shape[1] % num_groups
    ):
        return NotImplemented
    return affine(_normalised(input, (len(input), num_groups), eps), weight, bias, input.ndim - 2)


def _is_stock_gradient_correct(stock: Callable[..., Tensor], input: Tensor) -> bool:
    """Whether the first derivative of batch normalisation's kernel, which instance normalisation shares, is right."""
    if levels.depth() and input.element_size() < 4:
        # Vmap and forward mode split it into parts that do not take float32 statistics beside a half-precision input.
        return False
    # With an axis of size one, the CPU's kernel can mistake the memory layout of the cotangent for that of the input.
    has_unit_axis = 1 in input.shape or stock is torch.instance_norm
    return not (input.is_cpu and input.ndim > 2 and has_unit_axis)


def _with_statistics(
    stock: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    from_input: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Result:
    if from_input and running_mean is not None and scope.current().order and levels.is_batched(input):
        # vmap cannot update shared statistics, and a funcgrad call would throw the update away.
        return built_in(stock, input, weight, bias, None, None, True, momentum, eps, cudnn_enabled)
    if scope.first_order_only() and _is_stock_gradient_correct(stock, input):
        return NotImplemented
    if input.ndim < 2 or not _has_valid_shapes(input, input.shape[1:2], weight, bias, running_mean, running_var):
        return NotImplemented
    trailing = input.ndim - 2
    if not from_input:
        if running_mean is None or running_var is None:
            return NotImplemented
        return _with_running_statistics(input, weight, bias, running_mean, running_var, eps)
    if running_mean is not None:
        # Only to update the statistics.
        with torch.no_grad(), levels.forward_grad_enabled(False):
            stock(input.detach(), None, None, running_mean, running_var, True, momentum, eps, cudnn_enabled)
    if stock is torch.batch_norm:
        normalised = _normalised(input.transpose(0, 1), input.shape[1:2], eps).transpose(0, 1).contiguous()
    else:
        normalised = _normalised(input, input.shape[:2], eps)
    return affine(normalised, weight, bias, trailing)


def _with_running_statistics(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    """One scale and one shift for each channel, worked out in full precision."""
    scale = (variance.to(wide_dtype(variance.dtype)) + eps).rsqrt()
    if weight is not None:
        scale = scale * weight
    shift = -mean * scale
    if bias is not None:
        shift = shift + bias
    trailing = input.ndim - 2
    scaled = built_in(torch.mul, input, _before_axes(scale, trailing))
    return (scaled + _before_axes(shift, trailing)).to(input.dtype)


for _stock in (torch.batch_norm, torch.instance_norm):
    rule(_stock)(autocast_as(_stock.__name__)(functools.partial(_with_statistics, _stock)))


@rule(torch.rms_norm)
@autocast_as("rms_norm")
def _rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Result:
    """Accelerators have a fused backward, with the same fault and no vmap rule. The CPU runs this formula anyway."""
    if input.is_cpu or scope.plain_first_order():
        return NotImplemented
    if not (_has_valid_shapes(input, normalized_shape, weight) and _ends_in(input, normalized_shape)):
        return NotImplemented
    wide = input.to(wide_dtype(input.dtype))
    if eps is None:
        eps = torch.finfo(wide.dtype).eps
    count_temporaries(wide, 2)
    mean_square = wide.square().mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    return affine(wide * (mean_square + eps).rsqrt(), weight, None).to(input.dtype)


@rule(torch.native_layer_norm, torch.native_batch_norm, torch.native_group_norm)
def _native(*args: object, **kwargs: object) -> Result:
    if scope.known_order() > 2 or "jvp" in levels.derivatives()[1:]:
        raise TransformError(
            "torch's native_*_norm functions have wrong derivatives at this order. Call layer_norm, batch_norm or "
            "group_norm from torch.nn.functional."
        )
    return NotImplemented


@rule(calls.weight_norm)
def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """Its fused kernel has a wrong double backward, and no vmap or forward-mode rule."""
    # As in torch, -1 stands for a norm over all axes.
    others = [axis for axis in range(v.ndim) if dim == -1 or axis != dim % v.ndim]
    if others and tangent_is_differentiated(v):
        return v * (g / built_in(torch.linalg.vector_norm, v, 2, others, True))
    return v * (g / torch.norm_except_dim(v, 2, dim))
