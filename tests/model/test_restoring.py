"""Putting state back removes all that a call has left, and destroys nothing else."""

import collections
import functools
import queue
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

import funcgrad
from tests import references as ref


def classes(count=4):
    return torch.randn(count, 3), torch.randint(3, (count,))


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def check_calls(model, batch, reference=None):
    """Per-sample gradients and a product are right without verification."""
    reference = reference or model
    f = funcgrad.objective(model, batch, verify=False)
    rows, product = funcgrad.per_sample_grads(model, batch, verify=False), funcgrad.hvp(f, f.params, f.params)
    ref.assert_close(rows, ref.loop_grads(reference, batch, cross_entropy))
    ref.assert_close(product, ref.double_backward(reference, batch, f.params, cross_entropy))


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("size", [None, 3, 8])
def test_a_cache_keeps_its_entries_and_loses_only_the_calls(size, typed):
    @functools.lru_cache(size, typed)
    def projection(seed, *more, scale=1):
        return torch.randn(3, 3) if seed != "new" else torch.ones(3)

    calls = [lambda: projection(1), lambda: projection(1, (2, 3)), lambda: projection(2, 5, scale=2.0)]
    before = [call() for call in calls]
    loss = lambda output, target: F.cross_entropy(output * projection("new"), target)
    funcgrad.per_sample_norms(nn.Linear(3, 3), classes(), loss, verify=False)
    assert projection.cache_info().currsize == 3
    assert all(call() is old for call, old in zip(calls, before))


def test_a_module_gets_its_class_back():
    class Doubled(nn.Module):
        def forward(self, weight):
            return 2 * weight

    def forward(m, x):
        parametrize.register_parametrization(m.linear, "weight", Doubled())
        return m.linear(x)

    model, batch = ref.Lambda(forward, linear=nn.Linear(3, 3)), classes()
    twin = ref.Lambda(lambda m, x: F.linear(x, 2 * m.linear.weight, m.linear.bias), linear=model.linear)
    check_calls(model, batch, twin)
    assert type(model.linear) is nn.Linear


def test_a_conversion_that_changes_nothing_keeps_the_fast_route():
    check_calls(ref.Lambda(lambda m, x: m.linear.to(x.dtype).cpu()(x), linear=nn.Linear(3, 3)), classes())


@pytest.mark.parametrize("verify", [False, None])
def test_a_conversion_in_the_forward_pass_is_a_cast(verify):
    model, batch = ref.Lambda(lambda m, x: m.linear.double()(x), linear=nn.Linear(3, 3).float()), classes()
    twin = ref.Lambda(lambda m, x: F.linear(x, m.linear.weight.double(), m.linear.bias.double()), linear=model.linear)
    rows = funcgrad.per_sample_grads(model, batch, verify=verify)
    assert model.linear.weight.dtype == torch.float32
    ref.assert_close(rows, ref.loop_grads(twin, batch, cross_entropy), 1e-6)


def test_named_parameters_may_be_overridden():
    class WithoutBias(nn.Linear):
        def named_parameters(self, prefix="", recurse=True):
            return (pair for pair in super().named_parameters(prefix, recurse) if pair[0] != "bias")

    check_calls(WithoutBias(3, 3), classes())


@pytest.mark.filterwarnings("ignore:Some matrices get a diagonal block")
@pytest.mark.parametrize("name", ["rows", "hvp", "kfac"])
def test_a_tensor_that_the_models_own_vmap_left_behind(name):
    def forward(m, x):
        def one(row):
            m.last = m.linear(row)
            return m.last

        return torch.vmap(one)(x)

    model, batch = ref.Lambda(forward, linear=nn.Linear(3, 3)), classes()
    twin = ref.Lambda(lambda m, x: torch.vmap(m.linear)(x), linear=model.linear)
    call = {
        "rows": lambda m: funcgrad.per_sample_grads(m, batch, verify=False),
        "hvp": lambda m: funcgrad.hvp(f := funcgrad.objective(m, batch, verify=False), f.params, f.params),
        "kfac": lambda m: funcgrad.kfac_operator(funcgrad.objective(m, batch, verify=False)) @ torch.arange(12.0),
    }[name]
    model(batch[0])
    torch.manual_seed(0)
    actual = call(model)
    torch.manual_seed(0)
    ref.assert_close(actual, call(twin))


