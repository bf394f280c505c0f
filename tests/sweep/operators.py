"""Cases from torch's own lists of sample inputs for operators and layers.

Each draws a dtype, memory layouts or slices for inputs and cotangents, which arguments are parameters, which differ
between samples, and whether the first has a batch of one. A complex argument is stored as pairs of reals.
"""

import copy
import functools
import itertools
import random

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from tests.references import Lambda
from tests.sweep.judge import Case

SCALES = 1.0, 0.93, 0.81
LARGEST = 5000
# These draw random numbers, read unset memory or their argument's strides, or round too much for differences.
LEFT_OUT = (
    "empty",
    "as_strided",
    "resize",
    "rand",
    "normal",
    "uniform",
    "exponential",
    "cauchy",
    "geometric",
    "bernoulli",
    "multinomial",
    "lowrank",
    "jiterator",
    "half",
    "bfloat16",
)


# These take any number of entries on the first axis of their first argument, whatever the others are.
ON_BATCHES = ("norm", "conv", "transpose", "pool", "pad", "interpolate", "prelu", "softmax", "shuffle", "linear")


def is_real(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def laid_out(tensor, layout):
    if layout == "contiguous" or tensor.ndim < 2 or not tensor.is_floating_point():
        return tensor
    axis = 1 if layout == "channels last" and tensor.ndim > 2 else 0
    return tensor.movedim(axis, -1).contiguous().movedim(-1, axis)


def sliced(tensor, how):
    """The same values in part of a larger tensor. Under vmap, even the "flat" one has gaps between its samples."""
    if how is None or not tensor.ndim or not tensor.is_floating_point():
        return tensor
    if how == "flat":
        return torch.cat([tensor.flatten(), tensor.flatten()[:1]])[:-1].view(tensor.shape)
    return torch.cat([tensor[..., :1], tensor], -1)[..., 1:]


def channels_last(tensor, is_permuted):
    """The entries in that order. The tensor's cotangent is then either permuted or contiguous."""
    if tensor.ndim < 2:
        return tensor.reshape(-1)
    if is_permuted:
        return tensor.movedim(1, -1).reshape(-1)
    return tensor.reshape(-1)[torch.arange(tensor.numel()).view(tensor.shape).movedim(1, -1).reshape(-1)]


def score(output, flatten=lambda t: t.reshape(-1), count=None):
    """A scalar with curvature, to which each entry matters differently, or a vector of `count` such scalars."""
    parts = [t.data if isinstance(t, nn.utils.rnn.PackedSequence) else t for t in tree_leaves(output)]
    parts = [flatten(t) for t in parts if torch.is_tensor(t) and (t.is_floating_point() or t.is_complex())]
    flat = torch.cat([torch.view_as_real(t.resolve_conj()).flatten() if t.is_complex() else t for t in parts])
    phases = torch.arange(len(flat), dtype=flat.dtype)
    if count is not None:
        phases = (1 + phases) * torch.arange(1, count + 1)[:, None]
    return (torch.asinh(flat) + phases).sin().sum(-1)


def case_of(name, number, call, arguments, seed, module=None):
    """`call(module, *arguments)`, as a model that loops over its samples."""
    draw, (leaves, spec) = random.Random(f"{name} {number} {seed}"), tree_flatten(arguments)
    tensors = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    complexes = [i for i in tensors if leaves[i].is_complex() and leaves[i].layout == torch.strided]
    leaves = [torch.view_as_real(t.resolve_conj()) if i in complexes else t for i, t in enumerate(leaves)]
    free = [i for i in tensors if is_real(leaves[i]) and leaves[i].requires_grad]
    sizes = [leaves[i].numel() for i in tensors]
    if (
        not free
        or not 0 < min(sizes) <= max(sizes) <= LARGEST
        or any(leaves[i].layout != torch.strided for i in tensors)
    ):
        return None
    learned = [i for i in free if draw.random() < 0.6] or [draw.choice(free)]
    batched = [i for i in tensors if draw.random() < 0.5]
    layout = draw.choice(["contiguous", "contiguous", "transposed", "channels last"])
    dtype = draw.choice([torch.float64, torch.float64, torch.float32])
    # Its random numbers depend on the dtype.
    dtype = torch.float64 if "fractional" in name.lower() else dtype
    labels = ("loss" in name.lower() and "ctc" not in name.lower()) or "entropy" in name

    is_permuted = draw.random() < 0.4
    # A layer for images also takes one without a batch axis.
    fewest_axes = 2 + (int(name[-2]) if name.endswith(("1d", "2d", "3d")) else 1)
    has_batch = name.lower().rstrip("123d").endswith(ON_BATCHES) and leaves[tensors[0]].ndim >= fewest_axes
    is_single = is_permuted and has_batch
    if is_single:
        leaves[tensors[0]] = leaves[tensors[0]][:1]
    slicing = draw.choice([None, None, "flat", "columns"]) if layout == "contiguous" else None

    def samples(tensor):
        if tensor.is_floating_point():
            return torch.tensor(SCALES)
        return torch.stack([tensor.roll(i) if labels or tensor.dtype == torch.bool else tensor for i in range(3)])

    def arguments_of(model, batch, row):
        values = list(leaves)
        for i in tensors:
            value = getattr(model, f"t{i}")
            if i in batched:
                value = value * batch[f"t{i}"][row] if is_real(value) else batch[f"t{i}"][row]
            values[i] = sliced(laid_out(value if i in learned else value.clone(), layout), slicing)
        return values

    def energy(model, batch, row, values, is_plain=True, count=None):
        values = [torch.complex(*value.unbind(-1)) if i in complexes else value for i, value in enumerate(values)]
        output = call(model.inner, *tree_unflatten(values, spec))
        flatten = functools.partial(channels_last, is_permuted=not is_plain)
        return (score(output, flatten, count) if is_permuted else score(output, count=count)) * batch["scale"][row]

    def outputs(model, batch, count, is_plain):
        rows = range(len(batch["scale"]))
        return torch.stack([energy(model, batch, i, arguments_of(model, batch, i), is_plain, count) for i in rows])

    def forward(model, batch, is_plain=False):
        return outputs(model, batch, None, is_plain).mean()

    def force(model, batch):
        values = arguments_of(model, batch, 0)
        values[free[0]] = x = values[free[0]].clone().requires_grad_()
        return score(torch.autograd.grad(energy(model, batch, 0, values), x, create_graph=True))

    def build():
        model = Lambda(None, inner=copy.deepcopy(module))
        for i in tensors:
            value = leaves[i].detach().clone()
            model.register_parameter(f"t{i}", nn.Parameter(value)) if i in learned else model.register_buffer(
                f"t{i}", value
            )
        return (
            model,
            {"scale": torch.tensor(SCALES), **{f"t{i}": samples(leaves[i].detach()) for i in batched}},
            forward,
        )

    variant = f"input {number}, {dtype}, {layout}, learned {learned}, batched {batched}"
    variant += ", complex" * bool(complexes) + ", permuted cotangent" * is_permuted + ", batch of one" * is_single
    variant += f", sliced {slicing}" * bool(slicing)
    plain = functools.partial(forward, is_plain=True)
    # Scaling or rolling an argument can take it out of the operator's domain.
    tolerance = 1e-5 if dtype == torch.float64 else 1e-2
    return Case(name, variant, build, dtype, tolerance, force, plain, may_be_invalid=True, outputs=outputs)


def some(cases, count, seed):
    cases = [case for case in cases if case]
    return random.Random(seed).sample(cases, min(count, len(cases)))


def operator_cases(info, name, count, seed):
    """`count` real cases, and a third as many complex ones."""

    def cases(dtype):
        torch.manual_seed(seed)
        inputs = itertools.islice(info.sample_inputs("cpu", dtype, requires_grad=True), 200)
        return itertools.starmap(case, enumerate(inputs))

    def case(number, given):
        # Torch's wrappers keep a matrix symmetric, and drop what is defined only up to a phase.
        def call(_, input, args, kwargs):
            return given.output_process_fn_grad(info.gradcheck_wrapper(info.op, input, *args, **kwargs))

        return case_of(name, number, call, (given.input, given.args, given.kwargs), seed)

    has_complex = torch.complex128 in info.supported_backward_dtypes("cpu")
    return some(cases(torch.float64), count, seed) + some(
        cases(torch.complex128) if has_complex else [], -(-count // 3), seed
    )


def layer_cases(info, name, count, seed):
    def call(layer, args, kwargs):
        # Torch's gradient of CTC is a derivative only for normalised scores.
        return layer(args[0].log_softmax(-1), *args[1:], **kwargs) if name == "CTCLoss" else layer(*args, **kwargs)

    def each():
        for training in (False, True):
            options = {"device": "cpu", "dtype": torch.float64, "requires_grad": True, "training": training}
            for i, given in enumerate(itertools.islice(info.module_inputs_func(info, **options), 60)):
                if (inputs := given.forward_input) is not None:
                    layer = info.module_cls(*given.constructor_input.args, **given.constructor_input.kwargs)
                    layer = layer.double().train(training)
                    yield case_of(name, f"{i}, training={training}", call, (inputs.args, inputs.kwargs), seed, layer)

    torch.manual_seed(seed)
    return some(each(), count, seed)


@functools.cache
def groups():
    """By section and name: `cases(count, seed)`."""
    with torch.random.fork_rng():
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db

    found = {}
    for info in op_db:
        name = ".".join(filter(None, [info.name, info.variant_test_name]))
        usable = info.supports_autograd and torch.float64 in info.supported_dtypes("cpu")
        # With the repeated indices of its other inputs, torch's own gradient of unpooling is no derivative.
        usable &= "unpool" not in name or name.endswith(".grad")
        if (
            usable
            and not name.startswith(("_", "torch.ops."))
            and (name.startswith("nn.") or not any(word in name for word in LEFT_OUT))
        ):
            section = "torch.nn.functional" if name.startswith("nn.functional.") else "torch"
            name = name.removeprefix("nn.functional.").removesuffix(".grad")
            found[section, name] = functools.partial(operator_cases, info, name)
    for info in module_db:
        if not info.is_lazy:
            name = info.module_cls.__name__
            found["torch.nn", name] = functools.partial(layer_cases, info, name)
    return found
