"""Every solver, where squares leave the range of the dtype, and where products are rounded to TF32."""

import math

import pytest
import torch

import funcgrad
from funcgrad import Operator, logdet
from funcgrad._linalg import estimates, multiplier, vectors
from tests.linalg.matrices import diagonal_product, with_spectrum, wrap
from tests.references import assert_close

SIZE = 130


def seeded():
    return torch.Generator().manual_seed(0)


def results(matrix, scale):
    """Each is brought back to the scale of the matrix."""
    op, b = wrap(matrix * scale), torch.linspace(-1, 2, SIZE, dtype=matrix.dtype)
    indefinite = op.damped(-1.5 * scale)
    top = funcgrad.eigenpairs(op, 2, generator=seeded())
    trace = funcgrad.trace(op, products=16, generator=seeded())
    diagonal = funcgrad.diagonal(op, products=16, tol=0.1, generator=seeded())
    determinant = logdet(op, probes=3, generator=seeded())
    assert (top.residuals > 0).all()
    found = {
        "eigenvalues": top.values / scale,
        "nodes": funcgrad.spectral_density(op, steps=6, probes=2, generator=seeded()).nodes / scale,
        "trace": trace.value / scale,
        "trace's error": trace.stderr / scale,
        "diagonal": diagonal.value / scale,
        "diagonal's error": diagonal.stderr / scale,
        "logdet": determinant.value.double() - SIZE * math.log(scale),
        "solve": funcgrad.solve(op, b).x * scale,
        "scaled b": funcgrad.solve(wrap(matrix), b * scale).x / scale,
        "preconditioned": funcgrad.solve(op, b * scale, preconditioner=matrix.diag() * scale, start=b).x,
        "indefinite": funcgrad.solve(indefinite, b, preconditioner=op).x * scale,
    }
    return {name: value.double() for name, value in found.items()}


@pytest.mark.parametrize("has_float64", [True, False])
@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.float32, 1e-32), (torch.float32, 1e32), (torch.float64, 1e-200), (torch.float64, 1e200)]
)
def test_results_scale_with_the_matrix(dtype, scale, has_float64, monkeypatch):
    if not has_float64:
        for module in (vectors, multiplier, estimates):
            monkeypatch.setattr(module, "widest_float", lambda device: dtype)
    matrix = with_spectrum(torch.cat([torch.linspace(0.5, 1, SIZE - 30), torch.linspace(2, 4, 30)])).to(dtype)
    assert_close(results(matrix, scale), results(matrix, 1.0), 1e-3)


@pytest.mark.float32
def test_each_entry_of_a_diagonal_has_its_own_standard_error():
    block = with_spectrum(torch.rand(100))
    matrix = torch.block_diag(block * 1e25, block * 1e-25)
    estimate = funcgrad.diagonal(wrap(matrix), products=64)
    scores = (estimate.value - matrix.diag()) / estimate.stderr
    assert scores.isfinite().all() and 0.7 < scores[100:].std() < 1.4


@pytest.mark.float32
def test_right_hand_sides_at_the_ends_of_the_range():
    b = torch.ones(100, 1) * torch.tensor([3e38, 1e-41])
    x = funcgrad.solve(diagonal_product(torch.full((100,), 2.0)), b).x
    assert_close(x.double() / b, torch.full((100, 2), 0.5, dtype=torch.float64), 1e-3)
    with pytest.raises(FloatingPointError, match="too large"):
        funcgrad.solve(diagonal_product(torch.full((100,), 1e-3)), b)


@pytest.mark.float32
def test_default_tolerances_allow_for_tf32_only_where_it_is_on(monkeypatch):
    def to_tf32(t):
        return ((t.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)

    matrix = to_tf32(with_spectrum(torch.cat([torch.rand(299) + 0.1, torch.tensor([2.0])])))
    op, b = Operator(lambda v: matrix @ to_tf32(v), 300), torch.randn(300)
    for call in (lambda: funcgrad.solve(op, b), lambda: funcgrad.eigenpairs(op)):
        with pytest.raises(funcgrad.ConvergenceError):
            call()
    monkeypatch.setattr(multiplier, "rounding", lambda dtype, device: 2.0**-11)
    assert funcgrad.solve(op, b).residual < 1e-3
    assert funcgrad.solve(wrap(matrix), b).residual < 1e-4
    assert funcgrad.eigenpairs(op).values.item() == pytest.approx(2, rel=1e-3)
