"""The first module whose output on some route differs from its output in the untouched model."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from funcgrad._runtime.sizes import norms_of
from funcgrad._torch import calls, levels
from funcgrad._trees import tree

Outputs = dict[tuple[str, int], list[Tensor]]
"""By the module's name and the number of its call, in the order that the calls end."""


def first_to_differ(
    model: nn.Module, ours: Callable[[], object], plain: Callable[[], object], tolerance: float
) -> str | None:
    """Its name and class, as a message gives them."""
    our_outputs = _outputs(model, ours)
    for (name, call), expected in _outputs(model, plain).items():
        for actual, tensor in zip(our_outputs.get((name, call), ()), expected):
            if actual.shape == tensor.shape:
                tensor = tensor.nan_to_num(0, 0, 0)
                gap, size = norms_of([actual.nan_to_num(0, 0, 0) - tensor, tensor])
                if gap <= tolerance * size:
                    continue
            kind = type(model.get_submodule(name)).__name__
            return f"module {name!r} ({kind})" if name else f"the model's own forward ({kind})"
    return None


def _outputs(model: nn.Module, run: Callable[[], object]) -> Outputs:
    names = {id(module): name for name, module in model.named_modules()}
    counts: Counter[str] = Counter()
    outputs: Outputs = {}

    def note(module: nn.Module, args: object, output: object) -> None:
        name = names.get(id(module), "")
        counts[name] += 1
        with calls.unobserved(), levels.outside_transforms():
            dense = [t for t in tree.tensors(output) if t.is_floating_point() and t.layout == torch.strided]
            outputs[name, counts[name]] = [levels.first_sample(t).detach().clone() for t in dense if not t.is_nested]

    with ExitStack() as hooks:
        for module in model.modules():
            # A scripted module overrides this method to raise, though its `__call__` does run hooks.
            hooks.enter_context(nn.Module.register_forward_hook(module, note))
        run()
    return outputs
