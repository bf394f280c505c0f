"""funcgrad inside `torch.compile`."""

import functools
import inspect
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._higher_order_ops import scan
from torch._higher_order_ops.map import map as stock_map

import funcgrad
from tests import references as ref


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def difference_of_squares(a, b):
    return (a + b) * (a - b)


def in_a_block(a, b):
    with funcgrad.composable():
        return (a + b) * (a - b)


def in_a_checkpoint(a, b):
    return funcgrad.checkpoint(difference_of_squares, a, b)


def with_its_gradient(a, b):
    return funcgrad.output_grads(lambda a: difference_of_squares(a, b), a)[0]


def in_a_scan(a, b):
    return funcgrad.scan(lambda a, b: (difference_of_squares(a, b), None), a, b[None])[0]


@pytest.mark.parametrize(
    "function",
    [in_a_block, funcgrad.composable()(difference_of_squares), in_a_checkpoint, with_its_gradient, in_a_scan],
)
def test_operators_keep_their_meaning(function):
    compiled = torch.compile(function, backend="aot_eager")
    for _ in range(2):
        a, b = torch.randn(2, 3, requires_grad=True)
        result = compiled(a, b)
        ref.assert_close(result, a**2 - b**2)
        ref.assert_close(torch.autograd.grad(result.sum(), [a, b]), (2 * a, -2 * b))


def test_only_the_code_around_a_block_is_compiled():
    compiled_calls = []

    def backend(graph, inputs):
        compiled_calls.extend(node.target for node in graph.graph.nodes if node.op == "call_method")
        return graph

    def inner(x):
        return x.cos()

    def block(x):
        with funcgrad.composable():
            return inner(x)

    x = torch.randn(3)
    result = torch.compile(lambda x: block(x.sin()).exp(), backend=backend)(x)
    ref.assert_close(result, x.sin().cos().exp())
    assert compiled_calls == ["sin", "exp"]


def test_a_compiled_model_with_a_checkpoint():
    model = ref.Lambda(lambda m, x: funcgrad.checkpoint(m.block, x), block=nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    x, weight = torch.randn(3, 4), model.block[0].weight
    got = torch.autograd.grad(torch.compile(model, backend="aot_eager")(x).sum(), weight)
    ref.assert_close(got, torch.autograd.grad(model.block(x).sum(), weight))


def backward_through(block):
    def call(model, batch):
        x = batch[0].clone().requires_grad_()
        return torch.autograd.grad(block(model, x).sin().sum(), x)

    return call


def with_operator(use):
    return lambda model, batch: use(funcgrad.ggn_operator(funcgrad.objective(model, batch)).damped(1.0))


def jitted(model, batch):
    fast = funcgrad.jit(lambda x: difference_of_squares(model(x), 1).detach(), model)
    return [fast(batch[0] * scale) for scale in range(3)]


def with_objective(model, batch):
    f = funcgrad.objective(model, batch, lambda z, y: difference_of_squares(z, z.cos()).mean())
    return f(f.params), torch.func.grad(f)(f.params), funcgrad.hvp(f, f.params, f.params)


def mean_flow(model, batch):
    with funcgrad.composable():
        return torch.func.jvp(lambda x: difference_of_squares(model(x), 1), batch[:1], batch[:1])


GROUPS = torch.tensor([0, 1, 0, 1])
CALLS = {
    "sample_grads": funcgrad.per_sample_grads,
    "objective": with_objective,
    "products": with_operator(lambda op: (op @ torch.ones(8), (op - 2 * op) @ torch.ones(8), op.to_dense())),
    "solve": with_operator(lambda op: funcgrad.solve(op, torch.ones(8)).x),
    "jit": jitted,
    "jvp": mean_flow,
    "checkpoint": backward_through(lambda m, x: funcgrad.checkpoint(lambda x: difference_of_squares(m(x), 1), x)),
    "attention": backward_through(lambda m, x: funcgrad.attention(*[x[None, None]] * 3, is_causal=True)),
    "scatter": backward_through(lambda m, x: funcgrad.scatter_softmax(x, GROUPS, 0)),
    "recurrence": backward_through(lambda m, x: funcgrad.linear_recurrence(x.cos(), x, dim=0)),
    "output_grads": backward_through(lambda m, x: funcgrad.output_grads(lambda x: (m(x) - 1) * (m(x) + 1), x)[1]),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_in_a_compiled_function_gives_the_same(name):
    model, batch = nn.Linear(3, 2), (torch.randn(4, 3), GROUPS)
    traced = set()

    def backend(graph, inputs):
        traced.update(re.findall(r'File "(.*?)"', "".join(node.stack_trace or "" for node in graph.graph.nodes)))
        return graph

    ref.assert_close(torch.compile(CALLS[name], backend=backend)(model, batch), CALLS[name](model, batch))
    assert not [path for path in traced if Path(path).is_relative_to(Path(funcgrad.__file__).parent)]


def test_no_public_function_is_compiled():
    functions = [value for value in vars(funcgrad).values() if inspect.isfunction(value)]
    public = [function for function in functions if function.__name__ in funcgrad.__all__]
    assert len(public) > 40
    assert all(function._torchdynamo_disable for function in public)


def with_scan(m, h):
    def step(carry, x):
        state = (carry["state"] @ m.weight + x).tanh()
        return {"state": state}, (state.sin(), x * state)

    last, (first, second) = m.scan(step, {"state": h[:, 0]}, h.transpose(0, 1))
    return last["state"] + (first * torch.arange(3)[:, None, None] + second).sum(0)


def with_while_loop(m, h):
    step = lambda i, state: (i + 1, (state @ m.weight).tanh())
    return m.while_loop(lambda i, state: i < 2, step, (torch.tensor(0), h))[1]


def with_cond(m, h):
    return m.cond(h.isfinite().all(), lambda h: (h @ m.weight).tanh(), lambda h: h.cos(), (h,))


def with_map(m, h):
    return m.map(lambda x, shift: (x @ m.weight + shift).tanh(), h.transpose(0, 1), h[:, 0])


def plain_scan(step, carry, xs):
    ys = []
    for x in xs.flip(0):
        carry, y = step(carry, x)
        ys.insert(0, y)
    return carry, tuple(map(torch.stack, zip(*ys)))


def plain_while_loop(holds, step, carried):
    while holds(*carried):
        carried = step(*carried)
    return carried


PLAIN_CONTROL_FLOW = {
    "scan": plain_scan,
    "while_loop": plain_while_loop,
    "cond": lambda pred, first, second, operands: (first if pred else second)(*operands),
    "map": lambda f, xs, *args: torch.stack([f(x, *args) for x in xs]),
}
STOCK_CONTROL_FLOW = {
    "scan": functools.partial(scan, reverse=True),
    "while_loop": torch.while_loop,
    "cond": torch.cond,
    "map": stock_map,
}


@pytest.mark.parametrize("body", [with_scan, with_while_loop, with_cond, with_map])
def test_control_flow_with_a_parameter_in_its_closure(body):
    def build(control_flow):
        torch.manual_seed(0)
        parts = {"first": nn.Linear(2, 4), "weight": nn.Parameter(torch.randn(4, 4))}
        return ref.Lambda(lambda m, x: body(m, m.first(x)), **parts, **control_flow)

    model, plain, batch = build(STOCK_CONTROL_FLOW), build(PLAIN_CONTROL_FLOW), (torch.randn(2, 3, 2),)
    v = ref.direction(ref.trainable(model))
    sample_grads = funcgrad.per_sample_grads(model, batch, forward=ref.bowl, verify=False)
    ref.assert_close(sample_grads, ref.loop_grads(plain, batch))
    f = funcgrad.objective(model, batch, forward=ref.bowl, verify=False)
    ref.assert_close(funcgrad.hvp(f, f.params, v), ref.double_backward(plain, batch, v))


def test_an_exported_branch():
    def build(control_flow):
        torch.manual_seed(0)
        return ref.Lambda(with_cond, weight=nn.Parameter(torch.randn(4, 4)), **control_flow)

    x, plain = torch.randn(3, 4), build(PLAIN_CONTROL_FLOW)
    model, v = torch.export.export(build(STOCK_CONTROL_FLOW), (x,)).module(), ref.direction(ref.trainable(plain))
    f = funcgrad.objective(model, (x,), forward=ref.bowl, verify=False)
    ref.assert_close(funcgrad.hvp(f, f.params, v), ref.double_backward(plain, (x,), v))


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("torch.cond", lambda x: torch.cond(x > 1, torch.sin, torch.cos, (x,))),
        ("torch.while_loop", lambda x: torch.while_loop(lambda x: x < 1, lambda x: (x + 1,), (x,))),
    ],
)
def test_a_condition_that_differs_between_samples_is_refused_by_name(name, function):
    with funcgrad.composable(), pytest.raises(funcgrad.TransformError, match=name):
        torch.vmap(function)(torch.tensor([0.0, 2.0]))


