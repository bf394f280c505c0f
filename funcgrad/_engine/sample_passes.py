"""The forward and backward pass of one sample, which all routes over samples are built from."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from funcgrad._data.batch import Batch
from funcgrad._engine import tape
from funcgrad._engine.batch_statistics import BatchNormCheck
from funcgrad._engine.outcome import Outcome
from funcgrad._engine.plan import Attempt
from funcgrad._engine.request import SampleRequest
from funcgrad._engine.tape import Differentiator, Evaluate
from funcgrad._engine.verification import Verifier
from funcgrad._model.bound import BoundModel, Evaluation
from funcgrad._model.model_state import ModelState
from funcgrad._runtime.arguments import check_chunk_size
from funcgrad._state.random import RandomState


class SamplePasses:
    """Runs the request's work on the tape of one sample. It knows nothing of chunks and routes."""

    def __init__(self, bound: BoundModel, request: SampleRequest) -> None:
        check_chunk_size(request.chunk_size)
        if request.randomness not in ("different", "same", "error"):
            raise ValueError(f'randomness is {request.randomness!r}. Pass "different", "same" or "error".')
        self.bound = bound
        self.request = request
        self.differentiator = Differentiator(1, request.create_graph)
        self.batch_norm_check = BatchNormCheck(bound, "a sample has no gradient of its own")
        self.verifier = Verifier(bound)
        self.first_random = RandomState(list(bound.values.values())) if request.randomness == "same" else None
        """The random state that every sample starts from, if all are to draw the same numbers."""

    @functools.cached_property
    def params(self) -> list[Tensor]:
        return [self.differentiator.prepared(p) for p in self.bound.values.values()]

    def evaluate(self, attempt: Attempt, state: ModelState, sample: Batch) -> Evaluate:
        options = {"attached": self.differentiator.recording, "copies": attempt.plan.copies_parameters}

        @contextmanager
        def evaluated(params: Sequence[Tensor]) -> Iterator[Evaluation]:
            with self.bound.evaluated(state, dict(zip(self.bound.values, params)), sample, **options) as evaluation:
                if evaluation.terms is not None and sample.uncut is not None:
                    attempt.abandon(keeps_padding=True)
                yield evaluation

        return evaluated

    def of_sample(self, attempt: Attempt, state: ModelState, sample: Batch) -> Outcome:
        evaluate, functional = self.evaluate(attempt, state, sample), self.differentiator.functional
        return tape.record(evaluate, self.params, attempt, self.request.work, functional=functional)
