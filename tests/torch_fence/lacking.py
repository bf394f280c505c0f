"""Run funcgrad as if torch lacked a private API: `python -m tests.torch_fence.lacking [PATH ...]`, by default each.

The outcome is "right", "refused" with an error that names the API, or what went wrong. A function that is named must be
one that the workout calls. Each trial imports funcgrad afresh, in a forked process.
"""

import importlib
import multiprocessing
import pkgutil
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests import references as ref

resolve_name = pkgutil.resolve_name


def middle(h):
    heads = F.layer_norm(h, (4,)).view(-1, 1, 2, 2)
    h = F.scaled_dot_product_attention(heads, heads, heads).flatten(1)
    h = checkpoint(torch.sin, h, use_reentrant=False) * h
    h += 1
    return F.normalize(h)


def workout():
    import funcgrad

    torch.manual_seed(0)
    model, batch = ref.sandwich(middle)
    v = ref.direction(ref.trainable(model))
    product = ref.differences(model, batch, v)
    f = funcgrad.objective(model, batch, forward=ref.bowl)
    ref.assert_close(funcgrad.per_sample_grads(model, batch, forward=ref.bowl), ref.loop_grads(model, batch))
    ref.assert_close(funcgrad.hvp(f, f.params, v), product, 1e-6)
    ref.assert_close(funcgrad.hessian_operator(f) @ v, product, 1e-6)


def paths_called(watched):
    """Every probed path, and whether the workout was seen to call it."""
    called = {}

    def resolve(path):
        found = resolve_name(path)
        called[path] = False

        def call(*args, **kwargs):
            called[path] = True
            return found(*args, **kwargs)

        return call if path in watched else found

    pkgutil.resolve_name = resolve
    workout()
    return called


def outcome_without(removed):
    def resolve(path):
        if path == removed:
            raise AttributeError(path)
        return resolve_name(path)

    pkgutil.resolve_name = resolve
    try:
        workout()
    except Exception as error:
        is_clear = type(error).__name__ == "TransformError" and removed in str(error)
        return "refused" if is_clear else " ".join(repr(error).split())[:200]
    return "right"


def load_shared_code():
    """What each trial would load for itself: stock checkpoint's compiler, and the rules of the transforms."""
    for module in ("torch._dynamo", "optree"):
        importlib.import_module(module)
    torch.func.hessian(lambda x: (x * torch.ones(2)).sin().sum())(torch.ones(2))


def forked(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    warnings.simplefilter("ignore")
    load_shared_code()
    with tempfile.TemporaryDirectory() as sys.pycache_prefix:
        # Where bytecode is not written, each trial would compile funcgrad again.
        sys.dont_write_bytecode = False
        called = forked(paths_called, sys.argv[1:])
        for path in sys.argv[1:] or called:
            is_idle = path in sys.argv and not called[path]
            print(path, "never called" if is_idle else forked(outcome_without, path), sep="\t", flush=True)
