"""Copies of tensors that outlast their originals: in memory up to a limit, and beyond it in an encrypted file.

What is stored is handed back as a function without arguments, which gives the value whenever it is called.
"""

import functools
import os
import secrets
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import IO, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from funcgrad._runtime.unwatched import Unwatched
from funcgrad._torch.operators import is_dense
from funcgrad._trees import tree

T = TypeVar("T")

_PIECE_BYTES = 1 << 20
_AES_BLOCK_BYTES = 16


def byte_pieces(tensor: Tensor) -> Iterator[bytes]:
    """The values in row-major order."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    raw: NDArray[np.uint8] = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
    for start in range(0, len(raw), _PIECE_BYTES):
        yield raw[start : start + _PIECE_BYTES].tobytes()


class Spool:
    """Keeps the first `in_memory` bytes of CPU tensors in memory. Tensors on an accelerator stay there."""

    def __init__(self, in_memory: float) -> None:
        self.room = in_memory
        self.file = EncryptedFile()

    def keep(self, value: T) -> Callable[[], T]:
        """Take a copy of a tree of tensors, without their graphs."""
        return _stored(value, self._keep_tensor)

    def _keep_tensor(self, tensor: Tensor) -> Callable[[], Tensor]:
        if tensor.is_cpu and is_dense(tensor):
            if tensor.nbytes > self.room:
                return self.file.write(tensor)
            self.room -= tensor.nbytes
        return _constant(tensor.detach().clone().requires_grad_(tensor.requires_grad))


class EncryptedFile(Unwatched):
    """A temporary file for private data. It is opened at the first write.

    The system removes the file when the process ends, however it ends, but its blocks stay on the disk. So each tensor
    is encrypted with a key of its own, which exists only in the function that reads it.
    """

    def __init__(self) -> None:
        self._unused: dict[int, list[int]] = defaultdict(list)
        """For each size, the offsets of tensors that can no longer be read. Later ones take their places."""

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def write(self, value: T) -> Callable[[], T]:
        """Store a tree of tensors. They come back without their graphs, on their devices and in their memory format."""
        return _stored(value, self._write_tensor)

    def _write_tensor(self, tensor: Tensor) -> Callable[[], Tensor]:
        if not (is_dense(tensor) and tensor.numel()):
            return _constant(tensor)
        # Most programs never get here, and need not wait for this import.
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        # The key serves only once, so the counter can start from zero.
        cipher = Cipher(algorithms.AES(secrets.token_bytes(32)), modes.CTR(bytes(_AES_BLOCK_BYTES)))
        # A clone has no gaps, and keeps the order of the axes in memory, which dropout's masks depend on.
        dense = tensor.detach() if tensor.is_contiguous() else tensor.detach().clone()
        size, shape, stride = dense.nbytes, dense.shape, dense.stride()
        dtype, device, requires_grad = tensor.dtype, tensor.device, tensor.requires_grad
        unused = self._unused[size]
        offset = self._file.seek(unused.pop()) if unused else self._file.seek(0, os.SEEK_END)
        encryptor = cipher.encryptor()
        for piece in byte_pieces(dense.as_strided((dense.numel(),), (1,))):
            self._file.write(encryptor.update(piece))
        self._file.flush()

        def read() -> Tensor:
            # A map does not depend on the file's position, which threads and forked processes share.
            encrypted = np.memmap(self._file, np.uint8, "r", offset, (size,))
            raw = np.empty(size + _AES_BLOCK_BYTES, np.uint8)
            cipher.decryptor().update_into(encrypted.data, raw.data)
            values = torch.from_numpy(raw[:size]).view(dtype).as_strided(shape, stride)
            return values.to(device).requires_grad_(requires_grad)

        weakref.finalize(read, unused.append, offset)
        return read


def _constant(value: T) -> Callable[[], T]:
    return lambda: value


def _stored(value: T, store: Callable[[Tensor], Callable[[], Tensor]]) -> Callable[[], T]:
    leaves, spec = tree.flatten(value)
    readers = [store(leaf) if isinstance(leaf, Tensor) else _constant(leaf) for leaf in leaves]
    return lambda: spec.unflatten([read() for read in readers])  # type: ignore[return-value]
