"""One autograd Function for all building blocks, closed under `grad`, `jvp` and `vmap`.

Each of its rules returns another application of the same Function, to a derived kernel. That is what keeps
nested transforms right: torch runs a `jvp` rule with forward mode off, so tensor operations written in one lose the
tangents of outer levels, and `jvp(jvp)` comes out as zero. It also means that a derivative saves only its inputs.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from funcgrad._runtime import autocast
from funcgrad._torch import compiled, dispatch, grad_mode, levels

Operand = Any
"""A tensor, or None for one that is absent or zero. Each kernel knows which of its operands can be None."""
Tensors = Sequence[Operand]
Formula = Callable[..., Sequence[Tensor]]
Context = Any
"""Autograd's `ctx`, which takes any attribute."""


class VmapInfo(Protocol):
    batch_size: int
    randomness: str


class Kernel:
    """A function from tensors to a tuple of tensors. Override a rule where there is a better one than the formula's.

    It and its rules run with autocast off, so the caller casts the inputs.
    """

    def formula(self, *inputs: Operand) -> tuple[Tensor, ...]:
        """The outputs, by operations that every transform supports."""
        raise NotImplementedError

    def run(self, *inputs: Operand) -> tuple[Operand, ...]:
        """The outputs from plain tensors, by any means. Further outputs may follow for `save`; they are constants."""
        return self.formula(*inputs)

    def count_results(self, outputs: Tensors) -> int:
        """How many of the outputs of `run` are those of `formula`."""
        return len(outputs)

    def save(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        """What `backward` and `jvp` receive."""
        return inputs

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        return _Pullback(self, wanted).gradients(saved, cotangents)

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        return _Pushforward(self)(*saved[: len(tangents)], *tangents)

    def vmap(self, info: VmapInfo, in_dims: Sequence[int | None], inputs: Tensors) -> Tensors:
        """The outputs, each with the vmapped axis in front."""
        return Vmapped(self, in_dims)(*inputs)

    def randomness(self, in_dims: Sequence[int | None]) -> str:
        """How the formula draws random numbers along a vmapped axis. `in_dims` starts with this kernel's inputs."""
        return "error"

    def as_step(self) -> tuple[str, dict[str, object]] | None:
        """The name and settings under which a linearised program calls `run`. None if it sees the operations inside."""
        return None

    def __call__(self, *inputs: Operand) -> tuple[Operand, ...]:
        return _apply(self, *inputs)


class BatchedKernel(Kernel):
    """A kernel that treats leading axes, which all its tensors share, as a batch. A vmapped axis is one more."""

    def vmap(self, info: VmapInfo, in_dims: Sequence[int | None], inputs: Tensors) -> Tensors:
        return self(
            *(None if t is None else batch_axis_first(t, axis, info.batch_size) for t, axis in zip(inputs, in_dims))
        )


def batch_axis_first(tensor: Tensor, axis: int | None, size: int) -> Tensor:
    """The tensor with the vmapped axis first, even if it has none."""
    return tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)


class _Thread(threading.local):
    watcher: Callable[[Kernel, Tensors], tuple[Operand, ...]] | None = None


_thread = _Thread()


@contextmanager
def watched(watcher: Callable[[Kernel, Tensors], tuple[Operand, ...]]) -> Iterator[None]:
    """Call `watcher(kernel, inputs)` instead of each `kernel.run(*inputs)`."""
    before = _thread.watcher
    try:
        _thread.watcher = watcher
        yield
    finally:
        _thread.watcher = before


def _without_autocast(tensors: Tensors) -> AbstractContextManager[object]:
    """A kernel chooses its own dtypes. CUDA's autocast would widen its softmax, and then fail in a product with it."""
    for tensor in tensors:
        if tensor is not None:
            return autocast.without_autocast(tensor.device)
    return nullcontext()


class Apply(torch.autograd.Function):
    @staticmethod
    def forward(kernel: Kernel, *inputs: Operand) -> tuple[Operand, ...]:
        plain = [None if t is None else t.detach() for t in inputs]
        with _without_autocast(plain):
            if _thread.watcher is None:
                return kernel.run(*plain)
            return _thread.watcher(kernel, plain)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Operand, ...], outputs: tuple[Operand, ...]) -> None:
        kernel = inputs[0]
        ctx.kernel = kernel
        ctx.results = kernel.count_results(outputs)
        ctx.constant = [i >= ctx.results or not is_inexact(t) for i, t in enumerate(outputs)]
        ctx.mark_non_differentiable(*(t for t, constant in zip(outputs, ctx.constant) if constant and t is not None))
        ctx.set_materialize_grads(False)
        saved = kernel.save(inputs[1:], outputs)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    @staticmethod
    def backward(ctx: Context, *cotangents: Operand) -> tuple[Operand, ...]:
        if all(c is None for c in cotangents):
            return (None,) * len(ctx.needs_input_grad)
        with _without_autocast(cotangents):
            return None, *ctx.kernel.backward(ctx.saved_tensors, cotangents[: ctx.results], ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Context, _: None, *tangents: Operand) -> tuple[Operand, ...]:
        with _without_autocast(tangents):
            results = ctx.kernel.jvp(ctx.saved_tensors, tangents)
        return tuple(None if constant else results[i] for i, constant in enumerate(ctx.constant))

    @staticmethod
    def vmap(
        info: VmapInfo, in_dims: tuple[int | None, ...], kernel: Kernel, *inputs: Operand
    ) -> tuple[Tensors, tuple[int | None, ...]]:
        with _without_autocast(inputs):
            outputs = tuple(kernel.vmap(info, in_dims[1:], inputs))
        return outputs, tuple(None if t is None else 0 for t in outputs)


