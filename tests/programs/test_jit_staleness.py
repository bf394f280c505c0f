"""Whatever changes between calls, a jitted function gives what the function gives, and its effects count once."""

import copy
import ctypes
import datetime
import functools
import itertools
import pathlib
import queue
import random
import sys
import threading
import time
import types
import uuid
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import funcgrad
from funcgrad._torch import dispatch_modes
from tests.programs.replays import agrees, assert_same, replays

SCALE = 2.0
config = types.ModuleType("config")
config.SHIFT = 1.0


class Slotted:
    __slots__ = ("gain",)

    def __init__(self):
        self.gain = 1.0


class Knobs(nn.Module):
    """Its result depends on each kind of place that Python can keep a setting in."""

    power = 1

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.drop = nn.Dropout(0.3)
        self.steps = nn.ModuleDict({"a": nn.Tanh(), "b": nn.Softplus()})
        self.register_buffer("shift", torch.ones(3))
        self.plain = torch.ones(3)
        self.scale = 1.5
        self.options = {"gains": [1.0, 2.0]}
        self.flags = {"on"}
        self.deep = functools.reduce(lambda inner, _: types.SimpleNamespace(inner=inner), range(6), 0.5)
        self.array = np.ones(3)
        self.slotted = Slotted()
        self.activation = torch.sin

    @property
    def factor(self):
        return SCALE

    def forward(self, x):
        h = self.drop(self.linear(x)) * self.scale + self.shift + config.SHIFT
        for step in self.steps.values():
            h = step(h)
        h = h * sum(self.options["gains"]) * self.plain * self.factor * float(self.array.sum()) * self.slotted.gain
        h = h * self.deep.inner.inner.inner.inner.inner.inner + len(self.flags) + getattr(self, "extra", 0)
        return self.activation(h) ** self.power


def reorder(m, patch):
    m.steps["a"] = m.steps.pop("a")


CHANGES = {
    "weight in place": lambda m, patch: m.linear.weight.detach().mul_(2),
    "weight's data": lambda m, patch: setattr(m.linear.weight, "data", torch.randn(3, 3)),
    "weight's layout": lambda m, patch: setattr(m.linear.weight, "data", torch.randn(3, 3).T),
    "parameter": lambda m, patch: setattr(m.linear, "weight", nn.Parameter(torch.randn(3, 3))),
    "frozen": lambda m, patch: m.linear.bias.requires_grad_(False),
    "no bias": lambda m, patch: setattr(m.linear, "bias", None),
    "buffer": lambda m, patch: setattr(m, "shift", torch.randn(3)),
    "buffer's shape": lambda m, patch: setattr(m.shift, "data", torch.randn(1)),
    "tensor attribute": lambda m, patch: setattr(m, "plain", torch.randn(3)),
    "eval": lambda m, patch: m.eval(),
    "dropout rate": lambda m, patch: setattr(m.drop, "p", 0.6),
    "number": lambda m, patch: setattr(m, "scale", 2),
    "new attribute": lambda m, patch: setattr(m, "extra", 1),
    "list in a dict": lambda m, patch: m.options["gains"].append(3.0),
    "set": lambda m, patch: m.flags.add("more"),
    "deep object": lambda m, patch: setattr(m.deep.inner.inner.inner.inner.inner, "inner", 0.7),
    "array": lambda m, patch: m.array.fill(0.3),
    "slot": lambda m, patch: setattr(m.slotted, "gain", 3.0),
    "function": lambda m, patch: setattr(m, "activation", torch.cos),
    "submodule": lambda m, patch: m.steps.update({"a": nn.Sigmoid()}),
    "order of submodules": reorder,
    "hook": lambda m, patch: m.linear.register_forward_hook(lambda module, args, out: out * 2),
    "parametrisation": lambda m, patch: nn.utils.parametrize.register_parametrization(m.linear, "weight", nn.Tanh()),
    "class attribute": lambda m, patch: patch.setattr(Knobs, "power", 2),
    "method": lambda m, patch: patch.setattr(Knobs, "forward", lambda self, x: self.linear(x)),
    "global": lambda m, patch: patch.setitem(globals(), "SCALE", 3.0),
    "Python module": lambda m, patch: patch.setattr(config, "SHIFT", 0.0),
}


