"""`ntk`: the Gram matrix of the samples' Jacobians, in the tiles of `grad_gram`."""

from typing import Literal

import torch
from torch import Tensor, nn

from funcgrad._data.samples import Randomness, expected_count
from funcgrad._engine import pullbacks
from funcgrad._factors.factors import Uses
from funcgrad._model.loss import Forward
from funcgrad._model.outputs import projection
from funcgrad._model.parameters import Selection
from funcgrad._runtime import interrupts
from funcgrad._runtime.docstrings import shared_arguments
from funcgrad._runtime.ranks import Group, accepts_group
from funcgrad._samples.gram import ChunkGrads, Gram
from funcgrad._samples.jacobians import JacobianWork
from funcgrad._samples.reduction import Reduction
from funcgrad._trees.tree import PyTree

Outputs = Literal["full", "diagonal", "trace"]

_OUTPUT_AXES = {"full": 2, "diagonal": 1, "trace": 0}


@shared_arguments
@interrupts.safe
@accepts_group
def ntk(
    model: nn.Module,
    data: PyTree,
    *,
    other: PyTree = None,
    outputs: Outputs = "full",
    max_memory: int | None = None,
    forward: Forward | None = None,
    params: Selection = None,
    batch_dim: PyTree = 0,
    chunk_size: int | None = None,
    randomness: Randomness = "different",
    group: Group = None,
    progress: bool = False,
    verify: bool | None = None,
) -> Tensor:
    """The empirical neural tangent kernel, `K[i, j] = J(x_i) J(x_j)'`, from factors and without the Jacobians J.

    J is that of `per_sample_jacobians`, with the C entries of a sample's prediction as its rows. In a `group`, the
    result is the block for this rank's own `data` and `other`.

    Args:
        other: The M samples x_j, given as `data` is. By default `data` itself.
        outputs: "full" for each pair's `(C, C)` matrix, or only its "diagonal" or its "trace", which cost less.
        max_memory: About how many bytes of factors are held at a time. More data takes several passes, over copies
            of its batches, so it may shuffle.

    Returns:
        `(N, M, C, C)`, `(N, M, C)` or `(N, M)`, in float32 or better.

    Raises:
        TypeError: If the output is not a floating-point tensor.
        MemoryError: If the result cannot fit.

    >>> x = torch.randn(5, 3)
    >>> torch.allclose(ntk(nn.Linear(3, 2), x, outputs="trace"), 2 * (x @ x.T + 1), atol=1e-5)
    True
    """
    work = JacobianWork(batch_dim, on_size=lambda size: kernel.require(*counts))
    # Every output meets every other, so all of a sample's factors are needed at once.
    request = work.request(chunk_size, randomness, splits_cotangents=False)
    job = Reduction(model, projection, forward, params, batch_dim, request, group, progress, verify)
    with job.running():
        if not isinstance(outputs, str) or outputs not in _OUTPUT_AXES:
            raise ValueError(f'outputs is {outputs!r}. Pass "full", "diagonal" or "trace".')
        counts: list[int] = [expected_count(part, batch_dim) or 0 for part in (data, data if other is None else other)]
        kernel: _TangentKernel = _TangentKernel(job, max_memory, work, _OUTPUT_AXES[outputs])
        return kernel.between(data, other)


class _TangentKernel(Gram):
    """Each output of a sample has a gradient, and the result has `axes` axes over the outputs."""

    call = "ntk"
    remedy = 'Use outputs="diagonal" or "trace", pick fewer outputs with forward=, or pass fewer samples as other=.'

    def __init__(self, job: Reduction, max_memory: int | None, work: JacobianWork, axes: int) -> None:
        super().__init__(job, max_memory)
        self.work = work
        self.axes = axes

    def grads(self, uses: Uses, count: int) -> ChunkGrads:
        """For the full kernel each output counts as a sample. Otherwise the parameters are listed once for each."""
        if self.axes == 2:
            return self.job.grads(pullbacks.folded(uses), count * self.work.size)
        return [own for c in range(self.work.size) for own in self.job.grads(pullbacks.of_one(uses, c), count)]

    def pair_shape(self) -> list[int]:
        return [self.work.size] * self.axes

    def mirrored(self, block: Tensor) -> Tensor:
        return block.permute(1, 0, 3, 2) if self.axes == 2 else block.transpose(0, 1)

    def block(self, a: list[ChunkGrads], b: list[ChunkGrads]) -> Tensor:
        size = self.work.size
        width = len(self.job.likes)
        if self.axes == 2:
            return super().block(a, b).unflatten(1, (-1, size)).unflatten(0, (-1, size)).transpose(1, 2)
        if self.axes == 0:
            return super().block(a, b)
        blocks = []
        for start in range(0, size * width, width):
            left, right = ([chunk[start : start + width] for chunk in tile] for tile in (a, b))
            blocks.append(super().block(left, left if a is b else right))
        return torch.stack(blocks, -1)
