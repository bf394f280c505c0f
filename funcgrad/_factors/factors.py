"""A parameter's per-sample gradients in factored form: what one call took in, and the cotangent of what it gave out.

Both tensors have the sample axis in front, then the shape that the call saw for one sample. The gradients are
linear in each of the two, which is why the same factors also give their tangents.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._runtime import tensor_cores, tuning
from funcgrad._torch import matmul


class OuterProducts(NamedTuple):
    """Gradients `left.mT @ right`, each read as a matrix `(m, n)` with the parameter's first axis as m.

    The vectors may be in half precision, for `tensor_cores.product`.
    """

    left: Tensor
    """`(samples, terms, m)`, or `(samples, terms)` indices of unit vectors."""
    right: Tensor
    """`(samples, terms, n)`"""

    def map(self, fn: Callable[[Tensor], Tensor]) -> "OuterProducts":
        """With `fn` applied to the vectors, and not to indices."""
        return OuterProducts(self.left if self.left.ndim == 2 else fn(self.left), fn(self.right))


@dataclass(frozen=True)
class Factors:
    """One use of one parameter. Its per-sample gradients have shape `(samples, *param.shape)`."""

    input: Tensor | None
    """None where the gradients depend on the cotangent alone."""
    cotangent: Tensor

    def write(self, out: Tensor, add: bool) -> None:
        """Put the per-sample gradients in `out`, or add them to it. Each `out[i]` is contiguous."""
        raise NotImplementedError

    def with_tensors(self, input: Tensor | None, cotangent: Tensor) -> Self:
        """The same kind of factors from other tensors. It is `dataclasses.replace` at a fraction of the cost."""
        factors = object.__new__(type(self))
        vars(factors).update(vars(self), input=input, cotangent=cotangent)
        return factors

    def kind(self) -> tuple[object, ...]:
        """Equal for uses of one parameter that zeros can pad to the same shapes."""
        settings = [value for name, value in vars(self).items() if name not in ("input", "cotangent")]
        return type(self), *settings, self.input is None, self.cotangent.ndim, self.cotangent.dtype

    def scaled(self, factor: float) -> Self:
        return self if factor == 1 else replace(self, cotangent=self.cotangent * factor)

    def part(self, samples: slice | Tensor) -> Self:
        return self.with_tensors(None if self.input is None else self.input[samples], self.cotangent[samples])

    def merged(self, weights: Tensor) -> Self:
        """The factors of one sample, whose gradient is the weighted sum of these samples' gradients."""
        x, g = self.input, self.cotangent
        if x is not None and x.is_floating_point() and x.numel() < g.numel():
            x = x * weights.view(-1, *[1] * (x.ndim - 1))
        else:
            g = g * weights.view(-1, *[1] * (g.ndim - 1))
        return replace(self, input=None if x is None else self.as_one_sample(x), cotangent=self.as_one_sample(g))

    def as_one_sample(self, samples: Tensor) -> Tensor:
        """A factor of several samples, as that of one sample which makes all their calls."""
        return samples[None]

    def basic(self) -> "Factors":
        """The same gradients as factors of a kind that programs and files know."""
        return self

    def terms(self) -> int | None:
        """How many outer products `outer` has for each sample. None where there is no such form."""
        return None

    def outer(self, like: Tensor) -> OuterProducts:
        """The gradients as sums of outer products, for a parameter with the shape and dtype of `like`."""
        raise NotImplementedError


def _store(out: Tensor, grads: Tensor, add: bool) -> None:
    grads = grads if grads.shape == out.shape else grads.reshape(out.shape)
    if add:
        out.add_(grads)
    else:
        out.copy_(grads)


