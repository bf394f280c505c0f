"""What counts as one sample, and which samples can run under one `vmap`."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from funcgrad._data import loaders, packing, slicing
from funcgrad._data.batch import Batch, is_one_batch
from funcgrad._data.padding import Padded
from funcgrad._runtime.spool import Spool
from funcgrad._torch import flat_transforms
from funcgrad._trees import tree
from funcgrad._trees.tree import Leaf, PyTree

Randomness = Literal["different", "same", "error"]


class Samples:
    """A batch whose samples are listed one by one, so that they can differ in size or hold several rows.

    Each item is what the model takes as a batch, and the loss of that batch is the sample's loss. Items of equal
    shapes run together. Pass it wherever a batch or data is taken, or use the class as a DataLoader's `collate_fn`.

    >>> import torch
    >>> import funcgrad
    >>> texts = Samples([(torch.randn(1, n, 3), torch.randint(2, (1, n))) for n in (4, 7, 4)])
    >>> funcgrad.per_sample_grads(torch.nn.Linear(3, 2), texts)["weight"].shape
    torch.Size([3, 2, 3])
    """

    keys: list[Hashable] | None = None
    """From `by_key`: the key of each sample."""

    def __init__(self, items: Iterable[PyTree]) -> None:
        if isinstance(items, Tensor) or tree.is_record(items) or not isinstance(items, Iterable):
            raise TypeError(f"items is a {type(items).__name__}. Pass a list with one batch for each sample.")
        self.items = list(items)

    @classmethod
    def by_key(cls, batch: PyTree, keys: Iterable[Hashable], batch_dim: PyTree = 0) -> "Samples":
        """One sample for each distinct key, such as a user's id, with all rows that have it; in order of first row.

        A reduction raises if a key comes up in two batches, since that sample would count twice.

        >>> Samples.by_key(torch.arange(3), ["b", "a", "b"]).items
        [tensor([0, 2]), tensor([1])]
        """
        read = Batch.read(batch, batch_dim)
        if hasattr(keys, "tolist"):
            keys = keys.tolist()
        keys = [key.item() if isinstance(key, Tensor) else key for key in keys]
        # A NaN is not equal to itself.
        if len(keys) != read.size or any(not isinstance(key, Hashable) or key != key for key in keys):
            raise ValueError(
                f"keys has {len(keys)} entries and batch has {read.size} rows. Pass one integer or string for each row."
            )
        rows: dict[Hashable, list[int]] = {}
        for row, key in enumerate(keys):
            rows.setdefault(key, []).append(row)
        samples = cls(read.take(chosen).value() for chosen in rows.values())
        samples.keys = list(rows)
        return samples

    @staticmethod
    def unpadded(batch: PyTree, mask: Hashable | Tensor = "attention_mask", batch_dim: PyTree = 0) -> "Samples":
        """The samples of a padded batch, each cut to its own length, so that padding costs next to nothing.

        Every tensor whose first two axes are those of the mask is cut, on either side, but never where one of them
        holds a label or other data. Samples of similar length run together. The results are those of the padded batch:
        verification compares the sample that was cut most with the padded one. Where they differ, as with absolute
        positions and padding on the left, the padded samples run, with a warning.

        Args:
            batch: One padded batch.
            mask: The key or index in `batch` of a `(B, T)` tensor that is 1 at tokens and 0 at padding, or that tensor.
            batch_dim: As in `per_sample_grads`.

        Raises:
            ValueError: If there is no such mask.

        >>> ids = torch.tensor([[5, 6, 7], [8, 0, 0]])
        >>> batch = {"ids": ids, "attention_mask": ids != 0}
        >>> [item["ids"] for item in Samples.unpadded(batch)]
        [tensor([[5, 6, 7]]), tensor([[8]])]
        """
        _require_one_batch(batch, "batch")
        return _Unpadded(Padded(batch, mask, batch_dim))

    @staticmethod
    def packed(batch: PyTree, *, shared: Collection[Hashable] = ()) -> "Samples":
        """One sample for each text of a padding-free batch, as `DataCollatorWithFlattening` makes it.

        A text begins where `cu_seq_lens_q` says, or else where `position_ids` stop rising or `seq_idx` changes. Each
        text runs alone, so it neither attends to another nor predicts the next one's first token.

        Args:
            batch: One batch with those entries. Other tensors have an entry for each token or for each text.
            shared: The keys of entries that every text gets whole.

        Raises:
            ValueError: If the batch does not say where its texts begin, or has an entry that cannot be cut.

        >>> batch = {"input_ids": torch.tensor([[5, 6, 7, 8, 9]]), "position_ids": torch.tensor([[0, 1, 2, 0, 1]])}
        >>> [item["input_ids"] for item in Samples.packed(batch)]
        [tensor([[5, 6, 7]]), tensor([[8, 9]])]
        """
        _require_one_batch(batch, "batch")
        return _Packed(packing.unpacked(batch, [shared] if isinstance(shared, str) else shared))

    @staticmethod
    def graphs(batch: PyTree, batch_dim: PyTree = 0) -> "Samples":
        """The graphs of a batch, for a model that you know does not mix them. They then run in one pass.

        That is several times faster than the default, which runs each graph alone. Each call looks for mixing, and runs
        the graphs alone if it finds some. It cannot find all: see docs/reductions.md before using this for privacy.

        Args:
            batch: A PyTorch Geometric or MACE `Batch`, or a container that holds one.
            batch_dim: As in `per_sample_grads`.

        Raises:
            TypeError: If `batch` holds no batch of graphs.
        """
        _require_one_batch(batch, "batch")
        read = Batch.read(batch, batch_dim)
        if not read.graphs:
            raise TypeError(
                f"batch, a {type(batch).__name__}, holds no batch of graphs. Pass what Batch.from_data_list gives, or "
                f"one batch of a graph DataLoader."
            )
        return GraphSamples(replace(read, allows_one_pass=True))

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[PyTree]:
        return iter(self.items)

    def __repr__(self) -> str:
        return f"Samples({len(self)} items)"


class _Unpadded(Samples):
    """`items` is only for inspection. What runs is cut from the padded batch."""

    def __init__(self, padded: Padded) -> None:
        self.padded = padded

    @property
    def items(self) -> list[PyTree]:  # type: ignore[override]
        return list(self.padded.items())

    def __len__(self) -> int:
        return len(self.padded.spans)


class _Packed(Samples):
    """Its texts know their sample axes, which entries such as `cu_seq_lens_q` lack."""

    def __init__(self, texts: list[Batch]) -> None:
        self.texts = texts

    @property
    def items(self) -> list[PyTree]:  # type: ignore[override]
        return [text.value() for text in self.texts]

    def __len__(self) -> int:
        return len(self.texts)


class GraphSamples(Samples):
    """`items` is only for inspection. What runs is the whole batch."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    @property
    def items(self) -> list[PyTree]:  # type: ignore[override]
        return [self.batch.part(i, i + 1).value() for i in range(len(self))]

    def __len__(self) -> int:
        return self.batch.size or 0


