"""`kfac_operator` and `diagonal_operator` against dense Gauss-Newton matrices from plain autograd."""

import functools
import io
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import funcgrad
from funcgrad._engine import budget
from funcgrad._linalg.kronecker import KroneckerBlock
from tests import references as ref
from tests.architectures import ARCHITECTURES
from tests.test_architectures import outcome

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:Full backward hook")


def dense_ggn(model, predict, criterion):
    """J' H J for `criterion(predict())`."""
    params = list(ref.trainable(model).values())
    with sdpa_kernel(SDPBackend.MATH):
        z = predict()
    rows = [torch.autograd.grad(entry, params, retain_graph=True, materialize_grads=True) for entry in z.flatten()]
    J = torch.stack([torch.cat([t.to_dense().flatten() for t in row]) for row in rows])
    H = torch.autograd.functional.hessian(criterion, z.detach()).view(z.numel(), z.numel())
    return J.T @ H.to(J) @ J


def ggn_of(model, batch, loss):
    return dense_ggn(model, lambda: model(batch[0]), lambda z: loss(z, batch[1]))


def projected(op, dense):
    """The matrix with the operator's eigenvectors whose eigenvalues are the dense matrix's diagonal in that basis."""
    places, result = list(op.blocks.values()), torch.zeros_like(dense)
    for block in op._sum.parts[0][1].blocks:
        at = torch.cat([torch.arange(places[i].start, places[i].stop) for i in block.parameters()])
        basis = torch.eye(len(at))
        if isinstance(block, KroneckerBlock):
            m, n = block.eigenvalues.shape
            sides = (block.outputs, m), (block.inputs, n)
            basis = torch.kron(*(torch.block_diag(*(side.blocks or [torch.eye(k)])).contiguous() for side, k in sides))
            count = m * block.input_count()
            weight = at[:count].view(-1, m).T if block.transposed else at[:count].view(m, -1)
            at = torch.cat([weight, at[count:].view(m, -1)], 1).flatten()
        diagonal = ((dense[at][:, at] @ basis) * basis).sum(0)
        result[at[:, None], at] = (basis * diagonal) @ basis.T
    return result


def assert_approximates(f, dense, tolerance=1e-9, expecting=nullcontext, fisher="exact", **options):
    with expecting():
        diagonal = funcgrad.diagonal_operator(f, fisher=fisher)
    ref.assert_close(funcgrad.diagonal(diagonal).value, dense.diagonal(), tolerance)
    with expecting():
        op = funcgrad.kfac_operator(f, fisher=fisher, **options)
    ref.assert_close(op.to_dense(), projected(op, dense), tolerance)
    return op


def on_blocks(op, dense):
    """The dense matrix without its entries between different layers."""
    layers = [name.rpartition(".")[0] for name, span in op.blocks.items() for _ in range(span.stop - span.start)]
    return dense * torch.tensor([[a == b for a in layers] for b in layers])


SQUARED = lambda z, _=None: (z - 0.4).square().mean()
# The gradient of an embedding that scales by frequency does not add up over samples.
WITH_OUTPUTS = [name for name, case in ARCHITECTURES.items() if case.rows != "refused" and len(case.build()) == 2]


@pytest.mark.filterwarnings("ignore:Some matrices get a diagonal block")
@pytest.mark.parametrize("name", [name for name in WITH_OUTPUTS if name != "embedding_by_frequency"])
def test_architectures(name):
    case = ARCHITECTURES[name]
    model, batch, _ = case.make()
    predict = lambda model, batch: (output := model(*batch)).reshape(len(output), -1)[:, :3]
    plain, count = case.fresh(), len(batch[0])
    samples = [tuple(t[i : i + 1].clone() for t in batch) for i in range(count)]
    dense = sum(dense_ggn(own := case.fresh(), lambda: predict(own, s), SQUARED) for s in samples) / count  # noqa: B023
    f = funcgrad.objective(model, batch, SQUARED, forward=predict)
    assert_approximates(f, dense, case.tolerance, lambda: outcome(case.rows))
    assert ref.fingerprint(model)[1] == ref.fingerprint(plain)[1]


