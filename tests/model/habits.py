"""Awkward but ordinary habits of models, as layers from (B, 4) to (B, 4) that treat each sample by itself."""

import collections
import dataclasses
import functools
import types
import weakref

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.references import Lambda

HABITS = {}
"""By name, a function that makes the layer."""


def habit(kind, setup=lambda m: None):
    """The decorated function is the layer's `forward`. The layer has `m.linear`, and what `setup` adds."""

    def add(forward):
        def make():
            layer = Lambda(forward, linear=nn.Linear(4, 4))
            setup(layer)
            return layer

        HABITS[f"{kind}: {forward.__name__}"] = make
        return forward

    return add


def holding(**makers):
    """Attributes, each made from the layer."""
    return lambda m: [setattr(m, name, make(m)) for name, make in makers.items()]


def buffers(**makers):
    return lambda m: [m.register_buffer(name, make(m)) for name, make in makers.items()]


class Scaled(nn.Parameter):
    def scaled(self):
        return 3 * self


@dataclasses.dataclass(slots=True)
class Slot:
    value: object = None


@habit("same function", lambda m: setattr(m.linear.weight, "multiplier", 3.0))
def parameter_attribute(m, x):
    return m.linear(x) * getattr(m.linear.weight, "multiplier", 1.0)


@habit("same function", holding(gain=lambda m: Scaled(torch.rand(4))))
def parameter_class(m, x):
    return m.linear(x) * (m.gain.scaled() if isinstance(m.gain, Scaled) else 1)


@habit("same function")
def asks_for_parameters(m, x):
    return m.linear(x) * (
        1 + sum(p.square().sum() for p in vars(m.linear)["_parameters"].values() if isinstance(p, nn.Parameter))
    )


@habit("same function", lambda m: m.linear.bias.requires_grad_(False))
def asks_for_requires_grad(m, x):
    return m.linear(x) * (1 + sum(p.square().sum() for p in m.parameters() if p.requires_grad))


@habit("same function")
def asks_for_leaves(m, x):
    return m.linear(x) * (2 if m.linear.weight.is_leaf else 1)


@habit("same function", holding(decoder=lambda m: m.linear.weight.t()))
def stored_transpose(m, x):
    return F.linear(m.linear(x).tanh(), m.decoder)


@habit("same function", holding(halves=lambda m: (m.linear.weight[:2], m.linear.weight[2:])))
def stored_slices_in_a_tuple(m, x):
    return torch.cat([F.linear(x, half).sin() for half in m.halves[::-1]], 1)


@habit("same function", holding(aliases=lambda m: {"all": [m.linear.weight]}))
def alias_in_containers(m, x):
    return m.linear(x).tanh() @ m.aliases["all"][0]


@habit("same function", holding(decode=lambda m: functools.partial(F.linear, weight=m.linear.weight)))
def alias_in_a_partial(m, x):
    return m.decode(m.linear(x).tanh())


@habit("same function", holding(decode=lambda m: m.linear.weight.mm))
def alias_in_a_bound_method(m, x):
    return m.decode(m.linear(x).tanh().T).T


@habit("same function", holding(rates=lambda m: {m.linear.weight: 2.0}))
def parameter_as_a_key(m, x):
    return m.linear(x) * m.rates.get(m.linear.weight, 1.0)


@habit("same function", holding(rates=lambda m: {id(m.linear.weight): 2.0}, decayed=lambda m: {m.linear.bias}))
def parameter_by_identity(m, x):
    return m.linear(x) * m.rates.get(id(m.linear.weight), 1.0) + (m.linear.bias in m.decayed)


@habit("same function", holding(helper=lambda m: types.SimpleNamespace(layer=m.linear)))
def layer_in_another_object(m, x):
    return m.helper.layer(m.linear(x).tanh())


def _packed(m):
    m.codes = nn.Parameter(torch.randint(-8, 8, (4, 4), dtype=torch.int8), requires_grad=False)
    m.codes.step = 0.1


@habit("same function", _packed)
def quantised(m, x):
    m.codes.data = m.codes.data.contiguous()
    return m.linear(x) @ (m.codes * m.codes.step).to(x)


