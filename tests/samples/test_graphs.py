"""Graphs run one by one. With `Samples.graphs` they run in one pass, unless they are found to mix."""

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as geometric
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DenseDataLoader

import funcgrad
from tests import references as ref
from tests.samples.reductions import check_reductions

SIZES = (3, 6, 1, 4, 3, 5)


def graphs(sizes=SIZES, target=lambda n: torch.tensor([n % 2])):
    def graph(n):
        edges = torch.randint(n, (2, 2 * n - 2))
        return Data(torch.randn(n, 3), edges, torch.randn(2 * n - 2, 3), target(n), z=torch.randint(5, (n,)))

    return [graph(n) for n in sizes]


def network(layer=None, between=lambda h, graphs: h, pool=geometric.global_mean_pool):
    def forward(m, graphs):
        extra = [graphs.edge_attr] if getattr(m.layer, "edge_dim", None) else []
        h = m.layer(between(graphs.x + m.kinds(graphs.z), graphs), graphs.edge_index, *extra)
        return m.last(pool(m.norm(h).tanh(), graphs.batch))

    parts = {"kinds": nn.Embedding(5, 3, padding_idx=0), "norm": nn.LayerNorm(4), "last": nn.Linear(4, 2)}
    return ref.Lambda(forward, layer=layer or geometric.GCNConv(3, 4), **parts)


def rows_of(model, items, loss=F.cross_entropy):
    params = ref.trainable(model)
    singles = [Batch.from_data_list([item]) for item in items]
    grads = [ref.grad_by_name(loss(model(single), single.y), params) for single in singles]
    return {name: torch.stack([grad[name] for grad in grads]) for name in params}


def all_reduce_on_exit(items):
    return funcgrad.Samples.graphs(Batch.from_data_list(items))


def passes(model, items, **options):
    """The rows, and the number of graphs in each forward pass of a later call."""
    seen = []
    funcgrad.per_sample_grads(model, all_reduce_on_exit(items), **options)
    with model.register_forward_pre_hook(lambda module, args: seen.append(args[0].num_graphs)):
        return funcgrad.per_sample_grads(model, all_reduce_on_exit(items), **options), seen


LAYERS = {
    "gcn": lambda: geometric.GCNConv(3, 4),
    "gat": lambda: geometric.GATConv(3, 2, heads=2, edge_dim=3),
    "gin": lambda: geometric.GINConv(nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 4))),
    "sage": lambda: geometric.SAGEConv(3, 4, aggr="max"),
    "edges": lambda: geometric.EdgeConv(nn.Linear(6, 4)),
}


def test_graphs_run_alone_by_default():
    model, items = network(), graphs()
    seen = []
    model.register_forward_pre_hook(lambda module, args: seen.append(args[0].num_graphs))
    check_reductions(model, Batch.from_data_list(items), rows_of(model, items))
    assert set(seen) == {1}


def test_one_graph_moves_a_clipped_sum_by_at_most_the_threshold():
    """The largest input is in both end graphs and has no gradient, so no check of one pass would see the mixing."""
    model, items = network(between=lambda h, graphs: h / graphs.x.abs().max()), graphs(SIZES * 2)
    items[0].x[0, 0] = items[-1].x[0, 0] = 20
    sums = [funcgrad.clipped_grad_sum(model, Batch.from_data_list(own), max_norm=0.01) for own in (items, items[:-1])]
    assert (funcgrad.ravel(sums[0].grads) - funcgrad.ravel(sums[1].grads)).norm() <= 0.01 * (1 + 1e-9)
    ref.assert_close(funcgrad.per_sample_grads(model, Batch.from_data_list(items)), rows_of(model, items))


def test_declared_graphs_in_an_objective():
    model, items = network(), graphs()
    whole = Batch.from_data_list(items)
    for data in all_reduce_on_exit(items), [all_reduce_on_exit(items[:2]), all_reduce_on_exit(items[2:])]:
        f = funcgrad.objective(model, data)
        ref.assert_close(f(f.params), F.cross_entropy(model(whole), whole.y).detach())
    assert [item.num_nodes for item in all_reduce_on_exit(items)] == list(SIZES)
    with pytest.raises(TypeError, match="no batch of graphs"):
        funcgrad.Samples.graphs(items)


@pytest.mark.parametrize("name", LAYERS)
def test_one_pass(name):
    model, items = network(LAYERS[name]()), graphs()
    found, seen = passes(model, items)
    ref.assert_close(found, rows_of(model, items))
    assert seen == [len(SIZES), 1, 1]


def test_reductions_and_chunks():
    model, items = network(LAYERS["edges"]()), graphs()
    check_reductions(model, all_reduce_on_exit(items), rows_of(model, items))
    found, seen = passes(model, items, chunk_size=4)
    ref.assert_close(found, rows_of(model, items))
    assert seen == [4, 1, 1, 2, 1, 1]


