"""The solvers, against torch.linalg and SciPy."""

import numpy as np
import pytest
import scipy.sparse.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st

import funcgrad
from funcgrad import ConvergenceError, Operator
from tests.linalg.matrices import with_spectrum, wrap
from tests.references import assert_close


def extreme(values, k, which):
    return values[{"largest": -values, "smallest": values, "magnitude": -values.abs()}[which].argsort()[:k]]


SPECTRA = {
    "spread": lambda n: torch.linspace(-3, 2.1, n) ** 3,
    "decaying": lambda n: 1 / torch.arange(1.0, n + 1),
    "repeated": lambda n: torch.cat([torch.tensor([9.0] * 5 + [7.0] * 3 + [-8.0] * 4), torch.linspace(-1, 1, n - 12)]),
    "low rank": lambda n: torch.cat([torch.tensor([5.0, 5, 5, -2]), torch.zeros(n - 4)]),
    "identity": torch.ones,
    "zero": torch.zeros,
    "tiny": lambda n: torch.linspace(-1, 2, n) ** 3 * 1e-12,
}


@given(
    spectrum=st.sampled_from(list(SPECTRA)),
    n=st.sampled_from([14, 101, 160]),
    k=st.integers(1, 10),
    which=st.sampled_from(["largest", "smallest", "magnitude"]),
    seed=st.integers(0, 99),
)
def test_eigenpairs(spectrum, n, k, which, seed):
    values = SPECTRA[spectrum](n)
    matrix, scale = with_spectrum(values, seed), values.abs().max()
    found = funcgrad.eigenpairs(wrap(matrix), k, which=which, generator=torch.Generator().manual_seed(seed))
    assert (found.values - extreme(values, k, which)).abs().max() <= 1e-8 * scale
    assert_close(found.vectors.T @ found.vectors, torch.eye(k))
    true = (matrix @ found.vectors - found.vectors * found.values).norm(dim=0)
    assert (true - found.residuals).abs().max() <= 1e-12 * scale and true.max() <= 2e-9 * scale


@pytest.mark.float32
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_eigenpairs_in_float32(spectrum):
    values = SPECTRA[spectrum](400)
    found = funcgrad.eigenpairs(wrap(with_spectrum(values)), 7)
    assert (found.values - extreme(values, 7, "largest")).abs().max() <= 1e-4 * values.abs().max()


def test_eigenpairs_agree_with_scipy_in_a_small_basis():
    op = wrap(with_spectrum(SPECTRA["spread"](300)))
    theirs = scipy.sparse.linalg.eigsh(op.to_scipy(), 4, which="LA", return_eigenvectors=False)
    assert_close(funcgrad.eigenpairs(op, 4, basis_size=10).values, torch.tensor(np.sort(theirs)).flip(0))