def grads_of(model):
    forward = lambda model, x: model(x).square().sum()
    return lambda x: funcgrad.per_sample_grads(model, x, forward=forward, verify=False)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_model_is_followed(name, monkeypatch):
    model = Knobs()
    fn = grads_of(model)
    step = funcgrad.jit(fn, model)
    assert [agrees(step, fn, torch.randn(4, 3)) for _ in range(3)] == [False, False, True]
    CHANGES[name](model, monkeypatch)
    assert [agrees(step, fn, torch.randn(4, 3)) for _ in range(3)][-1]


@settings(max_examples=15)
@given(st.lists(st.sampled_from([*sorted(CHANGES.keys() - {"parametrisation", "frozen"}), "train"]), max_size=6))
def test_any_series_of_changes_is_followed(names):
    model = Knobs()
    fn = torch.no_grad()(lambda x: model(x))
    step = funcgrad.jit(fn, model)
    with pytest.MonkeyPatch.context() as patch:
        for name in [*names, "train"]:
            for _ in range(2):
                agrees(step, fn, torch.randn(2, 3))
            assert agrees(step, fn, torch.randn(2, 3))
            CHANGES.get(name, lambda m, patch: m.train())(model, patch)


def test_hooks_on_tensors_and_on_all_modules_are_followed():
    model = nn.Linear(3, 2)
    fn = lambda x: torch.autograd.grad(model(x).square().sum(), model.weight)
    step = funcgrad.jit(fn, model)
    x = torch.randn(3)
    step(x)
    step(x)
    with model.weight.register_hook(lambda grad: grad * 2):
        assert not agrees(step, fn, x)
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: out + 1):
        assert not agrees(step, fn, x)
    assert agrees(step, fn, x)


def test_a_scripted_module_is_followed():
    model = torch.jit.script(nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5)))
    fn = torch.no_grad()(lambda x: model(x))
    step = funcgrad.jit(fn, model)
    for change in (model.train, model.eval, lambda: setattr(getattr(model, "0"), "bias", nn.Parameter(torch.ones(3)))):
        change()
        assert [agrees(step, fn, torch.randn(3)) for _ in range(3)][-1]


def test_variables_and_arguments_that_are_not_tensors_are_followed():
    shift = 1.0
    fn = lambda x, scale: x * scale + shift
    step = funcgrad.jit(fn)
    x = torch.arange(3)
    for scale, shift in [(1, 0), (1.0, 0), (True, 0), (1, 0.0), (2, 0), (np.float64(0.5), 2)]:  # noqa: B007
        assert [agrees(step, fn, x, scale) for _ in range(3)] == [False, False, True]


def test_an_argument_is_told_from_a_tensor_that_it_first_was():
    first = torch.randn(3)
    fn = lambda x, y: x - 2 * y + 3 * first
    step = funcgrad.jit(fn)
    other = torch.randn(3)
    for args in [(first, first), (other, other), (first, other), (other, first), (other, torch.randn(3))]:
        agrees(step, fn, *args)


def through_backward(x):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * grad.tolist()[0]

    y = x.detach().requires_grad_()
    return torch.autograd.grad(Scaled.apply(y), y, x)


def with_jitter(x):
    try:
        return torch.linalg.cholesky(x.diag())
    except torch.linalg.LinAlgError:
        return x.diag()


