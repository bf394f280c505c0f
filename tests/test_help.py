"""`help()` of every public function is enough to call it."""

import inspect
import re

import pytest

import funcgrad

FUNCTIONS = {
    f"{owner.__name__}.{name}": function
    for owner in (funcgrad, funcgrad.plot)
    for name in owner.__all__
    if inspect.isfunction(function := getattr(owner, name))
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_arguments_result_errors_and_an_example(name):
    text = inspect.getdoc(FUNCTIONS[name])
    described = re.findall(r"^    \**(\w+):", text.partition("Args:\n")[2].partition("\n\n")[0], re.MULTILINE)
    assert described == list(inspect.signature(FUNCTIONS[name]).parameters)
    assert all(part in text for part in ("\nReturns:\n", "\nRaises:\n", "\n>>> "))
    assert "arguments are those of" not in text


def test_the_package_maps_every_function():
    words = set(re.findall(r"\w+", funcgrad.__doc__))
    assert [name for name in funcgrad.__all__ if f"funcgrad.{name}" in FUNCTIONS and name not in words] == []
