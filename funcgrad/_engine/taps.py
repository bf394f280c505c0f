"""Record the inputs and outputs of the calls whose parameter gradients can be built from factors.

Each parameter enters the forward pass as two leaves of one value. A tapped call uses the twin, whose gradient is never
asked for, so autograd skips that work. Every other use, seen or not, goes through the parameter itself and gets its
gradient from autograd.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from funcgrad._engine import factors
from funcgrad._engine.group_norm import fused_group_norm
from funcgrad._engine.linear import tapped_linear
from funcgrad._rules import scope
from funcgrad._rules.normalisation import affine
from funcgrad._rules.registry import built_in
from funcgrad._rules.scope import Rule
from funcgrad._torch import kernels, levels


class Tap(NamedTuple):
    parameter: int
    input: Tensor | None
    input_version: int
    output: int
    """An index into `Taps.edges`."""
    make: Callable[[Any, Tensor], factors.Factors]


class Taps:
    def __init__(self, params: Sequence[Tensor], twins: Sequence[Tensor]) -> None:
        self.indices = {id(p): i for i, p in enumerate(params) if p.is_floating_point()}
        self.twins, self.depth = twins, levels.depth()
        self.taps: list[Tap] = []
        self.edges: list[GradientEdge] = []

    def rules(self) -> dict[Any, Rule]:
        return {
            F.linear: self.linear,
            torch.addmm: self.addmm,
            torch.embedding: self.embedding,
            torch.layer_norm: functools.partial(self.normalisation, torch.layer_norm, 2, False),
            torch.rms_norm: functools.partial(self.normalisation, torch.rms_norm, 2, False),
            torch.group_norm: self.group_norm,
            torch.batch_norm: functools.partial(self.normalisation, torch.batch_norm, 1, True),
            torch.instance_norm: functools.partial(self.normalisation, torch.instance_norm, 1, True),
            **{conv: functools.partial(self.convolution, conv) for conv in (F.conv1d, F.conv2d, F.conv3d)},
        }

    def inputs_are_intact(self) -> bool:
        return all(tap.input is None or levels.version(tap.input) == tap.input_version for tap in self.taps)

    def applies(self, input: Tensor, *parameters: Tensor | None) -> bool:
        ours = any(id(p) in self.indices for p in parameters)
        return ours and self.is_own_pass() and input.layout == torch.strided

    def is_own_pass(self) -> bool:
        """Whether our own backward pass differentiates this call, and not a replay or an inner transform."""
        return torch.is_grad_enabled() and levels.depth() == self.depth and not scope.current().inside_checkpoint

    def twin(self, tensor: Any) -> Any:
        return self.twins[self.indices[id(tensor)]] if id(tensor) in self.indices else tensor

    def record(
        self, output: Tensor, *uses: tuple[Tensor | None, Tensor | None, Callable[..., factors.Factors]]
    ) -> Tensor:
        """Note each (parameter, input, kind of factors). Hooks and in-place writes then reach only an alias."""
        for parameter, input, make in uses:
            if id(parameter) in self.indices:
                version = 0 if input is None else levels.version(input)
                self.taps.append(Tap(self.indices[id(parameter)], input, version, len(self.edges), make))
        self.edges.append(get_gradient_edge(output))
        return kernels.alias(output)

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        if (
            not self.applies(input, weight, bias)
            or weight.ndim != 2
            or (bias is not None and bias.shape != weight.shape[:1])
        ):
            return NotImplemented
        output = tapped_linear(input, self.twin(weight), self.twin(bias))
        return self.record(output, (weight, input, factors.Linear), (bias, None, factors.Affine))

    def addmm(self, input: Tensor, mat1: Tensor, mat2: Tensor, **options: Any) -> Any:
        """Hugging Face's Conv1D."""
        if (
            options
            or not self.applies(mat1, mat2, input)
            or (mat1.ndim, input.ndim) != (2, 1)
            or input.shape != mat2.shape[1:]
        ):
            return NotImplemented
        output = tapped_linear(mat1, self.twin(mat2).mT, self.twin(input))
        weight = functools.partial(factors.Linear, transposed=True)
        return self.record(output, (mat2, mat1, weight), (input, None, factors.Affine))

    def embedding(
        self,
        weight: Tensor,
        indices: Tensor,
        padding_idx: int = -1,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Any:
        if scale_grad_by_freq or not self.applies(indices, weight):
            return NotImplemented
        output = built_in(torch.embedding, self.twin(weight), indices, padding_idx)
        return self.record(output, (weight, indices, functools.partial(factors.Embedding, padding_idx=padding_idx)))

    def convolution(
        self,
        conv: Callable[..., Tensor],
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Any:
        if not self.applies(input, weight, bias):
            return NotImplemented
        space = weight.ndim - 2
        if input.ndim == space + 1:
            result = self.convolution(conv, input[None], weight, bias, stride, padding, dilation, groups)
            return result if result is NotImplemented else result[0]
        sides = 0 if padding == "valid" else padding
        if padding == "same":
            spans = [d * (k - 1) for d, k in zip(_each(dilation, space), weight.shape[2:])]
            if any(span % 2 for span in spans):
                return NotImplemented
            sides = [span // 2 for span in spans]
        output = built_in(conv, input, self.twin(weight), self.twin(bias), stride, padding, dilation, groups)
        geometry = _each(stride, space), _each(sides, space), _each(dilation, space), groups
        return self.record(
            output,
            (weight, input, lambda x, g: factors.Convolution(x, g, *geometry)),
            (bias, None, functools.partial(factors.Affine, trailing=space)),
        )

    def group_norm(self, *args: Any, **kwargs: Any) -> Any:
        fused = scope.first_order_only() and len(args) >= 4 and not kwargs and self.is_own_pass()
        result = fused_group_norm(*args) if fused else NotImplemented
        return self.normalisation(torch.group_norm, 2, True, *args, **kwargs) if result is NotImplemented else result

    def normalisation(self, norm: Any, position: int, per_channel: bool, /, *args: Any, **kwargs: Any) -> Any:
        """`position` is that of the weight among the arguments. The bias follows, except in RMS normalisation."""
        count = 1 if norm is torch.rms_norm else 2
        if len(args) < position + count or not self.applies(args[0], *args[position : position + count]):
            return NotImplemented
        weight, bias = (*args[position : position + count], None)[:2]
        shape = args[0].shape[1:2] if per_channel else tuple(args[1])
        if any(t is not None and t.shape != shape for t in (weight, bias)):
            return NotImplemented
        normalised = built_in(norm, *args[:position], *[None] * count, *args[position + count :], **kwargs)
        trailing = normalised.ndim - 2 if per_channel else 0
        make = functools.partial(factors.Affine, trailing=trailing)
        output = affine(normalised, self.twin(weight), self.twin(bias), trailing)
        return self.record(output, (weight, normalised, make), (bias, None, make))


def _each(value: Any, count: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    return values * count if len(values) == 1 else values