READS = {
    "if": lambda x: x.sin() if x.sum() > 0 else x.cos(),
    "item": lambda x: x * x[0].item(),
    "float": lambda x: x * float(x[0]),
    "tolist": lambda x: x * sum(x.tolist()),
    "numpy": lambda x: torch.from_numpy(np.sort(x.numpy())) + 0,
    "asarray": lambda x: x * float(np.asarray(x).max()),
    "index": lambda x: x[: (x > 0).sum()] + 0,
    "range": lambda x: x * len(range((x > 0).sum())),
    "list of tensors": lambda x: torch.tensor([x[0], x[1]]),
    "number argument": lambda x: torch.full((2,), x[0]) + torch.arange(x[1].abs()).sum(),
    "mask": lambda x: x * len(x[x > 0]),
    "nonzero": lambda x: x.clamp(min=0).nonzero().sum(),
    "unique": lambda x: x.abs().unique().mean(),
    "repeat_interleave": lambda x: x.repeat_interleave(x.abs().long()).mean(),
    "one_hot": lambda x: nn.functional.one_hot(x.abs().long()),
    "tensor_split": lambda x: x.tensor_split(x.abs().long()[:1])[0] + 0,
    "equal": lambda x: x * torch.equal(x, x.abs()),
    "allclose": lambda x: x * torch.allclose(x, x.abs()),
    "in": lambda x: x * (2.0 in x),
    "format": lambda x: x * len(f"{x[0]:.0f}"),
    "text": lambda x: x * len(str(x)),
    "deepcopy": lambda x: copy.deepcopy(x) * 2,
    "in a backward pass": through_backward,
    "caught error": with_jitter,
}


@pytest.mark.filterwarnings("ignore::funcgrad.FallbackWarning")
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", READS)
def test_what_python_reads_from_a_tensor_is_guarded(name, order):
    step = funcgrad.jit(READS[name])
    for values in [[1.0, 2.0, 3.0], [-2.0, 1.0, -1.0]][::order] * 2:
        for _ in range(3):
            agrees(step, READS[name], torch.tensor(values))


def test_both_branches_replay():
    step = funcgrad.jit(READS["if"])
    assert [agrees(step, READS["if"], sign * torch.rand(3)) for sign in (1, -1) * 3] == [False] * 4 + [True] * 2


def test_a_value_that_always_differs_warns():
    step = funcgrad.jit(READS["item"])
    with pytest.warns(funcgrad.FallbackWarning, match="Python reads a value") as caught:
        for _ in range(20):
            agrees(step, READS["item"], torch.randn(3))
    assert len(caught) == 1


STATEMENTS = [
    lambda h, s: h.sin() + s.memory,
    lambda h, s: h + 0,
    lambda h, s: h.clone(),
    lambda h, s: h.T,
    lambda h, s: h.flip(0).mul_(1),
    lambda h, s: h @ s.argument,
    lambda h, s: h.add_(1),
    lambda h, s: (h[0].zero_(), h)[1],
    lambda h, s: (h.diagonal().mul_(-2), h)[1],
    lambda h, s: (s.memory.mul_(0.5).add_(h.sum()), h)[1],
    lambda h, s: (s.argument[1].neg_(), h)[1],
    lambda h, s: s.memory.expand(2, 2) * 1,
    lambda h, s: s.argument,
    lambda h, s: torch.ones(2, 2),
    lambda h, s: h + torch.randn(2, 2),
    lambda h, s: (torch.rand(3), h)[1],
    lambda h, s: h * 2 if h.sum() > 0 else h - 1,
    lambda h, s: h + len(h[h > 0]),
    lambda h, s: h.view(torch.int64).bitwise_and(-1).view(torch.float64),
    lambda h, s: torch.view_as_real(torch.view_as_complex(h.contiguous()).conj().resolve_conj()),
    lambda h, s: torch.add(h, s.memory, out=torch.empty(0)),
]


