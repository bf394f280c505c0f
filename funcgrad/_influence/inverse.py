"""The damped inverse of the curvature, which `influence` and `self_influence` share."""

import math
import numbers
from dataclasses import replace

import torch

from funcgrad._curvature.fisher.operators import kfac_operator
from funcgrad._curvature.objective import Objective, objective, source_of
from funcgrad._curvature.operators import GAUSS_NEWTON_NAME
from funcgrad._data.loaders import in_dataset_order
from funcgrad._linalg.blocks import BlockDiagonal
from funcgrad._linalg.estimates import trace
from funcgrad._linalg.operator import Operator, matrix_of
from funcgrad._samples.reduction import Reduction
from funcgrad._trees.tree import PyTree, without_compile_prefix

RELATIVE_DAMPING = 5.0
"""The default damping, in mean eigenvalues of the curvature. docs/influence.md says how it was chosen."""


def require_same_parameters(op: Operator, job: Reduction, name: str) -> None:
    space, shapes = matrix_of(op, name).space, {name: p.shape for name, p in job.values.items()}
    if any(p.is_complex() for p in job.values.values()):
        raise TypeError(f"A {name} needs real parameters. Leave the complex ones out with params=.")
    is_flat = space.is_vector and space.size == sum(map(math.prod, shapes.values()))
    theirs, ours = (list(map(without_compile_prefix, names)) for names in (space.names(), shapes))
    if not is_flat and (theirs, space.shapes) != (ours, list(shapes.values())):
        unmatched = [own for own in (*ours, *theirs) if own not in ours or own not in theirs]
        example = f', such as "{unmatched[0]}"' if unmatched and unmatched[0] else ""
        raise ValueError(
            f"{name} and this call differ in their parameters' names, order or shapes{example}. Pass the same params= "
            f"to both."
        )
    if op.device != job.widest.device:
        raise ValueError(f"{name} is on {op.device} and the model on {job.widest.device}. Load it with device=.")


def damped_inverse(
    job: Reduction, data: PyTree, curvature: Operator | None, damping: float | None, tol: float | None
) -> Operator:
    """`(curvature + damping I)^-1`, for the training job and its data."""
    # The fit draws labels, and which sample gets which draw depends on the order.
    data = in_dataset_order(data, "data")
    is_number = isinstance(damping, numbers.Real) and not isinstance(damping, bool)
    if damping is not None and not (is_number and 0 <= damping < math.inf):
        raise ValueError(f"damping is {damping!r}. Pass a number, zero or more, or None to choose one.")
    if curvature is None:
        curvature = _ekfac(job, data)
    require_same_parameters(curvature, job, "curvature")
    matrix = matrix_of(curvature)
    approximation = None
    scale, part = matrix.sole_part() or (0.0, None)
    if getattr(part, "name", None) == GAUSS_NEWTON_NAME and not isinstance(part, BlockDiagonal) and scale > 0:
        approximation = (scale * _ekfac(job, data)).damped(dict(zip(job.values, matrix.shifts)))
    if damping is None:
        mean = float(trace(approximation or curvature, generator=_seeded_generator()).value) / curvature.shape[0]
        if not mean > 0:
            raise ValueError(
                f"The curvature's mean eigenvalue is {mean:.3g}, which suggests no damping. Pass damping=."
            )
        damping = RELATIVE_DAMPING * mean
    preconditioner = None
    if approximation is not None:
        # It must be positive definite even where the damping is zero.
        floor = 1e-4 * float(trace(approximation).value) / approximation.shape[0]
        preconditioner = approximation.damped(damping or floor).inverse()
    return curvature.damped(damping).inverse(tol=tol, preconditioner=preconditioner)


def _seeded_generator() -> torch.Generator:
    """A fixed seed makes results repeatable, and leaves the user's generators untouched."""
    return torch.Generator().manual_seed(0)


def _ekfac(job: Reduction, data: PyTree) -> Operator:
    bound, group = job.problem.bound, None if job.ranks is None else job.ranks.group
    with job.users_autocast():
        options = {"forward": bound.forward, "params": bound.values, "batch_dim": job.batch_dim, "verify": bound.verify}
        source = source_of(objective(bound.model, data, bound.loss, group=group, **options))
        f = Objective(replace(source, bound=source.bound.with_loss(bound.loss, allows_terms=True)))
        return kfac_operator(f, generator=_seeded_generator(), chunk_size=job.chunk_size, progress=job.progress)
