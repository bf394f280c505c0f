"""However a stop-gradient or a hook is spelled, forward mode gives what a plain backward pass does."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap

import funcgrad
from tests import references as ref
from tests.architectures import NewStyle

pytestmark = pytest.mark.filterwarnings("ignore:.*(is deprecated|To copy construct)")


def energy(h):
    return F.layer_norm(h, h.shape[-1:]).sin().sum()


def slope(h):
    h = h.detach().requires_grad_()
    return torch.autograd.grad(energy(h), h)[0]


def sine(x):
    return x.sin()


def under_inference_mode(h):
    with torch.inference_mode():
        result = h.sin()
    return result.clone()


def written_under_no_grad(h):
    result = torch.zeros_like(h)
    with torch.no_grad():
        result += h.sin()
    return result


def in_place(detach):
    def constant(h):
        result = h.sin()
        detach(result)
        return result

    return constant


no_grad = torch.no_grad()
# By name: a constant, and its value from a detached tensor in plain autograd.
CONSTANTS = {
    "detach_": (in_place(lambda t: t.detach_()), sine),
    "torch.detach_": (in_place(torch.detach_), sine),
    "the operator detach_": (in_place(torch.ops.aten.detach_), sine),
    "data": (lambda h: h.sin().data, sine),
    "torch.tensor": (lambda h: torch.tensor(h.sin()), sine),
    "new_tensor": (lambda h: h.new_tensor(h.sin()), sine),
    "Variable": (lambda h: torch.autograd.Variable(h.sin()), sine),
    "inference_mode": (under_inference_mode, sine),
    "a write under no_grad": (written_under_no_grad, sine),
    "a view under no_grad": (no_grad(lambda h: h.flatten().view_as(h)), torch.clone),
    "a Function under no_grad": (no_grad(lambda h: NewStyle.apply(h)), sine),
    "TorchScript under no_grad": (no_grad(lambda h: torch.jit.script(sine)(h)), sine),
    "a checkpoint under no_grad": (no_grad(lambda h: funcgrad.checkpoint(sine, h)), sine),
    "vmap under no_grad": (no_grad(vmap(sine)), sine),
    "grad under no_grad": (no_grad(grad(energy)), slope),
    "vjp under no_grad": (no_grad(lambda h: vjp(sine, h)[0]), sine),
    "jacrev under no_grad": (no_grad(jacrev(energy)), slope),
    "jvp under no_grad": (no_grad(lambda h: jvp(sine, (h,), (h,))[1]), lambda h: h * h.cos()),
    "jacfwd under no_grad": (no_grad(jacfwd(energy)), slope),
    "hessian under no_grad": (no_grad(lambda h: hessian(lambda z: z.sin().sum())(h).sum((2, 3))), lambda h: -h.sin()),
    "output_grads under no_grad": (no_grad(lambda h: funcgrad.output_grads(lambda z: energy(z)[None], h)[1][0]), slope),
    "hvp under no_grad": (no_grad(lambda h: funcgrad.hvp(lambda z: z.sin().sum(), h, h)), lambda h: -h * h.sin()),
}


def assert_slopes_follow_the_gradients(model, batch, sample_grads, v):
    expected = funcgrad.ravel(sample_grads, start_dim=1) @ funcgrad.ravel(v)
    ref.assert_close(funcgrad.grad_dots(model, batch, forward=ref.bowl, direction=v, verify=False), expected)


@pytest.mark.parametrize("name", CONSTANTS)
def test_a_constant_has_no_tangent(name):
    constant, value = CONSTANTS[name]
    plain, batch = ref.sandwich(lambda h: (h * value(h.detach())).tanh())
    model, _ = ref.sandwich(lambda h: (h * constant(h)).tanh())
    model.load_state_dict(plain.state_dict())
    v = ref.direction(ref.trainable(model))

    f = funcgrad.objective(model, batch, forward=ref.bowl, verify=False)
    ref.assert_close(funcgrad.hvp(f, f.params, v), ref.double_backward(plain, batch, v))
    assert_slopes_follow_the_gradients(model, batch, ref.loop_grads(plain, batch), v)

    x, tangent = torch.randn(2, 3, 4)
    with funcgrad.composable():
        found = jvp(lambda x: x * constant(x), (x,), (tangent,))[1]
    ref.assert_close(found, tangent * value(x))


def test_detaching_in_place_leaves_earlier_uses_alone():
    def truncated(detach):
        def run(m, x):
            h = m.first(x).tanh()
            early = m.last(h)
            return early * m.last(detach(h))

        torch.manual_seed(0)
        return ref.Lambda(run, first=nn.Linear(3, 4), last=nn.Linear(4, 2))

    model, batch = truncated(torch.Tensor.detach_), (torch.randn(5, 3),)
    v = ref.direction(ref.trainable(model))
    expected = ref.double_backward(truncated(torch.Tensor.detach), batch, v)
    f = funcgrad.objective(model, batch, forward=ref.bowl, verify=False)
    ref.assert_close(funcgrad.hvp(f, f.params, v), expected)
    with funcgrad.composable():
        ref.assert_close(ref.double_backward(model, batch, v), expected)


def test_forward_mode_under_no_grad_after_one_with_grad():
    x = torch.randn(3)
    with funcgrad.composable():
        jvp(sine, (x,), (x,))
        with torch.no_grad():
            ref.assert_close(jvp(sine, (x,), (x,))[1], x * x.cos())


def reversed_if(condition):
    def layer(h):
        h = h.tanh()
        if condition(h):
            h.register_hook(torch.neg)
        return h

    return layer


def reversed_by_module_hook():
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda module, inputs, outputs: (-inputs[0],))
    return layer


def reversed_by_node_hook(h):
    h = h.tanh()
    if h.grad_fn is not None:
        h.grad_fn.register_prehook(lambda cotangents: (-cotangents[0],))
    return h


READS_THE_GRAPH = {
    "requires_grad": lambda: reversed_if(lambda h: h.requires_grad),
    "grad_fn": lambda: reversed_if(lambda h: h.grad_fn is not None),
    "is_leaf": lambda: reversed_if(lambda h: not h.is_leaf),
    "a module's hook": reversed_by_module_hook,
    "a node's hook": lambda: reversed_by_node_hook,
    "a branch": lambda: lambda h: h.sin() if h.requires_grad and not h.detach().requires_grad else h.cos(),
}


@pytest.mark.parametrize("name", READS_THE_GRAPH)
def test_slopes_where_the_code_looks_at_the_graph(name):
    model, batch = ref.sandwich(READS_THE_GRAPH[name]())
    assert_slopes_follow_the_gradients(model, batch, ref.loop_grads(model, batch), ref.direction(ref.trainable(model)))


def assert_gauss_newton_follows_the_jacobian(model, x):
    params = list(model.parameters())
    J = torch.stack([funcgrad.ravel(torch.autograd.grad(z, params, retain_graph=True)) for z in model(x).flatten()])
    v = torch.randn(J.shape[1])
    f = funcgrad.objective(model, (x, torch.randn(5, 2)), nn.MSELoss(reduction="sum"), verify=False)
    ref.assert_close(funcgrad.ggn_operator(f) @ v, 2 * J.T @ J @ v)


@pytest.mark.parametrize("name", ["requires_grad", "a module's hook"])
def test_gauss_newton_with_a_hook_that_changes_the_gradient(name):
    model, (x,) = ref.sandwich(READS_THE_GRAPH[name]())
    with pytest.warns(funcgrad.FallbackWarning, match="hook"):
        assert_gauss_newton_follows_the_jacobian(model, x)


def test_gauss_newton_with_a_hook_that_only_observes_needs_no_fallback():
    def watched(h):
        h.register_hook(lambda cotangent: cotangent)
        return h.tanh()

    model, (x,) = ref.sandwich(watched)
    model.last.register_full_backward_hook(lambda module, inputs, outputs: None)
    assert_gauss_newton_follows_the_jacobian(model, x)
