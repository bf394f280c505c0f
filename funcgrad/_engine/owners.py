"""Which sample each row of a ragged batch's factors belongs to.

A backward pass is linear. So if the loss of sample i is weighted by w[i], a row of a cotangent that depends on that
sample alone comes out w[i] times as large, and the ratio names its owner. A row that two samples share has no such
ratio. The weights are signed powers of two, which scale without rounding. One pass tells `RADIX` samples apart, and
more samples take a pass for each digit of their numbers.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from funcgrad._errors import TransformError
from funcgrad._factors.factors import Affine, Convolution, Embedding, Factors, Linear, Submatrix, Uses
from funcgrad._runtime.devices import rounding
from funcgrad._runtime.memory import ALWAYS_FITS

_POWERS = 64
RADIX = 2 * _POWERS
NOBODY = -1
"""The owner of a row that is zero."""

# A row is compared through its products with this many fixed vectors.
_PROBES = 4
_MOST_PADDING = 8


class UnsplittableBatch(TransformError):
    """This batch cannot be taken apart, but that says nothing of the model's other batches."""


def digits_needed(count: int) -> int:
    digits = 1
    while RADIX**digits < count:
        digits += 1
    return digits


def weights(losses: Tensor, digit: int) -> Tensor:
    """The cotangent of the losses for the pass that finds this digit."""
    codes = [sample // RADIX**digit % RADIX for sample in range(len(losses))]
    return losses.new_tensor([(-1.0 if code >= _POWERS else 1.0) * 2.0 ** (code % _POWERS) for code in codes])


def by_rows(uses: Uses, params: Sequence[Tensor]) -> Uses:
    """Factors of one pass, with all axes that the gradient sums over as their first axis."""
    done: dict[tuple[int, tuple[int, ...]], Tensor] = {}

    def shaped(tensor: Tensor, *row: int) -> Tensor:
        """A weight and its bias go on sharing one cotangent."""
        if (id(tensor), row) not in done:
            done[id(tensor), row] = tensor.reshape(-1, *row)
        return done[id(tensor), row]

    found: Uses = []
    for index, factors in uses:
        x, g = factors.input, factors.cotangent
        if not g.numel():
            continue
        if isinstance(factors, Linear | Submatrix):
            factors = factors.with_tensors(shaped(factors.input, factors.input.shape[-1]), shaped(g, g.shape[-1]))
        elif isinstance(factors, Embedding):
            factors = factors.with_tensors(shaped(factors.input), shaped(g, g.shape[-1]))
        elif isinstance(factors, Affine):
            row = params[index].numel(), *g.shape[g.ndim - factors.trailing :]
            factors = factors.with_tensors(None if x is None else shaped(x, *row), shaped(g, *row))
        elif not isinstance(factors, Convolution):
            raise TransformError("A parameter has no factors.")
        found.append((index, factors))
    return found


def cotangents_of(uses: Uses) -> list[Tensor]:
    """The distinct cotangents of these factors."""
    return list({id(factors.cotangent): factors.cotangent for _, factors in uses}.values())


def probed(uses: Uses) -> Tensor:
    """`(probes, rows of all cotangents)`. The other way round, the product takes ten times as long on a CPU."""
    cotangents = cotangents_of(uses)
    dtype = functools.reduce(torch.promote_types, (g.dtype for g in cotangents), torch.float32)
    widest = max(g[0].numel() for g in cotangents)
    # Numbers with no pattern that a model could share, and from no generator.
    places = torch.arange(1, widest * _PROBES + 1, dtype=dtype, device=cotangents[0].device)
    probes = (places * places.sqrt()).sin().view(widest, _PROBES).T
    return torch.cat([probes[:, : g[0].numel()] @ g.flatten(1).to(dtype).T for g in cotangents], 1)


def digit_of_owners(plain: Tensor, weighted: Tensor) -> Tensor:
    """From the probes of the rows in two passes. It raises unless each row has one ratio, which is a weight."""
    size, place = plain.abs().max(0, keepdim=True)
    ratio = weighted.gather(0, place) / plain.gather(0, place)
    power = ratio.abs().log2().round().nan_to_num(0, 0, 0).clamp(0, _POWERS - 1)
    misfit = (weighted * ratio.sign().nan_to_num(1) * (-power).exp2() - plain).abs().amax(0)
    # Accelerators add in no fixed order. Below the floor, the plain pass has lost digits to underflow.
    tolerance = math.sqrt(rounding(plain.dtype, plain.device))
    floor = torch.finfo(plain.dtype).tiny / torch.finfo(plain.dtype).eps
    is_void = (size < floor) & (weighted.abs().amax(0) < floor * 2.0**_POWERS)
    if not (is_void | (misfit <= tolerance * size)).all():
        if not (plain.isfinite().all() and weighted.isfinite().all()):
            raise UnsplittableBatch("A cotangent is not finite.")
        raise TransformError("Samples share a row.")
    return (power.long() + _POWERS * (ratio < 0)).masked_fill(is_void, NOBODY)[0]


def combined(digits: Sequence[Tensor], count: int) -> Tensor:
    owners = digits[0]
    for place, digit in enumerate(digits[1:], 1):
        owners = (owners + digit * RADIX**place).masked_fill((owners == NOBODY) | (digit == NOBODY), NOBODY)
    if (owners >= count).any():
        raise TransformError("A row has the weight of no sample.")
    return owners


class Placement(NamedTuple):
    """Where rows go in a table with a line for each sample."""

    slots: Tensor
    """For each row. Rows without an owner share one slot beyond the table."""
    lines: int
    longest: int

    @classmethod
    def of(cls, owners: Tensor, count: int) -> "Placement":
        owners = owners.masked_fill(owners == NOBODY, count)
        sizes = owners.bincount(minlength=count + 1)
        longest = max(1, int(sizes[:count].max()))
        in_order, order = owners.sort(stable=True)
        ranks = torch.arange(len(owners), device=owners.device) - (sizes.cumsum(0) - sizes)[in_order]
        slots = (in_order * longest + ranks).clamp(max=count * longest)
        return cls(torch.empty_like(slots).index_copy_(0, order, slots), count, longest)

    def padded(self, rows: Tensor) -> Tensor:
        """`(lines, longest, *row)`, with zeros where a sample has fewer rows."""
        size = self.lines * self.longest
        if size > _MOST_PADDING * len(rows) and size * rows[0].nbytes > ALWAYS_FITS // _MOST_PADDING:
            raise UnsplittableBatch("The samples differ too much in size.")
        table = rows.new_zeros(size + 1, *rows.shape[1:]).index_copy_(0, self.slots, rows)
        return table[:size].unflatten(0, (self.lines, self.longest))


def by_samples(uses: Uses, placement_of: Callable[[Tensor], Placement]) -> Uses:
    """Factors by rows as factors with a sample axis. `placement_of` takes a cotangent."""
    done: dict[tuple[int, int], Tensor] = {}

    def padded(rows: Tensor, placement: Placement) -> Tensor:
        if (key := (id(rows), id(placement))) not in done:
            done[key] = placement.padded(rows)
        return done[key]

    def regrouped(factors: Factors) -> Factors:
        placement = placement_of(factors.cotangent)
        input = None if factors.input is None else padded(factors.input, placement)
        return factors.with_tensors(input, padded(factors.cotangent, placement))

    return [(index, regrouped(factors)) for index, factors in uses]
