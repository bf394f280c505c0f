"""Whether a route's loss and gradient are those of the untouched model, and if not, which of the two is right."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from funcgrad._engine.reference import Reference, gradient_of
from funcgrad._model.batch import Batch
from funcgrad._runtime.devices import rounding
from funcgrad._runtime.interrupts import Undo
from funcgrad._runtime.random import RandomState
from funcgrad._runtime.sizes import norms_of
from funcgrad._torch import operators
from funcgrad._torch.steady import SoftmaxIn

LOSS = 0
"""In a list of tensors or sizes, the loss comes first, and the gradient of each parameter follows."""

Tensors = Callable[[int], Tensor]
"""Gives one of those tensors by its place, so that a whole gradient need not be written out at once."""

# How far beyond the plain model's own variation a difference must lie.
_MARGIN = 4
_REPEATS = 3


class Tolerance(NamedTuple):
    eps: float
    """Of the coarsest arithmetic."""

    @classmethod
    def of(cls, dtypes: Iterable[torch.dtype], device: torch.device) -> "Tolerance":
        inexact = [dtype for dtype in set(dtypes) if dtype.is_floating_point or dtype.is_complex]
        return cls(max(2 * rounding(dtype, device) for dtype in inexact))

    @property
    def relative(self) -> float:
        """Two ways of computing one gradient share at least half their digits, less a little."""
        return min(max(3 * math.sqrt(self.eps), 1e-5), 0.2)

    def allowed(self, sizes: Sequence[float]) -> list[float]:
        """The largest difference for each tensor of these norms."""
        whole = math.hypot(*filter(math.isfinite, sizes[LOSS + 1 :]))
        # A gradient that is zero in exact arithmetic, as that of a key's bias is, has the rounding of the others.
        floors = [0.0] + [min(10 * self.relative, 0.05) * whole] * (len(sizes) - 1)
        return [self.relative * (size + floor) + min(10 * self.eps, 1e-6) for size, floor in zip(sizes, floors)]


class Untouched:
    """Runs of the untouched model on one batch. Each starts from the same random state, unless it is to go on."""

    def __init__(self, reference: Reference, batch: Batch, random: RandomState) -> None:
        self.reference = reference
        self.batch = batch
        self.random = random
        self.params = list(reference.bound.originals.values())

    def tensors(self, new_draws: bool = False) -> list[Tensor]:
        """The loss and the gradient. Only the loss where stock autograd raises, as on a loop that writes in place."""
        if not new_draws:
            self.random.rewind()
        with self.reference.running(self.batch) as (compute, params):
            loss = compute()
            try:
                return [loss.detach(), *gradient_of(loss, params).values()]
            except RuntimeError:
                return [loss.detach()]

    def loss(self) -> float:
        self.random.rewind()
        return float(self.reference.loss(self.batch))

    @contextmanager
    def moved(self, shifts: dict[int, Tensor], step: float) -> Iterator[None]:
        """With the real parameters at these places shifted, since copies would lose what the model ties to them."""
        before = {place: self.params[place - 1].detach().clone() for place in shifts}

        def restore() -> None:
            for place, values in before.items():
                self.params[place - 1].data.copy_(values)

        with Undo(restore):
            for place, shift in shifts.items():
                self.params[place - 1].data.add_(shift, alpha=step)
            yield

    def variation(self, plain: Sequence[Tensor], tolerance: Tolerance) -> list[float]:
        """How far the plain tensors move for no reason: with other draws, and with parameters that round otherwise.

        That is far where a ReLU is at its kink, or where the loss is badly conditioned. A softmax over a vocabulary
        adds an error of its own, which does not move.
        """
        generator = torch.Generator().manual_seed(0)
        shifts = {}
        for place, p in enumerate(self.params, LOSS + 1):
            signs = torch.randint(2, p.shape, generator=generator, dtype=torch.int8, device="cpu") * 2 - 1
            shifts[place] = p.detach() * signs.to(p.device)
        found = []
        for step in (1, -1):
            with self.moved(shifts, step * min(32 * tolerance.eps, 2**-7)):
                found.append(gaps(self.tensors().__getitem__, plain))
        if self.random.has_moved():
            found += [gaps(self.tensors(new_draws=True).__getitem__, plain) for _ in range(_REPEATS)]
        if operators.CAN_LISTEN:
            found.append(self.softmax_error())
        return [_MARGIN * max(sizes) for sizes in zip(*found)]

    def softmax_error(self) -> list[float]:
        """What stock `log_softmax` is off by. Both runs are listened to, so that nothing else tells them apart."""
        with SoftmaxIn(torch.float32):
            stock = self.tensors()
        with SoftmaxIn(torch.float64):
            return gaps(stock.__getitem__, self.tensors())

    def sides_with(self, ours: Tensors, plain: Sequence[Tensor], places: Sequence[int], tolerance: Tolerance) -> bool:
        """Whether finite differences of the plain loss confirm our gradient, at each place where the two differ."""
        directions = {}
        for place in places:
            difference = ours(place) - plain[place]
            directions[place] = difference / _largest(difference) * max(_largest(self.params[place - 1]), 0.1)
        our_slope = sum(_dot(ours(place), direction) for place, direction in directions.items())
        plain_slope = sum(_dot(plain[place], direction) for place, direction in directions.items())
        if not math.isfinite(our_slope):
            return False
        agreeing = 0
        # A step is too long where the loss curves, and too short where it rounds. Two in the middle must agree.
        for step in (tolerance.eps ** (1 / 3) * 4.0**power for power in range(1, -4, -1)):
            with self.moved(directions, step):
                ahead = self.loss()
            with self.moved(directions, -step):
                behind = self.loss()
            agreeing += abs((ahead - behind) / (2 * step) - our_slope) < 0.02 * abs(our_slope - plain_slope)
        return agreeing >= 2


def gaps(ours: Tensors, plain: Sequence[Tensor]) -> list[float]:
    return norms_of(ours(place) - tensor for place, tensor in enumerate(plain))


def exceeding(differences: Sequence[float], allowed: Sequence[float]) -> list[int]:
    """The places that differ too much. One where the plain tensor is not finite has no reference."""
    return [place for place, limit in enumerate(allowed) if math.isfinite(limit) and not differences[place] <= limit]


def _largest(tensor: Tensor) -> float:
    return float(tensor.detach().abs().max())


def _dot(a: Tensor, b: Tensor) -> float:
    wide = torch.promote_types(a.dtype, torch.float32)
    return float((a.to(wide).conj() * b.to(wide)).sum().real)
