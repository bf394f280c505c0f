"""Each rule is right inside composable(), and its fault is still there outside, so we learn when it can go."""

import contextlib
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jacrev, jvp, vmap

import funcgrad
from tests.references import Lambda, assert_close, bowl, function_differences, loop_grads, relative_error, sandwich

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:.*(in beta|is deprecated)")


@functools.cache
def fixed(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(3), dtype=torch.float64)


def forward_over_reverse(f, x, v):
    return jvp(grad(f), (x,), (v,))[1]


def double_backward(f, x, v):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(torch.autograd.grad(f(x), x, create_graph=True), x, v)[0]


def forward_over_forward(f, x, v):
    return torch.func.jacfwd(lambda x: jvp(f, (x,), (v,))[1])(x)


def force_loss(energy):
    def loss(x):
        x = x if x.requires_grad else x.clone().requires_grad_()
        return torch.autograd.grad((energy(x) * fixed(*x.shape)).sin().sum(), x, create_graph=True)[0].square().sum()

    return loss


def wavy(fn):
    return lambda x: (fn(x) + 0.3).sin().sum()


def layer_norm(x):
    return F.layer_norm(x, x.shape[-1:])


def batch_norm(x):
    return F.batch_norm(x, None, None, training=True)


X, INDEX = (2, 4, 3), torch.tensor([0, 0, 1, 0])
FR, RR, FF = forward_over_reverse, double_backward, forward_over_forward
FAULTS = {
    "attention": (wavy(lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None])), fixed(*X), [FR, RR]),
    "weight_norm": (wavy(lambda x: torch._weight_norm(x[0], x[1, :, :1].contiguous())), fixed(*X), [FR, RR]),
    "layer_norm_forward": (wavy(layer_norm), fixed(*X), [FF]),
    "layer_norm_third": (force_loss(layer_norm), fixed(*X), [RR]),
    "batch_norm_third": (force_loss(batch_norm), fixed(*X), [RR]),
    "instance_norm_third": (force_loss(F.instance_norm), fixed(*X), [RR]),
    "layer_norm_bias": (wavy(lambda x: F.layer_norm(x, (3,), None, x[0, 0])), fixed(*X), [RR]),
    "group_norm_last": (wavy(lambda x: F.group_norm(x.view(2, 2, 2, 4).movedim(-1, 1), 2)), fixed(2, 4, 4), [FR]),
    "squared_norm": (lambda x: (x.norm(dim=1) ** 2).sum(), torch.zeros(2, 3), [FR, RR]),
    "squared_norm_product": (lambda x: ((n := torch.linalg.norm(x)) * n).exp(), torch.zeros(2, 3), [FR, RR]),
    "squared_dist": (lambda x: torch.dist(x[0], x[1]).pow(2), torch.ones(2, 3), [FR, RR]),
    "cdist": (wavy(lambda x: torch.cdist(x[0], x[1])), fixed(*X), [FR, RR]),
    "cdist_with_itself": (wavy(lambda x: torch.cdist(x, x)), fixed(*X), [FR, RR]),
    "sinc": (wavy(lambda x: torch.sinc(10 * x)), torch.tensor([0.0, 1e-10, 0.005, 0.07]), [FR, RR]),
    "mish": (wavy(F.mish), torch.tensor([800.0, -1.0]), [FR, RR]),
    "hardsigmoid": (wavy(F.hardsigmoid), fixed(9) * 3, [FR, RR]),
    "logaddexp": (wavy(lambda x: torch.logaddexp(x, x + torch.tensor([-math.inf, 1.0]))), fixed(2), [FR, RR]),
    "soft_margin_loss": (lambda x: F.soft_margin_loss(x, torch.ones(5)), fixed(5), [FR]),
    "multi_margin_loss": (wavy(lambda x: F.multi_margin_loss(x, torch.tensor([0, 2]))), fixed(2, 3), [FR, RR]),
    "multilabel_margin_loss": (
        wavy(lambda x: F.multilabel_margin_loss(x, torch.tensor([2, 0, -1]))),
        fixed(3),
        [FR, RR],
    ),
    "pdist": (wavy(F.pdist), fixed(4, 3), [FR, RR]),
    "ctc_loss": (lambda x: F.ctc_loss(x.log_softmax(2), torch.tensor([[1, 1]]), [4], [2]), fixed(4, 1, 3), [FR, RR]),
    "embedding_bag": (wavy(lambda x: F.embedding_bag(torch.tensor([[0, 2, 2]]), x)), fixed(3, 2), [FR, RR]),
    "grid_sample": (wavy(lambda x: F.grid_sample(x, x.tanh(), align_corners=False)), fixed(1, 3, 3, 2), [FR]),
    "scatter_product": (wavy(lambda x: x[:2].scatter_reduce(0, INDEX, x, "prod")), fixed(4), [FR]),
    "index_reduce": (wavy(lambda x: x[:2].index_reduce(0, INDEX, x, "mean")), fixed(4), [FR]),
    "triangular_solve": (wavy(lambda x: x[0].triangular_solve(x[1] + 3 * torch.eye(3))[0]), fixed(2, 3, 3), [FR]),
    "complex_power": (wavy(lambda x: (x.exp() ** torch.tensor(0.5 + 2j)).imag), fixed(3), [FR]),
    "masked_scatter": (wavy(lambda x: fixed(3).masked_scatter(INDEX[:3] == 0, x.sin())), fixed(2), [FR]),
    "cumprod": (lambda x: x.cumprod(1).sum().sin(), fixed(3, 3) * (1 - torch.eye(3)), [FF]),
    "mse_loss": (lambda x: F.mse_loss(x.sin(), torch.ones(5)), fixed(5), [FR]),
    "huber_loss": (lambda x: F.huber_loss(x.sin(), torch.ones(5), delta=0.8), fixed(5), [FR]),
}
MENDED_BY = {
    ("group_norm_last", FR): "2.14",
    ("cdist", RR): "2.14",
    ("cdist_with_itself", RR): "2.14",
    ("pdist", RR): "2.14",
    ("triangular_solve", FR): "2.16",
}
CASES = [pytest.param(name, route, id=f"{name}-{route.__name__}") for name in FAULTS for route in FAULTS[name][2]]


