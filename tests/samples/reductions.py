"""All six reductions, compared with dense per-sample gradients."""

import hashlib
from contextlib import nullcontext

import torch

import funcgrad
from tests.references import assert_close, direction


def flat(grads):
    return torch.cat([t.reshape(len(t), -1) for t in grads.values()], 1)


def clipped(grads, max_norm):
    weights = (max_norm / flat(grads).norm(dim=1)).clamp(max=1)
    return {name: torch.tensordot(weights, t, 1) for name, t in grads.items()}


def plain_sketch(grads, dim, seed):
    """The projection as the manual states it."""

    def hashes(name, axis, length):
        stream = hashlib.shake_128(f"{seed}:{axis}:{name}".encode()).digest(8 * length)
        words = [int.from_bytes(stream[8 * i : 8 * i + 8], "little") for i in range(length)]
        return torch.tensor([w // 2 % dim for w in words]), torch.tensor([1 - 2 * (w % 2) for w in words])

    total = 0
    for name, t in grads.items():
        t = t.reshape(len(t), t.shape[1] if t.ndim > 1 else 1, -1)
        (h, s), (k, r) = hashes(name, 0, t.shape[1]), hashes(name, 1, t.shape[2])
        signed = (t * s[:, None] * r).flatten(1)
        total = total + t.new_zeros(len(t), dim).index_add(1, ((h[:, None] + k) % dim).flatten(), signed)
    return total


def check_reductions(model, data, grads, tolerance=1e-9, expecting=nullcontext, **options):
    """Each call runs inside `expecting()`."""
    matrix, like = flat(grads), {name: t[0] for name, t in grads.items()}
    limit, stack = matrix.norm(dim=1).median().item() or 1.0, direction(like, 2)

    def check(call, expected, pick=lambda result: result, **more):
        with expecting():
            result = call(model, data, **options, **more)
        assert_close(pick(result), expected, tolerance)

    check(funcgrad.per_sample_norms, {n: flat({n: t}).norm(dim=1) for n, t in grads.items()}, per_param=True)
    check(
        funcgrad.clipped_grad_sum,
        (clipped(grads, limit), matrix.norm(dim=1)),
        lambda r: (r.grads, r.norms),
        max_norm=limit,
    )
    moments = {n: t.mean(0) for n, t in grads.items()}, {n: t.var(0) for n, t in grads.items()}
    check(funcgrad.grad_moments, moments, lambda r: (r.mean, r.variance))
    check(funcgrad.grad_dots, matrix @ flat(stack).T, direction=stack)
    check(funcgrad.grad_dots, matrix @ flat(stack)[0], direction=flat(stack)[0])
    check(funcgrad.grad_gram, matrix @ matrix.T)
    check(funcgrad.projected_grads, plain_sketch(grads, 7, 3), dim=7, seed=3)
