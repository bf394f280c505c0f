"""One batch's part of a curvature matrix, as a computation that can be recorded or run again."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from funcgrad._curvature.products import CurvatureKind, Products
from funcgrad._curvature.terms import Term
from funcgrad._curvature.verification import ProductResult
from funcgrad._engine.plan import Attempt
from funcgrad._engine.sample_routes import Chunk, SampleProblem
from funcgrad._factors.factors import Uses
from funcgrad._factors.parameter_grads import ParameterGrads, accumulator_like
from funcgrad._model.bound import Evaluation
from funcgrad._rules import scope
from funcgrad._runtime.autocast import without_autocast
from funcgrad._runtime.sizes import norms_of
from funcgrad._runtime.spool import Spool
from funcgrad._torch import calls, levels
from funcgrad._torch.dispatch_modes import unrecorded
from funcgrad._trees.tree import PyTree


class BatchProduct:
    precision = 0.0
    """The machine epsilon of the coarsest arithmetic that has been seen in it."""
    first_norms: list[float] | None = None
    """Norms from the first run that was kept, which any later run must give too."""

    def multiply(self, stacks: Sequence[Tensor]) -> Iterator[tuple[range, Uses]]:
        """The factors of the products with the stacks' vectors, a chunk of vectors at a time."""
        raise NotImplementedError

    def keep(self, spool: Spool) -> None:
        """Get ready to be run again later. It draws the random numbers that `multiply` would."""
        raise NotImplementedError

    def has_weight(self) -> bool:
        """Once it has run: whether it adds anything."""
        return True

    def require_same_norms(self, tensors: Sequence[Tensor], is_same_route: bool = True) -> None:
        """Compare the norms of these tensors with those of the first run. The same route rounds in the same way."""
        now = norms_of(tensors)
        if self.first_norms is None:
            self.first_norms = now
        # Accelerators add in no fixed order, which half precision magnifies.
        tolerance = max(self.precision / 4, min(1e3 * self.precision, 1e-4))
        tolerance = tolerance if is_same_route else math.sqrt(self.precision)
        scale = tolerance * max(self.first_norms, default=0) / 100
        for before, after in zip(self.first_norms, now):
            if abs(after - before) > tolerance * before + scale or math.isnan(before) != math.isnan(after):
                raise RuntimeError(
                    f"A batch that this operator computes again has changed ({before:.6g} is now {after:.6g}), so it "
                    f"is no longer the same matrix. The code reads state that cannot be put back, such as an iterator "
                    f"or a clock. Make the operator anew, with a max_memory that holds every batch."
                )


class RelativeWeights:
    """Divides weights by the first that is not zero. They count tokens, and half precision could not hold those."""

    unit = 0.0

    def __call__(self, weight: float) -> float:
        self.unit = self.unit or weight
        return weight / self.unit if weight else 0.0


class _PrecisionObserver(scope.Observer):
    """Finds the machine epsilon of the coarsest dtype in a pass. Llama normalises in float32, even in float64."""

    precision = 0.0

    def produced(self, size: int, dtype: torch.dtype | None = None) -> None:
        if dtype is not None and dtype.is_floating_point:
            self.precision = max(self.precision, torch.finfo(dtype).eps)