def error_of(name, route):
    f, x, _ = FAULTS[name]
    x, v = x.double(), fixed(2, *x.shape)[1]
    return relative_error(route(f, x, v), function_differences(f, x, v, 1e-5))


@pytest.mark.parametrize(("name", "route"), CASES)
def test_rule_is_right(name, route):
    assert error_of(name, funcgrad.composable()(route)) < 1e-6


@pytest.mark.parametrize(("name", "route"), CASES)
def test_stock_torch_is_still_wrong(name, route):
    if (name, route) in MENDED_BY and torch.__version__ >= MENDED_BY[name, route]:
        pytest.skip("the rule stays for torch 2.13")
    try:
        error = error_of(name, route)
    except RuntimeError:
        error = math.inf
    assert not error < 1e-4


def test_a_symmetric_argument_has_a_symmetric_hessian():
    f, x, v = wavy(torch.linalg.eigvalsh), fixed(3, 3) + fixed(3, 3).T, torch.randn(3, 3)
    expected = function_differences(f, x, (v + v.T) / 2)
    assert relative_error(FR(f, x, v), expected) > 1e-2, "stock torch is right now"
    assert_close(funcgrad.hvp(f, x, v), expected, 1e-6)


def written(x, mask):
    y = torch.zeros(x.shape)
    y[mask] = x[mask]
    return y


LABELS, MASKS = torch.tensor([[0, 2], [1, -100], [2, 2]]), torch.tensor([[1, 0, 1], [0, 1, 1], [1, 1, 0]]).bool()
NO_VMAP = {
    "lstm": (
        lambda x: torch.lstm(
            x, [torch.zeros(1, 1, 1)] * 2, [fixed(4, 2), fixed(4, 1)], False, 1, 0, False, False, False
        )[0],
        fixed(3, 4, 1, 2),
    ),
    "smoothing": (lambda y: F.cross_entropy(fixed(2, 3), y, fixed(3).abs(), label_smoothing=0.2), LABELS),
    "boolean_index": (lambda mask: fixed(2, 3)[..., mask], MASKS),
    "boolean_write": (lambda mask: written(fixed(3), mask), MASKS),
    "nonzero": (lambda mask: torch.where(mask)[0], MASKS),
    "masked_select": (lambda mask: fixed(2, 3).masked_select(mask), MASKS),
    "common_length": (lambda mask: fixed(5)[: int(mask.sum())] * mask[0], MASKS),
    "equal": (lambda x: x * (1 + torch.equal(x, -x) + 2 * x.equal(x + 0) + 4 * x.equal(x[:1])), fixed(3, 2)),
    "allclose": (lambda x: x * (1 + torch.allclose(x, x + 1) + 2 * x.allclose(x + 1, atol=2)), fixed(3, 2)),
    "contains": (lambda x: x * (1 + (7 in x) + 2 * (x[0] in x) + 4 * x[0].is_nonzero()), fixed(3, 2)),
    "index_put": (lambda mask: fixed(3).index_put((mask,), fixed(2)), MASKS),
    "cast_to_channels_last": (lambda x: x.float(memory_format=torch.channels_last).double(), fixed(3, 1, 2, 2, 2)),
    "roll": (lambda x: x.roll(1), fixed(3)),
    "rrelu": (F.rrelu, fixed(3, 2)),
    "channels_last": (lambda x: x.contiguous(memory_format=torch.channels_last), fixed(3, 1, 2, 2, 2)),
}


