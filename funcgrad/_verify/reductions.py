"""Entries of a reduction's result, computed a second time from dense rows and by their definition.

The chunk's rows have been held against plain autograd, so this checks what a call makes of them. It needs no further
pass of the model, and holds under dropout too.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from funcgrad._errors import TransformError
from funcgrad._runtime.autocast import without_autocast
from funcgrad._runtime.devices import widest_float
from funcgrad._runtime.memory import is_out_of_memory
from funcgrad._torch import listening
from funcgrad._verify.isolation import outside_the_call
from funcgrad._verify.tolerance import Gaps, Tolerance


class Use(Protocol):
    @property
    def cotangent(self) -> Tensor: ...


class Rows(Protocol):
    """One parameter's gradients for some samples, as factors."""

    @property
    def uses(self) -> Sequence[Use]: ...
    @property
    def like(self) -> Tensor: ...
    @property
    def count(self) -> int: ...
    def part(self, samples: slice) -> Self: ...
    def dense(self) -> Tensor: ...
    def dots(self, stack: Tensor) -> Tensor: ...


class Entry(NamedTuple):
    """A number of the result."""

    found: Tensor
    expected: float
    scale: float
    """The size of the terms that it is the sum of."""


Hash = tuple[Tensor, Tensor]
"""A bucket and a sign for each index."""


class ResultCheck:
    """For the first chunk of one call. Each comparison takes that chunk's rows, with an entry for each parameter."""

    def __init__(self, call: str, device: torch.device, on_pass: Callable[[], None]) -> None:
        self.call = call
        self.device = device
        self.on_pass = on_pass
        self.has_compared = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around the comparison and the work on its arguments, which no recording is to repeat."""
        try:
            with listening.unrecorded(), outside_the_call(), without_autocast(self.device):
                yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        else:
            if self.has_compared:
                self.on_pass()

    def require(self, rows: Sequence[Rows], entries: Sequence[Entry]) -> None:
        """Raise if any of these entries, which have one unit, is off."""
        dtypes = [t.dtype for own in rows for t in (own.like, *(use.cotangent for use in own.uses))]
        # An entry that is out of its dtype's range has no reference.
        entries = [entry for entry in entries if entry.scale < torch.finfo(entry.found.dtype).max / 2]
        tolerance = Tolerance.of([*dtypes, *(entry.found.dtype for entry in entries)], self.device)
        differences = {str(i): abs(float(entry.found) - entry.expected) for i, entry in enumerate(entries)}
        gaps = Gaps(differences, {str(i): entry.scale for i, entry in enumerate(entries)}, tolerance)
        for name in gaps.too_large:
            found, expected, _ = entries[int(name)]
            raise TransformError(
                f"{self.call} gives {float(found):.6g} for an entry that is {expected:.6g} by the samples' gradients "
                f"themselves. Either its terms cancel beyond the precision, which float64 mends, or this is a bug in "
                f"funcgrad. Reduce the result of per_sample_grads yourself, or pass verify=False to accept it."
            )
        self.has_compared |= any(entry.scale for entry in entries)

    def dense_rows(self, rows: Sequence[Rows], results: Sequence[Tensor], place: int) -> None:
        """The last row has been written to this place of the results."""
        entries = []
        for own, result in zip(rows, results):
            written = torch.view_as_real(result[place]) if result.is_complex() else result[place]
            row = _row(own, -1)
            gap = _norm(written.reshape(-1).to(row) - row)
            entries.append(Entry(written.new_tensor(_norm(row) + gap), _norm(row), _norm(row)))
        self.require(rows, entries)

    def norms(self, rows: Sequence[Rows], norms: Tensor) -> None:
        """`(samples,)`, or `(samples, parameters)`."""
        self.require(rows, _norm_entries(rows, norms))

    def clipped_sum(
        self, rows: Sequence[Rows], norms: Tensor, bounds: Tensor, limits: Tensor, totals: Sequence[Tensor]
    ) -> None:
        """Rows are clipped by `bounds` on their norms. Those and `limits` have one row, or one for each parameter."""
        self.require(rows, _norm_entries(rows, norms))
        weights = (limits.cpu().double() / bounds.cpu().double()).clamp(max=1).expand(len(rows), -1)
        self.require(rows, _sum_entries(rows, weights, totals))

    def moments(self, rows: Sequence[Rows], means: Sequence[Tensor], deviations: Sequence[Tensor]) -> None:
        """`deviations` are the sums of the squared distances from the means."""
        of_means, of_deviations = [], []
        for own, mean, deviation in zip(rows, means, deviations):
            if own.like.numel():
                place, values = _column(own)
                of_means.append(Entry(mean[place], float(values.mean()), float(values.abs().mean())))
                squares = (values - values.mean()).square().sum()
                of_deviations.append(Entry(deviation[place], float(squares), float(values.square().sum())))
        self.require(rows, of_means)
        self.require(rows, of_deviations)

    def dots(self, rows: Sequence[Rows], stacks: Sequence[Tensor], dots: Tensor) -> None:
        """`(samples, k)`, for k directions."""
        if dots.numel():
            self.require(rows, [_dot_entry(rows, (stack[-1] for stack in stacks), dots[-1, -1])])

    def gram(self, rows: Sequence[Rows], others: Sequence[Rows], last_row: Tensor) -> None:
        """The products of the last sample with some others, which begin with `others`."""
        for place in dict.fromkeys([0, others[0].count - 1]):
            self.require(rows, [_dot_entry(rows, (_row(own, place) for own in others), last_row[place], is_pair=True)])

    def quadratic_form(self, rows: Sequence[Rows], times: Callable[[Tensor], Tensor], found: Tensor) -> None:
        """Of the last row, under the matrix that `times` multiplies a flat vector by."""
        flat = torch.cat([_row(own, -1).to(found) for own in rows])
        self.require(rows, [_dot_entry(rows, times(flat).split([own.like.numel() for own in rows]), found)])

    def sketch(self, rows: Sequence[Rows], hashes: Sequence[tuple[Hash, Hash] | None], sketches: Tensor) -> None:
        """A Fourier coefficient of a tensor sketch is a bilinear form of the gradient, read as a matrix."""
        dim = sketches.shape[1]

        def wave(buckets: Tensor, signs: Tensor | float) -> Tensor:
            angles = buckets.cpu().double() * (2 * math.pi / dim)
            return torch.stack([angles.cos(), angles.sin()]) * (signs.cpu() if isinstance(signs, Tensor) else signs)

        expected = size = 0.0
        for own, pair in zip(rows, hashes):
            if pair is not None:
                row = _row(own, -1)
                left, right = (wave(*side).to(row) for side in pair)
                forms = left @ row.view(left.shape[1], -1) @ right.T
                expected += float(forms[0, 0] - forms[1, 1])
                size = math.hypot(size, _norm(row))
        found = wave(torch.arange(dim, device="cpu"), 1.0)[0] @ sketches[-1].cpu().double()
        self.require(rows, [Entry(found.to(sketches.dtype), expected, size)])

    def outer_product_sum(self, rows: Sequence[Rows], vector: Sequence[Tensor], products: Sequence[Rows]) -> None:
        """The sum of g g' v over the rows g."""
        slopes = _slopes(rows, vector)
        self.require(rows, [_dot_entry(rows, vector, slopes[-1].to(rows[0].like.dtype))])
        self.require(rows, _sum_entries(rows, slopes.expand(len(rows), -1), [own.dense() for own in products]))

    def eigenvalues(
        self, rows: Sequence[Rows], pairs: Iterable[tuple[Tensor, dict[int, Tensor]]], scale: float
    ) -> None:
        """Each is `scale` times the sum of the rows' squared parts along its vector, which some parameters have."""
        entries = []
        for value, vector in pairs:
            if length := math.hypot(*map(_norm, vector.values())):
                slopes = _slopes([rows[index] for index in vector], [part / length for part in vector.values()])
                expected = scale * float(slopes.square().sum())
                entries.append(Entry(value, expected, expected))
        self.require(rows, entries)


