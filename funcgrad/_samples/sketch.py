"""`projected_grads`: a random projection that can be applied to factors as well as to dense gradients.

It is the tensor sketch of Pham and Pagh (2013). Entry (i, j) of a parameter, read as a matrix, is added to bucket
(h(i) + h'(j)) mod dim with sign s(i) s'(j). The sketch of an outer product is then the circular convolution of the
sketches of its two vectors. Users store sketches, so the hash below must never change.
"""

import functools
import hashlib
import math
import numbers

import numpy as np
import torch
from torch import Tensor, nn

from funcgrad._data.samples import Randomness
from funcgrad._engine.request import SampleRequest
from funcgrad._factors.factors import OuterProducts
from funcgrad._factors.parameter_grads import ParameterGrads
from funcgrad._model.loss import Forward, Loss
from funcgrad._model.parameters import Selection
from funcgrad._runtime import interrupts, tuning
from funcgrad._runtime.docstrings import shared_arguments
from funcgrad._runtime.memory import require_memory
from funcgrad._runtime.ranks import Group
from funcgrad._samples.per_sample import PerSample
from funcgrad._samples.reduction import Reduction
from funcgrad._samples.sharded import accepts_sharded_model
from funcgrad._torch import kernels
from funcgrad._trees.tree import PyTree

# In float32 multiplications: adding one entry to its bucket, and one butterfly of a Fourier transform.
_SCATTER_COST, _FOURIER_COST = 60, 8
_HASHES_KEPT = 2048
"""Two for each parameter, of 12 bytes for each row or column."""


@functools.lru_cache(maxsize=_HASHES_KEPT)
def _hashed(
    seed: int, name: str, axis: int, length: int, dim: int, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """A bucket and a sign for each index, from 8 bytes each of SHAKE-128. They stay on the device between calls."""
    words = np.frombuffer(hashlib.shake_128(f"{seed}:{axis}:{name}".encode()).digest(8 * length), "<u8")
    buckets = torch.from_numpy(((words >> np.uint64(1)) % np.uint64(dim)).astype(np.int64))
    signs = 1 - 2 * torch.from_numpy((words & np.uint64(1)).astype(np.int64))
    return buckets.to(device), signs.to(device, dtype)


class _Sketch:
    def __init__(self, seed: int, name: str, dim: int, grads: ParameterGrads) -> None:
        self.dim = dim
        # A tracer's tensors must not be kept.
        hashed = _hashed.__wrapped__ if kernels.is_traced() else _hashed
        self.left, self.right = (
            hashed(seed, name, axis, size, dim, grads.like.device, grads.like.dtype)
            for axis, size in enumerate(grads.matrix)
        )

    def add(self, out: Tensor, grads: ParameterGrads) -> None:
        """Add the gradients' sketches to `out`, which has 2 dim buckets, so that no sum of two needs a remainder."""
        transforms = 0 if grads.width <= grads.matrix[1] + 1 else 2 * _FOURIER_COST * self.dim * math.log2(self.dim + 1)
        cost_by_factors = grads.terms * (_SCATTER_COST * grads.width + transforms)
        if cost_by_factors < grads.dense_cost / grads.speedup + _SCATTER_COST * grads.size:
            for piece, outers in grads.outers(grads.terms * (4 * self.dim + grads.width)):
                for outer in outers:
                    self.add_outer(out[piece], outer.map(lambda t: t.to(grads.like.dtype)))
            return
        entries = tuning.SKETCH_ENTRIES.on(out.device)
        step = max(1, entries // grads.matrix[1])

        @functools.lru_cache(maxsize=4)
        def hashes(start: int) -> tuple[Tensor, Tensor]:
            buckets, signs = (t[start : start + step, None] for t in self.left)
            return (buckets + self.right[0]).view(-1), (signs * self.right[1]).view(-1)

        for piece, values in grads.pieces():
            for start in range(0, grads.matrix[0], step):
                buckets, signs = hashes(start)
                part = values.narrow(1, start * grads.matrix[1], len(signs)).mul_(signs)
                out[piece].scatter_add_(1, buckets.expand_as(part), part.to(out))

    def add_outer(self, out: Tensor, outer: OuterProducts) -> None:
        if outer.left.ndim == 2:
            buckets, signs = (t[outer.left][..., None] for t in self.left)
            out.scatter_add_(
                1, (buckets + self.right[0]).flatten(1), (outer.right * signs * self.right[1]).flatten(1).to(out)
            )
            return
        left, right = (
            torch.fft.rfft(t.new_zeros(*t.shape[:2], self.dim).scatter_add_(2, buckets.expand_as(t), t * signs))
            for t, (buckets, signs) in zip(outer, (self.left, self.right))
        )
        out[:, : self.dim] += torch.fft.irfft(left.mul_(right).sum(1), self.dim).to(out)


@shared_arguments
@interrupts.safe
@accepts_sharded_model
def projected_grads(
    model: nn.Module,
    data: PyTree,
    loss: Loss | None = None,
    *,
    dim: int,
    seed: int = 0,
    forward: Forward | None = None,
    params: Selection = None,
    batch_dim: PyTree = 0,
    chunk_size: int | None = None,
    randomness: Randomness = "different",
    group: Group = None,
    progress: bool = False,
    verify: bool | None = None,
) -> Tensor:
    """Each sample's gradient projected at random to `dim` numbers. Inner products hold in expectation.

    The projection depends on `dim`, `seed`, and the names and shapes of the parameters, and on nothing else, so stored
    results can be compared with later ones.

    Args:
        dim: The length of a sketch. The standard deviation of an inner product is at most `sqrt(8 / dim)` times the
            product of the two norms.
        seed: Chooses the projection.

    Returns:
        `(N, dim)`, in float32 or better.

    Raises:
        MemoryError: If the result cannot fit.

    >>> model, x, y = nn.Linear(3, 2), torch.randn(5, 3), torch.randint(2, (5,))
    >>> stored = projected_grads(model, (x, y), dim=64)
    >>> similarities = projected_grads(model, (x[:2], y[:2]), dim=64) @ stored.T
    >>> similarities.shape
    torch.Size([2, 5])
    """
    request = SampleRequest(chunk_size, randomness)
    job = Reduction(model, loss, forward, params, batch_dim, request, group, progress, verify)
    found = PerSample()
    sketches: dict[str, _Sketch] = {}

    def projected(grads: list[ParameterGrads]) -> Tensor:
        out = job.empty(grads[0].count, 2 * dim).zero_()
        for name, own in zip(job.values, grads):
            if own.uses:
                sketches[name] = sketches.get(name) or _Sketch(int(seed), name, int(dim), own)
                sketches[name].add(out, own)
        return out[:, :dim] + out[:, dim:]

    def require(count: int) -> None:
        # The chunks' results are in memory beside the one that joins them.
        size = (max(4, 2 * count) - len(found.places)) * dim * job.widest.element_size()
        remedy = "Pass a smaller dim, or fewer samples at a time."
        require_memory([(size, job.widest.device)], f"The projections of {count:,} samples", remedy)

    with job.running():
        if any(isinstance(n, bool) or not isinstance(n, numbers.Integral) for n in (dim, seed)) or dim < 1:
            raise ValueError(f"dim is {dim!r} and seed is {seed!r}. Pass a positive int and an int.")
        for chunk, grads in job.chunks(data, require=require):
            found.add(chunk.places, projected(grads))
            if check := job.result_check("projected_grads"):
                with check.running():
                    hashes = [(own.left, own.right) if own else None for own in map(sketches.get, job.values)]
                    check.sketch(grads, hashes, found.values[-1])
        return found.result(job.empty(0, dim))