@habit("same function", lambda m: nn.utils.parametrizations.weight_norm(m.linear))
def cached_parametrization(m, x):
    with nn.utils.parametrize.cached():
        return m.linear(m.linear(x).tanh())


@habit("same function")
def weighted_l1(m, x):
    return m.linear(x) + F.l1_loss(m.linear(x), x, reduction="none", weight=x.new_tensor([0, 1, 2, 3]).expand_as(x))


@habit("state", holding(memo=lambda m: {}))
def cache_with_a_graph(m, x):
    if "bias" not in m.memo:
        m.memo["bias"] = m.linear.bias.sin()
    return m.linear(x) * m.memo["bias"]


@habit("state", holding(table=lambda m: None))
def lazy_table(m, x):
    if m.table is None:
        m.table = torch.arange(4, dtype=x.dtype).cos()
    return m.linear(x) * m.table


@habit("state", holding(table=lambda m: functools.lru_cache(lambda n: m.linear.bias.cos())))
def lru_cache(m, x):
    return m.linear(x) * m.table(x.shape[1])


@habit("state", holding(memory=lambda m: collections.deque([torch.ones(4)], 2)))
def memory_in_a_deque(m, x):
    h = m.linear(x) + m.memory[-1]
    m.memory.append(h.detach().mean(0))
    return h


@habit("state", lambda m: setattr(m.linear.weight, "scale", 2.0))
def moves_an_attribute_of_a_parameter(m, x):
    if m.linear.weight.scale is not None:
        m.scale, m.linear.weight.scale = m.linear.weight.scale, None
    return m.linear(x) * getattr(m, "scale", 1.0)


@habit("state", lambda m: vars(m.linear.weight).update(steps=torch.ones(()), log=[], transposed=m.linear.weight.T))
def state_on_a_parameter(m, x):
    weight = m.linear.weight
    weight.log.append(weight.steps.add_(1))
    return m.linear(x).tanh() @ weight.transposed * weight.steps / len(weight.log)


@functools.lru_cache(8)
def _sine_of_bias(layer):
    return layer.bias.sin()


@habit("state")
def global_lru_cache(m, x):
    return m.linear(x) * _sine_of_bias(m.linear)


_GAINS = weakref.WeakKeyDictionary()


@habit("state")
def weak_cache(m, x):
    return m.linear(x) * _GAINS.setdefault(m, m.linear.bias.exp())


def _nested(depth):
    return types.SimpleNamespace(inner=_nested(depth - 1)) if depth else types.SimpleNamespace(steps=0)


@habit("state", holding(outer=lambda m: _nested(4)))
def counts_deep_in_objects(m, x):
    counter = m.outer.inner.inner.inner.inner
    counter.steps += 1
    return m.linear(x) / counter.steps


@habit("state", holding(slot=lambda m: Slot()))
def activation_in_a_slot(m, x):
    m.slot.value = m.linear(x)
    return m.slot.value.sin()


@habit("state", holding(log=lambda m: collections.defaultdict(list)))
def logs_activations(m, x):
    m.log["outputs"].append(m.linear(x))
    return m.log["outputs"][-1] / len(m.log["outputs"])


@habit("state", holding(step=lambda m: 0))
def counts_steps(m, x):
    m.step += 1
    return m.linear(x) / m.step


@habit("state", holding(step=lambda m: torch.zeros(1).numpy().copy()))
def counts_in_numpy(m, x):
    m.step += 1
    return m.linear(x) / float(m.step[0])


@habit("state", buffers(centre=lambda m: torch.rand(4)))
def running_mean(m, x):
    h = m.linear(x) - m.centre
    with torch.no_grad():
        m.centre.mul_(0.9).add_(h.mean(0), alpha=0.1)
    return h


@habit("state", holding(seen=lambda m: torch.zeros(())))
def writes_an_attribute(m, x):
    m.seen += 1
    return m.linear(x) * m.seen


@habit("state")
def clamps_its_weight(m, x):
    m.linear.weight.data.clamp_(-0.6, 0.6)
    return m.linear(x)


@habit("state", holding(other=lambda m: nn.Linear(4, 4)))
def ties_weights_again(m, x):
    m.other.bias.data.clamp_(-9, 9)
    m.linear.weight = m.linear.weight
    return m.other(m.linear(x))


