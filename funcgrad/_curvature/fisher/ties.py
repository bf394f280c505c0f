"""Make maxima and minima treat values that differ only by rounding as tied.

Equal inputs, such as the messages of two parallel edges, can leave a matrix product one rounding apart. `amax` shares
its gradient evenly between exact ties, and otherwise gives it all to one. The weight's gradient is the same either way,
but KFAC's sums over positions are not, so they would depend on the chip.
"""

import functools
from types import NotImplementedType

import torch
from torch import Tensor

from funcgrad._rules import scope
from funcgrad._rules.registry import built_in
from funcgrad._runtime.devices import wide_dtype

_ROUNDINGS = 32
_MASKED = 1e4


def _tied(values: Tensor, best: Tensor) -> Tensor:
    """The values, with `best` in the place of those that are within rounding of it. Gradients pass unchanged."""
    # A sum's rounding error follows the size of its terms, which a result near zero does not show.
    sizes = best.abs()
    # Masks fill with zeros or with huge numbers, which are left out.
    is_ordinary = (sizes > 0) & (sizes < _MASKED)
    typical = sizes.where(is_ordinary, 0).sum() / is_ordinary.sum().clamp(min=1)
    eps = torch.finfo(wide_dtype(values.dtype)).eps
    is_tied = (values.detach() - best).abs() < _ROUNDINGS * eps * (sizes + typical)
    return torch.where(is_tied, best + (values - values.detach()), values)


def _extreme(func: scope.TorchFunction, input: Tensor, dim: object = (), keepdim: bool = False) -> Tensor:
    if input.requires_grad and input.numel():
        input = _tied(input, func(input.detach(), dim, True))
    return built_in(func, input, dim, keepdim)


def _scatter_reduce(
    func: scope.TorchFunction, input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, **options: bool
) -> Tensor | NotImplementedType:
    if reduce not in ("amax", "amin") or not (src.requires_grad and src.numel()) or src.shape != index.shape:
        return NotImplemented
    best = input.detach().scatter_reduce(dim, index, src.detach(), reduce, **options)
    return built_in(func, input, dim, index, _tied(src, best.gather(dim, index)), reduce, **options)


RULES: dict[scope.TorchFunction, scope.Rule] = {
    **{func: functools.partial(_extreme, func) for func in (torch.amax, torch.amin, Tensor.amax, Tensor.amin)},
    **{
        func: functools.partial(_scatter_reduce, func)
        for func in (torch.scatter_reduce, Tensor.scatter_reduce, Tensor.scatter_reduce_)
    },
}
