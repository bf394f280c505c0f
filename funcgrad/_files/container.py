"""The container of an operator file: safetensors, with a JSON description in its metadata, and checksums."""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from funcgrad._errors import TransformError
from funcgrad._files.fields import DEEPEST, Json, read_dtype, read_index, require, symbol
from funcgrad._runtime.memory import ALWAYS_FITS, free_bytes
from funcgrad._runtime.spool import Spool, byte_pieces
from funcgrad._torch import operators

File = str | os.PathLike[str] | IO[bytes]

_FORMAT = "funcgrad.operator"
_NEWEST_VERSION = 2
_LONGEST_HEADER = 100_000_000
"""A limit of safetensors, in bytes."""
_LONGEST_DESCRIPTION = 64 << 20
_COPIED_UP_TO = 16 << 20
_CHECKED_AT_ONCE = 256 << 20
_SIGNS_OF_DAMAGE = (
    safetensors.SafetensorError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    RuntimeError,
    OverflowError,
)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _checksum(tensor: Tensor) -> int:
    checksum = 0
    for piece in byte_pieces(tensor):
        checksum = zlib.crc32(piece, checksum)
    return checksum


def _is_shallow(text: str) -> bool:
    """Whether JSON nests at most `DEEPEST` deep. It is asked before parsing, which recurses."""
    outside_strings = "".join(re.sub(r"\\.", "", text).split('"')[::2])
    brackets = re.sub(r"[^\[\]{}]+", "", outside_strings)
    brackets = brackets.replace("{", "[").replace("}", "]")
    for _ in range(DEEPEST):
        brackets = brackets.replace("[]", "")
    return not brackets


class _FlatTensor(NamedTuple):
    dtype: torch.dtype
    length: int
    checksum: int
    read: Callable[[], Tensor]


