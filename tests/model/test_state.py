"""Whatever a call can reach is as before: also in the loss and the batch, between threads, and after Ctrl-C."""

import copy
import linecache
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import funcgrad
from funcgrad._errors import LIBRARIES
from funcgrad._runtime import interrupts
from funcgrad._torch import locks
from tests import references as ref
from tests.model.habits import reachable, stacked


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def classes(count=4):
    return torch.randn(count, 3), torch.randint(3, (count,))


class Centred(nn.Module):
    """A loss with a running centre, as DINO's."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.rand(3))
        self.history = []

    def forward(self, output, target):
        loss = F.cross_entropy(output - self.centre, target)
        self.centre = 0.9 * self.centre + 0.1 * output.detach().mean(0)
        self.history.append(loss)
        return loss


@pytest.mark.parametrize("verify", [False, None])
def test_a_loss_with_state(verify):
    model, batch, loss = nn.Linear(3, 3), classes(), Centred()
    forward, before = (lambda m, b: copy.deepcopy(loss)(m(b[0]), b[1])), reachable(loss)
    f = funcgrad.objective(model, list(zip(*(t.split(2) for t in batch))), loss, verify=verify)
    ref.assert_close(
        funcgrad.per_sample_grads(model, batch, loss, verify=verify), ref.loop_grads(model, batch, forward)
    )
    ref.assert_close(funcgrad.hvp(f, f.params, f.params), ref.double_backward(model, batch, f.params, forward))
    assert reachable(loss) == before


def test_a_cache_in_the_batch():
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2)).eval()
    ids = torch.randint(20, (2, 7))
    with torch.no_grad():
        cache = model(ids[:, :4], use_cache=True).past_key_values
    batch = {"input_ids": ids[:, 4:], "labels": ids[:, 4:], "past_key_values": cache}
    f = funcgrad.objective(model, batch)
    expected = ref.double_backward(model, copy.deepcopy(batch), f.params, lambda m, b: m(**b).loss)
    for _ in range(2):
        ref.assert_close(funcgrad.hvp(f, f.params, f.params), expected, 1e-5)
    assert cache.get_seq_length() == 4


def test_state_in_args_and_closures():
    outputs, memory = [], {"steps": 0, "last": torch.ones(2)}

    def f(x, memory):
        memory["steps"] += 1
        memory["last"].mul_(2)
        outputs.append(x.sin())
        return (outputs[-1] * memory["last"] * memory["steps"]).sum()

    x = torch.randn(2)
    ref.assert_close(
        funcgrad.hvp(f, x, torch.eye(2), args=(memory,), layout="stack", chunk_size=1), -2 * x.sin().diag()
    )
    assert not outputs and memory["steps"] == 0 and memory["last"].tolist() == [1, 1]


def test_state_after_an_error_of_the_users():
    model = stacked(["state: logs_activations", "state: running_mean", "state: counts_in_numpy"])
    before = reachable(model)
    with pytest.raises(ZeroDivisionError):
        funcgrad.per_sample_grads(model, classes(), lambda output, target: 1 / 0)
    assert reachable(model) == before


@pytest.mark.parametrize("verify", [False, True])
def test_threads_whose_models_share_a_layer_and_reach_each_other(verify):
    shared, batch = nn.Linear(3, 4), classes()
    models = [nn.Sequential(shared, nn.Tanh(), nn.Linear(4, 3)) for _ in range(2)]
    before, forward = reachable(models), lambda m, b: cross_entropy(m, b) * len(models)
    v = ref.direction(ref.trainable(models[0]))
    expected = [(ref.loop_grads(m, batch, forward), ref.double_backward(m, batch, v, forward)) for m in models]

    def work(turn):
        model = models[turn % 2]
        f = funcgrad.objective(model, list(zip(*(t.split(2) for t in batch))), forward=forward, verify=verify)
        rows = funcgrad.per_sample_grads(model, batch, forward=forward, verify=verify)
        ref.assert_close((rows, funcgrad.hvp(f, f.params, v)), expected[turn % 2])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(12), timeout=120))
    assert reachable(models) == before


def test_another_threads_draws_are_not_repeated():
    """The other thread draws in the middle of each forward pass."""

    class Waits(nn.Linear):
        def forward(self, x):
            thread = threading.Thread(target=lambda: record(torch.rand(()).item()))
            thread.start()
            thread.join()
            return super().forward(x)

    draws = []
    record, done = draws.append, threading.Event()
    threading.Thread(target=done.wait).start()
    try:
        f = funcgrad.objective(Waits(3, 3), classes(), verify=False)
        funcgrad.hvp(f, f.params, torch.ones(12, 4), chunk_size=1)
    finally:
        done.set()
    assert len(set(draws)) == len(draws) == 4


class InterruptAt:
    """Raises KeyboardInterrupt as the library comes to its nth line."""

    def __init__(self, line):
        self.left = line

    def __call__(self, frame, event, argument):
        if not frame.f_code.co_filename.startswith(LIBRARIES):
            return None
        self.left -= event == "line"
        if self.left == 0:
            self.left = -1
            raise KeyboardInterrupt
        return self

    def run(self, call):
        before = sys.gettrace()
        sys.settrace(self)
        try:
            call()
        finally:
            sys.settrace(before)


class Counter(InterruptAt):
    """Counts the lines, and notes when each `with` statement of funcgrad's is left for the last time."""

    def __init__(self):
        super().__init__(0)
        self.count = 0
        self.exits = {}

    def __call__(self, frame, event, argument):
        file = frame.f_code.co_filename
        if not file.startswith(LIBRARIES):
            return None
        if event == "line":
            self.count += 1
            if frame.f_globals["__name__"].startswith("funcgrad.") and is_with(file, frame.f_lineno):
                self.exits[file, frame.f_lineno] = self.count
        return self


