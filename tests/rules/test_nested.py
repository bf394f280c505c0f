"""Stock faults that show only under nested transforms. Each is mended inside composable(), and pinned outside."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import functional
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

import funcgrad
from tests import references as ref

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:.*is deprecated")

linalg = torch.linalg
POINT = torch.tensor([[0.6, -1.1, 0.3], [-0.8, 0.4, 1.2]], dtype=torch.float64)


def complex_from(a):
    return torch.complex(a, a.flip(-1).sin())


def parts(*values):
    return torch.cat([torch.view_as_real(value.resolve_conj()).flatten() for value in values])


def lu_solve(**options):
    return lambda a, b: linalg.lu_solve(*linalg.lu_factor(a), torch.outer(b, b.sin()), **options)


# Functions of a sliced matrix and a vector.
FUNCTIONS = {
    "det": lambda a, b: a.det(),
    "logdet": lambda a, b: torch.logdet(a),
    "slogdet": lambda a, b: linalg.slogdet(a).logabsdet,
    "complex determinants": lambda a, b: parts(linalg.det(complex_from(a)), torch.slogdet(complex_from(a)).sign),
    "solve": linalg.solve,
    "solve for vectors": lambda a, b: linalg.solve(torch.stack([a, a.T, a @ a]), torch.outer(b, b)),
    "solve from the right": lambda a, b: parts(linalg.solve_ex(complex_from(a), b[None] * 1j, left=False).result),
    "tensorsolve": lambda a, b: linalg.tensorsolve(a[:, None, :], b[None], dims=(0,)),
    "lu_solve": lu_solve(),
    "lu_solve of the adjoint": lu_solve(adjoint=True),
    "eig": lambda a, b: (linalg.eig(a).eigenvectors.abs().square() * b[:, None]).sum(0) * linalg.eigvals(a).abs(),
    "eigh": lambda a, b: (b @ linalg.eigh(a + a.T).eigenvectors).square() * linalg.eigvalsh(a + a.T),
    "masked_select": lambda a, b: b.masked_select(torch.ones(3, 3).tril().bool()),
    "one label": lambda a, b: F.cross_entropy(a[0], (b[0] > 0).long(), b.detach().exp(), reduction="sum"),
    "index_fill": lambda a, b: a.index_fill(1, (b[:1] > 0).long(), b[1]),
    "tensor_split": lambda a, b: a.tensor_split(torch.tensor([1]), dim=1)[1],
    "cumprod": lambda a, b: a.cumprod(1) + b[0].cumprod(0),
    "lazy conjugates": lambda a, b: (complex_from(a).conj() * (1 + 2j)).conj().imag + complex_from(b).conj().real,
    "prelu": lambda a, b: F.prelu(a - 1, b) + F.prelu(a, b[:1]),
}


def as_outputs(function, count):
    """From three coordinates to `count` outputs."""
    weights = torch.randn(3, 12)

    def f(x):
        h = (x @ weights).sin() + 3 * torch.eye(3, 4).flatten()
        h = h.view(3, 4)
        return (function(h[:, :3], h[:, 3]).reshape(-1, 1) / torch.arange(1, count + 1)).sin().sum(0)

    return f


def errors(function, samples, outputs, context):
    """Of each nesting, against plain autograd for one sample at a time."""
    f, x = as_outputs(function, outputs), torch.randn(samples, 3)
    first = lambda x: f(x)[0]
    jacobians = torch.stack([functional.jacobian(f, row) for row in x])
    hessians = torch.stack([functional.hessian(first, row) for row in x])
    nestings = [
        (jacrev(f), jacobians),
        (torch.no_grad()(jacrev(f)), jacobians),
        (jacfwd(f), jacobians),
        (hessian(first), hessians),
        (jacfwd(jacfwd(first)), hessians),
        (jacrev(jacfwd(first)), hessians),
    ]
    for derivative, expected in nestings:
        with context():
            found = vmap(derivative)(x)
        yield ref.relative_error(found, expected)


@pytest.mark.parametrize(("samples", "outputs"), [(3, 3), (2, 4)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_nested_transforms(name, samples, outputs):
    f, x = as_outputs(FUNCTIONS[name], outputs), torch.randn(samples, 3)
    with funcgrad.composable():
        values = vmap(lambda x: torch.func.vjp(f, x)[0])(x)
    ref.assert_close(values, torch.stack([f(row) for row in x]))
    assert all(error < 1e-9 for error in errors(FUNCTIONS[name], samples, outputs, funcgrad.composable))


@pytest.mark.parametrize("name", ["det", "slogdet", "solve", "lu_solve", "eig", "masked_select", "prelu"])
def test_stock_torch_is_still_wrong(name):
    if torch.__version__ >= "2.15" and name in ("det", "slogdet", "solve"):
        pytest.skip("the rule stays for older torch")
    with contextlib.suppress(RuntimeError):
        assert not all(error < 1e-4 for error in errors(FUNCTIONS[name], 3, 3, contextlib.nullcontext))


@pytest.mark.parametrize("name", ["slogdet", "solve", "prelu"])
def test_gradients_and_jacobians_of_a_model(name):
    def layer(h):
        outputs = [FUNCTIONS[name](part[:, :3] + 3 * torch.eye(3), part[:, 3]) for part in h.view(-1, 3, 4)]
        return torch.stack(outputs).reshape(len(h), -1).sum(1, keepdim=True) * h

    model, (x,) = ref.sandwich(layer, 12)
    sample_grads = funcgrad.per_sample_grads(model, (x,), forward=ref.bowl, verify=False)
    ref.assert_close(sample_grads, ref.loop_grads(model, (x,)))
    expected = [torch.autograd.grad(z, model.first.bias, retain_graph=True)[0] for z in model(x).flatten()]
    found = funcgrad.per_sample_jacobians(model, x, verify=False)["first.bias"]
    ref.assert_close(found, torch.stack(expected).view(5, 2, 12))


def test_jacobians_through_group_norm_of_a_slice():
    model = ref.Lambda(lambda m, x: m.norm(x[:, 1:].view(-1, 2, 3)).flatten(1), norm=nn.GroupNorm(1, 2))
    x, weight = torch.randn(3, 7), model.norm.weight
    expected = torch.stack([torch.autograd.grad(z, weight, retain_graph=True)[0] for z in model(x).flatten()])
    ref.assert_close(funcgrad.per_sample_jacobians(model, x)["norm.weight"], expected.view(3, 6, 2))


def test_singular_matrices():
    matrices = torch.stack([torch.tensor([[1.0, 2.0], [2.0, 4.0]]), torch.eye(2)])
    with funcgrad.composable():
        assert vmap(torch.det)(matrices).tolist() == [0, 1]
        logarithms = vmap(torch.func.grad_and_value(lambda a: a.slogdet()[1]))(matrices)[1]
        assert logarithms.tolist() == [-torch.inf, 0]
        with pytest.raises(linalg.LinAlgError, match="singular"):
            vmap(grad(lambda a: linalg.solve(a, torch.ones(2)).sum()))(matrices)
        with pytest.raises(funcgrad.TransformError, match="5 singular values of zero"):
            grad(torch.det)(torch.zeros(5, 5))


def det_as_polynomial(a):
    return (a[0] * linalg.cross(a[1], a[2])).sum()


@pytest.mark.parametrize("second_row", [[0.0, 1.0, 5.0], [3.0, 6.0, 9.0]], ids=["rank 2", "rank 1"])
def test_det_at_a_singular_matrix(second_row):
    matrices = torch.stack([torch.tensor([[1.0, 2.0, 3.0], second_row, [2.0, 4.0, 6.0]]), torch.randn(3, 3)])
    with funcgrad.composable():
        found = vmap(hessian(torch.det))(matrices)
    expected = torch.stack([torch.autograd.functional.hessian(det_as_polynomial, a) for a in matrices])
    ref.assert_close(found, expected)

    def shifted(det):
        return ref.Lambda(lambda m, a: det(a[0] + m.shift), shift=nn.Parameter(torch.zeros(3, 3)))

    grads = funcgrad.per_sample_grads(shifted(torch.det), (matrices,), forward=ref.bowl)
    ref.assert_close(grads, ref.loop_grads(shifted(det_as_polynomial), (matrices,)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_det_at_a_matrix_that_is_singular_up_to_rounding(dtype):
    for rank in [1, 2] * 4:
        a, v = (torch.randn(3, rank) @ torch.randn(rank, 3)).to(dtype), torch.randn(3, 3, dtype=dtype)
        expected = functional.hvp(det_as_polynomial, a, v)[1]
        ref.assert_close(funcgrad.hvp(torch.det, a, v), expected, 1e4 * torch.finfo(dtype).eps)


def test_det_of_a_matrix_with_a_small_row_keeps_its_relative_accuracy():
    a, scales = torch.randn(3, 3), torch.tensor([[1.0], [1e-30], [1.0]])
    with funcgrad.composable():
        ref.assert_close(grad(lambda a: (a * scales).det().abs().log())(a), a.inverse().T)


@pytest.mark.parametrize("det", [torch.det, torch.ops.aten.linalg_det.default])
def test_det_at_a_singular_matrix_in_plain_autograd(det):
    a = torch.tensor([[1.0, 2.0], [2.0, 4.0]], requires_grad=True)
    with funcgrad.composable():
        ref.assert_close(torch.autograd.grad(det(a), a)[0], torch.tensor([[4.0, -2.0], [-2.0, 1.0]]))


def test_a_loss_that_depends_on_the_phase_of_an_eigenvector_raises():
    with funcgrad.composable(), pytest.raises(RuntimeError, match="phase"):
        grad(lambda a: linalg.eig(complex_from(a)).eigenvectors.imag.sum())(torch.randn(3, 3))


THIRD_ORDER = {
    "norm": linalg.norm,
    "a norm with zeros": lambda h: (h * torch.tensor([[0.0], [1.0]])).norm(dim=1) ** 2 + h.norm(),
    "3-norm": lambda h: linalg.norm(h, 3, dim=1),
    "complex norm": lambda h: complex_from(h).norm(dim=0),
    "normalize": F.normalize,
    "cosine_similarity": lambda h: F.cosine_similarity(h, h[0].cos()),
    "pairwise_distance": lambda h: F.pairwise_distance(h, h.cos()),
    "cdist": lambda h: torch.cdist(h, h.cos()),
    "weight_norm": lambda h: torch._weight_norm(h, h[:, :1].cos()),
    "renorm": lambda h: (h * torch.tensor([[0.1], [9]])).renorm(2, 0, 1.0),
    "triplet_margin_loss": lambda h: F.triplet_margin_loss(h, h.cos(), h.sin(), margin=5, swap=True),
    "std": lambda h: h.std(1) * torch.std_mean(h, correction=0)[0],
    "glu": lambda h: F.glu(h, 0),
    "copysign": lambda h: h.sin().copysign(h.flip(0)),
    "sgn": lambda h: complex_from(h).sgn().imag,
    "prod": lambda h: (h - POINT * torch.eye(2, 3)).prod(1),
    "i1": lambda h: torch.special.i1(h - POINT * torch.eye(2, 3)),
    "eigvalsh": lambda h: linalg.eigvalsh(h @ h.T),
    "householder_product": lambda h: linalg.householder_product(h.T, h[0, :2].cos()),
}


@pytest.mark.parametrize("name", THIRD_ORDER)
def test_the_gradient_of_a_hessian(name):
    f = lambda x: THIRD_ORDER[name](x).sin().sum()
    x, v = POINT.clone(), torch.randn(2, 3)
    curvature = lambda x: (jvp(grad(f), (x,), (v,))[1] * v).sum()
    ahead, here, behind = (functional.jacobian(f, x + step * v) for step in (1e-4, 0, -1e-4))
    expected = (ahead - 2 * here + behind) / 1e-8
    with funcgrad.composable():
        ref.assert_close(vmap(grad(curvature))(x[None])[0], expected, 1e-5)
        ref.assert_close(functional.jacobian(curvature, x), expected, 1e-5)
    if name == "householder_product" and torch.__version__ >= "2.16":
        return  # Stock torch is right, and the rule stays for earlier versions.
    with contextlib.suppress(RuntimeError):
        assert not ref.relative_error(vmap(grad(curvature))(x[None])[0], expected) < 1e-4, "stock torch is right now"
