"""Influence and output covariances against dense matrices and gradients from a plain autograd loop."""

import functools
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import funcgrad
from funcgrad._linalg import systems
from tests import references as ref
from tests.architectures import ARCHITECTURES
from tests.samples.test_jacobians import loop_jacobians

by_token = lambda z, y: F.cross_entropy(z.mT, y, reduction="none")
mean_loss = lambda z, y: F.cross_entropy(z.mT, y)
margin = lambda z, y: (z[..., 0] - z[..., 1]).sum()


def setting():
    model = nn.Sequential(nn.Embedding(9, 3), nn.Linear(3, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 3))
    return model, *((torch.randint(9, (n, 4)), torch.randint(3, (n, 4))) for n in (11, 5))


@functools.cache
def shared_setting():
    """For the tests that leave the model as it is, so that it is verified only once."""
    torch.manual_seed(0)
    return setting()


def flat_grads(model, batch, loss):
    return funcgrad.ravel(ref.loop_grads(model, batch, lambda m, b: loss(m(b[0]), b[1])), start_dim=1)


def inverse(op, damping):
    return (op.to_dense() + damping * torch.eye(op.shape[0])).inverse()


def batches(batch, size):
    return list(zip(*(t.split(size) for t in batch)))


CURVATURES = {
    "ekfac": funcgrad.kfac_operator,
    "kfac, scaled": lambda f: (3 * funcgrad.kfac_operator(f, corrected=False)).damped(0.1),
    "unequal damping": lambda f: funcgrad.kfac_operator(f).damped({name: 0.1 * len(name) for name in f.params}),
    "diagonal": funcgrad.diagonal_operator,
    "ggn": funcgrad.ggn_operator,
    "identity": lambda f: funcgrad.Operator(lambda v: v, len(funcgrad.ravel(f.params))),
}


@pytest.mark.parametrize("name", CURVATURES)
def test_every_kind_of_curvature(name):
    model, data, queries = shared_setting()
    op = CURVATURES[name](funcgrad.objective(model, data, mean_loss))
    G, M, options = flat_grads(model, data, mean_loss), inverse(op, 0.05), {"curvature": op, "damping": 0.05}
    scores = funcgrad.influence(model, batches(data, 4), queries, mean_loss, measure=margin, **options)
    ref.assert_close(scores, flat_grads(model, queries, margin) @ M @ G.T, 1e-8)
    ref.assert_close(funcgrad.self_influence(model, batches(data, 4), mean_loss, **options), (G @ M * G).sum(1), 1e-8)
    J = funcgrad.ravel(loop_jacobians(model, (queries[0][:2],), lambda m, b: m(*b)), start_dim=2)
    ref.assert_close(funcgrad.output_covariance(model, queries[0][:2], op.damped(0.05).inverse()), J @ M @ J.mT, 1e-8)
    ref.assert_close(funcgrad.output_covariance(model, queries[0][:2], op), J @ op.to_dense() @ J.mT, 1e-8)


def test_covariances_of_a_classifier_with_convolutions():
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(18, 4))
    x, y = torch.randn(9, 2, 7), torch.randint(4, (9,))
    covariance = funcgrad.kfac_operator(funcgrad.objective(model, (x, y))).damped(0.1).inverse()
    J = funcgrad.ravel(loop_jacobians(model, (x,), lambda m, b: m(*b)), start_dim=2)
    ref.assert_close(funcgrad.output_covariance(model, iter(x.split(4)), covariance), J @ covariance.to_dense() @ J.mT)


def test_the_default_is_the_damped_ekfac_and_is_repeatable():
    model, data, _ = setting()
    state = torch.get_rng_state()
    scores = funcgrad.influence(model, data, data, mean_loss)
    assert state.equal(torch.get_rng_state())
    op = funcgrad.kfac_operator(funcgrad.objective(model, data, mean_loss), generator=torch.Generator().manual_seed(0))
    G = flat_grads(model, data, mean_loss)
    ref.assert_close(scores, G @ inverse(op, 5 * op.to_dense().diagonal().mean()) @ G.T)
    ref.assert_close(funcgrad.self_influence(model, data, mean_loss), scores.diagonal())
    op.save(buffer := io.BytesIO())
    saved = funcgrad.load(io.BytesIO(buffer.getvalue()))
    ref.assert_close(funcgrad.influence(model, data, data, mean_loss, curvature=saved), scores)


def test_ekfac_preconditions_the_true_ggn(monkeypatch):
    model, x = nn.Linear(30, 2), torch.randn(200, 30) * torch.logspace(-2, 2, 30)
    data, solve, counts = (x, torch.randn(200, 2)), systems.solve_rows, []
    monkeypatch.setattr(systems, "solve_rows", lambda *args: counts.append(found := solve(*args)) or found)
    ggn = funcgrad.ggn_operator(funcgrad.objective(model, data, F.mse_loss))
    funcgrad.influence(model, data, (x[:1], data[1][:1]), F.mse_loss, curvature=ggn, damping=1e-6)
    assert 0 < 3 * counts[0].iterations < funcgrad.solve(ggn.damped(1e-6), torch.ones(62), strict=False).iterations


