"""A square root S of the criterion's Hessian at one sample's prediction: H = S S'.

It does not matter how the criterion is written. Each known form of H is fitted to Hessian-vector products,
and is taken only if it then predicts one more product.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from funcgrad._curvature.products import second_backward
from funcgrad._engine.criterion import criterion_inputs
from funcgrad._engine.tape import Tape
from funcgrad._model.prediction import as_independent
from funcgrad._runtime.devices import wide_dtype
from funcgrad._torch import levels

HessianProduct = Callable[[Tensor], Tensor]
"""With the block of H that belongs to one tensor of the prediction."""

_LARGEST_DECOMPOSED = 2048
_ROUNDING = 16


class HessianForm(Protocol):
    def times(self, v: Tensor) -> Tensor:
        """H v"""

    def root_times(self, noise: Tensor) -> Tensor:
        """S e for a stack of e."""

    def curvatures(self) -> Tensor:
        """Numbers with the signs and sizes of H's eigenvalues."""


class DiagonalHessian(NamedTuple):
    """Squared errors, binary cross-entropy, Huber's loss, and all else that acts on each entry alone."""

    diagonal: Tensor

    @classmethod
    def fitted(cls, z: Tensor, product: HessianProduct) -> "DiagonalHessian":
        return cls(product(torch.ones_like(z)))

    def times(self, v: Tensor) -> Tensor:
        return self.diagonal * v

    def root_times(self, noise: Tensor) -> Tensor:
        return self.diagonal.clamp(min=0).sqrt() * noise

    def curvatures(self) -> Tensor:
        return self.diagonal


class SoftmaxHessian(NamedTuple):
    """Cross-entropy with any masks, weights and smoothing: w (diag(p) - p p') for each row of logits."""

    p: Tensor
    w: Tensor
    axis: int
    """It is negative, so that it holds for stacks too."""

    @classmethod
    def fitted(cls, axis: int, z: Tensor, product: HessianProduct) -> "SoftmaxHessian":
        # A probe that is zero at the likeliest class loses no digits however sure the model is.
        top = z.argmax(axis, keepdim=True)
        others = torch.ones_like(z).scatter(axis, top, 0.0)
        p = z.softmax(axis)
        spread = p.gather(axis, top) * (p * others).sum(axis, keepdim=True)
        measured = -product(others).gather(axis, top)
        return cls(p, torch.where(spread > torch.finfo(z.dtype).tiny ** 0.75, measured / spread, 0), axis)

    def times(self, v: Tensor) -> Tensor:
        return self.w * self.p * (v - (self.p * v).sum(self.axis, keepdim=True))

    def root_times(self, noise: Tensor) -> Tensor:
        scaled = self.p.sqrt() * noise
        return self.w.clamp(min=0).sqrt() * (scaled - self.p * scaled.sum(self.axis, keepdim=True))

    def curvatures(self) -> Tensor:
        return self.w


class RowwiseHessian(NamedTuple):
    """Any matrix for each row along the last axis, from one product for each entry of a row."""

    matrices: Tensor
    eigenvalues: Tensor
    eigenvectors: Tensor

    @classmethod
    def fitted(cls, z: Tensor, product: HessianProduct) -> "RowwiseHessian":
        units = torch.eye(z.shape[-1], dtype=z.dtype, device=z.device)
        matrices = torch.stack([product(unit.expand(z.shape)) for unit in units], -1)
        # The NaN of a sample without labels would stop eigh. Any other must still reach the result.
        eigenvalues, eigenvectors = torch.linalg.eigh(matrices.nan_to_num(0, 0, 0))
        return cls(matrices, eigenvalues + 0 * matrices.sum(-1), eigenvectors)

    def times(self, v: Tensor) -> Tensor:
        return (self.matrices @ v[..., None])[..., 0]

    def root_times(self, noise: Tensor) -> Tensor:
        return torch.einsum("...ij,k...j->k...i", self.eigenvectors, self.eigenvalues.clamp(min=0).sqrt() * noise)

    def curvatures(self) -> Tensor:
        return self.eigenvalues


def _forms(shape: torch.Size) -> list[Callable[[Tensor, HessianProduct], HessianForm]]:
    """The cheap and common ones first."""
    axes = [axis for axis in range(-1, -len(shape) - 1, -1) if shape[axis] > 1]
    softmaxes = [functools.partial(SoftmaxHessian.fitted, axis) for axis in axes]
    rowwise = [RowwiseHessian.fitted] if shape and shape[-1] <= _LARGEST_DECOMPOSED else []
    return [*softmaxes[:1], DiagonalHessian.fitted, *softmaxes[1:], *rowwise]


