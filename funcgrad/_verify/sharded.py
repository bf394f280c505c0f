"""What is verified of a sharded model. Plain autograd makes whole gradients, and no rank has room for all of those."""

import copy
from collections.abc import Iterable

from funcgrad._model.bound import BoundModel
from funcgrad._runtime.sharded_ranks import working_bytes
from funcgrad._torch.lazy import LazyTensor


def _is_sharded(bound: BoundModel) -> bool:
    return isinstance(next(iter(bound.originals.values())), LazyTensor)


def verified_names(bound: BoundModel, names: Iterable[str]) -> list[str]:
    """All of them, unless they are sharded. Then as many as fit: the vectors, one matrix of each shape, and others.

    The vectors are the biases and norms, whose gradients depend on the passes through every layer.
    """
    if not _is_sharded(bound):
        return list(names)
    params = {name: bound.originals[name] for name in names}
    room = working_bytes([p.nbytes for p in bound.model.parameters()])
    by_size = sorted(params, key=lambda name: (params[name].nbytes, name))
    one_of_each_shape = {params[name].shape: name for name in by_size}
    vectors = [name for name in by_size if params[name].ndim < 2]
    chosen: set[str] = set()
    for name in dict.fromkeys([*vectors, *one_of_each_shape.values(), *by_size]):
        if params[name].nbytes <= room or not chosen:
            room -= params[name].nbytes
            chosen.add(name)
    return [name for name in params if name in chosen]


def for_reference(bound: BoundModel, names: Iterable[str]) -> BoundModel:
    """With only those of the names selected that are verified, if the model is sharded."""
    if not _is_sharded(bound):
        return bound
    part = copy.copy(bound)
    part.originals = part.values = {name: bound.originals[name] for name in verified_names(bound, names)}
    return part
