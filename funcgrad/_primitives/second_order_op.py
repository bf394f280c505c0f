"""Hand-written first and second derivatives of one function, wired into every transform.

For y = F(x), with Jacobian J, a subclass writes three derivatives:

    pullback(g)          = J' g
    pushforward(dx)      = J dx
    curvature(g, dg, dx) = J' dg + H(g) dx,   where H(g) is the Hessian of <g, F(x)>

H(g) is symmetric, so these also give reverse-over-reverse and reverse-over-forward. Anything of higher order is
derived from `formula`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node

from funcgrad._primitives.kernel import BatchedKernel, Operand, Tensors, pull_back, push_forward, spread


class SecondOrderOp:
    """A function with one output that treats leading axes, which all its tensors share, as a batch.

    `inputs` may hold None and integer tensors. `cache` is what `forward` returned, the output first. A tangent is
    None where it is zero. Derivatives are returned for the wanted inputs only.
    """

    reads_output_tangent = False
    """Whether `curvature` gets one more tangent, the output's, or None where that has not been computed."""

    def formula(self, *inputs: Operand) -> Tensor:
        raise NotImplementedError

    def forward(self, inputs: Tensors) -> tuple[Operand, ...]:
        raise NotImplementedError

    def pullback(self, inputs: Tensors, cache: Tensors, cotangent: Tensor, wanted: Sequence[bool]) -> Tensors:
        raise NotImplementedError

    def pushforward(self, inputs: Tensors, cache: Tensors, tangents: Tensors) -> Tensor:
        raise NotImplementedError

    def curvature(
        self,
        inputs: Tensors,
        cache: Tensors,
        cotangent: Tensor,
        cotangent_tangent: Tensor | None,
        tangents: Tensors,
        wanted: Sequence[bool],
    ) -> Tensors:
        raise NotImplementedError

    def as_step(self) -> tuple[str, dict[str, object]] | None:
        """As for a Kernel. The settings of the stage are added."""
        return None

    def __call__(self, *inputs: Operand) -> Tensor:
        return _Value(self, len(inputs), 0)(*inputs)[0]


class _Stage(BatchedKernel):
    """A kernel of (inputs, cache, rest). Its formula ignores the cache, so derivatives flow through the inputs only."""

    def __init__(self, op: SecondOrderOp, inputs: int, cached: int, wanted: Sequence[bool] = ()) -> None:
        self.op = op
        self.inputs = inputs
        self.known = inputs + cached
        self.wanted = wanted

    def as_step(self) -> tuple[str, dict[str, object]] | None:
        if (own := self.op.as_step()) is None:
            return None
        stage = next(name for name, kind in STAGES.items() if kind is type(self))
        return own[0], {**own[1], "stage": stage, "cached": self.known - self.inputs, "wanted": list(self.wanted)}

    def split(self, tensors: Tensors) -> tuple[Tensors, Tensors, Tensors]:
        return tensors[: self.inputs], tensors[self.inputs : self.known], tensors[self.known :]

    def stage(self, kind: type["_Stage"], known: Tensors, *rest: Operand, wanted: Sequence[bool] = ()) -> Tensors:
        return kind(self.op, self.inputs, len(known) - self.inputs, wanted)(*known, *rest)

    def outputs(self, *inputs: Operand) -> tuple[Tensor]:
        return (self.op.formula(*inputs),)

    def second_order(
        self, known: Tensors, cotangent: Tensor, tangents: Tensors, wanted: Sequence[bool]
    ) -> list[Operand]:
        """H(cotangent) tangents for each wanted input, then None for the cache."""
        wanted = wanted[: self.inputs]
        if self.op.reads_output_tangent:
            tangents = [*tangents, None]
        values = self.stage(_Curvature, known, cotangent, None, *tangents, wanted=wanted) if any(wanted) else ()
        return spread(values, wanted) + [None] * (self.known - self.inputs)


