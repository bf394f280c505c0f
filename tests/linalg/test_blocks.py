"""Kronecker and diagonal operators and their closed forms, against dense matrices."""

import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import funcgrad
from funcgrad import logdet
from funcgrad._linalg import kronecker
from funcgrad._linalg.basis import Basis
from funcgrad._linalg.blocks import BlockDiagonal, DiagonalBlock
from funcgrad._linalg.operator import matrix_of
from tests.linalg.matrices import damping_matrix, layer, matrix_power, with_spectrum
from tests.references import assert_close

SIDES = st.sampled_from(["dense", "blocked", "diagonal"])
DAMPINGS = [
    {"bias": 0, "norm": 0, "kernel": 0},
    {"bias": 0.1, "norm": 0.3, "kernel": 0.1},
    {"bias": 0, "norm": 0.2, "kernel": 0.5},
    {"bias": 30, "norm": 0, "kernel": 0.01},
]


def assert_closed_forms(op, matrix):
    assert_close(op.to_dense(), matrix)
    for solver, expected in [(funcgrad.trace, torch.trace), (funcgrad.diagonal, torch.diag), (logdet, torch.logdet)]:
        estimate = solver(op)
        assert_close(estimate.value, expected(matrix), 1e-7)
        assert estimate.products == 0 and not estimate.stderr.any()


@given(
    SIDES, SIDES, st.booleans(), st.booleans(), st.sampled_from(DAMPINGS), st.sampled_from([-2, -1, -0.5, 0, 1.3, 2])
)
def test_closed_forms(outputs, inputs, bias, transposed, amounts, p):
    op, matrix = layer(outputs, inputs, bias, transposed)
    op, matrix = (3 * op).damped(amounts), 3 * matrix + damping_matrix(op, amounts)
    assert_closed_forms(op, matrix)
    assert_closed_forms(2 * op.power(p), 2 * matrix_power(matrix, p))
    assert_close((2 * op.power(p)).inverse().to_dense(), matrix_power(matrix, -p) / 2)
    solution = funcgrad.solve(op, b := torch.randn(17, 2))
    assert_close(solution.x, torch.linalg.solve(matrix, b))
    assert solution.iterations == 0 and solution.converged


@pytest.mark.parametrize("p", [-2.4, -1.5, -1, -0.5, -0.01, 0.25, 0.5, 1, 2.6])
@pytest.mark.parametrize("amounts", DAMPINGS[2:])
def test_a_weight_and_its_bias_are_damped_differently(amounts, p):
    op, matrix = layer()
    power, expected = op.damped(amounts).power(p), matrix_power(matrix + damping_matrix(op, amounts), p)
    assert_close(power.to_dense(), expected)
    assert_close(funcgrad.diagonal(power).value, expected.diag())
    assert_close(funcgrad.trace(power).value, expected.trace())


def test_what_has_no_closed_form_is_still_right():
    (a, A), (b, B) = layer(), layer(bias=False)
    total = (a + 2 * b).damped(DAMPINGS[1])
    matrix = A + 2 * B + damping_matrix(a, DAMPINGS[1])
    assert_close(total.inverse().to_dense(), matrix.inverse(), 1e-8)
    assert funcgrad.diagonal(total).products == 0
    assert_close(funcgrad.diagonal(total).value, matrix.diag())
    covariance = a.damped(DAMPINGS[2]).inverse()
    expected = ((A + damping_matrix(a, DAMPINGS[2])).inverse() + torch.eye(17)).inverse()
    assert_close(covariance.damped(1).inverse().to_dense(), expected, 1e-8)
    assert_close((-a.damped(DAMPINGS[2])).inverse().to_dense(), -covariance.to_dense(), 1e-8)
    with pytest.raises(ValueError, match="no closed form"):
        total.power(0.5)


