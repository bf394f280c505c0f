"""The derivatives that calls return, each from its definition in plain autograd."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from funcgrad._data import inputs
from funcgrad._data.batch import Batch
from funcgrad._model.outputs import without_sample_axis
from funcgrad._model.prediction import as_independent
from funcgrad._trees.tree import PyTree
from funcgrad._verify.reference import NamedTensors, Reference, ReferencePass, Variant, backward, gradient_of
from funcgrad._verify.tolerance import LOSS, TensorLookup, dot, norms, without_padding

_LIMITS_OF_AUTOGRAD = ("modified by an inplace operation", "not implemented", "in-place operation", "modified inplace")


def probe_values(shape: Sequence[int], like: Tensor, start: int = 0) -> Tensor:
    """Fixed numbers of either sign, from a half to one in size. A longer pattern begins with the shorter one."""
    places = torch.arange(start + 1, start + 1 + math.prod(shape), device=like.device)
    numbers = places.mul(40503).remainder(65521).square().remainder(65521).float() / 65521 - 0.5
    return (numbers + torch.where(numbers < 0, -0.5, 0.5)).to(like.dtype).view(tuple(shape))


def random_direction(params: Mapping[str, Tensor], seed: int) -> NamedTensors:
    """A random direction, scaled for each parameter to the typical size of its entries."""
    generator = torch.Generator().manual_seed(seed)
    sizes = rms_by_name(params)
    return {
        name: (max(sizes[name], 0.01) * torch.randn(p.shape, generator=generator, device="cpu")).to(p)
        for name, p in params.items()
    }


def rms_by_name(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """The root mean square of each tensor."""
    return {name: size / math.sqrt(max(tensors[name].numel(), 1)) for name, size in norms(tensors).items()}


class Slope(NamedTuple):
    """What funcgrad's result says of the derivative of a scalar along one direction."""

    direction: NamedTensors
    value: float
    typical: float
    """The size of the terms that it is the sum of, which may have cancelled."""

    @classmethod
    def of(cls, gradient: NamedTensors, direction: NamedTensors) -> "Slope":
        value = dot(gradient, direction)
        terms = norms({name: gradient[name] * v for name, v in direction.items()})
        return cls(direction, value, abs(value) + math.hypot(*terms.values()))


class Derivative:
    """The base class is the derivative of order zero: the loss alone."""

    needs_second_derivative = False
    noun = "the gradient of"
    """For messages, before the name of one of its tensors."""

    def running(
        self, reference: Reference, batch: Batch, variant: Variant | None = None
    ) -> AbstractContextManager[ReferencePass]:
        return reference.running(batch, variant)

    def by_autograd(self, run: ReferencePass) -> NamedTensors:
        return {}

    def unless_unsupported(self, run: ReferencePass) -> NamedTensors:
        """`by_autograd`, or nothing where stock autograd has no backward pass, as after writes in place."""
        try:
            return self.by_autograd(run)
        except RuntimeError as error:
            if isinstance(error, NotImplementedError) or any(words in str(error) for words in _LIMITS_OF_AUTOGRAD):
                return {}
            raise

    def values(self, reference: Reference, batch: Batch, variant: Variant | None = None) -> NamedTensors:
        """The loss, and the derivative if stock autograd has one."""
        with self.running(reference, batch, variant) as run:
            return {LOSS: run.loss.detach(), **self.unless_unsupported(run)}


def loss_of(run: ReferencePass) -> Tensor:
    return run.loss


def weighted_sum(tensor: Tensor, count: int | None = None) -> Tensor:
    """The sum of the first `count` entries, weighted by `probe_values`. Its gradient is the VJP with that cotangent."""
    entries = tensor.reshape(-1)[:count]
    return (entries * probe_values(entries.shape, entries)).sum()


