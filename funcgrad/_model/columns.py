"""Columns of text in a batch, such as a DataLoader leaves beside the tensors."""

from typing import Any, NoReturn

import numpy as np

from funcgrad._errors import TransformError


def is_text(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind in "USO"
    return type(value) in (list, tuple) and len(value) > 0 and all(isinstance(item, str | bytes) for item in value)


def joined(first: Any, second: Any) -> Any:
    return np.concatenate([first, second]) if isinstance(first, np.ndarray) else first + second


def taken(column: Any, rows: Any) -> Any:
    return column[list(rows)] if isinstance(column, np.ndarray) else type(column)(column[row] for row in rows)


class Unreadable:
    """Stands for a column under `vmap`, where one forward pass serves all samples."""

    def __init__(self, name: str) -> None:
        self.name = name

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TransformError(
            f"The code reads {self.name}, whose text differs between samples. Encode it as a tensor, or give it "
            f"batch_dim=None if all samples share it."
        )

    __iter__ = __getitem__ = __len__ = __contains__ = __eq__ = __array__ = tolist = refuse