@pytest.mark.parametrize("name", NO_VMAP)
def test_vmap(name):
    fn, batch = NO_VMAP[name]
    expected = torch.stack([fn(sample) for sample in batch])
    with contextlib.suppress(RuntimeError):
        assert not torch.allclose(vmap(fn)(batch), expected), "stock torch is right now"
    with funcgrad.composable():
        assert_close(vmap(fn)(batch), expected)


@pytest.mark.parametrize(
    "fn", [lambda mask: torch.ones(3)[mask], lambda mask: mask.sum().item(), lambda mask: mask.equal(MASKS.tril()[0])]
)
def test_shapes_or_numbers_that_differ_between_samples_are_refused(fn):
    with funcgrad.composable(), pytest.raises(funcgrad.TransformError, match=r"torch\.where"):
        vmap(fn)(MASKS.tril())


def test_cdist_jacobian():
    x, y = torch.randn(2, 3, 2)
    expected = torch.autograd.functional.jacobian(lambda x: torch.cdist(x, y), x)
    assert relative_error(jacrev(torch.cdist)(x, y), expected) > 1e-2, "stock torch is right now"
    with funcgrad.composable():
        assert_close(jacrev(torch.cdist)(x, y), expected)


def test_cdist_on_many_points(monkeypatch):
    monkeypatch.setattr("funcgrad._rules.distances._LARGEST_DIFFERENCE_TENSOR", 0)
    x, v = torch.randn(2, 30, 2)
    fixed_points = x.clone()
    for f in [
        lambda x: (-(torch.cdist(x, fixed_points) ** 2)).exp().sum(),
        wavy(lambda x: torch.cdist(x, fixed_points + 1)),
    ]:
        assert_close(funcgrad.hvp(f, x, v), function_differences(f, x, v), 1e-6)


@pytest.mark.parametrize(
    "unit", [lambda x: F.normalize(x, eps=0.1), lambda x: x / x.norm(dim=1, keepdim=True).clamp(min=0.1)]
)
def test_normalising_a_zero_vector(unit):
    x, v = torch.randn(3, 2) * torch.tensor([[1], [0], [1]]), torch.randn(3, 2)
    assert_close(funcgrad.hvp(wavy(unit), x, v), function_differences(wavy(unit), x, v), 1e-6)


def test_constants_in_forward_mode():
    def gated(x):
        with torch.no_grad():
            gate = x.sin()
        return x * gate

    x, ones = torch.randn(3, 2), torch.ones(3, 2)
    lookup = lambda table: F.embedding(torch.arange(3), table, padding_idx=0)
    for fn, expected in [(gated, x.sin()), (lookup, ones.index_fill(0, torch.tensor([0]), 0))]:
        assert not torch.allclose(jvp(fn, (x,), (ones,))[1], expected), "stock torch is right now"
        with funcgrad.composable():
            assert_close(jvp(fn, (x,), (ones,))[1], expected)


def test_forward_mode_still_works_under_the_callers_no_grad():
    x = torch.randn(3)
    with funcgrad.composable(), torch.no_grad():
        assert_close(jvp(torch.sin, (x,), (x,))[1], x * x.cos())
        assert_close(forward_over_reverse(lambda x: x.sin().sum(), x, x), -x * x.sin())
    with torch.no_grad(), funcgrad.composable():
        assert_close(funcgrad.hvp(lambda x: x.sin().sum(), x, x), -x * x.sin())


@pytest.mark.float32
def test_arithmetic_on_a_float32_scalar():
    x, v, matrix = torch.randn(3, 2, 2)
    f = lambda x: (0.5 * (x @ matrix).sum() - 0.4) ** 2
    with pytest.raises(RuntimeError, match="dtype"):
        forward_over_reverse(f, x, v)
    assert_close(funcgrad.hvp(f, x, v), double_backward(f, x, v), 1e-6)


@pytest.mark.float32
def test_autocast_under_vmap():
    layer, x = torch.nn.Linear(3, 2), torch.randn(4, 5, 3)
    with torch.autocast("cpu"):
        assert vmap(layer)(x).dtype == torch.float32, "stock torch is right now"
        with funcgrad.composable():
            assert_close(vmap(layer)(x), layer(x), 1e-2)


def test_functional_call_on_a_submodule_registered_twice():
    def leaves_substitute():
        layer = torch.nn.Linear(2, 2)
        weight = layer.weight
        torch.func.functional_call(torch.nn.Sequential(layer, layer), {"0.weight": torch.eye(2)}, torch.ones(2))
        return layer.weight is not weight

    assert leaves_substitute(), "stock torch is right now"
    assert not funcgrad.composable()(leaves_substitute)()


