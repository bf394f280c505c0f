"""Where the model ends and the criterion begins, for every matrix that depends on it."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.distributions import Categorical, Independent, Normal

import funcgrad
from tests import references as ref
from tests.curvature.test_kronecker import dense_ggn, ggn_of

USED_TWICE = {
    "product": lambda r: (r * r).mean(),
    "dot": lambda r: r.flatten().dot(r.flatten()) / len(r),
    "stack": lambda r: torch.stack([r, r]).square().mean(),
    "where": lambda r: torch.where(r > 0, r, r).square().mean(),
}


@pytest.mark.parametrize("loss", USED_TWICE.values(), ids=USED_TWICE)
def test_an_output_that_one_operation_takes_twice_counts_once(loss):
    torch.manual_seed(0)
    x = torch.randn(5, 3, dtype=torch.float64)
    f = funcgrad.objective(nn.Linear(3, 1, bias=False).double(), x, loss)
    expected = 2 * x.T @ x / 5
    torch.testing.assert_close(funcgrad.ggn_operator(f).to_dense(), expected)
    torch.testing.assert_close(funcgrad.kfac_operator(f, fisher="exact").to_dense(), expected)
    torch.testing.assert_close(funcgrad.diagonal(funcgrad.diagonal_operator(f)).value, expected.diagonal())


def assert_all_give(f, expected, tolerance=1e-9):
    ref.assert_close(funcgrad.ggn_operator(f).to_dense(), expected, tolerance)
    ref.assert_close(funcgrad.diagonal(funcgrad.diagonal_operator(f)).value, expected.diagonal(), tolerance)
    ref.assert_close(funcgrad.trace(funcgrad.kfac_operator(f, fisher="exact")).value, expected.trace(), tolerance)


def classifier():
    return nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 3)), (torch.randn(4, 2), torch.randint(3, (4,)))


def test_a_backward_kernel_in_the_criterion_takes_a_pass_at_second_order():
    model, batch = classifier()
    passes = []
    model.register_forward_hook(lambda *_: passes.append(None))

    def count_passes(loss):
        passes.clear()
        f = funcgrad.objective(model, [batch], loss, weight=lambda batch: 1, verify=False)
        diagonal = funcgrad.diagonal(funcgrad.diagonal_operator(f)).value
        return len(passes), diagonal

    loss = lambda z, y: F.cross_entropy(z, y) - torch.ops.aten.tanh_backward(torch.ones_like(z), z).mean()
    count, diagonal = count_passes(loss)
    assert count > count_passes(F.cross_entropy)[0]
    ref.assert_close(diagonal, ggn_of(model, batch, loss).diagonal())


class Slotted:
    __slots__ = ("scores",)

    def __init__(self, scores):
        self.scores = scores


# From logits to the model's output, and from that to cross-entropy.
OUTPUTS = {
    "log_softmax": (lambda z: z.log_softmax(1), F.nll_loss),
    "transposed": (lambda z: z.T.log_softmax(0).clone().T, F.nll_loss),
    "stacked": (lambda z: torch.stack([row.log_softmax(0) for row in z]), F.nll_loss),
    "log of softmax": (lambda z: z.softmax(1).log(), F.nll_loss),
    "distribution": (lambda z: Categorical(logits=z), lambda d, y: -d.log_prob(y).mean()),
    "object": (lambda z: types.SimpleNamespace(inner=[Slotted(z)]), lambda o, y: F.cross_entropy(o.inner[0].scores, y)),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_the_prediction_is_the_logits(name):
    (model, batch), (wrap, loss) = classifier(), OUTPUTS[name]
    f = funcgrad.objective(model, batch, loss, forward=lambda m, b: wrap(m(b[0])))
    assert_all_give(f, ggn_of(model, batch, F.cross_entropy))


def test_a_nested_distribution():
    model, (x, _) = classifier()
    forward = lambda m, b: Independent(Normal(m(b[0]), 0.5), 1)
    f = funcgrad.objective(model, (x, torch.randn(4, 3)), lambda d, a: -d.log_prob(a).mean(), forward=forward)
    assert_all_give(f, dense_ggn(model, lambda: model(x), lambda z: 2 * z.square().sum(1).mean()))


@pytest.mark.parametrize("has_own_loss", [False, True])
def test_a_parameter_as_an_output(has_own_loss):
    """It also scales the mean, and the loss broadcasts it as a layer would."""
    model, (x, _) = classifier()
    model.register_parameter("shift", nn.Parameter(torch.randn(3)))
    criterion = lambda mean, shift: (mean + shift).cosh().mean()

    def forward(m, x):
        outputs = {"mean": m(x) * m.shift, "shift": m.shift}
        return {"loss": criterion(**outputs), **outputs} if has_own_loss else outputs

    f = funcgrad.objective(model, x, None if has_own_loss else lambda out: criterion(**out), forward=forward)
    predict = lambda: torch.cat([model(x) * model.shift, model.shift[None]])
    assert_all_give(f, dense_ggn(model, predict, lambda z: criterion(z[:-1], z[-1])))


def with_own_loss(returned):
    """A model with a frozen head, which also returns the state before that head."""
    model, batch = classifier()
    model[2].requires_grad_(False)

    def forward(m, b):
        z = m[2](m[1](hidden := m[0](b[0])))
        return {"loss": F.cross_entropy(z, b[1]), **returned(z), "hidden": hidden}

    return model, batch, forward


@pytest.mark.parametrize("key", ["logits", "scores"])
def test_an_output_that_is_cast_after_the_loss(key):
    model, batch, forward = with_own_loss(lambda z: {key: z.float().flatten()})
    loss = lambda output, _: 1 * output["loss"]
    assert_all_give(
        funcgrad.objective(model, batch, loss, forward=forward), ggn_of(model, batch, F.cross_entropy), 1e-6
    )


@pytest.mark.parametrize(
    "returned", [lambda z: {"logits": z.detach()}, lambda z: {"logits": 2 * z}, lambda z: {"p": z.softmax(1)}]
)
def test_an_ambiguous_place_is_refused(returned):
    model, batch, forward = with_own_loss(returned)
    for make in funcgrad.ggn_operator, funcgrad.diagonal_operator:
        with pytest.raises(ValueError, match="unclear where the prediction ends"):
            make(funcgrad.objective(model, batch, forward=forward))


def test_log_probabilities_among_other_values_are_refused():
    model, batch = classifier()
    forward = lambda m, b: torch.cat([(z := m(b[0])).log_softmax(1), z], 1)
    with pytest.raises(ValueError, match="separate tensors"):
        funcgrad.ggn_operator(funcgrad.objective(model, batch, F.nll_loss, forward=forward))


class SavedSlope(torch.autograd.Function):
    """`cosh`, right to first order only."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.sinh())
        return x.cosh()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


