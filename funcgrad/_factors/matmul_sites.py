"""Sites where a parameter multiplies vectors as a matrix: a linear layer, however it is written."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._factors import contractions, factors
from funcgrad._factors.onednn_linear import linear_without_weight_gradient
from funcgrad._factors.sites import MakeFactors, RuleResult, SiteRules, Sites, is_plain, twin_or
from funcgrad._factors.views import View
from funcgrad._rules.registry import built_in
from funcgrad._rules.scope import TorchFunction
from funcgrad._runtime import autocast
from funcgrad._torch import calls
from funcgrad._trees.tree import PyTree


def _matrix(sites: Sites, view: View, rows: int, input_comes_first: bool) -> MakeFactors | None:
    """For a weight whose entries, in the parameter's order, are a matrix of this many rows."""
    if view.tensor.numel() == view.shape.numel() and view.shape[:1] == (rows,):
        return functools.partial(factors.Linear, transposed=input_comes_first)
    if sites.for_products:
        return None
    return functools.partial(factors.Submatrix, transposed=input_comes_first, start=view.start)


def _linear(sites: Sites, func: TorchFunction, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> RuleResult:
    view, bias_view = sites.view(weight), sites.vector(bias)
    if (view is None and bias_view is None) or not (is_plain(input) and is_plain(weight)) or weight.ndim != 2:
        return NotImplemented
    if bias is not None and bias.shape != weight.shape[:1]:
        return NotImplemented
    return _record_linear(sites, input, weight, view, bias, bias_view, is_out_by_in=True)


def _addmm(
    sites: Sites, func: TorchFunction, input: Tensor, mat1: Tensor, mat2: Tensor, **options: object
) -> RuleResult:
    """Hugging Face's Conv1D."""
    view, bias_view = sites.view(mat2), sites.vector(input)
    if (view is None and bias_view is None) or options or not (is_plain(mat1) and is_plain(mat2)):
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
) -> RuleResult:
    if not sites.is_worth_keeping(math.prod(input.shape[:-1]) * sum(weight.shape), weight):
        return NotImplemented
    make = None
    if view is not None:
        make = _matrix(sites, view, weight.shape[view.is_transposed], is_out_by_in == view.is_transposed)
    if make is None and bias_view is None:
        return NotImplemented
    used = weight if make is None or view is None else view.twin()
    used = used if is_out_by_in else used.mT
    input = autocast.cast_for_matmul(input)
    needs_weight_gradient = make is None and weight.requires_grad
    needs_bias_gradient = bias_view is None and bias is not None and bias.requires_grad
    if needs_weight_gradient or needs_bias_gradient:
        output = built_in(F.linear, input, used, twin_or(bias_view, bias))
    else:
        output = linear_without_weight_gradient(input, used, twin_or(bias_view, bias))
    of_weight = [] if make is None else [(view, input, make)]
    return sites.record(output, *of_weight, (bias_view, None, factors.Affine))


def _matmul(sites: Sites, func: TorchFunction, input: Tensor, other: Tensor, **options: object) -> RuleResult:
    left, right = sites.view(input), sites.view(other)
    if (left is None and right is None) or options or not (is_plain(input) and is_plain(other)):
        return NotImplemented
    if (
        right is not None
        and other.ndim == 2
        and (input.ndim == 2 or (input.ndim and func not in (torch.mm, Tensor.mm)))
    ):
        return _record_linear(sites, input, other, right, None, None, is_out_by_in=False)
    if left is not None and input.ndim == 2 and other.ndim:
        equation = "oi,i->o" if other.ndim == 1 else "oi,...ij->...oj"
        return _contraction(sites, equation, [input, other], functools.partial(built_in, func))
    return NotImplemented


def _einsum(sites: Sites, func: TorchFunction, equation: object, *operands: PyTree) -> RuleResult:
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    if not (isinstance(equation, str) and len(operands) == 2 and any(map(sites.view, operands))):
        return NotImplemented
    return _contraction(sites, equation, operands, functools.partial(built_in, func, equation))


def _tensordot(
    sites: Sites, func: TorchFunction, a: Tensor, b: Tensor, dims: object = 2, out: Tensor | None = None
) -> RuleResult:
    if out is not None or not (sites.view(a) or sites.view(b)):
        return NotImplemented
    if (equation := contractions.tensordot_equation(a.ndim, b.ndim, dims)) is None:
        return NotImplemented
    return _contraction(sites, equation, [a, b], lambda a, b: built_in(func, a, b, dims))


def _contraction(sites: Sites, equation: str, operands: Sequence[Tensor], compute: Callable[..., Tensor]) -> RuleResult:
    """A product of two tensors, if it applies one of them as a matrix to the rows of the other."""
    for at in (1, 0):
        weight = operands[at]
        input = operands[1 - at]
        view = sites.view(operands[at])
        if view is None or not is_plain(input) or (view.is_transposed and weight.ndim != 2):
            continue
        product = contractions.as_matrix_product(equation, [t.shape for t in operands], at, view.is_transposed)
        if product is None or (make := _matrix(sites, view, product.matrix[0], product.input_comes_first)) is None:
            continue
        if sites.is_worth_keeping(product.rows * sum(product.matrix), weight):
            input = autocast.cast_for_matmul(input)
            output = compute(*(view.twin() if i == at else input for i in range(2)))
            return sites.record(output, (view, input, functools.partial(product.factors, make)))
    return NotImplemented


def _grouped_mm(
    sites: Sites,
    func: TorchFunction,
    input: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    *more: object,
    **named: object,
) -> RuleResult:
    """The experts of a mixture. The rows of the input come sorted by expert, and `offs` has the end of each run."""
    view = sites.view(mat2)
    if view is None or sites.for_products or offs is None or any(o is not None for o in (*more, *named.values())):
        return NotImplemented
    stack = mat2.mT if view.is_transposed else mat2
    if not (is_plain(input) and input.ndim == 2 and stack.ndim == 3 and stack.shape == view.shape):
        return NotImplemented
    if len(stack) > factors.Experts.BASE**2 or not sites.is_worth_keeping(len(input) * sum(stack.shape[1:]), stack):
        return NotImplemented
    ends = offs.clone()

    def make(x: Tensor, cotangent: Tensor) -> factors.Experts:
        numbers = (torch.arange(len(x), device=x.device)[:, None] >= ends).sum(1)
        # Rows beyond the last offset belong to no expert, and may hold anything.
        is_beyond = (numbers == len(stack))[:, None]
        x = factors.Experts.numbered(x.masked_fill(is_beyond, 0), numbers.clamp(max=len(stack) - 1))
        return factors.Experts(x, cotangent.masked_fill(is_beyond, 0), transposed=not view.is_transposed)

    output = built_in(func, input, view.twin(), offs)
    return sites.record(output, (view, input, make))


RULES: SiteRules = {
    _linear: [F.linear],
    _addmm: [torch.addmm, Tensor.addmm],
    _matmul: [torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm],
    _einsum: [torch.einsum],
    _tensordot: [torch.tensordot],
    _grouped_mm: [calls.grouped_mm],
}