class TermProduct(BatchProduct):
    """With the Hessian or the Gauss-Newton matrix of one term, whose loss is multiplied by `scale(term.weight)`."""

    def __init__(
        self,
        matrix: CurvatureKind,
        term: Term,
        products: Products,
        as_params: Callable[[Sequence[Tensor]], PyTree],
        scale: Callable[[float], float],
    ) -> None:
        self.matrix = matrix
        self.term: Callable[[], Term] = lambda: term
        self.weight = term.weight
        self.products = products
        self.as_params = as_params
        self.scale = scale
        self.is_kept = False
        self.observed: list[Tensor] = []
        """The loss and the prediction of the latest pass, once the batch is kept."""
        self.first_route: str | None = None

    @contextmanager
    def evaluated(self, term: Term, attempt: Attempt, leaves: Sequence[Tensor]) -> Iterator[Evaluation]:
        with term.evaluated(attempt, self.as_params(leaves)) as evaluation:
            self.weight = term.weight
            self.precision = max(self.precision, torch.finfo(evaluation.loss.dtype).eps)
            if self.is_kept:
                outputs = evaluation.prediction.outputs.values() if evaluation.prediction else ()
                with levels.outside_transforms(), calls.disable_torch_function():
                    tensors = [evaluation.loss, *(output.tensor for output in outputs)]
                    self.observed = [levels.first_sample(t).detach() for t in tensors if t.layout == torch.strided]
            yield evaluation._replace(scale=self.scale(self.weight))

    def multiply(self, stacks: Sequence[Tensor]) -> Iterator[tuple[range, Uses]]:
        term = self.term()
        verification_error = lambda chunk: term.verification_error(
            ProductResult(chunk, self.as_params, self.scale(self.weight))
        )
        # Only the first run is verified: a later one has copies in place of the model's real parameters.
        for done in self.products.chunks(
            self.matrix,
            functools.partial(self.evaluated, term),
            stacks,
            None if self.first_route else verification_error,
        ):
            if self.is_kept:
                self.first_route = self.first_route or done.plan.route
                with unrecorded():
                    self.require_same_norms(self.observed, done.plan.route == self.first_route)
                self.observed = []
            yield done.items, done.result.uses

    def keep(self, spool: Spool, stacks: Sequence[Tensor] = ()) -> None:
        """`stacks` are a vector to run it on, by default zero."""
        self.is_kept = True
        observer = _PrecisionObserver()
        with scope.changed(observers=scope.with_observer(observer)):
            for _ in self.multiply(stacks or [torch.zeros_like(p)[None] for p in self.products.params]):
                pass
        self.precision = max(self.precision, observer.precision)
        self.term = self.term().kept(spool)

    def has_weight(self) -> bool:
        return self.weight != 0


class FisherProduct(BatchProduct):
    """The sum of g g' over the samples of a chunk. `chosen` numbers the operator's parameters among the chunk's."""

    def __init__(self, problem: SampleProblem, chunk: Chunk, chosen: list[int], params: list[Tensor]) -> None:
        self.problem = problem
        self.chunk: Callable[[], Chunk] = lambda: chunk
        self.count = len(chunk.places)
        self.chosen = chosen
        self.likes = [accumulator_like(p) for p in params]
        self.grads: list[ParameterGrads] | None = self.chosen_grads(chunk.uses)
        for _, factors in chunk.uses:
            self.precision = max(self.precision, torch.finfo(factors.cotangent.dtype).eps)

    def chosen_grads(self, uses: Uses) -> list[ParameterGrads]:
        places = {index: place for place, index in enumerate(self.chosen)}
        uses = [(places[index], factors) for index, factors in uses if index in places]
        with without_autocast(self.likes[0].device):
            return [grads.compact() for grads in ParameterGrads.each(uses, self.likes, self.count)]

    def require_same_grads(self, grads: list[ParameterGrads]) -> None:
        """Compare their products with a fixed vector, which do not depend on the form that the factors have."""
        with without_autocast(self.likes[0].device), unrecorded():
            dots = [own.dots(own.like.new_ones(1, *own.like.shape).cumsum(-1).cos()) for own in grads]
            self.require_same_norms(dots)

    def multiply(self, stacks: Sequence[Tensor]) -> Iterator[tuple[range, Uses]]:
        grads = self.grads
        if grads is None:
            grads = self.chosen_grads(self.problem.again(self.chunk()))
            self.require_same_grads(grads)
        with without_autocast(self.likes[0].device):
            first, *others = (own.dots(stack) for own, stack in zip(grads, stacks))
            dots = sum((other.to(first) for other in others), first)
        for at, weights in enumerate(dots.T):
            with without_autocast(self.likes[0].device):
                uses = [(i, use) for i, own in enumerate(grads) for use in own.merged(weights)]
            if check := self.problem.verifier.result_check("empirical_fisher_operator"):
                with check.running():
                    check.outer_product_sum(grads, [s[at] for s in stacks], ParameterGrads.each(uses, self.likes, 1))
            yield range(at, at + 1), uses

    def keep(self, spool: Spool) -> None:
        assert self.grads is not None
        self.require_same_grads(self.grads)
        self.grads = None
        self.chunk = self.chunk().kept(spool)
