"""Trade memory for time: keep a function's inputs, and run it again for each derivative.

The first run is an ordinary one, but inspected. If it can be repeated, its graph is dropped and its results come from
a kernel that replays it. If not, the results keep their graph, which is correct but saves no memory.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcgrad._errors import TransformError
from funcgrad._primitives.checkpoint_probe import CheckpointProbe
from funcgrad._primitives.kernel import Kernel, Operand, Tensors, VmapInfo, Vmapped, batch_axis_first, pull_back, spread
from funcgrad._runtime import autocast
from funcgrad._runtime.memory import release_free_pages
from funcgrad._state.random import RandomState
from funcgrad._state.snapshot import Snapshot
from funcgrad._torch import calls, levels, saved
from funcgrad._trees import tree
from funcgrad._trees.tree import PyTree

ContextFactory = Callable[[], AbstractContextManager[object]]
RunAgain = Callable[[dict[int, Tensor], ContextFactory], list[Tensor]]
"""Runs the function again, with substitutes by the `id` of the first run's inputs."""

_SAMPLED_VALUES = 64


class Rerun(Protocol):
    def __call__(self, inputs: Tensors, context: ContextFactory = nullcontext) -> tuple[Tensor, ...]:
        """The checkpointed function's outputs from other inputs, computed inside `context()`."""


class ReplayPullback(Protocol):
    def __call__(
        self, rerun: Rerun, originals: Tensors, inputs: Tensors, cotangents: Tensors, wanted: Sequence[bool]
    ) -> Tensors:
        """A gradient or None for each input. `originals` are the objects that the first run saw as those inputs."""


def run_checkpointed(
    fn: Callable[..., PyTree],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    context: ContextFactory,
    own_pullback: ReplayPullback | None,
) -> tuple[PyTree, str | None]:
    """`fn(*args, **kwargs)`, and the reason if it could not be checkpointed. Replays run inside `context()`."""
    if not torch.is_grad_enabled():
        return fn(*args, **kwargs), None
    release_free_pages()
    leaves, spec = tree.flatten((args, kwargs))
    passed = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    snapshot = Snapshot([fn, *(leaf for leaf in leaves if not isinstance(leaf, Tensor))])
    state = RandomState([*passed, *snapshot.tensors.values()])
    state.include(snapshot.generators)
    autocasts = autocast.context_factory(state.devices)
    # Each thread numbers its own nodes, so a backward pass inside the function stays on this one.
    on_this_thread = torch.autograd.set_multithreading_enabled(False)
    with on_this_thread, autocasts(), CheckpointProbe(passed, snapshot, state) as probe:
        result = fn(*args, **kwargs)
    results, result_spec = tree.flatten(result)
    with calls.disable_torch_function():
        places = [i for i, t in enumerate(results) if isinstance(t, Tensor) and _is_new(t, probe.first_node)]
        outputs = [results[i] for i in places]
        obstacle = probe.obstacle_to_replay(outputs) if places else None
    if obstacle or not places:
        return result, obstacle

    assignable = probe.assignable

    def again(substitutes: dict[int, Tensor], innermost: ContextFactory) -> list[Tensor]:
        release_free_pages()
        call: PyTree = spec.unflatten([substitutes.get(id(leaf), leaf) for leaf in leaves])
        with snapshot.revisited(substitutes), state.replayed(), torch.enable_grad(), autocasts(), context():
            with innermost(), Substituting({key: t for key, t in substitutes.items() if key not in assignable}):
                results = tree.flatten(fn(*call[0], **call[1]))[0]
            return [results[i] for i in places]

    snapshot.ignore_counters()
    state.forget_unused()
    # Batched along exactly those vmaps that gave their samples different random numbers.
    with calls.disable_torch_function():
        drew = state.has_moved()
        marker = _randomness_marker() if drew else None
        inputs = list(probe.inputs.values())
        run_again: RunAgain = again
        if probe.targets:
            run_again = functools.partial(_with_own_graph, again, [id(t) for t in inputs if t.requires_grad])
        replay = _Replay(run_again, inputs, outputs, own_pullback)
        kept = levels.without_history(outputs)
        attach = _Attach(replay, 1 + len(probe.inputs), has_tangents=kept is not None)
        kept = kept or [t.detach() for t in outputs]
    for enclosing in calls.mode_stack():
        if isinstance(enclosing, CheckpointProbe):
            enclosing.made.update(map(id, [marker, *kept]))
    for place, tensor in zip(places, attach(marker, *probe.inputs.values(), *kept)):
        results[place] = tensor
    return result_spec.unflatten(results), None


def _with_own_graph(
    again: RunAgain, tracked: list[int], substitutes: dict[int, Tensor], context: ContextFactory
) -> list[Tensor]:
    """A replay in which `torch.autograd.grad` works on the `tracked` inputs, whichever transform started it."""

    def run(values: dict[int, Tensor]) -> list[Tensor]:
        return again(substitutes | values, context)

    return torch.func.vjp(run, {key: substitutes[key] for key in tracked})[0]