def criterion_grads(run: ReferencePass, create_graph: bool) -> Sequence[Tensor | None]:
    """The gradient of the criterion at each tensor of the prediction."""
    outputs = run.prediction.inputs_of(run.loss)
    with as_independent(outputs):
        edges = [output.edge for output in outputs]
        return backward([run.loss], edges, create_graph=create_graph)


def weighted_criterion_grads(run: ReferencePass) -> Tensor:
    """Its gradient is J' H w, for the criterion's Hessian H and a `probe_values` w over the prediction."""
    slopes = [slope.reshape(-1) for slope in criterion_grads(run, create_graph=True) if slope is not None]
    return weighted_sum(torch.cat(slopes)) if slopes else run.loss.new_zeros(())


@dataclass(frozen=True)
class Gradient(Derivative):
    """The gradient of a scalar that is computed from a forward pass."""

    scalar: Callable[[ReferencePass], Tensor] = loss_of
    names: Sequence[str] | None = None
    """The parameters to differentiate. None means all."""
    needs_second_derivative: bool = False

    def by_autograd(self, run: ReferencePass) -> NamedTensors:
        return gradient_of([self.scalar(run)], self.block(run))

    def block(self, run: ReferencePass) -> NamedTensors:
        return {name: run.variables[name] for name in self.names or run.variables}

    def slope(self, run: ReferencePass, ours: TensorLookup) -> Slope:
        direction = random_direction(self.block(run), 0)
        return Slope.of({name: without_padding(ours(name), v) for name, v in direction.items()}, direction)


class InputGradient(Gradient):
    """The gradient of the loss with respect to the batch's floating-point tensors, named by their indices."""

    noun = "the gradient at floating-point input"

    @contextmanager
    def running(self, reference: Reference, batch: Batch, variant: Variant | None = None) -> Iterator[ReferencePass]:
        shift, variant = _without_shift(variant)
        leaves = {str(i): _leaf(tensor, shift.get(str(i)), variant) for i, tensor in enumerate(inputs.floating(batch))}
        with reference.running(inputs.with_floating(batch, leaves.values()), variant, attached=True) as run:
            yield run._replace(variables=leaves)


@dataclass(frozen=True, kw_only=True)
class ModuleGradient(Gradient):
    """The gradient of the loss with respect to a module's output, taken at a zero that is added to that output."""

    name: str
    module: nn.Module
    batch_dim: PyTree
    noun = "the gradient at the output of"

    @contextmanager
    def running(self, reference: Reference, batch: Batch, variant: Variant | None = None) -> Iterator[ReferencePass]:
        shift, variant = _without_shift(variant)
        leaves: NamedTensors = {}

        def add_leaf(module: nn.Module, args: PyTree, output: PyTree) -> PyTree:
            first = output if isinstance(output, Tensor) else output[0]
            zeros = torch.zeros_like(without_sample_axis(first, self.batch_dim))
            leaves[self.label] = (zeros + shift[self.label].to(zeros) if shift else zeros).requires_grad_()
            moved = first + leaves[self.label].view(first.shape)
            return moved if first is output else type(output)([moved, *output[1:]])

        with (
            self.module.register_forward_hook(add_leaf),
            replace(reference, checkpoints=False).running(batch, variant) as run,
        ):
            yield run._replace(variables=leaves)

    @property
    def label(self) -> str:
        return self.name or "the model"


def _without_shift(variant: Variant | None) -> tuple[Mapping[str, Tensor], Variant | None]:
    """Separate the shift from the variant, where it applies to inputs or activations and not to parameters."""
    return (variant.shift, variant._replace(shift={})) if variant else ({}, None)


def _leaf(tensor: Tensor, shift: Tensor | None, variant: Variant | None) -> Tensor:
    value = tensor.detach().clone()
    if variant is not None and variant.dtype is not None and value.is_floating_point():
        value = value.to(variant.dtype)
    return (value if shift is None else value + shift.to(value)).requires_grad_()