def _batches_of(samples: Samples, batch_dim: PyTree, root: str) -> list[Batch]:
    """Each sample as it is to run."""
    if isinstance(samples, _Unpadded):
        return samples.padded.samples()
    if isinstance(samples, _Packed):
        return samples.texts
    axis = batch_dim if isinstance(batch_dim, int) else None
    return [replace(Batch.read(item, None, f"{root}.items[{i}]"), row_axis=axis) for i, item in enumerate(samples)]


@dataclass(frozen=True)
class SampleGroup:
    """Samples that lie along the sample axis of one batch."""

    places: Sequence[int]
    batches: list[Batch]

    is_uniform: bool = True
    """Whether the samples have equal shapes, so that they can run under one `vmap`."""

    def part(self, start: int, stop: int) -> "SampleGroup":
        if stop - start == len(self.places):
            return self
        return SampleGroup(self.places[start:stop], [self.batches[0].part(start, stop)], self.is_uniform)

    def sample(self, index: int) -> Batch:
        """As a batch of one."""
        return self.part(index, index + 1).batches[0]

    def padded(self) -> "SampleGroup":
        """The same samples with the padding that was cut off."""
        return replace(self, batches=[batch.uncut or batch for batch in self.batches])

    def kept(self, spool: Spool) -> Callable[[], "SampleGroup"]:
        """As `Batch.kept`."""
        copies = [batch.kept(spool) for batch in self.batches]
        emptied = replace(self, batches=[])
        return lambda: replace(emptied, batches=[copy() for copy in copies])

    @contextmanager
    def under_vmap(self, randomness: Randomness) -> Iterator[tuple[Batch, flat_transforms.Unwrap]]:
        """It gives the sample that stands for all, and a function that stacks a result over them."""
        (batch,) = self.batches
        with flat_transforms.vmap(batch.samples, [*batch.axes.values()], randomness) as (sample, unwrap):
            yield batch.of_one(sample), unwrap


class ListedGroup(SampleGroup):
    """Samples that are each a batch."""

    def part(self, start: int, stop: int) -> "ListedGroup":
        return ListedGroup(self.places[start:stop], self.batches[start:stop], self.is_uniform)

    @contextmanager
    def under_vmap(self, randomness: Randomness) -> Iterator[tuple[Batch, flat_transforms.Unwrap]]:
        stacks = list(map(torch.stack, zip(*(batch.tensors for batch in self.batches))))
        with flat_transforms.vmap(stacks, [0] * len(stacks), randomness) as (sample, unwrap):
            yield self.batches[0].with_tensors(sample), unwrap


def _stacking_key(batch: Batch) -> Hashable:
    """Equal for samples that can be stacked."""
    return (batch.spec, batch.cut, *map(_leaf_stacking_key, batch.leaves)) if batch.tensors else id(batch)


def _leaf_stacking_key(leaf: Leaf) -> object:
    if isinstance(leaf, Tensor) and slicing.is_strided(leaf):
        return leaf.shape, leaf.dtype, leaf.device
    if isinstance(leaf, str | int | float):
        return type(leaf), leaf
    return id(leaf)


