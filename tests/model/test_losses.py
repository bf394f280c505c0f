"""Batch weights are read from the loss's graph, a penalty counts once, and nothing else is taken for a loss."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import funcgrad
from funcgrad import hvp, objective
from tests import references as ref


def regression():
    """The first batch has all its targets, the second none, and the third some."""
    model, x, y = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)), torch.randn(20, 4), torch.randn(20, 3)
    y[8:11] = y[11:, 1] = y[14:17, 2] = torch.nan
    return model, (x, y)


def cut(batch, sizes=(8, 3, 9)):
    return list(zip(*(t.split(list(sizes)) for t in batch)))


def errors(output, target):
    return (output - target.nan_to_num()).square()


def mask(target):
    return (~target.isnan()).double()


def masked(output, target):
    return errors(output, target) * mask(target)


def early_return(output, target):
    return errors(output, target)[~target.isnan()].mean() if mask(target).any() else output.sum() * 0


def labels(target):
    return torch.where(target[:, 2].isnan(), -100, target[:, 2].gt(0).long())


ADDITIVE = {
    "nanmean": lambda o, t: torch.where(t.isnan(), torch.nan, errors(o, t)).nanmean(),
    "mask over its mean": lambda o, t: (masked(o, t) / mask(t).mean().clamp(min=1e-9)).mean(),
    "mean over a mean": lambda o, t: masked(o, t).mean() / mask(t).mean(),
    "clamped count": lambda o, t: masked(o, t).sum() / mask(t).sum().clamp(min=1),
    "count and epsilon": lambda o, t: masked(o, t).sum() / (mask(t).sum() + 1e-12),
    "count as a number": lambda o, t: masked(o, t).sum() / max(mask(t).sum().item(), 1),
    "reciprocal": lambda o, t: masked(o, t).sum() * (1 / mask(t).sum()),
    "reciprocal of a number": lambda o, t: masked(o, t).sum() * (1 / max(int(mask(t).sum()), 1)),
    "normalised weights": lambda o, t: (errors(o, t) * (mask(t) / mask(t).sum())).sum(),
    "sum of row sums": lambda o, t: masked(o, t).sum() / mask(t).sum(1).sum(0),
    "masked_select": lambda o, t: errors(o, t).masked_select(~t.isnan()).mean(),
    "indexed mse": lambda o, t: F.mse_loss(o[~t.isnan()], t[~t.isnan()]),
    "length": lambda o, t: masked(o, t).sum() / len(mask(t).nonzero()),
    "early return": early_return,
    "weighted mse": lambda o, t: F.mse_loss(o, t.nan_to_num(), weight=mask(t)),
    "weighted l1": lambda o, t: F.l1_loss(o.exp(), t.nan_to_num(), weight=mask(t)),
    "mean of sample means": lambda o, t: (masked(o, t).sum(1) / mask(t).sum(1).clamp(min=1)).mean(),
    "mean over labelled rows": lambda o, t: masked(o, t).sum() / mask(t).any(1).sum(),
    "Python's sum": lambda o, t: sum(row.sum() for row in masked(o, t)) / len(o),
    "ignored labels": lambda o, t: F.cross_entropy(o, labels(t)),
    "two terms with one count": lambda o, t: F.cross_entropy(o, labels(t)) + o[labels(t) >= 0].square().mean(),
    "two means over samples": lambda o, t: masked(o, t).mean() + o.square().sum(1).mean(),
    "constant divisor": lambda o, t: masked(o, t).sum() / 7,
    "detached scale": lambda o, t: errors(o, t).mean() / o.detach().abs().mean(),
    "tiny": lambda o, t: 1e-12 * masked(o, t).sum() / mask(t).sum(),
    "tiny sum": lambda o, t: 1e-12 * masked(o, t).sum(),
    "offset": lambda o, t: 1e4 + masked(o, t).mean(),
    "sum and offset": lambda o, t: 3 + masked(o, t).sum(),
    "squared norm": lambda o, t: (o - t.nan_to_num()).norm() ** 2 / len(o),
    "dot": lambda o, t: errors(o, t).sum(1) @ (t[:, 0].nan_to_num().exp() / t[:, 0].nan_to_num().exp().sum()),
    "normalised importance": lambda o, t: (errors(o, t) * ((w := t.nan_to_num().exp()) / w.sum())).sum(),
    "stacked sample means": lambda o, t: torch.stack(
        [e.sum() / m.sum().clamp(min=1) for e, m in zip(masked(o, t), mask(t))]
    ).mean(),
    "chunks": lambda o, t: sum(chunk.sum() for chunk in masked(o, t).flatten().tensor_split(3)) / mask(t).sum(),
    "hardest class": lambda o, t: errors(o, t).topk(2).values.mean(),
    "checkpoint": lambda o, t: checkpoint(lambda o: errors(o, t)[t.nan_to_num() < 0.5].mean(), o, use_reentrant=False),
}
NOT_ADDITIVE = {
    "per column": lambda o, t: (masked(o, t).sum(0) / mask(t).sum(0).clamp(min=1)).mean(),
    "mean and sum": lambda o, t: masked(o, t).mean() + o.square().sum(),
    "two counts": lambda o, t: masked(o, t).sum() / mask(t).sum().clamp(min=1) + 1e-3 * o.square().mean(),
    "contrastive": lambda o, t: F.cross_entropy(o @ t.nan_to_num().T, torch.arange(len(o))),
    "root of a mean": lambda o, t: errors(o, t).mean().sqrt(),
    "tiny root": lambda o, t: 1e-12 * errors(o, t).mean().sqrt(),
    "variance": lambda o, t: o.var(0, correction=0).sum(),
    "maximum": lambda o, t: errors(o, t).max(),
    "dice": lambda o, t: 1 - (o.sigmoid() * mask(t)).sum() / (o.sigmoid().sum() + mask(t).sum()),
    "count plus one": lambda o, t: masked(o, t).sum() / (mask(t).sum() + 1),
    "hardest half": lambda o, t: errors(o, t).sum(1).topk(max(1, len(o) // 2)).values.mean(),
    "hardest twelve": lambda o, t: errors(o, t).sum(1).topk(min(12, len(o))).values.mean(),
    "mean and a tiny sum": lambda o, t: errors(o, t).mean() + 1e-20 * o.square().sum(),
    "a tiny sum inside the mean": lambda o, t: (errors(o, t) + 1e-20 * len(o) * o.square()).mean(),
}


def assert_one_big_batch(f, model, whole, forward):
    v = ref.direction(f.params)
    scale = 1 / funcgrad.ravel(expected := ref.double_backward(model, whole, v, forward)).norm()
    ref.assert_close(scale * funcgrad.ravel(hvp(f, f.params, v)), scale * funcgrad.ravel(expected), 1e-9)
    ref.assert_close(f(f.params) / forward(model, whole), torch.ones(()), 1e-9)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", ADDITIVE)
def test_masked_means(name, order):
    (model, batch), loss = regression(), ADDITIVE[name]
    f = objective(model, cut(batch)[::order], loss, verify=order == 1)
    assert_one_big_batch(f, model, batch, lambda m, b: loss(m(b[0]), b[1]))


@pytest.mark.parametrize("is_noisy", [False, True])
@pytest.mark.parametrize("name", NOT_ADDITIVE)
def test_a_loss_that_does_not_add_up(name, is_noisy):
    model, batch = regression()
    model = nn.Sequential(model, nn.Dropout(0.2)) if is_noisy else model
    with pytest.raises(ValueError, match="Pass weight="):
        f = objective(model, cut(batch), NOT_ADDITIVE[name], verify=False)
        hvp(f, f.params, f.params)


@pytest.mark.parametrize(
    "loss",
    [
        lambda e, t: e[e.detach().argsort()[len(e) // 2 :]].mean(),
        lambda e, t: e[e > e.median().item()].mean(),
    ],
    ids=["ranked", "threshold"],
)
def test_a_selection_that_the_parts_repeat_by_chance(loss):
    """The harder half of each part is in the harder half of its batch, and of any two that are joined."""
    model = nn.Linear(1, 1, bias=False)
    x = torch.stack([torch.rand(8), 2 + torch.rand(8)], 1).view(2, 8, 1)
    f = objective(model, [(x[0], x[0]), (x[1], x[1])], lambda o, t: loss(o.square()[:, 0], t))
    with pytest.raises(ValueError, match="Pass weight="):
        f(f.params)


def test_a_tiny_contrastive_term_and_a_root_in_bfloat16():
    model, (x, y) = regression()
    data = cut((x.bfloat16(), y.nan_to_num().bfloat16()))
    for extra in NOT_ADDITIVE["contrastive"], NOT_ADDITIVE["root of a mean"]:
        f = objective(model.bfloat16(), data, lambda o, t, extra=extra: F.mse_loss(o, t) + 1e-6 * extra(o, t))
        with pytest.raises(ValueError, match="Pass weight="):
            f(f.params)


def test_a_loss_that_is_linear_in_a_long_recurrence():
    """Its graph has 2**24 paths."""

    def forward(model, batch):
        state = model(batch[0])
        for _ in range(24):
            state = 0.5 * state + 0.25 * state
        return 1e3 * state.mean()

    model, batch = regression()
    ref.assert_close(funcgrad.per_sample_grads(model, batch, forward=forward), ref.loop_grads(model, batch, forward))
    with pytest.raises(ValueError, match="Pass weight="):
        (f := objective(model, cut(batch), forward=forward))(f.params)


def test_nothing_is_remembered():
    (model, batch), settings = regression(), {"beta": 0.0}
    f = objective(model, cut(batch), lambda o, t: errors(o, t).mean() + settings["beta"] * o.square().sum())
    ref.assert_close(f(f.params), errors(model(batch[0]), batch[1]).mean())
    settings["beta"] = 0.1
    with pytest.raises(ValueError, match="Pass weight="):
        f(f.params)


def test_a_shuffling_loader_costs_no_gradient():
    model, batch = regression()
    pull_back = []

    def forward(model, batch):
        if (output := model(batch[0])).requires_grad:
            output.register_hook(lambda _: pull_back.append(len(batch[0])))
        return ADDITIVE["clamped count"](output, batch[1])

    f = objective(model, DataLoader(TensorDataset(*batch), 8, shuffle=True), forward=forward, verify=False)
    hvp(f, f.params, f.params)
    assert pull_back == [8, 8, 4]


def test_a_learnt_variance():
    model, batch = regression()
    model.register_parameter("log_variance", nn.Parameter(torch.tensor([0.3])))
    forward = lambda m, b: (errors(m(b[0]), b[1]).mean() / m.log_variance.exp() + m.log_variance).sum()
    assert_one_big_batch(objective(model, cut(batch), forward=forward), model, batch, forward)


def test_a_mean_of_sample_means_over_batches_of_other_lengths():
    model, texts = nn.Linear(2, 1), [torch.randn(3, 5, 2), torch.randn(1, 2, 2), torch.randn(2, 4, 2)]
    by_sample = objective(model, [(text,) for text in texts], lambda o: o.square().mean(1).mean())
    ref.assert_close(by_sample(by_sample.params), torch.cat([model(text).square().mean(1) for text in texts]).mean())
    by_token = objective(model, [(text,) for text in texts], lambda o: o.square().mean())
    ref.assert_close(by_token(by_token.params), torch.cat([model(text).flatten() for text in texts]).square().mean())


def test_a_mask_that_the_loss_draws():
    model, (x, y) = regression()
    loss = lambda o, t: errors(o, t)[torch.rand(o.shape) < 0.7].mean()
    f = objective(model, cut((x, y)), loss)
    torch.manual_seed(1)
    value = f(f.params)
    torch.manual_seed(1)
    drawn = torch.cat([torch.rand(size, 3) for size in (8, 3, 9)]) < 0.7
    ref.assert_close(value, errors(model(x), y)[drawn].mean())


@pytest.mark.parametrize("call", [lambda f: f(f.params), funcgrad.diagonal_operator], ids=["value", "diagonal"])
@pytest.mark.parametrize("sizes", [(10, 10), (12, 8)])
def test_a_count_that_comes_with_the_batch(sizes, call):
    model, (x, _) = regression()
    y = torch.randint(3, (20,))
    options = {
        "forward": lambda m, b: {"loss": F.cross_entropy(z := m(b["x"]), b["y"], reduction="sum") / b["n"], "logits": z}
    }
    data = lambda count: [{"x": a, "y": b, "n": torch.tensor(count or len(a))} for a, b in cut((x, y), sizes)]
    with pytest.raises(ValueError, match=r'weight=lambda batch: batch\["n"\]'):
        call(objective(model, data(None), **options))
    for f in objective(model, data(20), **options), objective(model, data(None), weight=lambda b: b["n"], **options):
        found, expected = (call(g).to_dense() for g in (f, objective(model, (x, y))))
        ref.assert_close(found, expected)


def test_items_without_a_sample_axis_weigh_alike():
    model, items = nn.Linear(3, 2), [(torch.randn(1, 3), torch.randn(n, 3)) for n in (5, 5, 2)]
    forward = lambda m, b: -(m(b[0]) @ m(b[1]).T).log_softmax(1)[0, 0]
    f = objective(model, funcgrad.Samples(items), forward=forward)
    ref.assert_close(f(f.params), sum(forward(model, item) for item in items) / 3)
    f = objective(
        model, funcgrad.Samples(items), lambda z, _: -z.log_softmax(1)[0, 0], forward=lambda m, b: m(b[0]) @ m(b[1]).T
    )
    ref.assert_close(
        funcgrad.diagonal_operator(f).to_dense().diagonal(), funcgrad.ggn_operator(f).to_dense().diagonal()
    )


def test_weights_follow_the_mode():
    def forward(model, batch):
        return (masked if model.training else errors)(model(batch[0]), batch[1]).sum() / (
            mask(batch[1]).sum() if model.training else batch[1].numel()
        )

    model, batch = regression()
    f = objective(model, cut(batch), forward=forward)
    for training in (False, True):
        assert_one_big_batch(f, model.train(training), batch, forward)


def test_a_penalty_that_vanishes_at_the_models_own_point():
    model, batch = regression()
    anchors = [p.detach().clone() for p in model.parameters()]

    def forward(model, batch):
        pull = sum((p - anchor).square().sum() for p, anchor in zip(model.parameters(), anchors))
        return masked(model(batch[0]), batch[1]).sum() + pull

    assert_one_big_batch(objective(model, cut(batch), forward=forward), model, batch, forward)


@pytest.mark.parametrize("sizes", [(20,), (8, 3, 9)])
@pytest.mark.parametrize("name", ["clamped count", "constant divisor"])
def test_penalty_counts_once(name, sizes):
    (model, batch), loss = regression(), ADDITIVE[name]
    penalty = lambda params: sum(p.pow(4).sum() for p in params.values())
    forward = lambda m, b: loss(m(b[0]), b[1]) + penalty(ref.trainable(m))
    f = objective(model, cut(batch, sizes), loss, penalty=penalty)
    assert_one_big_batch(f, model, batch, forward)
    ref.assert_close(funcgrad.hessian_operator(f) @ f.params, ref.double_backward(model, batch, f.params, forward))


class Squeezed(nn.Linear):
    def forward(self, x, labels=None):
        return super().forward(x).squeeze().sigmoid()


X, Y = torch.linspace(-1, 1, 12, dtype=torch.float64).view(4, 3), torch.tensor([0.0, 1, 1, 0], dtype=torch.float64)
MISTAKES = {
    "tuple": lambda m: funcgrad.per_sample_grads(m, (X, Y), verify=False),
    "classes": lambda m: funcgrad.per_sample_norms(m, (X, Y.long())),
    "dict": lambda m: funcgrad.per_sample_grads(m, {"x": X, "labels": Y}),
    "forward": lambda m: funcgrad.per_sample_grads(m, {"x": X, "y": Y}, forward=lambda m, b: m(b["x"].to("cpu"))),
    "listed": lambda m: funcgrad.per_sample_grads(m, funcgrad.Samples([(X[:1], Y[:1]), (X[1:2], Y[1:2])])),
    "objective": lambda m: (f := objective(m, (X[:1], Y[:1])))(f.params),
    "no target": lambda m: funcgrad.per_sample_grads(m, X),
    "one sample": lambda m: funcgrad.per_sample_norms(m, (X[:1],)),
    "batches of one": lambda m: funcgrad.per_sample_norms(m, [{"x": x} for x in X.split(1)]),
    "second input": lambda m: funcgrad.per_sample_grads(m, (X, X > 0), forward=lambda m, b: m(b[0] * b[1])),
    "objective without a target": lambda m: funcgrad.hvp(f := objective(m, X[:1]), f.params, f.params),
    "check": lambda m: funcgrad.check(m, (X[:1], Y[:1])),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_squeezed_prediction_is_no_loss(name):
    model = Squeezed(3, 1)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"is a prediction.*Add loss="):
            MISTAKES[name](model)


@pytest.mark.parametrize(
    "forward", [lambda m, b: m(b[0]).square().mean(), lambda m, b: (m(b[0]) - b[1].squeeze()).square()]
)
def test_a_loss_may_ignore_the_target_or_be_squeezed(forward):
    model = Squeezed(3, 1)
    ref.assert_close(funcgrad.per_sample_grads(model, (X, Y), forward=forward), ref.loop_grads(model, (X, Y), forward))


def test_a_squeezed_loss_on_a_batch_that_names_no_target():
    model, batch = Squeezed(3, 1), {"x": X, "y": Y}
    forward = lambda m, b: (m(b["x"]) - b["y"].to("cpu").squeeze()).square()
    ref.assert_close(funcgrad.per_sample_grads(model, batch, forward=forward), ref.loop_grads(model, batch, forward))
    with pytest.raises(ValueError, match="is a prediction"):
        funcgrad.per_sample_grads(
            model, batch | {"offset": Y + 1}, forward=lambda m, b: m(b["x"]) + b["offset"].squeeze()
        )


def test_a_model_that_gives_its_loss_only_with_labels():
    forward = lambda m, b: F.mse_loss(m(b["x"]).view(-1), b["labels"]) if "labels" in b else m(b["x"])
    model = Squeezed(3, 1)
    funcgrad.per_sample_norms(model, {"x": X, "labels": Y}, forward=forward)
    with pytest.raises(ValueError, match="is a prediction"):
        funcgrad.per_sample_norms(model, {"x": X}, forward=forward)


def test_a_squeezed_prediction_can_be_differentiated_on_request():
    model = Squeezed(3, 1)
    grads = funcgrad.per_sample_grads(model, X, lambda output, target: output.sum())
    ref.assert_close(grads, ref.loop_grads(model, X, lambda m, x: m(x)))


CALLS = {
    "grads": lambda m, loss: funcgrad.ravel(funcgrad.per_sample_grads(m, (X, Y), loss, chunk_size=1)),
    "norms": lambda m, loss: funcgrad.per_sample_norms(m, cut((X, Y), (1, 3)), loss),
    "hvp": lambda m, loss: hvp(f := objective(m, (X, Y), loss), f.params, torch.ones(4)),
    "operator": lambda m, loss: funcgrad.hessian_operator(objective(m, (X, Y), loss)).to_dense(),
}


@pytest.mark.filterwarnings("ignore::funcgrad.FallbackWarning")
@pytest.mark.parametrize("call", CALLS)
def test_a_loss_without_a_graph(call):
    for loss in (lambda o, t: o.detach().mean(), lambda o, t: o.detach().mean().requires_grad_()):
        with pytest.warns(UserWarning, match="no graph to any") as caught:
            assert not CALLS[call](nn.Linear(3, 1), loss).any()
        assert [warning.filename for warning in caught if "no graph" in str(warning.message)] == [__file__]
    with pytest.raises(ValueError, match=r"loss has no graph.*\.item\(\)"):
        CALLS[call](nn.Linear(3, 1), lambda o, t: torch.tensor(o.mean().item()))


def test_a_constant_loss_for_one_sample_is_no_mistake():
    model, forward = nn.Linear(3, 1), lambda m, b: m(b[0]).square().sum() if b[1].item() else torch.zeros(())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rows = funcgrad.per_sample_grads(model, (X, Y), forward=forward, chunk_size=1)
    assert {warning.category for warning in caught} <= {funcgrad.FallbackWarning}
    ref.assert_close(rows["bias"], 2 * model(X).detach() * Y[:, None])
