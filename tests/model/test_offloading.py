"""accelerate keeps an offloaded parameter on the meta device, and loads it for each forward pass."""

import copy

import accelerate
import pytest
import torch
from torch import nn

import funcgrad
from tests import references as ref


def test_only_parameters_in_memory_can_be_differentiated(tmp_path):
    plain = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    places = {"0": "cpu", "1": "cpu", "2": "disk"}
    model = accelerate.dispatch_model(copy.deepcopy(plain), places, offload_dir=tmp_path, main_device="cpu")
    batch = torch.randn(5, 3), torch.randint(2, (5,))
    for params in None, dict(plain.named_parameters()):
        with pytest.raises(ValueError, match=r"2\.weight.*offloaded.*params="):
            funcgrad.per_sample_grads(model, batch, params=params)
    with pytest.warns(funcgrad.FallbackWarning, match="accelerate"):
        found = funcgrad.per_sample_grads(model, batch, params="0.*")
    ref.assert_close(found, funcgrad.per_sample_grads(plain, batch, params="0.*"))
    assert model[2].weight.is_meta
    ref.assert_close(model(batch[0]), plain(batch[0]))
