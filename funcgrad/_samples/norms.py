"""Norms of rows, with a bound on their rounding, and weighted sums of the very rows that were measured.

A row sum_t l_t r_t' has the squared norm sum_ts <l_t, l_s> <r_t, r_s>, rounded by up to eps S^2, where
S = sum_t |l_t| |r_t|. Independent terms give S^2 near T times the squared norm. Far beyond that, they cancel, and that
sample's row is written out and measured directly.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from funcgrad._engine.factors import Outer, write_rows
from funcgrad._engine.parameter_rows import TRAFFIC, ParameterRows, term_products

_CANCELLATION = 8
_BLOCK = 1024
_KEPT_BYTES = 32 << 20


def _direct_squares(rows: Tensor, careful: bool) -> Tensor:
    """Torch adds up a long norm in its own dtype, which loses digits, so blocks are added in float64."""
    whole = rows.shape[1] - rows.shape[1] % _BLOCK
    wide = torch.float64 if careful else None
    blocks = torch.linalg.vector_norm(rows[:, :whole].unflatten(1, (-1, _BLOCK)), dim=2, dtype=wide)
    rest = torch.linalg.vector_norm(rows[:, whole:], dim=1, keepdim=True, dtype=wide)
    return torch.cat([blocks, rest], 1).double().square().sum(1)


def _factored_squares(outers: list[Outer]) -> Tensor:
    """`(2, samples)`: the squared norms, and S^2."""
    squares, sizes = [], []
    for outer in outers:
        if outer.right.shape[1] == 1 and outer.left.ndim == 3:
            products = (_direct_squares(outer.left[:, 0], False) * _direct_squares(outer.right[:, 0], False))[
                :, None, None
            ]
        else:
            products = term_products(outer, outer)
        squares.append(products.sum(2).sum(1, dtype=torch.float64))
        sizes.append(products.diagonal(0, 1, 2).sqrt().sum(1, dtype=torch.float64))
    squares += [
        2 * term_products(*pair).sum(2).sum(1, dtype=torch.float64) for pair in itertools.combinations(outers, 2)
    ]
    return torch.stack([torch.stack(squares).sum(0), torch.stack(sizes).sum(0).square()])


class _Measured:
    def __init__(self, rows: ParameterRows, room: float | None) -> None:
        """`room` is the bytes of rows that may be kept for a weighted sum; None if no sum will follow."""
        self.rows, self.kept, self.direct = rows, None, None
        fits = rows.count * rows.size * rows.like.element_size() <= (room or 0)
        # Kept rows make the sum nearly free, and otherwise each way multiplies the factors out once more.
        direct_cost = TRAFFIC * rows.size if fits else rows.dense_cost
        self.factored = bool(rows.uses) and rows.terms**2 * rows.width < direct_cost
        if self.factored:
            parts = [_factored_squares(outers) for _, outers in rows.outers(rows.terms**2)]
            self.squares, sizes = torch.cat(parts, 1)
            self.slack = sizes * torch.finfo(rows.like.dtype).eps
            self.doubtful = ~((sizes <= _CANCELLATION * rows.terms * self.squares) & self.squares.isfinite())
            return
        if not rows.uses:
            self.squares = rows.like.new_zeros(rows.count, dtype=torch.float64)
        elif fits:
            self.kept = rows.dense()
            self.squares = _direct_squares(self.kept, False)
        else:
            self.squares = torch.cat([_direct_squares(piece, False) for _, piece in rows.pieces()])
        self.slack, self.doubtful = torch.zeros_like(self.squares), self.squares.isinf()

    def settle(self) -> None:
        """Measure the doubtful samples again. float64 also tells a square that overflowed from a row that did."""
        self.direct = chosen = self.doubtful.nonzero()[:, 0]
        self.squares[chosen] = torch.cat([_direct_squares(piece, True) for _, piece in self.rows.part(chosen).pieces()])
        self.slack[chosen] = 0

    def add_to(self, total: Tensor, weights: Tensor, add: bool) -> None:
        weights, rows = weights.to(total), self.rows
        if self.kept is not None:
            total.view(-1).addmv_(self.kept.T, weights, beta=int(add))
            return
        rest = weights if self.direct is None else weights.index_fill(0, self.direct, 0)
        write_rows([(0, use) for use in rows.merged(rest)] if self.factored else [], [total[None]], add)
        if self.factored and self.direct is not None:
            rows, weights = rows.part(self.direct), weights[self.direct]
        for piece, values in rows.pieces() if rows.uses and (self.direct is not None or not self.factored) else ():
            total.view(-1).addmv_(values.T, weights[piece])


class Norms:
    """The squared norms of a chunk's rows, `(parameters, samples)` in float64, and how much larger they may be."""

    def __init__(self, parameters: Sequence[ParameterRows], for_sum: bool) -> None:
        self.parts: list[_Measured] = []
        room = _KEPT_BYTES if for_sum else None
        for rows in parameters:
            self.parts.append(part := _Measured(rows, room))
            room = room if room is None or part.kept is None else room - part.kept.nbytes
        device = parameters[0].like.device
        # One wait for the device, not one for each parameter.
        doubts = torch.stack([part.doubtful.to(device) for part in self.parts]).any(1).tolist()
        for part in itertools.compress(self.parts, doubts):
            part.settle()
        self.squares = torch.stack([part.squares.to(device) for part in self.parts])
        self.slack = torch.stack([part.slack.to(device) for part in self.parts])

    def add_to(self, totals: Sequence[Tensor], weights: Tensor, add: bool) -> None:
        """Put each parameter's sum of rows, weighted by `(parameters, samples)`, in its total, or add it."""
        for part, total, own in zip(self.parts, totals, weights):
            part.add_to(total, own, add)
