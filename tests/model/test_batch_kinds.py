"""Each kind of batch gives the right result, or an error that names the cause."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GraphConv, global_mean_pool

import funcgrad
from funcgrad import hvp, objective, per_sample_grads, per_sample_norms
from tests import references as ref

pytestmark = pytest.mark.filterwarnings("ignore::funcgrad.FallbackWarning", "ignore:Sparse")
each_verify = pytest.mark.parametrize("verify", [False, None])


def rows_of(model, losses):
    rows = [ref.grad_by_name(loss, ref.trainable(model)) for loss in losses]
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def norms_of(rows):
    return torch.cat([t.flatten(1) for t in rows.values()], 1).norm(dim=1)


def product_of(model, loss, v):
    grads = ref.grad_by_name(loss, ref.trainable(model), create_graph=True)
    return ref.grad_by_name(sum((grads[name] * v[name]).sum() for name in v), ref.trainable(model))


class Pooled(nn.Linear):
    def forward(self, x, lengths):
        return super().forward(torch.stack([row[:n].mean(0) for row, n in zip(x, lengths)]))


@each_verify
@pytest.mark.parametrize("kind", [list, tuple])
def test_a_list_with_an_entry_for_each_sample(kind, verify):
    model, x, lengths, y = Pooled(4, 3), torch.randn(3, 6, 4), kind([6, 2, 4]), torch.randint(3, (3,))
    losses = F.cross_entropy(model(x, lengths), y, reduction="none")
    expected = rows_of(
        model, (F.cross_entropy(model(x[i : i + 1], lengths[i : i + 1]), y[i : i + 1]) for i in range(3))
    )
    with pytest.raises((ValueError, funcgrad.TransformError), match=r"batch\[1\].*batch_dim"):
        per_sample_grads(model, (x, lengths, y), verify=verify)
    ref.assert_close(per_sample_grads(model, (x, lengths, y), batch_dim=(0, 0, 0), verify=verify), expected)
    f = objective(model, [(x[:2], lengths[:2], y[:2]), (x[2:], lengths[2:], y[2:])], batch_dim=(0, 0, 0), verify=verify)
    ref.assert_close(hvp(f, f.params, f.params), product_of(model, losses.mean(), f.params))


class Holder:
    def __init__(self, x):
        self.x = x


@each_verify
def test_a_class_that_cannot_be_cut(verify):
    model, x, y = nn.Linear(4, 3), torch.randn(3, 4), torch.randint(3, (3,))
    options = {"forward": lambda m, b: m(b[0].x).mean(0, keepdim=True), "verify": verify}
    for batch in (Holder(x), (Holder(x), y)):
        with pytest.raises((ValueError, funcgrad.TransformError), match="Samples"):
            per_sample_grads(model, batch, **options)
    samples = funcgrad.Samples((Holder(x[i : i + 1]), y[i : i + 1]) for i in range(3))
    expected = ref.loop_grads(model, (x, y), lambda m, b: F.cross_entropy(m(b[0]), b[1]))
    ref.assert_close(per_sample_grads(model, samples, **options), expected)


@pytest.mark.parametrize("make", [lambda x, y: [(x, y)] * 2, lambda x, y: [{"input": x}, {"input": x[:2]}]])
def test_a_list_of_batches_is_not_one(make):
    with pytest.raises(TypeError, match=r"list of 2 batches.*per_sample_norms"):
        per_sample_grads(nn.Linear(4, 3), make(torch.randn(5, 4), torch.randint(3, (5,))))


class OnGraphs(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = GraphConv(3, 2)

    def forward(self, graphs):
        return global_mean_pool(self.conv(graphs.x, graphs.edge_index, graphs.edge_weight).tanh(), graphs.batch)


EDITS = {
    "new weights": lambda b: setattr(b, "edge_weight", torch.rand(b.num_edges)),
    "new features": lambda b: setattr(b, "x", torch.randn_like(b.x)),
    "new labels": lambda b: setattr(b, "y", 1 - b.y),
    "dropped edges": lambda b: setattr(b, "edge_index", b.edge_index[:, ::2]),
    "shuffled edges": lambda b: setattr(b, "edge_index", b.edge_index.flip(1)),
    "reversed edges": lambda b: setattr(b, "edge_index", torch.cat([b.edge_index, b.edge_index.flip(0)], 1)),
}


@each_verify
@pytest.mark.parametrize("edit", EDITS)
def test_graphs_edited_after_collation(edit, verify):
    model = OnGraphs()
    graph = lambda n: Data(x=torch.randn(n, 3), edge_index=torch.randint(n, (2, n + 2)), y=torch.tensor([n % 2]))
    batch = Batch.from_data_list([graph(n) for n in (4, 3, 5)])
    EDITS[edit](batch)
    expected = rows_of(model, (F.cross_entropy(model(batch), batch.y, reduction="none")[i] for i in range(3)))
    try:
        ref.assert_close(per_sample_grads(model, batch, verify=verify), expected)
    except ValueError as error:
        assert "edges" in edit and "was changed after" in str(error) and "Samples" in str(error)


class Reusing:
    """A loader that writes each batch into the memory of the last."""

    def __init__(self, *tensors):
        self.tensors = tensors

    def __iter__(self):
        buffers = [t[:2].clone() for t in self.tensors]
        for parts in zip(*(t.split(2) for t in self.tensors)):
            yield tuple(buffer.copy_(part) for buffer, part in zip(buffers, parts))


@each_verify
def test_a_loader_that_reuses_its_buffer(verify):
    model, x, y = nn.Linear(4, 3), torch.randn(8, 4), torch.randint(3, (8,))
    rows = ref.loop_grads(model, (x, y), lambda m, b: F.cross_entropy(m(b[0]), b[1]))
    flat, f = torch.cat([t.flatten(1) for t in rows.values()], 1), objective(model, Reusing(x, y), verify=verify)
    product = product_of(model, F.cross_entropy(model(x), y), f.params)
    ref.assert_close(per_sample_norms(model, Reusing(x, y), verify=verify), norms_of(rows))
    ref.assert_close(funcgrad.grad_gram(model, Reusing(x, y), verify=verify), flat @ flat.T)
    ref.assert_close(hvp(f, f.params, f.params), product)
    for max_memory in (0, None):
        ref.assert_close(funcgrad.hessian_operator(f, max_memory=max_memory) @ f.params, product)
    ref.assert_close(torch.func.grad(f)(f.params), {name: t.mean(0) for name, t in rows.items()})


@each_verify
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_inputs(layout, verify):
    model, x, y = nn.Linear(4, 3), torch.randn(6, 4).relu(), torch.randint(3, (6,))
    rows = ref.loop_grads(model, (x, y), lambda m, b: F.cross_entropy(m(b[0]), b[1]))
    batches = [(part.to_sparse(layout=layout), labels) for part, labels in zip(x.split(4), y.split(4))]
    f = objective(model, batches, verify=verify)
    product = product_of(model, F.cross_entropy(model(x), y), f.params)
    ref.assert_close(per_sample_grads(model, (x.to_sparse(layout=layout), y), verify=verify), rows)
    ref.assert_close(per_sample_norms(model, batches, verify=verify), norms_of(rows))
    ref.assert_close(hvp(f, f.params, f.params), product)
    ref.assert_close(funcgrad.hessian_operator(f) @ f.params, product)


@each_verify
def test_jagged_inputs(verify):
    model, items = nn.Linear(3, 2), [torch.randn(n, 3) for n in (2, 4, 3)]
    batch = torch.nested.as_nested_tensor(items, layout=torch.jagged)
    forward = lambda m, x: m(x).values().sin().sum()
    rows = rows_of(model, (model(item).sin().sum() for item in items))
    ref.assert_close(per_sample_grads(model, batch, forward=forward, verify=verify), rows)
    f = objective(model, batch, forward=forward, verify=verify)
    ref.assert_close(hvp(f, f.params, f.params), product_of(model, model(torch.cat(items)).sin().sum(), f.params))
    f = objective(model, batch, forward=lambda m, x: m(x).to_padded_tensor(0.0).sin().sum(), verify=verify)
    with pytest.raises(funcgrad.TransformError, match=r"_nested_from_padded_tensor(.|\n)*register_rule"):
        hvp(f, f.params, f.params)
