"""The forward pass of an attempt. Every route runs the user's code through this file."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from funcgrad._data.batch import Batch
from funcgrad._engine import tape
from funcgrad._engine.batch_statistics import BatchNormCheck
from funcgrad._engine.outcome import Outcome
from funcgrad._engine.plan import Attempt
from funcgrad._model.bound import BoundModel, Evaluation
from funcgrad._model.loss import require_scalar
from funcgrad._model.model_state import ModelState, saved_state
from funcgrad._rules import scope

T = TypeVar("T")


@dataclass(frozen=True)
class Runner:
    """Runs a model as an attempt's plan says: under a snapshot, on stand-ins, and inside `composable()`.

    The random state is the driver's business, and autocast stays as the caller has set it.
    """

    bound: BoundModel
    attached: bool = False
    """Whether the loss keeps its graph to the batch, and to the trainable parameters that are not given."""
    batch_norm_check: BatchNormCheck | None = None
    """None if the samples of a batch may mix."""

    @contextmanager
    def saved_state(self, attempt: Attempt, batches: Sequence[Batch]) -> Iterator[ModelState]:
        """One snapshot for several forward passes on these batches, or on parts of them."""
        check = self.batch_norm_check
        with (
            nullcontext() if check is None else scope.changed(rules=check.rules(attempt, batches)),
            self.bound.saved_state(batches) as state,
        ):
            yield state

    @contextmanager
    def evaluated(
        self, attempt: Attempt, batch: Batch, params: Mapping[str, Tensor], state: ModelState | None = None
    ) -> Iterator[Evaluation]:
        """One forward pass, whose stand-ins stay in place inside. Without `state` it takes its own snapshot."""
        plan = attempt.plan
        with (
            self.saved_state(attempt, [batch]) if state is None else nullcontext(state) as saved,
            self.bound.evaluated(saved, params, batch, attached=self.attached, copies=plan.copies_parameters) as result,
        ):
            if result.terms is not None and batch.uncut is not None and not plan.keeps_padding:
                attempt.abandon(keeps_padding=True)
            yield result

    def forward_pass(self, attempt: Attempt, batch: Batch, state: ModelState | None = None) -> tape.Evaluate:
        """`evaluated` as `tape.record` takes it: a function of all selected parameters, in their order."""
        return lambda leaves: self.evaluated(attempt, batch, dict(zip(self.bound.values, leaves)), state)

    def on_tape(
        self,
        attempt: Attempt,
        batch: Batch,
        params: Mapping[str, Tensor],
        work: Callable[[tape.Tape], T],
        state: ModelState | None = None,
    ) -> T:
        """The result of any `work` on the tape of one pass in plain autograd."""
        results = []

        def keep_result(recorded: tape.Tape) -> Outcome:
            results.append(work(recorded))
            return Outcome([], [])

        evaluate = lambda leaves: self.evaluated(attempt, batch, dict(zip(params, leaves)), state)
        tape.record(evaluate, list(params.values()), attempt, keep_result, functional=False)
        return results.pop()


@contextmanager
def function_evaluated(
    attempt: Attempt,
    call: Callable[[], object],
    name: str,
    roots: Sequence[object],
    stand_ins: Mapping[int, Tensor],
    attached: bool,
) -> Iterator[Evaluation]:
    """As `Runner.evaluated`, for a scalar function that is no model. `name` is for errors.

    All that the `roots` reach is restored. `stand_ins` are by the `id` of the tensors that they replace there.
    """
    with (
        saved_state(roots) as state,
        state.running(stand_ins, attached=attached, copies=attempt.plan.copies_parameters) as run,
    ):
        with run.forward_pass():
            value = call()
        yield Evaluation(require_scalar(value, name))
