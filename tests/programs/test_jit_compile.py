"""With compile=True a jitted function gives what the function gives, by a compiled program or else with a warning.

Inductor takes many seconds for each graph, so one test runs it. The others stop after its first stage, which traces the
graph on fake tensors and removes its writes.
"""

import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad

import funcgrad
from funcgrad._programs.jit import compiling
from funcgrad._torch import inductor
from tests import references as ref
from tests.programs.replays import agrees, assert_same
from tests.programs.test_jit import labelled, network, product, train


class Compiler:
    def __init__(self, compile_module):
        self.compile_module = compile_module
        self.modules = []
        self.runs = 0

    def __call__(self, module, inputs, cuda_graphs):
        self.modules.append(module)
        function = self.compile_module(module, inputs, cuda_graphs)

        def counted(*args):
            self.runs += 1
            return function(*args)

        return counted


def traced(module, inputs, cuda_graphs):
    from torch._functorch.aot_autograd import aot_module_simplified, make_boxed_func

    with torch.no_grad():
        return aot_module_simplified(module, inputs, lambda graph, _: make_boxed_func(graph))


@pytest.fixture
def compiler(monkeypatch):
    monkeypatch.setattr(inductor, "compile_module", found := Compiler(traced))
    return found


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_inductor_compiles_a_private_training_step(monkeypatch):
    monkeypatch.setattr(inductor, "compile_module", compiler := Compiler(inductor.compile_module))

    def run(wrap):
        torch.manual_seed(0)
        model = network(nn.Dropout(0.2))

        def fn(batch):
            result = funcgrad.clipped_grad_sum(model, batch, max_norm=0.7)
            for name, p in model.named_parameters():
                p.data.sub_(result.grads[name] + torch.randn_like(p), alpha=0.1)
            return result.norms

        step = wrap(fn, model)
        norms = [step(labelled()) for _ in range(5)]
        x, y = labelled()
        with pytest.raises(FloatingPointError, match="sample 2"):
            step((x.index_fill(0, torch.tensor([2]), torch.nan), y))
        with pytest.raises(IndexError, match="out of bounds"):
            step((x, y + 10))
        return norms, model.state_dict(), torch.get_rng_state()

    assert_same(run(lambda *args: funcgrad.jit(*args, compile=True)), run(lambda fn, model: fn), 1e-10)
    assert compiler.runs == 1 + 3 + 2


def masked(x):
    return grad(lambda x: (x[x > 0] * x.sin()[x > 0]).sum() + x.nonzero().sum() + x.masked_select(x < 0).sum())(x)


def checkpointed(x):
    return grad(lambda x: funcgrad.checkpoint(lambda h: F.dropout(h, 0.5).square(), x).sum())(x)


def written_through_views(x):
    def f(x):
        h = x * 2
        h[1:].mul_(x[:1])
        return h.t().sin().sum()

    return grad(f)(x), x[0], x.as_strided((2,), (2,)) + 1


@pytest.mark.parametrize(
    "fn", [masked, checkpointed, written_through_views, lambda x: x * torch.equal(x, x.abs()) * x.allclose(x)]
)
def test_what_a_compiler_cannot_take_is_rewritten(fn, compiler):
    step = funcgrad.jit(fn, compile=True)
    signs = torch.tensor([[1.0, -1], [-1, 1], [1, 1]])
    data = torch.rand(4, 3, 2) * signs
    assert [agrees(step, fn, x) for x in data] == [False, False, True, True]
    assert compiler.runs == 3
    assert not agrees(step, fn, data[0].abs()) or fn in (checkpointed, written_through_views)


def test_attention_stays_whole(compiler):
    q, k, v, tangent = torch.randn(4, 1, 2, 128, 32)

    def fn(q):
        loss = lambda q: funcgrad.attention(q, k, v, is_causal=True).square().sum()
        return torch.func.jvp(grad(loss), (q,), (tangent,))[1]

    step = funcgrad.jit(fn, compile=True)
    assert [agrees(step, fn, torch.randn_like(q), tolerance=1e-10) for _ in range(3)][-1]
    names = [str(node.target) for node in compiler.modules[0].graph.nodes]
    assert "funcgrad.call.default" in names and not [name for name in names if "bmm" in name]


def test_a_compiled_product_follows_the_weights(compiler):
    model = network()
    v = ref.direction(ref.trainable(model))
    fn = lambda batch: product(model, batch, v)
    step = funcgrad.jit(fn, model, compile=True)
    for _ in range(4):
        agrees(step, fn, labelled())
        train(model)
        model[0].bias.data = torch.randn(5)
    assert compiler.runs == 3


def test_nothing_is_written_until_the_checks_hold(compiler):
    total = torch.zeros(3)
    step = funcgrad.jit(lambda x: (total.add_(x), x.sin() if x.sum() > 0 else x.cos())[1], compile=True)
    for sign in (1, 1, 1, -1, 1):
        step(sign * torch.ones(3))
    assert total.tolist() == [3, 3, 3] and compiler.runs == 4


def test_arguments_that_share_memory_take_the_recorded_program(compiler):
    fn = lambda x, y: x.add_(1) * y
    step = funcgrad.jit(fn, compile=True)
    for _ in range(3):
        step(torch.ones(2), torch.ones(2))
    x = torch.ones(2)
    assert step(x, x[:]).tolist() == [4, 4] and compiler.runs == 2


def test_a_later_run_of_a_cuda_graph_overwrites_no_result(compiler, monkeypatch):
    def with_one_output_buffer(module, inputs, cuda_graphs):
        assert cuda_graphs
        buffer = torch.empty(3)
        return lambda *args: [buffer.copy_(module(*args)[0])]

    monkeypatch.setattr(compiling, "_suits_cuda_graphs", lambda program: True)
    compiler.compile_module = with_one_output_buffer
    step, data = funcgrad.jit(torch.sin, compile=True), torch.randn(5, 3)
    assert torch.equal(torch.stack([step(x) for x in data]), data.sin()) and compiler.runs == 4


def fails(module, inputs, cuda_graphs):
    raise OSError("no C++ compiler")


def is_slightly_off(module, inputs, cuda_graphs):
    return lambda *args: [module(*args)[0], module(*args)[1] * 1.001]


GENERATOR = torch.Generator()
FALLBACKS = {
    "OSError: no C": (fails, lambda x: (x.sin(), x.cos())),
    "other values": (is_slightly_off, lambda x: (x.sin() * 1e4, x.cos())),
    "unique.* depends on values": (traced, lambda x: x.unique()),
    "generator other than": (traced, lambda x: x + 0 * torch.rand(3, generator=GENERATOR)),
}


@pytest.mark.parametrize("cause", FALLBACKS)
def test_the_recorded_program_runs_with_one_warning(cause, compiler):
    compiler.compile_module, fn = FALLBACKS[cause]
    step = funcgrad.jit(fn, compile=True)
    with pytest.warns(funcgrad.FallbackWarning, match=f"cannot compile.*{cause}") as caught:
        assert [agrees(step, fn, torch.randn(3)) for _ in range(4)][-1]
    assert len(caught) == 1


def test_compile_is_a_bool():
    with pytest.raises(TypeError, match="compile is 'max-autotune'"):
        funcgrad.jit(torch.sin, compile="max-autotune")