@dataclass(frozen=True)
class DirectionalDerivatives(Derivative):
    """Directional derivatives of a scalar. `stacks` holds the directions, stacked for each parameter."""

    scalar: Callable[[ReferencePass], Tensor]
    stacks: Sequence[Tensor]
    noun = "the vector of"

    def by_autograd(self, run: ReferencePass) -> NamedTensors:
        grads = gradient_of([self.scalar(run)], run.variables).values()
        parts = [stack.to(grad).reshape(len(stack), -1) @ grad.reshape(-1) for stack, grad in zip(self.stacks, grads)]
        return {"slopes": torch.stack([part.to(parts[0]) for part in parts]).sum(0)}

    def slope(self, run: ReferencePass, ours: TensorLookup) -> Slope:
        direction = {name: stack[-1].to(p) for (name, p), stack in zip(run.variables.items(), self.stacks)}
        value = float(ours("slopes")[-1])
        return Slope(direction, value, abs(value))


@dataclass(frozen=True)
class Product(Derivative):
    """A curvature matrix times a vector, in the block of the parameters that the vector names.

    It is `pull_back` of the derivative of `first_order` along the vector, which finite differences can give too.
    """

    vector: NamedTensors
    needs_second_derivative = True

    def block(self, run: ReferencePass) -> NamedTensors:
        return {name: run.variables[name] for name in self.vector}

    def times_vector(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """A scalar for each parameter. Passing cotangents to autograd instead would import SymPy, which is slow."""
        return [
            None if grad is None else (grad * v.to(grad.dtype)).sum() for grad, v in zip(grads, self.vector.values())
        ]

    def first_order(self, run: ReferencePass) -> list[Tensor]:
        raise NotImplementedError

    def pull_back(self, run: ReferencePass, tangents: Sequence[Tensor]) -> NamedTensors:
        raise NotImplementedError


class HessianProduct(Product):
    noun = "the Hessian product at"

    def by_autograd(self, run: ReferencePass) -> NamedTensors:
        block = self.block(run)
        grads = backward([run.loss], list(block.values()), create_graph=True)
        return gradient_of(self.times_vector(grads), block)

    def first_order(self, run: ReferencePass) -> list[Tensor]:
        return list(gradient_of([run.loss], self.block(run)).values())

    def pull_back(self, run: ReferencePass, tangents: Sequence[Tensor]) -> NamedTensors:
        return dict(zip(self.vector, tangents))


class GaussNewtonProduct(Product):
    noun = "the Gauss-Newton product at"

    def by_autograd(self, run: ReferencePass) -> NamedTensors:
        outputs = run.prediction.inputs_of(run.loss)
        edges = [output.edge for output in outputs]
        # J' u is linear in u, so its gradient in u, along v, is J v.
        u = [torch.zeros_like(output.tensor).requires_grad_() for output in outputs]
        transposed = backward(edges, list(self.block(run).values()), u, create_graph=True)
        tangents = backward(self.times_vector(transposed), u)
        return gradient_of(edges, self.block(run), self.criterion_products(run, tangents))

    def criterion_products(self, run: ReferencePass, tangents: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        outputs = run.prediction.inputs_of(run.loss)
        slopes = criterion_grads(run, create_graph=True)
        with as_independent(outputs):
            return backward(slopes, [output.edge for output in outputs], tangents)

    def first_order(self, run: ReferencePass) -> list[Tensor]:
        pairs = zip(criterion_grads(run, create_graph=False), run.prediction.inputs_of(run.loss))
        return [torch.zeros_like(output.tensor) if slope is None else slope for slope, output in pairs]

    def pull_back(self, run: ReferencePass, tangents: Sequence[Tensor]) -> NamedTensors:
        edges = [output.edge for output in run.prediction.inputs_of(run.loss)]
        return gradient_of(edges, self.block(run), tangents, retain_graph=True)


class JacobianProduct(GaussNewtonProduct):
    """J' J v. Where a softmax is saturated, plain autograd's Gauss-Newton product is off by epsilon times this."""

    def criterion_products(self, run: ReferencePass, tangents: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        return tangents