def fixed_probes(likes: Sequence[Tensor]) -> list[Tensor]:
    """Fixed numbers without a pattern, within or between the tensors, that a matrix could map to zero."""
    probes, start = [], 1
    for like in likes:
        places = torch.arange(start, start + like.numel(), device=like.device)
        probes.append(places.mul(2.4).sin().mul(997).cos().to(like.dtype).view(like.shape))
        start += like.numel()
    return probes


def _for_any_sample(condition: Tensor) -> bool:
    return bool(levels.physical(condition).any())


class CriterionRoot:
    """S for the sample on a tape. Its columns are as many as the prediction has entries."""

    def __init__(self, tape: Tape, name: str) -> None:
        """`name` is that of the criterion, for errors."""
        self.tape = tape
        self.name = name
        self.outputs = criterion_inputs(tape)
        self.edges = [output.edge for output in self.outputs]
        tensors = [output.tensor.detach() for output in self.outputs]
        if any(t.is_complex() for t in tensors):
            raise TypeError("The model's output is complex. Return torch.view_as_real of it with forward=.")
        self.eps = max(torch.finfo(t.dtype).eps for t in (tape.loss, *tensors))
        self.z = [t.to(wide_dtype(t.dtype)) for t in tensors]
        self.sizes = [z.numel() for z in self.z]
        with as_independent(self.outputs):
            self.grads = tape.grad([tape.loss], [None], self.edges, retain_graph=True, create_graph=True)
        probes = fixed_probes(self.z)
        self.forms = [self.form_of(i, *pair) for i, pair in enumerate(zip(probes, self.product(probes)))]
        self.joint = self.decomposed() if None in self.forms else None

    def product(self, vectors: Sequence[Tensor | None]) -> list[Tensor]:
        with as_independent(self.outputs):
            products = second_backward(self.tape, self.grads, vectors, self.edges)
        return [torch.zeros_like(z) if t is None else t.to(z.dtype) for t, z in zip(products, self.z)]

    def form_of(self, index: int, probe: Tensor, expected: Tensor) -> HessianForm | None:
        """The first form that gives this output's part of a product with the whole of H."""
        z, grad = self.z[index], self.grads[index]
        alone = lambda v: self.product([v if i == index else None for i in range(len(self.z))])[index]
        candidates = _forms(z.shape) if z.numel() else [DiagonalHessian.fitted]
        for fitted in candidates:
            form = fitted(z, alone)
            # Terms of the size of the gradient, or of a softmax's weight, cancel in a product.
            cancelled = form.curvatures().norm() + (0 if grad is None else grad.detach().to(z.dtype).norm())
            allowed = self.eps**0.6 * expected.norm() + min(_ROUNDING * self.eps, 1e-2) * cancelled
            if not _for_any_sample((form.times(probe) - expected).norm() > allowed):
                return self.convex(form)
        return None

    def decomposed(self) -> HessianForm:
        """H as one matrix, for a criterion that ties the rows or the tensors of a prediction together."""
        if sum(self.sizes) > _LARGEST_DECOMPOSED:
            raise ValueError(
                f"The Hessian of {self.name} has no known form, and {sum(self.sizes):,} outputs for each sample are "
                f"too many to decompose it. Move linear steps such as a temperature from loss= into forward=, or "
                f'pass fisher="empirical".'
            )
        flat = lambda tensors: torch.cat([t.reshape(-1) for t in tensors])
        return self.convex(RowwiseHessian.fitted(flat(self.z), lambda v: flat(self.product(self.split(v)))))

    def convex(self, form: HessianForm) -> HessianForm:
        curvatures = form.curvatures()
        if curvatures.numel():
            allowed = max(self.eps**0.5, 1e-5) * curvatures.abs().max() + min(_ROUNDING * self.eps, 2e-6)
            if _for_any_sample(curvatures < -allowed):
                raise ValueError(
                    f"As a function of the model's output, {self.name} is not convex, so its Gauss-Newton matrix has "
                    f"negative eigenvalues and no square root. Move the part that bends the other way from loss= into "
                    f'forward=, or pass fisher="empirical".'
                )
        return form

    def split(self, flat: Tensor) -> list[Tensor]:
        return [part.reshape((*flat.shape[:-1], *z.shape)) for part, z in zip(flat.split(self.sizes, -1), self.z)]

    def times(self, noise: Tensor) -> list[Tensor]:
        """S e for each row e, as a stack of cotangents for each of `edges`."""
        if self.joint is not None:
            parts = self.split(self.joint.root_times(noise))
        else:
            parts = [form.root_times(part) for form, part in zip(self.forms, self.split(noise)) if form is not None]
        return [part.to(output.tensor.dtype) for part, output in zip(parts, self.outputs)]
