"""Sites where a parameter is the kernel or the bias of a convolution."""

import functools
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from funcgrad._factors import factors
from funcgrad._factors.sites import MakeFactors, RuleResult, SiteRules, Sites, is_plain, twin_or
from funcgrad._rules.registry import built_in
from funcgrad._rules.scope import TorchFunction
from funcgrad._runtime import autocast

Sizes = int | Sequence[int]


def _each(value: Sizes, count: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    return values * count if len(values) == 1 else values


def _convolution(
    sites: Sites,
    conv: TorchFunction,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> RuleResult:
    if sites.view(weight) is None and sites.view(bias) is None:
        return NotImplemented
    space = weight.ndim - 2
    sides: Sizes = 0 if isinstance(padding, str) else padding
    if isinstance(padding, str) and padding not in ("valid", "same"):
        return NotImplemented
    if padding == "same":
        spans = [d * (k - 1) for d, k in zip(_each(dilation, space), weight.shape[2:])]
        if any(span % 2 for span in spans):
            return NotImplemented
        sides = [span // 2 for span in spans]
    geometry = _each(stride, space), _each(sides, space), _each(dilation, space), groups
    options = stride, padding, dilation, groups
    make = lambda x, g: factors.Convolution(x, g, *geometry)
    return _record_convolution(sites, conv, input, weight, bias, options, make)


def _transposed_convolution(
    sites: Sites,
    conv: TorchFunction,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> RuleResult:
    if sites.view(weight) is None and sites.view(bias) is None:
        return NotImplemented
    space = weight.ndim - 2
    # With a whole stride of extra output, the ordinary convolution would have more positions than the input has.
    if any(extra >= step for extra, step in zip(_each(output_padding, space), _each(stride, space))):
        return NotImplemented
    geometry = _each(stride, space), _each(padding, space), _each(dilation, space), groups
    options = stride, padding, output_padding, groups, dilation
    make = lambda x, g: factors.TransposedConvolution(x, g, *geometry)
    return _record_convolution(sites, conv, input, weight, bias, options, make)


def _record_convolution(
    sites: Sites,
    conv: TorchFunction,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    options: tuple[object, ...],
    make: MakeFactors,
) -> RuleResult:
    view = sites.view(weight)
    bias_view = sites.vector(bias)
    space = weight.ndim - 2
    if view is not None and not view.is_like_parameter:
        view = None
    if (view is None and bias_view is None) or not is_plain(input):
        return NotImplemented
    if not sites.is_worth_keeping(2 * input.numel(), weight):
        return NotImplemented
    has_batch_axis = input.ndim == weight.ndim
    input = autocast.cast_for_matmul(input if has_batch_axis else input[None])
    output = built_in(conv, input, twin_or(view, weight), twin_or(bias_view, bias), *options)
    shift = functools.partial(factors.Affine, trailing=space)
    output = sites.record(output, (view, input, make), (bias_view, None, shift))
    return output if has_batch_axis else output[0]


RULES: SiteRules = {
    _convolution: [F.conv1d, F.conv2d, F.conv3d],
    _transposed_convolution: [F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d],
}
