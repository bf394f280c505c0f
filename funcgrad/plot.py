"""Figures of funcgrad's results. Each function takes `ax=` and returns the axes. They need matplotlib."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from funcgrad._errors import needing_extra
from funcgrad._linalg.density import SpectralDensity
from funcgrad._linalg.eigen import Eigenpairs
from funcgrad._linalg.operator import Operator
from funcgrad._samples.clipping import ClippedSum

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["eigenvalues", "hessian", "per_sample_norms", "spectral_density"]

_HIGHLIGHT_COLOR = "tab:red"
_MAX_ROWS = 8192
_MAX_LABELS = 40


def _axes(ax: "Axes | None", size: tuple[float, float] = (6, 3.5)) -> "Axes":
    if ax is not None:
        return ax
    with needing_extra("plot", "funcgrad.plot"):
        import matplotlib.pyplot as plt
    return plt.subplots(layout="constrained", figsize=size)[1]


def _as_finite_array(values: object, name: str, axes: int, source: str) -> np.ndarray:
    try:
        array = torch.as_tensor(values).detach().cpu().double().numpy()
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} is a {type(values).__name__}. Pass a tensor, or the result of {source}.") from None
    if array.ndim != axes or not array.size:
        raise ValueError(f"{name} has shape {array.shape}. Pass a {'vector' if axes == 1 else 'matrix'} with entries.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or infinity. funcgrad.check finds where that arises.")
    return array


def _values(values: object, name: str) -> np.ndarray:
    return _as_finite_array(values.values if isinstance(values, Eigenpairs) else values, name, 1, "eigenpairs")


def spectral_density(
    density: SpectralDensity,
    top: Eigenpairs | ArrayLike | None = None,
    *,
    bandwidth: float | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The density of eigenvalues on a log scale.

    Args:
        density: The result of `funcgrad.spectral_density`.
        top: Eigenvalues to mark: the result of `eigenpairs`, or values.
        bandwidth: The width of the smoothing. By default 1% of the spectrum's.
        ax: Where to draw. By default a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `top` is empty, or holds NaN or infinity.

    >>> import funcgrad
    >>> op = Operator(lambda v: torch.arange(9.0) * v, 9)
    >>> spectral_density(funcgrad.spectral_density(op), top=[8]).get_xlabel()
    'eigenvalue'
    """
    if not isinstance(density, SpectralDensity):
        raise TypeError(f"density is a {type(density).__name__}. Pass the result of funcgrad.spectral_density.")
    marks = np.zeros(0) if top is None else _values(top, "top")
    nodes = np.concatenate([_values(density.nodes, "density"), marks])
    margin = 0.05 * np.ptp(nodes) + 4 * (bandwidth or 0)
    if not margin:
        margin = 0.001 * abs(nodes[0]) or 0.05
    grid = np.linspace(nodes.min() - margin, nodes.max() + margin, 1000)
    curve = _values(density(grid, bandwidth), "density")
    # Low enough to show the node at either end, whose weight may be that of one eigenvalue in millions.
    lowest = max(float(density(density.nodes[[0, -1]], bandwidth).min()) / 100, curve.max() * 1e-14)
    ax = _axes(ax)
    ax.semilogy(grid, curve.clip(min=lowest / 10))
    if len(marks):
        ax.vlines(marks, 0, 0.08, transform=ax.get_xaxis_transform(), color=_HIGHLIGHT_COLOR, label="top eigenvalues")
        ax.legend(loc="upper right")
    ax.set(xlabel="eigenvalue", ylabel="density", ylim=(lowest, 3 * curve.max()))
    return ax


def eigenvalues(values: Eigenpairs | ArrayLike, *, ax: "Axes | None" = None) -> "Axes":
    """Eigenvalues by rank.

    Args:
        values: The result of `eigenpairs`, whose residuals become error bars, or a vector, which is sorted.
        ax: Where to draw. By default a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If there are no values, or one is NaN or infinite.

    >>> eigenvalues([0.5, 3.0, -1.0]).set_yscale("symlog")
    """
    numbers = _values(values, "values")
    errors = None
    if isinstance(values, Eigenpairs):
        errors = _values(values.residuals, "values")
    else:
        numbers = np.sort(numbers)[::-1]
    ax = _axes(ax)
    ax.errorbar(np.arange(1, len(numbers) + 1), numbers, errors, fmt="o", markersize=5 if len(numbers) < 100 else 2)
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="rank", ylabel="eigenvalue")
    return ax


