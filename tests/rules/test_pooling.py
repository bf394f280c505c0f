"""The quick kernel for average pooling gives what torch's does."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import funcgrad
from funcgrad._rules import pooling
from tests import references as ref
from tests.compositions import compose


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setattr(pooling, "FEWEST_ENTRIES", 0)
    with mock.patch.object(pooling, "MeanOfBlocks", wraps=pooling.MeanOfBlocks) as spy:
        yield spy


@pytest.mark.parametrize(
    "steps", [("jvp", "jvp"), ("grad", "vmap"), ("grad", "grad"), ("grad", "jvp", "vmap")], ids="-".join
)
def test_compositions(steps, kernel):
    pool, args = lambda x: F.avg_pool2d(x.sin(), 2).cos(), (torch.randn(2, 3, 4, 6),)
    with funcgrad.composable():
        found = compose(pool, args, steps, [True])
    ref.assert_close(found, compose(pool, args, steps, [True]))
    assert kernel.called


@pytest.mark.parametrize("options", [{"stride": 1}, {"padding": 1}, {"divisor_override": 3}])
def test_other_windows_are_left_to_torch(options, kernel):
    pool, x = torch.vmap(nn.AvgPool2d(2, **options)), torch.randn(2, 3, 4, 6)
    with funcgrad.composable():
        found = pool(x)
    assert torch.equal(found, pool(x)) and not kernel.called


def test_an_operator_records_and_saves_it(kernel, tmp_path):
    model, batch = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh(), nn.AvgPool2d(2)), (torch.randn(3, 1, 6, 8),)
    f = funcgrad.objective(model, batch, forward=ref.bowl)
    v = ref.direction(f.params)
    funcgrad.hessian_operator(f).save(tmp_path / "operator.safetensors")
    ref.assert_close(funcgrad.load(tmp_path / "operator.safetensors") @ v, ref.double_backward(model, batch, v))
    assert kernel.called
