"""Give each sample's part of a batch's loss a weight.

By definition a part is the loss of the sample alone times its share: its fraction of what a mean loss averages over,
or one in a sum. The cut in the batch's graph gives all parts from one pass, and is held against that definition. Where
there is no cut, each sample runs alone.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

from torch import Tensor

from funcgrad._curvature.weights import BatchWeights, LossKind
from funcgrad._data.batch import Batch
from funcgrad._engine.forward_passes import pinned
from funcgrad._errors import TransformError, warn
from funcgrad._rules import checkpoint, scope
from funcgrad._runtime import autocast
from funcgrad._runtime.ranks import Ranks
from funcgrad._runtime.sizes import norms_of
from funcgrad._torch.noise_modes import PinnedNoise
from funcgrad._training.passes import BatchPasses, BatchProducts
from funcgrad._verify.isolation import isolated
from funcgrad._verify.reference import NamedTensors, Reference
from funcgrad._verify.tolerance import Tolerance, dot

_NOT_ADDITIVE = (
    "A sample then has no part of its own to give a weight. Use a loss that is one mean or sum over samples."
)
_NO_CUT = (
    "The loss's graph does not show each sample's part, as when the loss loops over samples, reorders them, averages "
    "over the nodes of graphs, or has parameters of its own."
)
_VERIFIED_SAMPLES = 3
# A row that is taken for another sample's is off by its whole size.
_LEAST_TOLERANCE = 0.01


class LossParts:
    def __init__(self, passes: BatchPasses) -> None:
        self.passes = passes
        self.bound = passes.bound
        self.verified_size = math.inf if self.bound.verify is False else 0
        """Of the largest batch that the cut has been verified on. One sample cannot be taken for another."""
        self.uses_cut = True
        self.has_warned = False
        self.kind: LossKind | None = None
        """What the ranks of a group have agreed on."""

    def weigher(self) -> BatchWeights:
        return BatchWeights(self.bound, self.bound.values, self.passes.batch_norm_check, _NOT_ADDITIVE, self.kind)

    def require_parts(self, params: NamedTensors, batch: Batch, has_drawn: bool) -> None:
        """Raise before the run what its first backward step would raise."""
        weigher = self.weigher()
        weigher.weigh(batch, among_others=False)
        if self.passes.weighted_gradient(params, batch, self.passes.like.new_ones(batch.size or 0)) is None:
            _require_separable(weigher, has_drawn)

    def products(
        self, params: NamedTensors, batch: Batch, vectors: Sequence[NamedTensors], has_drawn: bool
    ) -> BatchProducts:
        """With slopes, by either route."""
        found = self.passes.products(params, batch, vectors)
        if found.slopes is not None and self.uses_cut and min(batch.size or 0, _VERIFIED_SAMPLES) > self.verified_size:
            self.verify(params, batch, vectors[0], None if has_drawn else found.slopes[0])
        if found.slopes is not None and self.uses_cut:
            return found
        slopes = self.passes.like.new_zeros(len(vectors), batch.size or 0)
        for row, share, grads in self.one_at_a_time(params, batch, has_drawn):
            for number, vector in enumerate(vectors):
                slopes[number, row] = share * dot(vector, {name: grads[name] for name in vector.keys() & grads.keys()})
        return found._replace(slopes=slopes)

    def weighted_gradient(self, params: NamedTensors, batch: Batch, weights: Tensor, has_drawn: bool) -> NamedTensors:
        total = self.passes.weighted_gradient(params, batch, weights) if self.uses_cut else None
        if total is None:
            total = {}
            for row, share, grads in self.one_at_a_time(params, batch, has_drawn):
                for name, grad in grads.items():
                    total[name] = total.get(name, 0) + share * float(weights[row]) * grad
        return total

    def one_at_a_time(
        self, params: NamedTensors, batch: Batch, has_drawn: bool
    ) -> Iterator[tuple[int, float, NamedTensors]]:
        """Each sample's row, its share, and its gradient alone."""
        weigher = self.weigher()
        shares = _shares(weigher, batch, range(batch.size or 0))
        _require_separable(weigher, has_drawn)
        if not self.has_warned:
            self.has_warned = True
            warn(f"{_NO_CUT}\nUsed one pass for each sample instead, which is right but slower.")
        for row, share in shares.items():
            yield row, share, self.passes.gradient(params, batch.part(row, row + 1)).grads

    def verify(self, params: NamedTensors, batch: Batch, vector: NamedTensors, slopes: Tensor | None) -> None:
        """Hold a few slopes against the untouched model. Without `slopes`, they are computed again without noise."""
        last = (batch.size or 1) - 1
        weigher = self.weigher()
        shares = _shares(
            weigher, batch, sorted({last * i // (_VERIFIED_SAMPLES - 1) for i in range(_VERIFIED_SAMPLES)})
        )
        bound = self.bound.with_values(params)
        copies = self.passes.drivers[2].plan.copies_parameters
        errors = []
        size = 0.0
        with isolated(bound) as random, nullcontext() if slopes is not None else pinned(PinnedNoise()):
            if slopes is None:
                with scope.changed(rules=checkpoint.without_checkpoints()):
                    stack = self.passes.products(params, batch, [vector], verifies=False).slopes
                if stack is None:
                    return
                slopes = stack[0]
            for row, share in shares.items():
                grads = Reference(bound, copies, random, checkpoints=False).gradient(batch.part(row, row + 1))[1]
                expected = dot(grads, vector)
                errors.append(float(slopes[row]) / share - expected)
                # The second term is the size that a slope has by chance.
                size = max(size, abs(expected) + math.hypot(*norms_of(grads[name] * v for name, v in vector.items())))
        if weigher.has_penalty:
            # A sample alone has the whole penalty in its loss.
            errors = [error - errors[0] for error in errors]
        if not (errors and 0 < size < math.inf):
            return
        device = self.passes.like.device
        tolerance = Tolerance.of(autocast.dtypes_used(bound.model.parameters(), device), device, has_convolutions=True)
        self.uses_cut = max(map(abs, errors)) <= max(tolerance.relative, _LEAST_TOLERANCE) * size
        self.verified_size = last + 1

    def share_of_rank(self, ranks: Ranks, batch: Batch | None) -> float:
        """What this rank's loss counts in that of all ranks' batches as one."""

        def weigh() -> tuple[float, LossKind | None, bool]:
            weigher = self.weigher()
            weight = 0.0 if batch is None else weigher.weigh(batch).weight
            return weight, weigher.kind, weigher.has_penalty

        weights, kinds, penalties = zip(*ranks.gather(weigh()))
        if self.kind is None:
            self.kind = next((kind for kind in kinds if kind is not None), None)
            weights, _, penalties = zip(*ranks.gather(weigh()))
        if self.kind is not None and self.kind.is_mean:
            return weights[ranks.rank] / (sum(weights) or 1)
        if any(penalties):
            raise ValueError(
                "The loss is a sum with a term that ignores the data, which every rank would add. Use a mean, or the "
                "optimiser's weight_decay."
            )
        return weights[ranks.rank]


def _shares(weigher: BatchWeights, batch: Batch, rows: Sequence[int]) -> dict[int, float]:
    """Of those rows that have any."""
    total = weigher.weigh(batch, among_others=False).weight
    if weigher.kind is None or not weigher.kind.is_mean:
        return dict.fromkeys(rows, 1.0)
    weights = {row: weigher.weigh(batch.part(row, row + 1), among_others=False).weight for row in rows}
    return {row: weight / total for row, weight in weights.items() if weight}


def _require_separable(weigher: BatchWeights, has_drawn: bool) -> None:
    """For samples that are to run alone."""
    if has_drawn:
        raise TransformError(
            f"{_NO_CUT} A sample alone would draw other random numbers than it did in its batch. Turn dropout off, or "
            f"compute a tensor with a term for each sample, in the batch's order, and return its sum or mean."
        )
    if weigher.has_penalty:
        raise TransformError(
            f"{_NO_CUT} A sample alone would have the loss's penalty in its part. Use the optimiser's weight_decay, or "
            f"compute a tensor with a term for each sample, in the batch's order, and return its sum or mean."
        )