class _Value(_Stage):
    def formula(self, *inputs: Operand) -> tuple[Tensor, ...]:
        return self.outputs(*inputs)

    def run(self, *inputs: Operand) -> tuple[Operand, ...]:
        return self.op.forward(inputs)

    def count_results(self, outputs: Tensors) -> int:
        return 1

    def save(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return (*inputs, *outputs)

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        return spread(self.stage(_Gradient, self.detach_output(saved), cotangents[0], wanted=wanted), wanted)

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        return self.stage(_Tangent, self.detach_output(saved), *tangents)

    def detach_output(self, saved: Tensors) -> Tensors:
        if self.op.reads_output_tangent:
            return saved
        return (*saved[: self.inputs], saved[self.inputs].detach(), *saved[self.inputs + 1 :])


class _Gradient(_Stage):
    """rest = (cotangent,)"""

    def formula(self, *tensors: Operand) -> tuple[Tensor, ...]:
        inputs, _, cotangents = self.split(tensors)
        return pull_back(self.outputs, inputs, cotangents, self.wanted)

    def run(self, *tensors: Operand) -> tuple[Operand, ...]:
        inputs, cache, (cotangent,) = self.split(tensors)
        return tuple(self.op.pullback(inputs, cache, cotangent, self.wanted))

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        known, tangents = saved[:-1], spread(cotangents, self.wanted)
        of_cotangent = self.stage(_Tangent, known, *tangents)[0] if wanted[-1] else None
        return [*self.second_order(known, saved[-1], tangents, wanted), of_cotangent]

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        read = tangents[: self.inputs + self.op.reads_output_tangent]
        return self.stage(_Curvature, saved[:-1], saved[-1], tangents[-1], *read, wanted=self.wanted)


class _Tangent(_Stage):
    """rest = a tangent for each input"""

    def formula(self, *tensors: Operand) -> tuple[Tensor, ...]:
        inputs, _, tangents = self.split(tensors)
        return push_forward(self.outputs, inputs, tangents)

    def run(self, *tensors: Operand) -> tuple[Operand, ...]:
        return (self.op.pushforward(*self.split(tensors)),)

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        known, linear = saved[: self.known], wanted[self.known :]
        of_tangents = self.stage(_Gradient, known, cotangents[0], wanted=linear) if any(linear) else ()
        return self.second_order(known, cotangents[0], saved[self.known :], wanted) + spread(of_tangents, linear)


class _Curvature(_Stage):
    """rest = (cotangent, its tangent, a tangent for each input, and perhaps the output's)"""

    def formula(self, *tensors: Operand) -> tuple[Tensor, ...]:
        inputs, _, (cotangent, cotangent_tangent, *tangents) = self.split(tensors)

        def gradient(cotangent: Tensor, *inputs: Operand) -> tuple[Tensor, ...]:
            return pull_back(self.outputs, inputs, [cotangent], self.wanted)

        return push_forward(gradient, [cotangent, *inputs], [cotangent_tangent, *tangents[: self.inputs]])

    def run(self, *tensors: Operand) -> tuple[Operand, ...]:
        inputs, cache, (cotangent, cotangent_tangent, *tangents) = self.split(tensors)
        if any(t is not None for t in tangents[: self.inputs]):
            return tuple(self.op.curvature(inputs, cache, cotangent, cotangent_tangent, tangents, self.wanted))
        linear = torch.zeros_like(cotangent) if cotangent_tangent is None else cotangent_tangent
        return tuple(self.op.pullback(inputs, cache, linear, self.wanted))


def second_order_op_of(node: Node) -> SecondOrderOp | None:
    """The function that a node of autograd's graph belongs to, if it is one of these."""
    kernel = getattr(node, "kernel", None)
    return kernel.op if isinstance(kernel, _Stage) else None


STAGES = {"value": _Value, "gradient": _Gradient, "tangent": _Tangent, "curvature": _Curvature}
