"""`load`: read and check a saved operator, whose tensors stay in the file until they are needed."""

import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from funcgrad._curvature.saving import FORMAT, LONGEST_HEADER, VERSION, Saveable, check_file, digest
from funcgrad._linalg.operator import Operator, from_sum
from funcgrad._linalg.parts import Sum
from funcgrad._programs import schema
from funcgrad._programs.program import Code, Program
from funcgrad._programs.schema import real, require, whole
from funcgrad._runtime.memory import ALWAYS_FITS, free_bytes
from funcgrad._runtime.spool import raw_bytes
from funcgrad._torch import levels

_CHECKED_AT_ONCE = 256 << 20


class _Stored(Program):
    """Its constants stay in the file until a product needs them."""

    def __init__(self, code: Code, written: Any, reader: "_Reader", likes: list[Tensor]) -> None:
        self.reader, self.written = reader, written
        super().__init__(code, [schema.read_constant(w, reader.blocks) for w in written], likes)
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
        return [schema.read_constant(w, blocks) for w in self.written]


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
        if len(start) == 9 and (start[8:] != b"{" or int.from_bytes(start[:8], "little") > LONGEST_HEADER):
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
            schema.check_size(text := metadata["description"])
            require(digest(text) == metadata["sha256"], "the checksum of its description does not match")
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
            if schema.dtype_named(dtype).is_complex:
                # Kernels count on the alignment of a whole number, which the file does not give.
                block = torch.view_as_complex(block.clone())
            require((block.dtype, block.shape) == (schema.dtype_named(dtype), (size,)), "a tensor does not match")
            self.blocks.append(block.clone() if is_small else block)
            self.unchecked[index] = checksum

    def read_sum(self, written: Any) -> Sum:
        space, parts = schema.read_space(written["space"], self.device), []
        for entry in written["parts"]:
            own = schema.read_space(entry["space"], self.device)
            require(own.size == space.size and 0 < real(entry["precision"]) < 1, "a part does not fit")
            part = Saveable(f"{entry['name']:.40}", own, entry["precision"])
            codes = [schema.read_code(code, len(own.likes), self.device) for code in entry["codes"]]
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

    >>> import io, funcgrad
    >>> buffer = io.BytesIO()
    >>> funcgrad.hessian_operator(lambda x: (x**3).sum(), torch.tensor([1.0, 2.0])).save(buffer)
    >>> load(io.BytesIO(buffer.getvalue())) @ torch.ones(2)
    tensor([ 6., 12.])
    """
    check_file(file, "read")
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
