"""`check` shows how each call runs, and why a parameter has no factors."""

import pytest

import funcgrad
from tests.architectures import ARCHITECTURES


def report_of(name):
    model, batch, forward = ARCHITECTURES[name].make()
    return funcgrad.check(model, batch, forward=forward)


def test_the_plan_of_each_call():
    report = report_of("tied")
    assert report.plans["per_sample_grads"].startswith("vmap, derivatives of order 1")
    assert report.plans["hvp"].startswith("forward-over-reverse, derivatives of order 2")
    assert not report.without_factors
    assert "forward-over-reverse" in repr(report)
    assert report_of("branch").plans["per_sample_grads"].startswith("a loop over the samples")
    assert "on copies of the parameters" in report_of("clamps_its_weight").plans["hvp"]


def test_the_plan_after_a_fallback_is_the_route_that_ran():
    report = report_of("old_style_function")
    assert "Used double backward instead" in report.routes["hvp"]
    assert report.plans["hvp"].startswith("double backward")


@pytest.mark.parametrize(
    ("name", "parameter", "words"),
    [
        ("with_penalty", "first.weight", "it is used in Pow"),
        ("weight_norm", "middle.parametrizations.weight.original1", "it is used in"),
        ("forces", None, "takes a derivative of its own"),
    ],
)
def test_the_reason_for_a_parameter_without_factors(name, parameter, words):
    report = report_of(name)
    assert words in report.without_factors[parameter or next(iter(report.without_factors))]
    assert "no factors" in repr(report)
    assert "last.weight" not in report.without_factors or parameter is None