def compiled_whole(model):
    return torch.compile(model, backend="eager")


def compiled_in_part(model):
    return nn.Sequential(compiled_whole(model[0]), *model[1:])


@pytest.mark.parametrize("compile_", [compiled_whole, compiled_in_part])
@pytest.mark.parametrize("is_reversed", [False, True])
def test_a_compiled_model_has_the_same_parameters(compile_, is_reversed):
    model, batch = nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 2)), (torch.randn(4, 3), GROUPS)
    first, second = (compile_(model), model) if is_reversed else (model, compile_(model))
    f, g = funcgrad.objective(first, batch), funcgrad.objective(second, batch)
    v, moved = ref.direction(f.params), {name: 2 * p for name, p in f.params.items()}
    A, B = funcgrad.hessian_operator(f, moved), funcgrad.hessian_operator(g, moved)
    own = funcgrad.ggn_operator(g).damped(dict.fromkeys(f.params, 1.0))

    ref.assert_close(g(moved), f(moved))
    ref.assert_close(funcgrad.hvp(g, moved, v), A @ v)
    ref.assert_close(*(funcgrad.empirical_fisher_operator(each, moved) @ v for each in (g, f)))
    ref.assert_close((A + B) @ v, 2 * A @ v)
    ref.assert_close((own + funcgrad.ggn_operator(f)) @ v, (2 * funcgrad.ggn_operator(f)).damped(1.0) @ v)
    for params in (moved, list(moved)[1:], [name.replace("weight", "w*") for name in moved]):
        ours, theirs = (funcgrad.per_sample_grads(each, batch, params=params) for each in (first, second))
        assert set(theirs) <= set(dict(second.named_parameters()))
        ref.assert_close(list(theirs.values()), list(ours.values()))
    ref.assert_close(funcgrad.grad_dots(second, batch, direction=v), funcgrad.grad_dots(first, batch, direction=v))
    kfac = funcgrad.kfac_operator(f)
    ref.assert_close(*(funcgrad.self_influence(each, batch, curvature=kfac) for each in (second, first)))
