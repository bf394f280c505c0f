"""The loop over the terms of a function, and over the chunks of vectors for each."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager

from torch import Tensor

from funcgrad._curvature.products import CurvatureKind, ProductChunk, Products, Stack
from funcgrad._curvature.terms import Term
from funcgrad._curvature.verification import ProductResult
from funcgrad._engine.driver import FinishedChunk
from funcgrad._engine.outcome import Outcome
from funcgrad._engine.plan import Attempt
from funcgrad._model.bound import Evaluation
from funcgrad._trees.tree import PyTree


def term_products(
    products: Products,
    matrix: CurvatureKind,
    terms: Iterable[Term],
    as_params: Callable[[Sequence[Tensor]], PyTree],
    stacks: Sequence[Stack],
    advance: Callable[[int], object] = lambda count: None,
) -> Iterator[tuple[FinishedChunk[Outcome], float]]:
    """Each verified chunk of each term's products, with the term's weight. `advance` is told how many are done.

    A batch whose labels are all ignored is left out. It has no weight, and may have products of NaN.
    """

    def evaluated(term: Term, attempt: Attempt, leaves: Sequence[Tensor]) -> AbstractContextManager[Evaluation]:
        return term.evaluated(attempt, as_params(leaves))

    def verification_error(term: Term, chunk: ProductChunk) -> str | None:
        return term.verification_error(ProductResult(chunk, as_params))

    if not len(stacks[0]):
        return
    for term in terms:
        function = functools.partial(evaluated, term)
        for done in products.chunks(matrix, function, stacks, functools.partial(verification_error, term)):
            if term.weight:
                yield done, term.weight
            advance(len(done.items))