class Once(SavedSlope):
    backward = staticmethod(once_differentiable(SavedSlope.backward))


def test_the_model_needs_only_a_first_derivative():
    model, batch = classifier()
    loss = nn.MultiMarginLoss(p=2)
    objective = lambda function: funcgrad.objective(model, batch, loss, forward=lambda m, b: function.apply(m(b[0])))
    by_hand = lambda z: ((1 - z.gather(1, batch[1][:, None]) + z).relu().square().sum(1) - 1).mean() / 3
    expected = dense_ggn(model, lambda: model(batch[0]).cosh(), by_hand)
    assert_all_give(objective(SavedSlope), expected)
    ref.assert_close(funcgrad.diagonal(funcgrad.diagonal_operator(objective(Once))).value, expected.diagonal())
    with pytest.raises(funcgrad.TransformError, match="backward of Once"):
        funcgrad.ggn_operator(objective(Once))


@pytest.mark.parametrize("make", [funcgrad.ggn_operator, funcgrad.diagonal_operator])
def test_the_criterion_needs_a_second_derivative(make):
    model, batch = classifier()
    forward = lambda m, b: {"logits": (z := m(b[0])), "loss": SavedSlope.apply(z).mean() + z.square().mean()}
    with pytest.raises(funcgrad.TransformError, match="backward of SavedSlope"):
        make(funcgrad.objective(model, batch, forward=forward))


@pytest.mark.parametrize("has_own_loss", [False, True])
def test_a_confident_model_in_bfloat16(has_own_loss):
    """The logits are exact, so only the criterion can lose digits."""
    model, x = nn.Linear(3, 3, bias=False), torch.eye(3)
    model.weight.data = 9 * x + x.roll(1, 0)
    expected = ggn_of(model, (x, torch.arange(3)), F.cross_entropy)
    loss = (
        None
        if has_own_loss
        else lambda out, y: (out["logits"].logsumexp(1) - out["logits"].gather(1, y[:, None])[:, 0]).mean()
    )
    forward = lambda m, b: {"logits": (z := m(b[0])), "loss": F.cross_entropy(z, b[1])}
    f = funcgrad.objective(model.bfloat16(), (x.bfloat16(), torch.arange(3)), loss, forward=forward)
    for op, wanted in (funcgrad.ggn_operator(f), expected), (funcgrad.diagonal_operator(f), expected.diagonal().diag()):
        assert (op.to_dense().double() - wanted).norm() < 0.02 * wanted.norm()


CLASSES_SECOND = {
    "stock": lambda z, y: F.cross_entropy(z, y),
    "flattened": lambda z, y: F.cross_entropy(z.mT.reshape(-1, 4), y.flatten()),
    "masked": lambda z, y: F.cross_entropy(z.permute(0, 2, 1)[y >= 0], y[y >= 0]),
}


@pytest.mark.filterwarnings("ignore::funcgrad.FallbackWarning")
@pytest.mark.parametrize("name", CLASSES_SECOND)
@pytest.mark.parametrize("last", [nn.Identity(), nn.LogSoftmax(1)], ids=["logits", "log_softmax"])
def test_the_token_axis_comes_from_the_loss(name, last):
    """There are as many classes as positions."""
    model, batch = nn.Sequential(nn.Conv1d(2, 4, 1), last), (torch.randn(2, 2, 4), torch.randint(4, (2, 4)))
    loss = CLASSES_SECOND[name]
    options = {"curvature": funcgrad.diagonal_operator(funcgrad.objective(model, batch, loss)), "per_token": True}
    expected = funcgrad.influence(
        model, batch, batch, lambda z, y: F.cross_entropy(z, y, reduction="none") / 4, **options
    )
    ref.assert_close(funcgrad.influence(model, batch, batch, loss, **options), expected)
