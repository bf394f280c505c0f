"""Lanczos's three-term recurrence, with no basis kept. Lost orthogonality only splits the weight of a node."""

import torch
from torch import Tensor

from funcgrad._linalg.vectors import Multiplier, column, dots, norms, ratio, take_out


class LanczosWalk:
    """One for each row of `start`, which it overwrites. It keeps away from the orthonormal rows `known`."""

    def __init__(self, A: Multiplier, start: Tensor, known: Tensor | None = None) -> None:
        if known is not None:
            take_out(known, start)
        self.A, self.known, self.now = A, known, start.div_(column(norms(start), start))
        self.before, self.ahead = torch.zeros_like(start), torch.empty_like(start)
        self.alphas: list[Tensor] = []
        self.betas = [start.new_zeros(len(start), dtype=torch.float64)]

    def step(self) -> None:
        A, before, now, ahead, last = self.A, self.before, self.now, self.ahead, self.betas[-1]
        scale = norms(A(now, out=ahead))
        if len(self.alphas) == 1 and self.known is None:
            across = torch.stack([dots(before, ahead)[0], last[0]]).diag().flip(1)
            A.require_symmetric(across, (scale + last)[0])
        self.alphas.append(dots(now, ahead.addcmul_(before, column(last, now), value=-1)))
        ahead.addcmul_(now, column(self.alphas[-1], now), value=-1)
        if self.known is not None:
            take_out(self.known, ahead)
        # A row that has exhausted its subspace goes on as zeros.
        beta = norms(ahead)
        self.betas.append(beta * (beta > 10 * torch.finfo(now.dtype).eps * scale))
        ahead.mul_(column(ratio(torch.ones_like(beta), self.betas[-1]), now))
        self.before, self.now, self.ahead = now, ahead, before

    def rules(self) -> list[tuple[Tensor, Tensor]]:
        """For each row, the nodes and weights of its Gauss quadrature so far."""
        found = []
        for alpha, beta in zip(torch.stack(self.alphas, 1).cpu(), torch.stack(self.betas[1:], 1).cpu()):
            length = min(len(alpha), int(beta.count_nonzero()) + 1)
            nodes, mix = torch.linalg.eigh(alpha[:length].diag() + beta[: length - 1].diag(-1))
            found.append((nodes, mix[0].square()))
        return found
