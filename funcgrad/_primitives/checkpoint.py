"""Trade memory for time: keep a function's inputs, and run it again for each derivative.

The first run is an ordinary one, under watch. If it can be repeated, its graph is dropped and its results are tied to
a kernel that replays it. If not, the results keep their graph, so nothing is lost but the saving.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcgrad._errors import TransformError
from funcgrad._primitives.captures import Captures
from funcgrad._primitives.kernel import Kernel, Tensors, Vmapped, in_front, pull_back, spread
from funcgrad._primitives.rehearsal import Rehearsal
from funcgrad._runtime import autocast
from funcgrad._runtime.memory import release_free_pages
from funcgrad._runtime.random import RandomState
from funcgrad._torch import calls, levels, saved
from funcgrad._trees import tree

Context = Callable[[], AbstractContextManager[Any]]

_SAMPLED_VALUES = 64


def run_checkpointed(fn: Callable[..., Any], args: Any, kwargs: Any, context: Context) -> tuple[Any, str | None]:
    """`fn(*args, **kwargs)`, and the reason if it could not be checkpointed. Replays run inside `context()`."""
    if not torch.is_grad_enabled():
        return fn(*args, **kwargs), None
    release_free_pages()
    leaves, spec = tree.flatten((args, kwargs))
    passed = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    captures = Captures([fn, *(leaf for leaf in leaves if not isinstance(leaf, Tensor))])
    state = RandomState([*passed, *captures.tensors.values()])
    autocasts = autocast.as_now(state.devices)
    with autocasts(), Rehearsal(passed, captures) as rehearsal:
        result = fn(*args, **kwargs)
    results, result_spec = tree.flatten(result)
    with calls.unobserved():
        places = [i for i, t in enumerate(results) if isinstance(t, Tensor) and _is_new(t, rehearsal.first_node)]
        outputs = [results[i] for i in places]
        hazard = rehearsal.verdict(outputs) if places else None
    if hazard or not places:
        return result, hazard

    def again(substitutes: dict[int, Tensor]) -> list[Tensor]:
        release_free_pages()
        call: Any = spec.unflatten([substitutes.get(id(leaf), leaf) for leaf in leaves])
        with captures.restored(substitutes), state.replayed(), torch.enable_grad(), autocasts(), context():
            with _Substituting({key: t for key, t in substitutes.items() if key not in captures.assignable}):
                results = tree.flatten(fn(*call[0], **call[1]))[0]
            return [results[i] for i in places]

    captures.forget_changes()
    # Batched along exactly those vmaps that gave their samples different random numbers.
    with calls.unobserved():
        drew = state.has_moved()
        with state.replayed():
            marker = torch.rand(()) if drew else None
        replay = _Replay(again, list(rehearsal.inputs.values()), outputs)
        kept = levels.without_history(outputs)
        attach = _Attach(replay, 1 + len(rehearsal.inputs), has_tangents=kept is not None)
        kept = kept or [t.detach() for t in outputs]
    for enclosing in calls.mode_stack():
        if isinstance(enclosing, Rehearsal):
            enclosing.made.update(map(id, [marker, *kept]))
    for place, tensor in zip(places, attach(marker, *rehearsal.inputs.values(), *kept)):
        results[place] = tensor
    return result_spec.unflatten(results), None


def _is_new(tensor: Tensor, first_node: int) -> bool:
    return any(layer.grad_fn and saved.node_number(layer.grad_fn) >= first_node for layer in levels.layers(tensor))


class _Substituting(TorchFunctionMode):
    """Reaches the tensors that cannot be swapped where they are held."""

    def __init__(self, substitutes: dict[int, Tensor]) -> None:
        super().__init__()
        self.substitutes = substitutes

    def __torch_function__(self, func: Any, kinds: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        args, kwargs = tree.substitute_arguments(args, kwargs or {}, self.substitutes)
        return func(*args, **kwargs)


def _sample(tensor: Tensor) -> Tensor:
    """A few of the values, in an order that does not depend on how vmap lays them out."""
    with calls.unobserved():
        picked = tensor.detach().flatten()[:: (tensor.numel() // _SAMPLED_VALUES) | 1].abs()
        with levels.outside_transforms():
            return levels.physical(picked).detach().flatten().nan_to_num(0, 0, 0).sort().values


class _Replay(Kernel):
    """(marker, inputs) -> outputs"""

    def __init__(
        self, again: Callable[[dict[int, Tensor]], list[Tensor]], inputs: list[Tensor], outputs: Tensors
    ) -> None:
        self.again, self.originals = again, inputs
        self.samples, self.transforms = list(map(_sample, outputs)), levels.transforms()

    def formula(self, *inputs: Any) -> tuple[Tensor, ...]:
        outputs = self.again({id(original): t for original, t in zip(self.originals, inputs[1:])})
        for first, now in zip(self.samples, map(_sample, outputs)):
            with levels.outside_transforms(), calls.unobserved():
                differs = (
                    first.shape == now.shape
                    and (first - now).norm() > 3 * torch.finfo(now.dtype).eps ** 0.5 * first.norm()
                )
            if differs:
                raise TransformError(
                    "A checkpointed function gave other values when run again, so its derivative would be wrong. "
                    "It reads state that has changed, such as a counter or a cache. Pass that as an argument."
                )
        return tuple(outputs)

    def randomness(self, info: Any, in_dims: Sequence[int | None]) -> str:
        # A vmap that came later, such as jacrev's, must see the masks of the first run in all of its entries.
        return "same" if in_dims[0] is None else "different"

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        if torch.is_grad_enabled() or levels.transforms() != self.transforms:
            return super().backward(saved, cotangents, wanted)
        # Nothing records this pass, so it can run here, and forward mode follows it without a second replay.
        return spread(pull_back(self.formula, saved, cotangents, wanted), wanted)


class _Attach(Kernel):
    """(the replay's inputs, its outputs as already computed) -> those outputs, with the replay's derivatives."""

    def __init__(self, replay: Kernel, count: int, has_tangents: bool) -> None:
        self.replay, self.count, self.has_tangents = replay, count, has_tangents

    def run(self, *inputs: Any) -> tuple[Any, ...]:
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

    def vmap(self, info: Any, in_dims: Sequence[int | None], inputs: Tensors) -> Tensors:
        replay = Vmapped(self.replay, info, in_dims[: self.count])
        outputs = [
            in_front(t, axis, info.batch_size).contiguous()
            for t, axis in zip(inputs[self.count :], in_dims[self.count :])
        ]
        return _Attach(replay, self.count, self.has_tangents)(*inputs[: self.count], *outputs)


class _Identity(Kernel):
    def formula(self, *inputs: Any) -> tuple[Tensor, ...]:
        return tuple(t.clone() for t in inputs)
