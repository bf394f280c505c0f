"""Powers and determinants of matrices M = D + delta v v', with D diagonal, in time linear in their size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from funcgrad._linalg.coefficients import Scalar

OuterProducts = Iterator[tuple[Tensor, Tensor]]
"""Pairs x, y of shape `(m, n)`. For matrix i they stand for the sum of `x[i] y[i]'`."""


@dataclass(frozen=True, eq=False)
class RankOneUpdates:
    """m matrices of size n, which share v and delta."""

    d: Tensor
    """`(m, n)`: the diagonal of each D."""
    v: Tensor
    """`(n,)`, of unit length."""
    delta: Scalar

    def determinant_ratios(self, t: float = 0.0) -> Tensor:
        """`(m, 1)`: det(M + t) / det(D + t) = 1 + delta v' (D + t)^-1 v, in a form that does not cancel."""
        return ((self.d + self.delta + t) / (self.d + t)) @ self.v.square()[:, None]

    def is_positive_definite(self) -> bool:
        """Whether every D and every M is. All that follows needs it."""
        return bool((self.d > 0).all() & (self.determinant_ratios() > 0).all())

    def smallest(self) -> Tensor:
        """A lower bound on all eigenvalues: the norm of M^-1 is at most that of D^-1 plus that of its correction."""
        if not self.d.numel():
            return self.d.new_full((), math.inf)
        growth = _row_dots(*self._resolvent_correction(0.0)).clamp(min=0)
        return 1 / (1 / self.d.amin(1, keepdim=True) + growth).max()

    def logdet(self) -> Tensor:
        """Of all the matrices together."""
        return self.d.log().sum() + self.determinant_ratios().log().sum()

    def power_times(self, exponent: float, rows: Tensor) -> Tensor:
        """Each matrix's power times its own row of `(..., m, n)`."""
        products = rows * self.d.pow(exponent)
        for x, y in self.corrections(exponent):
            products.addcmul_(x, _row_dots(y, rows))
        return products

    def corrections(self, exponent: float) -> OuterProducts:
        """M^p - D^p. A fraction of at most a half is an integral, and each whole step is one more factor."""
        steps = round(exponent)
        fraction = exponent - steps
        sign = 1 if steps >= 0 else -1
        # M^sign = D^sign + g h'
        diagonal = self.d.pow(sign)
        if sign == 1:
            g, h = (self.delta * self.v).expand_as(self.d), self.v.expand_as(self.d)
        else:
            g, h = self._resolvent_correction(0.0)

        def times_factors(x: Tensor, count: int) -> Tensor:
            for _ in range(count):
                x = diagonal * x + g * _row_dots(h, x)
            return x

        for x, y in self._fractional_corrections(fraction):
            yield times_factors(x, abs(steps)), y
        # With F = M^sign and E = D^sign, F^k - E^k is the sum over j of F^(k - 1 - j) g h' E^j.
        for j in range(abs(steps)):
            yield times_factors(g, abs(steps) - 1 - j), h * self.d.pow(fraction + sign * j)

    def _resolvent_correction(self, t: float) -> tuple[Tensor, Tensor]:
        """(M + t)^-1 - (D + t)^-1, by the formula of Sherman and Morrison."""
        u = self.v / (self.d + t)
        return u * (-self.delta / self.determinant_ratios(t)), u

    def _fractional_corrections(self, fraction: float) -> OuterProducts:
        """M^a - D^a = -sin(pi a) / pi times the integral over t > 0 of t^a ((M + t)^-1 - (D + t)^-1), for |a| < 1.

        In s = log t the integrand is analytic within pi of the real axis, so the trapezoidal rule with step h errs
        by exp(-2 pi^2 / h). Beyond the spectrum it falls as exp((1 + a) s) and exp((a - 1) s). The step and the
        ends put each of these errors at the level of rounding.
        """
        if not fraction or not self.d.numel():
            return
        digits = -math.log(torch.finfo(self.d.dtype).eps)
        lowest = float(self.d.min() * self.determinant_ratios().min().clamp(max=1))
        highest = float(self.d.max()) + abs(float(self.delta))
        first = math.log(lowest) - digits / (1 + fraction)
        last = math.log(highest) + digits / (1 - fraction)
        step = 2 * math.pi**2 / digits
        for node in range(math.ceil((last - first) / step) + 1):
            t = math.exp(first + node * step)
            x, y = self._resolvent_correction(t)
            weight = -math.sin(math.pi * fraction) / math.pi * step * t**fraction
            yield x * weight, y * t


def _row_dots(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)