def hessian(
    matrix: Operator | ArrayLike, blocks: Mapping[str, slice | Tensor] | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """A heat map of a matrix, on a signed log scale, with each parameter's block labelled.

    Args:
        matrix: An `Operator`, or a square matrix.
        blocks: For a dense matrix, the parameters by name, such as `f.params`, or an operator's `.blocks`.
        ax: Where to draw. By default a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If an operator has more than 8,192 rows, or `blocks` does not fit the matrix.

    >>> ax = hessian(torch.eye(3), {"weight": torch.zeros(2), "bias": torch.zeros(1)})
    >>> [label.get_text() for label in ax.get_xticklabels()]
    ['weight', 'bias']
    """
    if isinstance(matrix, Operator):
        if matrix.shape[0] > _MAX_ROWS:
            raise ValueError(
                f"The operator has {matrix.shape[0]:,} rows, and a heat map takes at most {_MAX_ROWS:,}. Select fewer "
                f"parameters with params=, or plot its spectral_density."
            )
        if blocks is None:
            blocks = matrix.blocks
        matrix = matrix.to_dense()
    entries = _as_finite_array(matrix, "matrix", 2, "hessian_operator")
    sizes = {name: b.stop - b.start if isinstance(b, slice) else b.numel() for name, b in (blocks or {}).items()}
    if entries.shape[0] != entries.shape[1] or sum(sizes.values()) not in (0, len(entries)):
        raise ValueError(
            f"matrix has shape {entries.shape}, and blocks has {sum(sizes.values())} entries. Pass a square matrix, "
            f"and the parameters that it was taken for."
        )
    ax = _axes(ax, size=(7, 5.6))
    from matplotlib.colors import SymLogNorm

    limit = np.abs(entries).max() or 1.0
    linear = 10 ** np.floor(np.log10(limit) - 2)
    image = ax.imshow(entries, cmap="RdBu_r", interpolation="nearest", norm=SymLogNorm(linear, vmin=-limit, vmax=limit))
    ax.figure.colorbar(image, ax=ax, shrink=0.8)
    if any(sizes):
        _label_blocks(ax, sizes, len(entries))
    return ax


def _label_blocks(ax: "Axes", sizes: dict[str, int], total: int) -> None:
    ends = np.cumsum(list(sizes.values())) - 0.5
    for end in ends[:-1]:
        ax.axhline(end, color="black", linewidth=0.4)
        ax.axvline(end, color="black", linewidth=0.4)
    # Where labels would overlap, the larger block keeps its own.
    labels: dict[float, str] = {}
    for (name, size), end in sorted(zip(sizes.items(), ends), key=lambda block: -block[0][1]):
        if all(abs(end - size / 2 - other) >= total / _MAX_LABELS for other in labels):
            labels[end - size / 2] = name
    places = sorted(labels)
    # Names come from the model, so neither mathtext nor TeX may read them.
    as_text = {"fontsize": "small", "parse_math": False, "usetex": False}
    names = [str(labels[place]) for place in places]
    ax.set_xticks(places, names, minor=False, rotation=90, **as_text)
    ax.set_yticks(places, names, minor=False, **as_text)


def per_sample_norms(
    norms: ClippedSum | ArrayLike, max_norm: float | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """A histogram of gradient norms, to choose a clipping threshold by.

    Args:
        norms: The result of `funcgrad.per_sample_norms` or of `clipped_grad_sum`.
        max_norm: A clipping threshold to mark, with the share of norms above it.
        ax: Where to draw. By default a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If there are no norms, or one is NaN or infinite.

    >>> per_sample_norms([0.2, 0.5, 0.9, 4.0], max_norm=1).get_legend().texts[0].get_text()
    'max_norm = 1: 25% clipped'
    """
    numbers = _as_finite_array(norms.norms if isinstance(norms, ClippedSum) else norms, "norms", 1, "per_sample_norms")
    positive = numbers[numbers > 0]
    is_wide = len(positive) > 0 and positive.max() > 100 * positive.min()
    count = min(50, max(5, int(2 * len(numbers) ** 0.5)))
    ax = _axes(ax)
    if is_wide:
        # Zeros join the lowest bin.
        ax.hist(numbers.clip(min=positive.min()), np.geomspace(positive.min(), positive.max(), count + 1).tolist())
        ax.set_xscale("log")
    else:
        ax.hist(numbers, count)
    if max_norm is not None:
        ax.axvline(
            max_norm,
            color=_HIGHLIGHT_COLOR,
            label=f"max_norm = {max_norm:g}: {(numbers > max_norm).mean():.0%} clipped",
        )
        ax.margins(y=0.2)
        ax.legend()
    ax.set(xlabel="gradient norm", ylabel="samples")
    return ax