@pytest.mark.float32
def test_more_graphs_than_one_pass_tells_apart():
    model, items = network(LAYERS["edges"]()), graphs(SIZES * 23)
    found, seen = passes(model, items)
    ref.assert_close(found, rows_of(model, items), 1e-4)
    assert seen == [len(items), 1, 1]


def test_a_loss_on_nodes_is_each_graphs_own_mean():
    model, items = network(pool=lambda h, _: h), graphs(target=lambda n: torch.randn(n, 2))
    found, seen = passes(model, items, loss=F.mse_loss)
    ref.assert_close(found, rows_of(model, items, F.mse_loss))
    assert seen == [len(SIZES), 1, 1]


def test_a_forward_that_ends_in_a_stock_loss():
    model, items = network(), graphs()
    found, seen = passes(model, items, forward=lambda model, batch: F.cross_entropy(model(batch), batch.y))
    ref.assert_close(found, rows_of(model, items))
    assert seen == [len(SIZES), 1, 1]


MIXERS = {
    "mean": lambda h, graphs: h - 1e-6 * h.mean(0),
    "detached": lambda h, graphs: h - h.detach().mean(0),
    "inputs": lambda h, graphs: h / graphs.x.abs().max(),
    "count": lambda h, graphs: h * graphs.num_graphs,
    "place": lambda h, graphs: h + torch.arange(len(h))[:, None],
    "only_backward": lambda h, graphs: h + (h.roll(1, 0) - h.roll(1, 0).detach()),
}


@pytest.mark.parametrize("name", MIXERS)
def test_graphs_that_mix_run_one_by_one(name):
    model, items = network(between=MIXERS[name]), graphs()
    if name == "only_backward":
        model.kinds = nn.Sequential(model.kinds, nn.Linear(3, 3))
    expected = rows_of(model, items)
    ref.assert_close(funcgrad.per_sample_grads(model, all_reduce_on_exit(items), verify=False), expected)
    found, seen = passes(model, items)
    ref.assert_close(found, expected)
    assert seen == [1] * len(SIZES)


def test_dropout_hides_no_mixing():
    items = graphs()
    assert passes(network(between=lambda h, _: F.dropout(h)), items)[1] == [len(SIZES), len(SIZES), 1, 1]
    assert passes(network(between=lambda h, _: F.dropout(h - h.detach().mean(0))), items)[1] == [1] * len(SIZES)
    assert passes(network(between=lambda h, _: h + torch.randn_like(h)), items)[1] == [1] * len(SIZES)


def test_a_parameter_without_factors_takes_the_loop():
    model, items = network(geometric.GINConv(nn.Linear(3, 4), train_eps=True)), graphs()
    found, seen = passes(model, items)
    ref.assert_close(found, rows_of(model, items))
    assert seen == [1] * len(SIZES)


def test_a_nan_stays_with_its_graph():
    model, items = network(), graphs()
    items[3].x[0, 0] = torch.nan
    with pytest.raises(FloatingPointError, match="sample 3"):
        funcgrad.clipped_grad_sum(model, all_reduce_on_exit(items), max_norm=1.0)


def test_graphs_that_are_stacked():
    items = [Data(x=torch.randn(3, 4), adj=torch.rand(3, 3), y=torch.tensor([i % 2])) for i in range(5)]
    model, forward = geometric.DenseSAGEConv(4, 2), lambda m, b: F.cross_entropy(m(b.x, b.adj).mean(1), b.y.view(-1))
    (batch,) = DenseDataLoader(items, 5)
    rows = [ref.grad_by_name(forward(model, one), ref.trainable(model)) for one in DenseDataLoader(items, 1)]
    for data in batch, funcgrad.Samples.graphs(batch):
        found = funcgrad.per_sample_grads(model, data, forward=forward)
        ref.assert_close(found, {name: torch.stack([row[name] for row in rows]) for name in found})
    assert funcgrad.per_sample_input_grads(model, batch, forward=forward)["adj"].shape == (5, 3, 3)
    f = funcgrad.objective(model, DenseDataLoader(items, 3), forward=forward)
    ref.assert_close(f(f.params), forward(model, batch).detach())


@pytest.mark.filterwarnings("ignore:Sparse", "ignore:Converting sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_adjacency_matrix(layout):
    adjacency = lambda n: (torch.rand(n, n) * (torch.rand(n, n) < 0.7)).to_sparse(layout=layout)
    items = [Data(x=torch.randn(n, 3), adj_t=adjacency(n), y=torch.tensor([n % 2])) for n in SIZES]
    model = ref.Lambda(
        lambda m, b: geometric.global_mean_pool(m.layer(b.x, b.adj_t), b.batch), layer=geometric.SAGEConv(3, 2)
    )
    for data in Batch.from_data_list(items), all_reduce_on_exit(items):
        ref.assert_close(funcgrad.per_sample_grads(model, data), rows_of(model, items))
