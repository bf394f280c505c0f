"""Products with a constant, such as a frozen weight, a rotary table or a dropout mask.

Stock forward mode gives the constant a tangent of zeros and multiplies by it, in the forward and in the backward pass:
six matrix products for a frozen layer, where four do. Such a call is linear in its other operand, so the tangent and
the gradient are each one more call of the same kind.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._primitives.products import ConvolveByConstant, MultiplyByConstant, ScaleByConstant
from funcgrad._rules import scope
from funcgrad._rules.operands import Result, in_forward_mode, is_constant, is_plain_float_tensor, physical_size
from funcgrad._rules.registry import rule
from funcgrad._runtime import autocast
from funcgrad._runtime.sizes import broadcasts_to
from funcgrad._torch import levels, matmul
from funcgrad._trees.tree import PyTree

# Below these sizes, the wasted arithmetic costs less than the call of a kernel.
FEWEST_MULTIPLICATIONS = 1 << 22
FEWEST_ENTRIES = 1 << 15


def _are_alike(first: Tensor, *others: Tensor | None) -> bool:
    """Whether a kernel can take these operands. For any others, torch promotes them or raises its own error."""
    if not is_plain_float_tensor(first) or autocast.is_on(first.device):
        return False
    return all(
        t is None or (is_plain_float_tensor(t) and t.dtype == first.dtype and t.device == first.device) for t in others
    )


def _is_shared_constant(tensor: Tensor) -> bool:
    return not levels.is_batched(tensor) and is_constant(tensor)


def _is_worth_a_kernel(input: Tensor, weight: Tensor) -> bool:
    multiplications = max(physical_size(input) * len(weight), physical_size(weight) * input.shape[:-1].numel())
    if multiplications < FEWEST_MULTIPLICATIONS:
        return False
    return in_forward_mode() or (bool(scope.current().order) and matmul.is_faster(multiplications, input, weight))


@rule(F.linear)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, **out: Tensor | None) -> Result:
    if out or weight.ndim != 2 or input.is_nested or not _is_worth_a_kernel(input, weight):
        return NotImplemented
    if not _are_alike(input, weight, bias) or input.shape[-1:] != weight.shape[1:]:
        return NotImplemented
    if bias is not None and bias.shape != weight.shape[:1]:
        return NotImplemented
    if _is_shared_constant(weight):
        if bias is None or _is_shared_constant(bias):
            return MultiplyByConstant()(input, weight, bias)[0]
        return MultiplyByConstant()(input, weight, None)[0] + bias
    # If per-sample gradients come from a layer's inputs and output gradients, nobody asks autograd for the weight's
    # gradient. A kernel could not know that, and would compute it.
    may_use_layer_rule = bool(scope.current().order) and levels.is_tracked(weight)
    if may_use_layer_rule or not _is_shared_constant(input):
        return NotImplemented
    transposed = MultiplyByConstant()(weight, input.reshape(-1, input.shape[-1]), None)[0]
    output = transposed.mT.contiguous().view(*input.shape[:-1], -1)
    return output if bias is None else output + bias


@rule(torch.matmul, Tensor.matmul, torch.linalg.matmul)
def _matmul(input: Tensor, other: Tensor, **out: Tensor | None) -> Result:
    if out or not is_plain_float_tensor(other) or other.ndim != 2:
        return NotImplemented
    if physical_size(input) * other.shape[1] < FEWEST_MULTIPLICATIONS:
        return NotImplemented
    return _linear(input, other.mT)


@rule(torch.mm, Tensor.mm)
def _mm(input: Tensor, mat2: Tensor, *out_dtype: torch.dtype, **options: object) -> Result:
    if out_dtype or options or input.ndim != 2:
        return NotImplemented
    return _matmul(input, mat2)


@rule(torch.addmm, Tensor.addmm)
def _addmm(*args: PyTree, **options: object) -> Result:
    """Hugging Face's Conv1D."""
    if options or len(args) != 3 or [getattr(operand, "ndim", None) for operand in args] != [1, 2, 2]:
        return NotImplemented
    bias, input, weight = args
    if not is_plain_float_tensor(weight) or physical_size(input) * weight.shape[1] < FEWEST_MULTIPLICATIONS:
        return NotImplemented
    return _linear(input, weight.mT, bias)


@rule(F.conv1d, F.conv2d, F.conv3d, takes_function=True)
def _convolution(
    func: scope.TorchFunction,
    /,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Result:
    if not in_forward_mode() or isinstance(padding, str) or not _are_alike(input, weight, bias):
        return NotImplemented
    space = (F.conv1d, F.conv2d, F.conv3d).index(func) + 1
    if not input.ndim == weight.ndim == space + 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return NotImplemented
    if physical_size(input) * weight.numel() < FEWEST_MULTIPLICATIONS * input.shape[1]:
        return NotImplemented
    if not _is_shared_constant(weight):
        return NotImplemented
    convolve = ConvolveByConstant(input.shape[1:], stride, padding, dilation, groups)
    if bias is None or _is_shared_constant(bias):
        return convolve(input, weight, bias)[0]
    return convolve(input, weight, None)[0] + bias.view(-1, *[1] * space)


@rule(torch.mul, Tensor.mul)
def _scale(input: Tensor | complex, other: Tensor | complex, **out: Tensor | None) -> Result:
    """The passes over memory that it spares are 7% of GPT-2's Hessian product by `benchmarks.roofline`."""
    if out or not in_forward_mode():
        return NotImplemented
    for values, factor in ((input, other), (other, input)):
        if not isinstance(values, Tensor) or not is_plain_float_tensor(values):
            continue
        if physical_size(values) < FEWEST_ENTRIES:
            continue
        if isinstance(factor, int | float):
            return ScaleByConstant(factor)(values)[0]
        if isinstance(factor, Tensor) and _only_scales(factor, values) and is_constant(factor):
            missing_axes = (None,) * (values.ndim - factor.ndim)
            return ScaleByConstant()(values, factor[missing_axes])[0]
    return NotImplemented


def _only_scales(factor: Tensor, values: Tensor) -> bool:
    """Whether the product has the shape and dtype of the values."""
    if not is_plain_float_tensor(factor) or (factor.dtype, factor.device) != (values.dtype, values.device):
        return False
    return broadcasts_to(factor.shape, values.shape)
