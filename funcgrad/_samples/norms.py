"""Per-sample gradient norms with a bound on their rounding, and weighted sums of exactly the gradients measured.

Sums of squares are taken and judged on the device, so that the host need not wait. A sum is doubtful if it overflowed,
if underflow may have taken a part that counts, or if it comes from factors whose terms cancel. `settle` materialises
such a gradient, scales it into range and measures it again.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from funcgrad._factors.parameter_grads import ParameterGrads
from funcgrad._runtime import devices, tensor_cores
from funcgrad._runtime.buffers import BufferPool
from funcgrad._samples.norm_methods import FactoredGrads, MaterializedGrads, StreamedGrads, measure, squares_of

_CANCELLATION = 8
"""T independent terms give S^2 near T times the squared norm. Beyond this many times that, they cancel."""


def joint(norms: Tensor) -> Tensor:
    """The norm of each column, also where its squares are out of range."""
    scales = norms.amax(0).nan_to_num(1.0, 1.0).clamp_min(torch.finfo(norms.dtype).tiny)
    return torch.linalg.vector_norm(norms / scales, dim=0) * scales


def _fetched(tensors: list[Tensor], axis: int = 0) -> Tensor:
    """Joined, in float64 on the host, for one wait."""
    return torch.cat([tensor.to(tensors[0].device) for tensor in tensors], axis).cpu().double()


class Norms:
    """The norms of a chunk's per-sample gradients, and `bounds` that they cannot exceed: `(parameters, samples)`.

    Unless they are wanted `apart`, each need only be accurate relative to the norm of its whole sample.
    """

    def __init__(self, parameters: Sequence[ParameterGrads], *, for_sum: bool, apart: bool) -> None:
        self.parameters = parameters
        self.direct, self.factored = measure(parameters, for_sum)
        self.parts: list[MaterializedGrads | StreamedGrads | FactoredGrads] = [*self.direct, *self.factored]
        self.device = parameters[0].like.device
        self.dtype = devices.widest_float(self.device)
        self.order = devices.upload([place for part in self.parts for place in part.places], torch.int64, self.device)
        self.settled: dict[int, Tensor] = {}
        """For some parameters, the samples that were measured again."""

        squares, sizes, magnitudes = self.sums()
        eps, largest, underflow, terms, shortfall = self.formats()
        is_sound = (squares <= largest) & (sizes <= _CANCELLATION * terms * squares)
        reference = squares if apart else squares.where(is_sound, 0).sum(0)
        lost = underflow * (magnitudes + terms)
        is_sound &= lost <= eps * reference / len(parameters)
        self.norms = squares.sqrt()
        self.bounds = (squares * (1 + shortfall) + eps * sizes).sqrt()
        self.doubtful = ~is_sound
        """Where `norms` and `bounds` are of no use until they are settled."""

    def sums(self) -> Tensor:
        """`(3, parameters, samples)`, as `FactoredGrads.sums`. Dense gradients have only the first."""
        count = self.parameters[0].count
        sums = torch.zeros(3, len(self.parameters), count, dtype=self.dtype, device=self.device)
        direct = len(self.order) - len(self.factored)
        if self.direct:
            sums[0, self.order[:direct]] = torch.cat([part.squares.to(sums) for part in self.direct])
        if self.factored:
            sums[:, self.order[direct:]] = torch.stack([part.sums.to(sums) for part in self.factored], 1)
        return sums

    def formats(self) -> Tensor:
        """Five columns over the parameters.

        They are the dtype's epsilon and largest number, what a sum loses if all its products underflow, the terms in a
        row, and the fraction by which tensor cores may have shortened the sum.
        """
        factored = {part.places[0] for part in self.factored}
        formats = []
        for place, rows in enumerate(self.parameters):
            limits = torch.finfo(rows.like.dtype)
            terms, products = (rows.terms, rows.terms * rows.width) if place in factored else (1, rows.size)
            on_tensor_cores = place in factored and terms > 1 and rows.speedup > 1
            shortfall = tensor_cores.truncation_bound(rows.like.device, rows.width) if on_tensor_cores else 0
            formats.append((limits.eps, limits.max, products * limits.tiny if rows.uses else 0, terms, shortfall))
        return devices.upload(formats, self.dtype, self.device).T[..., None]

    def settle(self) -> bool:
        """Wait for the device, and measure the doubtful gradients again. If any are, the norms move to the host."""
        if not self.doubtful.any():
            return False
        doubtful = self.doubtful.cpu()
        self.norms = self.norms.cpu().double()
        self.bounds = self.bounds.cpu().double()
        self.doubtful = torch.zeros_like(doubtful)
        # Most turn out to be zero, which their factors show without multiplying them out.
        places = doubtful.any(1).nonzero()[:, 0].tolist()
        may_be_nonzero = _fetched([_may_be_nonzero(self.parameters[place])[None] for place in places]).bool()
        # The sums of a zero gradient are zero, unless its other factor overflowed.
        doubtful[places] &= may_be_nonzero | (self.norms[places] != 0)
        measured = []
        for place in doubtful.any(1).nonzero()[:, 0].tolist():
            rows = self.parameters[place]
            self.settled[place] = doubtful[place].nonzero()[:, 0]
            chosen = rows.part(self.settled[place].to(rows.like.device))
            measured += [_scaled_squares(values) for _, values in chosen.pieces()]
        if measured:
            scales, squares = _fetched(measured, 1)
            self.norms[doubtful] = self.bounds[doubtful] = scales * squares.sqrt()
        return True

    def add_to(self, totals: Sequence[Tensor], weights: Tensor, add: bool) -> None:
        """Put each parameter's sum of gradients in its total, or add it. `weights` are like `norms`."""
        for part, own in zip(self.parts, self.usual_weights(weights, max(totals, key=Tensor.element_size).dtype)):
            own_totals = [totals[place] for place in part.places]
            part.add_to(own_totals, own.to(own_totals[0]), add)
        for place in self.settled:
            self.add_settled(place, totals[place], weights)
        for rows, total in zip(self.parameters, totals):
            if not (rows.uses or add):
                total.zero_()

    def each_sum(self, weights: Tensor, pool: BufferPool) -> Iterator[tuple[int, Tensor]]:
        """The sums of `add_to` with their parameters' places, a few in memory at a time."""
        usual = self.usual_weights(weights, self.dtype)
        for part, own in sorted(zip(self.parts, usual), key=lambda pair: pair[0].places):
            likes = [self.parameters[place].like for place in part.places]
            totals = [pool.empty(like.shape, like.dtype) for like in likes]
            part.add_to(totals, own.to(likes[0]), False)
            for place in part.places:
                if place in self.settled:
                    self.add_settled(place, totals[0], weights)
                yield place, totals.pop(0)

    def usual_weights(self, weights: Tensor, dtype: torch.dtype) -> Sequence[Tensor]:
        """For each part, with zeros for the gradients that were measured again."""
        usual = weights.clone()
        for place, samples in self.settled.items():
            usual[place, samples] = 0
        return usual.to(dtype).to(self.device)[self.order].split_with_sizes([len(part.places) for part in self.parts])

    def add_settled(self, place: int, total: Tensor, weights: Tensor) -> None:
        samples = self.settled[place]
        # The weight of a huge gradient may be too small for the dtype, but its root is not.
        roots = weights[place, samples].sqrt().to(total)
        for piece, values in self.parameters[place].part(samples.to(total.device)).pieces():
            total.view(-1).addmv_(values.mul_(roots[piece, None]).T, roots[piece])


def _may_be_nonzero(rows: ParameterGrads) -> Tensor:
    """For each sample, whether some use has no factor that is all zeros."""
    found = []
    for use in rows.uses:
        is_nonzero = use.cotangent.reshape(rows.count, -1).any(1)
        if use.input is not None and use.input.is_floating_point():
            is_nonzero &= use.input.reshape(rows.count, -1).any(1)
        found.append(is_nonzero)
    return torch.stack(found).any(0)


def _scaled_squares(values: Tensor) -> Tensor:
    """`(2, rows)`: a power of two near each row's largest entry, and the squared norm in that unit. Overwrites them."""
    largest = torch.linalg.vector_norm(values, math.inf, dim=1).nan_to_num(1.0, 1.0)
    scales = largest.log2().floor().sub(1).exp2().clamp_min(torch.finfo(values.dtype).tiny)
    squares = squares_of(values.div_(scales[:, None]))
    return torch.stack([scales.to(squares), squares])