@settings(max_examples=80)
@given(st.lists(st.sampled_from(STATEMENTS), min_size=1, max_size=8), st.integers(0, 1000))
def test_any_program_of_views_writes_draws_and_branches_has_its_effects_once(statements, seed):
    def run(wrap):
        torch.manual_seed(seed)
        memory = torch.zeros(2)

        def fn(x):
            found = [x * 1]
            for statement in statements:
                found.append(statement(found[-1], types.SimpleNamespace(memory=memory, argument=x)))
            return found[len(found) // 2], found[-1]

        step = wrap(fn)
        inputs = [torch.randn(2, 2) for _ in range(6)]
        return [step(x) for x in inputs], inputs, memory, torch.get_rng_state()

    assert_same(run(funcgrad.jit), run(lambda fn: fn))


def counts_its_steps():
    steps = 0

    def fn(x):
        nonlocal steps
        steps += 1
        return x if steps < 4 else -x

    return fn


def keeps_its_last_input():
    module = nn.Identity()
    module.last = torch.zeros(3)

    def fn(x):
        result = x + module.last
        module.last = x * 2
        return result

    return fn


def logs_its_results():
    log = []
    return lambda x: (log.append(x * 2), x + 0)[1]


def accumulates_grads():
    weight = nn.Parameter(torch.ones(3))
    return lambda x: ((weight * x).sum().backward(), weight.grad.clone())[1]


def trains_with_adam():
    weight = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.Adam([weight])

    def fn(x):
        optimizer.zero_grad()
        (weight * x).sum().backward()
        optimizer.step()
        return weight.detach().clone()

    return fn


def writes_through_an_address(x):
    out = torch.empty(3)
    ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
    return out


def writes_with_numpy(x):
    h = x.clone()
    h.numpy()[0] = 1
    return h


def without_mkldnn(x):
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return x @ x


def with_version(x):
    return x * (SHARED._version + 1)


def on_a_thread(x):
    found = []
    thread = threading.Thread(target=lambda: found.append(x * 2))
    thread.start()
    thread.join()
    return found[0]


def seeds_a_fork(x):
    with torch.random.fork_rng():
        return x * (torch.seed() >= 0)


def takes_from(rates):
    return lambda x: x * next(rates)


def counts_in_a_global(x):
    global CALLS
    CALLS += 1
    return x + 0


def counts_in_a_module(x):
    config.calls = getattr(config, "calls", 0) + 1
    return x + 0


CALLS = 0
SHARED = torch.ones(1)

OBSTACLES = {
    "changes `steps`": counts_its_steps,
    "changes `last`": keeps_its_last_input,
    "changes `log`": logs_its_results,
    "`grad` of a tensor": accumulates_grads,
    "`grad`": trains_with_adam,
    "Python or NumPy": lambda: lambda x: x * random.random(),
    "NumPy": lambda: functools.partial(lambda rng, x: x * rng.random(), np.random.default_rng(0)),
    "seeds": lambda: lambda x: (torch.manual_seed(5), x + torch.randn(3))[1],
    "requires grad": lambda: functools.partial(lambda weight, x: weight * x, nn.Parameter(torch.ones(3))),
    "returns a": lambda: lambda x: {1, 2},
    "sparse": lambda: lambda x: x.to_sparse().to_dense(),
    "outside torch": lambda: writes_through_an_address,
    "NumPy writes": lambda: writes_with_numpy,
    "torch.backends": lambda: without_mkldnn,
    "`rates`, a list_iterator": lambda: takes_from(iter([1.0] * 6 + [2.0] * 6)),
    "`rates`, a generator": lambda: takes_from(1 + i // 6 for i in itertools.count()),
    "a SimpleQueue": lambda: functools.partial(lambda inbox, x: x * inbox.qsize(), queue.SimpleQueue()),
    "changes `CALLS`": lambda: counts_in_a_global,
    "changes `calls`": lambda: counts_in_a_module,
    "`_version`": lambda: with_version,
    "`time.time`": lambda: lambda x: x * (time.time() > 0),
    "`datetime.date`": lambda: lambda x: x * (datetime.date.today().year > 0),
    "uses `_?io.": lambda: lambda x: x * len(pathlib.Path(__file__).read_text()),
    "`print`": lambda: lambda x: (print("step"), x + 0)[1],
    "`synchronize`": lambda: lambda x: (torch.cpu.synchronize(), x + 0)[1],
    "`wait_stream`": lambda: lambda x: (torch.cpu.Stream().wait_stream(None), x + 0)[1],
    "fresh entropy": lambda: lambda x: x * (random.Random().random() < 2),
    "Generator` with fresh entropy": lambda: lambda x: x * (torch.Generator().seed() >= 0),
    "seeds a `torch": lambda: lambda x: x * (getattr(torch.Generator(), "seed")() >= 0),  # noqa: B009
    "torch.Generator`": lambda: seeds_a_fork,
    "uses `seed`": lambda: functools.partial(lambda draw, x: x * (draw(torch.Generator()) >= 0), torch.Generator.seed),
    "posix.urandom|nt.urandom": lambda: lambda x: x * (np.random.SeedSequence().entropy >= 0),
    "uses `.*urandom": lambda: lambda x: x * (uuid.uuid4().int >= 0),
    "datetime64": lambda: lambda x: x * (np.datetime64("now").item().year > 0),
    "urandom": lambda: lambda x: x * (np.random.default_rng().random() < 2),
    "requires_grad`": lambda: functools.partial(
        lambda w, x: (w.requires_grad_(not w.requires_grad), x + 0)[1], torch.ones(1)
    ),
    "thread": lambda: on_a_thread,
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_what_cannot_be_replayed_runs_with_one_warning(cause):
    def run(wrap):
        torch.manual_seed(0)
        random.seed(0)
        step = wrap(OBSTACLES[cause]())
        return [step(torch.randn(3)) for _ in range(12)]

    with pytest.warns(funcgrad.FallbackWarning, match=cause) as caught, replays() as found:
        results = run(funcgrad.jit)
    assert len(caught) == 1 and not found
    assert_same(results, run(lambda fn: fn))


def test_a_fixed_seed_is_no_obstacle():
    options = types.SimpleNamespace(seed=3)
    fn = lambda x: x + torch.rand(3, generator=torch.Generator().manual_seed(options.seed))
    step = funcgrad.jit(fn)
    assert [agrees(step, fn, torch.randn(3)) for _ in range(3)] == [False, False, True]
    assert sys.getprofile() is None


def test_work_that_no_operator_shows_is_not_replayed():
    def fn(x):
        with dispatch_modes.unrecorded():  # As an extension in C++ does.
            hidden = x * 2
        return hidden + 1

    step = funcgrad.jit(fn)
    with pytest.warns(funcgrad.FallbackWarning, match="neither an argument nor the same"):
        assert not any(agrees(step, fn, torch.randn(3)) for _ in range(10))


def test_a_write_that_no_operator_shows_is_not_replayed():
    def fn(x):
        out = torch.empty(3)
        with dispatch_modes.unrecorded():
            out.copy_(x)
        return out * 2

    step = funcgrad.jit(fn)
    with pytest.warns(funcgrad.FallbackWarning, match="dispatcher does not see"):
        assert not any(agrees(step, fn, torch.randn(3)) for _ in range(4))


def test_a_change_to_a_container_among_the_arguments_reaches_the_caller():
    def fn(batch):
        return batch.pop("x") * 2

    step = funcgrad.jit(fn)
    with pytest.warns(funcgrad.FallbackWarning, match="container"):
        for _ in range(3):
            batch = {"x": torch.ones(2), "y": 1}
            assert step(batch).tolist() == [2, 2] and batch == {"y": 1}


def test_a_cache_that_the_first_call_fills_is_no_obstacle():
    cache = {}

    def fn(x):
        if "table" not in cache:
            cache["table"] = x.cos()
        return x * cache["table"]

    step = funcgrad.jit(fn)
    with warnings.catch_warnings(action="error"):
        assert [agrees(step, fn, torch.randn(3)) for _ in range(4)] == [False] * 3 + [True]
    cache.clear()
    agrees(step, fn, torch.randn(3))
