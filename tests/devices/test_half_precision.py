"""Half-precision models on an accelerator: products on tensor cores, with the accuracy of float32 sums."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import funcgrad
from benchmarks import workloads
from funcgrad._factors.factors import Embedding, Linear
from funcgrad._factors.parameter_grads import ParameterGrads
from funcgrad._primitives import cross_entropy
from funcgrad._runtime import tensor_cores
from funcgrad._samples import norm_methods
from funcgrad._samples.norms import Norms
from tests import references as ref

pytestmark = pytest.mark.float32

SAMPLES, LENGTH, WIDTH = 3, 32, 16


def with_vector(product):
    def call(model, batch, loss):
        f = funcgrad.objective(model, batch, loss, verify=False)
        return product(f, {name: v.to(f.params[name].device) for name, v in ref.direction(f.params).items()})

    return call


def unverified(call, **options):
    return lambda model, batch, loss: call(model, batch, loss, verify=False, **options)


def kronecker(f, **options):
    return funcgrad.kfac_operator(f, fisher="empirical", **options)


def influence(model, batch, loss):
    curvature = kronecker(funcgrad.objective(model, batch, loss, verify=False), corrected=False)
    return funcgrad.influence(model, batch, batch, loss, curvature=curvature, damping=1.0, verify=False)


CALLS = {
    "per_sample_grads": unverified(funcgrad.per_sample_grads),
    "per_sample_norms": unverified(funcgrad.per_sample_norms),
    "clipped_grad_sum": lambda *work: unverified(funcgrad.clipped_grad_sum, max_norm=0.1)(*work).grads,
    "grad_moments": lambda *work: unverified(funcgrad.grad_moments)(*work).variance,
    "grad_gram": unverified(funcgrad.grad_gram),
    "projected_grads": unverified(funcgrad.projected_grads, dim=64),
    "hvp": with_vector(lambda f, v: funcgrad.hvp(f, f.params, v)),
    "hessian_operator": with_vector(lambda f, v: funcgrad.hessian_operator(f) @ v),
    "ggn_operator": with_vector(lambda f, v: funcgrad.ggn_operator(f) @ v),
    "kfac_operator": with_vector(lambda f, v: funcgrad.trace(kronecker(f)).value),
    "influence": influence,
}
WITH_A_FLOAT32_EIGENBASIS = ("kfac_operator", "influence")


@pytest.fixture(params=["autocast", "bfloat16"])
def work(request, accelerator, monkeypatch):
    """A decoder without attention, which has kernels of its own."""
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda query, key, value, **_: query * key + value)
    model = workloads.Decoder(64, LENGTH, WIDTH, heads=2, depth=1).to(accelerator)
    batch = tuple(torch.randint(64, (2, SAMPLES, LENGTH)).to(accelerator))
    with torch.autocast(accelerator.type, torch.bfloat16, enabled=request.param == "autocast"):
        yield model if request.param == "autocast" else model.bfloat16(), batch, workloads.next_token_loss


@pytest.mark.only_on("standin")
@pytest.mark.parametrize("name", CALLS)
def test_no_large_product_is_in_float32(work, name):
    from tests import standin

    if name in WITH_A_FLOAT32_EIGENBASIS:
        # Autocast leaves embeddings in float32, and so their Kronecker factors.
        work[0].words.requires_grad_(False)
        work[0].places.requires_grad_(False)
    products = [launch for launch in standin.journal(lambda: CALLS[name](*work)) if launch.multiplications]
    wide = [launch for launch in products if launch.operands[-1].item_size > 2]
    if name in WITH_A_FLOAT32_EIGENBASIS:
        # What is left rotates float32 matrices of a parameter's size, and does not grow with the length.
        wide = [launch for launch in wide if {LENGTH, SAMPLES * LENGTH} & set(launch.operands[-1].shape)]
    smallest_layer = SAMPLES * LENGTH * WIDTH * WIDTH
    assert any(launch.multiplications >= smallest_layer for launch in products)
    assert [launch for launch in wide if launch.multiplications >= smallest_layer] == []


@pytest.mark.parametrize("name", CALLS)
def test_results_are_those_of_widened_factors(work, name, monkeypatch):
    # The cross-entropy's own products would change the factors.
    monkeypatch.setattr(cross_entropy, "_row_dots", lambda p, dx: (p.float() * dx).sum(-1, keepdim=True))
    found = CALLS[name](*work)
    monkeypatch.setattr(tensor_cores, "_has_float32_sums", lambda device, dtype: False)
    ref.assert_close(found, CALLS[name](*work), 3e-5)


def test_a_convolution_and_single_positions(accelerator, monkeypatch):
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.Tanh(), nn.Flatten(), nn.Linear(576, 5)).to(accelerator)
    batch = torch.randn(12, 8, 8, 8).to(accelerator), torch.randint(5, (12,)).to(accelerator)
    with torch.autocast(accelerator.type, torch.bfloat16):
        rows = funcgrad.per_sample_grads(model, batch)
        moments = funcgrad.grad_moments(model, batch)
        loop = ref.loop_grads(model, batch, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]))
    ref.assert_close(rows, loop, 1e-2)
    ref.assert_close(moments.mean, {name: t.mean(0) for name, t in rows.items()}, 1e-5)
    ref.assert_close(moments.variance, {name: t.var(0) for name, t in rows.items()}, 1e-5)


@settings(max_examples=25)
@given(
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
    terms=st.sampled_from([1, 3, 40]),
    is_tied=st.booleans(),
    rows_may_stay=st.booleans(),
    scale=st.sampled_from([1e-3, 1.0, 100.0]),
    seed=st.integers(0, 100),
)
def test_a_clipped_row_is_within_its_bound(accelerator, dtype, terms, is_tied, rows_may_stay, scale, seed):
    torch.manual_seed(seed)
    x, g, looked_up = (scale * torch.randn(3, 1, terms, 96)).to(dtype)
    ids = torch.randint(96, (1, terms))
    uses = [Linear(x.to(accelerator), g.to(accelerator))]
    row = g[0].double().T @ x[0].double()
    if is_tied:
        uses.append(Embedding(ids.to(accelerator), looked_up.to(accelerator)))
        row.index_add_(0, ids[0], looked_up[0].double())
    total = torch.empty(96, 96, device=accelerator)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(norm_methods, "_kept_bytes", lambda parameters: rows_may_stay << 30)
        measured = Norms([ParameterGrads(uses, total, 1)], for_sum=True, per_param=False)
    assert not measured.recompute()
    measured.add_to([total], 1 / measured.bounds, add=False)
    assert total.cpu().double().norm() <= 1 + 3e-7
    ref.assert_close(total.cpu().double(), row / row.norm(), 1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_parts_add_up_exactly(accelerator, dtype):
    values = (torch.randn(1000) * torch.logspace(-4, 4, 1000)).to(dtype)
    parts = tensor_cores.bfloat16_parts(values.to(accelerator))
    assert {part.dtype for part in parts} == {torch.bfloat16}
    assert torch.equal(sum(part.cpu().double() for part in parts), values.double())


def logit_problem(confidence, accelerator):
    """Logits that are right by this margin, and tangents that have much in common."""
    labels = torch.randint(3000, (6,))
    logits = (torch.randn(6, 3000) + confidence * F.one_hot(labels, 3000)).bfloat16()
    tangents = (torch.randn(6, 3000) + 30).bfloat16()
    return [t.to(accelerator) for t in (logits, tangents, labels)]


def derivatives(logits, tangents, labels):
    """The square gives the loss's cotangent a tangent."""
    loss = lambda z: F.cross_entropy(z, labels, reduction="none").add(1).square().sum()
    return torch.func.jvp(torch.func.grad_and_value(loss), (logits,), (tangents,))