@pytest.mark.parametrize("name", ["gpt2", "gpt2_checkpointed", "llama_lora_checkpointed"])
def test_language_models_with_their_own_loss_on_padded_text(name):
    model, batch, _ = ARCHITECTURES[name].make()
    chosen = {"gpt2": ["*wte*", "*h.1.attn.c_proj*", "*ln_f*"], "gpt2_checkpointed": "*1.attn.c_proj*"}.get(
        name, "*1.*q_proj*lora*"
    )
    f = funcgrad.objective(model, {key: t[:, :3] for key, t in batch.items()}, params=chosen)
    op = assert_approximates(f, funcgrad.ggn_operator(f).to_dense(), 1e-5)
    assert all(form.startswith("kronecker") != ("ln_f" in name) for name, form in op.forms.items())


LOSSES = {
    "cross_entropy": lambda z, y: F.cross_entropy(z.flatten(0, 1), y.flatten()),
    "classes_second": lambda z, y: F.cross_entropy(z.mT, y, label_smoothing=0.1),
    "summed": lambda z, y: F.cross_entropy(z.mT, y, reduction="sum"),
    "weighted": lambda z, y: F.cross_entropy(z.mT, y, torch.tensor([1.0, 2.0, 0.5])),
    "masked_by_hand": lambda z, y: (F.cross_entropy(z.mT, y, reduction="none") * (y >= 0)).sum() / (y >= 0).sum(),
    "temperature": lambda z, y: F.cross_entropy(z.mT / 0.3, y),
    "sure": lambda z, y: F.cross_entropy(z.mT + 30 * torch.arange(3)[:, None], y),
    "squared": lambda z, y: F.mse_loss(z, y[..., None].expand_as(z).clamp(min=0).double()),
    "binary": lambda z, y: F.binary_cross_entropy_with_logits(z[..., 0], (y > 0).double()),
    "over_positions": lambda z, y: F.cross_entropy(z[..., 0], y[:, 0].clamp(min=0)),
    "ties_all": lambda z, y: (z.flatten(1).logsumexp(1) + z.sum((1, 2)).square()).mean(),
    "linear": lambda z, y: z.mean(),
}


def tagged():
    x, y = torch.randn(7, 4, 2), torch.randint(3, (7, 4))
    y[torch.arange(4) >= torch.tensor([4, 4, 4, 4, 2, 0, 1])[:, None]] = -100
    return nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 3)), (x, y)


@functools.cache
def shared_tagged():
    """For tests that leave the model as it is, so that each kind of call on it is verified only once."""
    torch.manual_seed(0)
    return tagged()


@pytest.mark.filterwarnings("ignore:The loss has no curvature")
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("cuts", [[7], [4, 1, 2]], ids=["whole", "cut"])
def test_any_convex_criterion_at_the_scale_of_the_whole_batch(name, cuts):
    model, batch = shared_tagged()
    data = list(zip(*(t.split(cuts) for t in batch)))
    assert_approximates(funcgrad.objective(model, data, LOSSES[name]), ggn_of(model, batch, LOSSES[name]))


def test_a_criterion_of_several_tensors():
    model, batch = tagged()
    for loss in (lambda a, b: a.exp().mean() + b.square().mean(), lambda a, b: (a - b).cosh().mean()):
        forward = lambda model, batch: (z := model(batch[0]), z.sin())
        f = funcgrad.objective(model, batch, lambda pair, _, loss=loss: loss(*pair), forward=forward)
        dense = dense_ggn(model, lambda: torch.stack(forward(model, batch)), lambda z, loss=loss: loss(*z))  # noqa: B023
        assert_approximates(f, dense)


@pytest.mark.parametrize("summed", [False, True])
def test_the_empirical_fisher(summed):
    model, (x, y) = tagged()
    batch, loss = (x[:5], y[:5]), LOSSES["summed" if summed else "cross_entropy"]
    G = funcgrad.ravel(ref.loop_grads(model, batch, lambda m, b: loss(m(b[0]), b[1])), start_dim=1)
    assert_approximates(funcgrad.objective(model, batch, loss), G.T @ G / (1 if summed else 5), fisher="empirical")


def test_given_weights_and_a_penalty():
    model, (x, y) = tagged()
    loss, data = LOSSES["cross_entropy"], [(x[:4], y[:4]), (x[4:], y[4:])]
    penalty = lambda params: sum(p.square().sum() * (2 if name == "0.bias" else 1) for name, p in params.items())
    f = funcgrad.objective(model, data, loss, weight=lambda batch: 5 - len(batch[0]), penalty=penalty)
    dense = (ggn_of(model, data[0], loss) + 2 * ggn_of(model, data[1], loss)) / 3
    decay = torch.diag(torch.tensor([2.0] * 8 + [4.0] * 4 + [2.0] * 15))
    ref.assert_close(funcgrad.diagonal_operator(f).to_dense(), dense.diagonal().diag() + decay)
    op = funcgrad.kfac_operator(f, fisher="exact")
    ref.assert_close(op.to_dense(), projected(op, dense) + decay)
    ref.assert_close(funcgrad.logdet(op).value, op.to_dense().logdet())


