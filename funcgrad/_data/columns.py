"""The parts of a batch that are not tensors: lists with an entry for each sample, and objects of other classes."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from torch import Tensor

from funcgrad._data.graphs import is_graph_batch
from funcgrad._errors import TransformError
from funcgrad._state.snapshot import Snapshot
from funcgrad._trees import tree

Column = Any
"""A list, a tuple, or a NumPy array of text or objects."""


def is_text(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind in "USO"
    if not isinstance(value, list | tuple) or type(value) not in (list, tuple):
        return False
    return len(value) > 0 and all(isinstance(item, str | bytes) for item in value)


def could_be_column(value: object, size: int) -> bool:
    """Whether it has an entry for each sample, and holds nothing with a sample axis of its own."""
    if not isinstance(value, list | tuple) or type(value) not in (list, tuple) or len(value) != size:
        return False
    return not any(getattr(leaf, "ndim", 0) or is_graph_batch(leaf) for leaf in tree.flatten(value)[0])


def could_hold_samples(value: object, size: int) -> bool:
    """Whether it is an object that cannot be cut, with a tensor that has as many rows as the batch."""
    if callable(value) or not (hasattr(value, "__dict__") or hasattr(value, "__slots__")):
        return False
    return any(isinstance(t, Tensor) and t.shape[:1] == (size,) for t in Snapshot([value]).tensors.values())


def joined(first: Column, second: Column) -> Column:
    return np.concatenate([first, second]) if isinstance(first, np.ndarray) else first + second


def taken(column: Column, rows: Sequence[int]) -> Column:
    return column[list(rows)] if isinstance(column, np.ndarray) else type(column)(column[row] for row in rows)


def common_entry(column: Column, name: str) -> Column:
    """The column of a batch of one under `vmap`, where one forward pass serves all samples."""
    if all(isinstance(entry, str | bytes | int | float) and entry == column[0] for entry in column):
        return column[:1]
    kind = UnreadableText if is_text(column) else NeedsBatchDim
    return kind(
        f"The code reads {name}, whose entries differ between samples. Encode it as a tensor, or give it "
        f"batch_dim=None if all samples share it."
    )


def undecided(value: object, name: str) -> "NeedsBatchDim":
    """A placeholder for a part that may be per-sample or shared. It raises only if the code reads it."""
    if isinstance(value, NeedsBatchDim):
        return value
    if isinstance(value, list | tuple):
        return NeedsBatchDim(
            f"The code reads {name}, a {type(value).__name__} with as many entries as there are samples. Make it a "
            f"tensor, or give batch_dim the structure of the batch: with 0 for this part if it has an entry for each "
            f"sample, and None if all samples share it."
        )
    return NeedsBatchDim(
        f"The code reads {name}, a {type(value).__name__} that seems to hold a row for each sample but cannot be cut. "
        f"Make it a dataclass or a dict, or list the samples with funcgrad.Samples. If all samples share it, give it "
        f"batch_dim=None."
    )


class NeedsBatchDim:
    """Stands for a part of the batch that must not be read. Torch's own errors show only the name of this class."""

    def __init__(self, message: str) -> None:
        self._message = message

    def _raise(self, *args: object, **kwargs: object) -> NoReturn:
        raise TransformError(self._message)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._raise()

    __iter__ = __getitem__ = __len__ = __contains__ = __eq__ = __array__ = __add__ = __radd__ = _raise


class UnreadableText(NeedsBatchDim):
    """The same for text, which the default forward leaves out if the model cannot take it."""
