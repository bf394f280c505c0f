"""Result objects that version 0.1.0 kept with `torch.save` open whole, though their classes have moved."""

import dataclasses
from pathlib import Path

import pytest
import torch
from torch import nn

import funcgrad

pytestmark = pytest.mark.float32
KINDS = {
    "clipped": funcgrad.ClippedSum,
    "moments": funcgrad.Moments,
    "eigenpairs": funcgrad.Eigenpairs,
    "density": funcgrad.SpectralDensity,
    "trace": funcgrad.Estimate,
    "solution": funcgrad.Solution,
    "report": funcgrad.Report,
}


@pytest.fixture(scope="module")
def saved():
    return torch.load(Path(__file__).parent / "data" / "results-1.pt", weights_only=False)


@pytest.mark.parametrize("name", KINDS)
def test_it_has_every_field_and_prints(saved, name):
    result = saved[name]
    assert type(result) is KINDS[name]
    assert all(hasattr(result, field.name) for field in dataclasses.fields(result))
    assert repr(result) and "<table>" in result._repr_html_()


def test_the_values_are_those_of_today(saved):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    model.load_state_dict(saved["state"])
    batch = tuple(t.to(model[0].weight) if t.is_floating_point() else t for t in saved["batch"])
    torch.testing.assert_close(funcgrad.per_sample_norms(model, batch), saved["clipped"].norms.float())
    assert saved["report"].ok and saved["solution"].converged
    assert len(funcgrad.per_sample_norms(model.to(saved["batch"][0].dtype), saved["samples"])) == len(saved["samples"])
