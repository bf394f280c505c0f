"""Hooks that change gradients, and wrappers around a model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import funcgrad
from tests import references as ref
from tests.samples.reductions import check_reductions

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook", "ignore:Using a non-full backward hook")


def tensor_hook(module, args, output):
    output.register_hook(lambda grad: grad.clamp(-0.02, 0.02))


HOOKS = {
    "full": lambda net: net.last.register_full_backward_hook(lambda m, into, out: (-2 * into[0],)),
    "pre": lambda net: net.first.register_full_backward_pre_hook(lambda m, out: (out[0].sin() * 3,)),
    "tensor": lambda net: net.first.register_forward_hook(tensor_hook),
    "parameter": lambda net: net.first.weight.register_hook(lambda grad: grad * torch.arange(3)),
}


@pytest.mark.parametrize("name", HOOKS)
def test_hooks_change_gradients_and_reductions(name):
    model, batch = ref.sandwich(torch.tanh)
    unhooked = ref.loop_grads(model, batch)
    HOOKS[name](model)
    expected = ref.loop_grads(model, batch)
    assert ref.relative_error(expected, unhooked) > 0.01
    ref.assert_close(funcgrad.per_sample_grads(model, batch, forward=ref.bowl), expected)
    check_reductions(model, batch, expected, 1e-9, forward=ref.bowl)


@pytest.mark.parametrize("name", ["full", "pre"])
def test_hvp_is_the_derivative_of_the_hooked_gradient(name):
    model, batch = ref.sandwich(torch.tanh)
    HOOKS[name](model)
    f, v = funcgrad.objective(model, batch, forward=ref.bowl), ref.direction(ref.trainable(model))
    ref.assert_close(funcgrad.hvp(f, f.params, v), ref.differences(model, batch, v), 1e-7)


def test_a_deprecated_hook_takes_the_loop():
    model, batch = ref.sandwich(torch.tanh)
    model.last.register_backward_hook(lambda m, into, out: (into[0], -into[1], into[2]))
    with pytest.warns(funcgrad.FallbackWarning, match="register_full_backward_hook"):
        ref.assert_close(funcgrad.per_sample_grads(model, batch, forward=ref.bowl), ref.loop_grads(model, batch))


@pytest.fixture
def world(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 2))

    def forward(self, x):
        return self.net(x)


def compiled_in_place(model):
    model.compile(backend="aot_eager")
    return model


WRAPPERS = {
    "compile": lambda model: torch.compile(model, backend="aot_eager"),
    "compile_fullgraph": lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
    "compile_in_place": compiled_in_place,
    "data_parallel": nn.DataParallel,
    "distributed": nn.parallel.DistributedDataParallel,
}


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.usefixtures("world")
def test_wrapped_models(name):
    # `DataParallel` moves its module to a GPU wherever there is one.
    device = "cuda" if name == "data_parallel" and torch.cuda.is_available() else "cpu"
    plain, batch = Scaled().to(device), (torch.randn(5, 3).to(device), torch.randint(2, (5,)).to(device))
    forward, model = (lambda m, b: F.cross_entropy(m(b[0]), b[1])), WRAPPERS[name](copy.deepcopy(plain))
    forward(model, batch).backward()
    v = {key: t.to(device) for key, t in ref.direction(ref.trainable(plain)).items()}
    named = {"x": batch[0], "labels": batch[1]}
    f = funcgrad.objective(model, named)
    sample_grads, product = funcgrad.per_sample_grads(model, named), funcgrad.hvp(f, f.params, funcgrad.ravel(v))
    ref.assert_close(list(sample_grads.values()), list(ref.loop_grads(plain, batch, forward).values()))
    ref.assert_close(product, funcgrad.ravel(ref.differences(plain, batch, v, forward)), 1e-7)
    ref.assert_close(
        ref.gradient(model, batch, forward), dict(zip(sample_grads, ref.gradient(plain, batch, forward).values()))
    )


def test_a_lazy_module_is_refused_until_it_has_run():
    model, batch = nn.LazyLinear(2), (torch.randn(5, 3), torch.randint(2, (5,)))
    with pytest.raises(ValueError, match="lazy module that has not run"):
        funcgrad.per_sample_grads(model, batch)
    model(batch[0])
    assert funcgrad.per_sample_grads(model, batch)["weight"].shape == (5, 2, 3)
