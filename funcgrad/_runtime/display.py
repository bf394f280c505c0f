"""How results with several parts print, in a terminal and in a notebook."""

import dataclasses
import html
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

from torch import Tensor

_SHOWN = 6


def describe(value: object) -> str:
    """Small tensors by their values, and large ones by their shapes."""
    if isinstance(value, Mapping):
        return f"<dict of {len(value)} tensors>"
    if isinstance(value, tuple | list):
        return f"<{type(value).__name__} of {len(value)}>"
    if not isinstance(value, Tensor):
        return repr(value)
    if value.ndim == 0:
        return f"{value.item():.6g}"
    if value.ndim > 1:
        return f"<tensor {tuple(value.shape)}>"
    more = f", ... {len(value):,} in all" if len(value) > _SHOWN else ""
    return f"[{', '.join(f'{number:.4g}' for number in value[:_SHOWN].tolist())}{more}]"


def html_table(title: str, rows: Iterable[Sequence[str]]) -> str:
    cells = ("".join(f'<td style="text-align:left">{html.escape(cell)}</td>' for cell in row) for row in rows)
    return f"<b>{html.escape(title)}</b><table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


class Result:
    """A mixin that gives a dataclass a short text and HTML representation."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[object]]]

    def _fields(self) -> list[tuple[str, str]]:
        return [(field.name, describe(getattr(self, field.name))) for field in dataclasses.fields(self) if field.repr]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={text}' for name, text in self._fields())})"

    def _repr_html_(self) -> str:
        return html_table(type(self).__name__, self._fields())
