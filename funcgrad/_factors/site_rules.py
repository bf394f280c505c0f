"""Which torch calls are sites, and what their factors are.

Each rule takes the `Sites` of the pass and the call's arguments. It returns NotImplemented for a call that takes no
parameter in a way that it knows, and that parameter then gets a dense gradient.
"""

import functools
import math
from collections.abc import Callable, Sequence
from types import NotImplementedType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._factors import contractions, factors, views
from funcgrad._factors.group_norm import fused_group_norm
from funcgrad._factors.sites import Make, Sites
from funcgrad._factors.views import View
from funcgrad._rules import scope
from funcgrad._rules.normalisation import affine
from funcgrad._rules.operands import is_constant
from funcgrad._rules.registry import built_in
from funcgrad._runtime import autocast
from funcgrad._torch import calls

Result = Tensor | NotImplementedType
Sizes = int | Sequence[int]


def _twin(view: View | None, tensor: Tensor | None) -> Any:
    return tensor if view is None else view.twin()


def _is_plain(input: object) -> bool:
    return isinstance(input, Tensor) and input.layout == torch.strided and not (input.is_nested or input.is_complex())


def _is_worth_keeping(sites: Sites, factor_size: int, weight: Tensor) -> bool:
    """A checkpoint is there to save memory, so in one, factors larger than the gradients are multiplied at once."""
    return not (sites.in_replay and sites.is_lean) or factor_size < weight.numel()


def _record(sites: Sites, output: Tensor, *uses: tuple[View | None, Tensor | None, Make]) -> Tensor:
    return sites.record(output, *((view, input, _with_scale(view, make)) for view, input, make in uses))


def _with_scale(view: View | None, make: Make) -> Make:
    """A weight's scale goes into the input where it can, so that the weight and its bias keep one cotangent."""
    if view is None or (scale := view.scale) is None:
        return make

    def scaled(input: Tensor | None, cotangent: Tensor) -> factors.Factors:
        if input is not None and input.is_floating_point():
            return make(input * scale, cotangent)
        return make(input, cotangent * scale)

    return scaled


def _is_constant_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return not (value.ndim or value.is_complex()) and is_constant(value)
    return isinstance(value, int | float)


def _quotient(
    sites: Sites, func: Callable[..., Tensor], input: Tensor, other: Tensor | float, **options: object
) -> Result:
    """A weight over a constant, as in the NTK parametrisation, is still that weight."""
    if id(input) not in sites.views or options or not _is_constant_number(other) or (other == 0) is True:
        return NotImplemented
    return sites.follow(func, input, other)


def _vector(sites: Sites, tensor: Tensor | None) -> View | None:
    """A bias or a scale."""
    view = sites.view(tensor)
    return view if view is not None and view.is_whole else None


def _matrix(sites: Sites, view: View, rows: int, input_comes_first: bool) -> Make | None:
    """For a weight whose entries, in the parameter's order, are a matrix of this many rows."""
    if view.tensor.numel() == view.shape.numel() and view.shape[:1] == (rows,):
        return functools.partial(factors.Linear, transposed=input_comes_first)
    if sites.for_products:
        return None
    return functools.partial(factors.Submatrix, transposed=input_comes_first, start=view.start)


