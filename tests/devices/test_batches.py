"""Each kind of batch in each call. The accelerator must give what the CPU does, which other tests hold to autograd."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import funcgrad
from funcgrad import Samples
from tests import references as ref

LENGTHS = 6, 2, 4, 2, 5


def tagger():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.LayerNorm(4), nn.Linear(4, 3))


def padded():
    mask = torch.arange(6) < torch.tensor(LENGTHS)[:, None]
    return torch.randn(5, 6, 3), torch.randint(2, mask.shape).masked_fill(~mask, -100)


# Each takes the function that puts tensors in place, and gives a model and its data.
def listed(place):
    return tagger(), Samples(place([(torch.randn(1, n, 3), torch.randint(2, (1, n))) for n in LENGTHS]))


def by_key(place):
    return tagger(), Samples.by_key(place(padded()), place(torch.tensor([3, 1, 3, 2, 1])))


def unpadded(place):
    batch = place(padded())
    return tagger(), Samples.unpadded(batch, batch[1] >= 0)


def loader(place):
    return tagger(), DataLoader(TensorDataset(*place(padded())), 2)


def graphs(place):
    from torch_geometric.data import Batch

    from tests.samples import test_graphs

    model = test_graphs.network(test_graphs.LAYERS["edges"]())
    return model, Batch.from_data_list(test_graphs.graphs()).apply(place)


def graphs_in_one_pass(place):
    model, batch = graphs(place)
    return model, funcgrad.Samples.graphs(batch)


def of_objective(call):
    return lambda model, data: call(funcgrad.objective(model, data))


def product(build):
    return of_objective(lambda f: build(f) @ f.params)


CALLS = {
    "rows": funcgrad.per_sample_grads_and_losses,
    "input gradients": funcgrad.per_sample_input_grads,
    "norms": funcgrad.per_sample_norms,
    "clipped sum": lambda *problem: funcgrad.clipped_grad_sum(*problem, max_norm=0.5).grads,
    "moments": lambda *problem: funcgrad.grad_moments(*problem).mean,
    "gram": funcgrad.grad_gram,
    "sketch": lambda *problem: funcgrad.projected_grads(*problem, dim=5),
    "grad and hvp": of_objective(lambda f: list(vars(funcgrad.grad_and_hvp(f, f.params, f.params)).values())),
    "hessian": product(funcgrad.hessian_operator),
    "gauss-newton": product(funcgrad.ggn_operator),
    "fisher": product(funcgrad.empirical_fisher_operator),
    "kronecker": product(lambda f: funcgrad.kfac_operator(f, fisher="empirical", corrected=False)),
    "diagonal": product(lambda f: funcgrad.diagonal_operator(f, fisher="empirical")),
    "influence": lambda model, data: funcgrad.influence(
        model, data, data, curvature=funcgrad.ggn_operator(funcgrad.objective(model, data)), damping=10.0
    ),
}
TAKE_ONE_BATCH = "rows", "input gradients"
CASES = [
    (kind, name)
    for kind in (listed, by_key, unpadded, loader, graphs, graphs_in_one_pass)
    for name in CALLS
    if not (kind is loader and name in TAKE_ONE_BATCH)
]


def result(kind, name, setting):
    torch.manual_seed(0)
    model, data = kind(setting.place)
    setting.place(model)
    with setting.entered():
        found = CALLS[name](model, data)
    return setting.fetch([t for t in torch.utils._pytree.tree_leaves(found) if t is not None])


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_the_device_gives_what_the_cpu_does(kind, name, setting):
    expected = result(kind, name, setting._replace(name="plain", device=torch.device("cpu")))
    ref.assert_close(result(kind, name, setting), expected, setting.tolerance(1e-7))


def test_graphs_that_mix_run_one_by_one(accelerator):
    from torch_geometric.data import Batch

    from tests.samples import test_graphs

    model, items = test_graphs.network(between=test_graphs.MIXERS["detached"]), test_graphs.graphs()
    batch = funcgrad.Samples.graphs(Batch.from_data_list(items).to(accelerator))
    found = funcgrad.per_sample_grads(copy.deepcopy(model).to(accelerator), batch)
    ref.assert_close({name: t.cpu() for name, t in found.items()}, test_graphs.rows_of(model, items))
