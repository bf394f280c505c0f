"""The Hessian or the Gauss-Newton matrix of a sharded model. Every product runs the rank's batches again."""

from collections.abc import Sequence

import torch
from torch import Tensor

from funcgrad._curvature.batch_products import RelativeWeights, TermProduct
from funcgrad._curvature.frozen import FrozenState
from funcgrad._curvature.hessian import HESSIAN
from funcgrad._curvature.products import CurvatureKind
from funcgrad._curvature.sharded import ShardedPass
from funcgrad._curvature.stream import PenaltyTerm
from funcgrad._linalg.linear_maps import LinearMap
from funcgrad._linalg.space import Space
from funcgrad._runtime import autocast
from funcgrad._runtime.memory import ALWAYS_FITS
from funcgrad._runtime.progress import progress_bar
from funcgrad._runtime.ranks import fail_together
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
        self.sums = sharded_pass.sums()
        self.weights = RelativeWeights()
        self.batches: list[tuple[TermProduct, RandomState]] = []
        self.frozen = FrozenState(
            [bound.model, bound.loss, bound.forward, stream.source.penalty], [*bound.originals.values()]
        )
        products = sharded_pass.products()
        dtypes = autocast.dtypes_used(products.params, ranks.mesh.device)
        precision = max(torch.finfo(dtype).eps for dtype in dtypes)
        spool = Spool(ALWAYS_FITS)
        with (
            products.differentiator.grad_mode(),
            progress_bar(progress, stream.source.batch_count(), "batch") as advance,
        ):
            for term in stream:
                own = HESSIAN if isinstance(term, PenaltyTerm) else matrix
                reduced = self.sums.term(term, own, applies_weight=False)
                product = TermProduct(own, reduced, products, sharded_pass.as_params, self.weights)
                product.precision = precision
                random = RandomState(products.params)
                random.include(self.frozen.snapshot.generators)
                with self.frozen.restored():
                    product.keep(spool, [p[None] for p in products.params])
                    self.frozen.snapshot.ignore_counters()
                random.forget_unused()
                precision = product.precision
                if product.has_weight():
                    self.batches.append((product, random))
                advance(1)
        stream.all_reduce([])
        self.divisor = stream.divisor()
        self.precision = max(ranks.gather(precision))

    def __repr__(self) -> str:
        return f"{self.name} in {self.sharded_pass.space.ranks.mesh.shards} shards"

    def write(self, outs: list[Tensor], stacks: Sequence[Tensor], scale: float) -> None:
        ranks = self.sharded_pass.space.ranks
        with fail_together(ranks), ranks.temporarily():
            # A rank can serve the requests of this product only once it has come here too.
            ranks.barrier("product", len(stacks[0]))
            vectors = self.sharded_pass.lazy_stacks(stacks)

            def add_products() -> None:
                for product, random in self.batches:
                    for row in range(len(stacks[0])):
                        with self.frozen.restored(), random.replayed():
                            for _, uses in product.multiply([stack[row : row + 1] for stack in vectors]):
                                self.sums.add(uses)

            self.sums.fill(outs, len(stacks[0]), add_products, scale * self.weights.unit / self.divisor)
