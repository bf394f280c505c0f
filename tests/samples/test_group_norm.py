"""The fused backward of group normalisation, which keeps no activation for the gradients of weight and bias."""

import pytest
import torch
from torch import nn

import funcgrad
from tests import references as ref
from tests.primitives.test_attention import Watch


@pytest.mark.parametrize("images", [1, 2], ids=["one image a sample", "two"])
def test_one_fused_call_each_way_gives_each_samples_gradient(images):
    norm = nn.GroupNorm(2, 4)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    model = nn.Sequential(nn.Flatten(0, 1), nn.Conv2d(3, 4, 2), norm)
    batch = (torch.randn(3, images, 3, 4, 4),)
    with Watch() as watch:
        grads = funcgrad.per_sample_grads(model, batch, forward=ref.bowl, chunk_size=3, verify=False)
    ref.assert_close(grads, ref.loop_grads(model, batch))
    calls = [name for name in watch.operators if "group_norm" in name]
    assert calls == ["aten.native_group_norm.default", "aten.native_group_norm_backward.default"]
    assert "aten.repeat.default" in watch.operators, "the images were not read as channels of one"