def test_a_warm_start_saves_products_and_follows_a_crossing():
    values = torch.cat([torch.tensor([1.2]), torch.rand(200_000)])
    first = funcgrad.eigenpairs(Operator(lambda v: values * v, values), tol=1e-5)
    values[0] = 1.21
    again = funcgrad.eigenpairs(Operator(lambda v: values * v, values), tol=1e-5, start=first)
    assert again.products < 0.7 * first.products and again.values.item() == pytest.approx(1.21)
    values[1] = 1.3
    assert funcgrad.eigenpairs(Operator(lambda v: values * v, values), start=again).values.item() == pytest.approx(1.3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize(("which", "sign"), [("largest", 1), ("smallest", -1), ("magnitude", 1), ("magnitude", -1)])
def test_a_warm_start_finds_an_eigenvalue_that_it_knows_nothing_of(which, sign, k, dtype):
    values = torch.linspace(0, 0.1, 20_000, dtype=dtype)
    values[:3] = torch.tensor([7, 6, 5]) * (-1 if which == "smallest" else 1)
    previous = funcgrad.eigenpairs(Operator(lambda v: values * v, values), k, which=which)
    values[9] = sign * (previous.values[-1].abs() + 0.01)
    found = funcgrad.eigenpairs(Operator(lambda v: values * v, values), k, which=which, start=previous)
    assert_close(found.values, torch.cat([values[: k - 1], values[9:10]]), 1e-4)


def test_a_warm_start_in_a_null_space():
    values = torch.cat([torch.zeros(100), 1 + torch.rand(400)])
    op = Operator(lambda v: values * v, values)
    assert funcgrad.eigenpairs(op, which="smallest", start=torch.eye(500)[0]).values.item() == 0
    assert_close(funcgrad.eigenpairs(op, start=torch.eye(500)[0]).values, values.max()[None], 1e-7)


def test_a_missed_tolerance_carries_the_best_result():
    matrix = with_spectrum(torch.linspace(1e-6, 1, 300))
    with pytest.raises(ConvergenceError, match="max_products") as caught:
        funcgrad.eigenpairs(wrap(matrix), 2, max_products=30)
    best = caught.value.result
    assert_close(best.residuals, (matrix @ best.vectors - best.vectors * best.values).norm(dim=0), 1e-6)
    with pytest.raises(ConvergenceError, match="max_iterations") as caught:
        funcgrad.solve(wrap(matrix), b := matrix @ torch.randn(300), max_iterations=5)
    assert_close(caught.value.result.residual, (matrix @ caught.value.result.x - b).norm() / b.norm())
    with pytest.raises(ConvergenceError, match="standard error") as caught:
        funcgrad.trace(wrap(matrix), tol=1e-9, max_products=40)
    assert caught.value.result.products == 40


@pytest.mark.parametrize("spectrum", SPECTRA)
def test_density_has_the_moments_of_the_spectrum(spectrum):
    values = SPECTRA[spectrum](3000)
    density = funcgrad.spectral_density(Operator(lambda v: values * v, values), steps=20, probes=3)
    # Sign probes see a diagonal matrix without noise, and Gauss quadrature is exact for low powers.
    for power in range(8):
        scale = values.abs().pow(power).mean()
        assert (density.weights @ density.nodes**power - values.pow(power).mean()).abs() <= 1e-9 * scale
    reach = float(values.abs().max()) or 1.0
    grid = torch.linspace(-2 * reach, 2 * reach, 100_001)
    assert torch.trapezoid(density(grid), grid).item() == pytest.approx(1)


def test_density_of_a_dense_matrix():
    values = torch.cat([torch.randn(500) * 0.1 - 1, torch.randn(200) * 0.1 + 2])
    density = funcgrad.spectral_density(wrap(with_spectrum(values)), steps=30, probes=20)
    assert density.weights[density.nodes > 0.5].sum().item() == pytest.approx(2 / 7, abs=0.02)


@pytest.mark.parametrize("spectrum", ["spread", "decaying", "repeated"])
@pytest.mark.parametrize("solver", [funcgrad.trace, funcgrad.diagonal])
def test_standard_errors_are_honest(solver, spectrum):
    matrix = with_spectrum(SPECTRA[spectrum](200))
    runs = [solver(wrap(matrix), products=64) for _ in range(100)]
    scores = torch.stack([(run.value - getattr(torch, solver.__name__)(matrix)) / run.stderr for run in runs])
    assert abs(scores.mean()) < 0.3 and 0.8 < scores.std() < 1.25


def test_deflation_cuts_the_variance_and_is_dropped_where_it_does_not():
    matrix = with_spectrum(1 / torch.arange(1.0, 501) ** 2)
    plain = (2 * (matrix.square().sum() - matrix.diag().square().sum()) / 128).sqrt()
    assert funcgrad.trace(wrap(matrix)).stderr < plain / 20
    assert_close(funcgrad.diagonal(wrap(matrix.diag().diag())).value, matrix.diag())
    estimate = funcgrad.trace(wrap(matrix), products=8, tol=0.01)
    assert estimate.products > 8 and estimate.stderr <= 0.01 * estimate.value


@given(
    n=st.sampled_from([1, 2, 9, 120]),
    negative=st.sampled_from([0, 0.1, 0.5, 1]),
    columns=st.sampled_from([(), (3,)]),
    preconditioner=st.sampled_from([None, "diagonal", "operator"]),
    warm=st.booleans(),
    seed=st.integers(0, 99),
)
def test_solve(n, negative, columns, preconditioner, warm, seed):
    torch.manual_seed(seed)
    matrix, b = with_spectrum((torch.rand(n) + 0.05) * (1 - 2 * (torch.rand(n) < negative))), torch.randn(n, *columns)
    if columns:
        b[:, 1], b[:, 2] = 0, b[:, 2] * 1e-20
    given = {"diagonal": torch.rand(n) + 1, "operator": wrap(with_spectrum(torch.rand(n) + 1, 1))}.get(preconditioner)
    found = funcgrad.solve(wrap(matrix), b, preconditioner=given, start=b if warm else None)
    expected = torch.linalg.solve(matrix, b)
    assert ((found.x - expected).norm(dim=0) <= 1e-8 * expected.norm(dim=0)).all()
    assert found.residual.shape == columns and found.residual.max() <= 1e-10


def test_solve_where_conjugate_gradients_break_down_or_there_is_no_solution():
    assert_close(funcgrad.solve(wrap(torch.tensor([[0.0, 1], [1, 0]])), torch.tensor([1.0, 0])).x, torch.eye(2)[1])
    matrix, b = with_spectrum(torch.cat([torch.rand(30) + 1, torch.zeros(10)])), torch.randn(40)
    with pytest.raises(ConvergenceError, match="singular") as caught:
        funcgrad.solve(wrap(matrix), b)
    least_squares = (matrix @ torch.linalg.pinv(matrix, rtol=1e-8) @ b - b).norm() / b.norm()
    assert_close(caught.value.result.residual, least_squares, 1e-6)
    assert caught.value.result.iterations < 200
    assert funcgrad.solve(wrap(matrix), matrix @ torch.randn(40)).residual < 1e-10


def test_a_preconditioner_saves_iterations():
    scales = torch.logspace(0, 2, 100)
    matrix = scales[:, None] * with_spectrum(torch.rand(100) + 1) * scales
    plain, helped = (funcgrad.solve(wrap(matrix), scales, preconditioner=given) for given in (None, matrix.diag()))
    assert helped.iterations < plain.iterations / 5


SOLVERS = {
    "eigenpairs": lambda op, **options: funcgrad.eigenpairs(op, 2, **options).values,
    "density": lambda op, **options: funcgrad.spectral_density(op, steps=8, probes=2, **options).nodes,
    "trace": lambda op, **options: funcgrad.trace(op, products=16, **options).value,
    "diagonal": lambda op, **options: funcgrad.diagonal(op, products=16, **options).value,
    "solve": lambda op, generator=None, **options: funcgrad.solve(op, torch.ones(150), **options).x,
}


@pytest.mark.parametrize("name", SOLVERS)
def test_solvers_repeat_and_report_faults(name, capsys):
    run, op = SOLVERS[name], wrap(with_spectrum(torch.rand(150) + 1))
    state = torch.get_rng_state()
    first = run(op, generator=torch.Generator().manual_seed(1), progress=True)
    with torch.inference_mode():
        assert torch.equal(first, run(op, generator=torch.Generator().manual_seed(1)))
    assert torch.equal(state, torch.get_rng_state()) and "product" in capsys.readouterr().err
    with pytest.raises(FloatingPointError, match="NaN or infinite in 'w'"):
        run(Operator(lambda v: {"b": v["b"], "w": v["w"] / 0}, {"b": torch.ones(50), "w": torch.ones(100)}))
    with pytest.raises(TypeError, match="Pass an Operator"):
        run(torch.eye(150))
    with pytest.raises((ValueError, ConvergenceError), match=r"not one symmetric|solve reached"):
        run(wrap(torch.randn(150, 150)))


def test_half_precision_keeps_a_float32_basis():
    values = torch.cat([torch.tensor([4.0, 3.0]), torch.rand(500)]).bfloat16()
    found = funcgrad.eigenpairs(Operator(lambda v: values * v, values), 2)
    assert found.vectors.dtype == torch.float32 and found.values.tolist() == pytest.approx([4, 3], rel=0.01)
