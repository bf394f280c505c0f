"""The Hessian or the Gauss-Newton matrix of a sharded model. Every product runs the rank's batches again."""

from collections.abc import Sequence

import torch
from torch import Tensor

from funcgrad._curvature.batch_products import TermProduct
from funcgrad._curvature.frozen import Frozen
from funcgrad._curvature.hessian import HESSIAN
from funcgrad._curvature.products import CurvatureKind
from funcgrad._curvature.sharded import ShardedPass, add_factors
from funcgrad._curvature.stream import PenaltyTerm
from funcgrad._linalg.linear_maps import LinearMap
from funcgrad._linalg.space import Space
from funcgrad._runtime import autocast
from funcgrad._runtime.all_reduce import all_reduce_on_exit
from funcgrad._runtime.memory import ALWAYS_FITS
from funcgrad._runtime.progress import progress_bar
from funcgrad._runtime.sharded_ranks import ShardedSums
from funcgrad._runtime.spool import Spool
from funcgrad._state.random import RandomState


class ShardedMatrix(LinearMap):
    """It is made during a pass on copies of the shards. Its space is that of this rank's shards."""

    def __init__(self, name: str, matrix: CurvatureKind, sharded_pass: ShardedPass, progress: bool) -> None:
        stream, ranks = sharded_pass.stream, sharded_pass.space.ranks
        bound = stream.source.bound
        self.name = name
        self.sharded_pass = sharded_pass
        self.space = Space.of_shards(sharded_pass.space)
        self.ranks = ranks
        self.unit = 0.0
        """The first weight, which all are taken relative to. Half precision could not hold a count of tokens."""
        self.batches: list[tuple[TermProduct, RandomState]] = []
        self.frozen = Frozen(
            [bound.model, bound.loss, bound.forward, stream.source.penalty], [*bound.originals.values()]
        )
        products = sharded_pass.products()
        dtypes = autocast.dtypes_used(products.params, ranks.mesh.device)
        precision = max(torch.finfo(dtype).eps for dtype in dtypes)
        spool = Spool(ALWAYS_FITS)
        with (
            products.differentiator.grad_mode(),
            progress_bar(progress, stream.source.batch_count(), "batch") as advance,
            sharded_pass.all_reduce_on_exit(),
        ):
            for term in stream:
                own = HESSIAN if isinstance(term, PenaltyTerm) else matrix
                product = TermProduct(own, term, products, sharded_pass.as_params, self.relative_weight)
                product.precision = precision
                random = RandomState(products.params)
                random.include(self.frozen.snapshot.generators)
                with self.frozen.restored(), sharded_pass.product_rules():
                    product.keep(spool, [p[None] for p in products.params])
                    self.frozen.snapshot.ignore_counters()
                random.forget_unused()
                precision = product.precision
                if product.has_weight():
                    self.batches.append((product, random))
                advance(1)
        self.divisor = stream.divisor()
        self.precision = max(ranks.gather(lambda: precision))

    def relative_weight(self, weight: float) -> float:
        self.unit = self.unit or weight
        return weight and weight / self.unit

    def __repr__(self) -> str:
        return f"{self.name} in {self.sharded_pass.space.ranks.mesh.shards} shards"

    def write(self, outs: list[Tensor], stacks: Sequence[Tensor], scale: float) -> None:
        sharded_pass = self.sharded_pass
        ranks = sharded_pass.space.ranks
        with ranks.temporarily():
            vectors = sharded_pass.lazy_vectors(stacks)
            sums = ShardedSums(ranks, sharded_pass.space.shardings, outs)
            with all_reduce_on_exit(ranks, [], "", [sharded_pass.scalar()]):
                for product, random in self.batches:
                    for row, vector in enumerate(vectors):
                        with self.frozen.restored(), random.replayed(), sharded_pass.product_rules():
                            for _, uses in product.multiply(vector):
                                add_factors(sums, uses, row, scale * self.unit / self.divisor)
            sums.finish()
