import copy
import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim
from torch.func import functional_call, grad, jacfwd, vmap

import funcgrad
from tests import references as ref

OPTIMIZERS = [
    (optim.SGD, {}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1, "maximize": True}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "foreach": True}),
    (optim.Adam, {"weight_decay": 0.1, "amsgrad": True, "betas": (0.8, 0.5)}),
    (optim.Adam, {"maximize": True, "foreach": True}),
    (optim.AdamW, {"fused": True}),
    (optim.RMSprop, {}),
    (optim.RMSprop, {"centered": True, "momentum": 0.5, "weight_decay": 0.1}),
    (optim.Adagrad, {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.3}),
    (optim.Adagrad, {}),
    (optim.Adadelta, {"weight_decay": 0.1}),
    (optim.Adamax, {}),
    (optim.NAdam, {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    (optim.RAdam, {}),
]
each_optimizer = pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)


def network():
    """Rows 3 and 4 of the embedding are never used."""
    return nn.Sequential(nn.Embedding(5, 3), nn.Tanh(), nn.Linear(3, 1))


def loss_of(model, params):
    return (functional_call(model, params, torch.arange(3)) - 1).square().mean()


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model, {}).backward()
        optimizer.step()


def values(model):
    return {name: p.detach().clone() for name, p in model.named_parameters()}


def final_loss(model, step, params, steps=3, **settings):
    state = step.state
    for _ in range(steps):
        params, state = step(params, grad(functools.partial(loss_of, model))(params), state, **settings)
    return loss_of(model, params)


@each_optimizer
@pytest.mark.parametrize("earlier", [0, 2])
def test_it_equals_the_optimizer_and_changes_nothing(kind, options, earlier):
    model = network()
    groups = [{"params": model[0].parameters(), "lr": 0.03}, {"params": [model[2].weight]}]
    optimizer = kind(groups, lr=0.1, **options)
    train(model, optimizer, earlier)
    step, start, before = (
        funcgrad.optimizer_step(optimizer, model),
        values(model),
        copy.deepcopy(optimizer.state_dict()),
    )
    params, state = start, step.state
    for _ in range(7):
        params, state = step(params, grad(functools.partial(loss_of, model))(params), state)
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"], rtol=0, atol=0)
    torch.testing.assert_close(start, values(model), rtol=0, atol=0)
    train(model, optimizer, 7)
    torch.testing.assert_close(params, values(model), rtol=1e-12, atol=1e-14)
    torch.testing.assert_close(state["2.weight"], optimizer.state[model[2].weight], check_dtype=False)
    torch.testing.assert_close(step.state["0.weight"], before["state"].get(0, {}), rtol=0, atol=0)


@each_optimizer
def test_derivatives_in_the_start_and_in_every_setting(kind, options):
    model = network()
    optimizer = kind(model.parameters(), lr=0.1, **options)
    step, start = funcgrad.optimizer_step(optimizer, model), values(model)
    group = optimizer.param_groups[0]
    # At zero, momentum and weight decay would give the unused rows a jump.
    names = [name for name in optimizer.defaults if isinstance(group[name], float) and group[name] and name != "eps"]
    names = [name for name in names if name != "initial_accumulator_value"]
    point = torch.tensor([1.0, *(group[name] for name in names), *group.get("betas", ())])

    def f(point, as_setting=lambda t: t):
        scale, *numbers = point.unbind()
        settings = dict(zip(names, map(as_setting, numbers)))
        if "betas" in group:
            settings["betas"] = tuple(map(as_setting, numbers[-2:]))
        return final_loss(model, step, {name: scale * p for name, p in start.items()}, **settings)

    expected = torch.stack([(f(point + h, float) - f(point - h, float)) / 2e-7 for h in 1e-7 * torch.eye(len(point))])
    for derivative in grad(f), jacfwd(f), functools.partial(torch.autograd.functional.jacobian, f):
        torch.testing.assert_close(derivative(point), expected, rtol=1e-5, atol=1e-7)
    points = torch.stack([point, 0.9 * point])
    if kind is not optim.RAdam:
        ref.assert_close(vmap(f)(points), torch.stack([f(each, float) for each in points]), 1e-10)


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad])
@pytest.mark.parametrize("setting", ["lr", "weight_decay"])
def test_a_setting_at_zero_has_its_derivative(kind, setting):
    model = nn.Sequential(nn.Embedding(3, 3), nn.Linear(3, 1))
    step = funcgrad.optimizer_step(kind(model.parameters(), lr=0.1), model)
    f = lambda value: final_loss(model, step, values(model), **{setting: value})
    torch.testing.assert_close(grad(f)(torch.tensor(0.0)), (f(1e-7) - f(-1e-7)) / 2e-7, rtol=1e-5, atol=1e-8)


