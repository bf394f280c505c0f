"""Record a `score_mod` or `mask_mod` once, so that derivatives can run it again as a pure function of its tensors.

The Python function itself would not do: by the backward pass a module holds other parameters, and a loop has rebound
the variables that it closes over. Calls that read none of its scalar arguments are not recorded. They run once, as part
of the model, and their results are among the tensors that the mod captures.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcgrad._primitives.attention_flex import Mod
from funcgrad._rules import registry, scope
from funcgrad._rules.mode import composable
from funcgrad._rules.scope import TorchFunction
from funcgrad._torch import calls, levels
from funcgrad._trees import tree

SCORE, BATCH, HEAD, QUERY, KEY = range(5)
"""The positions of a mod's arguments."""

_METADATA = {"__get__", "size", "dim", "ndimension", "numel", "is_floating_point", "is_complex", "element_size"}
_FACTORIES = {"new_zeros", "new_ones", "new_full", "new_tensor"}


class TracedMod(NamedTuple):
    function: Mod
    tensors: list[Tensor]
    """What `function` takes after the five scalars."""
    reads: set[int]
    """The positions of the scalars that it may depend on."""
    batch_entries: int
    """The length of the longest axis that it indexes by b, or 0."""
    obstacle: str | None
    """Why it could not be recorded. `function` is then the user's own, which must not outlive the forward pass."""


def untraced(mod: Mod, obstacle: str | None = None) -> TracedMod:
    return TracedMod(mod, [], {SCORE, BATCH, HEAD, QUERY, KEY}, 0, obstacle)


def trace(mod: Mod, score: Tensor) -> TracedMod:
    """Run the mod on the first position, with this example of a score."""
    recorder = _ModRecorder()

    def run(*scalars: Tensor) -> Tensor:
        recorder.start(scalars)
        with recorder:
            result = mod(*scalars)
            if not isinstance(result, Tensor) or result.ndim:
                got = f"a tensor of shape {tuple(result.shape)}" if isinstance(result, Tensor) else repr(result)
                raise TypeError(f"A score_mod or mask_mod returned {got}. Return a tensor with no axes.")
        recorder.finish(result)
        return score

    # Under vmap, whatever is computed from the scalars is batched, even if no mode saw the call.
    indices = [torch.zeros(1, dtype=torch.int64, device=score.device) for _ in range(4)]
    try:
        with torch.enable_grad():
            torch.vmap(run)(score.reshape(1), *indices)
    except _Untraceable as error:
        return untraced(mod, str(error))
    captured = sorted(recorder.captured)
    program = _RecordedMod(recorder.steps, captured, recorder.result)
    # A scalar on the CPU may be combined with tensors on any device, but a kernel gives it an axis.
    tensors = [recorder.values[place].to(score.device) for place in captured]
    return TracedMod(program, tensors, recorder.reads, recorder.batch_entries, None)


class _Untraceable(Exception):
    """Its message continues "The mod ..."."""


@dataclass(frozen=True)
class _TensorRef:
    """Stands for a tensor among the arguments of a step."""

    place: int


class _ModStep(NamedTuple):
    func: TorchFunction
    leaves: list[tree.Leaf]
    spec: tree.Spec
    """Of its `(args, kwargs)`."""
    results: list[int]
    is_constant: bool
    """Whether it ran under `no_grad`."""


@dataclass(frozen=True, repr=False)  # vmap takes the repr of its function on every call.
class _RecordedMod:
    steps: list[_ModStep]
    captured: list[int]
    result: int

    def __call__(self, *inputs: Tensor) -> Tensor:
        values = dict(zip([SCORE, BATCH, HEAD, QUERY, KEY, *self.captured], inputs, strict=True))
        with scope.fresh(), composable():
            for step in self.steps:
                leaves = [values[leaf.place] if isinstance(leaf, _TensorRef) else leaf for leaf in step.leaves]
                call: tree.PyTree = step.spec.unflatten(leaves)
                results = tree.tensors(step.func(*call[0], **call[1]))
                values.update(zip(step.results, map(Tensor.detach, results) if step.is_constant else results))
        return values[self.result]


