import pytest
import torch
from torch.func import grad, jvp, vmap
from torch.utils._python_dispatch import TorchDispatchMode

import funcgrad
from tests import references as ref


def product(x):
    for t in range(1, len(x)):
        x[t] = x[t] * x[t - 1]
    return x


def product_augmented(x):
    for t in range(1, len(x)):
        x[t] *= x[t - 1]
    return x


def running_mean(x):
    for t in range(1, len(x)):
        x[t] = x[t] * x[:t].mean(0)
    return x


def into_zeros(x):
    h = torch.zeros(x.shape)
    h[0] = x[0]
    for t in range(1, len(x)):
        h[t] = x[t] * h[t - 1]
    return h


def one_state(x):
    state, states = torch.ones(x.shape[1:]), []
    for step in x:
        states.append(state.mul_(step).clone())
    return torch.stack(states)


def out_of_place_mean(x):
    done = [x[0]]
    for step in x[1:]:
        done.append(step * torch.stack(done).mean(0))
    return torch.stack(done)


def cumulative(x):
    return x.cumprod(0)


INDEX = torch.tensor([0, 2, 0, 1])
MEMBER = lambda: (torch.arange(3)[:, None] == INDEX).double()
LOOPS = {
    "product": (product, cumulative),
    "product_augmented": (product_augmented, cumulative),
    "running_mean": (running_mean, out_of_place_mean),
    "into_zeros": (into_zeros, cumulative),
    "one_state": (one_state, cumulative),
    "after_saving_the_result": (lambda x: x.exp().add_(1).sigmoid().mul_(x), lambda x: (x.exp() + 1).sigmoid() * x),
    "index_add_": (lambda x: torch.zeros(3, 2).index_add_(0, INDEX, x), lambda x: MEMBER() @ x),
    "scatter_add_": (
        lambda x: torch.zeros(3, 2).scatter_add_(0, INDEX[:, None].expand(4, 2), x),
        lambda x: MEMBER() @ x,
    ),
    "index_add_ as a statement": (
        lambda x: [z := torch.zeros(3, 2), z.index_add_(0, INDEX, x)][0],
        lambda x: MEMBER() @ x,
    ),
}


def plain_twice(f, x):
    x = x.clone().requires_grad_()
    (first,) = torch.autograd.grad(f(x), x, create_graph=True)
    return first, torch.autograd.grad(first.sin().sum(), x)


ROUTES = {
    "plain": plain_twice,
    "vmap(grad)": lambda f, x: vmap(grad(f))(torch.stack([x, x.cos()])),
    "grad(vmap)": lambda f, x: grad(lambda xs: vmap(f)(xs).sum())(torch.stack([x, x.cos()])),
    "jvp(grad)": lambda f, x: jvp(grad(f), (x,), (x.cos(),)),
    "grad(grad)": lambda f, x: grad(lambda x: grad(f)(x).sin().sum())(x),
    "hvp": lambda f, x: funcgrad.hvp(f, x, torch.stack([x, x.cos()]), chunk_size=2),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", LOOPS)
def test_true_derivatives(name, route):
    x = torch.rand(4, 2) + 0.5
    loop, formula = (lambda x, fn=fn: fn(x * 1).sin().sum() for fn in LOOPS[name])
    with funcgrad.composable():
        found = ROUTES[route](loop, x)
    ref.assert_close(found, ROUTES[route](formula, x))


@pytest.mark.parametrize("name", LOOPS)
def test_inside_a_model(name):
    model, batch = ref.sandwich(None, width=8)
    loop, formula = (lambda h, fn=fn: torch.stack([fn(row.view(4, 2) * 1) for row in h]) for fn in LOOPS[name])
    model.last, model.middle = torch.nn.Linear(2, 2), loop
    f = funcgrad.objective(model, batch, forward=ref.bowl)
    v = ref.direction(f.params)
    sample_grads, products = funcgrad.per_sample_grads(model, batch, forward=ref.bowl), funcgrad.hvp(f, f.params, v)
    model.middle = formula
    ref.assert_close(sample_grads, ref.loop_grads(model, batch))
    ref.assert_close(products, ref.differences(model, batch, v), 1e-7)


def test_stock_torch_still_raises():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        grad(lambda x: product(x * 1).sum())(torch.ones(3))
    with pytest.raises(RuntimeError, match="vmap"):
        vmap(LOOPS["index_add_"][0])(torch.ones(2, 4, 2))


def test_a_tensor_from_outside_the_vmap_is_not_widened():
    total = torch.zeros(2)
    with funcgrad.composable(), pytest.raises(RuntimeError, match="broadcast shape"):
        vmap(total.add_)(torch.ones(3, 2))
    assert total.tolist() == [0, 0]


class CountsCopies(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op in (torch.ops.aten.clone.default, torch.ops.aten.copy_.default)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("fn", "copies"), [(lambda x: (x * x[0]).tanh(), False), (lambda x: (x * 2).relu_(), False), (product, True)]
)
def test_only_a_write_to_saved_memory_is_copied(fn, copies):
    x = torch.randn(4, 2, requires_grad=True)
    with CountsCopies() as stock:
        fn(x * 1)
    with funcgrad.composable(), CountsCopies() as ours:
        fn(x * 1)
    assert (ours.count > stock.count) == copies