def pooled(m, x):
    return m.last(m.first(x).mean(1))


EXACT = {
    "one sample": lambda: (tagged()[0], (torch.randn(1, 2), torch.tensor([1])), F.cross_entropy, "expand"),
    "deep linear": lambda: (
        nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 3)),
        (torch.randn(6, 5, 2), 0),
        SQUARED,
        "expand",
    ),
    "pooled": lambda: (
        ref.Lambda(pooled, first=nn.Linear(2, 4), last=nn.Linear(4, 3)),
        (torch.randn(6, 5, 2), 0),
        SQUARED,
        "reduce",
    ),
    "convolution": lambda: (nn.Conv2d(2, 3, 2, padding=1, stride=2), (torch.randn(3, 2, 4, 4), 0), SQUARED, "expand"),
    "embedding": lambda: (nn.Embedding(6, 2), (torch.randint(6, (5, 4)), 0), SQUARED, "expand"),
    "bias by hand": lambda: (
        ref.Lambda(lambda m, x: x @ m.w + m.b, w=nn.Parameter(torch.randn(2, 3)), b=nn.Parameter(torch.randn(3))),
        (torch.randn(6, 2), 0),
        SQUARED,
        "expand",
    ),
}


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("corrected", [False, True])
def test_where_kfac_is_exact(name, corrected):
    model, batch, loss, sharing = EXACT[name]()
    f = funcgrad.objective(model, batch, loss)
    op = funcgrad.kfac_operator(f, fisher="exact", corrected=corrected, sharing=sharing)
    ref.assert_close(op.to_dense(), on_blocks(op, ggn_of(model, batch, loss)))
    assert all(form.startswith("kronecker") for form in op.forms.values())


@pytest.mark.parametrize("sharing", ["expand", "reduce"])
@pytest.mark.parametrize("corrected", [False, True])
def test_padding_counts_for_nothing(sharing, corrected):
    model, (x, y) = tagged()
    trimmed = [(a[b >= 0][None], b[b >= 0][None]) for a, b in zip(x, y) if b.max() >= 0]
    fit = lambda data: funcgrad.kfac_operator(
        funcgrad.objective(model, data, LOSSES["cross_entropy"]), fisher="exact", sharing=sharing, corrected=corrected
    )
    ref.assert_close(fit((x, y)).to_dense(), fit(funcgrad.Samples(trimmed)).to_dense(), 1e-8)


def weighted_kfac(model, data, **options):
    f = funcgrad.objective(model, data, LOSSES["weighted"])
    return funcgrad.kfac_operator(f, fisher="exact", corrected=False, **options).to_dense()


@functools.cache
def fitted_on_one_batch():
    model, batch = shared_tagged()
    return model, batch, weighted_kfac(model, batch)


