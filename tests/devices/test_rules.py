"""Rules for what only an accelerator does: fused dropout and RMSNorm, cuDNN's recurrent layers, and its autocast."""

import copy
import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, jacrev, jvp, vmap
from torch.utils.checkpoint import checkpoint

import funcgrad
from tests import references as ref


def on_cpu(results):
    return {name: t.cpu().double() for name, t in results.items()}


@pytest.mark.float32
@pytest.mark.parametrize("checkpointed", [False, True])
def test_all_chunks_of_a_product_see_the_mask_of_plain_torch(accelerator, checkpointed):
    dropped = lambda h: F.dropout(h.T.tanh(), 0.5).T
    model, (x,) = ref.sandwich((lambda h: funcgrad.checkpoint(dropped, h)) if checkpointed else dropped, width=64)
    v = {name: t.to(accelerator) for name, t in ref.direction(ref.trainable(model)).items()}
    model, batch = model.to(accelerator), (x.to(accelerator),)
    f = funcgrad.objective(model, batch, forward=ref.bowl)

    torch.manual_seed(1)
    products = funcgrad.hvp(f, f.params, {name: t.expand(3, *t.shape) for name, t in v.items()}, chunk_size=2)
    model.middle = dropped
    torch.manual_seed(1)
    expected = ref.double_backward(model, batch, v)
    for column in range(3):
        ref.assert_close({name: t[column] for name, t in products.items()}, expected, 1e-4)


@pytest.mark.float32
def test_a_replay_under_one_more_vmap_sees_the_same_masks(accelerator):
    def dropped(x):
        y = funcgrad.checkpoint(lambda x: F.dropout(x, 0.5), x)
        return y, y

    x = torch.ones(3, 16, device=accelerator)
    jacobians, outputs = vmap(jacrev(dropped, has_aux=True), randomness="different")(x)
    ref.assert_close(jacobians.cpu(), outputs.cpu().diag_embed())
    assert outputs.cpu().unique().tolist() == [0, 2] and not torch.equal(outputs[0], outputs[1])


@pytest.mark.float32
def test_a_gradient_inside_the_forward_pass_goes_through_a_checkpoint(accelerator):
    """On the device's own thread, its tangent would wait for ever for the lock on forward mode."""

    def forces(model, x, run):
        x = x.detach().requires_grad_()
        energy = run(torch.sin, model(x)).square().sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0].square().mean()

    model, x = nn.Linear(3, 4), torch.randn(5, 3)
    v = ref.direction(ref.trainable(model))
    expected = ref.double_backward(model, x, v, lambda model, x: forces(model, x, lambda fn, h: fn(h)))
    checkpointed = lambda model, x: forces(model, x, functools.partial(checkpoint, use_reentrant=False))
    f = funcgrad.objective(model.to(accelerator), x.to(accelerator), forward=checkpointed)
    product = funcgrad.hvp(f, f.params, {name: t.to(accelerator) for name, t in v.items()})
    ref.assert_close({name: t.cpu() for name, t in product.items()}, expected, 1e-4)


def recurrent(kind):
    return ref.Lambda(
        lambda m, h: m.cell(h.view(-1, 2, 2))[0].flatten(1), cell=kind(2, 2, 2, batch_first=True, dropout=0.5)
    )


LAYERS = {
    "rms_norm": lambda: nn.RMSNorm(4),
    "lstm": lambda: recurrent(nn.LSTM),
    "gru": lambda: recurrent(nn.GRU),
}


def needs_a_loop(model, batch):
    return ref.bowl(model, batch) + 0 * batch[0].sum().item()


