"""What can be known of an iterable of batches: how many samples it has, their order, and whether it is exhausted."""

import copy
import itertools
from collections.abc import Collection, Iterable, Iterator, Sized
from contextlib import suppress

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from torch.utils.weak import WeakIdKeyDictionary

from funcgrad._state.random import RandomState
from funcgrad._trees.tree import PyTree

_RANDOM_SAMPLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)

_nonempty_streams: WeakIdKeyDictionary = WeakIdKeyDictionary()
"""The streams that have been seen to give a batch."""


def sample_count(loader: DataLoader[PyTree]) -> int | None:
    """How many samples one epoch has, if the sampler tells."""
    batches = loader.batch_sampler
    if not isinstance(batches, BatchSampler):
        return None
    source = loader.dataset if isinstance(loader.dataset, IterableDataset) else batches.sampler
    try:
        count = len(source)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError):
        return None
    return count - count % batches.batch_size if batches.drop_last else count


def batches_of(data: Iterable[PyTree], name: str) -> Iterator[PyTree]:
    """Iterate over the data once. Raise if it is an exhausted stream, which would otherwise look like empty data."""
    stream = data.dataset if isinstance(data, DataLoader) else data
    can_be_exhausted = isinstance(stream, IterableDataset) or not isinstance(data, DataLoader | Collection)
    is_empty = True
    for batch in data:
        if is_empty and can_be_exhausted:
            # Some built-in iterators have no weak references.
            with suppress(TypeError):
                _nonempty_streams[stream] = True
        is_empty = False
        yield batch
    if is_empty and can_be_exhausted and stream in _nonempty_streams:
        raise ValueError(
            f"{name} has no samples left, though it gave some before: this {type(stream).__name__} can be read "
            f"only once. Pass list({name}), or let its __iter__ start from the beginning each time."
        )


def in_dataset_order(data: PyTree, name: str) -> PyTree:
    """For results that are numbered by sample: the same samples, in an order that the caller knows."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return data
    has_racing_workers = data.num_workers > 1 and not data.in_order
    if not has_racing_workers and not _shuffles(data.sampler if data.batch_sampler is None else data.batch_sampler):
        return data
    if not _only_permutes(data):
        raise ValueError(
            f"{name} is a DataLoader that picks or orders its samples at random, so you could not tell which sample "
            f"each result belongs to. Pass a loader with shuffle=False, over a Subset if you want only some samples. "
            f"To number the samples as one reading gives them, pass list({name})."
        )
    return DataLoader(
        data.dataset,
        data.batch_size,
        collate_fn=data.collate_fn,
        num_workers=data.num_workers,
        pin_memory=data.pin_memory,
        timeout=data.timeout,
        worker_init_fn=data.worker_init_fn,
        multiprocessing_context=data.multiprocessing_context,
        generator=data.generator,
        prefetch_factor=data.prefetch_factor,
    )


def _shuffles(sampler: Iterable[object]) -> bool:
    if isinstance(sampler, _RANDOM_SAMPLERS) or getattr(sampler, "shuffle", None) is True:
        return True
    if type(sampler) is BatchSampler:
        return _shuffles(sampler.sampler)
    if isinstance(sampler, SequentialSampler | Collection | Iterator):
        return False
    # A wrapper may reseed the sampler inside it, so that two readings agree.
    inner = (getattr(sampler, name, None) for name in ("sampler", "batch_sampler"))
    if any(isinstance(own, Iterable) and _shuffles(own) for own in inner):
        return True
    # Iterate over a copy, so that the sampler's own epoch counter does not advance.
    sampler_copy = copy.copy(sampler)
    with RandomState().replayed():
        return _indices(sampler_copy) != _indices(sampler_copy)


def _indices(sampler: Iterable[object]) -> list[list[int]]:
    """The indices of one epoch of a sampler or a batch sampler."""
    entries = itertools.islice(sampler, len(sampler)) if isinstance(sampler, Sized) else sampler
    return [_hashes(entry) for entry in entries]


def _hashes(entry: object) -> list[int]:
    entry = entry.tolist() if hasattr(entry, "tolist") else entry
    return [code for own in entry for code in _hashes(own)] if isinstance(entry, list | tuple) else [hash(entry)]


def _only_permutes(loader: DataLoader[PyTree]) -> bool:
    """Whether it is what `shuffle=True` makes, and so gives every sample once."""
    sampler = loader.sampler
    # A subclass with methods of its own may do anything to a batch, such as move it to a device.
    subclasses = itertools.takewhile(lambda kind: kind is not DataLoader, type(loader).__mro__)
    methods = {name for kind in subclasses for name, value in vars(kind).items() if callable(value)}
    if methods - {"__init__"} or type(sampler) is not RandomSampler or sampler.replacement:
        return False
    count = len(sampler) if loader.batch_sampler is None else sample_count(loader)
    return isinstance(loader.dataset, Sized) and count == len(sampler.data_source) == len(loader.dataset)