def slices_that_fit(count: int, numbers: float, like: Tensor, room: tuning.PerDevice[int]) -> Iterator[slice]:
    """Slices of `count` samples whose temporaries fit in `room`, if each needs this many numbers like `like`'s."""
    step = max(1, int(room.on(like.device) // max(1, numbers * like.element_size())))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def _pieces(samples: Tensor) -> Iterator[slice]:
    """Slices of the samples for which a temporary of their size is small. On a CPU it then stays in the cache."""
    return slices_that_fit(samples.shape[0], math.prod(samples.shape[1:]), samples, tuning.FACTOR_PIECE_BYTES)


def _operands(use: "Linear | Convolution", dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Its input and cotangent, for products with results of this dtype."""
    return tensor_cores.as_operand(use.input, dtype), tensor_cores.as_operand(use.cotangent, dtype)


def _products(left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
    """`(samples, m, t) @ (samples, t, n)`."""
    _, rows, terms = left.shape
    if not left.dtype == right.dtype == out.dtype:
        cast = Tensor.to if terms == 1 else tensor_cores.as_operand
        left, right = cast(left, out.dtype), cast(right, out.dtype)
    if not left.dtype == right.dtype == out.dtype:
        tensor_cores.write_product(out, left, right, add)
    elif terms == 1 and add:
        out.addcmul_(left, right)
    elif terms == 1:
        torch.mul(left, right, out=out)
    elif matmul.is_faster(rows * terms * right.shape[-1], out):
        for own_left, own_right, own_out in zip(left, right, out):
            _product_by_onednn(own_left, own_right, own_out, add)
    else:
        out.baddbmm_(left, right, beta=int(add))


def _product_by_onednn(left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
    """`left @ right`. The kernel allocates its result, so it takes a block of rows at a time."""
    # It also copies its first operand, which comes transposed, so that should be the smaller one.
    flipped = left.numel() > right.numel() + 2 * out.numel()
    rows = max(matmul.FEWEST_ROWS, tuning.FACTOR_PIECE_BYTES.on(out.device) // out[0].nbytes)
    for block, part in zip(out.split(rows), left.split(rows)):
        _store(block, matmul.linear(right.mT, part).mT if flipped else matmul.linear(part, right.mT), add)


@dataclass(frozen=True)
class Dense(Factors):
    """The cotangent is the gradient itself."""

    def write(self, out: Tensor, add: bool) -> None:
        _store(out, self.cotangent, add)

    def merged(self, weights: Tensor) -> Self:
        return replace(self, cotangent=weights[None] @ self.cotangent.reshape(len(weights), -1).to(weights.dtype))


@dataclass(frozen=True)
class Linear(Factors):
    """The weight `(out, in)` of `input @ weight.T`, or, if `transposed`, `(in, out)` of `input @ weight`."""

    input: Tensor
    transposed: bool = False

    def write(self, out: Tensor, add: bool) -> None:
        x, g = (t if t.ndim == 3 else t.reshape(len(out), -1, t.shape[-1]) for t in (self.input, self.cotangent))
        left, right = (x, g) if self.transposed else (g, x)
        matrices = out if out.ndim == 3 else out.view(len(out), left.shape[2], right.shape[2])
        _products(left.mT, right, matrices, add)

    def terms(self) -> int:
        return math.prod(self.cotangent.shape[1:-1])

    def outer(self, like: Tensor) -> OuterProducts:
        x, g = (t.reshape(len(t), -1, t.shape[-1]) for t in _operands(self, like.dtype))
        return OuterProducts(x, g) if self.transposed else OuterProducts(g, x)


@dataclass(frozen=True)
class Submatrix(Factors):
    """As `Linear`, for a matrix that is a run of the parameter's entries: one expert's weight, or one projection's."""

    input: Tensor
    transposed: bool
    start: int
    """Where the matrix begins in the flattened parameter."""

    def write(self, out: Tensor, add: bool) -> None:
        if not add:
            out.zero_()
        shape = self.input.shape[-1], self.cotangent.shape[-1]
        window = out.view(len(out), -1).narrow(1, self.start, math.prod(shape))
        self.matrix().write(window.view(len(out), *(shape if self.transposed else shape[::-1])), add=True)

    def kind(self) -> tuple[object, ...]:
        return super().kind(), self.input.shape[-1], self.cotangent.shape[-1]

    def matrix(self) -> Linear:
        return Linear(self.input, self.cotangent, self.transposed)


@dataclass(frozen=True)
class Experts(Factors):
    """A stack of weights as in `Linear`, of which each row of the input is multiplied by one.

    The input is `(samples, rows, in + 2)`. It ends in the two digits of that weight's number, which lets these factors
    be cut and padded as all others are. Any floating dtype holds the digits exactly.
    """

    input: Tensor
    transposed: bool

    BASE = 128

    @classmethod
    def numbered(cls, input: Tensor, numbers: Tensor) -> Tensor:
        return torch.cat([input, torch.stack([numbers // cls.BASE, numbers % cls.BASE], -1).to(input.dtype)], -1)

    def plain_input(self) -> Tensor:
        """`(samples, rows, in)`"""
        return self.input.flatten(1, -2)[..., :-2]

    def numbers(self) -> Tensor:
        """`(samples, rows)`: the index of the weight for each row."""
        digits = self.input.flatten(1, -2)[..., -2:].long()
        return digits[..., 0] * self.BASE + digits[..., 1]

    def write(self, out: Tensor, add: bool) -> None:
        if not add:
            out.zero_()
        x, g = self.plain_input(), self.cotangent.flatten(1, -2)
        keys = self.numbers() + out.shape[1] * torch.arange(len(out), device=out.device)[:, None]
        keys, order = keys.flatten().sort(stable=True)
        used, sizes = (t.tolist() for t in keys.unique_consecutive(return_counts=True))
        inputs, cotangents = (t.flatten(0, 1)[order].split(sizes) for t in (x, g))
        for key, input, cotangent in zip(used, inputs, cotangents):
            left, right = (input, cotangent) if self.transposed else (cotangent, input)
            _products(left.mT[None], right[None], out[divmod(key, out.shape[1])][None], add=True)

    def merged(self, weights: Tensor) -> Self:
        g = self.cotangent * weights.view(-1, *[1] * (self.cotangent.ndim - 1))
        return self.with_tensors(self.as_one_sample(self.input), self.as_one_sample(g))


@dataclass(frozen=True)
class Affine(Factors):
    """The weight of `input * weight`, or with no input a bias. `trailing` axes follow those that it covers."""

    trailing: int = 0

    def write(self, out: Tensor, add: bool) -> None:
        g = self.cotangent
        if self.input is None and g.numel() == out.numel():
            return _store(out, g, add)
        if self.input is None:
            return self.write_sums(g, out, add)
        if g.nbytes <= tuning.FACTOR_PIECE_BYTES.cpu:
            return self.write_sums(g.to(out.dtype) * self.input, out, add)
        for piece in _pieces(g):
            self.write_sums(g[piece].to(out.dtype) * self.input[piece], out[piece], add)

    def write_sums(self, terms: Tensor, out: Tensor, add: bool) -> None:
        count = out.shape[0]
        size = out.numel() // count
        terms = terms.reshape(count, -1, size, math.prod(terms.shape[terms.ndim - self.trailing :]))
        if add or terms.element_size() > out.element_size():
            _store(out, terms.sum((1, 3), dtype=torch.promote_types(terms.dtype, out.dtype)), add)
        else:
            torch.sum(terms, (1, 3), dtype=out.dtype, out=out.view(count, size))


@dataclass(frozen=True)
class Embedding(Factors):
    """A table of which the input picks rows. The padding row gets no gradient."""

    input: Tensor
    padding_idx: int = -1

    def write(self, out: Tensor, add: bool) -> None:
        indices, g = self.outer(out)
        (out if add else out.zero_()).scatter_add_(1, indices.unsqueeze(-1).expand_as(g), g)

    def terms(self) -> int:
        return self.input[0].numel()

    def outer(self, like: Tensor) -> OuterProducts:
        indices = self.input.reshape(len(self.input), -1).long()
        g = self.cotangent.reshape(*indices.shape, -1).to(like.dtype)
        return OuterProducts(
            indices, g.masked_fill((indices == self.padding_idx)[..., None], 0) if self.padding_idx >= 0 else g
        )


@dataclass(frozen=True)
class Convolution(Factors):
    """The kernel of a convolution. Each sample is a batch of its own: the tensors are `(samples, n, channels, ...)`."""

    input: Tensor
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def write(self, out: Tensor, add: bool) -> None:
        x, g = _operands(self, out.dtype)
        # Patches cost little where they are few, or short. Elsewhere the convolution library is faster, but it cannot
        # give the float32 sums of half-precision operands.
        positions, patch = math.prod(g.shape[3:]), math.prod(out.shape[2:])
        are_cheap = patch <= 32 or patch == out.shape[2] or positions * 32 <= patch
        by_patches = self.groups == 1 and (are_cheap or g.dtype != out.dtype)
        for piece in _pieces(max(out, x, g, key=Tensor.numel) if by_patches else out):
            if by_patches:
                cotangents = g[piece].transpose(1, 2).flatten(2)
                _products(cotangents, self.patches(x[piece], out.shape[3:]).mT, out[piece].flatten(2), add)
            else:
                _store(out[piece], self.as_groups(x[piece].to(out.dtype), g[piece].to(out.dtype), out[piece]), add)

    def as_one_sample(self, samples: Tensor) -> Tensor:
        return samples.flatten(0, 1)[None]

    def terms(self) -> int | None:
        return self.cotangent[0, :, 0].numel() if self.groups == 1 else None

    def outer(self, like: Tensor) -> OuterProducts:
        x, g = _operands(self, like.dtype)
        return OuterProducts(g.transpose(1, 2).flatten(2).mT, self.patches(x, like.shape[2:]).mT)

    def patches(self, x: Tensor, kernel: tuple[int, ...]) -> Tensor:
        """`(samples, channels * kernel, n * positions)`"""
        if any(self.padding):
            x = F.pad(x, [side for size in reversed(self.padding) for side in (size, size)])
        for axis, (size, stride, dilation) in enumerate(zip(kernel, self.stride, self.dilation), start=3):
            x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        space = len(kernel)
        x = x.permute(0, 2, *range(3 + space, 3 + 2 * space), 1, *range(3, 3 + space))
        return x.reshape(len(x), x.shape[1] * math.prod(kernel), -1)

    def as_groups(self, x: Tensor, g: Tensor, out: Tensor) -> Tensor:
        """The gradient of one grouped convolution in which each sample has groups of its own."""
        x, g = (t.transpose(0, 1).flatten(1, 2) for t in (x, g))
        # Torch's kernel for one position raises on strides that it takes for channels last.
        x, g = (t.clone(memory_format=torch.contiguous_format) if t[0, 0].numel() == 1 else t for t in (x, g))
        weight = out.new_empty(len(out) * out.shape[1], *out.shape[2:])
        geometry = self.stride, self.padding, self.dilation, False, [0] * len(self.stride), self.groups * len(out)
        return torch.ops.aten.convolution_backward(g, x, weight, None, *geometry, [False, True, False])[1]


@dataclass(frozen=True)
class TransposedConvolution(Convolution):
    """A transposed convolution is the gradient of an ordinary one, so its input and cotangent change places."""

    def basic(self) -> Convolution:
        return Convolution(self.cotangent, self.input, self.stride, self.padding, self.dilation, self.groups)

    def write(self, out: Tensor, add: bool) -> None:
        self.basic().write(out, add)

    def terms(self) -> int | None:
        return self.basic().terms()

    def outer(self, like: Tensor) -> OuterProducts:
        return self.basic().outer(like)


Uses = list[tuple[int, Factors]]
"""Factors, each with the index of its parameter. A parameter's gradient is the sum over its uses."""


def write_grads(uses: Iterable[tuple[int, Factors]], outs: list[Tensor], add: bool = False) -> None:
    """Fill each parameter's per-sample gradients; zeros where it has no use."""
    unset = set() if add else set(range(len(outs)))
    # An embedding goes last: adding to gradients that a tied layer has written saves filling them with zeros.
    for index, factors in sorted(uses, key=lambda use: isinstance(use[1], Embedding)):
        if outs[index].numel() and factors.cotangent.numel():
            factors.write(outs[index], add=index not in unset)
            unset.discard(index)
    for index in unset:
        outs[index].zero_()


def tensors_of(uses: Uses) -> list[Tensor]:
    """The tensors in some factors, in a form that a transform can return."""
    return [t for _, factors in uses for t in (factors.input, factors.cotangent) if t is not None]


def with_tensors(uses: Uses, tensors: Iterable[Tensor]) -> Uses:
    """The inverse of `tensors_of`."""
    take = iter(tensors).__next__
    return [(i, f.with_tensors(None if f.input is None else take(), take())) for i, f in uses]


def dense_grads(uses: Uses, params: Sequence[Tensor], count: int) -> list[Tensor]:
    """The per-sample gradients, by out-of-place operations that an outer transform can follow."""
    grads = {index: factors.cotangent for index, factors in uses}
    return [grads[i] if i in grads else p.new_zeros((count, *p.shape)) for i, p in enumerate(params)]
