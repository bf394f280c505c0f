"""The terms that a function to differentiate is a weighted sum of: one for each batch."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from torch import Tensor

from funcgrad._engine.plan import Attempt
from funcgrad._engine.runner import function_evaluated
from funcgrad._engine.tape import Differentiator
from funcgrad._engine.verification import RouteResult
from funcgrad._model.bound import Evaluation
from funcgrad._runtime.spool import Spool
from funcgrad._trees.tree import PyTree


class Term:
    weight = 1.0
    """It is final once the term has been evaluated."""

    def evaluated(self, attempt: Attempt, params: PyTree) -> AbstractContextManager[Evaluation]:
        raise NotImplementedError

    def verification_error(self, result: RouteResult) -> str | None:
        """How a route's result departs from the untouched model. A plain function has no model to compare with."""
        return None

    def kept(self, spool: Spool) -> Callable[[], "Term"]:
        """A function that gives the term with a copy of its data, so that it can be evaluated again later."""
        return lambda: self


class FunctionTerm(Term):
    """The only term of a user's own `f(params, *args)`."""

    def __init__(self, f: Callable[..., Tensor], args: Sequence[PyTree], differentiator: Differentiator) -> None:
        self.f = f
        self.args = [differentiator.prepared(arg) if isinstance(arg, Tensor) else arg for arg in args]
        self.differentiator = differentiator

    def evaluated(self, attempt: Attempt, params: PyTree) -> AbstractContextManager[Evaluation]:
        call = lambda: self.f(params, *self.args)
        return function_evaluated(attempt, call, "f(params)", [self.f, self.args], {}, self.differentiator.recording)

    def kept(self, spool: Spool) -> Callable[[], Term]:
        f, args, differentiator = self.f, spool.keep(self.args), self.differentiator
        return lambda: FunctionTerm(f, args(), differentiator)
