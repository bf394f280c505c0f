"""Join runs of tiny batches, whose passes would each cost more in Python than in arithmetic."""

from collections.abc import Iterable, Iterator

from funcgrad._model.samples import SampleGroup

_MOST_SAMPLES = 256
_MOST_BYTES = 1 << 20


def gathered(groups: Iterable[SampleGroup]) -> Iterator[SampleGroup]:
    """The same samples in the same order. It reads ahead, so the batches must be copies that no loader overwrites."""
    waiting: SampleGroup | None = None
    for group in groups:
        if waiting is not None and _can_join(waiting, group):
            group = SampleGroup([*waiting.places, *group.places], [waiting.batches[0].joined(group.batches[0])])
        elif waiting is not None:
            yield waiting
        waiting = group
    if waiting is not None:
        yield waiting


def _can_join(first: SampleGroup, second: SampleGroup) -> bool:
    if not all(type(group) is SampleGroup and group.is_uniform for group in (first, second)):
        return False
    (a,), (b,) = first.batches, second.batches
    is_tiny = len(first.places) + len(second.places) <= _MOST_SAMPLES
    # A batch of one can read its own entry of a list. Under vmap it cannot.
    if not is_tiny or a.columns or a.undecided or not a.can_join(b):
        return False
    return sum(t.nbytes for t in (*a.samples, *b.samples)) <= _MOST_BYTES