def _row(rows: Rows, sample: int) -> Tensor:
    sample %= rows.count
    return rows.part(slice(sample, sample + 1)).dense()[0].to(widest_float(rows.like.device))


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=widest_float(tensor.device)))


def _slopes(rows: Sequence[Rows], vector: Sequence[Tensor]) -> Tensor:
    """Of each sample along the vector, in float64 on the host."""
    return torch.stack([own.dots(part[None])[:, 0].cpu().double() for own, part in zip(rows, vector)]).sum(0)


def _column(rows: Rows) -> tuple[int, Tensor]:
    """The place of the last row's largest entry, and what each row has there. No other row is written out."""
    place = int(_row(rows, -1).abs().argmax())
    unit = rows.like.new_zeros(rows.like.numel())
    unit[place] = 1
    return place, _slopes([rows], [unit])


def _norm_entries(rows: Sequence[Rows], norms: Tensor) -> list[Entry]:
    sizes = [_norm(_row(own, -1)) for own in rows]
    if norms.ndim == 1:
        return [Entry(norms[-1], math.hypot(*sizes), math.hypot(*sizes))]
    return [Entry(found, size, size) for found, size in zip(norms[-1], sizes)]


def _sum_entries(rows: Sequence[Rows], weights: Tensor, totals: Sequence[Tensor]) -> list[Entry]:
    entries = []
    for own, own_weights, total in zip(rows, weights, totals):
        if own.like.numel():
            place, values = _column(own)
            terms = own_weights * values
            entries.append(Entry(total.reshape(-1)[place], float(terms.sum()), float(terms.abs().sum())))
    return entries


def _dot_entry(rows: Sequence[Rows], vector: Iterable[Tensor], found: Tensor, is_pair: bool = False) -> Entry:
    """The last row times a vector. The product of a pair of rows rounds in proportion to their norms."""
    expected = by_chance = row_norm = vector_norm = 0.0
    for own, part in zip(rows, vector):
        row = _row(own, -1)
        terms = row * part.reshape(-1).to(row)
        expected += float(terms.sum())
        by_chance = math.hypot(by_chance, _norm(terms))
        row_norm = math.hypot(row_norm, _norm(row))
        vector_norm = math.hypot(vector_norm, _norm(part))
    size = 1 if is_pair else max(1, sum(own.like.numel() for own in rows))
    return Entry(found, expected, abs(expected) + by_chance + row_norm * vector_norm / math.sqrt(size))
