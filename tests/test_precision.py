"""Half precision, autocast and devices: the same as a plain loop in the same setting, in the same dtypes."""

import contextlib
import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

import funcgrad
from tests import references as ref
from tests.architectures import ARCHITECTURES

pytestmark = [pytest.mark.float32, pytest.mark.filterwarnings("ignore:Full backward hook")]

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
MODELS = [
    "gpt2",
    "llama_lora_checkpointed",
    "transformer",
    "group_norm",
    "conv1d_same",
    "tied",
    "lstm",
    "bag_sparse",
    "ctc",
]
NO_STOCK_HALF = "lstm", "bag_sparse", "ctc"
# bfloat16 has eight bits, and a second derivative passes through several times as many roundings.
ROWS, PRODUCTS = 0.03, 0.06


def placed(name, device, dtype=torch.float32):
    model, batch, forward = ARCHITECTURES[name].make()
    move = lambda t: t.to(device, dtype if t.is_floating_point() else t.dtype)
    return model.to(device, dtype), tree_map(move, batch), forward


def in_float64(model, batch):
    model = copy.deepcopy(model).double()
    if getattr(model, "is_gradient_checkpointing", False):
        model.gradient_checkpointing_disable()
    return model, tree_map(lambda t: t.double() if t.is_floating_point() else t, batch)


def like(values, others):
    return {name: values[name].to(others[name]) for name in others}


@each_device
@pytest.mark.parametrize("setting", ["bfloat16", "autocast_around", "autocast_inside"])
@pytest.mark.parametrize("name", [name for name in MODELS if name not in NO_STOCK_HALF])
def test_half_precision(name, setting, device):
    model, batch, plain = placed(name, device, torch.bfloat16 if setting == "bfloat16" else torch.float32)
    cast = lambda wanted: torch.autocast(device, torch.bfloat16) if setting == wanted else contextlib.nullcontext()

    def forward(model, batch):
        with cast("autocast_inside"):
            return plain(model, batch)

    v = ref.direction(ref.trainable(model))
    v = like(v, ref.trainable(model))
    exact = like(ref.double_backward(*in_float64(model, batch), tree_map(torch.Tensor.double, v), plain), v)
    with cast("autocast_around"):
        expected, loss = ref.loop_grads(model, batch, forward), forward(model, batch)
        rows, losses = funcgrad.per_sample_grads_and_losses(model, batch, forward=forward)
        norms = funcgrad.per_sample_norms(model, batch, forward=forward)
        f = funcgrad.objective(model, batch, forward=forward)
        H, product = funcgrad.hessian_operator(f), funcgrad.hvp(f, f.params, v)
    ref.assert_close(rows, expected, ROWS)
    ref.assert_close(norms, torch.cat([t.flatten(1).float() for t in expected.values()], 1).norm(dim=1), ROWS)
    assert losses.dtype == loss.dtype
    ref.assert_close(product, exact, PRODUCTS)
    ref.assert_close(H @ v, exact, PRODUCTS)


@each_device
def test_solvers_on_a_bfloat16_model(device):
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).to(device, torch.bfloat16)
    x, y = torch.randn(32, 8).to(device, torch.bfloat16), torch.randint(4, (32,)).to(device)
    H = funcgrad.hessian_operator(funcgrad.objective(model, (x, y)))
    exact = funcgrad.hessian_operator(funcgrad.objective(*in_float64(model, (x, y)))).to_dense()
    top = funcgrad.eigenpairs(H, 2)
    ref.assert_close(top.values, torch.linalg.eigvalsh(exact).flip(0)[:2].float(), PRODUCTS)
    ref.assert_close(top.vectors.T @ top.vectors, torch.eye(2, device=device), 1e-5)
    estimate = funcgrad.trace(H)
    assert abs(estimate.value - exact.trace()) < 4 * estimate.stderr + PRODUCTS * exact.trace()