def _linear(sites: Sites, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Result:
    view, bias_view = sites.view(weight), _vector(sites, bias)
    if (view is None and bias_view is None) or not (_is_plain(input) and _is_plain(weight)) or weight.ndim != 2:
        return NotImplemented
    if bias is not None and bias.shape != weight.shape[:1]:
        return NotImplemented
    return _record_linear(sites, input, weight, view, bias, bias_view, is_out_by_in=True)


def _addmm(sites: Sites, input: Tensor, mat1: Tensor, mat2: Tensor, **options: object) -> Result:
    """Hugging Face's Conv1D."""
    view, bias_view = sites.view(mat2), _vector(sites, input)
    if (view is None and bias_view is None) or options or not (_is_plain(mat1) and _is_plain(mat2)):
        return NotImplemented
    if (mat1.ndim, mat2.ndim) != (2, 2) or input.shape != mat2.shape[1:]:
        return NotImplemented
    return _record_linear(sites, mat1, mat2, view, input, bias_view, is_out_by_in=False)


def _record_linear(
    sites: Sites,
    input: Tensor,
    weight: Tensor,
    view: View | None,
    bias: Tensor | None,
    bias_view: View | None,
    is_out_by_in: bool,
) -> Result:
    if not _is_worth_keeping(sites, math.prod(input.shape[:-1]) * sum(weight.shape), weight):
        return NotImplemented
    make = None
    if view is not None:
        make = _matrix(sites, view, weight.shape[view.is_transposed], is_out_by_in == view.is_transposed)
    if make is None and bias_view is None:
        return NotImplemented
    used = weight if make is None else _twin(view, weight)
    used = used if is_out_by_in else used.mT
    input = autocast.cast_for_matmul(input)
    output = built_in(F.linear, input, used, _twin(bias_view, bias))
    of_weight = [] if make is None else [(view, input, make)]
    return _record(sites, output, *of_weight, (bias_view, None, factors.Affine))


def _matmul(sites: Sites, func: Callable[..., Tensor], input: Tensor, other: Tensor, **options: object) -> Result:
    left, right = sites.view(input), sites.view(other)
    if (left is None and right is None) or options or not (_is_plain(input) and _is_plain(other)):
        return NotImplemented
    if right is not None and other.ndim == 2 and (input.ndim == 2 or (input.ndim and func not in _MM)):
        return _record_linear(sites, input, other, right, None, None, is_out_by_in=False)
    if left is not None and input.ndim == 2 and other.ndim:
        equation = "oi,i->o" if other.ndim == 1 else "oi,...ij->...oj"
        return _contraction(sites, equation, [input, other], functools.partial(built_in, func))
    return NotImplemented


def _einsum(sites: Sites, equation: object, *operands: Any) -> Result:
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    if not (isinstance(equation, str) and len(operands) == 2 and any(map(sites.view, operands))):
        return NotImplemented
    return _contraction(sites, equation, operands, functools.partial(built_in, torch.einsum, equation))


def _tensordot(sites: Sites, a: Tensor, b: Tensor, dims: object = 2, out: Tensor | None = None) -> Result:
    if out is not None or not (sites.view(a) or sites.view(b)):
        return NotImplemented
    if (equation := contractions.tensordot_equation(a.ndim, b.ndim, dims)) is None:
        return NotImplemented
    return _contraction(sites, equation, [a, b], lambda a, b: built_in(torch.tensordot, a, b, dims))


def _contraction(sites: Sites, equation: str, operands: Sequence[Tensor], compute: Callable[..., Tensor]) -> Result:
    """A product of two tensors, if it applies one of them as a matrix to the rows of the other."""
    for at in (1, 0):
        weight = operands[at]
        input = operands[1 - at]
        view = sites.view(operands[at])
        if view is None or not _is_plain(input) or (view.is_transposed and weight.ndim != 2):
            continue
        product = contractions.as_matrix_product(equation, [t.shape for t in operands], at, view.is_transposed)
        if product is None or (make := _matrix(sites, view, product.matrix[0], product.input_comes_first)) is None:
            continue
        if _is_worth_keeping(sites, product.rows * sum(product.matrix), weight):
            input = autocast.cast_for_matmul(input)
            output = compute(*(view.twin() if i == at else input for i in range(2)))
            return _record(sites, output, (view, input, functools.partial(product.factors, make)))
    return NotImplemented


def _grouped_mm(
    sites: Sites, input: Tensor, mat2: Tensor, offs: Tensor | None = None, *more: object, **named: object
) -> Result:
    """The experts of a mixture. The rows of the input come sorted by expert, and `offs` has the end of each run."""
    view = sites.view(mat2)
    if view is None or sites.for_products or offs is None or any(o is not None for o in (*more, *named.values())):
        return NotImplemented
    stack = mat2.mT if view.is_transposed else mat2
    if not (_is_plain(input) and input.ndim == 2 and stack.ndim == 3 and stack.shape == view.shape):
        return NotImplemented
    if len(stack) > factors.Experts.BASE**2 or not _is_worth_keeping(sites, len(input) * sum(stack.shape[1:]), stack):
        return NotImplemented
    ends = offs.clone()

    def make(x: Tensor, cotangent: Tensor) -> factors.Experts:
        numbers = (torch.arange(len(x), device=x.device)[:, None] >= ends).sum(1)
        # Rows beyond the last offset belong to no expert, and may hold anything.
        is_beyond = (numbers == len(stack))[:, None]
        x = factors.Experts.numbered(x.masked_fill(is_beyond, 0), numbers.clamp(max=len(stack) - 1))
        return factors.Experts(x, cotangent.masked_fill(is_beyond, 0), transposed=not view.is_transposed)

    output = built_in(calls.grouped_mm, input, view.twin(), offs)
    return _record(sites, output, (view, input, make))


def _elementwise(
    sites: Sites,
    func: Callable[..., Tensor],
    is_product: bool,
    input: Any,
    other: Any,
    *more: object,
    **options: object,
) -> Result:
    """A scale or a shift: a parameter that is broadcast over the other operand."""
    if id(input) not in sites.views and id(other) not in sites.views:
        return NotImplemented
    for weight, x in ((other, input), (input, other)):
        view = _vector(sites, weight)
        if view is None or more or options or not _is_plain(x) or not _is_worth_keeping(sites, x.numel(), weight):
            continue
        if (trailing := _axes_after(weight.shape, x.shape)) is not None:
            output = built_in(func, *((x, view.twin()) if weight is other else (view.twin(), x)))
            make = functools.partial(factors.Affine, trailing=trailing)
            return _record(sites, output, (view, x if is_product else None, make))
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


def _embedding(
    sites: Sites,
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Result:
    view = sites.view(weight)
    if view is None or scale_grad_by_freq or not (view.is_like_parameter and _is_plain(indices)):
        return NotImplemented
    output = built_in(torch.embedding, view.twin(), indices, padding_idx)
    return _record(sites, output, (view, indices, functools.partial(factors.Embedding, padding_idx=padding_idx)))


def _each(value: Sizes, count: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    return values * count if len(values) == 1 else values


def _convolution(
    sites: Sites,
    conv: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Result:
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
    return _record_convolution(
        sites, conv, input, weight, bias, options, lambda x, g: factors.Convolution(x, g, *geometry)
    )


def _transposed_convolution(
    sites: Sites,
    conv: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Result:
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
    conv: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    options: tuple[object, ...],
    make: Make,
) -> Result:
    view = sites.view(weight)
    bias_view = _vector(sites, bias)
    space = weight.ndim - 2
    if view is not None and not view.is_like_parameter:
        view = None
    if (view is None and bias_view is None) or not _is_plain(input):
        return NotImplemented
    if not _is_worth_keeping(sites, 2 * input.numel(), weight):
        return NotImplemented
    has_batch_axis = input.ndim == weight.ndim
    input = autocast.cast_for_matmul(input if has_batch_axis else input[None])
    output = built_in(conv, input, _twin(view, weight), _twin(bias_view, bias), *options)
    shift = functools.partial(factors.Affine, trailing=space)
    output = _record(sites, output, (view, input, make), (bias_view, None, shift))
    return output if has_batch_axis else output[0]


def _group_norm(sites: Sites, *args: Any, **kwargs: Any) -> Result:
    if sites.is_lean and scope.first_order_only() and len(args) >= 4 and not kwargs and sites.is_own_pass():
        result = fused_group_norm(*args)
        if result is not NotImplemented:
            return result
    return _normalisation(sites, torch.group_norm, 2, True, *args, **kwargs)


def _normalisation(
    sites: Sites, norm: Callable[..., Tensor], position: int, per_channel: bool, /, *args: Any, **kwargs: Any
) -> Result:
    """`position` is that of the weight among the arguments. The bias follows, except in RMS normalisation."""
    count = 1 if norm is torch.rms_norm else 2
    if len(args) < position + count:
        return NotImplemented
    input, (weight, bias) = args[0], (*args[position : position + count], None)[:2]
    view, bias_view = _vector(sites, weight), _vector(sites, bias)
    if (view is None and bias_view is None) or not _is_plain(input):
        return NotImplemented
    shape = input.shape[1:2] if per_channel else tuple(args[1])
    given = [t for t in (weight, bias) if t is not None]
    if any(t.shape != shape for t in given) or not _is_worth_keeping(sites, input.numel(), given[0]):
        return NotImplemented
    normalised = built_in(norm, *args[:position], *[None] * count, *args[position + count :], **kwargs)
    trailing = normalised.ndim - 2 if per_channel else 0
    make = functools.partial(factors.Affine, trailing=trailing)
    output = affine(normalised, _twin(view, weight), _twin(bias_view, bias), trailing)
    return _record(sites, output, (view, normalised, make), (bias_view, None, make))


_MM = (torch.mm, Tensor.mm)
_RULES: dict[Any, tuple[Callable[..., Result], tuple[object, ...]]] = {
    F.linear: (_linear, ()),
    torch.addmm: (_addmm, ()),
    Tensor.addmm: (_addmm, ()),
    torch.einsum: (_einsum, ()),
    torch.tensordot: (_tensordot, ()),
    calls.grouped_mm: (_grouped_mm, ()),
    torch.embedding: (_embedding, ()),
    torch.layer_norm: (_normalisation, (torch.layer_norm, 2, False)),
    torch.rms_norm: (_normalisation, (torch.rms_norm, 2, False)),
    torch.group_norm: (_group_norm, ()),
    torch.batch_norm: (_normalisation, (torch.batch_norm, 1, True)),
    torch.instance_norm: (_normalisation, (torch.instance_norm, 1, True)),
    **{func: (_matmul, (func,)) for func in (torch.matmul, Tensor.matmul, Tensor.__matmul__, *_MM)},
    **{func: (_elementwise, (func, True)) for func in views.PRODUCTS},
    **{func: (_quotient, (func,)) for func in views.QUOTIENTS},
    **{func: (_elementwise, (func, False)) for func in (torch.add, Tensor.add)},
    **{conv: (_convolution, (conv,)) for conv in (F.conv1d, F.conv2d, F.conv3d)},
    **{
        conv: (_transposed_convolution, (conv,))
        for conv in (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
    },
}
"""For each function, its rule and the arguments that the rule takes before those of the call."""


def rules_of(sites: Sites) -> dict[scope.TorchFunction, scope.Rule]:
    """The rules that fill these sites."""
    own = {func: functools.partial(rule, sites, *fixed) for func, (rule, fixed) in _RULES.items()}
    return sites.rules() | own