settings = types.ModuleType("settings")
local = threading.local()


class Trainer:
    pass


def test_no_tensor_of_a_call_is_left_anywhere():
    trainer = Trainer()

    def helper():
        pass

    class Leaky(nn.Linear):
        def forward(self, x):
            global leaked
            leaked = out = super().forward(x)
            Leaky.last = settings.last = local.last = helper.last = self.trainer.last = out
            self.queues[2999].append(out)
            self.long.append(out)
            self.table["last"] = out
            self.deep.inner.inner.inner.inner.inner.last = out
            return out

    model = Leaky(3, 3)
    model.trainer = weakref.proxy(trainer)
    model.queues = {c: collections.deque() for c in range(3000)}
    model.long = [0] * 100_001
    model.table = dict.fromkeys(range(100_001))
    innermost = types.SimpleNamespace()
    model.deep = functools.reduce(lambda inner, _: types.SimpleNamespace(inner=inner), range(5), innermost)
    funcgrad.per_sample_norms(model, classes(), verify=False)
    assert not [holder for holder in (Leaky, settings, local, helper, trainer, innermost) if hasattr(holder, "last")]
    assert "leaked" not in globals() and not model.queues[2999]
    assert len(model.long) == len(model.table) == 100_001


@pytest.mark.parametrize("name", ["norms", "operator"])
def test_another_threads_writes_are_kept(name):
    model = nn.Linear(3, 3)
    model.inbox, model.stop = [], False
    results, table, latest = [], {}, None
    armed, go, done = threading.Event(), threading.Event(), threading.Event()

    def worker(named_otherwise):
        nonlocal latest
        go.wait()
        latest = table["theirs"] = torch.ones(1)
        named_otherwise.append(torch.ones(1))
        model.inbox.append("message")
        model.stop = True
        done.set()

    def loss(output, target):
        if armed.is_set():
            go.set()
            done.wait()
        results.append(output)
        table["ours"] = output, latest
        return F.cross_entropy(output, target)

    if name == "norms":
        call = lambda: funcgrad.per_sample_norms(model, classes(), loss, verify=False)
    else:
        op = funcgrad.hessian_operator(funcgrad.objective(model, classes(), loss, verify=False), max_memory=0)
        call = lambda: op @ torch.ones(12)
    thread = threading.Thread(target=worker, args=(results,))
    thread.start()
    armed.set()
    try:
        call()
    finally:
        go.set()
        thread.join()
    assert [t.tolist() for t in results] == [[1]] and list(table) == ["theirs"] and latest is table["theirs"]
    assert model.inbox == ["message"] and model.stop


class Tuned(nn.Linear):
    """It reads settings that another thread changes, beside state that it changes itself."""

    def __init__(self):
        super().__init__(3, 3)
        self.temperature, self.calls = 1.0, 0
        self.config = types.SimpleNamespace(scale=1.0)
        self.options, self.gains, self.shift = {"scale": 1.0}, [1.0], np.zeros(3)
        self.counts = {"ours": 0, "theirs": 0}
        self.register_buffer("offset", torch.zeros(3))

    def forward(self, x):
        self.calls += 1
        self.counts["ours"] += 1
        scale = self.config.scale * self.options["scale"] * self.gains[-1] * (2 if self.training else 1)
        return super().forward(x + self.offset + torch.tensor(self.shift)) * scale / self.temperature


