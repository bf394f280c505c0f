"""Three ways to measure rows on their device, each with a weighted sum of the very rows that it measured."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from funcgrad._engine.factors import Convolution, Embedding, Factors, Linear, Outer, write_rows
from funcgrad._engine.parameter_rows import TRAFFIC, ParameterRows, left_products
from funcgrad._runtime import devices
from funcgrad._runtime.memory import allocate
from funcgrad._torch import foreach

_BLOCK = 1024


class _Room(NamedTuple):
    kept: int
    """The bytes of rows that may stay written out."""
    small: int
    """Rows and factors within this many bytes take less time to move than a few launches do."""


_ROOM = {"cpu": _Room(32 << 20, 256 << 10)}
_ROOM_ELSEWHERE = _Room(256 << 20, 8 << 20)


def squares_of(rows: Tensor) -> Tensor:
    """Over the last axis. Torch adds up a long norm in its own dtype, which loses digits, so this goes by blocks."""
    size = rows.shape[-1]
    blocks = []
    if whole := size - size % _BLOCK:
        blocks.append(torch.linalg.vector_norm(rows[..., :whole].unflatten(-1, (-1, _BLOCK)), dim=-1))
    if size % _BLOCK or not size:
        blocks.append(torch.linalg.vector_norm(rows[..., whole:], dim=-1, keepdim=True))
    return _joined(blocks, -1).to(devices.widest_float(rows.device)).square().sum(-1)


def _joined(tensors: list[Tensor], axis: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, axis)


class Written:
    """Parameters of one shape whose rows stay written out, so that a few launches serve them all."""

    def __init__(self, places: list[int], group: list[ParameterRows]) -> None:
        self.places = places
        first = group[0]
        shape = len(group), first.count, first.size
        if len(group) == 1:
            self.rows = first.dense().view(shape)
        elif _is_small(first):
            self.rows = _as_more_samples(group).dense().view(shape)
        else:
            self.rows = allocate(shape, first.like)
            for rows, out in zip(group, self.rows):
                rows.dense(out)
        self.squares = squares_of(self.rows)

    def add_to(self, totals: Sequence[Tensor], weights: Tensor, add: bool) -> None:
        """`totals` and `weights`, `(parameters, samples)`, are those of `places`."""
        if len(totals) == 1:
            totals[0].view(-1).addmv_(self.rows[0].T, weights[0], beta=int(add))
            return
        sums = torch.bmm(weights[:, None], self.rows).view(len(totals), *totals[0].shape)
        (foreach.add if add else foreach.copy)(totals, sums.unbind())


def _as_more_samples(group: list[ParameterRows]) -> ParameterRows:
    """The rows of parameters with factors alike, one after the other, as if they were those of one."""
    uses = []
    for alike in zip(*(rows.uses for rows in group)):
        inputs = None if alike[0].input is None else torch.cat([use.input for use in alike])
        uses.append(alike[0].with_tensors(inputs, torch.cat([use.cotangent for use in alike])))
    return ParameterRows(uses, group[0].like, len(group) * group[0].count)


class Streamed:
    """A parameter whose rows are written out a few at a time: once for their norms, and again for their sum."""

    def __init__(self, place: int, rows: ParameterRows) -> None:
        self.places = [place]
        self.rows = rows
        self.squares = _joined([squares_of(values) for _, values in rows.pieces()])[None]

    def add_to(self, totals: Sequence[Tensor], weights: Tensor, add: bool) -> None:
        for piece, values in self.rows.pieces():
            totals[0].view(-1).addmv_(values.T, weights[0, piece], beta=int(add or piece.start > 0))


class Factored:
    """A parameter whose rows are never written out.

    A row sum_t l_t r_t' has the squared norm sum_ts <l_t, l_s> <r_t, r_s>. `sums` is `(3, samples)`: that square;
    S^2, where S = sum_t |l_t| |r_t|, which bounds its rounding; and sum_t |l_t|^2 + |r_t|^2, which bounds how much a
    product that underflowed is then magnified.
    """

    def __init__(self, place: int, rows: ParameterRows) -> None:
        self.places = [place]
        self.rows = rows
        self.sums = _joined([_factored_sums(outers) for _, outers in rows.outers(2 * rows.terms**2)], 1)

    def add_to(self, totals: Sequence[Tensor], weights: Tensor, add: bool) -> None:
        rows, total = self.rows, totals[0]
        convolves = any(isinstance(use, Convolution) for use in rows.uses)
        rounding = (devices.rounding if convolves else devices.matmul_rounding)(total.dtype, total.device)
        if rounding < torch.finfo(total.dtype).eps:
            write_rows([(0, use) for use in rows.merged(weights[0])], [total[None]], add)
            return
        # Under TF32 the terms would be rounded, and their sum would not be the row that was measured.
        for piece, outers in rows.outers(4 * rows.terms * rows.width):
            uses = [(0, use) for outer in outers for use in _unrounded(outer, weights[0, piece])]
            write_rows(uses, [total.view(1, *rows.matrix)], add or piece.start > 0)


def _unrounded(outer: Outer, weights: Tensor) -> Iterator[Factors]:
    """Factors of one sample, whose row is the weighted sum of these, and which no matrix product rounds."""
    left, right = outer.left, outer.right * weights[:, None, None]
    if left.ndim == 2:
        yield Embedding(left[None], right[None])
        return
    for left_part, right_part in devices.exact_operands(left, right):
        yield Linear(right_part[None], left_part[None])


def _factored_sums(outers: list[Outer]) -> Tensor:
    wide = devices.widest_float(outers[0].right.device)
    each = []
    for outer in outers:
        if outer.right.shape[1] == 1 and outer.left.ndim == 3:
            lefts, rights = (squares_of(vectors)[:, None] for vectors in outer)
        else:
            lefts, rights = _gram_matrices(outer, outer)
        magnitudes = lefts.diagonal(0, 1, 2) + rights.diagonal(0, 1, 2)
        products = rights.mul_(lefts)
        each.append(torch.stack([products.sum(2), products.diagonal(0, 1, 2).sqrt(), magnitudes]).to(wide))
    sums = _joined(each, 2).sum(2)
    for pair in itertools.combinations(outers, 2):
        lefts, rights = _gram_matrices(*pair)
        sums[0].add_(rights.mul_(lefts).sum(2).sum(1, dtype=wide), alpha=2)
    sums[1].square_()
    return sums


def _gram_matrices(a: Outer, b: Outer) -> tuple[Tensor, Tensor]:
    return left_products(a, b, devices.full_matmul), devices.full_matmul(a.right, b.right.mT)


def _room(rows: ParameterRows) -> _Room:
    return _ROOM.get(rows.like.device.type, _ROOM_ELSEWHERE)


def _written_bytes(rows: ParameterRows) -> int:
    return rows.count * rows.size * rows.like.element_size()


def _is_small(rows: ParameterRows) -> bool:
    factors = sum(use.cotangent.nbytes + (0 if use.input is None else use.input.nbytes) for use in rows.uses)
    return max(factors, _written_bytes(rows)) <= _room(rows).small


def _form(rows: ParameterRows) -> tuple[object, ...]:
    """Equal for parameters whose factors can be joined."""
    uses = [
        (use.kind(), use.cotangent.shape, None if use.input is None else (use.input.shape, use.input.dtype))
        for use in rows.uses
    ]
    return rows.like.shape, rows.like.dtype, rows.like.device, *uses


def measure(parameters: Sequence[ParameterRows], for_sum: bool) -> tuple[list[Written | Streamed], list[Factored]]:
    """Each parameter that has a use, in the way that costs it least."""
    groups: defaultdict[tuple[object, ...], list[int]] = defaultdict(list)
    direct: list[Written | Streamed] = []
    factored = []
    taken = 0
    for place, rows in enumerate(parameters):
        if not rows.uses:
            continue
        size = _written_bytes(rows)
        room = _room(rows)
        may_stay = taken + size <= room.kept and (for_sum or size <= room.small)
        # Rows that stay make the sum nearly free. Otherwise each way multiplies the factors out once more.
        direct_cost = TRAFFIC * rows.size if may_stay and for_sum else rows.dense_cost
        if rows.terms**2 * rows.width < direct_cost and not (may_stay and _is_small(rows)):
            factored.append(Factored(place, rows))
        elif may_stay:
            groups[_form(rows)].append(place)
            taken += size
        else:
            direct.append(Streamed(place, rows))
    direct += [Written(places, [parameters[place] for place in places]) for places in groups.values()]
    return direct, factored
