"""The description of each kind of matrix in an operator file, written and read side by side. Reading checks it."""

from collections.abc import Hashable

from torch import Tensor

from funcgrad._curvature.batch_sum import BatchSum
from funcgrad._files.codes import read_code, write_code
from funcgrad._files.container import FileReader, FileWriter
from funcgrad._files.fields import (
    Json,
    read_constant,
    read_flag,
    read_index,
    read_real,
    read_space,
    require,
    write_space,
)
from funcgrad._linalg.basis import Basis
from funcgrad._linalg.blocks import Block, BlockDiagonal, DiagonalBlock
from funcgrad._linalg.kronecker import BiasShiftedBlock, KroneckerBlock
from funcgrad._linalg.linear_maps import LinearCombination, LinearMap
from funcgrad._linalg.scaled import Scaled
from funcgrad._linalg.systems import Inverse, SolveSettings
from funcgrad._programs.program import Code, Program

_NUMBERS_OF_BIAS_SHIFTED = ("scale", "weight_shift", "bias_shift", "exponent", "factor")


def write_matrix(matrix: LinearCombination, writer: FileWriter) -> Json:
    if matrix.space.sharded is not None:
        raise ValueError(
            "An operator of a model under fully_shard (FSDP2) cannot be saved, since no rank holds all of it."
        )
    parts = [_write_part(part, scale, writer) for scale, part in matrix.parts]
    written = {"space": write_space(matrix.space), "parts": parts}
    if len(set(matrix.shifts)) == 1:
        return {**written, "shift": matrix.shifts[0]}
    writer.needs_version(2)
    return {**written, "shift": 0.0, "shifts": list(matrix.shifts)}


def read_matrix(written: Json, reader: FileReader) -> LinearCombination:
    space = read_space(written["space"], reader.device)
    parts = tuple((read_real(part["scale"]), _read_part(part, reader)) for part in written["parts"])
    require(parts, "it has no parts")
    require(all(part.space.size == space.size for _, part in parts), "a part does not fit")
    require("shifts" not in written or reader.version >= 2, "version 1 has no shifts")
    shifts = written.get("shifts", [0.0] * len(space.likes))
    require(len(shifts) == len(space.likes), "its shifts do not match its parameters")
    return LinearCombination(space, parts, tuple(read_real(written["shift"]) + read_real(own) for own in shifts))


def _write_part(part: LinearMap, scale: float, writer: FileWriter) -> Json:
    if isinstance(part, BatchSum):
        return {"scale": scale * part.scale, **_write_batches(part, writer)}
    writer.needs_version(2)
    if isinstance(part, Inverse):
        return {"kind": "inverse", "scale": scale, **_write_inverse(part, writer)}
    if isinstance(part, BlockDiagonal):
        return {"kind": "blocks", "scale": scale, **_write_blocks(part, writer)}
    if isinstance(part, Scaled):
        raise ValueError("The result of op.scaled(d) cannot be saved. Save op and d, and scale again after loading.")
    raise ValueError(
        "An Operator made from a function cannot be saved, since a file holds no code. Save the operators that "
        "hessian_operator and its siblings return, or the tensor from to_dense()."
    )


def _read_part(written: Json, reader: FileReader) -> LinearMap:
    if "kind" not in written:
        return _read_batches(written, reader)
    require(reader.version >= 2, "version 1 has only one kind of part")
    if written["kind"] == "inverse":
        return _read_inverse(written, reader)
    require(written["kind"] == "blocks", "a part is of no known kind")
    return _read_blocks(written, reader)


def _write_batches(part: BatchSum, writer: FileWriter) -> Json:
    if part.ranks is not None:
        raise ValueError(
            "An operator over a group cannot be saved, since no rank holds all of it. Save one for each shard, "
            "made without group=, and add the loaded ones with their weights."
        )
    codes: list[Code] = []
    places: dict[int, int] = {}
    written_codes = []
    batches = []
    for piece in part.pieces:
        program = piece if isinstance(piece, Program) else piece.as_program()
        if id(program.code) not in places:
            places[id(program.code)] = len(codes)
            codes.append(program.code)
            written_codes.append(write_code(program.code))
        # A batch has no program of its own where memory is short, so that one must not stay alive.
        constants = [writer.constant(tensor, is_temporary=program is not piece) for tensor in program.ready()]
        batches.append([places[id(program.code)], constants])
    space = write_space(part.space)
    return {"name": part.name, "precision": part.precision, "space": space, "codes": written_codes, "batches": batches}


def _read_batches(written: Json, reader: FileReader) -> BatchSum:
    space = read_space(written["space"], reader.device)
    require(0 < read_real(written["precision"]) < 1, "a part's precision is out of range")
    most = max((len(constants) for _, constants in written["batches"]), default=0)
    codes = [read_code(code, len(space.likes), most, reader.device) for code in written["codes"]]
    programs = []
    for index, constants in written["batches"]:
        code = codes[read_index(index, len(codes))]
        require(len(code.given) == len(space.likes) + len(constants), "a batch has the wrong number of constants")
        programs.append(_StoredProgram(code, constants, reader, space.likes))
    return BatchSum(f"{written['name']:.40}", space, written["precision"], programs)