@pytest.mark.only_on("cuda")
@pytest.mark.float32
@pytest.mark.parametrize("name", LAYERS)
def test_fused_layers_in_eval_mode(accelerator, name):
    model, (x,) = ref.sandwich(LAYERS[name]())
    plain, v = copy.deepcopy(model.eval()).double(), ref.direction(ref.trainable(model))
    rows = ref.loop_grads(plain, (x.double(),))
    product = ref.double_backward(plain, (x.double(),), on_cpu(v))

    model, batch = model.to(accelerator), (x.to(accelerator),)
    f = funcgrad.objective(model, batch, forward=ref.bowl)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        ref.assert_close(on_cpu(funcgrad.per_sample_grads(model, batch, forward=ref.bowl)), rows, 1e-3)
        ref.assert_close(on_cpu(funcgrad.hvp(f, f.params, {n: t.to(accelerator) for n, t in v.items()})), product, 1e-3)
        with pytest.warns(funcgrad.FallbackWarning):
            ref.assert_close(on_cpu(funcgrad.per_sample_grads(model, batch, forward=needs_a_loop)), rows, 1e-3)


def labels(x):
    return torch.arange(len(x), device=x.device)


def statistics(x):
    return [torch.ones(4, device=x.device)] * 2


# Each takes the half-precision result of a linear layer.
UNDER_AUTOCAST = {
    "layer_norm": lambda x: F.layer_norm(x, (4,), *statistics(x)),
    "group_norm": lambda x: F.group_norm(x, 1, *statistics(x)),
    "batch_norm": lambda x: F.batch_norm(x, *statistics(x), *statistics(x)),
    "instance_norm": lambda x: F.instance_norm(x[None]),
    "rms_norm": lambda x: F.rms_norm(x, (4,), eps=1e-3),
    "silu": F.silu,
    "mish": F.mish,
    "cross_entropy": lambda x: F.cross_entropy(x, labels(x)),
    "smoothed": lambda x: F.cross_entropy(x, labels(x), label_smoothing=0.1),
    "mse_loss": lambda x: F.mse_loss(x, x.cos()),
    "huber_loss": lambda x: F.huber_loss(x, x.cos()),
    "multi_margin_loss": lambda x: F.multi_margin_loss(x, labels(x)),
    "cdist": lambda x: torch.cdist(x, x.cos()),
    "pdist": F.pdist,
    "dist": lambda x: torch.dist(x, x.cos()),
    "grid_sample": lambda x: F.grid_sample(x[None, None], x.view(1, 3, 2, 2).tanh(), align_corners=False),
}


@pytest.mark.float32
@pytest.mark.parametrize("name", UNDER_AUTOCAST)
def test_a_rule_has_the_precision_that_autocast_gives_its_call(accelerator, name):
    x, weight = torch.randn(3, 4, device=accelerator), torch.randn(4, 4, device=accelerator) / 2
    call = lambda x: UNDER_AUTOCAST[name](F.linear(x, weight))
    loss = lambda x: ((y := call(x)).float().sin().sum(), y)
    with torch.autocast(accelerator.type, torch.float16), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        leaf = x.clone().requires_grad_()
        total, expected = loss(leaf)
        (slope,) = torch.autograd.grad(total, leaf)
        with funcgrad.composable():
            (found_slope, found), (product, _) = jvp(grad(loss, has_aux=True), (x,), (x,))
    ref.assert_close((found, found_slope), (expected, slope), 3e-2)
    ref.assert_close(product, funcgrad.hvp(lambda x: loss(x)[0], x, x), 5e-2)


@pytest.mark.only_on("cuda")
@pytest.mark.float32
def test_experts_on_the_fused_kernel(accelerator):
    x, matrices = torch.randn(2, 6, 16), torch.randn(3, 16, 8) / 4
    ends = torch.tensor([[2, 2, 6], [1, 4, 6]], dtype=torch.int32)
    slopes = vmap(grad(lambda w, x, ends: torch._grouped_mm(x, w, ends).sin().sum(), (0, 1)), (None, 0, 0))
    with funcgrad.composable():
        found = slopes(*(t.to(accelerator, torch.bfloat16) for t in (matrices, x)), ends.to(accelerator))
        ref.assert_close([t.cpu().float() for t in found], list(slopes(matrices, x, ends)), 5e-2)
