"""Jacobians, kernels, input gradients and scores for each token, against plain autograd loops."""

import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import funcgrad
from funcgrad._engine import budget
from tests import references as ref
from tests.architectures import ARCHITECTURES, own_loss
from tests.test_architectures import outcome

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:Full backward hook")
RUNNABLE = [name for name, case in ARCHITECTURES.items() if case.rows != "refused"]


def few_outputs(forward):
    """At most three entries of what an architecture predicts."""

    def predict(model, batch):
        if forward not in (ref.bowl, own_loss):
            return forward(model, batch) * torch.tensor([[1.0, -2.0]])
        output = model(*batch) if forward is ref.bowl else model(**batch).logits
        return output.reshape(1, -1)[:, :3]

    return predict


def loop_jacobians(model, batch, predict, fresh=lambda model: model):
    """One forward pass for each sample, and one backward pass for each entry of its prediction."""

    def of_sample(i):
        own = fresh(model)
        output = predict(own, tree_map(lambda t: t[i : i + 1].clone(), batch))
        return stacked([gradient(own, entry) for entry in output.flatten()])

    def gradient(own, entry):
        own.zero_grad()
        entry.backward(retain_graph=True)
        grads = {n: torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for n, p in ref.trainable(own).items()}
        own.zero_grad()
        return grads

    return stacked([of_sample(i) for i in range(len(tree_leaves(batch)[0]))])


def stacked(grads):
    return {name: torch.stack([own[name] for own in grads]) for name in grads[0]}


def kernel_of(a, b):
    return torch.einsum("icp,jdp->ijcd", funcgrad.ravel(a, start_dim=2), funcgrad.ravel(b, start_dim=2))


@pytest.mark.parametrize("name", RUNNABLE)
def test_architectures(name):
    case = ARCHITECTURES[name]
    model, batch, forward = case.make()
    predict, before = few_outputs(forward), ref.fingerprint(model)
    expected = loop_jacobians(case.fresh(), batch, predict, case.fresh)
    with outcome(case.rows):
        ref.assert_close(funcgrad.per_sample_jacobians(model, batch, forward=predict), expected, case.tolerance)
    with outcome(case.rows):
        ref.assert_close(funcgrad.ntk(model, batch, forward=predict), kernel_of(expected, expected), case.tolerance)
    direction = ref.direction(ref.trainable(model))
    with outcome(case.rows):
        dots = funcgrad.grad_dots(model, batch, lambda output, _: output, forward=predict, direction=direction)
    ref.assert_close(dots, funcgrad.ravel(expected, start_dim=2) @ funcgrad.ravel(direction), case.tolerance)
    assert ref.fingerprint(model) == before


@pytest.mark.parametrize("name", RUNNABLE)
def test_input_gradients_of_architectures(name):
    case = ARCHITECTURES[name]
    model, batch, forward = case.make()
    if not any(t.is_floating_point() for t in tree_leaves(batch)):
        with pytest.raises(ValueError, match="name their embedding"):
            funcgrad.per_sample_input_grads(model, batch, forward=forward)
        return
    leaves = tree_map(lambda t: t.clone().requires_grad_(t.is_floating_point()), batch)
    for i in range(len(tree_leaves(batch)[0])):
        forward(case.fresh(), tree_map(lambda t, i=i: t[i : i + 1].clone(), leaves)).backward()
    with outcome(case.rows):
        grads = funcgrad.per_sample_input_grads(model, batch, forward=forward)
    for grad, leaf in zip(tree_leaves(grads), tree_leaves(leaves), strict=True):
        assert (grad is None) == (not leaf.requires_grad)
        if grad is not None:
            ref.assert_close(grad, torch.zeros_like(leaf) if leaf.grad is None else leaf.grad, case.tolerance)


def sequences():
    return nn.Sequential(nn.Linear(3, 5), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, 2)), torch.randn(6, 4, 3)


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(budget.Budget, "pullbacks", lambda self, wanted, size: min(wanted, 3))


@functools.cache
def kernel_problem(has_other):
    model, x = sequences()
    other = torch.randn(3, 4, 3) if has_other else None
    left, right = (loop_jacobians(model, (t,), lambda m, b: m(*b)) for t in (x, x if other is None else other))
    return model, x, other, kernel_of(left, right)


