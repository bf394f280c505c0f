"""`grid_sample` has no forward mode and no second derivative. Here it is a weighted sum of gathered corners."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from funcgrad._rules import scope
from funcgrad._rules.registry import rule
from funcgrad._torch import levels

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_A = -0.75
"""The parameter of torch's cubic convolution kernel."""


def _padded(x: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    if padding == _REFLECTION:
        low, span = (0.0, size - 1) if align_corners else (-0.5, size)
        x = low + span - ((x - low).remainder(2 * span) - span).abs() if span else x * 0
    # As in the stock kernel, a point on the border has no slope.
    return x if padding == _ZEROS else torch.where((x > 0) & (x < size - 1), x, x.detach().clamp(0, size - 1))


def _neighbours(x: Tensor, size: int, mode: int, padding: int, align_corners: bool) -> list[tuple[Tensor, Tensor]]:
    """Along one axis: the index and weight of each pixel that a coordinate draws on."""
    x = (x + 1) / 2 * (size - 1) if align_corners else ((x + 1) * size - 1) / 2
    x = x if mode == _CUBIC else _padded(x, size, padding, align_corners)
    t = x - (left := x.detach().floor())
    if mode == _NEAREST:
        pairs = [(x.detach().round(), 1 + 0 * t)]
    elif mode == _LINEAR:
        pairs = [(left, 1 - t), (left + 1, t)]
    else:
        near = [((_A + 2) * d - (_A + 3)) * d * d + 1 for d in (t, 1 - t)]
        far = [_A * (((d - 5) * d + 8) * d - 4) for d in (t + 1, 2 - t)]
        places = [_padded(left + shift, size, padding, align_corners) for shift in (-1, 0, 1, 2)]
        pairs = list(zip(places, (far[0], *near, far[1])))
    return [(at.nan_to_num().clamp(0, size - 1).long(), weight * ((at >= 0) & (at < size))) for at, weight in pairs]


@rule(torch.grid_sampler, torch.grid_sampler_2d, torch.grid_sampler_3d)
def _grid_sample(input: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Any:
    space = input.ndim - 2
    fits = space in (2, 3) and grid.ndim == input.ndim and (len(grid), grid.shape[-1]) == (len(input), space)
    if not fits or not input.numel() or (scope.first_order_only() and "jvp" not in levels.transforms()):
        return NotImplemented
    # The grid lists the last axis first.
    coordinates = grid.to(torch.promote_types(grid.dtype, torch.float32)).flatten(1, -2).unbind(-1)[::-1]
    axes = [_neighbours(x, size, mode, padding, align_corners) for x, size in zip(coordinates, input.shape[2:])]
    pixels, total = input.flatten(2), 0
    for corner in itertools.product(*axes):
        index: Any = sum(at * math.prod(input.shape[3 + axis :]) for axis, (at, _) in enumerate(corner))
        weight: Any = math.prod(weight for _, weight in corner)
        total = total + pixels.gather(2, index[:, None].expand(-1, input.shape[1], -1)) * weight[:, None]
    return torch.as_tensor(total).unflatten(2, grid.shape[1:-1]).to(input.dtype)