# A compiled function may start a backward pass, which then comes here without passing a public function.
compiled.exclude_from_compilation(Apply)
_quick_apply = dispatch.quick_apply(Apply)


def _apply(kernel: Kernel, *inputs: Operand) -> tuple[Operand, ...]:
    # Torch function modes see one call, and none of the operations inside.
    if has_torch_function(inputs):
        return handle_torch_function(_apply, inputs, kernel, *inputs)
    return _quick_apply(kernel, *inputs)


def is_inexact(tensor: Tensor | None) -> bool:
    """Whether this is a tensor that can have a derivative."""
    return tensor is not None and (tensor.is_floating_point() or tensor.is_complex())


def dense(tensor: Tensor) -> Tensor:
    """`to_dense`, which has no vmap rule even where it does nothing."""
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _as_function_of(formula: Formula, inputs: Tensors, places: Sequence[int]) -> Formula:
    """The formula as a function of the inputs at these places."""

    def partial(*values: Tensor) -> Sequence[Tensor]:
        given = dict(zip(places, values))
        return formula(*(given.get(i, t) for i, t in enumerate(inputs)))

    return partial


def pull_back(formula: Formula, inputs: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> tuple[Tensor, ...]:
    """The gradients of the wanted inputs."""
    places = [i for i, want in enumerate(wanted) if want]
    live = [i for i, c in enumerate(cotangents) if c is not None]
    partial = _as_function_of(formula, inputs, places)
    primals = [inputs[i] for i in places]
    in_forward_mode = "jvp" in levels.derivatives()
    create_graph = any(map(levels.is_tracked, [*primals, *(cotangents[i] for i in live)])) and torch.is_grad_enabled()

    def selected(*values: Tensor) -> list[Tensor]:
        nonlocal create_graph
        outputs = partial(*values)
        if in_forward_mode and not grad_mode.ignores_grad_mode(outputs):
            create_graph = True
        return [outputs[i] for i in live]

    pullback = vjp(selected, primals)[1]
    return tuple(pullback([cotangents[i] for i in live], retain_graph=create_graph, create_graph=create_graph))


def vjp(fn: Callable[..., list[Tensor]], primals: Sequence[Tensor]) -> tuple[list[Tensor], Callable[..., Tensors]]:
    """`torch.func.vjp`. Outside transforms, plain autograd is cheaper and runs Functions with no `setup_context`."""
    if levels.depth():
        return torch.func.vjp(fn, *primals)[:2]
    with torch.enable_grad():
        # Unlike `detach`, a copy keeps its tangent.
        cut = Tensor.clone if levels.in_plain_forward_mode() else Tensor.detach
        leaves = [p.view_as(p) if p.requires_grad else cut(p).requires_grad_() for p in primals]
        outputs = fn(*leaves)

    def pullback(cotangents: Sequence[Tensor], **options: bool) -> list[Tensor]:
        live = [output for output in outputs if output.requires_grad]
        if not live:
            return [torch.zeros_like(leaf) for leaf in leaves]
        seeds = [cotangent for output, cotangent in zip(outputs, cotangents) if output.requires_grad]
        grads = torch.autograd.grad(live, leaves, seeds, allow_unused=True, **options)
        return [torch.zeros_like(leaf) if grad is None else dense(grad) for grad, leaf in zip(grads, leaves)]

    return outputs, pullback


def push_forward(formula: Formula, inputs: Tensors, tangents: Tensors) -> tuple[Tensor, ...]:
    """The tangents of all outputs."""
    places = [i for i, t in enumerate(tangents) if t is not None and is_inexact(inputs[i])]
    primals = tuple(inputs[i] for i in places)
    # With grad mode off, some tangents use a fused kernel that a second level of forward mode cannot differentiate.
    with torch.enable_grad():
        return tuple(
            levels.jvp(_as_function_of(formula, inputs, places), primals, tuple(tangents[i] for i in places))[1]
        )


def spread(values: Tensors, wanted: Sequence[bool]) -> list[Operand]:
    """One entry for each input: the next value where it is wanted, else None."""
    remaining = iter(values)
    return [next(remaining) if want else None for want in wanted]


class _Derived(Kernel):
    """A kernel whose inputs start with those of another."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def randomness(self, in_dims: Sequence[int | None]) -> str:
        return self.kernel.randomness(in_dims)


class _Pullback(_Derived):
    """(inputs, cotangents) -> gradients of the wanted inputs."""

    def __init__(self, kernel: Kernel, wanted: Sequence[bool]) -> None:
        super().__init__(kernel)
        self.wanted = wanted

    def formula(self, *inputs: Operand) -> tuple[Tensor, ...]:
        count = len(self.wanted)
        return pull_back(self.kernel.formula, inputs[:count], inputs[count:], self.wanted)

    def gradients(self, saved: Tensors, cotangents: Tensors) -> Tensors:
        return spread(self(*saved[: len(self.wanted)], *cotangents), self.wanted)


class _Pushforward(_Derived):
    """(inputs, their tangents) -> tangents of the outputs."""

    def formula(self, *inputs: Operand) -> tuple[Tensor, ...]:
        count = len(inputs) // 2
        return push_forward(self.kernel.formula, inputs[:count], inputs[count:])


class Vmapped(_Derived):
    """A kernel's formula under `vmap`."""

    def __init__(self, kernel: Kernel, in_dims: Sequence[int | None]) -> None:
        super().__init__(kernel)
        self.mapped = torch.vmap(kernel.formula, tuple(in_dims), randomness=kernel.randomness(in_dims))

    def formula(self, *inputs: Operand) -> tuple[Tensor, ...]:
        return self.mapped(*inputs)