def test_eigenvalues_that_have_no_such_function_are_named():
    op, _ = layer()
    indefinite = op.damped({"bias": 0, "norm": -5, "kernel": 0})
    for call in (lambda: logdet(indefinite), lambda: indefinite.power(0.5)):
        with pytest.raises(ValueError, match="block of 'norm'"):
            call()
    with pytest.raises(ValueError, match="zero"):
        (0 * op).inverse()
    b = torch.eye(17)[3]
    assert funcgrad.solve(indefinite, b).x @ b < 0 < funcgrad.solve(indefinite, b, negative_curvature="stop").x @ b
    with pytest.raises(funcgrad.ConvergenceError, match="singular"):
        funcgrad.solve(0 * op, b)


def classifier_curvature(make=funcgrad.kfac_operator, **options):
    """A softmax ignores a shift of all logits, so the last layer's block is singular."""
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 3))
    f = funcgrad.objective(model, (torch.randn(200, 4), torch.randint(3, (200,))))
    return make(f, fisher="exact", **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("corrected", [False, True])
def test_a_matrix_that_is_singular_to_rounding_is_refused(corrected, dtype):
    torch.set_default_dtype(dtype)
    op = classifier_curvature(corrected=corrected)
    for singular in op, 1e6 * op, op.damped({name: 0 if name == "2.bias" else 1 for name in op.blocks}):
        for call in logdet, lambda op: op.inverse() @ torch.ones(51), lambda op: op.power(-0.5):
            with pytest.raises((ValueError, funcgrad.ConvergenceError), match="damped"):
                call(singular)
    with pytest.raises(ValueError, match=r"'2\.weight'"):
        op.power(0.5).inverse()


def test_a_bias_whose_damping_leaves_one_negative_eigenvalue_has_no_log_determinant():
    op = classifier_curvature()
    indefinite = op.damped({name: -1e-9 if name == "2.bias" else 1 for name in op.blocks})
    assert torch.linalg.eigvalsh(indefinite.to_dense())[0] < 0
    with pytest.raises(ValueError, match="not positive definite in the block"):
        logdet(indefinite)


@pytest.mark.float32
def test_small_eigenvalues_that_are_exact_are_accepted():
    precision = (1e8 * classifier_curvature()).damped(1)
    precision.inverse().save(buffer := io.BytesIO())
    for covariance in precision.inverse(), funcgrad.load(io.BytesIO(buffer.getvalue())):
        assert_close(logdet(covariance).value, -logdet(precision).value, 1e-5)
    d = torch.logspace(-2.5, 2.5, 51)
    diagonal = classifier_curvature(funcgrad.diagonal_operator).damped(1).scaled(d)
    assert_close(diagonal.inverse() @ (diagonal @ d), d, 1e-5)


@given(SIDES, SIDES, st.booleans(), st.booleans())
def test_logdet_is_differentiable_in_the_scale_and_the_damping(outputs, inputs, bias, per_parameter):
    op, matrix = layer(outputs, inputs, bias)
    owners = torch.tensor([0] * 3 + [1] * 2 + [2] * 12) * per_parameter

    def ours(t):
        amount = dict(zip(op.blocks, t)) if per_parameter else t[0]
        return logdet((t[3] * op.damped(0.5)).damped(amount) / t[4]).value

    def dense(t):
        return torch.logdet((t[3] * (matrix + 0.5 * torch.eye(17)) + t[owners].diag()) / t[4])

    # Amounts that are equal, or zero or one, still have derivatives of their own.
    t = torch.tensor([0.0, 0.0, 0.0, 1.0, 2.0], requires_grad=True)
    assert_close(ours(t).detach(), dense(t).detach())
    assert_close(torch.autograd.grad(ours(t), t), torch.autograd.grad(dense(t), t))
    assert_close(torch.func.hessian(ours)(t.detach()), torch.autograd.functional.hessian(dense, t))


def test_every_other_use_refuses_a_damping_that_requires_grad():
    (op, matrix), prior, v = layer(), torch.ones((), requires_grad=True), torch.ones(17)
    uses = [funcgrad.trace, funcgrad.eigenpairs, lambda a: funcgrad.solve(a, v), lambda a: a @ v, lambda a: op + a]
    uses += [lambda a: a.inverse(), lambda a: a.power(2), lambda a: a.to_dense(), lambda a: a.scaled(v)]
    for use in uses:
        with pytest.raises(ValueError, match="Only logdet"):
            use(op.damped(prior))
    with pytest.raises(ValueError, match="Only logdet"):
        logdet(op.damped(DAMPINGS[2]).inverse().damped(0 * prior))
    with pytest.raises(ValueError, match="not positive definite"):
        logdet(op.damped(-prior))
    damped = op.damped(prior)
    with torch.no_grad():
        assert_close(damped @ v, matrix @ v + v)


@pytest.mark.parametrize("side", ["dense", "diagonal"])
def test_scaling_keeps_the_closed_forms(side):
    (op, matrix), d = layer(side, side), torch.randn(17)
    op, matrix = 2 * op.damped(0.1).scaled(d), 2 * d[:, None] * (matrix + 0.1 * torch.eye(17)) * d
    assert_closed_forms(op, matrix)
    assert_closed_forms(op.inverse(), matrix.inverse())
    assert_close(logdet(op.damped(1)).value, torch.logdet(matrix + torch.eye(17)))


def test_forms():
    assert layer()[0].damped(1).inverse().forms == {"bias": "kronecker", "norm": "diagonal", "kernel": "kronecker"}
    assert layer("blocked", "diagonal")[0].forms["kernel"] == "kronecker, blocked outputs, diagonal inputs"
    assert funcgrad.Operator(lambda v: v, {"w": torch.ones(2)}).forms == {"w": "general"}


def test_powers_share_the_bases_and_change_nothing(monkeypatch):
    monkeypatch.setattr(kronecker, "ALWAYS_FITS", 1)
    op, matrix = layer(transposed=True)
    blocks = [matrix_of(each).parts[0][1].blocks[0] for each in (op, op.damped(1).inverse())]
    assert blocks[0].inputs is blocks[1].inputs and blocks[0].outputs is blocks[1].outputs
    assert_close(op.to_dense(), matrix)


@pytest.mark.float32
def test_transforms_and_autocast_do_not_reach_a_closed_form():
    op, matrix = layer()
    V = torch.randn(3, 17)
    expected = torch.linalg.solve(matrix + torch.eye(17), V.T).T
    with torch.autocast("cpu"):
        assert_close(torch.vmap(lambda v: op.damped(1).inverse() @ v)(V), expected, 1e-5)
    assert_close(torch.func.grad(lambda v: V[0] @ (op.damped(1).inverse() @ v))(V[1]), expected[0], 1e-5)


def test_a_basis_from_covariances():
    covariances = [with_spectrum(torch.rand(3)), with_spectrum(torch.tensor([0.0, 2.0]))]
    basis, eigenvalues = Basis.of(covariances)
    assert_close(basis.out_of(basis.into(torch.eye(5)) * eigenvalues), torch.block_diag(*covariances))
    assert (eigenvalues >= 0).all()


def test_blocks_must_cover_the_parameters():
    space = matrix_of(layer()[0]).space
    with pytest.raises(ValueError, match="each parameter once"):
        BlockDiagonal("", space, [DiagonalBlock(0, torch.ones(3))])
    with pytest.raises(ValueError, match="'norm' has a wrong shape"):
        BlockDiagonal.of_diagonals("", space, [torch.ones(3), torch.ones(2), torch.ones(3, 2, 2)])


@given(SIDES, SIDES, st.booleans(), st.booleans(), st.sampled_from(DAMPINGS))
def test_a_saved_operator_keeps_its_closed_forms(outputs, inputs, bias, transposed, amounts):
    op, matrix = layer(outputs, inputs, bias, transposed)
    op, matrix = op.damped(amounts), matrix + damping_matrix(op, amounts)
    for saved, expected in [(op, matrix), (2 * op.power(-0.5), 2 * matrix_power(matrix, -0.5))]:
        saved.save(buffer := io.BytesIO())
        loaded = funcgrad.load(io.BytesIO(buffer.getvalue()))
        assert_closed_forms(loaded, expected)
        assert loaded.forms == op.forms
