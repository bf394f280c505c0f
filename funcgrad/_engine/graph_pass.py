"""The route that runs a batch of graphs once, as a whole, and gives each row of each factor to its graph.

That is right only if the graphs do not mix, which the caller declares with `Samples.graphs`. Every chunk is still
checked in two ways, and the loop takes over if one fails. No row of a cotangent may belong to two graphs, which rules
out mixing that has a gradient. And the first and last graphs must have the same losses alone, which is a spot check
for mixing that has none, as through inputs or detached values.
"""

import functools
import math
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from funcgrad._data import graphs
from funcgrad._data.batch import Batch
from funcgrad._data.samples import SampleGroup
from funcgrad._engine import owners, tape
from funcgrad._engine.driver import Route
from funcgrad._engine.outcome import Outcome
from funcgrad._engine.owners import NOBODY, Placement, UnsplittableBatch
from funcgrad._engine.plan import Attempt
from funcgrad._engine.runner import Runner
from funcgrad._engine.sample_passes import SamplePasses
from funcgrad._engine.tape import Tape
from funcgrad._errors import TransformError
from funcgrad._factors.factors import Uses
from funcgrad._model.graph_losses import GraphLosses
from funcgrad._model.model_state import ModelState
from funcgrad._rules import scope
from funcgrad._runtime import autocast
from funcgrad._runtime.devices import rounding
from funcgrad._state.random import RandomState
from funcgrad._torch import operators
from funcgrad._torch.noise_modes import WithoutDropout
from funcgrad._verify.reference import Reference

ONE_PASS = "one pass over all graphs"


class GraphPass:
    def __init__(self, passes: SamplePasses, group: SampleGroup) -> None:
        self.passes = passes
        self.group = group
        self.device = passes.params[0].device

    @classmethod
    def offer(cls, passes: SamplePasses, group: SampleGroup, chunk_size: int) -> Route[Outcome] | None:
        batch = group.batches[0]
        is_ragged = batch.allows_one_pass and not (batch.columns or batch.undecided or any(batch.axes.values()))
        if not is_ragged or min(batch.size or 0, chunk_size) < 2:
            return None
        if passes.request.work is not tape.gradient or passes.differentiator.functional:
            return None
        # Once the route is found not to apply to a kind of call, later calls waste no passes on it.
        if not passes.verifier.remembered.get((ONE_PASS, passes.verifier.kind_of_model), True):
            return None
        # The pass takes the memory that the user's own would, whatever the number of graphs.
        return Route(ONE_PASS, cls(passes, group).run, is_batched=False, is_optional=True)

    def run(self, attempt: Attempt, items: range) -> tuple[Outcome, int]:
        passes = self.passes
        batch = self.group.part(items.start, items.stop).batches[0]
        try:
            if attempt.plan.factoring == "none":
                raise TransformError("There are no factors.")
            with passes.runner.saved_state(attempt, [batch]) as state:
                outcome = self.recorded(attempt, state, batch, self.factors_of_each)
                self.require_same_alone(attempt, state, batch, outcome.values[0])
        except TransformError as error:
            if not isinstance(error, UnsplittableBatch):
                passes.verifier.remembered[ONE_PASS, passes.verifier.kind_of_model] = False
            raise
        return outcome, len(items)

    def recorded(
        self, attempt: Attempt, state: ModelState, batch: Batch, work: Callable[[GraphLosses, Tape], Outcome]
    ) -> Outcome:
        """One forward pass in which each graph has its own loss, and then the work."""
        losses = GraphLosses(batch, self.passes.bound.loss)
        bound = self.passes.bound.with_loss(losses, allows_terms=self.passes.bound.allows_terms)
        evaluate = Runner(bound).forward_pass(attempt, batch, state)
        with scope.changed(rules=scope.with_rules(losses.rules())):
            return tape.record(evaluate, self.passes.params, attempt, functools.partial(work, losses), functional=False)

    def factors_of_each(self, losses: GraphLosses, whole: Tape) -> Outcome:
        each, params = losses.each, self.passes.params
        uses = owners.by_rows(whole.pullback([each], [torch.ones_like(each)]), params)
        if not uses:
            return Outcome([each], [])
        digits = []
        plain = self.probed(uses)
        for digit in range(owners.digits_needed(len(each))):
            weighted = self.probed(owners.by_rows(whole.pullback([each], [owners.weights(each, digit)]), params))
            digits.append(owners.digit_of_owners(plain, weighted))
        with torch.no_grad():
            return Outcome([each], self.by_graphs(uses, owners.combined(digits, len(each)), losses))

    def probed(self, uses: Uses) -> Tensor:
        with autocast.without_autocast(self.device):
            return owners.probed(uses)

    def by_graphs(self, uses: Uses, found: Tensor, losses: GraphLosses) -> Uses:
        """`found` has the owner of each row of all cotangents."""
        of_nodes = torch.repeat_interleave(found.new_tensor(losses.nodes))
        nodes = Placement.of(of_nodes, losses.count)
        placements = {}
        cotangents = owners.cotangents_of(uses)
        for cotangent, own in zip(cotangents, found.split([len(g) for g in cotangents])):
            if len(own) != len(of_nodes):
                placements[id(cotangent)] = Placement.of(own, losses.count)
            elif ((own == of_nodes) | (own == NOBODY)).all():
                placements[id(cotangent)] = nodes
            else:
                raise TransformError("A node has a gradient from another graph's loss.")
        return owners.by_samples(uses, lambda cotangent: placements[id(cotangent)])

    def require_same_alone(self, attempt: Attempt, state: ModelState, batch: Batch, in_batch: Tensor) -> None:
        """One graph would not do: a count along the batch is right for the first, and a maximum for its holder."""
        has_drawn = attempt.random.has_moved()
        if has_drawn and not (self.passes.request.randomness == "different" and operators.HAS_DISPATCH_MODES):
            raise UnsplittableBatch("Each graph has its own draws.")
        after = RandomState(self.passes.params)
        # The rules would take longer than one graph does.
        reference = Reference(self.passes.bound, attempt.plan.copies_parameters, state=state)
        with WithoutDropout() if has_drawn else nullcontext():
            if has_drawn:
                in_batch = self.recorded(attempt, state, batch, lambda losses, _: Outcome([losses.each], [])).values[0]
            ends = [0, len(in_batch) - 1]
            alone = torch.stack([reference.loss(_sample(batch, end)) for end in ends])
        if after.has_moved():
            raise TransformError("It has noise other than dropout, which would hide a difference.")
        dtypes = autocast.dtypes_used(self.passes.params, self.device)
        roundoff = max(rounding(dtype, self.device) for dtype in dtypes)
        allowed = math.sqrt(roundoff) / 4 * alone.abs() + 16 * roundoff * in_batch.abs().mean()
        if not ((alone - in_batch[ends]).abs() <= allowed).all():
            raise (TransformError if allowed.isfinite().all() else UnsplittableBatch)("A graph has another loss alone.")


def _sample(batch: Batch, place: int) -> Batch:
    """If possible without taking all graphs apart."""
    alone = [graphs.single_graph(batch.leaves[i], place) for i in batch.graphs]
    if any(graph is None for graph in alone):
        return batch.part(place, place + 1)
    return batch.with_samples(t[place : place + 1] for t in batch.samples).with_leaves(batch.graphs, alone)
