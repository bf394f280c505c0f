import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import funcgrad
from funcgrad._factors.parameter_grads import ParameterGrads
from funcgrad._runtime import tuning
from tests import references as ref
from tests.samples.reductions import check_reductions, clipped, flat


class Mixer(nn.Module):
    """An embedding, some drawn layers, and a head that may be the embedding again."""

    def __init__(self, width, kinds, tied, padding):
        super().__init__()
        self.kinds, self.tied = kinds, tied
        self.embed = nn.Embedding(9, width, padding_idx=0 if padding else None)
        self.shared, self.head, self.norm = nn.Linear(width, width), nn.Linear(width, 9), nn.LayerNorm(width)
        self.plain = nn.Conv1d(width, width, 2, stride=2, padding=1, dilation=2)
        self.grouped = nn.Conv1d(width, width, 3, padding=1, groups=2)

    def layer(self, kind, h):
        if kind in ("plain", "grouped"):
            return getattr(self, kind)(h.mT).mT
        if kind == "transposed":
            return torch.addmm(self.shared.bias, h.flatten(0, 1), self.shared.weight).view(h.shape)
        if kind == "penalty":
            return h * self.shared.weight.square().mean()
        return funcgrad.checkpoint(self.shared, h) if kind == "checkpointed" else getattr(self, kind)(h)

    def forward(self, ids):
        h = self.embed(ids)
        for kind in self.kinds:
            h = self.layer(kind, h).tanh()
        return F.linear(h, self.embed.weight) if self.tied else self.head(h)


@given(
    width=st.sampled_from([2, 6, 32]),
    kinds=st.lists(
        st.sampled_from(["shared", "transposed", "plain", "grouped", "norm", "penalty", "checkpointed"]), max_size=4
    ),
    flags=st.tuples(st.booleans(), st.booleans()),
    length=st.sampled_from([1, 3, 40]),
    cut=st.integers(0, 11),
    chunk_size=st.none() | st.integers(1, 5),
    small_bytes=st.sampled_from([0, 1 << 18]),
    piece_bytes=st.sampled_from([1, 1 << 22]),
)
def test_random_architectures(width, kinds, flags, length, cut, chunk_size, small_bytes, piece_bytes):
    model, ids = Mixer(width, kinds, *flags), torch.randint(9, (11, length))
    grads = ref.loop_grads(model, (ids,))
    with (
        mock.patch.object(tuning, "GRADIENT_PIECE_BYTES", tuning.PerDevice(piece_bytes, piece_bytes)),
        mock.patch.object(tuning, "KEPT_GRADIENT_BYTES", tuning.PerDevice(piece_bytes, piece_bytes)),
        mock.patch.object(tuning, "SMALL_GRADIENT_BYTES", tuning.PerDevice(small_bytes, small_bytes)),
        mock.patch("funcgrad._samples.gram._DENSE_BYTES", piece_bytes),
    ):
        check_reductions(model, [(ids[:cut],), (ids[cut:],)], grads, forward=ref.bowl, chunk_size=chunk_size)


def classifier(samples=10, dropout=0.0):
    model = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 3))
    return model, (torch.randn(samples, 5), torch.randint(3, (samples,)))


def entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


CALLS = {
    "norms": funcgrad.per_sample_norms,
    "clipped": lambda *args, **options: funcgrad.clipped_grad_sum(*args, max_norm=1, **options).norms,
    "dots": lambda *args, **options: funcgrad.grad_dots(*args, direction=torch.ones(147), **options),
    "gram": funcgrad.grad_gram,
    "projected": lambda *args, **options: funcgrad.projected_grads(*args, dim=4, **options),
}


@pytest.mark.parametrize("name", CALLS)
def test_loaders_iterators_progress_and_no_samples(name, capsys):
    (model, batch), call = classifier(), CALLS[name]
    loader, expected = DataLoader(TensorDataset(*batch), 4), call(model, batch)
    ref.assert_close(call(model, loader, progress=True), expected)
    assert "10/10" in capsys.readouterr().err
    with torch.inference_mode():
        ref.assert_close(call(model, iter(loader)), expected)
    assert len(call(model, tuple(t[:0] for t in batch))) == len(call(model, [])) == 0


def test_an_empty_batch_sums_to_zeros():
    model, batch = classifier(0)
    result = funcgrad.clipped_grad_sum(model, batch, max_norm=1)
    ref.assert_close(result.grads, {name: torch.zeros_like(p) for name, p in model.named_parameters()})


def test_thresholds_for_each_parameter():
    model, batch = classifier()
    grads = ref.loop_grads(model, batch, entropy)
    limits = {name: 0.2 * (i + 1) for i, name in enumerate(grads)}
    expected = {name: clipped({name: t}, limits[name])[name] for name, t in grads.items()}
    result = funcgrad.clipped_grad_sum(model, batch, max_norm=limits)
    ref.assert_close(result.grads, expected)
    ref.assert_close(result.losses, F.cross_entropy(model(batch[0]), batch[1], reduction="none"))
    assert repr(result).startswith("ClippedSum(grads=<dict of 4 tensors>, norms=[")