class FileWriter:
    """Collects the flat tensors of a file, each once, and finds the oldest version that can hold the operator."""

    def __init__(self) -> None:
        self.version = 1
        self._tensors: list[_FlatTensor] = []
        self._places: dict[Hashable, int] = {}
        self._spool = Spool(ALWAYS_FITS)

    def needs_version(self, version: int) -> None:
        self.version = max(self.version, version)

    def constant(self, tensor: Tensor, is_temporary: bool = False) -> Json:
        """Take a tensor in, and return what stands for it in the description. A temporary one is not kept alive."""
        if tensor.layout != torch.strided:
            sparse = tensor.to_sparse_coo().coalesce()
            indices = self.constant(sparse.indices(), is_temporary)
            values = self.constant(sparse.values(), is_temporary)
            return {"indices": indices, "values": values, "shape": list(tensor.shape)}
        if not operators.is_dense(tensor):
            raise TransformError(f"This operator cannot be saved, since it holds a {type(tensor).__name__}.")
        # Only the part of a storage that the tensor spans: a loaded file is one storage.
        span = 0
        if tensor.numel():
            span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
        key = operators.memory_of(tensor), tensor.dtype, tensor.storage_offset(), span
        if key not in self._places:
            flat = tensor.as_strided((span,), (1,))
            read = self._spool.keep(flat.cpu()) if is_temporary else lambda: flat
            self._places[key] = len(self._tensors)
            self._tensors.append(_FlatTensor(flat.dtype, span, _checksum(flat), read))
        return [self._places[key], 0, list(tensor.shape), list(tensor.stride())]

    def write(self, description: Json, stream: IO[bytes]) -> None:
        """One tensor at a time. safetensors' own writer would need them all in memory, or in a file unencrypted."""
        listed = [[symbol(flat.dtype), flat.length, flat.checksum] for flat in self._tensors]
        text = json.dumps({**description, "tensors": listed}, separators=(",", ":"), allow_nan=False)
        if not _is_shallow(text):
            raise ValueError("This operator nests too many inverses for one file. Save its parts.")
        metadata = {"format": _FORMAT, "version": str(self.version), "description": text, "sha256": _digest(text)}
        # With the widest dtypes first, after a header that is padded to 8 bytes, every tensor is aligned.
        in_order = sorted(enumerate(self._tensors), key=lambda pair: -pair[1].dtype.itemsize)
        header = json.dumps({"__metadata__": metadata, **_header_entries(in_order)}, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        if len(text) > _LONGEST_DESCRIPTION or len(header) > _LONGEST_HEADER:
            raise ValueError("This operator has too many batches or steps for one file. Use fewer, larger batches.")
        stream.write(len(header).to_bytes(8, "little") + header)
        for _, flat in in_order:
            for piece in byte_pieces(flat.read()):
                stream.write(piece)


def _header_entries(tensors: list[tuple[int, _FlatTensor]]) -> dict[str, Json]:
    entries = {}
    start = 0
    for index, flat in tensors:
        size = flat.length * flat.dtype.itemsize
        # safetensors has no complex128, so complex numbers are stored as pairs.
        shape = [flat.length, 2] if flat.dtype.is_complex else [flat.length]
        dtype = flat.dtype.to_real() if flat.dtype.is_complex else flat.dtype
        spec = safetensors.TensorSpec(dtype=symbol(dtype), shape=shape, data_ptr=0, data_len=size)
        entries[str(index)] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": [start, start + size]}
        start += size
    return entries


class FileReader:
    """An open file. The tensors of a large one stay on the disk, unchecked, until they are needed."""

    def __init__(self, file: File, device: torch.device) -> None:
        self.name = os.fspath(file) if isinstance(file, str | os.PathLike) else "The buffer"
        self.device = device
        mapped = None
        if isinstance(file, str | os.PathLike):
            path = Path(file).expanduser().absolute()
            mapped = path, path.stat()
            metadata, stored = self._map(path)
        else:
            metadata, stored = self._parse(bytes(file.read()))
        self.version = self._read_version(metadata)
        with self.reporting_damage():
            self.description = _read_description(metadata)
            listed = self.description["tensors"]
            self.tensors = [_read_flat(stored[str(i)], dtype, length) for i, (dtype, length, _) in enumerate(listed)]
            """Flat, on the host, and perhaps not checked yet."""
            self._unchecked = {i: read_index(checksum) for i, (_, _, checksum) in enumerate(listed)}
        size = sum(tensor.nbytes for tensor in self.tensors)
        self._fits_on_device = size < free_bytes(device) / 2
        self._moved: dict[int, Tensor] = {}
        self._mapped = mapped if size > _COPIED_UP_TO else None
        """The path and the status of the file, if the tensors depend on it."""
        if mapped and not self._mapped:
            self.tensors = [tensor.clone() for tensor in self.tensors]
        if size <= _CHECKED_AT_ONCE:
            for index in range(len(self.tensors)):
                self._check(index)

    @contextmanager
    def reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except _SIGNS_OF_DAMAGE as error:
            raise ValueError(
                f"{self.name} is damaged: it has been truncated or altered ({error!s:.200}). Save or copy it again."
            ) from None

    def require_unchanged(self) -> None:
        """A map outlasts the removal or the replacement of its file, but it shows what is written into that file."""
        if self._mapped is None:
            return
        path, before = self._mapped
        try:
            now = path.stat()
        except OSError:
            return
        if os.path.samestat(now, before) and (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            raise ValueError(
                f"{self.name} has been written to since this operator was loaded, and the operator reads it on demand. "
                f"Load it again. To keep a loaded operator usable, pass the path itself to op.save."
            )

    def copy_on_device(self, index: int) -> Tensor:
        """Like `on_device`, but it does not depend on the file."""
        tensor = self.on_device(index)
        return tensor.clone() if self._mapped and tensor.is_cpu else tensor

    def on_device(self, index: int) -> Tensor:
        """One of the tensors, checked."""
        if index in self._moved:
            return self._moved[index]
        self._check(index)
        tensor = self.tensors[index].to(self.device)
        if self._fits_on_device:
            self._moved[index] = tensor
        return tensor

    def _check(self, index: int) -> None:
        checksum = self._unchecked.get(index)
        if checksum is not None:
            with self.reporting_damage():
                require(_checksum(self.tensors[index]) == checksum, "a checksum does not match")
            self._unchecked.pop(index, None)

    def _map(self, path: Path) -> tuple[dict[str, str], dict[str, Tensor]]:
        """The metadata and the tensors of a file on the disk."""
        with path.open("rb") as raw:
            self._require_safetensors(raw.read(9))
        with self.reporting_damage(), safetensors.safe_open(path, "pt") as file:
            return file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118

    def _parse(self, raw: bytes) -> tuple[dict[str, str], dict[str, Tensor]]:
        """The same for a file in memory, whose metadata safetensors checks but does not give."""
        if not raw:
            raise ValueError("The buffer is empty from its position on. After saving to it, call buffer.seek(0).")
        self._require_safetensors(raw[:9])
        with self.reporting_damage():
            tensors = safetensors.torch.load(raw)
            header = json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")])
            return header.get("__metadata__") or {}, tensors

    def _require_safetensors(self, start: bytes) -> None:
        """Such a file begins with the length of a JSON object. A shorter start than that counts as truncated."""
        if len(start) == 9 and (start[8:] != b"{" or int.from_bytes(start[:8], "little") > _LONGEST_HEADER):
            raise self._foreign()

    def _foreign(self) -> ValueError:
        return ValueError(f"{self.name} is not a funcgrad operator file. Pass one that Operator.save wrote.")

    def _read_version(self, metadata: dict[str, str]) -> int:
        if metadata.get("format") != _FORMAT:
            raise self._foreign()
        text = metadata.get("version", "")
        with self.reporting_damage():
            require(text.isdecimal() and len(text) < 9 and int(text) >= 1, "its version is not valid")
        if int(text) > _NEWEST_VERSION:
            raise ValueError(
                f"{self.name} has format version {text}, which is newer than this funcgrad reads "
                f"({_NEWEST_VERSION}). Upgrade funcgrad."
            )
        return int(text)


def _read_description(metadata: dict[str, str]) -> Json:
    text = metadata["description"]
    require(len(text) <= _LONGEST_DESCRIPTION, f"its description is longer than {_LONGEST_DESCRIPTION >> 20} MiB")
    require(_is_shallow(text), f"its description is nested more than {DEEPEST} deep, or is not JSON")
    require(_digest(text) == metadata["sha256"], "the checksum of its description does not match")
    return json.loads(text)


def _read_flat(tensor: Tensor, dtype: Json, length: Json) -> Tensor:
    if read_dtype(dtype).is_complex:
        # Kernels count on the alignment of a whole number, which the file does not give.
        tensor = torch.view_as_complex(tensor.clone())
    require((tensor.dtype, tensor.shape) == (read_dtype(dtype), (read_index(length),)), "a tensor does not match")
    return tensor