class _StoredProgram(Program):
    """Its constants stay in the file until a product needs them."""

    def __init__(self, code: Code, written: Json, reader: FileReader, likes: list[Tensor]) -> None:
        super().__init__(code, [read_constant(constant, reader.tensors) for constant in written], likes)
        self.reader = reader
        self.written = written
        self.needs = {index for constant in written for index in _tensors_behind(constant)}

    def memory(self) -> dict[Hashable, int]:
        return {index: self.reader.tensors[index].nbytes for index in self.needs}

    def ready(self) -> list[Tensor]:
        self.reader.require_unchanged()
        tensors = list(self.reader.tensors)
        for index in self.needs:
            tensors[index] = self.reader.on_device(index)
        if self.reader.device.type == "cpu":
            return self.constants
        return [read_constant(constant, tensors) for constant in self.written]


def _tensors_behind(constant: Json) -> list[int]:
    if isinstance(constant, dict):
        return [constant["indices"][0], constant["values"][0]]
    return [constant[0]]


def _write_inverse(part: Inverse, writer: FileWriter) -> Json:
    tol = part.settings.tol
    preconditioner = part.settings.preconditioner
    return {
        "matrix": write_matrix(part.matrix, writer),
        "tol": None if tol is None else float(tol),
        "max_iterations": int(part.settings.max_iterations),
        "preconditioner": None if preconditioner is None else write_matrix(preconditioner, writer),
    }


def _read_inverse(written: Json, reader: FileReader) -> Inverse:
    matrix = read_matrix(written["matrix"], reader)
    preconditioner = None
    if written["preconditioner"] is not None:
        preconditioner = read_matrix(written["preconditioner"], reader)
        require(preconditioner.space.size == matrix.space.size, "a preconditioner does not fit")
    tol = None if written["tol"] is None else read_real(written["tol"])
    return Inverse(matrix, SolveSettings(tol, read_index(written["max_iterations"]), preconditioner))


def _write_blocks(part: BlockDiagonal, writer: FileWriter) -> Json:
    blocks = [_write_block(block, writer) for block in part.blocks]
    return {"name": part.name, "singular": part.is_singular, "space": write_space(part.space), "blocks": blocks}


def _read_blocks(written: Json, reader: FileReader) -> BlockDiagonal:
    space = read_space(written["space"], reader.device)
    blocks = [_read_block(block, reader) for block in written["blocks"]]
    is_singular = None if written.get("singular") is None else read_flag(written["singular"])
    return BlockDiagonal(f"{written['name']:.80}", space, blocks, is_singular)


def _write_block(block: Block, writer: FileWriter) -> Json:
    if isinstance(block, DiagonalBlock):
        return {"kind": "diagonal", "parameter": block.parameter, "eigenvalues": writer.constant(block.eigenvalues)}
    if isinstance(block, BiasShiftedBlock):
        numbers = {name: getattr(block, name) for name in _NUMBERS_OF_BIAS_SHIFTED}
        return {"kind": "bias_shifted", "base": _write_block(block.base, writer), **numbers}
    assert isinstance(block, KroneckerBlock)
    return {
        "kind": "kronecker",
        "weight": block.weight,
        "bias": block.bias,
        "transposed": block.transposed,
        "outputs": [writer.constant(square) for square in block.outputs.blocks],
        "inputs": [writer.constant(square) for square in block.inputs.blocks],
        "eigenvalues": writer.constant(block.eigenvalues),
    }


def _read_block(written: Json, reader: FileReader) -> Block:
    if written["kind"] == "diagonal":
        return DiagonalBlock(read_index(written["parameter"]), _read_tensor(written["eigenvalues"], reader))
    if written["kind"] == "bias_shifted":
        numbers = {name: read_real(written[name]) for name in _NUMBERS_OF_BIAS_SHIFTED}
        return BiasShiftedBlock(_read_kronecker(written["base"], reader), **numbers)
    return _read_kronecker(written, reader)


def _read_kronecker(written: Json, reader: FileReader) -> KroneckerBlock:
    require(written["kind"] == "kronecker", "a block is of no known kind")
    return KroneckerBlock(
        weight=read_index(written["weight"]),
        bias=None if written["bias"] is None else read_index(written["bias"]),
        outputs=Basis(tuple(_read_tensor(square, reader) for square in written["outputs"])),
        inputs=Basis(tuple(_read_tensor(square, reader) for square in written["inputs"])),
        eigenvalues=_read_tensor(written["eigenvalues"], reader),
        transposed=read_flag(written["transposed"]),
    )


def _read_tensor(written: Json, reader: FileReader) -> Tensor:
    """A dense constant of a block. It is read now, since a block was all in memory when it was made."""
    index, *geometry = written
    flat = reader.copy_on_device(read_index(index, len(reader.tensors)))
    return read_constant([0, *geometry], [flat])
