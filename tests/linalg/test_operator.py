import io

import numpy as np
import pytest
import torch

import funcgrad
from funcgrad import Operator
from tests.references import assert_close

LIKE = {"w": torch.zeros(2, 2, dtype=torch.float64), "b": torch.zeros(1, dtype=torch.float64)}


def pair():
    matrix = torch.randn(5, 5)
    matrix = matrix + matrix.T
    return matrix, Operator(lambda v: funcgrad.unravel(matrix @ funcgrad.ravel(v), LIKE), LIKE)


def test_every_layout():
    (matrix, op), V = pair(), torch.randn(5, 5)
    assert (op.shape, op.dtype, op.device) == ((5, 5), torch.float64, torch.device("cpu"))
    assert op.blocks == {"w": slice(0, 4), "b": slice(4, 5)}
    for flat in (V, V[:, 0], V[:, :0]):
        assert_close(op @ flat, matrix @ flat)
        assert_close(op @ op.unravel(flat), op.unravel(matrix @ flat))
    assert_close(Operator(lambda v: matrix @ v, 5) @ V.numpy(), matrix @ V)
    assert_close(op.to_dense(chunk_size=2), matrix)
    assert np.allclose(op.to_scipy() @ V.numpy(), matrix @ V)


def test_arithmetic():
    (a, A), (b, B) = pair(), pair()
    flat = Operator(lambda v: b @ v, 5)
    assert_close((np.float64(2) * A.damped(0.5) - B / 4).to_dense(), 2 * a + torch.eye(5) - b / 4)
    assert_close(sum([flat, A, -A * torch.tensor(3)]).to_dense(), b - 2 * a)
    assert "2 * <lambda> + 1 * I" in repr(2 * A.damped(0.5)) and "<table>" in A._repr_html_()


def test_damping_adds_up_between_flat_and_structured_operators():
    (a, A), (b, _) = pair(), pair()
    flat, structured = Operator(lambda v: b @ v, 5).damped(1), A.damped({"w": 2, "b": 3})
    for total in flat + structured, structured + flat:
        assert_close(total.to_dense(), a + b + torch.tensor([3.0, 3, 3, 3, 4]).diag())
        assert "damping from 3 to 4" in repr(total)


def test_products_under_transforms():
    (matrix, op), V = pair(), torch.randn(3, 5)
    assert_close(torch.vmap(lambda v: op @ v)(V), V @ matrix)
    assert_close(torch.func.hessian(lambda v: v @ (op @ v) / 2)(V[0]), matrix)


def test_products_in_plain_autograd():
    (matrix, op), v = pair(), torch.randn(5, requires_grad=True)
    assert_close(torch.autograd.grad(v @ (op @ v), v)[0], 2 * matrix @ v.detach())
    assert torch.autograd.gradcheck(lambda v: funcgrad.ravel(op @ op.unravel(v)).sin(), v, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda v: (op @ v).sin(), v)
    with torch.no_grad():
        assert not (op @ v).requires_grad


def test_scaled():
    (matrix, op), d = pair(), torch.randn(5)
    expected = d[:, None] * (matrix + torch.eye(5)) * d
    results = [op.damped(1).scaled(given) for given in (d, op.unravel(d), d.numpy(), d[:, None])]
    d.zero_()
    for result in results:
        assert_close((2 * result).to_dense(), 2 * expected)
    assert_close(funcgrad.eigenpairs(result).values, torch.linalg.eigvalsh(expected)[-1:])
    assert_close(torch.func.hessian(lambda v: v @ (result @ v) / 2)(d), expected)
    assert_close(result.inverse().to_dense(), expected.inverse(), 1e-7)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda op: op @ torch.ones(4), ValueError, r"\(5,\) or \(5, k\)"),
        (lambda op: op + 1, TypeError, "damped"),
        (lambda op: op @ op, TypeError, "not symmetric"),
        (lambda op: op * torch.ones(5), TypeError, "use @"),
        (lambda op: op.damped(float("nan")), ValueError, "finite"),
        (lambda op: op + Operator(lambda v: v, dict(reversed(LIKE.items()))), ValueError, "order"),
        (lambda op: op.damped(torch.ones((), requires_grad=True)), ValueError, "Only logdet"),
        (lambda op: torch.func.jacfwd(lambda t: (op * t) @ torch.ones(5))(torch.ones(())), ValueError, "Only logdet"),
        (lambda op: torch.vmap(op.damped)(torch.ones(2)), ValueError, "Loop"),
        (lambda op: op.scaled(torch.ones(5, 2)), ValueError, "several vectors"),
        (lambda op: op.scaled(torch.ones(5) / 0), ValueError, "finite"),
        (lambda op: op.scaled(torch.ones(5, requires_grad=True)), ValueError, "Detach d"),
        (lambda op: op.scaled(torch.zeros(5)).inverse(), ValueError, "singular"),
        (lambda op: op.scaled(torch.ones(5)).save(io.BytesIO()), ValueError, "Save op and d"),
        (lambda op: op.save(io.BytesIO()), ValueError, "holds no code"),
        (lambda op: Operator(lambda v: v[:2], 5) @ torch.ones(5), ValueError, r"product\(V\) has shape \(2,\)"),
        (lambda op: Operator(lambda v: v, 10**7).to_dense(), MemoryError, "eigenpairs"),
        (lambda op: funcgrad.eigenpairs(op, 6), ValueError, "only 5"),
        (lambda op: funcgrad.eigenpairs(op, which="top"), ValueError, "largest"),
        (lambda op: funcgrad.trace(op, tol=-1), ValueError, "positive"),
        (lambda op: funcgrad.solve(op, torch.full((5,), torch.nan)), ValueError, "NaN"),
        (lambda op: funcgrad.solve(op, torch.ones(5), preconditioner=-torch.ones(5)), ValueError, "not positive"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call(pair()[1])
