"""Several energies per molecule, and forces for all of them from one batched gradient in the forward pass."""

from contextlib import nullcontext

import pytest
import torch
from torch import Tensor, nn

import funcgrad
from tests import references as ref

OUTPUTS, ATOMS = 3, 4


@torch.jit.script
def scatter_sum(src: Tensor, index: Tensor) -> Tensor:
    out = torch.zeros([int(index.max()) + 1, src.shape[1]], dtype=src.dtype)
    return out.scatter_add_(0, index.unsqueeze(1).expand_as(src), src)


def batched(energy, positions):
    y = energy(positions.requires_grad_())
    basis = torch.eye(OUTPUTS)[:, None].expand(-1, len(y), -1)
    return torch.autograd.grad(y, positions, basis, create_graph=True, is_grads_batched=True)[0]


def looped(energy, positions):
    y = energy(positions.requires_grad_())
    return torch.stack([torch.autograd.grad(column.sum(), positions, create_graph=True)[0] for column in y.T])


GRADIENTS = {"is_grads_batched": batched, "output_grads": lambda energy, x: funcgrad.output_grads(energy, x)[1]}
POOLS = {"scripted": scatter_sum, "scatter": lambda src, index: funcgrad.scatter(src, index, 0)}


class ForceField(nn.Module):
    def __init__(self, gradient, pool):
        super().__init__()
        self.gradient, self.pool = gradient, pool
        self.message = nn.Sequential(nn.Linear(1, 6), nn.SiLU())
        self.readout = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, OUTPUTS, bias=False))

    def energy(self, positions):
        molecules = torch.arange(len(positions))
        pairs = (~torch.eye(ATOMS, dtype=torch.bool)).nonzero()
        sender, receiver = (pairs + ATOMS * molecules[:, None, None]).flatten(0, 1).T
        atoms = positions.flatten(0, 1)
        messages = self.message((atoms[sender] - atoms[receiver]).norm(dim=-1, keepdim=True))
        return self.pool(self.readout(self.pool(messages, receiver)), molecules.repeat_interleave(ATOMS))

    def forward(self, positions):
        return -self.gradient(self.energy, positions.detach()).transpose(0, 1)


def force_loss(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


@pytest.fixture(params=[(g, p) for g in GRADIENTS for p in POOLS], ids="-".join)
def models(request):
    model = ForceField(GRADIENTS[request.param[0]], POOLS[request.param[1]])
    twin = ForceField(looped, lambda src, index: (torch.arange(index.max() + 1)[:, None] == index).double() @ src)
    twin.load_state_dict(model.state_dict())
    return model, twin, (torch.randn(3, ATOMS, 3), torch.randn(3, OUTPUTS, ATOMS, 3))


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize("anomaly", [False, True])
def test_twenty_training_steps(models, anomaly):
    model, twin, batch = models
    for _ in range(20):
        with torch.autograd.set_detect_anomaly(anomaly), funcgrad.composable():
            found = ref.gradient(model, batch, force_loss)
        expected = ref.gradient(twin, batch, force_loss)
        ref.assert_close(found, expected)
        for net, grads in ((model, found), (twin, expected)):
            for name, p in net.named_parameters():
                p.data -= 0.05 * grads[name]


def test_rows_and_products(models):
    model, twin, batch = models
    # No rule reaches the in-place scatter inside scripted code.
    with pytest.warns(funcgrad.FallbackWarning, match="TorchScript") if model.pool is scatter_sum else nullcontext():
        rows = funcgrad.per_sample_grads(model, batch, forward=force_loss)
    ref.assert_close(rows, ref.loop_grads(twin, batch, force_loss))
    f = funcgrad.objective(model, batch, forward=force_loss)
    v = ref.direction(f.params)
    ref.assert_close(funcgrad.hvp(f, f.params, v), ref.differences(twin, batch, v, force_loss), 1e-7)


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected")
def test_anomaly_mode_still_finds_nan():
    with torch.autograd.detect_anomaly(), funcgrad.composable(), pytest.raises(RuntimeError, match="nan"):
        batched(lambda x: x.sqrt(), -torch.ones(1, OUTPUTS))


def test_output_grads_under_no_grad_and_of_a_container():
    x = {"a": torch.randn(2), "b": torch.randn(2)}
    with torch.no_grad():
        y, grads = funcgrad.output_grads(lambda x: x["a"] * x["b"], x)
    ref.assert_close(grads, {"a": x["b"].diag(), "b": x["a"].diag()})
    assert not (y.requires_grad or grads["a"].requires_grad)


def test_output_grads_bad_arguments():
    with pytest.raises(ValueError, match="last axis"):
        funcgrad.output_grads(torch.sum, torch.ones(2))
    with pytest.raises(TypeError, match="no gradient"):
        funcgrad.output_grads(torch.sin, torch.arange(2))
