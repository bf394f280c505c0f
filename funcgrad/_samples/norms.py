"""Per-sample gradient norms with a bound on their rounding, and weighted sums of exactly the gradients measured.

Sums of squares are taken and judged on the device, so that the host need not wait. A sum is unreliable if it
overflowed, if underflow may have taken a part that counts, or if it comes from factors whose terms cancel.
`Norms.recompute` materialises such a gradient, scales it into range and takes its norm again.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from funcgrad._factors.parameter_grads import ParameterGrads
from funcgrad._runtime import devices, tensor_cores
from funcgrad._runtime.buffers import BufferPool
from funcgrad._samples.norm_methods import (
    FactoredGrads,
    MaterializedGrads,
    StreamedGrads,
    choose_methods,
    squared_norms,
)

_CANCELLATION = 8
"""T independent terms give S^2 near T times the squared norm. Beyond this many times that, they cancel."""


def total_norms(norms: Tensor) -> Tensor:
    """The norm of each sample over all parameters, also where its squares are out of range."""
    scales = norms.amax(0).nan_to_num(1.0, 1.0).clamp_min(torch.finfo(norms.dtype).tiny)
    return torch.linalg.vector_norm(norms / scales, dim=0) * scales


def _to_host(tensors: list[Tensor], axis: int = 0) -> Tensor:
    """Joined, in float64 on the host, for one wait."""
    return torch.cat([tensor.to(tensors[0].device) for tensor in tensors], axis).cpu().double()


class Norms:
    """The norms of a chunk's per-sample gradients, and `bounds` that they cannot exceed: `(parameters, samples)`.

    Unless they are wanted `per_param`, each need only be accurate relative to the norm of its whole sample.
    """

    def __init__(self, parameters: Sequence[ParameterGrads], *, for_sum: bool, per_param: bool) -> None:
        self.parameters = parameters
        self.dense, self.factored = choose_methods(parameters, for_sum)
        self.methods: list[MaterializedGrads | StreamedGrads | FactoredGrads] = [*self.dense, *self.factored]
        self.device = parameters[0].like.device
        self.dtype = devices.widest_float(self.device)
        order = [index for method in self.methods for index in method.indices]
        self.order = devices.upload(order, torch.int64, self.device)
        self.recomputed: dict[int, Tensor] = {}
        """For some parameters, the samples whose norms were recomputed."""

        squares, sizes, magnitudes = self.sums()
        eps, largest, underflow, terms, shortfall = self.error_bounds()
        is_reliable = (squares <= largest) & (sizes <= _CANCELLATION * terms * squares)
        reference = squares if per_param else squares.where(is_reliable, 0).sum(0)
        lost = underflow * (magnitudes + terms)
        is_reliable &= lost <= eps * reference / len(parameters)
        self.norms = squares.sqrt()
        self.bounds = (squares * (1 + shortfall) + eps * sizes).sqrt()
        self.is_unreliable = ~is_reliable
        """Where `norms` and `bounds` are of no use until they are recomputed."""

    def sums(self) -> Tensor:
        """`(3, parameters, samples)`, as `FactoredGrads.sums`. Dense gradients have only the first."""
        count = self.parameters[0].count
        sums = torch.zeros(3, len(self.parameters), count, dtype=self.dtype, device=self.device)
        split = len(self.order) - len(self.factored)
        if self.dense:
            sums[0, self.order[:split]] = torch.cat([method.squares.to(sums) for method in self.dense])
        if self.factored:
            sums[:, self.order[split:]] = torch.stack([method.sums.to(sums) for method in self.factored], 1)
        return sums

    def error_bounds(self) -> Tensor:
        """Five columns over the parameters.

        They are the dtype's epsilon and largest number, what a sum loses if all its products underflow, the outer
        products in a gradient, and the fraction by which tensor cores may have shortened the sum.
        """
        factored = {method.indices[0] for method in self.factored}
        found = []
        for index, grads in enumerate(self.parameters):
            limits = torch.finfo(grads.like.dtype)
            terms, products = (grads.terms, grads.terms * grads.width) if index in factored else (1, grads.size)
            on_tensor_cores = index in factored and terms > 1 and grads.speedup > 1
            shortfall = tensor_cores.truncation_bound(grads.like.device, grads.width) if on_tensor_cores else 0
            found.append((limits.eps, limits.max, products * limits.tiny if grads.uses else 0, terms, shortfall))
        return devices.upload(found, self.dtype, self.device).T[..., None]

    def recompute(self) -> bool:
        """Wait for the device, and recompute the unreliable norms. If any are, the norms move to the host."""
        if not self.is_unreliable.any():
            return False
        is_unreliable = self.is_unreliable.cpu()
        self.norms = self.norms.cpu().double()
        self.bounds = self.bounds.cpu().double()
        self.is_unreliable = torch.zeros_like(is_unreliable)
        # Most turn out to be zero, which their factors show without multiplying them out.
        indices = is_unreliable.any(1).nonzero()[:, 0].tolist()
        may_be_nonzero = _to_host([_may_be_nonzero(self.parameters[index])[None] for index in indices]).bool()
        # The sums of a zero gradient are zero, unless its other factor overflowed.
        is_unreliable[indices] &= may_be_nonzero | (self.norms[indices] != 0)
        measured = []
        for index in is_unreliable.any(1).nonzero()[:, 0].tolist():
            grads = self.parameters[index]
            self.recomputed[index] = is_unreliable[index].nonzero()[:, 0]
            chosen = grads.part(self.recomputed[index].to(grads.like.device))
            measured += [_scaled_squares(values) for _, values in chosen.pieces()]
        if measured:
            scales, squares = _to_host(measured, 1)
            self.norms[is_unreliable] = self.bounds[is_unreliable] = scales * squares.sqrt()
        return True

    def add_to(self, totals: Sequence[Tensor], weights: Tensor, add: bool) -> None:
        """Put each parameter's sum of gradients in its total, or add it. `weights` are like `norms`."""
        by_method = self.weights_by_method(weights, max(totals, key=Tensor.element_size).dtype)
        for method, own in zip(self.methods, by_method):
            own_totals = [totals[index] for index in method.indices]
            method.add_to(own_totals, own.to(own_totals[0]), add)
        for index in self.recomputed:
            self.add_recomputed(index, totals[index], weights)
        for grads, total in zip(self.parameters, totals):
            if not (grads.uses or add):
                total.zero_()

    def each_sum(self, weights: Tensor, pool: BufferPool) -> Iterator[tuple[int, Tensor]]:
        """The sums of `add_to` with their parameters' indices, a few in memory at a time."""
        by_method = self.weights_by_method(weights, self.dtype)
        for method, own in sorted(zip(self.methods, by_method), key=lambda pair: pair[0].indices):
            likes = [self.parameters[index].like for index in method.indices]
            totals = [pool.empty(like.shape, like.dtype) for like in likes]
            method.add_to(totals, own.to(likes[0]), False)
            for index in method.indices:
                if index in self.recomputed:
                    self.add_recomputed(index, totals[0], weights)
                yield index, totals.pop(0)

    def weights_by_method(self, weights: Tensor, dtype: torch.dtype) -> Sequence[Tensor]:
        """For each of `methods`, with zeros for the gradients whose norms were recomputed."""
        reliable = weights.clone()
        for index, samples in self.recomputed.items():
            reliable[index, samples] = 0
        sizes = [len(method.indices) for method in self.methods]
        return reliable.to(dtype).to(self.device)[self.order].split_with_sizes(sizes)

    def add_recomputed(self, index: int, total: Tensor, weights: Tensor) -> None:
        samples = self.recomputed[index]
        # The weight of a huge gradient may be too small for the dtype, but its root is not.
        roots = weights[index, samples].sqrt().to(total)
        for piece, values in self.parameters[index].part(samples.to(total.device)).pieces():
            total.view(-1).addmv_(values.mul_(roots[piece, None]).T, roots[piece])


def _may_be_nonzero(grads: ParameterGrads) -> Tensor:
    """For each sample, whether some use has no factor that is all zeros."""
    found = []
    for use in grads.uses:
        is_nonzero = use.cotangent.reshape(grads.count, -1).any(1)
        if use.input is not None and use.input.is_floating_point():
            is_nonzero &= use.input.reshape(grads.count, -1).any(1)
        found.append(is_nonzero)
    return torch.stack(found).any(0)


def _scaled_squares(values: Tensor) -> Tensor:
    """`(2, samples)`: a power of two near each gradient's largest entry, and its squared norm in that unit.

    It overwrites the gradients.
    """
    largest = torch.linalg.vector_norm(values, math.inf, dim=1).nan_to_num(1.0, 1.0)
    scales = largest.log2().floor().sub(1).exp2().clamp_min(torch.finfo(values.dtype).tiny)
    squares = squared_norms(values.div_(scales[:, None]))
    return torch.stack([scales.to(squares), squares])
