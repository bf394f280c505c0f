"""What an error in an attempt means, and where in the user's code it arose."""

import sys
import traceback
from pathlib import Path

from torch import nn

from funcgrad._errors import LIBRARIES, PACKAGE_DIR, TransformError
from funcgrad._rules.mode import call_stock

BACKWARD = "in the backward pass"
_PROGRAMMING_ERRORS = (AssertionError, AttributeError, KeyError, NameError, TypeError, ZeroDivisionError)


def locate(error: BaseException, model: nn.Module | None, otherwise: str = BACKWARD) -> str:
    """The innermost module and the innermost line of user code that an error passed through."""
    # Reading the locals of one of our own frames would tie the error, and all that its frames hold, into a cycle.
    frames = [
        (f, line)
        for f, line in traceback.walk_tb(error.__traceback__)
        if not f.f_code.co_filename.startswith(PACKAGE_DIR)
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


def add_place(error: Exception, model: nn.Module | None, otherwise: str = BACKWARD) -> None:
    """Say in a TransformError where it arose."""
    if isinstance(error, TransformError) and "\nThis is " not in str(error) and error.args:
        error.args = (f"{error}\nThis is {locate(error, model, otherwise)}.",)


def is_our_fault(error: Exception) -> bool:
    """Whether the error is a bug in funcgrad, which another route must not cover up.

    A package that calls torch with the user's arguments, as rules and primitives do, sets `RUNS_USER_OPERATIONS`. An
    error there may be that of a transform, unless it is of a kind that a programming error in Python gives.
    """
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    file = frame.f_code.co_filename
    if isinstance(error, TransformError) or not file.startswith(PACKAGE_DIR) or frame.f_code is call_stock.__code__:
        return False
    return isinstance(error, _PROGRAMMING_ERRORS) or not _runs_user_operations(file)


def _runs_user_operations(file: str) -> bool:
    """What the file's package declares of itself.

    The frame's globals would not tell the package, since a redirect runs our code with the globals of torch.
    """
    package = sys.modules.get(f"funcgrad.{Path(file).relative_to(PACKAGE_DIR).parts[0]}")
    return getattr(package, "RUNS_USER_OPERATIONS", False)
