"""Verification for the passes that pull back a square root S of the criterion's Hessian H."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from funcgrad._curvature.fisher import eigenbasis
from funcgrad._curvature.fisher.criterion import CriterionRoot
from funcgrad._engine import pullbacks
from funcgrad._engine.outcome import Outcome
from funcgrad._engine.plan import Plan
from funcgrad._engine.sample_verification import Claim, WorkCheck, read_pullbacks
from funcgrad._engine.tape import Tape
from funcgrad._factors.parameter_grads import ParameterGrads, accumulator_like
from funcgrad._linalg.blocks import Block
from funcgrad._model.bound import BoundModel
from funcgrad._runtime.autocast import without_autocast
from funcgrad._torch import levels
from funcgrad._verify.derivatives import (
    GaussNewtonProduct,
    Gradient,
    probe_values,
    random_direction,
    weighted_criterion_grads,
    weighted_sum,
)
from funcgrad._verify.isolation import outside_the_call
from funcgrad._verify.reference import NamedTensors


@dataclass
class FisherCheck(WorkCheck):
    bound: BoundModel
    is_exact: bool
    criterion: str
    """Its name, for errors."""

    @property
    def kind(self) -> Hashable:
        return "Fisher", self.is_exact

    def claim(self, plan: Plan, outcome: Outcome) -> Claim:
        entries = outcome.values[1][0].numel()
        if self.is_exact and entries <= len(plan.cotangents):
            return self.of_all_columns()
        # The chunk has some columns or random sums of them, which plain autograd has no counterpart of.
        halves = functools.partial(read_pullbacks, lambda shape, like: like.new_full(shape, 1 / shape[0]))
        return Claim(Gradient(weighted_criterion_grads, needs_second_derivative=True), halves, self.pull_back_product)

    def of_all_columns(self) -> Claim:
        """With a gradient r for each column of S, the sum of r r' v is the sample's Gauss-Newton product with v."""
        with outside_the_call():
            vector = random_direction(self.bound.originals, 0)
        slopes: dict[int, tuple[Outcome, Tensor]] = {}

        def read(params: NamedTensors, outcome: Outcome, name: str) -> Tensor:
            if id(outcome) not in slopes:
                slopes[id(outcome)] = outcome, _slopes(outcome, list(vector.values()))
            weights = slopes[id(outcome)][1]
            return read_pullbacks(lambda shape, like: weights[: shape[0]].to(like.device), params, outcome, name)

        return Claim(GaussNewtonProduct(vector), read)

    def pull_back_product(self, tape: Tape) -> Outcome:
        """J' S S' w for the `probe_values` w, twice, so that the cotangents run under a `vmap` as the call's do."""
        root = CriterionRoot(tape, self.criterion)
        if not root.edges:
            return Outcome([tape.loss], [])
        with levels.allow_requires_grad(True):
            zeros = torch.zeros(1, sum(root.sizes), dtype=root.z[0].dtype, device=root.z[0].device).requires_grad_()
        # S e is linear in e, so S' w is the gradient of w' S e.
        form = weighted_sum(torch.cat([stack.reshape(-1).to(zeros.dtype) for stack in root.times(zeros)]))
        (noise,) = tape.grad([form], [None], [zeros], retain_graph=True, create_graph=False)
        assert noise is not None
        return Outcome([tape.loss], tape.pullback_each(root.edges, root.times(noise.detach().expand(2, -1))))


def largest_eigenpair(block: Block, totals: Tensor, likes: Sequence[Tensor]) -> tuple[Tensor, dict[int, Tensor]]:
    """Of a block whose eigenvalues are being summed in `totals`. The vector has a part for each of its parameters."""
    if not totals.numel():
        return totals.sum(), {}
    unit = torch.zeros_like(block.eigenvalues, memory_format=torch.contiguous_format)
    projector = replace(block, eigenvalues=unit)  # type: ignore[type-var]
    place = torch.unravel_index(totals.argmax(), totals.shape)
    eigenbasis.in_layout(projector)[place] = 1
    probes = [probe_values((1, *like.shape), like) if i in block.parameters() else like for i, like in enumerate(likes)]
    outs = [torch.empty_like(probe) if i in block.parameters() else probe for i, probe in enumerate(probes)]
    projector.write(outs, probes, 1.0)
    return totals[place], {index: outs[index][0] for index in block.parameters()}


def _slopes(outcome: Outcome, vector: Sequence[Tensor]) -> Tensor:
    """The inner product of the vector with each of one sample's gradients."""
    count = outcome.values[1].numel()
    grads = ParameterGrads.each(
        pullbacks.folded(pullbacks.padded(outcome.uses, count)), list(map(accumulator_like, vector)), count
    )
    with without_autocast(vector[0].device):
        parts = [own.dots(v[None])[:, 0] for own, v in zip(grads, vector)]
    return torch.stack([part.to(parts[0]) for part in parts]).sum(0)
