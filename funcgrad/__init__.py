"""Per-sample gradients and Hessian-vector products for PyTorch models as their authors wrote them."""

from funcgrad._curvature.hvp import hvp
from funcgrad._errors import FallbackWarning, TransformError
from funcgrad._model.objective import Objective, objective
from funcgrad._model.output_grads import output_grads
from funcgrad._model.scans import associative_scan, scan
from funcgrad._primitives.attention import attention
from funcgrad._primitives.recurrence import linear_recurrence
from funcgrad._primitives.scatter import scatter, scatter_softmax
from funcgrad._rules.checkpoint import checkpoint
from funcgrad._rules.mode import composable
from funcgrad._rules.registry import register_rule
from funcgrad._samples.rows import per_sample_grads, per_sample_grads_and_losses
from funcgrad._trees.layouts import ravel, unravel

__all__ = [
    "FallbackWarning",
    "Objective",
    "TransformError",
    "associative_scan",
    "attention",
    "checkpoint",
    "composable",
    "hvp",
    "linear_recurrence",
    "objective",
    "output_grads",
    "per_sample_grads",
    "per_sample_grads_and_losses",
    "ravel",
    "register_rule",
    "scan",
    "scatter",
    "scatter_softmax",
    "unravel",
]
