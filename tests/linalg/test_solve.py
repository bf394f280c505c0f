"""`solve` for optimisers and implicit derivatives, and `inverse`."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

import funcgrad
from funcgrad import ConvergenceError, Operator
from tests.linalg.matrices import damping_matrix, diagonal_product, with_spectrum, wrap
from tests.references import assert_close

LIKE = {"w": torch.zeros(2, 2, dtype=torch.float64), "b": torch.zeros(2, dtype=torch.float64)}


def structured(matrix):
    return Operator(lambda V: matrix @ V, LIKE, layout="flat")


def plain_conjugate_gradients(matrix, b, steps):
    """It stops at negative curvature, as in Nocedal and Wright's Algorithm 7.1."""
    x, r, p = torch.zeros_like(b), b, b
    for step in range(steps):
        curvature = p @ matrix @ p
        if curvature <= 0:
            return x if step else b
        alpha = r @ r / curvature
        x, r_next = x + alpha * p, r - alpha * matrix @ p
        r, p = r_next, r_next + r_next @ r_next / (r @ r) * p
    return x


@pytest.mark.parametrize("steps", [1, 2, 7])
def test_a_fixed_budget_gives_the_last_iterate(steps):
    values, b = torch.logspace(-3, 3, 200), torch.randn(200)
    solution = funcgrad.solve(diagonal_product(values), b, max_iterations=steps, strict=False)
    assert_close(solution.x, plain_conjugate_gradients(values.diag(), b, steps))
    assert_close(solution.residual, (values * solution.x - b).norm() / b.norm())
    assert solution.iterations == steps and not solution.converged
    with pytest.raises(ConvergenceError) as caught:
        funcgrad.solve(diagonal_product(values), b, max_iterations=steps)
    assert torch.equal(caught.value.result.x, solution.x) and not caught.value.result.converged


@pytest.mark.parametrize("steps", range(1, 6))
def test_a_short_solve_of_an_indefinite_system_makes_progress(steps):
    values = torch.cat([torch.rand(40) + 1, -torch.rand(10) - 1])
    solution = funcgrad.solve(diagonal_product(values), torch.ones(50), max_iterations=steps, strict=False)
    assert solution.x.any() and solution.iterations == steps


@given(st.sampled_from([0, 0.05, 0.5, 1]), st.booleans(), st.booleans(), st.integers(0, 99))
def test_stopping_at_negative_curvature_leads_downhill(negative, preconditioned, warm, seed):
    torch.manual_seed(seed)
    matrix = with_spectrum((torch.rand(30) + 0.1) * (1 - 2 * (torch.rand(30) < negative)), seed)
    B = torch.randn(30, 4)
    options = {"preconditioner": torch.rand(30) + 1 if preconditioned else None, "start": -B if warm else None}
    solution = funcgrad.solve(wrap(matrix), B, negative_curvature="stop", **options)
    assert ((solution.x * B).sum(0) > 0).all()
    assert_close(solution.residual, (matrix @ solution.x - B).norm(dim=0) / B.norm(dim=0), 1e-3)
    assert solution.converged == bool(torch.linalg.eigvalsh(matrix)[0] > 0)
    if not (preconditioned or warm):
        assert_close(solution.x, torch.stack([plain_conjugate_gradients(matrix, b, 40) for b in B.T], 1), 1e-8)


@pytest.mark.float32
def test_newton_cg_on_the_hessian_trains_a_classifier():
    x = torch.randn(128, 2)
    y = (x[:, 0] * x[:, 1] > 0).long()
    model = nn.Sequential(nn.Linear(2, 12), nn.Tanh(), nn.Linear(12, 2))
    f = funcgrad.objective(model, (x, y))
    params, stops = {name: p.detach() for name, p in f.params.items()}, 0
    for _ in range(20):
        g = funcgrad.ravel(grad(f)(params))
        H = funcgrad.hessian_operator(f, params).damped(1e-3)
        step = funcgrad.solve(H, -g, max_iterations=15, strict=False, negative_curvature="stop")
        assert step.x @ g < 0
        stops += step.iterations < 15 and not step.converged
        trials = [funcgrad.unravel(funcgrad.ravel(params) + 0.5**i * step.x, params) for i in range(8)]
        params = min(trials, key=f)
    assert stops and f(params) < 0.1


def test_an_implicit_hypergradient_matches_finite_differences():
    x, y = torch.randn(40, 5), torch.rand(40).round()

    def training_loss(w, log_decay):
        return F.binary_cross_entropy_with_logits(x[:25] @ w, y[:25]) + (log_decay.exp() * w.square()).sum()

    def validation_loss(w):
        return F.binary_cross_entropy_with_logits(x[25:] @ w, y[25:])

    def fit(log_decay):
        w = torch.zeros(5)
        for _ in range(10):
            H = torch.autograd.functional.hessian(lambda w: training_loss(w, log_decay), w)
            w = w - torch.linalg.solve(H, grad(training_loss)(w, log_decay))
        return w

    log_decay = torch.randn(5) - 3
    w = fit(log_decay)
    H = funcgrad.hessian_operator(training_loss, w, args=(log_decay,))

    def after_a_newton_step(log_decay):
        return validation_loss(w - funcgrad.solve(H, grad(training_loss)(w, log_decay)).x)

    steps = 1e-5 * torch.eye(5)
    expected = torch.stack([validation_loss(fit(log_decay + h)) - validation_loss(fit(log_decay - h)) for h in steps])
    assert_close(grad(after_a_newton_step)(log_decay), expected / 2e-5, 1e-6)