@pytest.mark.parametrize("confidence", [0, 8, 16])
def test_cross_entropy_keeps_bfloat16s_digits(accelerator, confidence, monkeypatch):
    monkeypatch.setattr(cross_entropy, "_WIDENED_ENTRIES", 4 * 3000)
    logits, tangents, labels = logit_problem(confidence, accelerator)
    with torch.autocast(accelerator.type, torch.bfloat16), funcgrad.composable():
        found = derivatives(logits, tangents, labels)
    expected = derivatives(logits.cpu().double(), tangents.cpu().double(), labels.cpu())
    of_float32_sums = 16 * torch.finfo(torch.float32).eps * 30
    for (matrix, value), (true_matrix, true_value) in zip(found, expected):
        assert (matrix.dtype, value.dtype) == (torch.bfloat16, torch.float32)
        assert ((matrix.cpu() - true_matrix).norm(dim=1) < 1e-2 * true_matrix.norm(dim=1) + of_float32_sums).all()
        assert value.item() == pytest.approx(true_value.item(), rel=1e-2, abs=len(labels) * of_float32_sums)
    assert found[0][1].item() == pytest.approx(expected[0][1].item(), rel=1e-6)


@pytest.mark.only_on("standin")
def test_cross_entropy_makes_few_passes_and_no_float32_copy(accelerator, monkeypatch):
    from tests import standin

    monkeypatch.setattr(cross_entropy, "_WIDENED_ENTRIES", 3000)
    logits, tangents, labels = logit_problem(0, accelerator)
    gradient = torch.func.grad(lambda z: F.cross_entropy(z, labels))
    with torch.autocast("standin", torch.bfloat16), funcgrad.composable():
        launches = standin.journal(lambda: torch.func.jvp(gradient, (logits,), (tangents,)))
    is_large = lambda layout: layout.nbytes >= logits.nbytes
    passes = [launch for launch in launches if any(map(is_large, launch.operands))]
    passes = [launch for launch in passes if launch.name not in ("gather", "scatter")]
    assert [launch.name for launch in passes] == ["sum", "bmm", "mul", "addcmul", "mul"]
    assert {layout.item_size for launch in launches for layout in launch.results if is_large(layout)} == {2}


