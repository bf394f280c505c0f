"""`load`, and the work of `Operator.save`. docs/file-format.md states the format."""

import io
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO

import torch

from funcgrad._files.container import File, FileReader, FileWriter
from funcgrad._files.matrices import read_matrix, write_matrix
from funcgrad._linalg.linear_maps import LinearCombination
from funcgrad._linalg.operator import Operator, from_matrix
from funcgrad._torch import levels


def load(file: File, *, device: torch.device | str | int | None = None) -> Operator:
    """The operator that `Operator.save` wrote. It needs neither the model nor the data.

    Args:
        file: A path or a binary buffer. A large file at a path is mapped and read on demand, and a product raises if
            it has been written to since. A buffer is read into memory.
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
    _check_file(file, "read")
    where = torch.empty(0, device="cpu" if device is None else device).device
    with levels.outside_inference_mode(), torch.device("cpu"):
        reader = FileReader(file, where)
        with reader.reporting_damage():
            return from_matrix(read_matrix(reader.description, reader))


def save(matrix: LinearCombination, file: File) -> None:
    _check_file(file, "write")
    destination = _replacing(Path(file)) if isinstance(file, str | os.PathLike) else nullcontext(file)
    with levels.outside_inference_mode(), torch.no_grad(), destination as stream:
        writer = FileWriter()
        writer.write(write_matrix(matrix, writer), stream)


def _check_file(file: object, method: str) -> None:
    if not (isinstance(file, str | os.PathLike) or hasattr(file, method)) or isinstance(file, io.TextIOBase):
        raise TypeError(f"file is a {type(file).__name__}. Pass a path, or a binary buffer such as io.BytesIO().")


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """A draft beside the path, which takes its place and its permissions only if the block ends well."""
    target = path.expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder {target.parent} does not exist. Make it first.")
    if target.exists() and not target.is_file():
        raise OSError(f"{target} is a folder or a device. Pass the path of a file.")
    draft = target.with_name(f".{secrets.token_hex(8)}.funcgrad")
    try:
        with draft.open("xb") as stream:
            if target.exists():
                shutil.copymode(target, draft)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        try:
            draft.replace(target)
        except PermissionError as error:
            raise PermissionError(
                f"Cannot replace {target}, which is unchanged ({error.strerror}). On Windows a file stays locked while "
                f"a large operator that was loaded from it is alive. Save under another name."
            ) from None
    finally:
        if draft.exists():
            # Windows does not remove a read-only file.
            draft.chmod(0o600)
            draft.unlink()