@given(st.sampled_from([None, 1, 4]), st.integers(1, 5), st.sampled_from([None, 0, 5000]), st.booleans())
def test_kernels_do_not_depend_on_batching(chunk_size, cut, max_memory, has_other):
    model, x, other, full = kernel_problem(has_other)
    options = {"other": other, "chunk_size": chunk_size, "max_memory": max_memory}
    for outputs, expected in [
        ("full", full),
        ("diagonal", full.diagonal(0, 2, 3)),
        ("trace", torch.einsum("ijcc", full)),
    ]:
        ref.assert_close(funcgrad.ntk(model, iter(x.split(cut)), outputs=outputs, **options), expected)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("chunk_size", [None, 4])
def test_outputs_that_do_not_fit_at_once(little_memory, chunk_size, create_graph):
    model, x = sequences()
    jacobians = funcgrad.per_sample_jacobians(model, x, chunk_size=chunk_size, create_graph=create_graph)
    assert jacobians["0.weight"].shape == (6, 4, 2, 5, 3)
    expected = loop_jacobians(model, (x,), lambda m, b: m(*b))
    ref.assert_close({name: t.flatten(1, 2) for name, t in jacobians.items()}, expected)


def test_all_outputs_share_their_dropout_masks(little_memory):
    model = nn.Sequential(nn.Dropout(), nn.Linear(20, 7, bias=False))
    weight = funcgrad.per_sample_jacobians(model, torch.ones(3, 20))["1.weight"]
    inputs = weight.diagonal(0, 1, 2)
    assert (inputs == inputs[..., :1]).all() and set(inputs.flatten().tolist()) == {0, 2}


def test_one_forward_pass_serves_all_outputs():
    model, x = sequences()
    calls = []
    model.register_forward_hook(lambda *_: calls.append(None))
    funcgrad.per_sample_jacobians(model, x, verify=False)
    funcgrad.ntk(model, x, verify=False)
    assert len(calls) == 2


def test_jacobians_and_input_gradients_can_be_differentiated():
    model, x = sequences()
    weight = model[0].weight

    def of_jacobians(w):
        return (
            funcgrad.per_sample_jacobians(model, x[:2], params={"0.weight": w}, create_graph=True)["0.weight"]
            .sin()
            .sum()
        )

    def of_inputs(w):
        options = {"params": {"0.weight": w}, "create_graph": True}
        return funcgrad.per_sample_input_grads(model, x[:2], lambda y: y.sin().sum(), **options).square().sum()

    for f in (of_jacobians, of_inputs):
        assert torch.autograd.gradcheck(f, (weight.detach().requires_grad_(),), fast_mode=True)
        leaf = weight.detach().requires_grad_()
        ref.assert_close(torch.func.grad(f)(weight.detach()), torch.autograd.grad(f(leaf), leaf)[0])


def test_time_major_batches():
    model, x = sequences()
    expected = funcgrad.per_sample_jacobians(model, x)
    ref.assert_close(funcgrad.per_sample_jacobians(model, x.transpose(0, 1), batch_dim=1), expected)
    loss, leaf = lambda y: y.sin().sum(), x.transpose(0, 1).clone().requires_grad_()
    hidden = model[0](leaf)
    expected = torch.autograd.grad(loss(model[1:](hidden)), [leaf, hidden])
    for at, grad in zip([None, "0"], expected):
        ref.assert_close(funcgrad.per_sample_input_grads(model, leaf, loss, at=at, batch_dim=1), grad)


@pytest.mark.parametrize("name", ["gpt2", "gpt2_checkpointed"])
@pytest.mark.parametrize("at", ["transformer.wte", "transformer.h.1.mlp"])
def test_saliency_of_tokens_in_a_frozen_model(name, at):
    plain, batch, forward = ARCHITECTURES["gpt2"].make()
    seen = []
    plain.get_submodule(at).register_forward_hook(lambda module, args, output: seen.append(output))
    losses = [forward(plain, {key: t[i : i + 1] for key, t in batch.items()}) for i in range(3)]
    expected = torch.cat(torch.autograd.grad(losses, seen))
    model = ARCHITECTURES[name].fresh().requires_grad_(False)
    before = ref.fingerprint(model)
    ref.assert_close(funcgrad.per_sample_input_grads(model, batch, at=at), expected, 1e-5)
    assert ref.fingerprint(model) == before