@needs_cuda
@pytest.mark.parametrize("name", MODELS)
def test_cuda_agrees_with_the_cpu(name):
    def results(device):
        model, batch, forward = placed(name, device, torch.float64)
        f, options = funcgrad.objective(model, batch, forward=forward), {"forward": forward}
        v = like(ref.direction(f.params), f.params)
        funcgrad.hessian_operator(f).save(file := io.BytesIO())
        return [
            funcgrad.per_sample_grads(model, batch, **options),
            funcgrad.clipped_grad_sum(model, batch, max_norm=0.1, **options).grads,
            funcgrad.grad_gram(model, batch, **options),
            funcgrad.projected_grads(model, batch, dim=8, **options),
            funcgrad.hvp(f, f.params, v),
            funcgrad.load(io.BytesIO(file.getvalue()), device=device) @ v,
        ]

    ref.assert_close(tree_map(torch.Tensor.cpu, results("cuda")), results("cpu"), 1e-5)


@each_device
def test_dropout_is_replayed_on_the_device(device):
    def block(h):
        heads = F.dropout(h, 0.3).view(1, 1, -1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3).view_as(h)

    model, (x,) = ref.sandwich(lambda h: checkpoint(block, h, use_reentrant=False))
    H = funcgrad.hessian_operator(funcgrad.objective(model.to(device), (x.to(device),), forward=ref.bowl))
    dense = H.to_dense(chunk_size=5)
    ref.assert_close(dense, dense.T, 1e-5)
    ref.assert_close(H.to_dense(), dense, 1e-5)


@pytest.mark.parametrize("name", ["transformer", "group_norm", "tied", "lstm", "bag_sparse", "ctc"])
def test_nothing_follows_the_default_device(name):
    """With the default on "meta", a tensor that is made without a device cannot meet the model's."""
    model, batch, forward = placed(name, "cpu")

    def on_cpu(model, batch):
        with torch.device("cpu"):
            return forward(model, batch)

    def results():
        f, options = funcgrad.objective(model, batch, forward=on_cpu), {"forward": on_cpu}
        H, generator = funcgrad.hessian_operator(f), torch.Generator().manual_seed(0)
        return [
            funcgrad.per_sample_grads(model, batch, **options),
            funcgrad.clipped_grad_sum(model, batch, max_norm=0.1, **options).grads,
            funcgrad.grad_moments(model, batch, **options).variance,
            funcgrad.grad_gram(model, batch, **options),
            funcgrad.grad_dots(model, batch, direction=f.params, **options),
            funcgrad.projected_grads(model, batch, dim=8, **options),
            funcgrad.hvp(f, f.params, f.params),
            funcgrad.eigenpairs(H, 2, generator=generator).values,
            funcgrad.trace(H, products=12, generator=generator).value,
            funcgrad.diagonal(H, products=12, generator=generator).value,
            funcgrad.spectral_density(H, steps=4, probes=2, generator=generator).nodes,
            funcgrad.solve(H.damped(50), f.params).x,
        ]

    expected = results()
    with torch.device("meta"):
        found = results()
    ref.assert_close(found, expected, 1e-5)


def looks_at_its_weight_first(model, batch):
    """As a spectral norm does. Autocast keeps the cast of the weight that it makes with grad mode off."""
    x, weight = batch[0][None], model.weight
    with torch.no_grad():
        shift = torch.bmm(x, weight).mean(-1, keepdim=True)
    return (torch.bmm(x, weight).float() - shift).tanh().square().mean()


@each_device
@pytest.mark.parametrize("place", ["around", "inside"])
def test_a_weight_that_autocast_first_casts_under_no_grad_keeps_its_derivatives(place, device):
    model = nn.ParameterDict({"weight": torch.randn(1, 4, 3, device=device)})
    batch = (torch.randn(5, 4, device=device),)
    v = like(ref.direction(ref.trainable(model)), ref.trainable(model))
    forward = looks_at_its_weight_first
    rows, product = ref.loop_grads(model, batch, forward), ref.double_backward(model, batch, v, forward)
    if place == "inside":
        forward = torch.autocast(device, torch.bfloat16)(forward)
    with torch.autocast(device, torch.bfloat16, enabled=place == "around"):
        ref.assert_close(funcgrad.per_sample_grads(model, batch, forward=forward), rows, ROWS)
        f = funcgrad.objective(model, batch, forward=forward)
        ref.assert_close(funcgrad.hvp(f, f.params, v), product, PRODUCTS)
        ref.assert_close(funcgrad.hessian_operator(f) @ v, product, PRODUCTS)
