"""A loss that couples the samples of a batch has no per-sample gradients, and is refused. Other losses are not."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import funcgrad
from tests import references as ref

pytestmark = pytest.mark.filterwarnings("ignore::funcgrad.FallbackWarning", r"ignore:.*degrees of freedom")


def refused():
    return pytest.raises(ValueError, match=r"compares the samples of a batch.*Samples\(\[batch\]\)")


def terms(a, b, y):
    return F.cross_entropy(a @ b.T, torch.arange(len(a)), reduction="none")


def simclr(a, b, y):
    views = F.normalize(torch.cat([a, b]), dim=1)
    logits = (views @ views.T / 0.5).masked_fill(torch.eye(len(views), dtype=torch.bool), -torch.inf)
    return F.cross_entropy(logits, torch.arange(len(views)).roll(len(a)))


def squared_distances(a):
    return (a[:, None] - a).square().sum(2)


def pairs_of_one_class(a, b, y):
    """The first two samples of one class are nine apart."""
    same = (y[:, None] == y).triu(1)
    return squared_distances(a)[same].mean() if same.any() else torch.zeros(())


def errors(a, b):
    return (a - b).square()


def dice(a, b, y):
    p, q = a.softmax(1), F.one_hot(y % 3, 3)
    return (1 - (2 * (p * q).sum(0) + 1) / ((p + q).sum(0) + 1)).mean()


# Each takes the embeddings of two views, and labels.
COUPLED = {
    "infonce": lambda a, b, y: terms(a, b, y).mean(),
    "simclr": simclr,
    "cancels to rounding": lambda a, b, y: ((a @ b.T).logsumexp(1) - (a * b).sum(1)).mean(),
    "cancels between terms": lambda a, b, y: (a @ b.T).logsumexp(1).mean() - (a * b).sum(1).mean(),
    "margin": lambda a, b, y: (5 + (a @ b.T).amax(1) - (a * b).sum(1)).relu().mean(),
    "offset": lambda a, b, y: (30 + (a @ b.T).logsumexp(1) - (a * b).sum(1)).mean(),
    "siglip": lambda a, b, y: -F.logsigmoid((2 * torch.eye(len(a)) - 1) * (a @ b.T)).sum() / len(a),
    "rolled negatives": lambda a, b, y: F.softplus(4 * (a * b.roll(1, 0)).sum(1)).mean(),
    "not a number": lambda a, b, y: (a - a.mean(0)).square().sum() / (len(a) - 1),
    "variance": lambda a, b, y: (1 - (a.var(0, correction=0) + 1e-4).sqrt()).relu().mean(),
    "normalised advantages": lambda a, b, y: -(a.log_softmax(1)[:, 0] * (y - y.float().mean())).mean(),
    "cox": lambda a, b, y: (a[:, 0].logcumsumexp(0) - a[:, 0]).mean(),
    "masked pairs": lambda a, b, y: (squared_distances(a) * (y[:, None] == y).triu(1)).sum(),
    "pairs if there are any": pairs_of_one_class,
    "loop over pairs": lambda a, b, y: sum((errors(u, v).sum() for u, v in zip(a[1:], a)), torch.zeros(())),
}
ORDINARY = {
    "mean": lambda a, b, y: F.cross_entropy(a, y % 3),
    "sum": lambda a, b, y: errors(a, b).sum(),
    "class weights": lambda a, b, y: F.cross_entropy(a, y % 3, torch.tensor([1.0, 2, 7])),
    "ignored labels": lambda a, b, y: F.cross_entropy(a, y % 3, ignore_index=0, reduction="sum") / 3,
    "weights from the batch": lambda a, b, y: F.cross_entropy(a, y % 3, 1 / (1 + (y % 3).bincount(minlength=3))),
    "per column": lambda a, b, y: ((errors(a, b) * (b > 0)).sum(0) / (b > 0).sum(0).clamp(min=1)).mean(),
    "mean of class means": lambda a, b, y: torch.stack([a[y % 2 == c].exp().mean() for c in (y % 2).unique()]).mean(),
    "root of a mean": lambda a, b, y: errors(a, b).mean().sqrt(),
    "norm": lambda a, b, y: (a - b).norm(),
    "dice": dice,
    "load balance": lambda a, b, y: (a.softmax(1).mean(0) * (a > 0).float().mean(0)).sum(),
    "hardest half": lambda a, b, y: errors(a, b).flatten().topk(3 * len(a) // 2).values.mean(),
    "diagonal": lambda a, b, y: F.softplus(a @ b.T).diagonal().mean(),
    "own negatives": lambda a, b, y: F.cross_entropy(torch.stack([a * b, a * b.flip(1)], 1).sum(2), 0 * y),
    "a rare class": lambda a, b, y: a[y == 5].square().mean() if (y == 5).any() else 0 * a.sum(),
    "first sample only": lambda a, b, y: errors(a[0], b[0]).sum(),
}


def problem():
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
    return model, (2 * torch.randn(12, 4), 2 * torch.randn(12, 4), torch.arange(12) % 9)


def forward_of(*losses, scale=1.0):
    """The last loss is scaled."""

    def forward(model, batch):
        *others, last = (loss(model(batch[0]), model(batch[1]), batch[2]) for loss in losses)
        return sum(others) + scale * last

    return forward


def precision(name):
    return torch.autocast("cpu") if name == "autocast" else contextlib.nullcontext()


@pytest.mark.float32
@pytest.mark.parametrize("mode", ["float32", "autocast"])
@pytest.mark.parametrize("name", COUPLED)
def test_it_is_refused_alone_and_beside_an_ordinary_loss(name, mode):
    model, batch = problem()
    for forward in forward_of(COUPLED[name]), forward_of(ORDINARY["mean"], COUPLED[name], scale=1e-3):
        with precision(mode), refused():
            funcgrad.per_sample_grads(model, batch, forward=forward, verify=False)


@pytest.mark.parametrize("name", ORDINARY)
def test_a_loss_need_not_add_up(name):
    (model, batch), forward = problem(), forward_of(ORDINARY["sum"], ORDINARY[name])
    grads = funcgrad.per_sample_grads(model, batch, forward=forward, verify=False)
    ref.assert_close(grads, ref.loop_grads(model, batch, forward))


@pytest.mark.float32
@settings(max_examples=25)
@given(
    names=st.lists(st.sampled_from(list(ORDINARY)), min_size=1, max_size=2),
    mode=st.sampled_from(["float32", "autocast"]),
    size=st.sampled_from([2, 3, 12]),
    dropout=st.sampled_from([0.0, 0.3]),
    seed=st.integers(0, 1000),
)
def test_rounding_and_noise_are_no_coupling(names, mode, size, dropout, seed):
    torch.manual_seed(seed)
    model, batch = problem()
    model.insert(2, nn.Dropout(dropout))
    # The call itself does not see this autocast.
    forward = lambda m, b: in_mode(mode, forward_of(*map(ORDINARY.get, names)), m, b)
    norms = funcgrad.per_sample_norms(model, [t[:size] for t in batch], forward=forward, verify=False)
    assert norms.shape == (size,) and norms.isfinite().all()


def in_mode(mode, forward, model, batch):
    with precision(mode):
        return forward(model, batch).float()


def test_however_the_samples_arrive():
    (model, batch), forward = problem(), forward_of(ORDINARY["mean"], COUPLED["infonce"])
    model.insert(2, nn.Dropout(0.2))
    singles = DataLoader(TensorDataset(*batch), 1)
    after_another_dtype = [[*(t[:1] for t in batch[:2]), batch[2][:1].byte()], batch]
    for data in singles, funcgrad.Samples(singles), after_another_dtype:
        with refused():
            funcgrad.clipped_grad_sum(model, data, forward=forward, max_norm=1.0)
    with refused():
        funcgrad.per_sample_norms(model, batch, forward=forward, chunk_size=1)
    with refused():
        funcgrad.grad_dots(model, batch, forward=forward, direction=torch.ones(43))
    with refused():
        funcgrad.per_sample_jacobians(model, batch, forward=lambda m, b: terms(m(b[0]), m(b[1]), b[2]))


def test_a_term_that_is_added_before_the_mean():
    model, batch = problem()
    loss = lambda a, b, y: (errors(a, b).mean(1) + 0.01 * terms(a, b, y)).mean()
    with refused():
        funcgrad.per_sample_norms(model, batch, forward=forward_of(loss))


def test_a_small_first_call_does_not_pass_for_a_larger_one():
    (model, batch), forward = problem(), forward_of(ORDINARY["mean"], pairs_of_one_class)
    funcgrad.per_sample_norms(model, [t[:2] for t in batch], forward=forward)
    with refused():
        funcgrad.per_sample_norms(model, batch, forward=forward, chunk_size=2)


def test_verify_examines_the_loss_again():
    model, batch = problem()
    funcgrad.per_sample_norms(model, batch, forward=forward_of(ORDINARY["mean"], COUPLED["infonce"], scale=0.0))
    with refused():
        funcgrad.per_sample_norms(model, batch, forward=forward_of(ORDINARY["mean"], COUPLED["infonce"]), verify=True)


def test_a_head_of_zeros_gives_equal_losses_that_are_not_constant():
    (model, batch), forward = problem(), forward_of(dice)
    nn.init.zeros_(model[2].weight)
    nn.init.zeros_(model[2].bias)
    ref.assert_close(funcgrad.per_sample_grads(model, batch, forward=forward), ref.loop_grads(model, batch, forward))


def test_jacobians_of_a_loop_over_equal_samples():
    model, x = nn.Linear(4, 3), torch.randn(2, 4).repeat(2, 1)
    found = funcgrad.per_sample_jacobians(model, x, forward=lambda m, x: torch.stack([m(row).sin() for row in x]))
    ref.assert_close(found["bias"], model(x).detach().cos().diag_embed())


def test_a_softmax_over_the_samples_in_the_model():
    model, (x, _, y) = problem()
    with refused():
        funcgrad.per_sample_grads(model.append(nn.LogSoftmax(0)), (x, y % 3), F.nll_loss)


def test_the_remedy_gives_the_gradient_of_each_term():
    (model, batch), forward = problem(), forward_of(terms)
    model.insert(1, nn.BatchNorm1d(5))
    found = funcgrad.per_sample_jacobians(model, funcgrad.Samples([batch]), forward=forward)
    for i, term in enumerate(forward(model, batch)):
        ref.assert_close(found["0.weight"][0, i], torch.autograd.grad(term, model[0].weight, retain_graph=True)[0])


def test_an_item_of_samples_may_hold_its_own_negatives():
    (model, batch), forward = problem(), forward_of(ORDINARY["mean"], COUPLED["infonce"])
    items = list(zip(*(t.split(4) for t in batch)))
    grads = funcgrad.per_sample_grads(model, funcgrad.Samples(items), forward=forward)
    for i, item in enumerate(items):
        ref.assert_close({name: own[i] for name, own in grads.items()}, ref.gradient(model, item, forward))


def test_a_model_that_mixes_samples_before_its_last_layer_runs_them_alone():
    model, batch = ref.sandwich(lambda h: h / h.abs().max())
    ref.assert_close(funcgrad.per_sample_grads(model, batch, forward=ref.bowl), ref.loop_grads(model, batch))


@pytest.mark.parametrize("loss", [lambda out: (out.mean() - 100).relu(), lambda out: 1e-9 * out.mean(), torch.norm])
def test_equal_losses_and_true_zeros_are_accepted(loss):
    model, x = nn.Linear(4, 3), torch.randn(1, 4).expand(5, 4)
    grads = funcgrad.per_sample_grads(model, x, lambda out: loss(out))
    ref.assert_close(grads, ref.loop_grads(model, x, lambda m, b: loss(m(b))))


@pytest.mark.parametrize(("loss", "extra"), [(None, []), (F.cross_entropy, []), (lambda z, y: z.exp().mean(), [12])])
def test_what_the_first_call_costs(loss, extra):
    model, (x, _, y) = problem()
    sizes = []
    model.register_forward_pre_hook(lambda module, args: sizes.append(len(args[0])))
    for _ in range(2):
        funcgrad.per_sample_norms(model, (x, y % 3), loss, verify=False)
    assert sizes == [1, *extra, 1]