@habit("state")
def registers_a_buffer(m, x):
    if not hasattr(m, "mask"):
        m.register_buffer("mask", torch.ones(4, 4, dtype=x.dtype).tril())
    return m.linear(x) @ m.mask


@habit("state")
def switches_its_mode(m, x):
    m.linear.eval()
    return m.linear(x)


@habit("inner")
def forces(m, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(m.linear(x).sin().sum(), x, create_graph=True, allow_unused=True)
    return x if slope is None else x + slope


@habit("inner", holding(probe=lambda m: types.SimpleNamespace(at=torch.randn(4))))
def forces_at_a_held_point(m, x):
    point = m.probe.at.requires_grad_()
    (slope,) = torch.autograd.grad(m.linear(point).sin().sum(), point, create_graph=True, allow_unused=True)
    return x if slope is None else x * slope


@habit("inner")
def step_of_learning(m, x):
    (slope,) = torch.autograd.grad(m.linear(x.new_ones(4)).sin().sum(), m.linear.weight, create_graph=True)
    return F.linear(x, m.linear.weight - 0.3 * slope)


@habit("inner")
def functional_jvp(m, x):
    return x + torch.autograd.functional.jvp(lambda x: m.linear(x).sin(), x, x.cos(), create_graph=True)[1]


@habit("inner")
def func_grad(m, x):
    return x + torch.func.grad(lambda x: m.linear(x).sin().sum())(x)


@habit("other")
def writes_to_views(m, x):
    h = m.linear(x)
    h[:, :2].mul_(2)
    h.T[3] += x[:, 0]
    return h


@habit("other")
def fills_zeros(m, x):
    out = torch.zeros(len(x), 4, dtype=x.dtype)
    out[:, [3, 1]] = m.linear(x)[:, :2]
    return out.index_add_(1, torch.tensor([0, 0, 2, 1]), x)


@habit("other")
def branches(m, x):
    return torch.stack([m.linear(row) if row[0] > 0 else -row for row in x])


@habit("other")
def routes_by_a_mask(m, x):
    out, chosen = x.clone(), x[:, 1] > 0
    out[chosen] = m.linear(x[chosen])
    return out


@habit("other")
def checkpoints(m, x):
    return checkpoint(lambda h: m.linear(h).sin() * m.linear.bias, x, use_reentrant=False)


@habit("other")
def standardises_its_weight(m, x):
    return F.linear(x, F.batch_norm(m.linear.weight[None], None, None, training=True)[0], m.linear.bias)


@habit("other", holding(norm=lambda m: nn.BatchNorm1d(2).eval()))
def norm_with_a_permuted_cotangent(m, x):
    return m.norm(m.linear(x).view(-1, 2, 2)).transpose(1, 2).contiguous().flatten(1)


@habit("other")
def complex_power(m, x):
    return (m.linear(x).exp() ** torch.tensor(0.5 + 2j)).imag


def stacked(names, seed=0):
    """A model from (B, 3) to (B, 3) with these habits. Equal arguments give equal models."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        layers = [layer for name in names for layer in (HABITS[name](), nn.Tanh())]
        return nn.Sequential(nn.Linear(3, 4), *layers, nn.Linear(4, 3))


def reachable(value, seen=None):
    """A comparable picture of all that a value holds."""
    seen = {} if seen is None else seen
    if isinstance(value, str | int | float | bool | type | types.NoneType | types.FunctionType):
        return value
    if id(value) in seen:
        return id(value)
    seen[id(value)] = value
    if isinstance(value, torch.Tensor):
        facts = id(value), type(value), value.requires_grad, value.is_leaf and value.grad, value.tolist()
        return facts, reachable(vars(value), seen)
    if isinstance(value, dict):
        return [(key if isinstance(key, str | int) else id(key), reachable(item, seen)) for key, item in value.items()]
    if isinstance(value, list | tuple | set | collections.deque):
        return [reachable(item, seen) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    names = getattr(value, "__slots__", None) or getattr(value, "__dict__", ())
    return id(value), [(name, reachable(getattr(value, name), seen)) for name in names]
