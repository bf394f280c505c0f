"""The exceptions and the warning that funcgrad adds. Bad arguments raise Python's own types."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

PACKAGE_DIR = os.path.dirname(__file__) + os.sep
LIBRARIES = (
    PACKAGE_DIR,
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.__file__) + os.sep + "contextlib",
)
"""Files that start like this are not the user's code."""


class TransformError(RuntimeError):
    """No route gives the right derivative of this code. The message names the place, the cause and a remedy."""


class ConvergenceError(RuntimeError):
    """A solver missed its tolerance. `result` is the best that it reached."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message if result is None else f"{message} The best result so far is in this error's .result.")
        self.result = result


class FallbackWarning(UserWarning):
    """`torch.func` could not run the code, so a slower route did. The result is right."""


def warn(message: str, category: type[Warning] = FallbackWarning) -> None:
    """Give a warning at the user's call."""
    frame, level = sys._getframe(), 1  # noqa: SLF001
    while frame.f_back and frame.f_code.co_filename.startswith(LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def warn_unverified(obstacle: str) -> None:
    warn(
        f"This result is not verified, since {obstacle}\nThe next call tries again. Pass verify=False to go without.",
        UserWarning,
    )


@contextmanager
def needing_extra(extra: str, user: str) -> Iterator[None]:
    """Around an import of an optional dependency."""
    try:
        yield
    except ImportError as error:
        package = {"plot": "matplotlib"}.get(extra, extra)
        raise ImportError(
            f'{user} needs {package}, from the extra "{extra}". Install it with: pip install {package}'
        ) from error
