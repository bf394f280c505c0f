"""Samples of unequal size, and samples of several rows."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader as GraphLoader
from torch_geometric.nn import GCNConv, global_mean_pool

import funcgrad
from tests import references as ref
from tests.samples.reductions import check_reductions


def rows_of(model, items, forward):
    grads = []
    for item in items:
        params = ref.trainable(model)
        grads.append(dict(zip(params, torch.autograd.grad(forward(model, item), list(params.values())))))
    return {name: torch.stack([g[name] for g in grads]) for name in grads[0]}


@pytest.mark.parametrize("create_graph", [False, True])
def test_ragged_samples(create_graph):
    model, _ = ref.sandwich(torch.tanh)
    items = [(torch.randn(1, length, 3),) for length in (2, 5, 2, 3, 5, 2)]
    rows = rows_of(model, items, ref.bowl)
    found, losses = funcgrad.per_sample_grads_and_losses(
        model, funcgrad.Samples(items), forward=ref.bowl, create_graph=create_graph
    )
    ref.assert_close((found, losses), (rows, torch.stack([ref.bowl(model, item) for item in items])))
    check_reductions(model, DataLoader(items, 4, collate_fn=funcgrad.Samples), rows, forward=ref.bowl)


def test_rows_grouped_by_user():
    model, (x,) = ref.sandwich(torch.tanh)
    users = funcgrad.Samples.by_key((x,), torch.tensor([7, 3, 7, 9, 3]))
    assert users.keys == [7, 3, 9]
    check_reductions(model, users, rows_of(model, [(x[[0, 2]],), (x[[1, 4]],), (x[[3]],)], ref.bowl), forward=ref.bowl)
    with pytest.raises(ValueError, match=r"key 7 is in data\[1\]"):
        funcgrad.clipped_grad_sum(model, [users, users], forward=ref.bowl, max_norm=1)
    with pytest.raises(ValueError, match="2 entries and batch has 5 rows"):
        funcgrad.Samples.by_key(x, [1, 2])


class GraphNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = GCNConv(3, 4), nn.Linear(4, 2)

    def forward(self, graphs):
        graphs.x = self.first(graphs.x, graphs.edge_index).tanh()
        return self.last(global_mean_pool(graphs.x, graphs.batch))


def graph_loss(model, graphs):
    return F.cross_entropy(model(graphs.clone()), graphs.y)


def test_a_batch_of_graphs():
    graphs = [Data(torch.randn(n, 3), torch.randint(n, (2, 2 * n)), y=torch.tensor([n % 2])) for n in (3, 6, 4, 3, 5)]
    model, whole = GraphNet(), Batch.from_data_list(graphs)
    rows = rows_of(model, [Batch.from_data_list([g]) for g in graphs], graph_loss)
    ref.assert_close(funcgrad.per_sample_grads(model, whole), rows)
    assert whole.x.shape == (21, 3)
    check_reductions(model, GraphLoader(graphs, 2), rows)
    f = funcgrad.objective(model, GraphLoader(graphs, 2))
    v = ref.direction(f.params)
    ref.assert_close(funcgrad.hvp(f, f.params, v), ref.double_backward(model, whole, v, graph_loss))


def test_a_sample_with_as_many_rows_as_classes():
    model, x, y = nn.Linear(3, 2), torch.randn(2, 3), torch.tensor([1, 0])
    rows = funcgrad.per_sample_grads(model, funcgrad.Samples([(x, y)]))
    ref.assert_close(rows["bias"][0], torch.autograd.grad(nn.functional.cross_entropy(model(x), y), model.bias)[0])
