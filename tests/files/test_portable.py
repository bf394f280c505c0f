"""Steps as CUDA records them run on a CPU, whose kernels refuse those operands or lack those forms."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from funcgrad._files import portable
from funcgrad._programs import steps
from tests import references as ref

aten = torch.ops.aten


def statistics(x, axes):
    return x.float().mean(axes, keepdim=True), (x.float().var(axes, correction=0, keepdim=True) + 1e-5).rsqrt()


def layer_norm(g, x, w):
    args = [g, x, [4], *statistics(x, 1), w, w, [True, True, False]]
    return aten.native_layer_norm_backward.default, args, lambda x, w: F.layer_norm(x, [4], w)


def group_norm(g, x, w):
    args = [g, x, *statistics(x, 1), w, 6, 4, 1, 1, [True, True, False]]
    return aten.native_group_norm_backward.default, args, lambda x, w: F.group_norm(x, 1, w)


def batch_norm(g, x, w):
    mean, rstd = (t[0] for t in statistics(x, 0))
    args = [x, g, w, None, None, mean, rstd, 1e-5, torch.empty(0)]
    return aten.cudnn_batch_norm_backward.default, args, lambda x, w: F.batch_norm(x, None, None, w, training=True)


def rms_norm(g, x, w):
    args = [g, x, [4], (x.float().square().mean(1, keepdim=True) + 1e-5).rsqrt(), w, [True, True]]
    return aten._fused_rms_norm_backward.default, args, lambda x, w: F.rms_norm(x, [4], w, 1e-5)


def log_sigmoid(g, x, w):
    return aten.log_sigmoid_backward.default, [g, x, x.new_empty(0)], lambda x, w: F.logsigmoid(x)


def softmax_to_float32(g, x, w):
    args = [g.float(), x.float().softmax(1), 1, x.dtype]
    return aten._softmax_backward_data.default, args, lambda x, w: x.softmax(1)


CASES = itertools.product([layer_norm, group_norm, batch_norm, rms_norm, log_sigmoid], [torch.bfloat16, torch.float16])


@pytest.mark.parametrize(("case", "dtype"), [*CASES, (softmax_to_float32, torch.float16)])
def test_a_backward_step_of_cudas_runs_on_a_cpu(case, dtype):
    g, x, w = torch.randn(6, 4).to(dtype), torch.randn(6, 4).to(dtype), torch.randn(4).to(dtype)
    target, args, forward = case(g, x, w)
    name, args = steps.as_step(target, args)
    assert steps.is_allowed(name)
    found = portable.operation(name)(*args)
    found = [found] if isinstance(found, torch.Tensor) else found[:2]
    expected = torch.func.vjp(forward, x.double(), w.double())[1](g.double())
    for actual, wanted in zip(found, expected):
        assert actual.dtype == dtype
        ref.assert_close(actual.double(), wanted, 2 * torch.finfo(dtype).eps)


def test_a_product_with_float32_sums_runs_on_a_cpu():
    left, right = torch.randn(2, 5, 5).bfloat16()
    found = portable.operation("aten.mm.dtype")(left, right, torch.float32)
    assert found.dtype == torch.float32
    ref.assert_close(found.double(), left.double() @ right.double(), 1e-6)
