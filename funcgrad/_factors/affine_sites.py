"""Sites where a parameter scales or shifts a tensor: by itself, or as part of a normalisation."""

import functools

import torch
from torch import Tensor

from funcgrad._factors import factors, views
from funcgrad._factors.group_norm import fused_group_norm
from funcgrad._factors.sites import RuleResult, SiteRules, Sites, is_plain, twin_or
from funcgrad._rules import scope
from funcgrad._rules.normalisation import affine
from funcgrad._rules.operands import is_constant
from funcgrad._rules.registry import built_in
from funcgrad._rules.scope import TorchFunction
from funcgrad._trees.tree import PyTree


def _elementwise(
    sites: Sites, func: TorchFunction, input: Tensor, other: Tensor, *more: object, **options: object
) -> RuleResult:
    """A scale or a shift: a parameter that is broadcast over the other operand. Either may be a Python number."""
    if id(input) not in sites.views and id(other) not in sites.views:
        return NotImplemented
    is_product = func in views.PRODUCTS
    for weight, x in ((other, input), (input, other)):
        view = sites.vector(weight)
        if view is None or more or options or not is_plain(x) or not sites.is_worth_keeping(x.numel(), weight):
            continue
        if (trailing := _axes_after(weight.shape, x.shape)) is not None:
            output = built_in(func, *((x, view.twin()) if weight is other else (view.twin(), x)))
            make = functools.partial(factors.Affine, trailing=trailing)
            return sites.record(output, (view, x if is_product else None, make))
    for weight, scale in ((input, other), (other, input)):
        if is_product and id(weight) in sites.views and not (more or options) and _is_constant_number(scale):
            return sites.follow(func, weight, scale)
    return NotImplemented


def _axes_after(weight: torch.Size, x: torch.Size) -> int | None:
    """How many axes of x follow those that the weight covers. None unless it covers adjacent ones, and not all."""
    sizes = list(weight)
    while sizes and sizes[0] == 1:
        del sizes[0]
    trailing = 0
    while sizes and sizes[-1] == 1:
        del sizes[-1]
        trailing += 1
    end = len(x) - trailing
    is_covered = len(weight) <= len(x) and len(sizes) < len(x) and list(x[end - len(sizes) : end]) == sizes
    return trailing if is_covered else None


def _is_constant_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return not (value.ndim or value.is_complex()) and is_constant(value)
    return isinstance(value, int | float)


def _quotient(sites: Sites, func: TorchFunction, input: Tensor, other: Tensor | float, **options: object) -> RuleResult:
    """A weight over a constant, as in the NTK parametrisation, is still that weight."""
    if id(input) not in sites.views or options or not _is_constant_number(other) or (other == 0) is True:
        return NotImplemented
    return sites.follow(func, input, other)


def _group_norm(sites: Sites, norm: TorchFunction, /, *args: PyTree, **kwargs: object) -> RuleResult:
    if sites.is_lean and scope.first_order_only() and len(args) >= 4 and not kwargs and sites.is_own_pass():
        result = fused_group_norm(*args)
        if result is not NotImplemented:
            return result
    return _normalisation(sites, norm, *args, **kwargs)


def _normalisation(sites: Sites, norm: TorchFunction, /, *args: PyTree, **kwargs: object) -> RuleResult:
    # The position of the weight among the arguments. The bias follows, except in RMS normalisation.
    position = 1 if norm in (torch.batch_norm, torch.instance_norm) else 2
    count = 1 if norm is torch.rms_norm else 2
    if len(args) < position + count:
        return NotImplemented
    input = args[0]
    weight = args[position]
    bias = args[position + 1] if count == 2 else None
    view, bias_view = sites.vector(weight), sites.vector(bias)
    if (view is None and bias_view is None) or not is_plain(input):
        return NotImplemented
    per_channel = norm not in (torch.layer_norm, torch.rms_norm)
    shape = input.shape[1:2] if per_channel else tuple(args[1])
    given = [t for t in (weight, bias) if t is not None]
    if any(t.shape != shape for t in given) or not sites.is_worth_keeping(input.numel(), given[0]):
        return NotImplemented
    normalised = built_in(norm, *args[:position], *[None] * count, *args[position + count :], **kwargs)
    trailing = normalised.ndim - 2 if per_channel else 0
    make = functools.partial(factors.Affine, trailing=trailing)
    output = affine(normalised, twin_or(view, weight), twin_or(bias_view, bias), trailing)
    return sites.record(output, (view, normalised, make), (bias_view, None, make))


RULES: SiteRules = {
    _elementwise: [*views.PRODUCTS, torch.add, Tensor.add],
    _quotient: views.QUOTIENTS,
    _group_norm: [torch.group_norm],
    _normalisation: [torch.layer_norm, torch.rms_norm, torch.batch_norm, torch.instance_norm],
}
