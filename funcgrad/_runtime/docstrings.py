"""The descriptions of the arguments that many calls share, written once and added to each call's docstring."""

import inspect
import re
import textwrap
from collections.abc import Callable
from typing import TypeVar

F = TypeVar("F", bound=Callable[..., object])

_ARGUMENTS = {
    "model": "Any `torch.nn.Module`. It is left as it was.",
    "batch": (
        "Tensors or NumPy arrays, in any nesting of tuples, lists, mappings and dataclasses; a PyTorch Geometric "
        "batch; or `Samples`."
    ),
    "data": "One batch, or an iterable of batches such as a `DataLoader`.",
    "loss": (
        '`loss(output, target)`, a scalar. The target is the last item of the batch, or `batch["labels"]`. By default '
        "the model's own loss, or cross-entropy for integer targets."
    ),
    "forward": "`forward(model, batch)`. By default `model(**batch)`, `model(*batch[:-1])` or `model(batch)`.",
    "params": (
        "Names or glob patterns to select, or a mapping of values to select and substitute. By default all trainable "
        "parameters."
    ),
    "batch_dim": "The sample axis, or a container of axes with None for the parts that all samples share.",
    "chunk_size": "How many samples run at once. None chooses from free memory. It does not change the result.",
    "randomness": 'Whether samples draw "different" dropout masks, the "same" one, or raise an "error".',
    "create_graph": "Keep the graph, so that the result can be differentiated.",
    "group": (
        "A `torch.distributed` group, whose ranks all make this call, each with its shard of the data. Sums cover all "
        "shards, and results for each sample stay with their rank."
    ),
    "f": "An `Objective`, or any function `f(params, *args)` that returns a scalar.",
    "args": "Further arguments of `f`, held constant.",
    "V": "One vector or many, with the keys and nesting of `params`, or flat.",
    "layout": (
        '"single" has the shapes of the parameters; "stack" has one more leading axis on each leaf; "flat" is a tensor '
        '`(n,)`, or `(n, k)` of columns, in the order of `ravel`. "auto" tells them apart.'
    ),
    "objective": "The result of `objective(model, data, loss)`.",
    "fisher": (
        '"exact" is the matrix of `ggn_operator`, at one backward pass for each entry of a sample\'s prediction. '
        '"sampled" is the same in expectation, at `samples` passes. "empirical" is that of `empirical_fisher_operator`.'
    ),
    "samples": 'How many random cotangents each sample gets with `fisher="sampled"`.',
    "generator": "The source of random numbers. By default torch's own.",
    "curvature": (
        "Any `Operator` on the selected parameters. By default the EKFAC of `objective(model, data, loss)`; fit that "
        "once with `kfac_operator` to use it again. A `ggn_operator` is solved with EKFAC as the preconditioner."
    ),
    "damping": "What is added to the curvature's diagonal. None takes a multiple of its mean eigenvalue.",
    "tol": "The largest relative residual of a solve, where there is no closed form. By default that of `solve`.",
    "progress": "Show a progress bar.",
    "verify": (
        "Compare part of the result with the unmodified model in plain autograd: None on the first call of this kind, "
        "True on this call, False never."
    ),
}

_MODEL_ERRORS = {
    "TransformError": (
        "No route gives the right result, as when BatchNorm in training mode mixes the samples. Where only a slower "
        "route does, that runs, with a `FallbackWarning`."
    ),
}


def shared_arguments(function: F) -> F:
    """Complete the docstring's `Args`, in the order of the signature, and the `Raises` of a call on a model.

    An argument that the docstring describes itself keeps that description.
    """
    if function.__doc__ is None:  # As under `python -OO`.
        return function
    text = inspect.cleandoc(function.__doc__)
    names = list(inspect.signature(function).parameters)
    own = _entries(text, "Args")
    text = _with_section(text, "Args", [own.get(name) or _entry(name, _ARGUMENTS[name]) for name in names])
    if "model" in names:
        errors = {name: _entry(name, meaning) for name, meaning in _MODEL_ERRORS.items()} | _entries(text, "Raises")
        text = _with_section(text, "Raises", list(errors.values()))
    function.__doc__ = text
    return function


def _section(title: str) -> re.Pattern[str]:
    return re.compile(rf"^{title}:\n(?:    .*(?:\n|$))+", re.MULTILINE)


def _entries(text: str, title: str) -> dict[str, str]:
    """The entries of a section by name, each with its continuation lines."""
    section = _section(title).search(text)
    found = re.finditer(r"^    (\w+):.*(?:\n     .*)*", section[0] if section else "", re.MULTILINE)
    return {entry[1]: entry[0] for entry in found}


def _entry(name: str, meaning: str) -> str:
    return textwrap.fill(f"{name}: {meaning}", 116, initial_indent=" " * 4, subsequent_indent=" " * 8)


def _with_section(text: str, title: str, entries: list[str]) -> str:
    """A section that is missing goes before the next one, or before the example."""
    section = f"{title}:\n" + "\n".join(entries) + "\n"
    if _section(title).search(text):
        return _section(title).sub(lambda _: section, text)
    follows = r"^(?=Returns:|Raises:|>>> )" if title == "Args" else r"^(?=>>> )"
    return re.sub(follows, lambda _: section + "\n", text, count=1, flags=re.MULTILINE)
