"""Both headline calls on every awkward model: right, by the expected route, twice, and without a trace."""

import copy
from contextlib import nullcontext

import pytest
import torch

import funcgrad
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
        ref.assert_close(rows, ref.loop_rows(model, batch, forward, case.fresh), case.tolerance)


@pytest.mark.parametrize("name", [name for name, case in ARCHITECTURES.items() if case.rows != "refused"])
@pytest.mark.filterwarnings("ignore::funcgrad.FallbackWarning")
def test_reductions(name):
    case = ARCHITECTURES[name]
    model, batch, forward = case.make()
    before = ref.fingerprint(model)
    check_reductions(
        model, batch, ref.loop_rows(case.fresh(), batch, forward, case.fresh), case.tolerance, forward=forward
    )
    assert ref.fingerprint(model) == before


@pytest.mark.parametrize("name", [name for name, case in ARCHITECTURES.items() if case.hvp])
@pytest.mark.parametrize("create_graph", [False, True], ids=["tapped", "generic"])
def test_hvp(name, create_graph):
    case = ARCHITECTURES[name]
    model, batch, forward = case.make()
    f = funcgrad.objective(model, batch, forward=forward)
    stack = ref.direction(f.params, 2)
    results = run_twice(
        model, batch, case.hvp, lambda: funcgrad.hvp(f, f.params, stack, chunk_size=2, create_graph=create_graph)
    )
    for column, products in enumerate(results):
        v = {name: t[column] for name, t in stack.items()}
        if case.stop_gradient:
            plain = case.fresh()
            if getattr(plain, "is_gradient_checkpointing", False):
                plain.gradient_checkpointing_disable()
            expected = ref.double_backward(plain, batch, v, forward)
        else:
            expected = ref.differences(model, batch, v, forward, fresh=case.fresh)
        ref.assert_close({name: t[column] for name, t in products.items()}, expected, case.tolerance)
