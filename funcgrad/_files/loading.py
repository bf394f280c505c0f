"""`load`: open and check a saved operator, whose tensors stay in the file until they are needed."""

import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import safetensors
import torch
from torch import Tensor

from funcgrad._files.stored_parts import read_sum
from funcgrad._linalg import files
from funcgrad._linalg.files import Json
from funcgrad._linalg.operator import Operator, from_sum
from funcgrad._programs import schema
from funcgrad._programs.schema import read_index, require
from funcgrad._runtime.memory import ALWAYS_FITS, free_bytes
from funcgrad._torch import levels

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


def load(file: files.File, *, device: torch.device | str | int | None = None) -> Operator:
    """The operator that `Operator.save` wrote. It needs neither the model nor the data.

    Args:
        file: A path or a binary buffer. A large file is mapped and read on demand, so it must stay in place.
        device: Where products run. By default the CPU.

    Returns:
        An `Operator` whose parameters are in dicts, with the keys, indices or field names that they had.

    Raises:
        ValueError: If the file is damaged, foreign, or from a newer funcgrad.

    >>> import io, funcgrad
    >>> buffer = io.BytesIO()
    >>> funcgrad.hessian_operator(lambda x: (x**3).sum(), torch.tensor([1.0, 2.0])).save(buffer)
    >>> load(io.BytesIO(buffer.getvalue())) @ torch.ones(2)
    tensor([ 6., 12.])
    """
    files.check_file(file, "read")
    where = torch.empty(0, device="cpu" if device is None else device).device
    with levels.outside_inference_mode(), torch.device("cpu"):
        if isinstance(file, str | os.PathLike):
            return _Reader(os.fspath(file), where).read(Path(file).expanduser())
        return _load_buffer(file, where)


def _load_buffer(buffer: IO[bytes], device: torch.device) -> Operator:
    """By way of a copy on disk. Windows neither reopens a temporary file that is open, nor removes a mapped one."""
    reader = _Reader("The buffer", device)
    folder = Path(tempfile.mkdtemp(prefix="funcgrad-"))
    try:
        with open(folder / "operator", "wb") as copy:
            shutil.copyfileobj(buffer, copy)
            if not copy.tell():
                raise ValueError("The buffer is empty from its position on. After saving to it, call buffer.seek(0).")
        return reader.read(folder / "operator")
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if folder.exists():
            weakref.finalize(reader, _remove_mapped, folder, reader.tensors)


def _remove_mapped(folder: Path, tensors: list[Tensor]) -> None:
    tensors.clear()
    shutil.rmtree(folder, ignore_errors=True)


class _Reader:
    def __init__(self, name: str, device: torch.device) -> None:
        self.name = name
        self.device = device
        self.version = 0
        self.tensors: list[Tensor] = []
        self.unchecked: dict[int, int] = {}
        """The checksums of the tensors that have not been checked yet."""
        self.moved: dict[int, Tensor] = {}
        self.fits_on_device = False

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

    def check(self, index: int) -> None:
        checksum = self.unchecked.get(index)
        if checksum is not None:
            with self.reporting_damage():
                require(files.checksum(self.tensors[index]) == checksum, "a checksum does not match")
            self.unchecked.pop(index, None)

    def on_device(self, index: int) -> Tensor:
        if index in self.moved:
            return self.moved[index]
        self.check(index)
        tensor = self.tensors[index].to(self.device)
        if self.fits_on_device:
            self.moved[index] = tensor
        return tensor

    def read(self, path: Path) -> Operator:
        with open(path, "rb") as raw:
            start = raw.read(9)
        if len(start) == 9 and (start[8:] != b"{" or int.from_bytes(start[:8], "little") > files.LONGEST_HEADER):
            raise self.foreign()
        with self.reporting_damage():
            file = safetensors.safe_open(path, "pt")
        with file:
            description = self.read_metadata(file.metadata() or {})
            with self.reporting_damage():
                self.read_tensors(description["tensors"], file.get_tensor)
        size = sum(tensor.nbytes for tensor in self.tensors)
        self.fits_on_device = size < free_bytes(self.device) / 2
        if size <= _CHECKED_AT_ONCE:
            for index in range(len(self.tensors)):
                self.check(index)
        with self.reporting_damage():
            return from_sum(read_sum(description, self))

    def foreign(self) -> ValueError:
        return ValueError(f"{self.name} is not a funcgrad operator file. Pass one that Operator.save wrote.")

    def read_metadata(self, metadata: dict[str, str]) -> Json:
        """Check the format and the version, and return the description."""
        if metadata.get("format") != files.FORMAT:
            raise self.foreign()
        version = metadata.get("version", "")
        self.version = int(version) if version.isdecimal() and len(version) < 9 else 0
        if self.version > files.NEWEST_VERSION:
            raise ValueError(
                f"{self.name} has format version {version}, which is newer than this funcgrad reads "
                f"({files.NEWEST_VERSION}). Upgrade funcgrad."
            )
        with self.reporting_damage():
            require(self.version >= 1, "its version is not valid")
            text = metadata["description"]
            require(len(text) <= files.LONGEST, f"its description is longer than {files.LONGEST >> 20} MiB")
            require(files.is_shallow(text), f"its description is nested more than {files.DEEPEST} deep, or is not JSON")
            require(files.digest(text) == metadata["sha256"], "the checksum of its description does not match")
            return json.loads(text)

    def read_tensors(self, written: Json, get: Callable[[str], Tensor]) -> None:
        # A small file is copied, so that nothing depends on it afterwards.
        is_small = sum(read_index(size) for _, size, _ in written) <= ALWAYS_FITS // 4
        for index, (name, size, checksum) in enumerate(written):
            dtype = schema.dtype_named(name)
            tensor = get(str(index))
            if dtype.is_complex:
                # Kernels count on the alignment of a whole number, which the file does not give.
                tensor = torch.view_as_complex(tensor.clone())
            require((tensor.dtype, tensor.shape) == (dtype, (size,)), "a tensor does not match")
            self.tensors.append(tensor.clone() if is_small else tensor)
            self.unchecked[index] = read_index(checksum)
