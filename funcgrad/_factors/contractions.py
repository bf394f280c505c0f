"""Read an `einsum` of two tensors as a linear layer: one of them is a matrix, applied to each row of the other."""

import math
import string
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from funcgrad._factors.factors import Factors

Label = str | int
"""A letter, or for an axis of an ellipsis its place from that ellipsis's end."""


class MatrixProduct(NamedTuple):
    matrix: tuple[int, int]
    """The weight's shape as a matrix, in the order of its entries in the parameter."""
    input_comes_first: bool
    """Whether the matrix's rows, and not its columns, meet the input."""
    rows: int
    input_axes: list[int]
    """The input's axes, with those that are summed over last. `output_axes` has those of the weight last."""
    output_axes: list[int]

    def factors(self, make: Callable[[Tensor, Tensor], Factors], input: Tensor, cotangent: Tensor) -> Factors:
        inputs, outputs = self.matrix if self.input_comes_first else self.matrix[::-1]
        x = input.permute(self.input_axes).reshape(self.rows, inputs)
        return make(x, cotangent.permute(self.output_axes).reshape(self.rows, outputs))


def as_matrix_product(
    equation: str, shapes: Sequence[torch.Size], at: int, is_transposed: bool
) -> MatrixProduct | None:
    """The product with operand `at` as its weight. None if it is something else, or if torch would reject it."""
    terms, arrow, result = equation.replace(" ", "").partition("->")
    labelled = [_labels(term, len(shape)) for term, shape in zip(terms.split(","), shapes)]
    if terms.count(",") != 1 or None in labelled:
        return None
    weight, input = list(labelled[at] or ()), list(labelled[1 - at] or ())
    output = _output_labels(result if arrow else None, weight, input)
    sizes = dict(zip(weight, shapes[at]))
    if is_transposed:
        weight.reverse()
    summed = [label for label in weight if label in input]
    made = [label for label in weight if label not in input]
    kept = [label for label in input if label not in weight]
    is_layer = (
        summed
        and weight in (summed + made, made + summed)
        and len(output) == len(set(output))
        and set(output) == {*kept, *made}
        and all(shapes[1 - at][input.index(label)] == sizes[label] for label in summed)
    )
    if not is_layer:
        return None
    input_comes_first = weight == summed + made
    inputs, outputs = (math.prod(sizes[label] for label in side) for side in (summed, made))
    return MatrixProduct(
        (inputs, outputs) if input_comes_first else (outputs, inputs),
        input_comes_first,
        math.prod(shapes[1 - at][input.index(label)] for label in kept),
        [input.index(label) for label in kept + summed],
        [output.index(label) for label in kept + made],
    )


def tensordot_equation(first: int, second: int, dims: object) -> str | None:
    """The `einsum` of a `tensordot` of tensors with these numbers of axes. None if torch would reject `dims`."""
    dims = dims.tolist() if isinstance(dims, Tensor) else dims
    if isinstance(dims, int) and 0 <= dims <= min(first, second):
        dims = range(first - dims, first), range(dims)
    if not (isinstance(dims, Sequence) and len(dims) == 2 and all(isinstance(axes, Sequence) for axes in dims)):
        return None
    left, right = list(string.ascii_lowercase[:first]), list(string.ascii_uppercase[:second])
    for i, j in zip(*dims):
        if not (-first <= i < first and -second <= j < second):
            return None
        right[j] = left[i]
    kept = [label for label in left + right if (label in left) != (label in right)]
    return f"{''.join(left)},{''.join(right)}->{''.join(kept)}"


def _labels(term: str, axes: int) -> list[Label] | None:
    """None if they do not fit the axes, or if one is repeated."""
    before, dots, after = term.partition("...")
    hidden = axes - len(before) - len(after) if dots else 0
    labels: list[Label] = [*before, *range(hidden, 0, -1), *after]
    return labels if len(labels) == len(set(labels)) == axes else None


def _output_labels(term: str | None, first: list[Label], second: list[Label]) -> list[Label]:
    hidden = sorted({label for label in first + second if isinstance(label, int)}, reverse=True)
    if term is None:
        return [*hidden, *sorted(label for label in set(first) ^ set(second) if isinstance(label, str))]
    before, dots, after = term.partition("...")
    return [*before, *(hidden if dots else ()), *after]