def is_with(file, line):
    return linecache.getline(file, line).lstrip().startswith("with ")


def interrupted(call, points):
    """Yields after each interrupt: `points` that are spread over the call, and one just before each context's exit."""
    call()
    counter = Counter()
    counter.run(call)
    for line in [*range(20, counter.count, counter.count // points + 1), *counter.exits.values()]:
        try:
            InterruptAt(line).run(call)
        except KeyboardInterrupt:
            yield line


def test_ctrl_c_while_torch_looks_up_a_setting_of_a_function():
    """From torch 2.14 on a redirect makes that run Python. Torch drops the interrupt, and raises this."""
    errors = [RuntimeError("autograd.Function is missing boxed_grads_call attribute")]

    def interrupted_once(x):
        if errors:
            raise errors.pop()
        return x.pow(3).sum()

    with pytest.raises(KeyboardInterrupt):
        funcgrad.hvp(interrupted_once, torch.ones(2), torch.ones(2))


def test_an_undoing_that_was_cut_short_ends_before_the_one_around_it():
    done = []

    def inner():
        done.append("inner")
        if len(done) == 1:
            raise KeyboardInterrupt

    @interrupts.safe
    def call():
        with interrupts.Undo(lambda: done.append("outer")), interrupts.Undo(inner):
            pass

    with pytest.raises(KeyboardInterrupt):
        call()
    assert done == ["inner", "inner", "outer"]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", ["rows", "hvp", "operator"])
def test_ctrl_c_at_any_moment(name):
    model, batch = stacked(["state: running_mean", "other: checkpoints"]), classes()
    f = funcgrad.objective(model, batch, verify=True)
    call = {
        "rows": lambda: funcgrad.per_sample_grads(model, batch, verify=True),
        "hvp": lambda: funcgrad.hvp(f, f.params, f.params),
        "operator": lambda: funcgrad.hessian_operator(f, max_memory=0) @ f.params,
    }[name]
    expected, before, count = call(), reachable(model), 0
    for line in interrupted(call, 40):
        count += 1
        assert reachable(model) == before, line
        assert torch.is_grad_enabled() and not torch.overrides._get_current_function_mode_stack(), line
        assert not torch._C._functorch.get_dynamic_layer_stack_depth(), line
        assert torch._C._is_torch_function_enabled() and not locks.held(), line
        assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode(), line
    assert count > 30
    ref.assert_close(call(), expected)
    with ThreadPoolExecutor(1) as pool:
        ref.assert_close(pool.submit(call).result(timeout=60), expected)
