"""Verification for the routes of products: the loss and the gradient that they pass through, on two samples."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from torch import Tensor

from funcgrad._curvature.products import DOUBLE_BACKWARD, FORWARD_OVER_REVERSE, Matrix, Products, as_dense
from funcgrad._engine import tape
from funcgrad._engine.outcome import Outcome
from funcgrad._engine.plan import Attempt, Plan
from funcgrad._engine.tape import Tape
from funcgrad._engine.verification import Trial, plain_batch
from funcgrad._model.batch import Batch
from funcgrad._model.bound import BoundModel, Evaluation


def _gradient(plain: Tape, vectors: Sequence[Sequence[Tensor]]) -> list[Outcome]:
    return [as_dense(plain.loss, plain.grad([plain.loss], [None], plain.leaves, retain_graph=False))]


_GRADIENT = Matrix(lambda record: record(tape.gradient), _gradient)


def trials(plan: Plan, batch: Batch) -> Iterator[Trial]:
    """The first two samples as one batch, and for a model that rejects those, the whole batch."""
    batch = plain_batch(batch)
    if (batch.size or 0) > 2 and not batch.undecided:
        head = batch.part(0, 2)
        yield Trial([head], functools.partial(_run, plan, head))
    yield Trial([batch.uncut or batch], functools.partial(_run, plan, batch))


def _run(plan: Plan, batch: Batch, bound: BoundModel, samples: range) -> Outcome:
    @contextmanager
    def evaluated(attempt: Attempt, leaves: Sequence[Tensor]) -> Iterator[Evaluation]:
        params, copies = dict(zip(bound.values, leaves)), attempt.plan.copies_parameters
        with (
            bound.borrowed([batch]) as state,
            bound.evaluated(state, params, batch, attached=False, copies=copies) as evaluation,
        ):
            yield evaluation

    products = Products(list(bound.values.values()), 1, False, bound.model)
    other = DOUBLE_BACKWARD if plan.route == FORWARD_OVER_REVERSE else FORWARD_OVER_REVERSE
    products.driver.plan = replace(plan, chunk_size=1, ruled_out={other: None})
    zeros = [p.new_zeros(()).expand(1, *p.shape) for p in products.params]
    done = next(products.chunks(_GRADIENT, lambda attempt: functools.partial(evaluated, attempt), zeros))
    return done.result
