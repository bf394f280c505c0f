"""Merge consecutive tiny batches, whose passes would each cost more in Python than in arithmetic."""

from collections.abc import Iterable, Iterator

from funcgrad._data.samples import SampleGroup

_MOST_SAMPLES = 256
_MOST_BYTES = 1 << 20


def merge_tiny_batches(groups: Iterable[SampleGroup]) -> Iterator[SampleGroup]:
    """The same samples in the same order."""
    pending: SampleGroup | None = None
    for group in groups:
        if pending is not None and _can_join(pending, group):
            pending = SampleGroup([*pending.places, *group.places], [pending.batches[0].joined(group.batches[0])])
            continue
        if pending is not None:
            yield pending
        if _is_tiny(group):
            # The loader may write the next batch into the same memory.
            pending = SampleGroup(group.places, [group.batches[0].cloned()])
        else:
            pending = None
            yield group
    if pending is not None:
        yield pending


def _is_tiny(*groups: SampleGroup) -> bool:
    """Whether they are small enough to be one batch."""
    if not all(type(group) is SampleGroup and group.is_uniform for group in groups):
        return False
    batches = [group.batches[0] for group in groups]
    # A batch of one can read its own entry of a list. Under vmap it cannot.
    if any(batch.columns or batch.undecided for batch in batches):
        return False
    size = sum(tensor.nbytes for batch in batches for tensor in batch.samples)
    return sum(len(group.places) for group in groups) <= _MOST_SAMPLES and size <= _MOST_BYTES


def _can_join(first: SampleGroup, second: SampleGroup) -> bool:
    return _is_tiny(first, second) and first.batches[0].can_join(second.batches[0])
