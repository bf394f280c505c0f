"""`grad_moments`: the mean and variance of the samples' gradients."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from funcgrad._data.samples import Randomness
from funcgrad._engine.request import SampleRequest
from funcgrad._factors.parameter_grads import ParameterGrads
from funcgrad._factors.squares import sum_of_squares
from funcgrad._model.loss import Forward, Loss
from funcgrad._model.parameters import Selection
from funcgrad._runtime import interrupts, tensor_cores
from funcgrad._runtime.display import Result
from funcgrad._runtime.docstrings import shared_arguments
from funcgrad._runtime.ranks import Group, Ranks
from funcgrad._runtime.sharded_vectors import ShardedSpace
from funcgrad._samples.reduction import Reduction
from funcgrad._samples.sharded import ShardedMoments, accepts_sharded_model
from funcgrad._trees.tree import PyTree
from funcgrad._verify.sharded import ShardedResultCheck

# Subtracting the squared mean from the mean square may lose this factor in precision, and no more.
_CANCELLATION = 16


@dataclass(frozen=True, repr=False)
class Moments(Result):
    """The result of `grad_moments`."""

    mean: dict[str, Tensor]
    variance: dict[str, Tensor]
    """The squared deviations of each entry, summed over the samples, divided by `count - 1`."""
    count: int
    noise_scale: Tensor
    """The batch size at which noise matches signal: the sum of all variances over the squared norm of the true mean.

    Both are estimated without bias (McCandlish et al., 2018). It is infinite if the samples are too few to tell the
    mean from zero.
    """


class _RunningMoments:
    """A mean and a sum of squared deviations, joined with those of further samples by Chan's formula."""

    def __init__(self, like: Tensor) -> None:
        self.count = 0
        self.mean = like.new_zeros(like.numel())
        self.deviations = like.new_zeros(like.numel())

    def join(self, count: int, mean: Tensor, deviations: Tensor | None) -> None:
        """It overwrites `mean`."""
        total = self.count + count
        shift = mean.sub_(self.mean)
        self.deviations.addcmul_(shift, shift, value=self.count * count / total)
        if deviations is not None:
            self.deviations += deviations
        self.mean.add_(shift, alpha=count / total)
        self.count = total

    def add(self, grads: ParameterGrads) -> None:
        if grads.is_one_outer_product and grads.count > 8:
            outer = grads.uses[0].outer(grads.like)
            mean = tensor_cores.product(outer.left[:, 0].T, outer.right[:, 0]).div_(grads.count).view(-1)
            squares = sum_of_squares(outer).view(-1)
            deviations = torch.addcmul(squares, mean, mean, value=-grads.count)
            if (squares.div_(_CANCELLATION) <= deviations).all():
                return self.join(grads.count, mean, deviations)
        for _, piece in grads.pieces():
            if len(piece) < 4:
                for grad in piece:
                    self.join(1, grad, None)
            else:
                mean = piece.mean(0)
                self.join(len(piece), mean, piece.sub_(mean).square_().sum(0))


@shared_arguments
@interrupts.safe
@accepts_sharded_model
def grad_moments(
    model: nn.Module,
    data: PyTree,
    loss: Loss | None = None,
    *,
    forward: Forward | None = None,
    params: Selection = None,
    batch_dim: PyTree = 0,
    chunk_size: int | None = None,
    randomness: Randomness = "different",
    group: Group = None,
    progress: bool = False,
    verify: bool | None = None,
) -> Moments:
    """The mean and variance of the samples' gradients, entry by entry, in one pass and without holding them.

    Returns:
        `Moments`: `.mean` and the unbiased `.variance` by parameter name, `.count`, and `.noise_scale`, which is the
        sum of all variances over an unbiased estimate of the true mean's squared norm, or infinite if that is not
        positive.

    Raises:
        ValueError: If the data has fewer than two samples.

    >>> model, x, y = nn.Linear(3, 2), torch.randn(5, 3), torch.randint(2, (5,))
    >>> moments = grad_moments(model, (x, y))
    >>> signal_to_noise = moments.mean["weight"].square() / moments.variance["weight"]
    >>> moments.count
    5
    """
    request = SampleRequest(chunk_size, randomness)
    job = Reduction(model, loss, forward, params, batch_dim, request, group, progress, verify)
    with job.running():
        if job.sharded is not None:
            return _sharded_moments(job, job.sharded, data)
        running = [_RunningMoments(like) for like in job.likes]
        for _, grads in job.chunks(data, numbered=False):
            for i, moments in enumerate(running):
                moments.add(grads[i])
            if check := job.result_check("grad_moments"):
                with check.running():
                    check.moments(grads, [own.mean for own in running], [own.deviations for own in running])
        count = _checked_count(running[0].count if job.ranks is None else _join_ranks(job.ranks, running))
        means = [moments.mean.view(like.shape) for moments, like in zip(running, job.likes)]
        variances = [moments.deviations.div_(count - 1).view(like.shape) for moments, like in zip(running, job.likes)]
        variance = {name: t.sum(-1) if p.is_complex() else t for (name, p), t in zip(job.values.items(), variances)}
        return Moments(job.named(means), variance, count, _noise_scale(_totals(job, means, variances), count))


def _sharded_moments(job: Reduction, space: ShardedSpace, data: PyTree) -> Moments:
    """One parameter's moments over a chunk are whole at a time, until they are joined to those of the shards."""
    moments = ShardedMoments(space)
    check = ShardedResultCheck(job.result_check("grad_moments"), space.ranks)
    with check.reading_data():
        for _, grads in job.chunks(data, numbered=False):
            for index, like in enumerate(job.likes):
                own = _RunningMoments(like)
                own.add(grads[index])
                moments.add(index, own.count, own.mean, own.deviations)
                del own
            check.add(grads)
    count = _checked_count(moments.finish())
    variances = [deviations.div_(count - 1) for deviations in moments.deviations]
    totals = space.ranks.stacked(_totals(job, moments.means, variances)).sum(0)
    mean, variance = space.as_parameters(moments.means), space.as_parameters(variances)
    check.moments(mean.values(), variance.values())
    return Moments(mean, variance, count, _noise_scale(totals, count))


def _totals(job: Reduction, means: list[Tensor], variances: list[Tensor]) -> Tensor:
    """The sum of the variances, and the squared norm of the mean."""
    sums = [t.sum() for t in variances] + [t.square().sum() for t in means]
    return torch.stack([total.to(job.widest) for total in sums]).view(2, -1).sum(1)


def _noise_scale(totals: Tensor, count: int) -> Tensor:
    noise, signal = totals
    # The mean of `count` samples still holds noise / count.
    return noise / (signal - noise / count).clamp(min=0)


def _checked_count(count: int) -> int:
    if count < 2:
        raise ValueError(f"data has {count} sample(s), but a variance needs two or more.")
    return count


def _join_ranks(ranks: Ranks, running: list[_RunningMoments]) -> int:
    """The moments become those of all ranks. Returns their count."""
    count = sum(ranks.gather(running[0].count))
    means = [moments.mean * (moments.count / max(count, 1)) for moments in running]
    ranks.add_up(means)
    for moments, mean in zip(running, means):
        shift, moments.mean = moments.mean - mean, mean
        moments.deviations.addcmul_(shift, shift, value=moments.count)
    ranks.add_up([moments.deviations for moments in running])
    return count
