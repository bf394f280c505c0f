"""`self_influence` and `output_covariance`: a quadratic form of each sample's own gradients."""

import torch
from torch import Tensor, nn

from funcgrad._curvature.fisher import eigenbasis, terms
from funcgrad._data.samples import Randomness, expected_count
from funcgrad._engine import pullbacks
from funcgrad._engine.request import SampleRequest
from funcgrad._factors import squares
from funcgrad._factors.factors import Uses
from funcgrad._influence.eval_mode import eval_mode
from funcgrad._influence.inverse import damped_inverse, require_same_parameters
from funcgrad._linalg.blocks import Block, BlockDiagonal, DiagonalBlock
from funcgrad._linalg.kronecker import KroneckerBlock
from funcgrad._linalg.operator import Operator, matrix_of
from funcgrad._model.loss import Forward, Loss
from funcgrad._model.outputs import projection
from funcgrad._model.parameters import Selection
from funcgrad._runtime import interrupts
from funcgrad._runtime.docstrings import shared_arguments
from funcgrad._runtime.memory import require_memory
from funcgrad._runtime.ranks import Group, accepts_group
from funcgrad._samples.jacobians import JacobianWork
from funcgrad._samples.per_sample import PerSample
from funcgrad._samples.reduction import Reduction
from funcgrad._trees.tree import PyTree


@shared_arguments
@interrupts.safe
@accepts_group
def self_influence(
    model: nn.Module,
    data: PyTree,
    loss: Loss | None = None,
    *,
    curvature: Operator | None = None,
    damping: float | None = None,
    tol: float | None = None,
    forward: Forward | None = None,
    params: Selection = None,
    batch_dim: PyTree = 0,
    chunk_size: int | None = None,
    randomness: Randomness = "different",
    group: Group = None,
    progress: bool = False,
    verify: bool | None = None,
) -> Tensor:
    """`g' (curvature + damping I)^-1 g` for the gradient g of each sample: high for wrong labels and for outliers.

    It is the diagonal of `influence(model, data, data)`, at the cost of one pass. A curvature that is not Kronecker or
    diagonal takes a solve for each sample.

    Returns:
        `(N,)`, in the order of the data set. The model runs in eval mode, so dropout has no effect.

    Raises:
        ValueError: If `curvature` has other parameters than this call.

    >>> self_influence(nn.Linear(3, 2), (torch.randn(5, 3), torch.randint(2, (5,)))).shape
    torch.Size([5])
    """
    request = SampleRequest(chunk_size, randomness, limits_cpu_chunks=True)
    job = Reduction(model, loss, forward, params, batch_dim, request, group, progress, verify, allows_terms=True)
    results = PerSample()
    with eval_mode(model), job.running():
        form = _QuadraticForm("self_influence", job, damped_inverse(job, data, curvature, damping, tol))
        for chunk, _ in job.chunks(data):
            results.add(chunk.places, form.of(terms.with_one_cotangent(chunk.uses), len(chunk.places), 1).flatten())
        return results.result(job.empty(0))


@shared_arguments
@interrupts.safe
@accepts_group
def output_covariance(
    model: nn.Module,
    data: PyTree,
    covariance: Operator,
    *,
    forward: Forward | None = None,
    params: Selection = None,
    batch_dim: PyTree = 0,
    chunk_size: int | None = None,
    randomness: Randomness = "different",
    group: Group = None,
    progress: bool = False,
    verify: bool | None = None,
) -> Tensor:
    """`J covariance J'` for the Jacobian J of each sample's prediction: the error bars of a Laplace approximation.

    Args:
        covariance: That of the parameters, such as `(N * kfac).damped(prior).inverse()`. A Kronecker or diagonal one
            works from factors. Any other takes C products for each sample.

    Returns:
        `(N, C, C)`, where C counts the entries of one sample's prediction.

    Raises:
        ValueError: If `covariance` has other parameters than this call.
        TypeError: If the output is not a floating-point tensor.
        MemoryError: If the result cannot fit.

    >>> import funcgrad
    >>> model, x, y = nn.Linear(3, 2), torch.randn(50, 3), torch.randint(2, (50,))
    >>> precision = (50 * funcgrad.kfac_operator(funcgrad.objective(model, (x, y)))).damped(1.0)
    >>> output_covariance(model, x[:4], precision.inverse()).shape
    torch.Size([4, 2, 2])
    """
    results = PerSample()

    def require(size: int) -> None:
        needed = (expected_count(data, batch_dim) or 1) * size**2 * job.widest.element_size()
        require_memory([(needed, job.widest.device)], f"Covariances of {size:,} outputs", "Pick fewer with forward=.")

    work = JacobianWork(batch_dim, require)
    # The covariance pairs every output with every other, so all of a sample's factors are needed at once.
    request = work.request(chunk_size, randomness, splits_cotangents=False)
    job = Reduction(model, projection, forward, params, batch_dim, request, group, progress, verify)
    with eval_mode(model), job.running():
        require_same_parameters(covariance, job, "covariance")
        form = _QuadraticForm("output_covariance", job, covariance)
        for chunk, _ in job.chunks(data):
            results.add(chunk.places, form.of(chunk.uses, len(chunk.places), work.size))
        return results.result(job.empty(0, 0, 0))


class _QuadraticForm:
    def __init__(self, call: str, job: Reduction, op: Operator) -> None:
        self.call = call
        self.job = job
        self.op = op
        self.blocks = _blocks_of(op, job)
        if matrix_of(op).ranks is not None:
            raise ValueError(
                "This matrix is spread over a group, whose ranks must all multiply the same vectors, but here each has "
                "samples of its own. Pass a kfac_operator or diagonal_operator, which every rank holds whole."
            )

    def of(self, uses: Uses, count: int, k: int) -> Tensor:
        """`(count, k, k)`, from factors with k cotangents for each sample."""
        job = self.job
        each = terms.by_parameter(uses, len(job.likes))
        result = job.empty(count, k, k).zero_()
        if self.blocks is not None:
            for block in self.blocks:
                for samples, grads in eigenbasis.rotated(block, each, job.likes, count, k):
                    result[samples] += squares.weighted_products(eigenbasis.in_layout(block), grads, k).to(result)
            if k and (check := job.result_check(self.call)):
                with check.running():
                    last = job.grads(pullbacks.of_one(uses, k - 1), count)
                    check.quadratic_form(last, lambda grad: self.op @ grad, result[-1, -1, -1])
        else:
            for samples in eigenbasis.pieces(count, k * self.op.shape[0], result):
                parts = [eigenbasis.unrotated(own, like, samples, k).dense() for own, like in zip(each, job.likes)]
                dense = torch.cat([part.to(result) for part in parts], 1)
                products = (self.op @ dense.T).T.to(result)
                result[samples] = dense.unflatten(0, (-1, k)) @ products.unflatten(0, (-1, k)).mT
        return (result + result.mT) / 2


def _blocks_of(op: Operator, job: Reduction) -> list[Block] | None:
    """The operator's blocks, with its scale and damping in their eigenvalues.

    None unless it is diagonal in known bases.
    """
    matrix = matrix_of(op)
    scale, part = matrix.sole_part() or (0.0, None)
    if not isinstance(part, BlockDiagonal) or part.space.shapes != [like.shape for like in job.likes]:
        return None
    blocks = [block.shifted(scale, matrix.shifts) for block in part.blocks]
    supported = [
        block
        for block in blocks
        if isinstance(block, KroneckerBlock | DiagonalBlock)
        and block.eigenvalues.dtype == job.likes[block.parameters()[0]].dtype
    ]
    return list(supported) if len(supported) == len(blocks) else None