@pytest.mark.parametrize(
    "norm", [lambda x: F.batch_norm(x, torch.zeros(4), torch.ones(4)), F.instance_norm], ids=["batch", "instance"]
)
def test_norm_of_one_sample_with_a_permuted_cotangent(norm):
    x, cotangent = torch.randn(1, 4, 3, 3, requires_grad=True), torch.randn(1, 9, 4)
    f = lambda x: (norm(x).flatten(2).transpose(1, 2) * cotangent).sum()
    (expected,) = torch.autograd.grad(f(torch.cat([x, x])) / 2, x)
    assert relative_error(torch.autograd.grad(f(x), x)[0], expected) > 1e-2, "stock torch is right now"

    model = Lambda(lambda m, scale: f(m.x * scale.item()), x=torch.nn.Parameter(x.detach()))
    with pytest.warns(funcgrad.FallbackWarning):
        sample_grads = funcgrad.per_sample_grads(model, torch.tensor([1.0, 2.0]), forward=lambda m, scale: m(scale))
    assert_close(sample_grads["x"][0], expected)


@pytest.mark.float32
def test_batch_norm_in_eval_mode_under_autocast():
    model, batch = sandwich(torch.nn.BatchNorm1d(4).eval())
    expected = loop_grads(model, batch)
    with torch.autocast("cpu"):
        assert_close(funcgrad.per_sample_grads(model, batch, forward=bowl), expected, 5e-2)


def test_masked_scatter_with_too_few_values_raises():
    with funcgrad.composable(), pytest.raises(RuntimeError, match="fewer entries"):
        vmap(lambda mask: torch.zeros(3).masked_scatter(mask, torch.ones(1)))(MASKS)


def test_batch_norm_still_updates_its_statistics():
    ours, stock, x = torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3), torch.randn(5, 3, 2)
    with funcgrad.composable():
        result = ours(x)
    assert_close(result, stock(x))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


@pytest.mark.parametrize("transform", [jacrev, torch.func.jacfwd])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_jacobian_through_batch_norm_updates_its_statistics_once(transform, momentum):
    ours, stock = (torch.nn.BatchNorm1d(3, momentum=momentum) for _ in range(2))
    x = torch.randn(5, 3)
    with pytest.raises(RuntimeError, match="captured Tensor"):
        transform(torch.nn.BatchNorm1d(3))(x)
    with funcgrad.composable():
        assert_close(transform(ours)(x), torch.autograd.functional.jacobian(stock, x))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


@pytest.mark.parametrize("transform", [jacrev, torch.func.jacfwd])
def test_only_constants_are_written_to_a_captured_tensor(transform):
    average, x = torch.ones(3), torch.randn(3)

    def tracked(x):
        result = x * average
        with torch.no_grad():
            average.lerp_(x, 0.5)
        return result

    with funcgrad.composable():
        assert_close(transform(tracked)(x), torch.eye(3))
        assert_close(average, (1 + x) / 2)
        with pytest.raises(RuntimeError, match="captured Tensor"):
            transform(lambda x: average.add_(x))(x)


class Passing(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


CONJUGATE_INSIDE = [torch.linalg.pinv, torch.pinverse, lambda a: torch.linalg.lstsq(a, a.cos()).solution]


def test_a_kernel_that_conjugates_inside_a_recording():
    f = lambda x: torch.linalg.pinv(torch.complex(*x)).real.sin().sum()
    x, v = torch.randn(2, 2, 3, 3)
    assert_close(funcgrad.hessian_operator(f, x) @ v, function_differences(f, x, v), 1e-7)


@pytest.mark.parametrize("solve", CONJUGATE_INSIDE, ids=["pinv", "pinverse", "lstsq"])
def test_a_kernel_that_conjugates_is_refused_under_the_users_dispatch_mode(solve):
    shift = torch.nn.Parameter(torch.randn(3, 2))
    model = Lambda(lambda m, x: solve(torch.complex(x[0], m.shift)).real, shift=shift)
    x = torch.randn(2, 3, 2)
    gradient = lambda: torch.autograd.grad(bowl(model, (x,)), shift)[0]
    expected, of_real = gradient(), solve(x)
    with Passing():
        assert not torch.allclose(gradient(), expected), "stock torch is right now"
        with pytest.raises(funcgrad.TransformError, match="Passing is active"):
            funcgrad.per_sample_grads(model, (x,), forward=bowl)
        with funcgrad.composable():
            assert_close(solve(x), of_real)
            with pytest.raises(funcgrad.TransformError, match="Passing is active"):
                gradient()
