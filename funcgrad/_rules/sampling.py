"""`grid_sample` has no forward mode and no second derivative. Here it is a weighted sum of gathered corners."""

import itertools

import torch
from torch import Tensor

from funcgrad._rules import scope
from funcgrad._rules.operands import Result, count_temporaries, in_forward_mode
from funcgrad._rules.registry import rule
from funcgrad._runtime import autocast
from funcgrad._runtime.devices import wide_dtype
from funcgrad._torch import levels

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_A = -0.75
"""The parameter of torch's cubic convolution kernel."""


def _padded(x: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    """Coordinates in pixels, brought inside the image as the padding demands."""
    if padding == _ZEROS:
        return x
    if padding == _REFLECTION:
        low = 0.0 if align_corners else -0.5
        span = size - 1 if align_corners else size
        if span:
            x = low + span - ((x - low).remainder(2 * span) - span).abs()
        else:
            x = x * 0
    # As in the stock kernel, a point on the border has no slope.
    return torch.where((x > 0) & (x < size - 1), x, x.detach().clamp(0, size - 1))


def _neighbours(x: Tensor, size: int, mode: int, padding: int, align_corners: bool) -> list[tuple[Tensor, Tensor]]:
    """Along one axis: the index and weight of each pixel that a coordinate interpolates."""
    if align_corners:
        x = (x + 1) / 2 * (size - 1)
    else:
        x = ((x + 1) * size - 1) / 2
    if mode != _CUBIC:
        x = _padded(x, size, padding, align_corners)
    left = x.detach().floor()
    t = x - left
    if mode == _NEAREST:
        places = [x.detach().round()]
        weights = [1 + 0 * t]
    elif mode == _LINEAR:
        places = [left, left + 1]
        weights = [1 - t, t]
    else:
        near = [((_A + 2) * d - (_A + 3)) * d * d + 1 for d in (t, 1 - t)]
        far = [_A * (((d - 5) * d + 8) * d - 4) for d in (t + 1, 2 - t)]
        places = [_padded(left + shift, size, padding, align_corners) for shift in (-1, 0, 1, 2)]
        weights = [far[0], *near, far[1]]
    neighbours = []
    for place, weight in zip(places, weights):
        is_inside = (place >= 0) & (place < size)
        neighbours.append((place.nan_to_num().clamp(0, size - 1).long(), weight * is_inside))
    return neighbours


def _stock_kernel_suffices(input: Tensor) -> bool:
    # In older torch, the backward's vmap rule raises unless the input's gradient is wanted too.
    if torch.__version__ < "2.13" and levels.depth() and not levels.is_tracked(input):
        return False
    return scope.first_order_only() and not in_forward_mode()


@rule(torch.grid_sampler, torch.grid_sampler_2d, torch.grid_sampler_3d)
def _grid_sample(input: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Result:
    space = input.ndim - 2
    fits = space in (2, 3) and grid.ndim == input.ndim and (len(grid), grid.shape[-1]) == (len(input), space)
    if not fits or not input.numel() or _stock_kernel_suffices(input):
        return NotImplemented
    sizes = input.shape[2:]
    points = grid.to(wide_dtype(grid.dtype)).flatten(1, -2)
    # The grid lists the last axis first.
    coordinates = reversed(points.unbind(-1))
    axes = [_neighbours(x, size, mode, padding, align_corners) for x, size in zip(coordinates, sizes)]
    pixels = input.flatten(2)
    total = points.new_zeros(())
    for corner in itertools.product(*axes):
        index, weight = corner[0]
        for (place, axis_weight), size in zip(corner[1:], sizes[1:]):
            index = index * size + place
            weight = weight * axis_weight
        values = pixels.gather(2, index[:, None].expand(-1, input.shape[1], -1))
        count_temporaries(values)
        total = total + values * weight[:, None]
    # The CPU's autocast runs the stock call in float32, and that of accelerators in the wider dtype of the two.
    dtype = torch.promote_types(input.dtype, grid.dtype)
    if input.is_cpu and autocast.is_on(input.device):
        dtype = wide_dtype(dtype)
    return total.unflatten(2, grid.shape[1:-1]).to(dtype)