def _randomness_marker() -> Tensor:
    return torch.rand((), generator=torch.Generator(), device="cpu")


def _is_new(tensor: Tensor, first_node: int) -> bool:
    return any(layer.grad_fn and saved.node_number(layer.grad_fn) >= first_node for layer in levels.layers(tensor))


class Substituting(TorchFunctionMode):
    """Replaces tensors in the arguments of torch calls, for those that cannot be swapped where they are stored."""

    def __init__(self, substitutes: dict[int, Tensor]) -> None:
        super().__init__()
        self.substitutes = substitutes

    def __torch_function__(
        self, func: Callable[..., PyTree], kinds: object, args: tuple[PyTree, ...] = (), kwargs: PyTree = None
    ) -> PyTree:
        args, kwargs = tree.substitute_arguments(args, kwargs or {}, self.substitutes)
        return func(*args, **kwargs)


def _fingerprint(tensor: Tensor) -> Tensor:
    """A few of the values, each weighted by its index, in an order that does not depend on how vmap lays them out."""
    with calls.disable_torch_function():
        picked = tensor.detach().flatten()[:: (tensor.numel() // _SAMPLED_VALUES) | 1]
        picked = picked.abs() if picked.is_complex() else picked
        weighted = picked * torch.linspace(0.25, 1, len(picked), dtype=picked.dtype, device=picked.device)
        with levels.outside_transforms():
            return levels.physical(weighted).detach().flatten().nan_to_num(0, 0, 0).sort().values


def _require_same(first: Tensor, now: Tensor) -> None:
    """A replay may round differently, since it can run under other transforms than the first run did."""
    eps = torch.finfo(now.dtype).eps
    tolerance = 3 * eps if now.element_size() < 4 else 3 * eps**0.5
    with levels.outside_transforms(), calls.disable_torch_function():
        differs = first.shape == now.shape and (first - now).norm() > tolerance * first.norm()
    if differs:
        raise TransformError(
            "A checkpointed function gave other values when run again, so its derivative would be wrong. "
            "It reads state that has changed, such as a counter or a cache. Pass that as an argument."
        )


class _Replay(Kernel):
    """(marker, inputs) -> outputs"""

    def __init__(
        self,
        again: RunAgain,
        inputs: list[Tensor],
        outputs: Tensors,
        own_pullback: ReplayPullback | None,
    ) -> None:
        self.again = again
        self.originals = inputs
        self.own_pullback = own_pullback
        self.fingerprints = list(map(_fingerprint, outputs))
        self.transforms = levels.transforms()

    def formula(self, *inputs: Operand) -> tuple[Tensor, ...]:
        return self.rerun(inputs)

    def rerun(self, inputs: Tensors, context: ContextFactory = nullcontext) -> tuple[Tensor, ...]:
        outputs = self.again({id(original): t for original, t in zip(self.originals, inputs[1:])}, context)
        for first, output in zip(self.fingerprints, outputs):
            _require_same(first, _fingerprint(output))
        return tuple(outputs)

    def randomness(self, in_dims: Sequence[int | None]) -> str:
        # A vmap that came later, such as jacrev's, must see the masks of the first run in all of its entries.
        return "same" if in_dims[0] is None else "different"

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        if torch.is_grad_enabled() or levels.transforms() != self.transforms:
            return super().backward(saved, cotangents, wanted)
        # Nothing records this pass, so it can run here, and forward mode differentiates it without a second replay.
        if self.own_pullback is not None:
            return self.own_pullback(self.rerun, [None, *self.originals], saved, cotangents, wanted)
        return spread(pull_back(self.formula, saved, cotangents, wanted), wanted)


class _Attach(Kernel):
    """(the replay's inputs, its outputs as already computed) -> those outputs, with the replay's derivatives."""

    def __init__(self, replay: Kernel, count: int, has_tangents: bool) -> None:
        self.replay = replay
        self.count = count
        self.has_tangents = has_tangents

    def run(self, *inputs: Operand) -> tuple[Operand, ...]:
        return inputs[self.count :]

    def save(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs[: self.count]

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        return [*self.replay.backward(saved, cotangents, wanted[: self.count]), *[None] * len(cotangents)]

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        given = tangents[self.count :]
        if self.has_tangents and all(t is not None for t in given):
            return _Identity()(*given)
        return self.replay.jvp(saved, tangents[: self.count])

    def vmap(self, info: VmapInfo, in_dims: Sequence[int | None], inputs: Tensors) -> Tensors:
        replay = Vmapped(self.replay, in_dims[: self.count])
        outputs = [
            batch_axis_first(t, axis, info.batch_size).contiguous()
            for t, axis in zip(inputs[self.count :], in_dims[self.count :])
        ]
        return _Attach(replay, self.count, self.has_tangents)(*inputs[: self.count], *outputs)


class _Identity(Kernel):
    def formula(self, *inputs: Operand) -> tuple[Tensor, ...]:
        return tuple(t.clone() for t in inputs)
