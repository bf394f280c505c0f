"""`per_sample_norms` and `clipped_grad_sum`."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from funcgrad._data.samples import Randomness
from funcgrad._engine.request import SampleRequest
from funcgrad._engine.sample_routes import Chunk
from funcgrad._factors.parameter_grads import ParameterGrads
from funcgrad._model.loss import Forward, Loss
from funcgrad._model.parameters import Selection
from funcgrad._runtime import interrupts
from funcgrad._runtime.devices import matmul_rounding, upload, widest_float
from funcgrad._runtime.display import Result
from funcgrad._runtime.docstrings import shared_arguments
from funcgrad._runtime.memory import allocate
from funcgrad._runtime.ranks import Group
from funcgrad._runtime.sharded_vectors import ShardedSpace
from funcgrad._runtime.shards import ShardedSums
from funcgrad._samples.norms import Norms, total_norms
from funcgrad._samples.per_sample import PerSample
from funcgrad._samples.reduction import Reduction
from funcgrad._samples.sharded import accepts_sharded_model
from funcgrad._trees.tree import PyTree
from funcgrad._verify.reductions import clipping_weights
from funcgrad._verify.sharded import ShardedResultCheck


@shared_arguments
@interrupts.safe
@accepts_sharded_model
def per_sample_norms(
    model: nn.Module,
    data: PyTree,
    loss: Loss | None = None,
    *,
    per_param: bool = False,
    forward: Forward | None = None,
    params: Selection = None,
    batch_dim: PyTree = 0,
    chunk_size: int | None = None,
    randomness: Randomness = "different",
    group: Group = None,
    progress: bool = False,
    verify: bool | None = None,
) -> PyTree:
    """The Euclidean norm of each sample's gradient, from factors and without the gradients. `data` is read once.

    Args:
        per_param: Give the norm of each parameter's gradient separately.

    Returns:
        `(N,)` in float32 or better, or with `per_param` a dict of them by parameter name.

    >>> model, x, y = nn.Linear(3, 2), torch.randn(5, 3), torch.randint(2, (5,))
    >>> hardest = per_sample_norms(model, (x, y)).argmax()
    >>> per_sample_norms(model, (x, y), per_param=True)["bias"].shape
    torch.Size([5])
    """
    request = SampleRequest(chunk_size, randomness)
    job = Reduction(model, loss, forward, params, batch_dim, request, group, progress, verify)
    found = PerSample()
    with job.running():
        for chunk, grads in job.chunks(data):
            found.add(chunk.places, _norms_of(grads, per_param).to(job.widest))
            if check := job.result_check("per_sample_norms"):
                with check.running():
                    check.norms(grads, found.values[-1])
        if per_param:
            return dict(zip(job.values, found.result(job.empty(0, len(job.values))).T.contiguous()))
        return found.result(job.empty(0))


def _norms_of(grads: list[ParameterGrads], per_param: bool) -> Tensor:
    """`Norms` refers to the chunk's factors, so it must not live on into the next chunk."""
    measured = Norms(grads, for_sum=False, per_param=per_param)
    measured.recompute()
    return measured.norms.T if per_param else total_norms(measured.norms)


@dataclass(frozen=True, repr=False)
class ClippedSum(Result):
    """The result of `clipped_grad_sum`."""

    grads: dict[str, Tensor]
    """The sum of the clipped per-sample gradients."""
    norms: Tensor
    """`(N,)`: each sample's norm over all parameters, before clipping."""
    losses: Tensor


@shared_arguments
@interrupts.safe
@accepts_sharded_model
def clipped_grad_sum(
    model: nn.Module,
    data: PyTree,
    loss: Loss | None = None,
    *,
    max_norm: float | Mapping[str, float],
    forward: Forward | None = None,
    params: Selection = None,
    batch_dim: PyTree = 0,
    chunk_size: int | None = None,
    randomness: Randomness = "different",
    group: Group = None,
    progress: bool = False,
    verify: bool | None = None,
) -> ClippedSum:
    """The sum of `g * min(1, max_norm / |g|)` over the samples' gradients g, from one backward pass.

    It is the first step of DP-SGD, and adds no noise.

    Args:
        max_norm: The threshold. A mapping from each parameter's name to a number clips the parameters separately, and a
            sample then contributes at most the root of the sum of their squares.

    Returns:
        A `ClippedSum`: `.grads` by parameter name, zeros if there are no samples, and each sample's `.norms` before
        clipping and `.losses`, both `(N,)`. All are float32 or better.

    Raises:
        FloatingPointError: If a sample's gradient is NaN or infinite. It names the sample.

    >>> batch = torch.randn(1, 3) * 100, torch.randn(1, 2)
    >>> result = clipped_grad_sum(nn.Linear(3, 2, bias=False), batch, nn.MSELoss(), max_norm=0.5)
    >>> result.grads["weight"].norm()
    tensor(0.5000)
    """
    request = SampleRequest(chunk_size, randomness)
    job = Reduction(model, loss, forward, params, batch_dim, request, group, progress, verify)
    with job.running():
        if job.sharded is not None:
            return _sharded_sum(job, job.sharded, data, max_norm)
        totals = [allocate(like.shape, like) for like in job.likes]
        clipper = _Clipper(job, max_norm, totals)
        for chunk, grads in job.chunks(data):
            clipper.add(chunk, grads)
        clipper.finish()
        job.all_reduce(totals)
        return ClippedSum(job.named(totals), clipper.norms.result(job.empty(0)), clipper.losses.result(job.empty(0)))


