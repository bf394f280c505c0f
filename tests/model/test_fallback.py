import copy
import inspect

import pytest
import torch
from torch import nn

import funcgrad
from tests import references as ref


class Branch(nn.Module):
    def forward(self, h):
        return h.sin() if h[0, 0] > h[0, 1] else h.tanh()


def test_one_warning_names_the_module_line_and_cause():
    model, batch = ref.sandwich(Branch())
    batch = (torch.randn(12, 3) * 5,)
    with pytest.warns(funcgrad.FallbackWarning) as caught:
        rows = funcgrad.per_sample_grads(model, batch, forward=ref.bowl, chunk_size=5)
    ref.assert_close(rows, ref.loop_grads(model, batch))
    (warning,) = caught
    line = inspect.getsourcelines(Branch.forward)[1] + 1
    for fact in ("module 'middle' (Branch)", f"test_fallback.py:{line}", "data-dependent control flow", "loop"):
        assert fact in str(warning.message)
    assert warning.filename == __file__


def test_a_bug_in_the_model_surfaces_as_itself():
    model, _ = ref.sandwich(torch.tanh)
    with pytest.raises(RuntimeError, match=r"shapes cannot be multiplied \(1x7 and 3x4\)") as caught:
        funcgrad.per_sample_grads(model, (torch.randn(5, 7),), forward=ref.bowl)
    assert type(caught.value) is RuntimeError


def test_an_input_changed_after_use_gives_the_true_gradient():
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    model = ref.Lambda(lambda m, x: m.layer(x).sum() * x.mul_(2).sum(), layer=layer)
    twin = ref.Lambda(lambda m, x: m.layer(x).sum() * (2 * x).sum(), layer=layer)
    ref.assert_close(funcgrad.per_sample_grads(model, x), ref.loop_grads(twin, x, lambda m, x: m(x)))


def test_no_route_for_a_second_derivative():
    x = torch.randn(4, 1, 3)
    with pytest.raises(funcgrad.TransformError, match=r"(?s)ctc_loss.*register_rule.*test_fallback.py"):
        funcgrad.hvp(lambda x: torch._ctc_loss(x, torch.tensor([[1]]), [4], [1])[0].sum(), x, x)


@pytest.mark.parametrize("script", [False, True])
@pytest.mark.parametrize("sizes", [(5,), (3, 3), (2, 4, 2, 3)])
def test_batch_norm_within_the_items_of_samples(sizes, script, recwarn):
    plain, _ = ref.sandwich(nn.BatchNorm1d(4))
    model, items = copy.deepcopy(plain), [(torch.randn(size, 3),) for size in sizes]
    model.middle = torch.jit.script(model.middle) if script else model.middle
    before = ref.fingerprint(model)
    grads = funcgrad.per_sample_grads(model, funcgrad.Samples(items), forward=ref.bowl)
    assert ref.fingerprint(model) == before
    assert script or not recwarn.list
    for i, item in enumerate(items):
        ref.assert_close({name: own[i] for name, own in grads.items()}, ref.gradient(plain, item, ref.bowl))


def test_batch_norm_is_refused_for_an_item_of_one_row():
    model, items = nn.BatchNorm1d(2), [torch.randn(3, 2, 4), torch.randn(1, 2, 5)]
    with pytest.raises(funcgrad.TransformError, match="mixes the samples"):
        funcgrad.per_sample_grads(model, funcgrad.Samples(items), lambda output: output.exp().mean())


@pytest.mark.parametrize("script", [False, True])
def test_batch_norm_is_refused_by_name(script):
    layer = nn.BatchNorm1d(4)
    model, batch = ref.sandwich(torch.jit.script(layer) if script else layer)
    with pytest.raises(funcgrad.TransformError, match=r"(?s)model.eval\(\).*module 'middle' \(BatchNorm1d\)"):
        funcgrad.per_sample_grads(model, batch, forward=ref.bowl)
