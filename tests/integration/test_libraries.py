"""Real libraries with habits of their own. These tests need the `sweep` extra."""

import importlib.util

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import funcgrad
from tests import references as ref
from tests.sweep import libraries
from tests.sweep.judge import FALLBACK, FAST, faults, judge, rank
from tests.sweep.libraries import library, mace_loss, mace_model, molecules

pytestmark = [
    pytest.mark.skipif(importlib.util.find_spec("mace") is None, reason="needs the sweep extra"),
    pytest.mark.filterwarnings("ignore"),
]


@pytest.mark.parametrize("name", ["diffusers AutoencoderKL", "x-transformers Encoder", "torchdiffeq rk4"])
def test_in_training(name):
    (case,) = libraries.cases(name, 1, 1)
    verdicts = judge(case)
    assert not faults(case, verdicts) and {rank(text) for text in verdicts.values()} <= {FAST, FALLBACK}


def gradient(model, batch, forward):
    return funcgrad.ravel(ref.grad_by_name(forward(model, batch.clone()), ref.trainable(model)))


def differences(model, batch, forward, v, step=1e-6):
    sides, own = [], funcgrad.ravel(ref.trainable(model)).detach()
    for shift in (step, -step, 0):
        nn.utils.vector_to_parameters(own + shift * v, ref.trainable(model).values())
        sides.append(gradient(model, batch, forward))
    return (sides[0] - sides[1]) / (2 * step)


def force_loss(model, batch):
    return F.mse_loss(model(batch.to_dict(), training=True)["forces"], batch.forces)


@pytest.mark.parametrize("verify", [False, None])
def test_mace_with_its_own_batches(verify):
    model, data = mace_model(), molecules([3, 2, 4, 3])
    loader = lambda size: library("mace.tools.torch_geometric").dataloader.DataLoader(data, batch_size=size)
    (whole,), options = loader(4), {"forward": mace_loss, "verify": verify}
    rows = torch.stack([gradient(model, one, mace_loss) for one in loader(1)])
    ref.assert_close(funcgrad.ravel(funcgrad.per_sample_grads(model, whole, **options), start_dim=1), rows, 1e-9)
    ref.assert_close(funcgrad.per_sample_norms(model, loader(3), **options), rows.norm(dim=1), 1e-9)
    assert not whole.positions.requires_grad

    v = torch.randn(rows.shape[1])
    f = funcgrad.objective(model, whole, **options)
    ref.assert_close(f(f.params), mace_loss(model, whole.clone()))
    ref.assert_close(funcgrad.hvp(f, f.params, v), differences(model, whole, mace_loss, v), 1e-6)
    f = funcgrad.objective(model, loader(3), forward=force_loss, verify=verify)
    ref.assert_close(funcgrad.hvp(f, f.params, v), differences(model, whole, force_loss, v), 1e-6)
    # Its usual loss adds a mean over molecules to a mean over atoms.
    f = funcgrad.objective(model, loader(2), **options)
    with pytest.raises(ValueError, match="Pass weight="):
        funcgrad.hvp(f, f.params, v)


def with_mup():
    mup = library("mup")
    make = lambda width: nn.Sequential(nn.Linear(3, width), nn.Tanh(), mup.MuReadout(width, 2))
    return mup.set_base_shapes(make(8), make(2), delta=make(4))


def with_eight_bits():
    layer = library("bitsandbytes").nn.Linear8bitLt(8, 8, has_fp16_weights=False)
    layer.load_state_dict(nn.Linear(8, 8).state_dict())
    return nn.Sequential(nn.Linear(3, 8), layer.to("cpu"), nn.Tanh(), nn.Linear(8, 2))


@pytest.mark.float32
@pytest.mark.parametrize("verify", [False, None])
@pytest.mark.parametrize("make", [with_mup, with_eight_bits])
def test_parameters_with_attributes_and_classes(make, verify):
    model, batch = make(), (torch.randn(5, 3),)
    found = [funcgrad.per_sample_grads(model, batch, forward=ref.bowl, verify=verify) for _ in range(2)]
    ref.assert_close(found, [ref.loop_grads(model, batch)] * 2, 1e-5)
