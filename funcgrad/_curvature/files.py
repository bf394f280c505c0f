"""`Operator.save` and `load`: a safetensors file whose metadata describes programs."""

import hashlib
import io
import json
import os
import secrets
import shutil
import tempfile
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from funcgrad._curvature import description
from funcgrad._curvature.description import real, require, whole
from funcgrad._curvature.linearised import Pieces
from funcgrad._curvature.program import Code, Program
from funcgrad._errors import TransformError
from funcgrad._linalg.operator import Operator, from_sum
from funcgrad._linalg.parts import Part, Sum
from funcgrad._torch import levels, operators
from funcgrad._trees.memory import ALWAYS_FITS, free_bytes
from funcgrad._trees.spool import mapped, raw_bytes

FORMAT, VERSION = "funcgrad.operator", 1
_CHECKED_AT_ONCE = 256 << 20
_LONGEST_HEADER = 100_000_000


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


class Saveable(Pieces):
    def save(self, matrix: Sum, file: Any) -> None:
        for _, part in matrix.parts:
            if not isinstance(part, Saveable):
                Part.save(part, matrix, file)
            if part.ranks is not None:
                raise ValueError(
                    "An operator over a group cannot be saved, since no rank holds all of it. Save one for each shard, "
                    "made without group=, and add the loaded ones with their weights."
                )
        _check_file(file, "write")
        with levels.outside_inference_mode(), torch.no_grad(), _destination(file) as path:
            writer = _Writer()
            text = json.dumps(writer.describe(matrix), separators=(",", ":"), allow_nan=False)
            if len(text) > description.LONGEST or 2 * len(text) + 80 * len(writer.blocks) > 2 * _LONGEST_HEADER:
                raise ValueError("This operator has too many batches or steps for one file. Use fewer, larger batches.")
            metadata = {"format": FORMAT, "version": str(VERSION), "description": text, "sha256": _digest(text)}
            try:
                safetensors.torch.save_file(
                    {str(i): _as_stored(t) for i, t in enumerate(writer.blocks)}, path, metadata
                )
            except safetensors.SafetensorError as error:
                raise OSError(f"Cannot write {file}: {error}. Any earlier file there is unchanged.") from None


def _as_stored(block: Tensor) -> Tensor:
    """safetensors has no complex128, so complex numbers are stored as pairs."""
    return torch.view_as_real(block) if block.is_complex() else block