def some_entries(tensors):
    return torch.cat([t.flatten()[::101].cpu() for t in tensors])


def by_plain_autograd(model, batch, v):
    """Some entries of both samples' gradients, of their clipped sum, and of a Hessian product."""
    loss = lambda model, batch: workloads.next_token_loss(model(batch[0]), batch[1])
    rows = []
    clipped = 0
    for x, y in zip(*batch):
        grads = torch.autograd.grad(loss(model, (x[None], y[None])), list(model.parameters()))
        rows.append(some_entries(grads))
        clipped = clipped + rows[-1] / nn.utils.get_total_norm(grads).item()
    return *rows, clipped, some_entries(ref.double_backward(model, batch, v, loss).values())


@pytest.mark.download
def test_distilgpt2_under_autocast(accelerator):
    """bfloat16 puts plain autograd's own results 3% off, so float32 is the judge of both sides."""
    import transformers

    name = "distilbert/distilgpt2"
    model = workloads.Logits(transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)).eval()
    lines = ["The river rose in the night and took", "It was built in 1902, of oak"]
    ids = transformers.AutoTokenizer.from_pretrained(name)(lines, return_tensors="pt").input_ids
    v = ref.direction(ref.trainable(model))
    exact = by_plain_autograd(model, (ids[:, :-1], ids[:, 1:]), v)

    ids = ids.to(accelerator)
    work = model.to(accelerator), (ids[:, :-1], ids[:, 1:]), workloads.next_token_loss
    v = {name: t.to(accelerator) for name, t in v.items()}
    with torch.autocast(accelerator.type, torch.bfloat16):
        plain = by_plain_autograd(*work[:2], v)
        ours = list(map(some_entries, zip(*funcgrad.per_sample_grads(*work).values())))
        ours.append(some_entries(funcgrad.clipped_grad_sum(*work, max_norm=1.0).grads.values()))
        f = funcgrad.objective(*work)
        ours.append(some_entries(funcgrad.hvp(f, f.params, v).values()))
    for found, of_plain, expected in zip(ours, plain, exact, strict=True):
        assert (found - expected).norm() < 2 * (of_plain - expected).norm() < 0.2 * expected.norm()
