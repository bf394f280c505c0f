import pytest
import torch

from funcgrad import ConvergenceError, logdet
from funcgrad._linalg import logdet as quadrature
from funcgrad._linalg import multiplier
from tests.linalg.matrices import diagonal_product, with_spectrum, wrap
from tests.references import assert_close


@pytest.fixture
def never_dense(monkeypatch):
    monkeypatch.setattr(quadrature, "_DENSE_UP_TO", 0)


def test_a_small_matrix_is_exact():
    matrix = with_spectrum(torch.logspace(-6, 3, 50))
    estimate = logdet(wrap(matrix))
    assert_close(estimate.value, matrix.logdet(), 1e-7)
    assert estimate.stderr == 0


@pytest.mark.parametrize(
    "values",
    [torch.logspace(-2, 1, 150), torch.cat([torch.logspace(-1, 3, 15), torch.full((135,), 1e-3)])],
    ids=["spread", "low rank, damped"],
)
def test_the_standard_error_is_honest(values, never_dense):
    op, expected = wrap(with_spectrum(values.double())), values.double().log().sum()
    runs = [logdet(op) for _ in range(40)]
    scores = torch.stack([(run.value - expected) / run.stderr for run in runs])
    assert abs(scores.mean()) < 0.5 and 0.7 < scores.std() < 1.4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("values", [torch.logspace(-3, 1, 5000), torch.ones(5000) * 2])
def test_the_bias_is_covered_where_probes_have_no_spread(values, dtype):
    estimate = logdet(diagonal_product(values.to(dtype)), probes=3)
    assert (estimate.value - values.double().log().sum()).abs() <= 3 * estimate.stderr <= 0.05


def test_probes_run_in_groups_when_memory_is_short(monkeypatch):
    monkeypatch.setattr(multiplier, "free_bytes", lambda device: 0)
    values = torch.rand(5000) + 1
    assert_close(logdet(diagonal_product(values), probes=7).value, values.log().sum(), 1e-6)


@pytest.mark.parametrize("size", [20, 20_000])
@pytest.mark.parametrize("lowest", [-1e-3, 0.0])
def test_one_eigenvalue_that_is_not_positive_is_found(size, lowest):
    values = torch.linspace(0.02, 1, size)
    values[7] = lowest
    with pytest.raises(ValueError, match="not positive definite"):
        logdet(diagonal_product(values), probes=2)


def test_too_few_steps_raise():
    values = torch.logspace(-6, 0, 5000)
    with pytest.raises(ConvergenceError, match="max_steps") as caught:
        logdet(diagonal_product(values), max_steps=20)
    assert caught.value.result.value > values.log().sum() and caught.value.result.products == 320