def _check_file(file: Any, method: str) -> None:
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
            "space": description.write_space(matrix.space),
            "shift": matrix.shift,
            "parts": parts,
            "tensors": [[description.symbol(t.dtype), len(t), zlib.crc32(raw_bytes(t))] for t in self.blocks],
        }

    def part(self, scale: float, part: Any) -> dict[str, Any]:
        codes: dict[int, tuple[int, Code, Any]] = {}
        batches = []
        for program, is_new in part.programs():
            if id(program.code) not in codes:
                codes[id(program.code)] = len(codes), program.code, description.write_code(program.code)
            first = len(self.blocks)
            batches.append([codes[id(program.code)][0], list(map(self.constant, program.ready()))])
            if is_new and self.blocks[first:]:
                # It was not kept because memory is short.
                self.blocks[first:] = mapped(self.blocks[first:])
        return {
            "name": part.name,
            "scale": scale * part.scale,
            "precision": part.precision,
            "space": description.write_space(part.space),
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


class _Stored(Program):
    """Its constants stay in the file until a product needs them."""

    def __init__(self, code: Code, written: Any, reader: "_Reader", likes: list[Tensor]) -> None:
        self.reader, self.written = reader, written
        super().__init__(code, [description.read_constant(w, reader.blocks) for w in written], likes)
        flat = [part for w in written for part in ((w["indices"], w["values"]) if isinstance(w, dict) else (w,))]
        self.needs = {index for index, *_ in flat}

    def memory(self) -> dict[Any, int]:
        return {index: self.reader.blocks[index].nbytes for index in self.needs}

    def ready(self) -> list[Tensor]:
        if self.reader.device.type == "cpu":
            for index in self.needs:
                self.reader.check(index)
            return self.constants
        blocks: Any = [self.reader.on_device(i) if i in self.needs else None for i in range(len(self.reader.blocks))]
        return [description.read_constant(w, blocks) for w in self.written]


class _Reader:
    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, device
        self.blocks: list[Tensor] = []
        self.unchecked: dict[int, int] = {}
        self.moved: dict[int, Tensor] = {}

    @contextmanager
    def faults(self) -> Iterator[None]:
        kinds = (
            safetensors.SafetensorError,
            ValueError,
            TypeError,
            LookupError,
            AttributeError,
            RuntimeError,
            OverflowError,
        )
        try:
            yield
        except kinds as error:
            raise ValueError(
                f"{self.name} is damaged: it has been truncated or altered ({error!s:.200}). Save or copy it again."
            ) from None

    def check(self, index: int) -> None:
        if index in self.unchecked:
            with self.faults():
                require(zlib.crc32(raw_bytes(self.blocks[index])) == self.unchecked[index], "a checksum does not match")
            self.unchecked.pop(index, None)

    def on_device(self, index: int) -> Tensor:
        self.check(index)
        block = self.moved[index] if index in self.moved else self.blocks[index].to(self.device)
        if self.stays:
            self.moved[index] = block
        return block

    def read(self, path: Any) -> Operator:
        with open(path, "rb") as raw:
            start = raw.read(9)
        foreign = ValueError(f"{self.name} is not a funcgrad operator file. Pass one that Operator.save wrote.")
        if len(start) == 9 and (start[8:] != b"{" or int.from_bytes(start[:8], "little") > _LONGEST_HEADER):
            raise foreign
        with self.faults():
            file = safetensors.safe_open(path, "pt")
            metadata = file.metadata() or {}
        if metadata.get("format") != FORMAT:
            raise foreign
        if (version := metadata.get("version", "")).isdecimal() and len(version) < 9 and int(version) > VERSION:
            raise ValueError(
                f"{self.name} has format version {version}, which is newer than this funcgrad reads ({VERSION}). "
                f"Upgrade funcgrad."
            )
        with self.faults():
            require(version == str(VERSION), "its version is not valid")
            description.check_size(text := metadata["description"])
            require(_digest(text) == metadata["sha256"], "the checksum of its description does not match")
            written = json.loads(text)
            self.read_blocks(written["tensors"], file.get_tensor)
            matrix = self.read_sum(written)
        size = sum(block.nbytes for block in self.blocks)
        self.stays = size < free_bytes(self.device) / 2
        for index in list(self.unchecked) if size <= _CHECKED_AT_ONCE else ():
            self.check(index)
        return from_sum(matrix)

    def read_blocks(self, written: Any, get: Callable[[str], Tensor]) -> None:
        # A small file is copied, so that nothing depends on it afterwards.
        is_small = sum(whole(size) for _, size, _ in written) <= ALWAYS_FITS // 4
        for index, (dtype, size, checksum) in enumerate(written):
            block = get(str(index))
            if description.dtype_named(dtype).is_complex:
                # Kernels count on the alignment of a whole number, which the file does not give.
                block = torch.view_as_complex(block.clone())
            require((block.dtype, block.shape) == (description.dtype_named(dtype), (size,)), "a tensor does not match")
            self.blocks.append(block.clone() if is_small else block)
            self.unchecked[index] = checksum

    def read_sum(self, written: Any) -> Sum:
        space, parts = description.read_space(written["space"], self.device), []
        for entry in written["parts"]:
            own = description.read_space(entry["space"], self.device)
            require(own.size == space.size and 0 < real(entry["precision"]) < 1, "a part does not fit")
            part = Saveable(f"{entry['name']:.40}", own, entry["precision"])
            codes = [description.read_code(code, len(own.likes), self.device) for code in entry["codes"]]
            for index, constants in entry["batches"]:
                code = codes[whole(index, len(codes))]
                require(code.given == len(own.likes) + len(constants), "a batch has the wrong number of constants")
                part.pieces.append(_Stored(code, constants, self, own.likes))
            parts.append((real(entry["scale"]), part))
        require(parts, "it has no parts")
        return Sum(space, tuple(parts), real(written["shift"]))


def load(file: Any, *, device: Any = None) -> Operator:
    """The operator that `Operator.save` wrote to a path or a binary buffer. It needs neither the model nor the data.

    A large file is mapped and read on demand, so it must stay in place. `device` defaults to the CPU. A file that is
    damaged, foreign or from a newer funcgrad raises `ValueError`.

    >>> import funcgrad
    >>> buffer = io.BytesIO()
    >>> funcgrad.hessian_operator(lambda x: (x**3).sum(), torch.tensor([1.0, 2.0])).save(buffer)
    >>> load(io.BytesIO(buffer.getvalue())) @ torch.ones(2)
    tensor([ 6., 12.])
    """
    _check_file(file, "read")
    where = torch.empty(0, device="cpu" if device is None else device).device
    with levels.outside_inference_mode(), torch.device("cpu"):
        if isinstance(file, str | os.PathLike):
            return _Reader(os.fspath(file), where).read(Path(file).expanduser())
        with tempfile.NamedTemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            if not copy.tell():
                raise ValueError("The buffer is empty from its position on. After saving to it, call buffer.seek(0).")
            copy.flush()
            return _Reader("The buffer", where).read(copy.name)