def test_an_ensemble_carries_its_state_through_vmap():
    model = network()
    step = funcgrad.optimizer_step(optim.Adam(model.parameters(), lr=0.1), model)
    members = [values(network()) for _ in range(3)]
    one = lambda params, state: step(params, grad(functools.partial(loss_of, model))(params), state)
    stacked = {name: torch.stack([member[name] for member in members]) for name in members[0]}
    params, _ = vmap(one)(*vmap(one, (0, None))(stacked, step.state))
    ref.assert_close({name: p[1] for name, p in params.items()}, one(*one(members[1], step.state))[0], 1e-12)


def test_second_derivatives_through_a_checkpointed_scan():
    model = network()
    step, start = funcgrad.optimizer_step(optim.AdamW(model.parameters(), eps=1e-3), model), values(model)

    def f(rates, every):
        def one(carry, rate):
            return step(carry[0], grad(functools.partial(loss_of, model))(carry[0]), carry[1], lr=rate), None

        return loss_of(model, funcgrad.scan(one, (start, step.state), rates, checkpoint_every=every)[0][0])

    rates, v = torch.full((4,), 0.1), torch.randn(4)
    slope = lambda rates: grad(f)(rates, None)
    ref.assert_close(grad(f)(rates, 2), slope(rates), 1e-10)
    expected = (slope(rates + 1e-6 * v) - slope(rates - 1e-6 * v)) / 2e-6
    ref.assert_close(funcgrad.hvp(f, rates, v, args=(2,)), expected, 1e-6)


@given(st.sampled_from(OPTIMIZERS), st.sampled_from([torch.float32, torch.bfloat16, torch.complex128]), st.booleans())
def test_any_dtype_and_a_scalar_parameter(optimizer, dtype, is_scalar):
    model = nn.ParameterDict({"w": torch.randn(() if is_scalar else (3,), dtype=dtype)})
    kind, options = optimizer
    optimizer = kind(model.parameters(), lr=0.1, **{k: v for k, v in options.items() if k not in ("fused", "foreach")})
    step = funcgrad.optimizer_step(optimizer, model)
    params, state = values(model), step.state
    for _ in range(3):
        model.w.grad = torch.randn_like(model.w)
        params, state = step(params, {"w": model.w.grad}, state)
        optimizer.step()
    torch.testing.assert_close(params["w"], model.w.detach())


def test_a_missing_gradient_leaves_the_parameter_and_its_state():
    model = nn.Linear(2, 2)
    step = funcgrad.optimizer_step(optim.AdamW(model.parameters()), model)
    params, state = step(values(model), {"weight": torch.ones(2, 2), "bias": None}, step.state)
    assert torch.equal(params["bias"], model.bias) and state["bias"] == {} and state["weight"]["step"] == 1


class Halving(optim.SGD):
    def step(self):
        super().step()
        self.param_groups[0]["lr"] /= 2


def hooked(params):
    optimizer = optim.Adam(params)
    optimizer.register_step_post_hook(lambda *args: None)
    return optimizer


@pytest.mark.parametrize(
    ("make", "message"), [(optim.LBFGS, "LBFGS cannot"), (Halving, "Halving .* its own"), (hooked, "Adam .* hooks")]
)
def test_what_cannot_be_reproduced_is_refused_by_name(make, message):
    model = nn.Linear(2, 2)
    with pytest.raises(TypeError, match=message):
        funcgrad.optimizer_step(make(model.parameters()), model)


def test_bad_arguments():
    model = nn.Linear(2, 2)
    optimizer, params = optim.SGD(model.parameters()), values(model)
    with pytest.raises(ValueError, match="that the model does not"):
        funcgrad.optimizer_step(optimizer, nn.Linear(2, 2))
    step = funcgrad.optimizer_step(optimizer, model)
    with pytest.raises(TypeError, match="no setting 'betas'"):
        step(params, params, step.state, betas=(0.9, 0.9))
    with pytest.raises(ValueError, match='"wieght"'):
        step(params, {"wieght": params["weight"]}, step.state)
    with pytest.raises(ValueError, match="has shape"):
        step(params, {"weight": params["bias"]}, step.state)
    with pytest.raises(ValueError, match="state has no entry"):
        step(params, params, {})
