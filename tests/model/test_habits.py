"""Each habit alone, and random models made of them, against the untouched model."""

import copy
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import funcgrad
from tests import references as ref
from tests.model.habits import HABITS, reachable, stacked

pytestmark = pytest.mark.filterwarnings("ignore::funcgrad.FallbackWarning")


def present(target):
    return target.isnan().logical_not().to(target.dtype)


def errors(output, target):
    return (output - target.nan_to_num()).square() * present(target)


LOSSES = {
    "mean": lambda o, t: F.mse_loss(o, t.nan_to_num()),
    "sum": lambda o, t: errors(o, t).sum(),
    "masked mean": lambda o, t: errors(o, t).sum() / present(t).sum().clamp(min=1),
    "indexed mean": lambda o, t: errors(o, t)[~t.isnan()].mean(),
    "ignored labels": lambda o, t: F.cross_entropy(o, torch.where(t[:, 0].isnan(), t[:, 1].gt(0).long(), 2)),
}


def data(count):
    """Every sample has some target."""
    target = torch.randn(count, 3)
    target[:, :2] = target[:, :2].masked_fill(torch.rand(count, 2) < 0.4, torch.nan)
    return torch.randn(count, 3), target


def references(make, batch, loss):
    """The rows, a vector and its product. Each run has a new model, since models change themselves."""
    forward, fresh = (lambda m, b: loss(m(b[0]), b[1])), lambda _: make()
    v = ref.direction(ref.trainable(make()))
    return ref.loop_grads(None, batch, forward, fresh), v, ref.differences(None, batch, v, forward, fresh=fresh)


@pytest.mark.parametrize("verify", [False, None])
@pytest.mark.parametrize("name", HABITS)
def test_habit(name, verify):
    model, batch, loss = stacked([name]), data(3), LOSSES["mean"]
    rows, v, product = references(lambda: stacked([name]), batch, loss)
    before, generator = reachable((model, batch)), torch.get_rng_state()
    for _ in range(2):
        f = funcgrad.objective(model, batch, loss, verify=verify)
        ref.assert_close(funcgrad.per_sample_grads(model, batch, loss, verify=verify), rows, 1e-9)
        ref.assert_close(funcgrad.hvp(f, f.params, v), product, 1e-6)
    assert repr(reachable((model, batch))) == repr(before)
    assert torch.equal(torch.get_rng_state(), generator)
    ref.assert_close(model(batch[0]), stacked([name])(batch[0]))


@pytest.mark.parametrize("name", HABITS)
def test_habit_in_a_loop(name):
    """With enough samples for a loop that leaves out the rules."""
    names, batch, loss = ["other: branches", name], data(8), LOSSES["mean"]
    rows = ref.loop_grads(None, batch, lambda m, b: loss(m(b[0]), b[1]), lambda _: stacked(names))
    model = stacked(names)
    before = reachable(model)
    ref.assert_close(funcgrad.per_sample_grads(model, batch, loss, verify=False), rows, 1e-9)
    assert reachable(model) == before


@pytest.mark.parametrize("name", [name for name in HABITS if name.startswith("state")])
def test_an_idle_thread_pool_is_not_taken_for_the_writer(name):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        test_habit_in_a_loop(name)


def test_a_key_that_the_forward_pass_adds_to_a_defaultdict_is_not_another_threads():
    model, done = stacked(["other: branches", "state: logs_activations"]), threading.Event()
    (log,) = [module.log for module in model.modules() if hasattr(module, "log")]
    thread = threading.Thread(target=lambda held: done.wait(), args=(log,))
    thread.start()
    try:
        funcgrad.per_sample_grads(model, data(8), LOSSES["mean"], verify=False)
    finally:
        done.set()
        thread.join()
    assert not log


def freezes_for_a_while(m, x):
    weight = m.linear.weight
    m.linear.requires_grad_(False)
    constant = m.linear(x).sin() @ weight
    for p in m.linear.parameters():
        p.requires_grad = True
    return m.linear(constant)


