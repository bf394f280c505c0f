"""Verdicts on one case under nested transforms.

Torch's vmap rules can mistake one vmapped axis for another, or for an axis of an operand, where their sizes agree. So
each case draws the numbers of samples, inputs and outputs: all equal, all different, or all an operand's size.
"""

import random

import torch
from torch.func import functional_call, grad, jacfwd, jacrev, jvp, vmap
from torch.utils._pytree import tree_map

import funcgrad
from tests import references as ref
from tests.sweep.judge import NO_RULE, NoReference, Widened, direction, once, verdict

COLUMNS = "Jacobians", "vmap(jacrev)", "vmap(jacfwd)", "vmap(hessian)", "grad(hessian)"
STEP, WIDE_STEP = 1e-7, 1e-5

# The user's own transforms have no fallback, so torch's error for a missing rule stands.
MISSING_RULES = (
    "forward AD with",
    "is not implemented",
    "Batch norm got a batched tensor",
    "vmap over torch.allclose",
    "Batching rule not implemented for aten::equal",
    "we do not yet support aten::rrelu_with_noise",
    "from the 'SparseCPU' backend",
    "it must override the setup_context",
)


def gradient(f, z):
    """Of the first output, by plain autograd."""
    with Widened():
        return torch.autograd.functional.jacobian(lambda z: f(z)[0], z)


class Problem:
    """A case as a function from a few coordinates, which move its parameters, and one sample to a few outputs."""

    def __init__(self, case):
        draw = random.Random(f"{case.name} {case.variant}")
        model, batch, _ = case.make()
        operand = [size for p in model.parameters() for size in p.shape[-2:] if 1 < size <= 5] or [2]
        self.samples, self.inputs, self.outputs = draw.choice([(3, 3, 3), (2, 3, 4), [draw.choice(operand)] * 3])
        self.case = case
        self.rows = torch.arange(self.samples) % len(batch["scale"])
        self.directions = [direction(model, seed) for seed in range(self.inputs)]
        # With None all samples share the parameters. Otherwise they are vmapped too, on this axis.
        self.axis = draw.choice([None, 0, 1])

    def make(self, dtype, is_plain=False):
        model, batch, _ = self.case.make(dtype)
        module = ref.Lambda(lambda m, batch: self.case.outputs(m.model, batch, self.outputs, is_plain), model=model)
        return module, tree_map(lambda t: t[self.rows], batch)

    def function(self, module):
        def outputs(z, sample):
            moved = {
                f"model.{name}": p.detach() + sum(z[i] * v[name].to(p) for i, v in enumerate(self.directions))
                for name, p in ref.trainable(module.model).items()
            }
            buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
            return functional_call(module, moved | buffers, (tree_map(lambda t: t[None], sample),))[0]

        return outputs

    def by_samples(self, derivative):
        """Stacks `derivative(f)`, where f gives a sample's outputs in float64 from the coordinates."""
        module, batch = self.make(torch.float64, is_plain=True)
        outputs = self.function(module)

        def of_sample(i):
            return lambda z: (torch.manual_seed(1), outputs(z, tree_map(lambda t: t[i], batch)))[1]

        return torch.stack([derivative(of_sample(i)) for i in range(min(self.samples, 3))])[self.rows]

    def true_jacobians(self):
        def jacobian(f):
            found = torch.autograd.functional.jacobian(f, torch.zeros(self.inputs))
            # At a kink, forward and reverse mode may choose different slopes.
            with Widened():
                ahead, here = f(torch.full((self.inputs,), STEP)), f(torch.zeros(self.inputs))
            if not ref.relative_error((ahead - here) / STEP, found.sum(1)) < 1e-3:
                raise NoReference
            return found

        return self.by_samples(jacobian)

    def true_hessians(self):
        def of_first_output(f):
            here = gradient(f, torch.zeros(self.inputs))
            rows = torch.stack([(gradient(f, step) - here) / STEP for step in STEP * torch.eye(self.inputs)])
            behind = (here - gradient(f, torch.full((self.inputs,), -STEP))) / STEP
            if not (ref.relative_error(behind, rows.sum(0)) < 1e-4 and 1e-2 < rows.norm() < 0.01 / STEP):
                raise NoReference
            return rows

        return self.by_samples(of_first_output)

    def true_slopes_of_curvature(self):
        """The gradient of the sum of the Hessian's entries is the second derivative of the gradient along ones."""

        def of_first_output(f):
            at = {n: gradient(f, torch.full((self.inputs,), n * WIDE_STEP)) for n in (-1, 0, 1, 2)}
            here, beside = ((at[n + 1] - 2 * at[n] + at[n - 1]) / WIDE_STEP**2 for n in (0, 1))
            if not (ref.relative_error(beside, here) < 1e-2 and here.norm() > 0.1):
                raise NoReference
            return here

        return self.by_samples(of_first_output)

    def vmapped(self, transform, dtype):
        module, batch = self.make(dtype)
        shape = {None: (self.inputs,), 0: (self.samples, self.inputs), 1: (self.inputs, self.samples)}[self.axis]
        with funcgrad.composable():
            mapped = vmap(transform(self.function(module)), (self.axis, 0), randomness="same")
            return mapped(torch.zeros(shape, dtype=dtype), batch)

    def jacobians(self, verify):
        """`per_sample_jacobians`, along the directions."""
        module, batch = self.make(self.case.dtype)
        found = funcgrad.per_sample_jacobians(
            module, batch, forward=lambda m, b: m(b), randomness="same", verify=verify
        )

        def along(v):
            parts = [
                (found[f"model.{name}"] * part).reshape(self.samples, self.outputs, -1) for name, part in v.items()
            ]
            return torch.cat(parts, 2).sum(2)

        return torch.stack([along(v) for v in self.directions], 2)


def forward_jacobian(f):
    return jacfwd(f, randomness="same")


def hessian_of_first(f):
    return forward_jacobian(jacrev(lambda z, sample: f(z, sample)[0]))


def slope_of_curvature(f):
    def curvature(z, sample):
        return jvp(grad(lambda z: f(z, sample)[0]), (z,), (torch.ones_like(z),))[1].sum()

    return grad(curvature)


def judge_nested(case):
    """By column of the support table, the verdict."""
    if case.outputs is None:
        return {}
    problem = Problem(case)
    jacobians = once(problem.true_jacobians)
    # Where one derivative has a kink, the next has a jump.
    hessians = once(lambda: (jacobians(), problem.true_hessians())[1])
    slopes = once(lambda: (hessians(), problem.true_slopes_of_curvature())[1])

    def own(transform, reference, tolerance, dtype=case.dtype):
        text = verdict(lambda verify: problem.vmapped(transform, dtype), reference, tolerance, [None])
        lacks_rule = text.startswith("ERROR") and any(message in text for message in MISSING_RULES)
        return f"{NO_RULE}: {text}" if lacks_rule else text

    verdicts = (
        verdict(problem.jacobians, jacobians, case.tolerance, [False]),
        own(jacrev, jacobians, case.tolerance),
        own(forward_jacobian, jacobians, case.tolerance),
        own(hessian_of_first, hessians, max(case.tolerance, 1e-3)),
        # Third derivatives can lose all the digits of float32.
        own(slope_of_curvature, slopes, 1e-2, torch.float64),
    )
    return dict(zip(COLUMNS, verdicts))