TRANSFORMS = {
    "grad": grad,
    "jvp": lambda f: lambda b: jvp(f, (b,), (b.cos(),)),
    "vmap": lambda f: lambda b: vmap(f, 1)(torch.stack([b, 2 * b, 0 * b], 1)),
    "vmap of grad": lambda f: lambda b: vmap(grad(f))(torch.stack([b, 2 * b])),
    "grad of vmap": lambda f: grad(lambda b: vmap(f)(torch.stack([b, 2 * b])).sum()),
    "hessian": hessian,
    "forward twice": lambda f: jacfwd(jacfwd(f)),
    "reverse twice": lambda f: jacrev(jacrev(f)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("call", ["flat", "tree", "columns", "warm", "inverse"])
def test_derivatives_in_b(transform, call):
    matrix = with_spectrum(torch.tensor([-2.0, -1, 1, 2, 3, 4]))
    op = structured(matrix)
    solvers = {
        "flat": lambda b: funcgrad.solve(op, b).x,
        "tree": lambda b: funcgrad.ravel(funcgrad.solve(op, op.unravel(b)).x),
        "columns": lambda b: funcgrad.solve(op, torch.stack([b.sin(), b], 1)).x[:, 1],
        "warm": lambda b: funcgrad.solve(op, b, start=b.cos(), preconditioner=torch.arange(1.0, 7)).x,
        "inverse": lambda b: op.inverse() @ b,
    }
    b, inverse = torch.randn(6), matrix.inverse()
    actual = TRANSFORMS[transform](lambda b: solvers[call](b.sin()).pow(3).sum())(b)
    assert_close(actual, TRANSFORMS[transform](lambda b: (inverse @ b.sin()).pow(3).sum())(b), 1e-8)


def test_plain_autograd():
    matrix = with_spectrum(torch.rand(6) + 1)
    op, b = structured(matrix), torch.randn(6, requires_grad=True)
    assert not funcgrad.solve(op, b).x.requires_grad
    assert torch.autograd.gradcheck(lambda b: funcgrad.solve(op, b, tol=1e-14, create_graph=True).x.mul_(2), b)
    assert torch.autograd.gradgradcheck(lambda b: funcgrad.solve(op, b, tol=1e-14, create_graph=True).x.sin(), b)
    with forward_ad.dual_level():
        x = funcgrad.solve(op, forward_ad.make_dual(b.detach(), torch.ones(6))).x
        assert_close(forward_ad.unpack_dual(x).tangent, matrix.inverse().sum(1), 1e-8)


def test_derivatives_that_would_be_wrong_are_refused():
    values = torch.tensor([1.0, -3.0, 2.0])
    op, b = diagonal_product(values), torch.ones(3)
    with pytest.raises(ValueError, match="no derivative"):
        grad(lambda b: funcgrad.solve(op, b, negative_curvature="stop").x.sum())(b)
    with pytest.raises(ConvergenceError, match="derivative"):
        grad(lambda b: funcgrad.solve(op, b, max_iterations=1).x.sum())(torch.eye(3)[0])


@pytest.mark.parametrize("transform", [grad, jacfwd, lambda f: lambda t: vmap(f)(torch.stack([t, t]))])
@pytest.mark.parametrize("use", [lambda op, b: funcgrad.solve(op, b).x, lambda op, b: op.inverse() @ b])
def test_a_matrix_that_depends_on_a_transformed_value_is_refused(transform, use):
    with pytest.raises(ValueError, match="fixed matrix"):
        transform(lambda t: use(Operator(lambda v: t * v, 3), t.sin()).sum())(torch.ones(3))


def test_inverse_and_damping_by_name():
    matrix, amounts = with_spectrum(torch.rand(6)), {"b": 2, "w": torch.tensor(0.5)}
    op = structured(matrix)
    damped = matrix + damping_matrix(op, amounts)
    assert_close((wrap(matrix) - 2 * op.damped(amounts).damped(1)).to_dense(), matrix - 2 * (damped + torch.eye(6)))
    inverse = op.damped(amounts).inverse(preconditioner=damped.diag())
    assert_close(inverse.to_dense(), damped.inverse(), 1e-8)
    assert_close((2 * inverse).inverse().to_dense(), damped / 2)
    assert_close(funcgrad.eigenpairs(inverse).values, 1 / torch.linalg.eigvalsh(damped)[:1], 1e-8)
    assert "inverse of (<lambda> + damping from 0.5 to 2)" in repr(inverse)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda op: op.damped({"w": 1}), ValueError, "no entry for 'b'"),
        (lambda op: op.damped({"w": 1, "b": 1, "c": 1}), ValueError, "'c', which is no parameter"),
        (lambda op: op.damped({"w": torch.ones(2, 2), "b": 1}), TypeError, r"amount\['w'\]"),
        (lambda op: op.power(0.5), ValueError, "no closed form"),
        (lambda op: op.inverse(tol=0), ValueError, "positive"),
        (lambda op: (0 * op).inverse() @ torch.ones(6), ConvergenceError, "damped"),
        (lambda op: funcgrad.solve(op, torch.ones(6), negative_curvature="raise"), ValueError, '"stop"'),
        (lambda op: funcgrad.solve(op, torch.ones(6), preconditioner=-op), ValueError, "not positive definite"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call(structured(torch.eye(6)))
