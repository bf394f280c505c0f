"""Result objects that released versions kept with `torch.save` open whole, though their classes have moved."""

import dataclasses
import doctest
import io
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from torch import nn

import funcgrad

pytestmark = pytest.mark.float32
IN_BOTH_FILES = {
    "clipped": funcgrad.ClippedSum,
    "moments": funcgrad.Moments,
    "eigenpairs": funcgrad.Eigenpairs,
    "density": funcgrad.SpectralDensity,
    "trace": funcgrad.Estimate,
    "solution": funcgrad.Solution,
    "report": funcgrad.Report,
}
KINDS = {1: IN_BOTH_FILES, 2: {**IN_BOTH_FILES, "grad_and_hvp": funcgrad.GradAndHvp, "top": funcgrad.TopInfluence}}


def saved_by(version):
    return torch.load(Path(__file__).parent / "data" / f"results-{version}.pt", weights_only=False)


@pytest.mark.parametrize(("version", "name"), [(version, name) for version in KINDS for name in KINDS[version]])
def test_it_has_every_field_and_prints(version, name):
    result = saved_by(version)[name]
    assert type(result) is KINDS[version][name]
    assert all(hasattr(result, field.name) for field in dataclasses.fields(result))
    assert repr(result) and "<table>" in result._repr_html_()


@pytest.mark.parametrize("version", KINDS)
def test_the_values_are_those_of_today(version):
    saved = saved_by(version)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    model.load_state_dict(saved["state"])
    batch = tuple(t.to(model[0].weight) if t.is_floating_point() else t for t in saved["batch"])
    torch.testing.assert_close(funcgrad.per_sample_norms(model, batch), saved["clipped"].norms.float())
    assert saved["report"].ok and saved["solution"].converged
    assert len(funcgrad.per_sample_norms(model.to(saved["batch"][0].dtype), saved["samples"])) == len(saved["samples"])


def test_new_pickles_name_only_public_classes():
    opcodes = pickletools.genops(pickle.dumps(saved_by(2), protocol=2))
    modules = {argument.split()[0] for opcode, argument, _ in opcodes if opcode.name == "GLOBAL"}
    assert {module for module in modules if module.startswith("funcgrad")} == {"funcgrad"}


def test_a_result_opens_as_a_safe_global():
    result = saved_by(2)["clipped"]
    file = io.BytesIO()
    torch.save(result, file)
    file.seek(0)
    with torch.serialization.safe_globals([funcgrad.ClippedSum]):
        torch.testing.assert_close(torch.load(file).grads, result.grads)


def test_the_examples_in_those_classes():
    """doctest passes over them, since each class names another module than its methods do."""
    runner = doctest.DocTestRunner()
    for kind in vars(funcgrad).values():
        if isinstance(kind, type) and kind.__module__ == "funcgrad":
            for example in doctest.DocTestFinder().find(kind, module=False, globs={"torch": torch, **vars(funcgrad)}):
                runner.run(example)
    assert runner.tries >= 8 and not runner.failures