@settings(max_examples=15)
@given(st.integers(1, 7), st.sampled_from([None, 1, 3]), st.sampled_from([2, 5, 1000]))
def test_batches_chunks_and_windows_change_nothing(size, chunk_size, most_pullbacks):
    model, batch, expected = fitted_on_one_batch()
    data = list(zip(*(t.split(size) for t in batch)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(budget.Budget, "pullbacks", lambda self, wanted, size: min(wanted, most_pullbacks))
        ref.assert_close(weighted_kfac(model, data, chunk_size=chunk_size), expected)


@pytest.mark.parametrize("make", [funcgrad.kfac_operator, funcgrad.diagonal_operator])
def test_sampling_converges_to_exact(make):
    f = funcgrad.objective(*tagged(), LOSSES["cross_entropy"])
    exact, state = make(f, fisher="exact").to_dense(), torch.get_rng_state()
    sampled = lambda n: make(f, fisher="sampled", samples=n, generator=torch.Generator().manual_seed(1)).to_dense()
    few, many = (ref.relative_error(sampled(n), exact) for n in (4, 4000))
    assert many < 0.02 < few
    assert sampled(4).equal(sampled(4)) and state.equal(torch.get_rng_state())


def routed(m, x):
    return sum((x[:, :1] > i - 1) * F.linear(x, m.experts[i]).tanh() for i in range(3))


def test_forms_of_large_sides_experts_and_the_rest():
    parts = {
        "table": nn.Embedding(50, 3),
        "wide": nn.Linear(3, 9),
        "norm": nn.LayerNorm(9),
        "huge": nn.Linear(9, 21),
        "experts": nn.Parameter(torch.randn(3, 2, 21)),
        "unused": nn.Linear(1, 1),
    }
    model = ref.Lambda(lambda m, ids: routed(m, m.huge(m.norm(m.wide(m.table(ids).sum(1))))), **parts)
    batch = torch.randint(50, (6, 4)), torch.randint(2, (6,))
    op = assert_approximates(funcgrad.objective(model, batch), ggn_of(model, batch, F.cross_entropy), max_side=5)
    assert {name: form for name, form in op.forms.items() if "bias" not in name} == {
        "experts": "kronecker, blocked outputs, diagonal inputs",
        "table.weight": "kronecker, diagonal inputs",
        "wide.weight": "kronecker, blocked outputs",
        "norm.weight": "diagonal",
        "huge.weight": "kronecker, diagonal outputs, blocked inputs",
        "unused.weight": "diagonal",
    }
    op.save(buffer := io.BytesIO())
    dense = op.to_dense() + 0.1 * torch.eye(op.shape[0])
    ref.assert_close(funcgrad.load(io.BytesIO(buffer.getvalue())).damped(0.1).inverse().to_dense(), dense.inverse())


@pytest.mark.parametrize("corrected", [False, True])
@pytest.mark.parametrize("sharing", ["expand", "reduce"])
def test_it_agrees_with_curvlinops(corrected, sharing):
    curvlinops = pytest.importorskip("curvlinops")
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 4), nn.ReLU(), nn.Linear(4, 3))
    data, loss = [(torch.randn(n, 2, 3, 3), torch.randint(3, (n,))) for n in (12, 9)], nn.CrossEntropyLoss()
    kind = curvlinops.EKFACLinearOperator if corrected else curvlinops.KFACLinearOperator
    options = {"fisher_type": "type-2", "kfac_approx": sharing, "separate_weight_and_bias": False}
    theirs = kind(model, loss, list(model.parameters()), data, **options)
    ours = funcgrad.kfac_operator(funcgrad.objective(model, data), fisher="exact", corrected=corrected, sharing=sharing)
    ref.assert_close(ours.to_dense(), theirs @ torch.eye(ours.shape[0]), 1e-7)


def wavy(z, y):
    return z.sin().mean()


@pytest.mark.parametrize(
    ("loss", "more", "options", "words"),
    [
        (wavy, {}, {}, "the loss wavy is not convex"),
        (lambda z, y: z.square().mean().sqrt(), {}, {}, "sum over samples"),
        (SQUARED, {"penalty": lambda p: p["0.weight"].sum().square()}, {}, "not diagonal"),
        (SQUARED, {"penalty": lambda p: (p["0.bias"][:3] - p["2.bias"]).square().sum()}, {}, "not diagonal"),
        (SQUARED, {"penalty": lambda p: p["0.weight"].pow(4).sum()}, {}, "unequally"),
        (SQUARED, {}, {"fisher": "type-2"}, '"exact"'),
        (SQUARED, {}, {"sharing": "mean"}, '"reduce"'),
        (SQUARED, {}, {"samples": 0}, "positive int"),
    ],
)
def test_refusals(loss, more, options, words):
    with pytest.raises(ValueError, match=words):
        funcgrad.kfac_operator(funcgrad.objective(*tagged(), loss, **more), **options)


def pairs_of_one_label(z, y):
    i, j = (y[:, None] == y).triu(1).nonzero().T
    return F.cross_entropy(z, y) + ((z[i] - z[j]).square().mean() if len(i) else 0)


def sum_over_a_rare_label(z, y):
    is_rare = y == 99
    return F.cross_entropy(z, y) + ((z.square() * is_rare[:, None]).sum() if is_rare.any() else 0)


@pytest.mark.filterwarnings("ignore::funcgrad.FallbackWarning")
@pytest.mark.parametrize("loss", [pairs_of_one_label, sum_over_a_rare_label])
def test_a_term_that_only_late_samples_have_is_refused(loss):
    batch = torch.randn(81, 2), torch.tensor([*range(78), 99, 99, 99])
    with pytest.raises(ValueError, match="sum over samples"):
        funcgrad.diagonal_operator(funcgrad.objective(nn.Linear(2, 100), batch, loss), fisher="sampled")