def detaches_for_a_while(m, x):
    weight, bias = m.linear.weight.detach(), m.linear.bias.detach()
    return m.linear(F.linear(x, weight, bias).sin() @ weight)


def initialises_itself(m, x):
    nn.init.constant_(m.linear.bias, 0.2)
    return m.linear(x).sin()


def adds_a_hook(m, x):
    m.linear.bias.register_hook(lambda grad: grad)
    return m.linear(x).sin()


@pytest.mark.parametrize("verify", [False, None])
@pytest.mark.parametrize("forward", [freezes_for_a_while, initialises_itself, adds_a_hook])
def test_a_pass_that_acts_on_its_parameters(forward, verify):
    """Differences would see through these, so the reference for products is double backward."""
    model, batch = ref.sandwich(ref.Lambda(forward, linear=nn.Linear(4, 4)))
    before, v = reachable(model), ref.direction(ref.trainable(model))
    f = funcgrad.objective(model, batch, forward=ref.bowl, verify=verify)
    rows = funcgrad.per_sample_grads(model, batch, forward=ref.bowl, verify=verify)
    ref.assert_close(rows, ref.loop_grads(model, batch, fresh=copy.deepcopy))
    plain = copy.deepcopy(model)
    # Its second pass would differentiate a saved weight that has thawed since.
    plain.middle.fn = detaches_for_a_while if forward is freezes_for_a_while else forward
    ref.assert_close(funcgrad.hvp(f, f.params, v), ref.double_backward(plain, batch, v))
    assert reachable(model) == before and not model.middle.linear.bias._backward_hooks


def assert_random_model(seed):
    draw = random.Random(seed)
    names, loss = draw.sample(sorted(HABITS), draw.randint(2, 4)), LOSSES[draw.choice(sorted(LOSSES))]
    print(names)  # pytest shows it for a seed that fails
    torch.manual_seed(seed)
    model, batch = stacked(names, seed), data(6)
    rows, v, product = references(lambda: stacked(names, seed), batch, loss)
    points = sorted(draw.sample(range(1, 6), draw.randint(1, 3)))
    batches = list(zip(*(t.tensor_split(points) for t in batch)))
    before, verify = reachable((model, batches)), draw.choice([False, None])
    options = {"chunk_size": draw.choice([None, 1, 2]), "verify": verify}
    flat, vector = torch.cat([t.flatten(1) for t in rows.values()], 1), funcgrad.ravel(v)
    clipped = (flat * (0.1 / flat.norm(dim=1, keepdim=True)).clamp(max=1)).sum(0)
    f = funcgrad.objective(model, batches, loss, verify=verify)
    calls = [
        (lambda: funcgrad.per_sample_grads(model, batch, loss, **options), rows),
        (lambda: funcgrad.per_sample_norms(model, batches, loss, **options), flat.norm(dim=1)),
        (lambda: funcgrad.grad_gram(model, batches, loss, max_memory=draw.choice([1, None]), **options), flat @ flat.T),
        (lambda: funcgrad.grad_dots(model, batches, loss, direction=v, **options), flat @ vector),
        (
            lambda: funcgrad.ravel(funcgrad.clipped_grad_sum(model, batches, loss, max_norm=0.1, **options).grads),
            clipped,
        ),
        (lambda: funcgrad.hvp(f, f.params, v), product),
        (lambda: funcgrad.hessian_operator(f, max_memory=draw.choice([0, None])) @ v, product),
        (lambda: f(f.params), loss(stacked(names, seed)(batch[0]), batch[1]).detach()),
    ]
    draw.shuffle(calls)
    for call, expected in calls:
        ref.assert_close(call(), expected, 1e-6)
    assert repr(reachable((model, batches))) == repr(before)


@pytest.mark.parametrize("seed", range(12))
def test_random_models(seed):
    assert_random_model(seed)