def _entries(sample: Batch) -> int:
    """The sort key of unpadded samples. Only the first is verified, so it should be the one that was cut most."""
    return sum(tensor.numel() for tensor in sample.samples)


def _require_one_batch(batch: object, root: str) -> None:
    if isinstance(batch, torch.utils.data.DataLoader | Iterator):
        raise TypeError(
            f"{root} is a {type(batch).__name__}, but this takes one batch. Loop over it, or call a reduction such as "
            f"per_sample_norms, which reads many batches."
        )


def read_samples(batch: PyTree, batch_dim: PyTree, root: str = "batch", first: int = 0) -> list[SampleGroup]:
    """The samples of one batch, in sets that can each run under one `vmap`. Their places count from `first`."""
    if isinstance(batch, GraphSamples):
        batch = batch.batch
    if isinstance(batch, _Unpadded):
        packing.require_unpacked(batch.padded.batch, root)
    if isinstance(batch, Samples):
        items = _batches_of(batch, batch_dim, root)
    else:
        _require_one_batch(batch, root)
        read = batch if isinstance(batch, Batch) else Batch.read(batch, batch_dim, root)
        if read.size is None:
            raise ValueError(
                f"No tensor in {root}, a {type(batch).__name__}, has a sample axis. Pass tensors or arrays in tuples, "
                f"dicts or dataclasses, with a batch_dim for at least one; or list the samples with funcgrad.Samples."
            )
        if read is not batch:
            packing.require_unpacked(read, root)
        if all(map(slicing.is_strided, read.samples)):
            return [SampleGroup(range(first, first + read.size), [read], is_uniform=not read.graphs)]
        items = [read.part(i, i + 1) for i in range(read.size)]
    alike: dict[Hashable, list[int]] = {}
    for i, item in enumerate(items):
        alike.setdefault(_stacking_key(item), []).append(i)
    if isinstance(batch, _Unpadded):
        by_length = sorted(alike.values(), key=lambda places: _entries(items[places[0]]))
        groups = [(places, len(places) > 1) for places in by_length]
    else:
        groups = [(places, True) for places in alike.values() if len(places) > 1]
        if singletons := [places[0] for places in alike.values() if len(places) == 1]:
            groups.append((singletons, False))
    return [ListedGroup([first + i for i in places], [items[i] for i in places], same) for places, same in groups]


def stream_samples(data: PyTree, batch_dim: PyTree, root: str = "data") -> Iterator[SampleGroup]:
    """The samples of one batch or many, numbered through."""
    single = isinstance(data, Samples | Batch) or is_one_batch(data)
    if isinstance(data, Batch):
        packing.require_unpacked(data, root)
    count = 0
    seen: set[Hashable] = set()
    for i, batch in enumerate([data] if single else loaders.batches_of(data, root)):
        keys = batch.keys if isinstance(batch, Samples) else None
        for key in keys or ():
            if key in seen:
                raise ValueError(
                    f"The key {key!r} is in {root}[{i}] and in an earlier batch, so that sample would count twice. "
                    f"Put all rows with one key in one batch."
                )
            seen.add(key)
        for group in read_samples(batch, batch_dim, root if single else f"{root}[{i}]", count):
            count += len(group.places)
            yield group


def is_in_memory(data: PyTree) -> bool:
    """Whether it gives the same tensors each time that it is read. A loader may overwrite or augment them."""
    return isinstance(data, list | Samples) or is_one_batch(data)


def expected_count(data: PyTree, batch_dim: PyTree = None) -> int | None:
    """How many samples to expect, if the data says. With `batch_dim`, one batch is counted too."""
    if batch_dim is not None and not isinstance(data, Samples) and is_one_batch(data):
        return Batch.read(data, batch_dim, "data").size
    if isinstance(data, torch.utils.data.DataLoader):
        return loaders.sample_count(data)
    return len(data) if isinstance(data, Samples) else None


def stream_batches(data: Iterable[PyTree], batch_dim: PyTree) -> Iterator[Batch]:
    """The batches of `data` that are not empty. Each item of a `Samples` is one."""
    for i, batch in enumerate([data] if isinstance(data, Samples) else loaders.batches_of(data, "data")):
        yield from (read for read in _batches_in(batch, batch_dim, f"data[{i}]") if read.size != 0)


def _batches_in(batch: PyTree, batch_dim: PyTree, root: str) -> Iterable[Batch]:
    if isinstance(batch, GraphSamples):
        return [batch.batch]
    if isinstance(batch, _Unpadded):
        return sorted(batch.padded.samples(), key=_entries)
    if isinstance(batch, Samples):
        return (with_rows(sample, batch_dim) for sample in _batches_of(batch, batch_dim, root))
    return [Batch.read(batch, batch_dim, root)]


def with_rows(sample: Batch, batch_dim: PyTree) -> Batch:
    """An item of `Samples` with its sample axes. One query with five candidates has none, and stays whole."""
    if sample.size is not None:
        return sample
    try:
        return Batch.read(sample.value(), batch_dim)
    except ValueError:
        return sample
