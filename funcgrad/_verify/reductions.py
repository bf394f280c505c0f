"""Entries of a reduction's result, computed a second time by their definition from dense per-sample gradients.

The chunk's per-sample gradients have been compared with plain autograd, so this checks only their reduction. It needs
no further pass of the model, and holds under dropout too.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from funcgrad._errors import TransformError, warn_unverified
from funcgrad._factors.parameter_grads import ParameterGrads
from funcgrad._runtime.autocast import without_autocast
from funcgrad._runtime.devices import widest_float
from funcgrad._runtime.memory import is_out_of_memory
from funcgrad._torch import dispatch_modes
from funcgrad._verify.isolation import outside_the_call
from funcgrad._verify.tolerance import Discrepancy, Tolerance


class Entry(NamedTuple):
    """One scalar entry of the result."""

    found: Tensor
    expected: float
    scale: float
    """The size of the terms that it is the sum of."""


Hash = tuple[Tensor, Tensor]
"""A bucket and a sign for each index."""


class ResultCheck:
    """Checks the first chunk of one call. In each method, `grads` has that chunk's gradients for each parameter."""

    def __init__(self, call: str, device: torch.device, on_pass: Callable[[], None]) -> None:
        self.call = call
        self.device = device
        self.on_pass = on_pass
        self.has_compared = False
        self.has_skipped = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around the comparison and the work on its arguments, which no recording is to repeat."""
        try:
            with dispatch_modes.unrecorded(), outside_the_call(), without_autocast(self.device):
                yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            warn_unverified(f"the check of {self.call} ran out of memory")
        else:
            if self.has_compared:
                self.on_pass()
            elif self.has_skipped:
                warn_unverified(f"the entries of {self.call} that were to be checked are not finite")

    def require(self, grads: Sequence[ParameterGrads], entries: Sequence[Entry]) -> None:
        """Raise if any entry is outside the tolerance. The entries must be of one kind, such as norms."""
        self.compare(entries, dtypes_of(grads))

    def compare(self, entries: Sequence[Entry], dtypes: Iterable[torch.dtype]) -> None:
        """As `require`, for gradients that were computed in these dtypes."""
        # An entry that is out of its dtype's range has no reference.
        given = len(entries)
        entries = [entry for entry in entries if entry.scale < torch.finfo(entry.found.dtype).max / 2]
        self.has_skipped |= len(entries) < given
        tolerance = Tolerance.of([*dtypes, *(entry.found.dtype for entry in entries)], self.device)
        differences = {str(i): abs(float(entry.found) - entry.expected) for i, entry in enumerate(entries)}
        gaps = Discrepancy(differences, {str(i): entry.scale for i, entry in enumerate(entries)}, tolerance)
        for name in gaps.too_large:
            found, expected, _ = entries[int(name)]
            raise TransformError(
                f"{self.call} gives {float(found):.6g} for an entry that is {expected:.6g} by the samples' gradients "
                f"themselves. Either its terms cancel beyond the precision, which float64 mends, or this is a bug in "
                f"funcgrad. Reduce the result of per_sample_grads yourself, or pass verify=False to accept it."
            )
        self.has_compared |= any(entry.scale for entry in entries)

    def written_grads(self, grads: Sequence[ParameterGrads], results: Sequence[Tensor], position: int) -> None:
        """The last sample's gradient has been written to this position of the results."""
        entries = []
        for factors, result in zip(grads, results):
            written = torch.view_as_real(result[position]) if result.is_complex() else result[position]
            grad = _sample_grad(factors, -1)
            gap = _norm(written.reshape(-1).to(grad) - grad)
            entries.append(Entry(written.new_tensor(_norm(grad) + gap), _norm(grad), _norm(grad)))
        self.require(grads, entries)

    def norms(self, grads: Sequence[ParameterGrads], norms: Tensor) -> None:
        """`(samples,)`, or `(samples, parameters)`."""
        self.require(grads, _norm_entries(grads, norms))

    def clipped_sum(
        self, grads: Sequence[ParameterGrads], norms: Tensor, bounds: Tensor, limits: Tensor, totals: Sequence[Tensor]
    ) -> None:
        """Gradients are clipped by `bounds` on their norms.

        `bounds` and `limits` have one row, or one for each parameter.
        """
        self.require(grads, _norm_entries(grads, norms))
        weights = clipping_weights(limits, bounds).expand(len(grads), -1)
        self.require(grads, _sum_entries(grads, weights, totals))

    def moments(self, grads: Sequence[ParameterGrads], means: Sequence[Tensor], deviations: Sequence[Tensor]) -> None:
        """`deviations` are the sums of the squared distances from the means."""
        of_means, of_deviations = [], []
        for factors, mean, deviation in zip(grads, means, deviations):
            if factors.like.numel():
                position = largest_position(factors)
                values = values_at(factors, position)
                of_means.append(Entry(mean[position], float(values.mean()), float(values.abs().mean())))
                squares = (values - values.mean()).square().sum()
                of_deviations.append(Entry(deviation[position], float(squares), float(values.square().sum())))
        self.require(grads, of_means)
        self.require(grads, of_deviations)

    def dots(self, grads: Sequence[ParameterGrads], stacks: Sequence[Tensor], dots: Tensor) -> None:
        """`(samples, k)`, for k directions."""
        if dots.numel():
            self.require(grads, [_dot_entry(grads, (stack[-1] for stack in stacks), dots[-1, -1])])

    def gram(self, grads: Sequence[ParameterGrads], others: Sequence[ParameterGrads], last_row: Tensor) -> None:
        """The products of the last sample with some others, which begin with `others`."""
        for position in dict.fromkeys([0, others[0].count - 1]):
            other = (_sample_grad(factors, position) for factors in others)
            self.require(grads, [_dot_entry(grads, other, last_row[position], is_pair=True)])

    def quadratic_form(self, grads: Sequence[ParameterGrads], times: Callable[[Tensor], Tensor], found: Tensor) -> None:
        """g' A g for the last sample's gradient g, and the matrix A that `times` multiplies a flat vector by."""
        flat = torch.cat([_sample_grad(factors, -1).to(found) for factors in grads])
        self.require(grads, [_dot_entry(grads, times(flat).split([factors.like.numel() for factors in grads]), found)])

    def sketch(
        self, grads: Sequence[ParameterGrads], hashes: Sequence[tuple[Hash, Hash] | None], sketches: Tensor
    ) -> None:
        """A Fourier coefficient of a tensor sketch is a bilinear form of the gradient, read as a matrix."""
        dim = sketches.shape[1]

        def wave(buckets: Tensor, signs: Tensor | float) -> Tensor:
            angles = buckets.cpu().double() * (2 * math.pi / dim)
            return torch.stack([angles.cos(), angles.sin()]) * (signs.cpu() if isinstance(signs, Tensor) else signs)

        expected = size = 0.0
        for factors, pair in zip(grads, hashes):
            if pair is not None:
                grad = _sample_grad(factors, -1)
                left, right = (wave(*side).to(grad) for side in pair)
                forms = left @ grad.view(left.shape[1], -1) @ right.T
                expected += float(forms[0, 0] - forms[1, 1])
                size = math.hypot(size, _norm(grad))
        found = wave(torch.arange(dim, device="cpu"), 1.0)[0] @ sketches[-1].cpu().double()
        self.require(grads, [Entry(found.to(sketches.dtype), expected, size)])

    def outer_product_sum(
        self, grads: Sequence[ParameterGrads], vector: Sequence[Tensor], products: Sequence[ParameterGrads]
    ) -> None:
        """The sum of g g' v over the per-sample gradients g."""
        slopes = _dot_products(grads, vector)
        self.require(grads, [_dot_entry(grads, vector, slopes[-1].to(grads[0].like.dtype))])
        totals = [factors.dense() for factors in products]
        self.require(grads, _sum_entries(grads, slopes.expand(len(grads), -1), totals))

    def eigenvalues(
        self, grads: Sequence[ParameterGrads], pairs: Iterable[tuple[Tensor, dict[int, Tensor]]], scale: float
    ) -> None:
        """Each eigenvalue is `scale` times the sum of the gradients' squared projections on its eigenvector.

        An eigenvector has parts for only some parameters.
        """
        entries = []
        for value, vector in pairs:
            if length := math.hypot(*map(_norm, vector.values())):
                slopes = _dot_products([grads[index] for index in vector], [part / length for part in vector.values()])
                expected = scale * float(slopes.square().sum())
                entries.append(Entry(value, expected, expected))
        self.require(grads, entries)


