"""`spectral_density`, by stochastic Lanczos quadrature (Ubaru, Chen and Saad, 2017)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from funcgrad._linalg.lanczos import LanczosRecurrence, gauss_rule
from funcgrad._linalg.multiplier import dense_matrix, solver_run
from funcgrad._linalg.operator import Operator, matrix_of, ranks_of_operator
from funcgrad._linalg.vectors import as_like
from funcgrad._runtime import interrupts
from funcgrad._runtime.arguments import check_count
from funcgrad._runtime.display import Result
from funcgrad._runtime.ranks import fails_together


@dataclass(frozen=True, repr=False)
class SpectralDensity(Result):
    """The result of `spectral_density`. `(weights * g(nodes)).sum()` estimates the mean of g over the eigenvalues."""

    nodes: Tensor
    """In rising order."""
    weights: Tensor
    """They add up to one."""

    def __call__(self, grid: Tensor | np.ndarray | Sequence[float] | float, bandwidth: float | None = None) -> Tensor:
        """The density at each point, smoothed by a Gaussian. Its default width is 1% of the spectrum's."""
        if bandwidth is None:
            low, high = self.nodes[[0, -1]].tolist()
            bandwidth = 0.01 * max(high - low, 0.01 * abs(high)) or 0.01
        if not 0 < bandwidth < math.inf:
            raise ValueError(f"bandwidth is {bandwidth}. Pass a positive number, or None.")
        points = torch.as_tensor(grid, dtype=self.nodes.dtype, device=self.nodes.device)
        bells = ((points[..., None] - self.nodes) / bandwidth).square().mul(-0.5).exp()
        return bells @ self.weights / (bandwidth * math.sqrt(2 * math.pi))


@interrupts.safe
@fails_together(ranks_of_operator)
def spectral_density(
    op: Operator, *, steps: int = 64, probes: int = 8, generator: torch.Generator | None = None, progress: bool = False
) -> SpectralDensity:
    """How the eigenvalues are distributed, by stochastic Lanczos quadrature, from `steps * probes` products.

    An operator with no more rows than that, or than 2048, whichever is less, gives its exact eigenvalues.

    Args:
        op: The matrix.
        steps: Lanczos steps for each probe. More resolve finer detail.
        probes: The number of random vectors. More lessen the noise.
        generator: The source of the probes. By default torch's global one.
        progress: Show a progress bar.

    Returns:
        A `SpectralDensity`, with up to `steps * probes` nodes. Call it on a grid for the smoothed density.

    Raises:
        FloatingPointError: If a product is NaN or infinite.

    >>> spectral_density(Operator(lambda v: torch.tensor([1.0, 3.0]) * v, 2))
    SpectralDensity(nodes=[1, 3], weights=[0.5, 0.5])
    """
    check_count("steps", steps)
    check_count("probes", probes)
    matrix = matrix_of(op)
    size = matrix.space.whole.size
    is_small = size <= min(steps * probes, 2048)
    with solver_run(matrix, generator, progress, size if is_small else steps * probes) as A:
        if is_small:
            nodes = as_like(torch.linalg.eigvalsh(dense_matrix(A)), A.like)
            return SpectralDensity(nodes, torch.full_like(nodes, 1 / len(nodes)))
        at_once = max(1, A.room(4 * probes) // 4)
        rules: list[tuple[Tensor, Tensor]] = []
        for done in range(0, probes, at_once):
            alphas, betas = LanczosRecurrence(A, A.signs(min(at_once, probes - done))).run(steps)
            rules += map(gauss_rule, alphas, betas)
        nodes, order = torch.cat([nodes for nodes, _ in rules]).sort()
        weights = torch.cat([weights for _, weights in rules])[order]
        return SpectralDensity(as_like(nodes * A.unit, A.like), as_like(weights / probes, A.like))
