"""Operators with known dense matrices, which are built here by `torch.kron` and nothing of funcgrad's."""

import torch

from funcgrad import Operator
from funcgrad._linalg.basis import Basis
from funcgrad._linalg.blocks import BlockDiagonal, DiagonalBlock
from funcgrad._linalg.kronecker import KroneckerBlock
from funcgrad._linalg.linear_maps import LinearCombination
from funcgrad._linalg.operator import from_matrix
from funcgrad._linalg.space import Space
from funcgrad._trees.tree import flatten


def with_spectrum(values, seed=0):
    noise = torch.randn(len(values), len(values), generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    basis = torch.linalg.qr(noise).Q
    matrix = (basis * values) @ basis.T
    return ((matrix + matrix.T) / 2).to(torch.get_default_dtype())


def wrap(matrix):
    return Operator(lambda V: matrix @ V, matrix[0], layout="flat")


def diagonal_product(values):
    return Operator(lambda V: values[:, None] * V, values, layout="flat")


def side(form, size):
    sizes = {"dense": [size], "blocked": [1, size - 1], "diagonal": []}[form]
    blocks = [torch.linalg.qr(torch.randn(n, n)).Q for n in sizes]
    return blocks, torch.block_diag(*blocks) if blocks else torch.eye(size)


def layer(outputs="dense", inputs="dense", bias=True, transposed=False, place=lambda tensor: tensor):
    """A norm's scale, a kernel with 3 outputs and 4 inputs, and perhaps its bias, which comes first."""
    shapes = {"bias": (3,), "norm": (2, 1), "kernel": (2, 2, 3) if transposed else (3, 2, 2)}
    places = torch.arange(5, 17)
    places = places.view(4, 3).T if transposed else places.view(3, 4)
    if bias:
        places = torch.cat([places, torch.arange(3)[:, None]], 1)
    (left, U), (right, V) = side(outputs, 3), side(inputs, places.shape[1])
    eigenvalues = torch.rand(places.shape) ** 4 + 1e-3
    diagonal = torch.rand(5) + 0.1
    matrix = torch.cat([diagonal, torch.zeros(12)]).diag()
    Q = torch.kron(U.contiguous(), V.contiguous())
    matrix[places.flatten()[:, None], places.flatten()] = Q * eigenvalues.flatten() @ Q.T

    bases = [Basis(tuple(place(block) for block in blocks)) for blocks in (left, right)]
    blocks = [
        KroneckerBlock(2, 0 if bias else None, *bases, place(eigenvalues), transposed),
        DiagonalBlock(1, place(diagonal[3:].view(2, 1))),
    ]
    if not bias:
        blocks.append(DiagonalBlock(0, place(diagonal[:3])))
    space = Space.of(*flatten({name: place(torch.zeros(shape)) for name, shape in shapes.items()}))
    return from_matrix(LinearCombination.of(BlockDiagonal("layer", space, blocks))), matrix


def damping_matrix(op, amounts):
    return torch.cat([torch.full((b.stop - b.start,), float(amounts[name])) for name, b in op.blocks.items()]).diag()


def matrix_power(matrix, p):
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values**p @ vectors.T