@pytest.mark.float32
@pytest.mark.parametrize("size", [1e2, 1e4, 1e6, 1e25])
def test_no_sample_exceeds_the_limit_under_cancellation_or_overflow(size):
    model = nn.Linear(300, 300, bias=False)
    for _ in range(10):
        x = torch.randn(1, 1, 300).expand(1, 2, 300)
        g = size * torch.randn(1, 1, 300) * torch.tensor([[1.0], [-1.0 if size < 1e9 else 1.0]]) + torch.randn(
            1, 2, 300
        )
        result = funcgrad.clipped_grad_sum(model, (x, g), lambda y, g: (y * g).sum(), max_norm=1)
        assert 0.9999 < result.grads["weight"].double().norm() <= 1


def test_norm_and_sum_share_their_dropout_masks():
    model, batch = classifier(dropout=0.5)
    torch.manual_seed(1)
    expected = clipped(funcgrad.per_sample_grads(model, batch), 0.1)
    torch.manual_seed(1)
    ref.assert_close(funcgrad.clipped_grad_sum(model, batch, max_norm=0.1).grads, expected)


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_gradient_that_is_not_finite_names_its_sample(bad):
    model, (x, y) = classifier()
    x[7, 0] = bad
    with pytest.raises(FloatingPointError, match=r'sample 7 .* "0.weight"'):
        funcgrad.clipped_grad_sum(model, [(x[:4], y[:4]), (x[4:], y[4:])], max_norm=1)


@pytest.mark.filterwarnings("ignore")
def test_a_private_step_equals_that_of_opacus():
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    model, (x, y) = classifier()
    twin = GradSampleModule(copy.deepcopy(model))
    optimizer = DPOptimizer(
        torch.optim.SGD(twin.parameters(), lr=0.1), noise_multiplier=1.3, max_grad_norm=0.7, expected_batch_size=12
    )
    F.cross_entropy(twin(x), y).backward()
    torch.manual_seed(5)
    optimizer.step()

    grads = funcgrad.clipped_grad_sum(model, (x, y), max_norm=0.7).grads
    torch.manual_seed(5)
    for name, p in model.named_parameters():
        p.grad = torch.normal(grads[name], 1.3 * 0.7) / 12
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    ref.assert_close(list(model.parameters()), list(twin.parameters()), 1e-6)


@pytest.mark.float32
@pytest.mark.parametrize("chunk_size", [None, 3])
def test_variance_beside_a_large_mean(chunk_size):
    model, x = nn.Linear(4, 2), 1000 + torch.randn(200, 4)
    result = funcgrad.grad_moments(model, x, lambda y: y.sum(), chunk_size=chunk_size)
    ref.assert_close(result.variance["weight"], x.double().var(0).float().expand(2, 4), 1e-3)
    assert result.count == 200
    assert result.noise_scale.item() == pytest.approx((x.var(0).sum() / x.mean(0).square().sum()).item(), rel=1e-3)


@pytest.mark.parametrize("count", [128, 2048])
def test_the_noise_scale_does_not_depend_on_the_number_of_samples(count):
    """A sample's gradient is its input, so the total variance is 200 and the squared mean is 0.5."""
    model, loss = nn.Linear(200, 1, bias=False), lambda y: y.sum()
    draws = [funcgrad.grad_moments(model, torch.randn(count, 200) + 0.05, loss).noise_scale for _ in range(15)]
    assert torch.stack(draws).reciprocal().mean().item() == pytest.approx(1 / 400, rel=0.3)
    opposite = torch.tensor([[1.0], [-1.0]]).expand(2, 200)
    assert funcgrad.grad_moments(model, opposite, loss).noise_scale == torch.inf


@pytest.mark.float32
def test_half_precision_accumulates_in_float32():
    model, x = nn.Linear(2, 1, dtype=torch.bfloat16), torch.ones(1001, 2, dtype=torch.bfloat16)
    result = funcgrad.clipped_grad_sum(model, x, lambda y: y.sum(), max_norm=9, chunk_size=100)
    assert result.grads["weight"].tolist() == [[1001, 1001]]
    assert funcgrad.grad_dots(model, x[:1], lambda y: y.sum(), direction=torch.tensor([1000.0, 1, 1])) == 1002


@pytest.mark.float32
def test_autocast_does_not_reach_the_reduction():
    model, batch = classifier()
    with torch.autocast("cpu"):
        matrix = flat(funcgrad.per_sample_grads(model, batch))
        found = funcgrad.grad_gram(model, batch), funcgrad.per_sample_norms(model, batch)
    ref.assert_close(found, (matrix @ matrix.T, matrix.norm(dim=1)), 1e-5)