@pytest.mark.filterwarnings("ignore::funcgrad.FallbackWarning")
def test_a_mean_that_branches_on_late_samples_is_exact():
    def loss(z, y):
        return F.cross_entropy(z, y) + ((z.square() * (y == 2)[:, None]).mean() if (y == 2).any() else 0)

    model, batch = nn.Linear(2, 3), (torch.randn(12, 2), torch.tensor([0, 1] * 5 + [2, 2]))
    assert_approximates(funcgrad.objective(model, batch, loss), ggn_of(model, batch, loss))


def test_a_nan_is_reported():
    model, (x, y) = tagged()
    x[6, 0] = torch.nan
    with pytest.raises(FloatingPointError, match=r"0\.weight"):
        funcgrad.kfac_operator(funcgrad.objective(model, (x, y), LOSSES["cross_entropy"]))


@pytest.mark.parametrize("fit", [funcgrad.kfac_operator, funcgrad.diagonal_operator])
def test_a_linear_criterion_warns(fit):
    with pytest.warns(UserWarning, match="no curvature") as caught:
        assert (
            not fit(funcgrad.objective(nn.Linear(3, 4), (torch.randn(6, 3), torch.randn(6, 4)), F.l1_loss))
            .to_dense()
            .any()
        )
    assert caught[0].filename == __file__


def frozen_for_a_while(m, x):
    """As PEFT's `disable_adapter` does around the pass of a reference model."""
    m.requires_grad_(False)
    reference = F.linear(x, m.w).sin()
    m.w.requires_grad = m.b.requires_grad = True
    return F.linear(x, m.w, m.b) - reference


SPELLINGS = {
    "quotient": lambda m, x: F.linear(x, m.w / 3**0.5, m.b),
    "products": lambda m, x: x @ (0.3 * m.w.T * torch.tensor(-2.0)) + m.b,
    "einsum": lambda m, x: torch.einsum("oi,bi->bo", m.w / torch.tensor(3), x) + m.b,
    "tensordot": lambda m, x: torch.tensordot(x, m.w, ([1], [-1])) + m.b,
    "tensordot over two axes": lambda m, x: torch.tensordot(2 * m.w.view(3, 2, 2), x.T.view(2, 2, -1)).T + m.b[None],
    "frozen for a while": frozen_for_a_while,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_linear_layer_in_any_spelling_is_exact(name):
    model = ref.Lambda(SPELLINGS[name], w=nn.Parameter(torch.randn(3, 4)), b=nn.Parameter(torch.randn(3)))
    x = torch.randn(6, 4)
    f = funcgrad.objective(model, x, SQUARED)
    op = funcgrad.kfac_operator(f, fisher="exact", corrected=False)
    assert set(op.forms.values()) == {"kronecker"}
    ref.assert_close(op.to_dense(), dense_ggn(model, lambda: model(x), SQUARED))
    ref.assert_close(funcgrad.hvp(f, f.params, f.params), ref.double_backward(model, (x,), f.params))


def test_scaled_embeddings_convolutions_and_biases():
    def forward(m, ids):
        h = F.conv1d(F.embedding(ids, m.table * 3).mT, m.kernel / 2, m.bias * 0.1)
        return F.layer_norm(h.mT, (3,), 2 * m.gain)

    shapes = {"table": (5, 2), "kernel": (3, 2, 2), "bias": (3,), "gain": (3,)}
    model = ref.Lambda(forward, **{name: nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()})
    ids = torch.randint(5, (4, 3))
    op = assert_approximates(funcgrad.objective(model, ids, SQUARED), dense_ggn(model, lambda: model(ids), SQUARED))
    assert op.forms["table"].startswith("kronecker") and op.forms["kernel"] == "kronecker"


def slope(m, x):
    return funcgrad.output_grads(lambda x: F.linear(x, m.w).tanh(), x)[1].sum(0)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (slope, "derivative of its own"),
        (lambda m, x: F.linear(x, F.normalize(m.w)), "outside a linear layer"),
        (lambda m, x: F.linear(x, m.w).sum(1, keepdim=True) + F.linear(x[:, :2], m.w.view(4, 2)), "different shapes"),
    ],
)
def test_a_matrix_with_a_diagonal_block_warns_with_the_reason(forward, reason):
    f = funcgrad.objective(ref.Lambda(forward, w=nn.Parameter(torch.randn(2, 4))), torch.randn(5, 4), SQUARED)
    with pytest.warns(funcgrad.FallbackWarning, match=f'(?s)diagonal block.*"w": .*{reason}'):
        assert funcgrad.kfac_operator(f).forms == {"w": "diagonal"}
