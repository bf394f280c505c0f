"""Per-sample gradients and curvature for PyTorch models as their authors wrote them.

Each call gives the right answer or says why it cannot. `help(name)` has its arguments and an example.

Gradients of each sample
    per_sample_grads, per_sample_grads_and_losses     the rows themselves
    per_sample_norms, clipped_grad_sum, grad_moments  reductions that never hold the rows
    grad_dots, grad_gram, projected_grads             inner products and sketches
    per_sample_jacobians, ntk                         of vector outputs
    per_sample_input_grads                            with respect to inputs
    Samples                                           ragged, grouped or unpadded samples

Curvature
    objective                                         a model and its data as a function of the parameters
    hvp, grad_and_hvp                                 a few Hessian-vector products
    hessian_operator, ggn_operator,
    empirical_fisher_operator                         exact matrices, for many products
    kfac_operator, diagonal_operator                  approximations with a closed-form inverse
    Operator, load, ravel, unravel                    arithmetic, files and flat vectors
    eigenpairs, spectral_density, trace, diagonal,
    logdet, solve                                     solvers for any Operator
    influence, self_influence, output_covariance      attribution and error bars

Through training
    training_influence                                exact attribution, by the derivative of a training run
    optimizer_step                                    a torch.optim optimiser as a pure function

Your own torch.func code
    composable, register_rule                         make stock torch calls work under transforms
    attention, checkpoint, scatter, scatter_softmax,
    output_grads, scan, associative_scan,
    linear_recurrence                                 building blocks for every transform
    jit, use_triton                                   speed

Diagnosis
    check                                             hold a model against plain autograd
    plot                                              figures
"""

from funcgrad import plot
from funcgrad._curvature.fisher.operators import diagonal_operator, kfac_operator
from funcgrad._curvature.hvp import GradAndHvp, grad_and_hvp, hvp
from funcgrad._curvature.objective import Objective, objective
from funcgrad._curvature.operators import empirical_fisher_operator, ggn_operator, hessian_operator
from funcgrad._data.samples import Samples
from funcgrad._diagnosis.check import check
from funcgrad._diagnosis.report import Finding, Report
from funcgrad._errors import ConvergenceError, FallbackWarning, TransformError
from funcgrad._files import pickles as _pickles
from funcgrad._files.operator_files import load
from funcgrad._influence.quadratic import output_covariance, self_influence
from funcgrad._influence.ranking import TopInfluence
from funcgrad._influence.scores import influence
from funcgrad._linalg.density import SpectralDensity, spectral_density
from funcgrad._linalg.eigen import Eigenpairs, eigenpairs
from funcgrad._linalg.estimates import Estimate, diagonal, trace
from funcgrad._linalg.logdet import logdet
from funcgrad._linalg.operator import Operator
from funcgrad._linalg.solve import Solution, solve
from funcgrad._primitives.attention import attention
from funcgrad._primitives.recurrence import linear_recurrence
from funcgrad._primitives.scatter import scatter, scatter_softmax
from funcgrad._primitives.triton_use import use_triton
from funcgrad._programs.jit.function import jit
from funcgrad._rules.checkpoint import checkpoint
from funcgrad._rules.mode import composable
from funcgrad._rules.output_grads import output_grads
from funcgrad._rules.registry import register_rule
from funcgrad._rules.scans import associative_scan, scan
from funcgrad._samples.clipping import ClippedSum, clipped_grad_sum, per_sample_norms
from funcgrad._samples.dots import grad_dots
from funcgrad._samples.grads import per_sample_grads, per_sample_grads_and_losses
from funcgrad._samples.gram import grad_gram
from funcgrad._samples.inputs import per_sample_input_grads
from funcgrad._samples.jacobians import per_sample_jacobians
from funcgrad._samples.moments import Moments, grad_moments
from funcgrad._samples.ntk import ntk
from funcgrad._samples.sketch import projected_grads
from funcgrad._torch.compiled import exclude_from_compilation as _exclude_from_compilation
from funcgrad._training.influence import TrainingInfluence, training_influence
from funcgrad._training.optimizer import OptimizerStep, optimizer_step
from funcgrad._trees.layouts import ravel, unravel

__all__ = [
    "ClippedSum",
    "ConvergenceError",
    "Eigenpairs",
    "Estimate",
    "FallbackWarning",
    "Finding",
    "GradAndHvp",
    "Moments",
    "Objective",
    "Operator",
    "OptimizerStep",
    "Report",
    "Samples",
    "Solution",
    "SpectralDensity",
    "TopInfluence",
    "TrainingInfluence",
    "TransformError",
    "associative_scan",
    "attention",
    "check",
    "checkpoint",
    "clipped_grad_sum",
    "composable",
    "diagonal",
    "diagonal_operator",
    "eigenpairs",
    "empirical_fisher_operator",
    "ggn_operator",
    "grad_and_hvp",
    "grad_dots",
    "grad_gram",
    "grad_moments",
    "hessian_operator",
    "hvp",
    "influence",
    "jit",
    "kfac_operator",
    "linear_recurrence",
    "load",
    "logdet",
    "ntk",
    "objective",
    "optimizer_step",
    "output_covariance",
    "output_grads",
    "per_sample_grads",
    "per_sample_grads_and_losses",
    "per_sample_input_grads",
    "per_sample_jacobians",
    "per_sample_norms",
    "plot",
    "projected_grads",
    "ravel",
    "register_rule",
    "scan",
    "scatter",
    "scatter_softmax",
    "self_influence",
    "solve",
    "spectral_density",
    "trace",
    "training_influence",
    "unravel",
    "use_triton",
]

_exclude_from_compilation(*(globals()[name] for name in __all__))
_pickles.register({name: globals()[name] for name in __all__})