class _ModRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.values: list[Tensor] = []
        """Every tensor that a step takes or gives. Keeping them alive keeps their `id`s unique."""
        self.places: dict[int, int] = {}
        self.captured: set[int] = set()
        self.reads: set[int] = set()
        self.batch_entries = 0
        self.steps: list[_ModStep] = []
        self.level = 0
        self.result = 0

    def start(self, scalars: Sequence[Tensor]) -> None:
        self.level = levels.level_of(scalars[0])
        for scalar in scalars:
            self.add(scalar)

    def finish(self, result: Tensor) -> None:
        self.result = self.place_of(result)

    def add(self, tensor: Tensor) -> int:
        self.places[id(tensor)] = len(self.values)
        self.values.append(tensor)
        return len(self.values) - 1

    def varies(self, tensor: Tensor) -> bool:
        """Whether it has been computed from the scalars."""
        if id(tensor) in self.places:
            return self.places[id(tensor)] not in self.captured
        if any(levels.level_of(layer) >= self.level for layer in levels.layers(tensor)):
            raise _Untraceable("calls TorchScript, a transform or other code whose torch calls cannot be seen")
        return False

    def place_of(self, tensor: Tensor) -> int:
        if not self.varies(tensor) and id(tensor) not in self.places:
            self.captured.add(self.add(tensor))
        place = self.places[id(tensor)]
        if place <= KEY:
            self.reads.add(place)
        return place

    def __torch_function__(
        self,
        func: TorchFunction,
        classes: Sequence[type],
        args: tuple[tree.PyTree, ...] = (),
        kwargs: dict[str, tree.PyTree] | None = None,
    ) -> tree.PyTree:
        kwargs = kwargs or {}
        name = calls.name_of(func)
        if calls.is_random(func) and not calls.has_dropout_off(func, args, kwargs):
            raise _Untraceable("draws random numbers")
        leaves = tree.flatten((args, kwargs))[0]
        bounds = [(leaf.start, leaf.stop, leaf.step) for leaf in leaves if isinstance(leaf, slice)]
        if any(map(self.varies, tree.tensors(bounds))):
            raise _Untraceable("slices by a position")
        varying = [leaf for leaf in leaves if isinstance(leaf, Tensor) and self.varies(leaf)]
        if not varying:
            return func(*args, **kwargs)
        # `and_masks` starts from `b.new_ones(())`, which does not depend on b.
        if name in _FACTORIES and len(varying) == 1 and varying[0] is args[0]:
            with calls.disable_torch_function():
                dtype, device = args[0].dtype, args[0].device
            return func(torch.empty((), dtype=dtype, device=device), *args[1:], **kwargs)
        if "out" in kwargs or kwargs.get("inplace"):
            raise _Untraceable(f"lets {name} write to a tensor")
        # The values at the first position are no part of the model, so no other mode is to see them.
        with calls.disable_torch_function():
            if not calls.writes(func):
                return self.record(func, args, kwargs)
            # `x += y` may need more axes than x has in a block, so the result takes the place of x.
            result = self.record(_out_of_place(name), args, kwargs)
        self.values.append(args[0])
        self.places[id(args[0])] = self.places[id(result)]
        return result

    def record(self, func: TorchFunction, args: tuple[tree.PyTree, ...], kwargs: dict[str, tree.PyTree]) -> tree.PyTree:
        name = calls.name_of(func)
        if name in _METADATA and not tree.tensors(metadata := func(*args, **kwargs)):
            return metadata
        if name == "__getitem__":
            self.batch_entries = max(self.batch_entries, _length_indexed_by(self.values[BATCH], *args))
            func = _index
        leaves, spec = tree.flatten((args, kwargs))
        leaves = [_TensorRef(self.place_of(leaf)) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        call: tree.PyTree = spec.unflatten(
            self.values[v.place].detach() if isinstance(v, _TensorRef) else v for v in leaves
        )
        result = func(*call[0], **call[1])
        if not (tensors := tree.tensors(result)):
            raise _Untraceable(f"reads a value into Python by {name}")
        self.steps.append(_ModStep(func, leaves, spec, list(map(self.add, tensors)), not torch.is_grad_enabled()))
        return result


def _out_of_place(name: str) -> Callable[..., Tensor]:
    method = getattr(Tensor, "__" + name[3:] if name.startswith("__i") else name.removesuffix("_"), None)
    if method is None or name == "requires_grad_":
        raise _Untraceable(f"changes a tensor by {name}")
    return lambda target, *args, **kwargs: method(target, *args, **kwargs).to(target.dtype)


def _length_indexed_by(scalar: Tensor, table: Tensor, index: tree.PyTree) -> int:
    """The length of the axis that the scalar indexes in `table[index]`, or 0."""
    entries = [entry for entry in (index if isinstance(index, tuple) else [index]) if entry is not None]
    by_axis = []
    for entry in entries:
        by_axis += [entry] * (table.ndim - len(entries) + 1 if entry is Ellipsis else 1)
    return max((length for length, entry in zip(table.shape, by_axis) if entry is scalar), default=0)


def _index(table: Tensor, index: tree.PyTree) -> Tensor:
    source = table
    if table.dtype in (torch.float16, torch.bfloat16) and torch.is_grad_enabled():
        # Thousands of scores add to the gradient of one entry, and a sum in half precision would lose them.
        source = table.float()
    return registry.built_in(Tensor.__getitem__, source, index).to(table.dtype)
