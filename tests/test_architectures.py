"""Both headline calls on every awkward model: right, by the expected route, twice, and without a trace."""

import copy
import io
from contextlib import nullcontext

import pytest
import torch

import funcgrad
from funcgrad._factors import early_grads
from tests import references as ref
from tests.architectures import ARCHITECTURES
from tests.samples.reductions import check_reductions

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:Full backward hook")


def outcome(route):
    routes = {"fallback": pytest.warns(funcgrad.FallbackWarning), "refused": pytest.raises(funcgrad.TransformError)}
    return routes.get(route, nullcontext())


def run_twice(model, batch, route, call):
    before, inputs, results = ref.fingerprint(model), copy.deepcopy(batch), []
    for _ in range(2):
        with outcome(route):
            results.append(call())
    assert ref.fingerprint(model) == before
    torch.testing.assert_close(batch, inputs, rtol=0, atol=0)
    return results


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("create_graph", [False, True], ids=["tapped", "generic"])
def test_rows(name, create_graph):
    case = ARCHITECTURES[name]
    model, batch, forward = case.make()
    # Rows that can be differentiated need a second derivative.
    route = "refused" if create_graph and name in ("first_order_function", "embedding_by_frequency") else case.rows
    results = run_twice(
        model, batch, route, lambda: funcgrad.per_sample_grads(model, batch, forward=forward, create_graph=create_graph)
    )
    for rows in results:
        ref.assert_close(rows, ref.loop_grads(model, batch, forward, case.fresh), case.tolerance)


@pytest.mark.parametrize("name", [name for name, case in ARCHITECTURES.items() if case.rows != "refused"])
def test_rows_that_are_written_as_cotangents_arrive(name, monkeypatch):
    monkeypatch.setattr(early_grads, "saves_memory", lambda factors, shapes: True)
    case = ARCHITECTURES[name]
    model, batch, forward = case.make()
    with outcome(case.rows):
        rows = funcgrad.per_sample_grads(model, batch, forward=forward)
    ref.assert_close(rows, ref.loop_grads(model, batch, forward, case.fresh), case.tolerance)


@pytest.mark.parametrize("name", [name for name, case in ARCHITECTURES.items() if case.rows != "refused"])
def test_reductions(name):
    case = ARCHITECTURES[name]
    model, batch, forward = case.make()
    before = ref.fingerprint(model)
    rows = ref.loop_grads(case.fresh(), batch, forward, case.fresh)
    check_reductions(model, batch, rows, case.tolerance, lambda: outcome(case.rows), forward=forward)
    assert ref.fingerprint(model) == before


@pytest.mark.parametrize("name", [name for name, case in ARCHITECTURES.items() if case.hvp])
@pytest.mark.parametrize("create_graph", [False, True], ids=["tapped", "generic"])
def test_hvp(name, create_graph):
    case = ARCHITECTURES[name]
    model, batch, forward = case.make()
    f = funcgrad.objective(model, batch, forward=forward)
    stack = ref.direction(f.params, 2)
    route = "fallback" if create_graph and name in ("adapted_function", "straight_through") else case.hvp
    results = run_twice(
        model, batch, route, lambda: funcgrad.hvp(f, f.params, stack, chunk_size=2, create_graph=create_graph)
    )
    for column, products in enumerate(results):
        ref.assert_close(
            pick(products, column), expected_product(case, batch, pick(stack, column), forward), case.tolerance
        )


def pick(stack, column):
    return {name: t[column] for name, t in stack.items()}


def expected_product(case, batch, v, forward):
    plain = case.fresh()
    if not case.stop_gradient:
        return ref.differences(plain, batch, v, forward, fresh=case.fresh)
    if getattr(plain, "is_gradient_checkpointing", False):
        plain.gradient_checkpointing_disable()
    return ref.double_backward(plain, batch, v, forward)


@pytest.mark.parametrize("name", [name for name, case in ARCHITECTURES.items() if case.hvp not in (None, "refused")])
@pytest.mark.parametrize("max_memory", [None, 0], ids=["linearised", "recomputed"])
def test_operator(name, max_memory):
    case = ARCHITECTURES[name]
    model, batch, forward = case.make()
    f, before, buffer = funcgrad.objective(model, batch, forward=forward), ref.fingerprint(model), io.BytesIO()
    stack = ref.direction(f.params, 2)
    with outcome(case.hvp) as caught:
        op = funcgrad.hessian_operator(f, max_memory=max_memory)
        op @ stack
    assert not any("linearised" in str(warning.message) for warning in caught or ())
    assert ref.fingerprint(model) == before
    expected = expected_product(case, batch, pick(stack, 1), forward)
    with torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.zero_()
    op.save(buffer)
    for matrix in (op, funcgrad.load(io.BytesIO(buffer.getvalue()))):
        ref.assert_close(pick(matrix @ stack, 1), expected, case.tolerance)
        ref.assert_close(matrix @ pick(stack, 1), expected, case.tolerance)