class Shuffling:
    def __init__(self, data):
        self.batches, self.readings = batches(data, 4), 0

    def __iter__(self):
        self.readings += 1
        return iter(self.batches if self.readings == 1 else self.batches[::-1])


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("queries_at_once", [1, 2, 100])
def test_memory_for_few_queries_and_the_top_scores(queries_at_once, per_token):
    model, data, queries = shared_setting()
    op = funcgrad.diagonal_operator(funcgrad.objective(model, data, mean_loss))
    J = funcgrad.ravel(loop_jacobians(model, data, lambda m, b: by_token(m(b[0]), b[1]) / 4), start_dim=2)
    terms = torch.einsum("qp,itp->qit", flat_grads(model, queries, mean_loss) @ inverse(op, 0.1), J)
    expected = terms if per_token else terms.sum(2)
    options = {"curvature": op, "damping": 0.1, "per_token": per_token, "max_memory": 8 * op.shape[0] * queries_at_once}
    ref.assert_close(funcgrad.influence(model, Shuffling(data), batches(queries, 3), mean_loss, **options), expected)
    top = funcgrad.influence(model, batches(data, 2), queries, mean_loss, top_k=3, **options)
    assert top.indices.equal(terms.sum(2).topk(3).indices)
    ref.assert_close(top.scores, expected[torch.arange(5)[:, None], top.indices])


@pytest.mark.parametrize("spelling", ["terms", "classes second", "hook"])
def test_tokens_however_the_loss_is_spelled(spelling):
    model, data, queries = setting()
    identity = CURVATURES["identity"](funcgrad.objective(model, data))
    J = funcgrad.ravel(loop_jacobians(model, data, lambda m, b: by_token(m(b[0]), b[1])), start_dim=2)
    expected = torch.einsum("qp,itp->qit", flat_grads(model, queries, lambda z, y: by_token(z, y).sum()), J)
    loss, options = by_token, {}
    if spelling != "terms":
        loss, options = nn.CrossEntropyLoss(reduction="sum"), {"forward": lambda m, b: m(b[0]).mT}
    if spelling == "hook":
        model[1].register_forward_hook(lambda module, args, output: output.register_hook(torch.clone) and None)
    scores = funcgrad.influence(model, data, queries, loss, curvature=identity, damping=0, per_token=True, **options)
    ref.assert_close(scores, expected)


@pytest.mark.parametrize("name", ["gpt2", "gpt2_checkpointed"])
def test_a_language_model_as_it_is(name):
    model, batch, forward = ARCHITECTURES[name].make()
    op = funcgrad.kfac_operator(funcgrad.objective(model, batch))
    G = funcgrad.ravel(ref.loop_grads(model, batch, forward), start_dim=1)
    expected, options = G @ (op.damped(0.01).inverse() @ G.T), {"curvature": op, "damping": 0.01}
    tokens = funcgrad.influence(model, batch, batch, per_token=True, **options)
    ref.assert_close(tokens.sum(2), expected, 1e-5)
    assert tokens.ne(0).eq(F.pad(batch["attention_mask"][:, 1:], (0, 1)).bool()).all()
    ref.assert_close(funcgrad.self_influence(model, batch, **options), expected.diagonal(), 1e-5)


def test_scores_predict_retraining():
    x, w = torch.randn(200, 3), torch.randn(3, 1)
    y, query = x @ w + 0.3 * torch.randn(200, 1), (torch.randn(1, 3), torch.randn(1, 1))
    model = nn.Linear(3, 1, bias=False)
    fitted = lambda keep: torch.linalg.lstsq(x[keep], y[keep]).solution
    model.weight.data = fitted(slice(None)).T
    measure = lambda keep: F.mse_loss(query[0] @ fitted(keep), query[1])
    rises = torch.stack([measure(torch.arange(200) != i) - measure(slice(None)) for i in range(200)])
    ref.assert_close(funcgrad.influence(model, (x, y), query, F.mse_loss, damping=0)[0] / 200, rises, 0.05)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"damping": -1}, ValueError, "damping is -1"),
        ({"top_k": 0}, ValueError, "top_k"),
        ({"curvature": torch.eye(3)}, TypeError, "Pass an Operator"),
        ({"curvature": funcgrad.Operator(lambda v: v, {"other": torch.zeros(3)})}, ValueError, "same params="),
        ({"queries": []}, ValueError, "queries has no samples"),
    ],
)
def test_bad_input(options, error, words):
    model, data, queries = setting()
    with pytest.raises(error, match=words):
        funcgrad.influence(model, data, **{"queries": queries, "loss": mean_loss, **options})
