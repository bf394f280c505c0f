# mypy: ignore-errors
"""The kernels. Tensors are contiguous, arithmetic is in float32, and `dg` is None where it is zero."""

import triton
import triton.language as tl


@triton.jit
def _load(tensor, places, inside):
    if tensor is None:
        values = tl.zeros(places.shape, tl.float32)
    else:
        values = tl.load(tensor + places, mask=inside, other=0.0).to(tl.float32)
    return values


@triton.jit
def normalise_curvature(x, mean, scale, g, dg, dx, result, width, BLOCK: tl.constexpr):
    """The formula of `Normalise.curvature`, on one row. A first pass takes the means, and a second writes."""
    row = tl.program_id(0).to(tl.int64)
    centre = tl.load(mean + row).to(tl.float32)
    r = tl.load(scale + row).to(tl.float32)
    zeros = tl.zeros([BLOCK], tl.float32)
    of_g, of_dg, of_dx, n_g, n_dg, n_dx, g_dx = zeros, zeros, zeros, zeros, zeros, zeros, zeros
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        places, inside = row * width + columns, columns < width
        n = tl.where(inside, (_load(x, places, inside) - centre) * r, 0.0)
        a, da, v = _load(g, places, inside), _load(dg, places, inside), _load(dx, places, inside)
        of_g += a
        of_dg += da
        of_dx += v
        n_g += n * a
        n_dg += n * da
        n_dx += n * v
        g_dx += a * v
    mean_g, mean_dg, mean_dx = tl.sum(of_g) / width, tl.sum(of_dg) / width, tl.sum(of_dx) / width
    mean_n_g, mean_n_dg, mean_n_dx = tl.sum(n_g) / width, tl.sum(n_dg) / width, tl.sum(n_dx) / width
    mean_g_dn = r * (tl.sum(g_dx) / width - mean_g * mean_dx - mean_n_g * mean_n_dx)
    along_n = mean_n_dg - 2 * r * mean_n_dx * mean_n_g + mean_g_dn

    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        places, inside = row * width + columns, columns < width
        n = (_load(x, places, inside) - centre) * r
        mixed = _load(dg, places, inside) - mean_dg
        mixed -= r * mean_n_dx * (_load(g, places, inside) - mean_g)
        mixed -= r * mean_n_g * (_load(dx, places, inside) - mean_dx)
        tl.store(result + places, (r * (mixed - n * along_n)).to(result.dtype.element_ty), mask=inside)


@triton.jit
def gelu_curvature(x, g, dg, dx, result, count, BLOCK: tl.constexpr):
    """y' dg + y'' g dx, with y' = cdf + x pdf and y'' = (2 - x^2) pdf for the standard normal distribution."""
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    z = _load(x, places, inside)
    pdf = 0.3989422804014327 * tl.exp(-0.5 * z * z)
    cdf = 0.5 + 0.5 * tl.erf(0.7071067811865476 * z)
    second = 2 * pdf - z * (z * pdf)
    total = (cdf + z * pdf) * _load(dg, places, inside) + second * _load(g, places, inside) * _load(dx, places, inside)
    tl.store(result + places, total.to(result.dtype.element_ty), mask=inside)
