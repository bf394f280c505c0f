"""The forward and backward pass of one sample, which all routes over samples are built from."""

import functools

from torch import Tensor

from funcgrad._data.batch import Batch
from funcgrad._engine import tape
from funcgrad._engine.batch_statistics import BatchNormCheck
from funcgrad._engine.outcome import Outcome
from funcgrad._engine.plan import Attempt
from funcgrad._engine.request import SampleRequest
from funcgrad._engine.runner import Runner
from funcgrad._engine.tape import Differentiator
from funcgrad._engine.verification import Verifier
from funcgrad._model.bound import BoundModel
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
        batch_norm_check = BatchNormCheck(bound, "a sample has no gradient of its own")
        self.runner = Runner(bound, self.differentiator.recording, batch_norm_check)
        self.verifier = Verifier(bound)
        self.first_random = RandomState(list(bound.values.values())) if request.randomness == "same" else None
        """The random state that every sample starts from, if all are to draw the same numbers."""

    @functools.cached_property
    def params(self) -> list[Tensor]:
        return [self.differentiator.prepared(p) for p in self.bound.values.values()]

    def of_sample(self, attempt: Attempt, state: ModelState, sample: Batch) -> Outcome:
        evaluate = self.runner.forward_pass(attempt, sample, state)
        return tape.record(evaluate, self.params, attempt, self.request.work, functional=self.differentiator.functional)
