"""`spectral_density`, by stochastic Lanczos quadrature (Ubaru, Chen and Saad, 2017)."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from funcgrad._linalg import vectors
from funcgrad._linalg.operator import Operator
from funcgrad._linalg.vectors import Multiplier
from funcgrad._linalg.walk import LanczosWalk
from funcgrad._runtime.display import Result


@dataclass(frozen=True, repr=False)
class SpectralDensity(Result):
    """The result of `spectral_density`. `(weights * g(nodes)).sum()` estimates the mean of g over the eigenvalues."""

    nodes: Tensor
    """In rising order."""
    weights: Tensor
    """They add up to one."""

    def __call__(self, grid: Any, bandwidth: float | None = None) -> Tensor:
        """The density at each point, smoothed by a Gaussian. Its default width is 1% of the spectrum's."""
        if bandwidth is None:
            low, high = float(self.nodes[0]), float(self.nodes[-1])
            bandwidth = 0.01 * max(high - low, 0.01 * abs(high)) or 0.01
        if not 0 < bandwidth < math.inf:
            raise ValueError(f"bandwidth is {bandwidth}. Pass a positive number, or None.")
        grid = torch.as_tensor(grid, dtype=self.nodes.dtype, device=self.nodes.device)
        bells = ((grid[..., None] - self.nodes) / bandwidth).square().mul(-0.5).exp()
        return bells @ self.weights / (bandwidth * math.sqrt(2 * math.pi))


def spectral_density(
    op: Operator, *, steps: int = 64, probes: int = 8, generator: torch.Generator | None = None, progress: bool = False
) -> SpectralDensity:
    """How the eigenvalues are distributed, from `steps * probes` products.

    More `steps` resolve finer detail, and more `probes` lessen the noise. An operator with no more rows than that
    product, or than 2048, whichever is less, gives its exact eigenvalues.

    >>> spectral_density(Operator(lambda v: torch.tensor([1.0, 3.0]) * v, 2))
    SpectralDensity(nodes=[1, 3], weights=[0.5, 0.5])
    """
    vectors.check_count("steps", steps)
    vectors.check_count("probes", probes)
    exact = isinstance(op, Operator) and op.shape[0] <= min(steps * probes, 2048)
    with vectors.multiplier(op, generator, progress, op.shape[0] if exact else steps * probes) as A:
        if exact:
            nodes = torch.linalg.eigvalsh(vectors.dense(A)).to(A.like)
            return SpectralDensity(nodes, torch.full_like(nodes, 1 / len(nodes)))
        together = max(1, A.room(4 * probes) // 4)
        counts = [min(together, probes - done) for done in range(0, probes, together)]
        rules = [rule for count in counts for rule in _quadrature(A, count, steps)]
        nodes, weights = (torch.cat(parts) for parts in zip(*rules))
        nodes, order = nodes.sort()
        return SpectralDensity(nodes.to(A.like), (weights[order] / probes).to(A.like))


def _quadrature(A: Multiplier, count: int, steps: int) -> list[tuple[Tensor, Tensor]]:
    walk = LanczosWalk(A, A.signs(count))
    for _ in range(steps):
        walk.step()
    return walk.rules()
