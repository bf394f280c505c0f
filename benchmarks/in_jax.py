"""The benchmark models as JAX functions of the same weights."""

import os

import torch
from torch import nn

from benchmarks import machine, workloads
from benchmarks.measure import NotApplicable

# XLA sizes its pool of threads from this.
os.environ["PJRT_NPROC"] = os.environ["NPROC"] = str(torch.get_num_threads())
os.environ["JAX_PLATFORMS"] = machine.device.type
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
import jax.numpy as jnp


def standardised(x):
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def run(module, values, x):
    """`values` maps the `id` of each parameter to an array."""
    weight, bias = (values.get(id(getattr(module, name, None)), 0) for name in ("weight", "bias"))
    match module:
        case nn.Sequential():
            for layer in module:
                x = run(layer, values, x)
            return x
        case nn.Linear():
            return x @ weight.T + bias
        case nn.Embedding():
            return weight[x]
        case nn.LayerNorm():
            return standardised(x) * weight + bias
        case nn.GroupNorm():
            groups = standardised(x.reshape(len(x), module.num_groups, -1))
            return groups.reshape(x.shape) * weight[:, None, None] + bias[:, None, None]
        case nn.Conv2d():
            return jax.lax.conv(x, weight, (1, 1), "SAME") + bias[:, None, None]
        case nn.AvgPool2d():
            return x.reshape(*x.shape[:2], x.shape[2] // 2, 2, -1, 2).mean((3, 5))
        case nn.Flatten():
            return x.reshape(len(x), -1)
        case nn.Tanh():
            return jnp.tanh(x)
        case nn.ReLU():
            return jax.nn.relu(x)
        case nn.GELU():
            return jax.nn.gelu(x, approximate=False)
        case workloads.Attention():
            qkv = run(module.project_in, values, x).reshape(*x.shape[:2], 3, module.heads, -1)
            mixed = jax.nn.dot_product_attention(*jnp.moveaxis(qkv, 2, 0), is_causal=True)
            return run(module.project_out, values, mixed.reshape(x.shape))
        case workloads.Layer():
            x = x + run(module.mix, values, x)
            return x + run(module.feed, values, x)
        case workloads.Decoder():
            x = run(module.words, values, x) + run(module.places, values, jnp.arange(x.shape[1]))
            return run(module.readout, values, run(module.layers, values, x))
    raise NotApplicable(f"{type(module).__name__} has no JAX twin here")


def arrays(tensors):
    return [jnp.asarray(tensor.detach().cpu().numpy()) for tensor in tensors]


def product(work, direction, linearised):
    """A jitted Hessian product. If `linearised`, all that does not depend on the direction is computed beforehand."""
    params = list(work.model.parameters())

    def loss(values, x, y):
        logits = run(work.model, dict(zip(map(id, params), values)), x)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[..., None], -1).mean()

    def linearise(values, x, y):
        return jax.linearize(lambda values: jax.grad(loss)(values, x, y), values)[1]

    def forward_over_reverse(point, tangents):
        values, x, y = point
        return jax.jvp(lambda values: jax.grad(loss)(values, x, y), (values,), (tangents,))[1]

    tangents = arrays(direction.values())
    known = (arrays(params), *arrays(work.batch))
    multiply = jax.jit(forward_over_reverse)
    if linearised:
        known = jax.jit(linearise)(*known)
        multiply = jax.jit(lambda linear_map, tangents: linear_map(tangents))
    return lambda: dict(zip(direction, map(torch.from_dlpack, jax.block_until_ready(multiply(known, tangents)))))
