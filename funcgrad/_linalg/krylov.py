"""The iterations of `solve`: conjugate gradients, and MINRES once the matrix turns out indefinite."""

import torch
from torch import Tensor

from funcgrad._linalg.multiplier import Multiplier
from funcgrad._linalg.vectors import column, dots, norms, ratio

# A round that leaves more than this share of every residual has stalled.
_STALLED = 0.9


class Krylov:
    """Solves A x = b for rows b of unit length. Each row has its own recurrence, and they share the products.

    M is the preconditioner, near the inverse of A. With `stops`, a row ends where it meets negative curvature.
    """

    def __init__(self, A: Multiplier, M: Multiplier | None, tol: float, budget: int, stops: bool) -> None:
        self.A = A
        self.M = M
        self.tol = tol
        self.budget = budget
        self.stops = stops
        self.iterations = 0
        self.has_stalled = False
        self._is_M_indefinite = A.like.new_zeros((), dtype=torch.bool)

    def solve(self, b: Tensor, start: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """x, the norms of b - A x, and which rows have stopped at negative curvature.

        It corrects x in rounds until the true residual is small, since the one that a recurrence carries drifts.
        """
        x = torch.zeros_like(b) if start is None else start
        r = b.clone() if start is None else b - self.A.product(start)
        residuals = norms(r)
        stopped = torch.zeros_like(residuals, dtype=torch.bool)
        seems_definite = True
        while self.iterations < self.budget and not self.has_stalled:
            unsolved = ((residuals > self.tol) & ~stopped).nonzero()[:, 0]
            if not len(unsolved):
                break
            if seems_definite:
                correction, not_convex = self.conjugate_gradients(r[unsolved])
            else:
                correction = self.indefinite_round(r[unsolved])
                not_convex = stopped[unsolved]
            x_new = correction.div_(self.A.unit).nan_to_num_(0, 0, 0).add_(x[unsolved])
            r_new = self.A.product(x_new).neg_().add_(b[unsolved])
            lengths = norms(r_new)
            shares = lengths / residuals[unsolved]
            # Conjugate gradients lower the error at each step, but often not the residual. So an iterate that no
            # further round can improve on is kept whatever its residual.
            is_last = self.stops or self.iterations >= self.budget
            is_better = shares < 1
            if is_last and seems_definite:
                is_better.fill_(True)
            elif is_last:
                # MINRES lowers the residual as the preconditioner measures it.
                is_better |= self._preconditioned(r_new)[1] < self._preconditioned(r[unsolved])[1]
            kept = is_better.nonzero()[:, 0]
            x[unsolved[kept]] = x_new[kept]
            r[unsolved[kept]] = r_new[kept]
            residuals[unsolved[kept]] = lengths[kept]
            is_slow, met_negative_curvature = self._read(shares.min() > _STALLED, not_convex.any())
            if self.stops:
                stopped[unsolved] = not_convex
            if self.stops or not seems_definite:
                self.has_stalled = is_slow and self.iterations < self.budget
            elif is_slow or met_negative_curvature:
                seems_definite = False
        return x, residuals, stopped

    def _preconditioned(self, r: Tensor) -> tuple[Tensor, Tensor]:
        """M r and r' M r."""
        z = r if self.M is None else self.M(r).to(r)
        square = dots(r, z)
        self._is_M_indefinite |= (square < 0).any()
        return z, square.clamp_(min=0)

    def _read(self, *flags: Tensor) -> list[bool]:
        """All that an iteration must know on the host, in one wait."""
        is_M_indefinite, *values = torch.stack([self._is_M_indefinite, *flags]).tolist()
        if is_M_indefinite:
            raise ValueError("preconditioner is not positive definite. Pass one that is, or leave it out.")
        return values

    def conjugate_gradients(self, r: Tensor) -> tuple[Tensor, Tensor]:
        """Algorithm 5.3 of Nocedal and Wright (2006). It also returns which rows met curvature that is not positive."""
        z, rho = self._preconditioned(r)
        x = torch.zeros_like(r)
        p = z.clone()
        # p' M^-1 p, by which p' A p becomes a Rayleigh quotient of the preconditioned matrix.
        p_square = rho
        largest_quotient = torch.zeros_like(rho)
        # A quotient below this share of the largest cannot be told from zero.
        zero_level = max(torch.finfo(r.dtype).eps, self.A.precision**2)
        live = torch.ones_like(rho, dtype=torch.bool)
        not_convex = torch.zeros_like(live)
        while self.iterations < self.budget:
            Ap = self.A(p)
            curvature = dots(p, Ap)
            quotient = ratio(curvature, p_square)
            largest_quotient = largest_quotient.maximum(quotient)
            not_convex |= live & (quotient <= zero_level * largest_quotient)
            live &= ~not_convex
            alpha = column(ratio(rho, curvature * live), r)
            x.addcmul_(p, alpha)
            r.addcmul_(Ap, alpha, value=-1)
            live &= norms(r) > self.tol / 2
            rho_before = rho
            z, rho = self._preconditioned(r)
            beta = ratio(rho, rho_before) * live
            p.mul_(column(beta, r)).add_(z)
            p_square = rho + beta.square() * p_square
            any_live, any_not_convex = self._read(live.any(), not_convex.any())
            if any_not_convex and not self.stops:
                # This step is not counted, so that MINRES gets at least one.
                break
            self.iterations += 1
            if not any_live:
                break
        return x, not_convex

    def indefinite_round(self, r: Tensor) -> Tensor:
        """A row that has no solution gets one of least squares.

        The rounding errors of MINRES grow with the square of the condition number that it has met. So once that shows
        the matrix to be singular, the iterate is lost, and the row runs again to a limit that is safe.
        """
        eps = torch.finfo(r.dtype).eps
        x, is_singular = self.minres(r, condition_limit=1 / eps)
        rows = is_singular.nonzero()[:, 0]
        if len(rows):
            x[rows] = self.minres(r[rows], condition_limit=0.1 / eps**0.5)[0]
        return x

    def minres(self, r: Tensor, condition_limit: float) -> tuple[Tensor, Tensor]:
        """Paige and Saunders (1975), in their names. It also returns which rows have ended at the limit.

        Lanczos gives a tridiagonal matrix (alpha, beta). Reflections (c, s) turn it into a triangular one with the
        diagonals gamma, delta and epsilon. `phi_bar` is the norm of the residual, as the preconditioner measures it.
        The directions w are the Lanczos vectors times the triangle's inverse, so their lengths show the condition.
        """
        z, square = self._preconditioned(r)
        beta = square.sqrt()
        phi_bar = beta
        goal = phi_bar * self.tol / (2 * norms(r))
        x = torch.zeros_like(r)
        w = torch.zeros_like(r)
        w_before = torch.zeros_like(r)
        r_before = torch.zeros_like(r)
        c = torch.full_like(beta, -1)
        s = torch.zeros_like(beta)
        beta_before = torch.zeros_like(beta)
        delta_bar = torch.zeros_like(beta)
        epsilon_next = torch.zeros_like(beta)
        matrix_norm = torch.zeros_like(beta)
        # The inner products of w and w_before, as the preconditioner measures them.
        w_square = torch.zeros_like(beta)
        w_before_square = torch.zeros_like(beta)
        w_overlap = torch.zeros_like(beta)
        met_limit = torch.zeros_like(beta, dtype=torch.bool)
        while self.iterations < self.budget:
            live = phi_bar > goal
            if not self._read(live.any())[0]:
                break
            self.iterations += 1

            # One step of Lanczos.
            v = z * column(ratio(1, beta) * live, r)
            r_next = self.A(v).addcmul_(r_before, column(ratio(beta, beta_before) * live, r), value=-1)
            alpha = dots(v, r_next)
            r_next.addcmul_(r, column(ratio(alpha, beta), r), value=-1)
            r_before = r
            r = r_next
            z, square = self._preconditioned(r)
            beta_before = beta
            beta = square.sqrt()

            # The last reflection, on the new column.
            epsilon = epsilon_next
            delta = c * delta_bar + s * alpha
            gamma_bar = s * delta_bar - c * alpha
            epsilon_next = s * beta
            delta_bar = -c * beta

            # The next reflection. Past the limit, the rest of b is in the null space, and the row ends.
            matrix_norm = matrix_norm.maximum(alpha.hypot(beta))
            gamma = gamma_bar.hypot(beta)
            square = 1 + delta**2 * w_square + 2 * delta * epsilon * w_overlap + epsilon**2 * w_before_square
            met_limit |= live & (gamma * condition_limit <= matrix_norm * square.sqrt())
            gamma = gamma * ~met_limit
            w_overlap = ratio(-delta * w_square - epsilon * w_overlap, gamma)
            w_before_square = w_square
            w_square = ratio(square, gamma**2)
            c = ratio(gamma_bar, gamma)
            s = ratio(beta, gamma)
            phi = c * phi_bar
            phi_bar = s * phi_bar

            # The next direction, and the step along it.
            v.addcmul_(w_before, column(epsilon, r), value=-1)
            v.addcmul_(w, column(delta, r), value=-1)
            w_before = w
            w = v.mul_(column(ratio(1, gamma) * live, r))
            x.addcmul_(w, column(phi, r))
        return x, met_limit
