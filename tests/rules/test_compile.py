"""funcgrad inside `torch.compile`."""

import pytest
import torch
from torch import nn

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