def test_complex_parameters_and_gradient_hooks():
    model = ref.Lambda(lambda m, x: (m.layer(x) * m.z).abs(), layer=nn.Linear(3, 2))
    model.z, batch = nn.Parameter(torch.randn(2, dtype=torch.complex128)), (torch.randn(4, 3),)
    model.layer.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    result = funcgrad.clipped_grad_sum(model, batch, forward=ref.bowl, max_norm=1e9)
    grads = ref.loop_grads(model, batch)
    torch.testing.assert_close(result.grads, {name: t.sum(0) for name, t in grads.items()})
    ref.assert_close(result.norms, flat(grads).norm(dim=1))


@pytest.mark.parametrize("with_hook", [False, True])
def test_dots_are_forward_mode_unless_a_hook_changes_the_gradient(with_hook, monkeypatch):
    def middle(h):
        if with_hook:
            h.register_hook(lambda grad: -grad)
        return h.tanh()

    model, batch = ref.sandwich(middle)
    grads, backward = ref.loop_grads(model, batch), mock.Mock(wraps=ParameterGrads.dots)
    monkeypatch.setattr(ParameterGrads, "dots", lambda *args: backward(*args))
    v = flat(grads)[0]
    ref.assert_close(funcgrad.grad_dots(model, batch, forward=ref.bowl, direction=v), flat(grads) @ v)
    assert backward.called == with_hook


@pytest.mark.parametrize("against_other", [False, True])
def test_gram_in_many_passes_keeps_order_and_masks(against_other, monkeypatch):
    monkeypatch.setattr("funcgrad._samples.gram.ALWAYS_FITS", 0)
    model, batch = classifier(11, dropout=0.3)
    ordered, loader = (DataLoader(TensorDataset(*batch), 3, shuffle=shuffle) for shuffle in (False, True))
    torch.manual_seed(2)
    first, second = (torch.cat([flat(funcgrad.per_sample_grads(model, b)) for b in ordered]) for _ in range(2))
    torch.manual_seed(2)
    gram = funcgrad.grad_gram(model, loader, other=loader if against_other else None, max_memory=0)
    ref.assert_close(gram, (second if against_other else first) @ first.T)


def test_the_projection_is_pinned():
    model, x = nn.Linear(3, 2), torch.tensor([[1.0, 10.0, 100.0]])
    loss = lambda y: (y * torch.tensor([1.0, 1000.0])).sum()
    assert funcgrad.projected_grads(model, x, loss, dim=5, seed=0).round().tolist() == [[1000, -100, 99989, 11000, -1]]


def test_projections_keep_inner_products_in_expectation():
    model, batch = classifier(4)
    gram = funcgrad.grad_gram(model, batch)
    sketches = torch.stack([funcgrad.projected_grads(model, batch, dim=64, seed=seed) for seed in range(100)])
    estimates = sketches @ sketches.mT
    assert ((estimates.mean(0) - gram).abs() < 4 * estimates.std(0) / 10).all()
    # The variance of a tensor sketch of order two is at most 8 |a|^2 |b|^2 / dim.
    assert (estimates.var(0) < 8 * gram.diag().outer(gram.diag()) / 64).all()


@pytest.mark.parametrize(
    ("call", "options", "error", "words"),
    [
        (funcgrad.clipped_grad_sum, {"max_norm": 0}, ValueError, "positive"),
        (funcgrad.clipped_grad_sum, {"max_norm": float("nan")}, ValueError, "positive"),
        (funcgrad.clipped_grad_sum, {"max_norm": {"0.bias": 1}}, ValueError, 'no entry "0.weight"'),
        (funcgrad.grad_moments, {}, ValueError, "two or more"),
        (funcgrad.grad_dots, {"direction": torch.ones(3)}, ValueError, r"direction has shape \(3,\)"),
        (funcgrad.grad_gram, {"max_memory": "1GB"}, ValueError, "bytes"),
        (funcgrad.projected_grads, {"dim": 0}, ValueError, "positive int"),
        (funcgrad.projected_grads, {"dim": 10**13}, MemoryError, "smaller dim"),
        (funcgrad.per_sample_norms, {"group": 2}, TypeError, "process group"),
    ],
)
def test_bad_arguments(call, options, error, words):
    with pytest.raises(error, match=words):
        call(*classifier(1), **options)


@pytest.mark.float32
def test_the_loop_clips_each_sample_once_when_its_chunk_outgrows_memory():
    def branching(m, x):
        h = m.conv(x)
        return m.head((h.relu() if x.mean() > 0 else h.tanh()).mean((2, 3)))

    model = ref.Lambda(branching, conv=nn.Conv2d(3, 32, 3, padding=1), head=nn.Linear(32, 2))
    batch = torch.randn(256, 3, 32, 32), torch.randint(2, (256,))
    grads = ref.loop_grads(model, batch, lambda m, b: nn.functional.cross_entropy(m(b[0]), b[1]))
    with pytest.warns(funcgrad.FallbackWarning, match="differs between samples"):
        result = funcgrad.clipped_grad_sum(model, batch, max_norm=0.1)
    ref.assert_close((result.grads, result.norms), (clipped(grads, 0.1), flat(grads).norm(dim=1)), 1e-4)