def test_input_gradients_of_shared_tensors_listed_samples_and_graphs():
    pyg = pytest.importorskip("torch_geometric")
    model, x = sequences()
    loss, scale = lambda y: y.sin().sum(), torch.tensor([2.0, 1.0, 0.5])
    gradient = lambda t: torch.autograd.grad(loss(model(t := t.clone().requires_grad_())), t)[0]
    options = {"forward": lambda m, b: m(b["x"] * b["scale"]), "batch_dim": {"x": 0, "scale": None, "name": None}}
    grads = funcgrad.per_sample_input_grads(model, {"x": x, "scale": scale, "name": "a"}, loss, **options)
    assert grads.pop("name") is None
    ref.assert_close(grads, {"x": gradient(x * scale) * scale, "scale": (gradient(x * scale) * x).sum(1)})

    items = [x[:1, :2], x[1:2], x[2:3, :2], x[3:4, :1]]
    grads = funcgrad.per_sample_input_grads(model, funcgrad.Samples(items), loss)
    ref.assert_close(grads, list(map(gradient, items)))

    graphs = pyg.data.Batch.from_data_list([pyg.data.Data(x=item[0]) for item in items])
    grads = funcgrad.per_sample_input_grads(model, graphs, loss, forward=lambda m, b: m(b.x))
    assert grads["batch"] is None
    ref.assert_close(grads["x"], gradient(graphs.x))


@pytest.mark.parametrize("directions", [(), (3,)])
@pytest.mark.parametrize("route", ["forward mode", "backward", "ragged"])
def test_a_score_for_each_token(route, directions, little_memory):
    model, x = sequences()
    y, by_token = torch.randint(2, (6, 4)), lambda logits, y: F.cross_entropy(logits.mT, y, reduction="none")
    jacobians = loop_jacobians(model, (x, y), lambda m, b: by_token(m(b[0]), b[1]))
    stack = ref.direction(ref.trainable(model), *directions)
    expected = funcgrad.ravel(jacobians, start_dim=2) @ funcgrad.ravel(stack, start_dim=len(directions)).t()
    data = x, y
    if route == "backward":
        model[1].register_forward_hook(lambda module, args, output: output.register_hook(torch.clone) and None)
    if route == "ragged":
        lengths = [4, 2, 2, 1, 3, 4]
        data = funcgrad.Samples([(x[i : i + 1, :n], y[i : i + 1, :n]) for i, n in enumerate(lengths)])
        expected[torch.arange(4) >= torch.tensor(lengths)[:, None]] = 0
    ref.assert_close(funcgrad.grad_dots(model, data, by_token, direction=stack), expected)


def test_scores_for_each_token_take_no_backward_pass():
    model, x = sequences()
    funcgrad.grad_dots(model, x, lambda y: y.sum(-1), direction=torch.randn(42, 3))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.autograd, "grad", None)
        assert funcgrad.grad_dots(model, x, lambda y: y.sum(-1), direction=torch.randn(42, 3), verify=False).any()


@pytest.mark.parametrize(
    ("call", "options", "error", "words"),
    [
        (funcgrad.per_sample_jacobians, {"forward": lambda m, x: (m(x), x)}, TypeError, "forward="),
        (funcgrad.ntk, {"forward": lambda m, x: m(x).argmax(-1)}, TypeError, "floating-point"),
        (funcgrad.ntk, {"outputs": "all"}, ValueError, '"diagonal"'),
        (funcgrad.ntk, {"other": torch.ones(2, 9, 3).double()}, ValueError, "do not stack"),
        (funcgrad.per_sample_input_grads, {"at": "4"}, ValueError, "named_modules"),
        (
            funcgrad.per_sample_input_grads,
            {"at": "0", "forward": lambda m, x: (m(x) + m(x)).sum()},
            ValueError,
            "2 times",
        ),
        (funcgrad.per_sample_grads, {"loss": lambda y: y}, ValueError, "per_sample_jacobians"),
    ],
)
def test_bad_input(call, options, error, words):
    with warnings.catch_warnings(action="error"), pytest.raises(error, match=words):
        call(*sequences(), **options)


@pytest.mark.parametrize(("call", "words"), [(funcgrad.per_sample_jacobians, "Call ntk"), (funcgrad.ntk, '"trace"')])
def test_a_result_that_cannot_fit_is_refused_before_any_backward_pass(call, words, monkeypatch):
    monkeypatch.setattr(torch.autograd, "grad", None)
    with pytest.raises(MemoryError, match=words):
        call(nn.Linear(100, 50_000), torch.randn(40, 100))


def test_ravel_keeps_leading_axes():
    grads = {"a": torch.arange(12.0).view(2, 2, 3), "b": torch.tensor([20.0, 21.0])}
    assert funcgrad.ravel(grads, start_dim=1).tolist() == [[0, 1, 2, 3, 4, 5, 20], [6, 7, 8, 9, 10, 11, 21]]
    with pytest.raises(ValueError, match=r'tree\["b"\]'):
        funcgrad.ravel(grads, start_dim=2)
