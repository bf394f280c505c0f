"""The calls of a mixture of experts that have no forward mode or no vmap rule."""

import torch
from torch import Tensor

from funcgrad._primitives.grouped import GroupedProduct
from funcgrad._rules import scope
from funcgrad._rules.operands import Result, is_plain_float_tensor
from funcgrad._rules.registry import rule
from funcgrad._torch import calls, levels


@rule(calls.grouped_mm)
def _grouped_mm(
    input: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    **out: Tensor | None,
) -> Result:
    if out or scope.plain_first_order() or bias is not None or out_dtype not in (None, input.dtype):
        return NotImplemented
    if not (is_plain_float_tensor(input) and is_plain_float_tensor(mat2)) or input.dtype != mat2.dtype:
        return NotImplemented
    if offs is None:
        return torch.bmm(input, mat2) if input.ndim == mat2.ndim == 3 else NotImplemented
    if input.ndim != 2 or mat2.ndim != 3 or offs.shape != mat2.shape[:1] or input.shape[1] != mat2.shape[1]:
        return NotImplemented
    rows = torch.arange(len(input), device=input.device)
    groups = (rows[:, None] >= offs).sum(1, keepdim=True)
    # Torch leaves the rows beyond the last offset unset. Here they are zero.
    is_beyond = groups == len(mat2)
    product = GroupedProduct()(input.masked_fill(is_beyond, 0), mat2, groups[:, 0].clamp(max=len(mat2) - 1))[0]
    return product.masked_fill(is_beyond, 0)


@rule(torch.histc, Tensor.histc)
def _histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0, **out: Tensor | None) -> Result:
    """It counts the tokens of each expert. Vmap would run it in a loop, and forward mode not at all."""
    if out or not levels.depth() or not min < max or bins < 1:
        return NotImplemented
    values = input.detach().flatten()
    is_inside = (values >= min) & (values <= max)
    places = ((values - min) * bins / (max - min)).masked_fill(~is_inside, 0).long().clamp(max=bins - 1)
    return places.new_zeros(bins).scatter_add(0, places, is_inside.long()).to(input.dtype)