def tune(model):
    model.temperature = model.config.scale = model.options["scale"] = model.shift[0] = 2.0
    model.gains.append(2.0)
    model.eval()


def tune_more(model):
    tune(model)
    model.counts["theirs"] += 1
    model.offset = torch.ones(3)


@pytest.mark.parametrize("in_a_pool", [False, True])
def test_another_threads_writes_to_what_the_model_reads_are_kept(in_a_pool):
    """A pool's task begins and ends within the forward pass, so its code is never seen."""
    model, go, done = Tuned(), threading.Event(), threading.Event()

    def loss(output, target):
        go.set()
        done.wait()
        return F.cross_entropy(output, target)

    def work():
        go.wait()
        if in_a_pool:
            pool.submit(tasks.get()).result()
        else:
            tasks.get()()
        done.set()

    # A queue hides what it holds. Without a pool, the thread's arguments show its work.
    tasks = queue.SimpleQueue()
    tasks.put(functools.partial(tune if in_a_pool else tune_more, model))
    shown = () if in_a_pool else (model, tune_more)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        thread = threading.Thread(target=lambda *shown: work(), args=shown)
        thread.start()
        try:
            funcgrad.per_sample_norms(model, classes(), loss, verify=False)
        finally:
            go.set()
            thread.join()
    assert model.temperature == model.config.scale == 2 and not model.training
    in_containers = model.options["scale"], model.shift[0], model.gains
    assert in_containers == ((1, 0, [1]) if in_a_pool else (2, 2, [1, 2]))
    assert model.calls == model.counts["ours"] == 0
    assert in_a_pool or (model.counts["theirs"] == 1 and model.offset.all())


REPLACEMENTS = {
    "vector_to_parameters": lambda m: nn.utils.vector_to_parameters(torch.randn(31), m.parameters()),
    "assign": lambda m: m.load_state_dict({k: torch.randn_like(p) for k, p in m.state_dict().items()}, assign=True),
    "parameter": lambda m: setattr(m[0], "bias", nn.Parameter(torch.randn(4))),
    "submodule": lambda m: m.__setitem__(2, nn.Linear(4, 3)),
    "there and back": lambda m: m.half().double(),
}


@pytest.mark.parametrize("name", REPLACEMENTS)
def test_an_objective_follows_its_model_and_an_operator_does_not(name):
    model, batch = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)), classes()
    f = funcgrad.objective(model, [tuple(t[:1] for t in batch), tuple(t[1:] for t in batch)], verify=False)
    v = ref.direction(ref.trainable(model))
    op = funcgrad.hessian_operator(f, max_memory=0)
    before = op @ v
    REPLACEMENTS[name](model)
    expected = ref.double_backward(model, batch, v, cross_entropy)
    ref.assert_close((funcgrad.hvp(f, f.params, v), funcgrad.hessian_operator(f) @ v), (expected, expected))
    ref.assert_close(f({}), cross_entropy(model, batch).detach())
    ref.assert_close(op @ v, before)


def test_an_objective_says_that_its_parameter_is_gone():
    model = nn.Linear(3, 3)
    f = funcgrad.objective(model, classes())
    model.bias = None
    with pytest.raises(ValueError, match='no longer has the parameter "bias"'):
        f({})


@pytest.mark.parametrize("base", [tuple, frozenset, list, set, dict])
def test_a_container_whose_own_methods_raise(base):
    def refuse(self, *args):
        raise NotImplementedError

    model, batch = nn.Linear(3, 2), (torch.randn(4, 3), torch.randint(2, (4,)))
    model.held = type("Held", (base,), dict.fromkeys(["__len__", "__iter__", "__getitem__"], refuse))([(1, 2)])
    check_calls(model, batch)
    step = funcgrad.jit(lambda batch: funcgrad.per_sample_grads(model, batch), model)
    for _ in range(3):
        ref.assert_close(step(batch), ref.loop_grads(model, batch, cross_entropy))
