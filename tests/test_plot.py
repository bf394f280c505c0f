import sys

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib import pyplot as plt
from torch import nn

import funcgrad
from funcgrad import plot

matplotlib.use("Agg")


@pytest.fixture
def f():
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
    yield funcgrad.objective(model, (torch.randn(9, 4), torch.randint(3, (9,))))
    plt.close("all")


def test_density_with_the_top_marked(f):
    H, ax = funcgrad.hessian_operator(f), plt.subplots()[1]
    top = funcgrad.eigenpairs(H, 3)
    assert plot.spectral_density(funcgrad.spectral_density(H), top, ax=ax) is ax
    grid, curve = ax.lines[0].get_data()
    assert ax.get_yscale() == "log" and curve.sum() * (grid[1] - grid[0]) == pytest.approx(1, abs=0.01)
    assert [segment[0, 0] for segment in ax.collections[0].get_segments()] == top.values.tolist()


def test_eigenvalues(f):
    top = funcgrad.eigenpairs(funcgrad.hessian_operator(f), 3, which="smallest")
    assert plot.eigenvalues(top).lines[0].get_ydata().tolist() == top.values.tolist()
    assert plot.eigenvalues([1, 3, 2]).lines[0].get_ydata().tolist() == [3, 2, 1]


def test_heat_map_labels_the_blocks(f):
    H = funcgrad.hessian_operator(f)
    for ax in (plot.hessian(H), plot.hessian(H.to_dense(), f.params)):
        np.testing.assert_allclose(ax.images[0].get_array(), H.to_dense())
        assert [label.get_text() for label in ax.get_yticklabels()] == list(f.params)
        assert ax.get_yticks().tolist() == [11.5, 26.5, 38.5, 49]


def test_names_stay_text():
    ax = plot.hessian(torch.eye(2), {r"$\nope$": torch.ones(1), "a$b$_c_d": torch.ones(1)})
    ax.figure.canvas.draw()
    assert [label.get_text() for label in ax.get_xticklabels()] == [r"$\nope$", "a$b$_c_d"]


@pytest.mark.parametrize(("norms", "scale"), [([0.0, 1e-3, 2, 3], "log"), ([0.5, 1, 2, 3], "linear")])
def test_norms_with_the_threshold(norms, scale, f):
    ax = plot.per_sample_norms(torch.tensor(norms).bfloat16(), max_norm=1.5)
    assert sum(bar.get_height() for bar in ax.patches) == 4 and ax.get_xscale() == scale
    assert ax.get_legend().get_texts()[0].get_text() == "max_norm = 1.5: 50% clipped"


def test_bad_input_draws_nothing(f):
    for call, words in [
        (lambda: plot.spectral_density(torch.ones(3)), "funcgrad.spectral_density"),
        (lambda: plot.eigenvalues(torch.eye(2)), "vector"),
        (lambda: plot.per_sample_norms({"a": torch.ones(2)}), "per_sample_norms"),
        (lambda: plot.per_sample_norms([1, np.nan]), "NaN"),
        (lambda: plot.hessian(torch.eye(3), f.params), "51 entries"),
        (lambda: plot.hessian(funcgrad.Operator(lambda v: v, 10**5)), "params="),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            call()
    assert not plt.get_fignums()


def test_a_missing_extra_names_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        plot.eigenvalues([1.0])
