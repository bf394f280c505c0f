"""Lanczos's three-term recurrence, with no basis kept. Lost orthogonality only splits the weight of a node."""

import torch
from torch import Tensor

from funcgrad._linalg.multiplier import Multiplier
from funcgrad._linalg.vectors import column, dots, norms, on_host, project_out, ratio


class LanczosRecurrence:
    """beta[j + 1] q[j + 1] = A q[j] - alpha[j] q[j] - beta[j] q[j - 1], for each row q[0] of `start`.

    It overwrites `start`, and is kept orthogonal to the orthonormal rows `known`.
    The coefficients are in units of `A.unit`.
    """

    def __init__(self, A: Multiplier, start: Tensor, known: Tensor | None = None) -> None:
        if known is not None:
            project_out(known, start)
        lengths = norms(start)
        self.A = A
        self.known = known
        self.q = start.div_(column(lengths, start))
        self.q_before = torch.zeros_like(start)
        self.spare = torch.empty_like(start)
        self.alphas: list[Tensor] = []
        self.betas = [torch.zeros_like(lengths)]

    def step(self) -> None:
        q = self.q
        beta = self.betas[-1]
        w = self.A(q, out=self.spare)
        scale = norms(w)
        if len(self.alphas) == 1 and self.known is None:
            # q[0]' A q[1] must equal q[1]' A q[0], which is beta.
            across = torch.stack([dots(self.q_before, w)[0], beta[0]]).diag().flip(1)
            self.A.require_symmetric(across, (scale + beta)[0])
        w.addcmul_(self.q_before, column(beta, q), value=-1)
        alpha = dots(q, w)
        w.addcmul_(q, column(alpha, q), value=-1)
        if self.known is not None:
            project_out(self.known, w)
        beta = norms(w)
        # A row that has exhausted its subspace goes on as zeros.
        beta.masked_fill_(beta <= 10 * torch.finfo(q.dtype).eps * scale, 0)
        self.alphas.append(alpha)
        self.betas.append(beta)
        self.spare = self.q_before
        self.q_before = q
        self.q = w.mul_(column(ratio(1, beta), q))

    def run(self, steps: int) -> tuple[Tensor, Tensor]:
        """Take further steps, and return their `coefficients`."""
        first = len(self.alphas)
        for _ in range(steps):
            self.step()
        return self.coefficients(first)

    def coefficients(self, first: int = 0) -> tuple[Tensor, Tensor]:
        """alpha[j] and beta[j + 1] from step `first` on, each `(rows, steps)` on the host."""
        alphas = torch.stack(self.alphas[first:], 1)
        betas = torch.stack(self.betas[first + 1 :], 1)
        both = on_host(torch.stack([alphas, betas]))
        return both[0], both[1]


def gauss_rule(alphas: Tensor, betas: Tensor) -> tuple[Tensor, Tensor]:
    """The nodes and weights of one row's quadrature (Golub and Welsch, 1969)."""
    length = min(len(alphas), int(betas.count_nonzero()) + 1)
    nodes, vectors = torch.linalg.eigh(alphas[:length].diag() + betas[: length - 1].diag(-1))
    return nodes, vectors[0].square()


def largest_weight(alphas: Tensor, betas: Tensor, x: float) -> float:
    """The most weight that one row's start can have on the eigenvalues from x outwards, for an x beyond all nodes.

    It is Christoffel's function: one over the sum of p(x)^2, for the row's orthonormal polynomials p.
    """
    p = 1.0
    p_before = 0.0
    beta_before = 0.0
    sum_of_squares = 1.0
    for alpha, beta in zip(alphas.tolist(), betas.tolist()):
        if not beta or sum_of_squares > 1e100:
            return 0.0
        p_next = ((x - alpha) * p - beta_before * p_before) / beta
        p_before = p
        p = p_next
        beta_before = beta
        sum_of_squares += p * p
    return 1 / sum_of_squares