def dtypes_of(grads: Sequence[ParameterGrads]) -> set[torch.dtype]:
    return {t.dtype for factors in grads for t in (factors.like, *(use.cotangent for use in factors.uses))}


def clipping_weights(limits: Tensor, bounds: Tensor) -> Tensor:
    return (limits.cpu().double() / bounds.cpu().double()).clamp(max=1)


def _sample_grad(grads: ParameterGrads, sample: int) -> Tensor:
    sample %= grads.count
    return grads.part(slice(sample, sample + 1)).dense()[0].to(widest_float(grads.like.device))


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=widest_float(tensor.device)))


def _dot_products(grads: Sequence[ParameterGrads], vector: Sequence[Tensor]) -> Tensor:
    """Each sample's gradient times the vector, in float64 on the host."""
    return torch.stack([factors.dots(part[None])[:, 0].cpu().double() for factors, part in zip(grads, vector)]).sum(0)


def largest_position(grads: ParameterGrads) -> int:
    """The flat index of the largest entry of the last sample's gradient."""
    return int(_sample_grad(grads, -1).abs().argmax())


def values_at(grads: ParameterGrads, position: int) -> Tensor:
    """One entry of each sample's gradient, in float64 on the host. No gradient is materialised."""
    unit = grads.like.new_zeros(grads.like.numel())
    unit[position] = 1
    return _dot_products([grads], [unit])


