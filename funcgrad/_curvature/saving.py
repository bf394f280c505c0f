"""`Operator.save`: a safetensors file whose metadata describes programs."""

import hashlib
import io
import json
import os
import secrets
import shutil
import tempfile
import zlib
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from funcgrad._curvature.batch_sum import BatchSum
from funcgrad._errors import TransformError
from funcgrad._linalg.parts import LinearMap, Sum
from funcgrad._programs import schema
from funcgrad._programs.program import Code
from funcgrad._runtime.memory import ALWAYS_FITS
from funcgrad._runtime.spool import mapped, raw_bytes
from funcgrad._torch import levels, operators

FORMAT, VERSION = "funcgrad.operator", 1
LONGEST_HEADER = 100_000_000


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


class Saveable(BatchSum):
    def save(self, matrix: Sum, file: Any) -> None:
        for _, part in matrix.parts:
            if not isinstance(part, Saveable):
                LinearMap.save(part, matrix, file)
            if part.ranks is not None:
                raise ValueError(
                    "An operator over a group cannot be saved, since no rank holds all of it. Save one for each shard, "
                    "made without group=, and add the loaded ones with their weights."
                )
        check_file(file, "write")
        with levels.outside_inference_mode(), torch.no_grad(), _destination(file) as path:
            writer = _Writer()
            text = json.dumps(writer.describe(matrix), separators=(",", ":"), allow_nan=False)
            if len(text) > schema.LONGEST or 2 * len(text) + 80 * len(writer.blocks) > 2 * LONGEST_HEADER:
                raise ValueError("This operator has too many batches or steps for one file. Use fewer, larger batches.")
            metadata = {"format": FORMAT, "version": str(VERSION), "description": text, "sha256": digest(text)}
            try:
                safetensors.torch.save_file(
                    {str(i): _as_stored(t) for i, t in enumerate(writer.blocks)}, path, metadata
                )
            except safetensors.SafetensorError as error:
                raise OSError(f"Cannot write {file}: {error}. Any earlier file there is unchanged.") from None


def _as_stored(block: Tensor) -> Tensor:
    """safetensors has no complex128, so complex numbers are stored as pairs."""
    return torch.view_as_real(block) if block.is_complex() else block


def check_file(file: Any, method: str) -> None:
    if not (isinstance(file, str | os.PathLike) or hasattr(file, method)) or isinstance(file, io.TextIOBase):
        raise TypeError(f"file is a {type(file).__name__}. Pass a path, or a binary buffer such as io.BytesIO().")


@contextmanager
def _destination(file: Any) -> Iterator[str]:
    """A path to write to. Its contents reach the file only if the block ends well."""
    if not isinstance(file, str | os.PathLike):
        with tempfile.TemporaryDirectory() as folder:
            yield (path := os.path.join(folder, "operator"))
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
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


class _Writer:
    def __init__(self) -> None:
        self.blocks: list[Tensor] = []
        self.places: dict[Hashable, int] = {}

    def describe(self, matrix: Sum) -> dict[str, Any]:
        parts = [self.part(scale, part) for scale, part in matrix.parts]
        return {
            "space": schema.write_space(matrix.space),
            "shift": matrix.shift,
            "parts": parts,
            "tensors": [[schema.symbol(t.dtype), len(t), zlib.crc32(raw_bytes(t))] for t in self.blocks],
        }

    def part(self, scale: float, part: Any) -> dict[str, Any]:
        codes: dict[int, tuple[int, Code, Any]] = {}
        batches = []
        for program, is_new in part.programs():
            if id(program.code) not in codes:
                codes[id(program.code)] = len(codes), program.code, schema.write_code(program.code)
            first = len(self.blocks)
            batches.append([codes[id(program.code)][0], list(map(self.constant, program.ready()))])
            if is_new and self.blocks[first:]:
                # It was not kept because memory is short.
                self.blocks[first:] = mapped(self.blocks[first:])
        return {
            "name": part.name,
            "scale": scale * part.scale,
            "precision": part.precision,
            "space": schema.write_space(part.space),
            "codes": [written for _, _, written in codes.values()],
            "batches": batches,
        }

    def constant(self, tensor: Tensor) -> Any:
        if tensor.layout != torch.strided:
            sparse = tensor.to_sparse_coo().coalesce()
            parts = {"indices": self.constant(sparse.indices()), "values": self.constant(sparse.values())}
            return {**parts, "shape": list(tensor.shape)}
        if not operators.is_dense(tensor):
            raise TransformError(f"This operator cannot be saved, since it holds a {type(tensor).__name__}.")
        # Only the part of a storage that the tensor spans: a loaded file is one storage.
        span = tensor.numel() and 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
        key = operators.memory_of(tensor), tensor.dtype, tensor.storage_offset(), span
        if key not in self.places:
            self.places[key] = len(self.blocks)
            block = tensor.as_strided((span,), (1,)).cpu()
            overlaps = self.places.setdefault(key[0], len(self.blocks)) != len(self.blocks)
            self.blocks.append(
                mapped([block])[0] if overlaps and block.nbytes > ALWAYS_FITS else block.clone() if overlaps else block
            )
        return [self.places[key], 0, list(tensor.shape), list(tensor.stride())]
