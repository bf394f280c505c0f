"""From the description in a file to the parts of an operator. Every field is checked as it is read."""

from collections.abc import Hashable
from typing import Protocol

import torch
from torch import Tensor

from funcgrad._curvature.saving import Saveable
from funcgrad._linalg.basis import Basis
from funcgrad._linalg.blocks import Block, BlockDiagonal, DiagonalBlock
from funcgrad._linalg.files import Json
from funcgrad._linalg.kronecker import BiasShiftedBlock, KroneckerBlock
from funcgrad._linalg.linear_maps import LinearCombination, LinearMap
from funcgrad._linalg.systems import Inverse, SolveSettings
from funcgrad._programs import schema
from funcgrad._programs.program import Code, Program
from funcgrad._programs.schema import flag, read_index, real, require


class OpenFile(Protocol):
    """An open file."""

    version: int
    device: torch.device
    tensors: list[Tensor]
    """Flat, on the host, and perhaps not checked yet."""

    def on_device(self, index: int) -> Tensor:
        """One of the tensors, checked."""
        ...


class _StoredProgram(Program):
    """Its constants stay in the file until a product needs them."""

    def __init__(self, code: Code, written: Json, source: OpenFile, likes: list[Tensor]) -> None:
        super().__init__(code, [schema.read_constant(constant, source.tensors) for constant in written], likes)
        self.source = source
        self.written = written
        self.needs = {index for constant in written for index in _tensors_behind(constant)}

    def memory(self) -> dict[Hashable, int]:
        return {index: self.source.tensors[index].nbytes for index in self.needs}

    def ready(self) -> list[Tensor]:
        tensors = list(self.source.tensors)
        for index in self.needs:
            tensors[index] = self.source.on_device(index)
        if self.source.device.type == "cpu":
            return self.constants
        return [schema.read_constant(constant, tensors) for constant in self.written]


def _tensors_behind(constant: Json) -> list[int]:
    if isinstance(constant, dict):
        return [constant["indices"][0], constant["values"][0]]
    return [constant[0]]


def read_sum(written: Json, source: OpenFile) -> LinearCombination:
    space = schema.read_space(written["space"], source.device)
    parts = tuple((real(part["scale"]), _read_part(part, source)) for part in written["parts"])
    require(parts, "it has no parts")
    require(all(part.space.size == space.size for _, part in parts), "a part does not fit")
    shifts: tuple[float, ...] = ()
    if "shifts" in written:
        require(source.version >= 2, "version 1 has no shifts")
        shifts = tuple(real(shift) for shift in written["shifts"])
        require(len(shifts) == len(space.likes), "its shifts do not match its parameters")
    return LinearCombination(space, parts, real(written["shift"]), shifts)


def _read_part(written: Json, source: OpenFile) -> LinearMap:
    if "kind" not in written:
        return _read_programs(written, source)
    require(source.version >= 2, "version 1 has only one kind of part")
    if written["kind"] == "inverse":
        return _read_inverse(written, source)
    require(written["kind"] == "blocks", "a part is of no known kind")
    space = schema.read_space(written["space"], source.device)
    blocks = [_read_block(block, source) for block in written["blocks"]]
    is_singular = None if written.get("singular") is None else flag(written["singular"])
    return BlockDiagonal(f"{written['name']:.80}", space, blocks, is_singular)


def _read_programs(written: Json, source: OpenFile) -> Saveable:
    space = schema.read_space(written["space"], source.device)
    require(0 < real(written["precision"]) < 1, "a part's precision is out of range")
    part = Saveable(f"{written['name']:.40}", space, written["precision"])
    most = max((len(constants) for _, constants in written["batches"]), default=0)
    codes = [schema.read_code(code, len(space.likes), most, source.device) for code in written["codes"]]
    for index, constants in written["batches"]:
        code = codes[read_index(index, len(codes))]
        require(len(code.given) == len(space.likes) + len(constants), "a batch has the wrong number of constants")
        part.pieces.append(_StoredProgram(code, constants, source, space.likes))
    return part


def _read_inverse(written: Json, source: OpenFile) -> Inverse:
    matrix = read_sum(written["matrix"], source)
    preconditioner = None
    if written["preconditioner"] is not None:
        preconditioner = read_sum(written["preconditioner"], source)
        require(preconditioner.space.size == matrix.space.size, "a preconditioner does not fit")
    tol = None if written["tol"] is None else real(written["tol"])
    return Inverse(matrix, SolveSettings(tol, read_index(written["max_iterations"]), preconditioner))


def _read_block(written: Json, source: OpenFile) -> Block:
    if written["kind"] == "diagonal":
        return DiagonalBlock(read_index(written["parameter"]), _read_tensor(written["eigenvalues"], source))
    if written["kind"] == "bias_shifted":
        return BiasShiftedBlock(
            base=_read_kronecker(written["base"], source),
            scale=real(written["scale"]),
            weight_shift=real(written["weight_shift"]),
            bias_shift=real(written["bias_shift"]),
            exponent=real(written["exponent"]),
            factor=real(written["factor"]),
        )
    return _read_kronecker(written, source)


def _read_kronecker(written: Json, source: OpenFile) -> KroneckerBlock:
    require(written["kind"] == "kronecker", "a block is of no known kind")
    return KroneckerBlock(
        weight=read_index(written["weight"]),
        bias=None if written["bias"] is None else read_index(written["bias"]),
        outputs=Basis(tuple(_read_tensor(block, source) for block in written["outputs"])),
        inputs=Basis(tuple(_read_tensor(block, source) for block in written["inputs"])),
        eigenvalues=_read_tensor(written["eigenvalues"], source),
        transposed=flag(written["transposed"]),
    )


def _read_tensor(written: Json, source: OpenFile) -> Tensor:
    """A dense constant, checked and on the device now."""
    index, *geometry = written
    flat = source.on_device(read_index(index, len(source.tensors)))
    return schema.read_constant([0, *geometry], [flat])
