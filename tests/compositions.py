"""Every composition of grad, jvp and vmap, applied to a function of tensors."""

import itertools

import torch
from torch.utils._pytree import tree_leaves

COMPOSITIONS = [steps for depth in (1, 2, 3) for steps in itertools.product(["grad", "jvp", "vmap"], repeat=depth)]


def on_floats(fn, args):
    """`fn` as a function of its floating arguments, and those."""
    places = [i for i, a in enumerate(args) if a.is_floating_point()]

    def partial(*values):
        given = dict(zip(places, values))
        return tree_leaves(fn(*(given.get(i, a) for i, a in enumerate(args))))

    return partial, tuple(args[i] for i in places)


def with_grad(fn):
    def gradient(*args):
        partial, floats = on_floats(fn, args)
        return torch.func.grad(lambda xs: sum((y + 0.3).sin().sum() for y in partial(*xs)))(floats)

    return gradient


def with_jvp(fn):
    def tangent(*args):
        partial, floats = on_floats(fn, args)
        return torch.func.jvp(partial, floats, tuple(x.cos() for x in floats))[1]

    return tangent


def compose(fn, args, steps, batched, **options):
    """Apply the steps, innermost first. Each vmap batches other arguments than the last, on another axis."""
    for step in steps:
        if step == "vmap":
            axis = -1 if steps.count("vmap") % 2 else 0
            fn = torch.vmap(fn, tuple(axis if b else None for b in batched), **options)
            args = [torch.stack([a, other_sample(a)], axis) if b else a for a, b in zip(args, batched)]
            batched = batched[1:] + batched[:1]
        else:
            fn = with_grad(fn) if step == "grad" else with_jvp(fn)
    return fn(*args)


def other_sample(tensor):
    return tensor.flatten().roll(1).view(tensor.shape)


def subsets(count, steps):
    every = [flags for flags in itertools.product([True, False], repeat=count) if any(flags)]
    return every if "vmap" in steps else every[:1]
