"""`hessian_operator`, `ggn_operator` and `empirical_fisher_operator`."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from funcgrad._curvature.batch_products import FisherProduct, RelativeWeights, TermProduct
from funcgrad._curvature.batch_sum import BatchSum, PieceBuilder
from funcgrad._curvature.frozen import FrozenState
from funcgrad._curvature.gauss_newton import GAUSS_NEWTON
from funcgrad._curvature.hessian import HESSIAN
from funcgrad._curvature.objective import (
    Objective,
    ShardedObjective,
    check_function,
    ranks_of_objective,
    require_objective,
    require_values,
    stream_of,
)
from funcgrad._curvature.products import CurvatureKind, Products
from funcgrad._curvature.sharded_operator import ShardedMatrix
from funcgrad._curvature.stream import PenaltyTerm
from funcgrad._curvature.terms import FunctionTerm, Term
from funcgrad._data.samples import expected_count, stream_samples
from funcgrad._engine.request import SampleRequest
from funcgrad._engine.sample_routes import SampleProblem
from funcgrad._linalg.linear_maps import LinearCombination
from funcgrad._linalg.operator import Operator, from_matrix
from funcgrad._linalg.space import Space
from funcgrad._runtime import interrupts
from funcgrad._runtime.arguments import check_chunk_size, check_max_memory
from funcgrad._runtime.docstrings import shared_arguments
from funcgrad._runtime.memory import free_bytes
from funcgrad._runtime.progress import progress_bar
from funcgrad._runtime.ranks import fails_together
from funcgrad._torch import levels
from funcgrad._trees.layouts import real_leaves
from funcgrad._trees.tree import PyTree, with_matching_names

GAUSS_NEWTON_NAME = "Gauss-Newton"


@shared_arguments
@interrupts.safe
@fails_together(ranks_of_objective)
def hessian_operator(
    f: Callable[..., Tensor],
    params: PyTree = None,
    *,
    args: Sequence[PyTree] = (),
    chunk_size: int | None = None,
    max_memory: int | None = None,
    progress: bool = False,
) -> Operator:
    """The Hessian of `f` as an `Operator`, for many products. The forward pass and the gradient are computed once.

    It is one fixed matrix: that of the parameters, data and dropout masks as they are now.

    Args:
        params: The values at which to take the matrix, and not names as in `objective`. By default `f.params`. With
            only some of its keys, it is their block.
        chunk_size: The most vectors that run at once. None chooses.
        max_memory: Bytes for the kept work, beyond one copy of the model. Batches that do not fit are computed again
            for each product, and so is a model with checkpoints. None takes a third of free memory.

    Returns:
        An `Operator` of shape `(n, n)`, in the order of `ravel(params)`.

    Raises:
        ValueError: If `f` returns no scalar, or its batches do not add up to one big batch.
        TransformError: If the gradient has no derivative that can be trusted.

    >>> H = hessian_operator(lambda x: (x**3).sum(), torch.tensor([1.0, 2.0]))
    >>> H @ torch.ones(2)
    tensor([ 6., 12.])
    """
    check_function(f, args)
    return _from_terms("Hessian", HESSIAN, f, params, args, chunk_size, max_memory, progress)


@shared_arguments
@interrupts.safe
@fails_together(ranks_of_objective)
def ggn_operator(
    objective: Objective,
    params: PyTree = None,
    *,
    chunk_size: int | None = None,
    max_memory: int | None = None,
    progress: bool = False,
) -> Operator:
    """The generalised Gauss-Newton matrix J' H J: J is the Jacobian of the model's output, H the loss's Hessian there.

    For a convex loss it has no negative eigenvalues. An objective's penalty adds its own Hessian.

    Args:
        params: The values at which to take the matrix, and not names as in `objective`. By default `objective.params`.
            With only some of its keys, it is their block.
        chunk_size: The most vectors that run at once. None chooses.
        max_memory: Bytes for the kept work, beyond one copy of the model. Batches that do not fit are computed again
            for each product, and so is a model with checkpoints. None takes a third of free memory.

    Returns:
        An `Operator` of shape `(n, n)`, in the order of `ravel(params)`.

    Raises:
        ValueError: If the loss reads the parameters other than through the output. Use `penalty=` for that.

    >>> import funcgrad
    >>> f = funcgrad.objective(torch.nn.Linear(1, 1), (torch.tensor([[3.0]]), torch.zeros(1, 1)), torch.nn.MSELoss())
    >>> ggn_operator(f).to_dense().tolist()
    [[18.0, 6.0], [6.0, 2.0]]
    """
    require_objective(objective)
    return _from_terms(GAUSS_NEWTON_NAME, GAUSS_NEWTON, objective, params, (), chunk_size, max_memory, progress)


@shared_arguments
@interrupts.safe
@fails_together(ranks_of_objective)
def empirical_fisher_operator(
    objective: Objective,
    params: PyTree = None,
    *,
    chunk_size: int | None = None,
    max_memory: int | None = None,
    progress: bool = False,
) -> Operator:
    """The mean of g g' over the samples' gradients g; for a loss that sums over samples, their sum.

    An objective's penalty has no part in it.

    Args:
        params: The values at which to take the matrix, and not names as in `objective`. By default `objective.params`.
            With only some of its keys, it is their block.
        chunk_size: The most samples that run at once. None chooses.
        max_memory: Bytes for the kept work, beyond one copy of the model. Batches that do not fit are computed again
            for each product, and so is a model with checkpoints. None takes a third of free memory.

    Returns:
        An `Operator` of shape `(n, n)`, in the order of `ravel(params)`.

    Raises:
        ValueError: If the data has no samples.

    >>> import funcgrad
    >>> f = funcgrad.objective(torch.nn.Linear(3, 2), (torch.randn(5, 3), torch.randint(2, (5,))))
    >>> empirical_fisher_operator(f).shape
    (8, 8)
    """
    require_objective(objective)
    return _OperatorBuilder("empirical Fisher", objective, params, chunk_size, max_memory).from_samples(progress)


def _from_terms(
    name: str,
    matrix: CurvatureKind,
    f: Callable[..., Tensor],
    params: PyTree,
    args: Sequence[PyTree],
    chunk_size: int | None,
    max_memory: int | None,
    progress: bool,
) -> Operator:
    if not isinstance(f, ShardedObjective):
        return _OperatorBuilder(name, f, params, chunk_size, max_memory).from_terms(matrix, args, progress)
    # A sharded matrix takes one vector at a time and keeps no work, which is within any of these two limits.
    check_chunk_size(chunk_size)
    check_max_memory(max_memory)
    require_values(params)
    with f.sharded.at(f.params if params is None else params, copies=True) as sharded_pass:
        return from_matrix(LinearCombination.of(ShardedMatrix(name, matrix, sharded_pass, progress)))


class _OperatorBuilder:
    """Holds copies of the parameters, and makes a `BatchSum` at them from the batches or the samples of `f`."""

    def __init__(
        self, name: str, f: Callable[..., Tensor], params: PyTree, chunk_size: int | None, max_memory: int | None
    ) -> None:
        check_chunk_size(chunk_size)
        check_max_memory(max_memory)
        if params is None and not isinstance(f, Objective):
            raise TypeError("params is missing. Pass the point at which to take the Hessian of this function.")
        if levels.depth():
            raise ValueError("An operator is a fixed matrix, so it cannot be made inside a transform. Use hvp there.")
        own = f.params if isinstance(f, Objective) else {}
        params = own if params is None else params
        require_values(params)
        leaves, self.spec = real_leaves(params, "params")
        self.name = name
        self.f = f
        self.chunk_size = chunk_size
        self.stream = stream_of(f, self.spec.unflatten(leaves), False) if isinstance(f, Objective) else None
        with levels.outside_inference_mode():
            self.params = [leaf.detach().clone() for leaf in leaves]
            self.rest = {name: p.detach().clone() for name, p in own.items() if name not in params}
            self.space = Space.of(self.params, self.spec)
        self.room = free_bytes(leaves[0].device) / 3 if max_memory is None else max_memory

    def freeze(self) -> FrozenState:
        if self.stream is None:
            return FrozenState([self.f], self.params)
        bound = self.stream.source.bound
        return FrozenState(
            [bound.model, bound.loss, bound.forward, self.stream.source.penalty], [*bound.originals.values()]
        )

    @contextlib.contextmanager
    def building(self) -> Iterator[PieceBuilder]:
        with levels.outside_inference_mode(), torch.no_grad():
            yield PieceBuilder(self.params, self.space, self.room, self.freeze)

    def operator(self, builder: PieceBuilder, scale: float) -> Operator:
        ranks = self.stream.source.ranks if self.stream else None
        precision = builder.precision if ranks is None else max(ranks.gather(builder.precision))
        total = BatchSum(self.name, self.space, precision, builder.pieces, scale, self.chunk_size, ranks)
        return from_matrix(LinearCombination.of(total))

    def from_terms(self, matrix: CurvatureKind, args: Sequence[PyTree], progress: bool) -> Operator:
        stream = self.stream
        spec = self.spec
        rest = self.rest
        relative = RelativeWeights()
        products = Products(self.params, self.chunk_size, False, stream.model if stream else None)
        terms: Iterable[Term] = stream or [FunctionTerm(self.f, args, products.differentiator)]

        def as_params(leaves: Sequence[Tensor]) -> PyTree:
            return {**rest, **spec.unflatten(leaves)} if rest else spec.unflatten(leaves)

        with (
            self.building() as builder,
            products.differentiator.grad_mode(),
            progress_bar(progress, stream.source.batch_count() if stream else 1, "batch") as advance,
        ):
            for term in terms:
                # A penalty has no prediction, and adds its own Hessian to either matrix.
                kind = HESSIAN if isinstance(term, PenaltyTerm) else matrix
                builder.add(TermProduct(kind, term, products, as_params, relative))
                advance(1)
        if stream is not None:
            stream.all_reduce([], same=self.params)
        return self.operator(builder, relative.unit / (stream.divisor() if stream else 1))

    def from_samples(self, progress: bool) -> Operator:
        assert self.stream is not None
        source = self.stream.source
        named: PyTree = self.spec.unflatten(self.params)
        given = with_matching_names(named, source.bound.values)
        values = {name: given[name] if name in given else self.rest[name] for name in source.bound.values}
        bound = source.bound.with_values(values)
        chosen = [list(bound.values).index(name) for name in given]
        count = 0.0
        with self.building() as builder, progress_bar(progress, expected_count(source.data), "sample") as advance:
            problem = SampleProblem(bound, SampleRequest(self.chunk_size, "different"))
            with problem.differentiator.grad_mode():
                for chunk in problem.chunks(stream_samples(source.data, source.batch_dim)):
                    builder.add(FisherProduct(problem, chunk, chosen, self.params))
                    count += len(chunk.places)
                    advance(len(chunk.places))
        if source.ranks is not None:
            count = source.ranks.add_up([], count, same=self.params, what="The parameters")
        if not count:
            raise ValueError("data gave no samples. Pass a DataLoader or a list of batches.")
        return self.operator(builder, 1.0 if source.is_summed() else 1 / count)
