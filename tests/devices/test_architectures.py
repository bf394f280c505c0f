"""Every awkward model on the accelerator, against plain autograd in float64 on the CPU."""

import copy
import functools
import io
import warnings

import pytest
import torch
from torch import nn

import funcgrad
from tests import references as ref
from tests.architectures import ARCHITECTURES
from tests.samples.reductions import clipped, flat, plain_sketch
from tests.test_architectures import expected_product

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:Full backward hook")

# Their forward passes make tensors without naming a device.
USE_DEFAULT_DEVICE = "transformer", "transformer_eval"
# Torch wants their lengths on the CPU.
PACKED = "gru_packed", "gru_packed_ragged"
EVERY_REDUCTION = "gpt2", "llama_lora_checkpointed", "group_norm", "tied", "lstm", "bag_sparse", "forces", "branch"


def placed(name, setting):
    model, batch, forward = ARCHITECTURES[name].make()
    if name == "torchscript":
        # `to` cannot move a scripted module to the stand-in.
        plain = nn.Sequential(nn.Linear(4, 4), nn.SiLU(), nn.Tanh(), nn.Sigmoid())
        plain.load_state_dict(model.middle.state_dict())
        model.middle = torch.jit.script(setting.place(plain))
        setting.place([model.first, model.last])
    else:
        setting.place(model)
    moved = setting.place(batch)
    if name in PACKED:
        moved = (moved[0], batch[1])

    def on_default_device(model, batch):
        with setting.device:
            return forward(model, batch)

    return model, moved, on_default_device if name in USE_DEFAULT_DEVICE else forward


def allow(route):
    """A model that is fast on the CPU must be fast here."""
    if route == "fallback":
        warnings.simplefilter("ignore", funcgrad.FallbackWarning)


def assert_right(found, expected, setting, in_float64, stock_errors):
    """Each parameter is within the tolerance, or under autocast as near as plain autograd comes.

    float16 can flip a ReLU, and leaves noise where a gradient is zero, such as that of a bias before a normalisation.
    """
    found, tolerance = setting.fetch(found), setting.tolerance(in_float64)
    if setting.name == "autocast" and not ref.relative_error(found, expected) < tolerance:
        with setting.entered():
            errors = stock_errors()
        for name, exact in expected.items():
            if (found[name] - exact).norm() <= 3 * errors[name]:
                found[name] = exact
    ref.assert_close(found, expected, tolerance)


@functools.cache
def plain_rows(name):
    case = ARCHITECTURES[name]
    return ref.loop_grads(*case.make(), case.fresh)


@functools.cache
def plain_product(name):
    case = ARCHITECTURES[name]
    model, batch, forward = case.make()
    v = ref.direction(ref.trainable(model))
    return v, expected_product(case, batch, v, forward)


@pytest.mark.parametrize("name", [name for name, case in ARCHITECTURES.items() if case.rows != "refused"])
def test_rows_and_their_clipped_sum(name, setting):
    case = ARCHITECTURES[name]
    rows = plain_rows(name)
    limit = flat(rows).norm(dim=1).median().item() or 1.0
    model, batch, forward = placed(name, setting)
    allow(case.rows)
    with setting.entered():
        found = funcgrad.per_sample_grads(model, batch, forward=forward)
        total = funcgrad.clipped_grad_sum(model, batch, forward=forward, max_norm=limit)

    def stock_errors():
        """Added up over the samples, which also bounds the error of their clipped sum."""
        stock = setting.fetch(ref.loop_grads(model, batch, forward, copy.deepcopy))
        return {name: sum(error.norm() for error in stock[name] - rows[name]) for name in rows}

    assert_right(found, rows, setting, case.tolerance, stock_errors)
    assert_right(total.grads, clipped(rows, limit), setting, case.tolerance, stock_errors)


@pytest.mark.parametrize("name", [name for name, case in ARCHITECTURES.items() if case.hvp not in (None, "refused")])
def test_products(name, setting):
    case = ARCHITECTURES[name]
    v, expected = plain_product(name)
    model, batch, forward = placed(name, setting)
    v = setting.place(v)
    allow(case.hvp)
    with setting.entered():
        f = funcgrad.objective(model, batch, forward=forward)
        products = [funcgrad.hvp(f, f.params, v), funcgrad.hessian_operator(f) @ v]

    def stock_errors():
        stock = setting.fetch(ref.double_backward(model, batch, v, forward))
        return {name: (stock[name] - expected[name]).norm() for name in expected}

    for product in products:
        assert_right(product, expected, setting, case.tolerance, stock_errors)


@pytest.mark.parametrize("name", EVERY_REDUCTION)
def test_the_other_reductions(name, setting):
    case = ARCHITECTURES[name]
    rows = plain_rows(name)
    matrix = flat(rows)
    model, batch, forward = placed(name, setting)
    direction = setting.place(matrix[0])
    allow(case.rows)
    with setting.entered():
        found = {
            "norms": funcgrad.per_sample_norms(model, batch, forward=forward),
            "mean": funcgrad.ravel(funcgrad.grad_moments(model, batch, forward=forward).mean),
            "dots": funcgrad.grad_dots(model, batch, forward=forward, direction=direction),
            "gram": funcgrad.grad_gram(model, batch, forward=forward),
            "sketch": funcgrad.projected_grads(model, batch, forward=forward, dim=7, seed=3),
        }
    expected = {
        "norms": matrix.norm(dim=1),
        "mean": matrix.mean(0),
        "dots": matrix @ matrix[0],
        "gram": matrix @ matrix.T,
        "sketch": plain_sketch(rows, 7, 3),
    }
    ref.assert_close(setting.fetch(found), expected, setting.tolerance(case.tolerance))


@pytest.mark.parametrize("name", ["gpt2", "transformer", "group_norm", "lstm"])
def test_a_saved_operator_opens_on_either_device(name, setting):
    v, expected = plain_product(name)
    model, batch, forward = placed(name, setting)
    file = io.BytesIO()
    with setting.entered():
        funcgrad.hessian_operator(funcgrad.objective(model, batch, forward=forward)).save(file)
    tolerance = setting.tolerance(ARCHITECTURES[name].tolerance)
    here = funcgrad.load(io.BytesIO(file.getvalue()), device=setting.device)
    ref.assert_close(setting.fetch(here @ setting.place(v)), expected, tolerance)
    on_host = setting._replace(device=torch.device("cpu"))
    there = funcgrad.load(io.BytesIO(file.getvalue()), device="cpu")
    ref.assert_close(on_host.fetch(there @ on_host.place(v)), expected, tolerance)
