import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.func import functional_call, grad, jvp, vmap

import funcgrad
from funcgrad._rules import registry, scope
from tests import references as ref
from tests.architectures import ARCHITECTURES, KeepsItsSlope


def torch_state():
    return (
        getattr(apply := vars(torch.autograd.Function)["apply"], "__func__", torch_state).__code__,
        (apply, sorted(vars(type(torch.autograd.Function)))),
        torch.utils.checkpoint.checkpoint.__wrapped__.__code__,
        vars(torch.jit.ScriptFunction)["__call__"],
        torch._C._len_torch_function_stack(),
        torch._C._functorch.get_inplace_requires_grad_allowed(),
        torch._C._functorch.get_dynamic_layer_stack_depth(),
        torch.is_grad_enabled(),
        scope.current(),
    )


@pytest.fixture(autouse=True)
def forget_user_rules(monkeypatch):
    monkeypatch.setattr(registry, "FROM_USERS", {})


def test_importing_patches_nothing():
    program = """
import torch, torch.utils.checkpoint as c
state = lambda: (dict(vars(torch.autograd.Function)), c.checkpoint.__wrapped__.__code__,
                 vars(torch.jit.ScriptFunction)["__call__"], dict(vars(torch.nn.functional)), dict(vars(torch.Tensor)))
before = state()
import funcgrad, sys
assert state() == before and not torch._C._len_torch_function_stack() and "transformers" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("call", ["sample_grads", "hvp"])
def test_an_exception_leaves_torch_and_the_model_as_they_were(error, call):
    def fail(h):
        raise error("mine")

    model, batch = ref.sandwich(fail)
    f, before = funcgrad.objective(model, batch, forward=ref.bowl), (torch_state(), ref.fingerprint(model))
    with pytest.raises(error, match=r"^mine$") as caught:
        funcgrad.hvp(f, f.params, f.params) if call == "hvp" else funcgrad.per_sample_grads(
            model, batch, forward=ref.bowl
        )
    assert caught.value.__context__ is None
    assert (torch_state(), ref.fingerprint(model)) == before


def test_other_threads_see_stock_torch():
    def is_stock():
        q = torch.randn(1, 1, 2, 4, requires_grad=True)
        mixed = F.scaled_dot_product_attention(q, q, q)
        checkpointed = torch.utils.checkpoint.checkpoint(torch.sin, q, use_reentrant=True)
        return "Flash" in type(mixed.grad_fn).__name__, "Checkpoint" in type(checkpointed.grad_fn).__name__

    with funcgrad.composable(), ThreadPoolExecutor(1) as pool:
        assert is_stock() == (False, False)
        assert pool.submit(is_stock).result() == (True, True)


def test_threads_that_share_a_model():
    model, batch = ref.sandwich(torch.tanh)
    v = ref.direction(ref.trainable(model))
    expected, before = (ref.loop_grads(model, batch), ref.double_backward(model, batch, v)), torch_state()

    def both(_):
        f = funcgrad.objective(model, batch, forward=ref.bowl)
        return funcgrad.per_sample_grads(model, batch, forward=ref.bowl), funcgrad.hvp(f, f.params, v)

    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(both, range(30)):
            ref.assert_close(result, expected)
    assert torch_state() == before


@pytest.mark.parametrize("name", ["gpt2", "bert", "transformer", "forces"])
def test_the_users_own_transforms(name):
    model, batch, forward = ARCHITECTURES[name].make()
    params = {n: p.detach() for n, p in model.named_parameters()}
    v = ref.direction(params)

    def loss(params, batch):
        return forward(lambda *args, **kwargs: functional_call(model, params, args, kwargs), batch)

    with funcgrad.composable():
        sample_grads = vmap(grad(loss), (None, 0))(params, torch.utils._pytree.tree_map(lambda t: t[:, None], batch))
        product = jvp(lambda p: grad(loss)(p, batch), (params,), (v,))[1]
        twice = ref.double_backward(model, batch, v, forward)
    ref.assert_close(sample_grads, ref.loop_grads(model, batch, forward), 1e-5)
    ref.assert_close(product, twice, 1e-5)
    ref.assert_close(
        product, (ref.differences if name == "forces" else ref.double_backward)(model, batch, v, forward), 1e-5
    )


@pytest.mark.parametrize("name", ["gpt2", "forces", "no_grad", "new_style_function", "group_norm"])
def test_calls_inside_composable(name):
    model, batch, forward = ARCHITECTURES[name].make()
    f = funcgrad.objective(model, batch, forward=forward)
    both = lambda: (funcgrad.per_sample_grads(model, batch, forward=forward), funcgrad.hvp(f, f.params, f.params))
    ref.assert_close(funcgrad.composable()(both)(), both())


def test_rule_for_a_torch_function():
    @funcgrad.register_rule(torch.tanh)
    def doubled(x):
        return NotImplemented if x.ndim else 2 * torch.tanh(x)

    one = torch.tensor(1.0)
    with funcgrad.composable():
        inside = torch.tanh(one), torch.tanh(one[None])[0]
    assert inside == (2 * torch.tanh(one), torch.tanh(one))


def test_rule_reaches_inside_torch_and_may_use_other_rules():
    calls = []

    @funcgrad.register_rule(F.scaled_dot_product_attention)
    def counted(*args, **kwargs):
        calls.append(1)
        return F.scaled_dot_product_attention(*args, **kwargs)

    model, batch, forward = ARCHITECTURES["transformer"].make()
    f = funcgrad.objective(model, batch, forward=forward, verify=False)
    product = funcgrad.hvp(f, f.params, f.params)
    assert len(calls) == 3
    ref.assert_close(product, ref.double_backward(model, batch, f.params))


def test_rule_for_a_function_that_is_refused():
    funcgrad.register_rule(KeepsItsSlope.apply)(torch.sin)
    x = torch.randn(3)
    ref.assert_close(funcgrad.hvp(lambda x: KeepsItsSlope.apply(x).sum(), x, x), -x * x.sin())


@pytest.mark.parametrize("target", ["sin", torch.nn.Tanh, torch.nn.Tanh(), torch.nn.Tanh().forward])
def test_rule_for_something_that_cannot_be_routed(target):
    with pytest.raises(TypeError, match="Pass a function"):
        funcgrad.register_rule(target)
