"""What is verified of a sharded model, where no rank has room for a whole gradient or a whole result."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from funcgrad._factors.parameter_grads import ParameterGrads
from funcgrad._model.bound import BoundModel
from funcgrad._runtime.sharded_ranks import ShardedRanks, working_bytes
from funcgrad._torch.lazy import LazyTensor
from funcgrad._torch.parallel import is_dtensor
from funcgrad._verify.reductions import Entry, ResultCheck, dtypes_of, largest_position, values_at

_Definition = Callable[[int, float, float, float], tuple[float, float]]
"""From the count and the sums of an entry's values, magnitudes and squares: the result there, and its terms' size."""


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


class ShardedResultCheck:
    """Follows one entry of each parameter's gradient through all samples of all ranks, and compares the result there.

    Every rank calls the same methods, but `add` once for each of its own chunks. `check` is None if none is due.
    """

    def __init__(self, check: ResultCheck | None, ranks: ShardedRanks) -> None:
        self.check = check
        self.ranks = ranks
        self.has_positions = False
        self.positions: dict[int, int] = {}
        """By the index of the parameter, the flat index of its entry. It is empty if nothing is checked."""
        self.count = 0
        self.unchecked_chunks = 0
        self.totals = torch.zeros((), dtype=torch.float64, device="cpu")
        """`(3, entries)`: the sums of their values, magnitudes and squares over this rank's samples."""
        self.dtypes: set[torch.dtype] = set()

    @contextmanager
    def reading_data(self) -> Iterator[None]:
        yield
        if not self.has_positions:
            self._agree_on_positions([])

    def _agree_on_positions(self, grads: Sequence[ParameterGrads]) -> None:
        """Ranks with samples take turns to name an entry that is large there, since most of an embedding's are zero."""
        own = None
        if self.check is not None:
            with self.check.running():
                own = {i: largest_position(factors) for i, factors in enumerate(grads) if factors.like.numel()}
        named = self.ranks.gather(own)
        self.has_positions = True
        if None not in named and (choices := list(filter(None, named))):
            self.positions = {i: choices[i % len(choices)][i] for i in choices[0]}

    def add(self, grads: Sequence[ParameterGrads], weights: Callable[[], Tensor] | None = None) -> None:
        """`weights()` multiply the gradients: `(samples,)`, or `(parameters, samples)`."""
        if not self.has_positions:
            self._agree_on_positions(grads)
        if self.check is None or not self.positions:
            return
        # It stays counted if memory runs out, which ends the check and not the call.
        self.unchecked_chunks += 1
        with self.check.running():
            values = torch.stack([values_at(grads[i], position) for i, position in self.positions.items()])
            if weights is not None:
                values *= weights().expand(len(grads), -1)[list(self.positions)]
            self.totals = self.totals + torch.stack([values, values.abs(), values.square()]).sum(-1)
            self.count += grads[0].count
            self.dtypes |= dtypes_of(grads)
            self.unchecked_chunks -= 1

    def sums(self, sums: Iterable[Tensor]) -> None:
        self._compare((sums, lambda count, total, magnitude, squares: (total, magnitude)))

    def moments(self, means: Iterable[Tensor], variances: Iterable[Tensor]) -> None:
        def mean(count: int, total: float, magnitude: float, squares: float) -> tuple[float, float]:
            return total / count, magnitude / count

        def variance(count: int, total: float, magnitude: float, squares: float) -> tuple[float, float]:
            return (squares - total * total / count) / (count - 1), squares / (count - 1)

        self._compare((means, mean), (variances, variance))

    def _compare(self, *results: tuple[Iterable[Tensor], _Definition]) -> None:
        """Every rank compares all entries, so that all come to the same verdict."""
        if self.check is None or not self.positions:
            return
        own = self.unchecked_chunks, self.count, self.totals, self.dtypes
        unchecked, counts, totals, dtypes = zip(*self.ranks.gather(own))
        if any(unchecked):
            return
        by_parameter = dict(zip(self.positions, functools.reduce(torch.add, totals).T.tolist()))
        comparisons = []
        for tensors, definition in results:
            held = itertools.chain(*self.ranks.gather(self._own_entries(list(tensors))))
            comparisons.append([Entry(found, *definition(sum(counts), *by_parameter[i])) for i, found in held])
        with self.check.running():
            for entries in comparisons:
                self.check.compare(entries, set().union(*dtypes))

    def _own_entries(self, tensors: Sequence[Tensor]) -> list[tuple[int, Tensor]]:
        """Those that this rank holds, each with the index of its parameter."""
        entries = [(i, _local_entry(tensors[i], position)) for i, position in self.positions.items()]
        return [(i, entry.to("cpu", copy=True)) for i, entry in entries if entry is not None]


def _local_entry(tensor: Tensor, position: int) -> Tensor | None:
    """The entry at a flat index, if this rank holds it. Torch says which rank does, and not the code under test."""
    if not is_dtensor(tensor):
        return tensor.reshape(-1)[position]
    from torch.distributed.tensor import Shard, distribute_tensor

    *replicated, shard = tensor.placements
    axis = shard.dim  # type: ignore[attr-defined]
    numbers = torch.arange(tensor.shape[axis])
    rows = distribute_tensor(numbers, tensor.device_mesh, [*replicated, Shard(0)], src_data_rank=None).to_local()
    index = [int(i) for i in np.unravel_index(position, tensor.shape)]
    if index[axis] not in rows:
        return None
    index[axis] -= int(rows[0])
    return tensor.to_local()[tuple(index)]
