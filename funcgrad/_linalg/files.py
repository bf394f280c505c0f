"""Writing an operator's file: safetensors, with a JSON description in its metadata. docs/file-format.md states it."""

import hashlib
import io
import json
import os
import re
import secrets
import shutil
import tempfile
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from funcgrad._errors import TransformError
from funcgrad._linalg.space import Space
from funcgrad._runtime.memory import ALWAYS_FITS
from funcgrad._runtime.spool import mapped, raw_bytes
from funcgrad._torch import levels, operators

Json = Any
"""What `json.loads` gives. Nothing about it is known until it has been checked."""
File = str | os.PathLike[str] | IO[bytes]

FORMAT = "funcgrad.operator"
NEWEST_VERSION = 2
LONGEST_HEADER = 100_000_000
"""A limit of safetensors, in bytes."""
LONGEST = 64 << 20
DEEPEST = 32


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(raw_bytes(tensor).data)


def symbol(value: object) -> str:
    """The name in a file of a dtype, a layout or a memory format."""
    return str(value).removeprefix("torch.")


def is_shallow(text: str) -> bool:
    """Whether JSON nests at most `DEEPEST` deep. It is asked before parsing, which recurses."""
    outside_strings = "".join(re.sub(r"\\.", "", text).split('"')[::2])
    brackets = re.sub(r"[^\[\]{}]+", "", outside_strings)
    brackets = brackets.replace("{", "[").replace("}", "]")
    for _ in range(DEEPEST):
        brackets = brackets.replace("[]", "")
    return not brackets


def check_file(file: object, method: str) -> None:
    if not (isinstance(file, str | os.PathLike) or hasattr(file, method)) or isinstance(file, io.TextIOBase):
        raise TypeError(f"file is a {type(file).__name__}. Pass a path, or a binary buffer such as io.BytesIO().")


def write_space(space: Space) -> Json:
    paths = [[key if isinstance(key, str | int) else str(key) for key in path] for path in space.spec.paths()]
    return [[path, symbol(like.dtype), list(like.shape)] for path, like in zip(paths, space.likes)]


class Writer:
    """Collects the flat tensors of a file, each once, and finds the oldest version that can hold the operator."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.version = 1
        self._places: dict[Hashable, int] = {}
        self._storages: set[Hashable] = set()

    def needs_version(self, version: int) -> None:
        self.version = max(self.version, version)

    def constant(self, tensor: Tensor) -> Json:
        """Take a tensor in, and return what stands for it in the description."""
        if tensor.layout != torch.strided:
            sparse = tensor.to_sparse_coo().coalesce()
            indices = self.constant(sparse.indices())
            values = self.constant(sparse.values())
            return {"indices": indices, "values": values, "shape": list(tensor.shape)}
        if not operators.is_dense(tensor):
            raise TransformError(f"This operator cannot be saved, since it holds a {type(tensor).__name__}.")
        # Only the part of a storage that the tensor spans: a loaded file is one storage.
        span = 0
        if tensor.numel():
            span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
        storage = operators.memory_of(tensor)
        key = storage, tensor.dtype, tensor.storage_offset(), span
        if key not in self._places:
            flat = tensor.as_strided((span,), (1,)).cpu()
            if storage in self._storages and tensor.is_cpu:
                # safetensors refuses tensors that share memory.
                flat = mapped([flat])[0] if flat.nbytes > ALWAYS_FITS else flat.clone()
            self._places[key] = len(self.tensors)
            self._storages.add(storage)
            self.tensors.append(flat)
        return [self._places[key], 0, list(tensor.shape), list(tensor.stride())]

    def move_to_disk(self, first: int) -> None:
        """Let go of the memory behind the tensors from `first` on."""
        if self.tensors[first:]:
            self.tensors[first:] = mapped(self.tensors[first:])


def save(describe: Callable[[Writer], Json], file: File) -> None:
    """Write what `describe` returns, with the tensors that it hands to the writer."""
    check_file(file, "write")
    with levels.outside_inference_mode(), torch.no_grad(), _destination(file) as path:
        writer = Writer()
        description = describe(writer)
        description["tensors"] = [[symbol(t.dtype), len(t), checksum(t)] for t in writer.tensors]
        text = json.dumps(description, separators=(",", ":"), allow_nan=False)
        if len(text) > LONGEST or len(text) + 40 * len(writer.tensors) > LONGEST_HEADER:
            raise ValueError("This operator has too many batches or steps for one file. Use fewer, larger batches.")
        if not is_shallow(text):
            raise ValueError("This operator nests too many inverses for one file. Save its parts.")
        metadata = {"format": FORMAT, "version": str(writer.version), "description": text, "sha256": digest(text)}
        try:
            safetensors.torch.save_file({str(i): _as_stored(t) for i, t in enumerate(writer.tensors)}, path, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {file}: {error}. Any earlier file there is unchanged.") from None


def _as_stored(tensor: Tensor) -> Tensor:
    """safetensors has no complex128, so complex numbers are stored as pairs."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


@contextmanager
def _destination(file: File) -> Iterator[str]:
    """A path to write to. Its contents reach the file only if the block ends well.

    No file is open while it is written by name, renamed or removed, since Windows forbids that.
    """
    if not isinstance(file, str | os.PathLike):
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "operator")
            yield path
            with open(path, "rb") as written:
                shutil.copyfileobj(written, file)
        return
    target = Path(file).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder {target.parent} does not exist. Make it first.")
    if target.exists() and not target.is_file():
        raise OSError(f"{target} is a folder or a device. Pass the path of a file.")
    draft = target.with_name(f".{secrets.token_hex(8)}.funcgrad")
    try:
        draft.touch(exist_ok=False)
        mode = (target if target.exists() else draft).stat().st_mode
        yield str(draft)
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.chmod(mode)
        _replace(target, draft)
    finally:
        draft.unlink(missing_ok=True)


def _replace(target: Path, draft: Path) -> None:
    try:
        draft.replace(target)
    except PermissionError as error:
        # Windows does not remove a read-only file either.
        draft.chmod(0o600)
        raise PermissionError(
            f"Cannot replace {target}, which is unchanged ({error.strerror}). On Windows a file stays locked while a "
            f"large operator that was loaded from it is alive. Save under another name."
        ) from None
