"""The terms that a function to differentiate is a weighted sum of: one for each batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from torch import Tensor

from funcgrad._engine.plan import Attempt
from funcgrad._engine.tape import Differentiator
from funcgrad._engine.verification import RouteResult
from funcgrad._model.bound import Evaluation
from funcgrad._model.loss import require_scalar
from funcgrad._model.model_state import saved_state
from funcgrad._runtime.spool import Spool
from funcgrad._trees import tree
from funcgrad._trees.tree import PyTree


class Term:
    weight = 1.0
    """It is final once the term has been evaluated."""

    def evaluated(self, attempt: Attempt, params: PyTree) -> AbstractContextManager[Evaluation]:
        raise NotImplementedError

    def verification_error(self, result: RouteResult) -> str | None:
        """How a route's result departs from the untouched model. A plain function has no model to compare with."""
        return None

    def keep(self, spool: Spool) -> None:
        """Take a copy of the term's data, so that it can be evaluated again later."""
        raise NotImplementedError


class FunctionTerm(Term):
    """The only term of a user's own `f(params, *args)`."""

    def __init__(self, f: Callable[..., Tensor], args: Sequence[PyTree], differentiator: Differentiator) -> None:
        self.f = f
        self.args = [differentiator.prepared(arg) if isinstance(arg, Tensor) else arg for arg in args]
        self.attached = differentiator.recording

    @contextmanager
    def evaluated(self, attempt: Attempt, params: PyTree) -> Iterator[Evaluation]:
        copies = attempt.plan.copies_parameters
        with saved_state([self.f, self.args]) as state, state.running({}, attached=self.attached, copies=copies) as run:
            with run.forward_pass():
                value = self.f(params, *self.args)
            yield Evaluation(require_scalar(value, "f(params)"))

    def keep(self, spool: Spool) -> None:
        copies = iter(spool.keep(tree.tensors(self.args)))
        self.args = tree.map_tensors(lambda _: next(copies), self.args)