def _sharded_sum(
    job: Reduction, space: ShardedSpace, data: PyTree, max_norm: float | Mapping[str, float]
) -> ClippedSum:
    sums = ShardedSums(space.shardings, [sharding.empty(1) for sharding in space.shardings])
    check = ShardedResultCheck(job.result_check("clipped_grad_sum"), space.ranks)
    clipper = _ShardedClipper(job, max_norm, sums, check)
    with check.reading_data():
        for chunk, grads in job.chunks(data):
            clipper.add(chunk, grads)
    totals = space.as_parameters([stack[0] for stack in sums.finish()])
    check.sums(totals.values())
    return ClippedSum(totals, clipper.norms.result(job.empty(0)), clipper.losses.result(job.empty(0)))


class _Clipper:
    """Adds clipped per-sample gradients to the totals, which start unset."""

    def __init__(self, job: Reduction, max_norm: float | Mapping[str, float], totals: list[Tensor]) -> None:
        self.job = job
        self.totals = totals
        self.is_per_parameter = isinstance(max_norm, Mapping)
        # The margin covers the rounding of the scaled gradient, and that of its weight.
        formats = {(total.dtype, total.device) for total in totals}
        device = totals[0].device
        margin = 1 + 4 * max(matmul_rounding(*pair) for pair in formats) + 4 * torch.finfo(widest_float(device)).eps
        limits = [[limit / margin] for limit in _limits(max_norm, list(job.values))]
        self.limits = upload(limits, widest_float(device), device)
        self.norms = PerSample()
        self.losses = PerSample()

    def add(self, chunk: Chunk, grads: list[ParameterGrads]) -> None:
        measured = Norms(grads, for_sum=True, per_param=self.is_per_parameter)
        # On a CPU there is nothing to wait for, so unreliable norms are recomputed first, and one sum covers all.
        if measured.norms.is_cpu:
            self.recompute(measured, chunk)
        is_unreliable = measured.is_unreliable.any(0)
        self.add_samples(measured, ~is_unreliable, add=bool(self.norms.values))
        # An accelerator has been given all its work by now. The few samples that were left out follow.
        if not measured.norms.is_cpu and self.recompute(measured, chunk):
            self.add_samples(measured, is_unreliable.cpu(), add=True)
        self.norms.add(chunk.places, total_norms(measured.norms).to(self.job.widest))
        self.losses.add(chunk.places, chunk.losses)
        self.verify(grads, measured)

    def bounds(self, measured: Norms) -> Tensor:
        return measured.bounds if self.is_per_parameter else total_norms(measured.bounds)

    def verify(self, grads: list[ParameterGrads], measured: Norms) -> None:
        if check := self.job.result_check("clipped_grad_sum"):
            with check.running():
                check.clipped_sum(grads, self.norms.values[-1], self.bounds(measured), self.limits, self.totals)

    def recompute(self, measured: Norms, chunk: Chunk) -> bool:
        """Recompute the unreliable norms, which include all that are not finite. Return whether there were any."""
        has_any = measured.recompute()
        if has_any:
            _require_finite(measured.norms, chunk.places, list(self.job.values))
        return has_any

    def add_samples(self, measured: Norms, is_chosen: Tensor, add: bool) -> None:
        bounds = self.bounds(measured)
        weights = (self.limits.to(bounds.device) / bounds).clamp(max=1)
        self.add_weighted(measured, weights.where(is_chosen, 0), add)

    def add_weighted(self, measured: Norms, weights: Tensor, add: bool) -> None:
        measured.add_to(self.totals, weights, add)

    def finish(self) -> None:
        if not self.norms.values:
            for total in self.totals:
                total.zero_()


class _ShardedClipper(_Clipper):
    """No rank holds the totals. Each parameter's sum over a chunk is reduce-scattered as soon as it is made."""

    def __init__(
        self, job: Reduction, max_norm: float | Mapping[str, float], sums: ShardedSums, check: ShardedResultCheck
    ) -> None:
        super().__init__(job, max_norm, job.likes)
        self.sums = sums
        self.check = check

    def add_weighted(self, measured: Norms, weights: Tensor, add: bool) -> None:
        for index, total in measured.each_sum(weights, self.sums.ranks.mesh.pool):
            self.sums.add(index, total)
            del total

    def verify(self, grads: list[ParameterGrads], measured: Norms) -> None:
        if check := self.job.result_check("clipped_grad_sum, on this rank,"):
            with check.running():
                check.norms(grads, self.norms.values[-1])
        self.check.add(grads, lambda: clipping_weights(self.limits, self.bounds(measured)))


def _limits(max_norm: float | Mapping[str, float], names: list[str]) -> list[float]:
    if isinstance(max_norm, Mapping) and (odd := sorted(max_norm.keys() ^ set(names))):
        raise ValueError(
            f'max_norm {"has an extra" if odd[0] in max_norm else "has no"} entry "{odd[0]}". Give it one number for '
            f"each selected parameter, or pass a single number."
        )
    limits = [max_norm[name] if isinstance(max_norm, Mapping) else max_norm for name in names]
    for limit in limits:
        is_number = isinstance(limit, numbers.Real) or getattr(limit, "shape", None) == ()
        if isinstance(limit, bool) or not (is_number and 0 < limit <= math.inf):
            raise ValueError(f"max_norm holds {limit!r}. Pass a positive number, or a mapping of names to them.")
    return [float(limit) for limit in limits]


def _require_finite(norms: Tensor, places: Sequence[int], names: list[str]) -> None:
    if len(bad := (~norms.T.isfinite()).nonzero()):
        sample, parameter = bad[0].tolist()
        raise FloatingPointError(
            f'The gradient of sample {places[sample]} is NaN or infinite in "{names[parameter]}", so it cannot be '
            f"clipped. Mend or remove that sample; funcgrad.check finds where the NaN arises."
        )
