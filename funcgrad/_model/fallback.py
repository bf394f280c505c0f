"""Take the slower route where `torch.func` fails, and say where and why."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from torch import nn

from funcgrad._errors import LIBRARIES, OURS, FallbackWarning, TransformError, warn
from funcgrad._runtime.random import RandomState

T = TypeVar("T")

_BACKWARD = "in the backward pass"


def locate(error: BaseException, model: nn.Module | None, otherwise: str = _BACKWARD) -> str:
    """The innermost module and the innermost line of user code that an error passed through."""
    # Reading the locals of one of our own frames would tie the error, and all that its frames hold, into a cycle.
    frames = [
        (f, line) for f, line in traceback.walk_tb(error.__traceback__) if not f.f_code.co_filename.startswith(OURS)
    ]
    owners = [owner for frame, _ in frames if isinstance(owner := frame.f_locals.get("self"), nn.Module)]
    lines = [(frame.f_code.co_filename, line) for frame, line in frames]
    lines = [line for line in lines if not line[0].startswith(LIBRARIES)] or [line for line in lines if owners]
    place = [f"at {lines[-1][0]}:{lines[-1][1]}"] if lines else []
    if owners:
        root = owners[0] if model is None else model
        name = next((name for name, module in root.named_modules() if module is owners[-1]), "")
        place.insert(0, f"in module {f'{name!r} ' if name else ''}({type(owners[-1]).__name__})")
    return " ".join(place) or otherwise


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0][:300]
    return first_line if isinstance(error, TransformError) else f"{type(error).__name__}: {first_line}"


@contextmanager
def located(model: nn.Module | None, otherwise: str = _BACKWARD) -> Iterator[None]:
    """Add the place to a TransformError."""
    try:
        yield
    except TransformError as error:
        if "\nThis is " not in str(error) and error.args:
            error.args = (f"{error}\nThis is {locate(error, model, otherwise)}.",)
        raise


class Routes:
    """The choice between the fast and the slow route, for the length of one call."""

    def __init__(self, model: nn.Module | None, slow_route: str) -> None:
        self.model, self.slow_route = model, slow_route
        self.obstacle: str | None = None
        self.place = _BACKWARD

    def run(self, fast: Callable[[], T], slow: Callable[[], T], state: RandomState) -> T:
        """Any error on the fast route may be torch.func's. One that the slow route meets too is the user's own."""
        warned = self.obstacle is not None
        if not warned:
            try:
                return fast()
            except FallbackWarning:
                raise
            except Exception as error:
                self.place = locate(error, self.model)
                self.obstacle = f"torch.func cannot run the code {self.place}. {summary(error)}"
            state.rewind()
        with located(self.model, self.place):
            result = slow()
        if not warned:
            warn(f"{self.obstacle}\nUsed {self.slow_route} instead, which is right but slower.")
        return result