def _norm_entries(grads: Sequence[ParameterGrads], norms: Tensor) -> list[Entry]:
    sizes = [_norm(_sample_grad(factors, -1)) for factors in grads]
    if norms.ndim == 1:
        return [Entry(norms[-1], math.hypot(*sizes), math.hypot(*sizes))]
    return [Entry(found, size, size) for found, size in zip(norms[-1], sizes)]


def _sum_entries(grads: Sequence[ParameterGrads], weights: Tensor, totals: Sequence[Tensor]) -> list[Entry]:
    entries = []
    for factors, own_weights, total in zip(grads, weights, totals):
        if factors.like.numel():
            position = largest_position(factors)
            values = values_at(factors, position)
            terms = own_weights * values
            entries.append(Entry(total.reshape(-1)[position], float(terms.sum()), float(terms.abs().sum())))
    return entries


def _dot_entry(
    grads: Sequence[ParameterGrads], vector: Iterable[Tensor], found: Tensor, is_pair: bool = False
) -> Entry:
    """The last sample's gradient times a vector.

    The rounding error of a product of two gradients is proportional to their norms.
    """
    expected = terms_norm = grad_norm = vector_norm = 0.0
    for factors, part in zip(grads, vector):
        grad = _sample_grad(factors, -1)
        terms = grad * part.reshape(-1).to(grad)
        expected += float(terms.sum())
        terms_norm = math.hypot(terms_norm, _norm(terms))
        grad_norm = math.hypot(grad_norm, _norm(grad))
        vector_norm = math.hypot(vector_norm, _norm(part))
    size = 1 if is_pair else max(1, sum(factors.like.numel() for factors in grads))
    return Entry(found, expected, abs(expected) + terms_norm + grad_norm * vector_norm / math.sqrt(size))
