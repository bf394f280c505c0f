import copy
import functools
import itertools
import random
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, jacfwd, jacrev, jvp, vjp, vmap
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint as imported_early
from torch.utils.checkpoint import checkpoint_sequential

import funcgrad
from tests import references as ref
from tests.compositions import compose


def directly(fn, *args, **kwargs):
    return fn(*args, **kwargs)


CHECKPOINTS = {
    "ours": funcgrad.checkpoint,
    "stock": functools.partial(imported_early, use_reentrant=False),
    "reentrant": functools.partial(imported_early, use_reentrant=True),
}


def same_with_and_without(compute, checkpoint=funcgrad.checkpoint, tolerance=1e-10):
    results = []
    for wrap in (checkpoint, directly):
        torch.manual_seed(1)
        with funcgrad.composable():
            results.append((compute(wrap), torch.rand(2)))
    ref.assert_close(results[0][0], results[1][0], tolerance)
    assert torch.equal(results[0][1], results[1][1]), "the generator must end where it would without a replay"


class Holder:
    def __init__(self, w):
        self.parts = {"w": (w,)}

    def apply(self, x):
        return (x @ self.parts["w"][0]).sin()


CAPTURES = {
    "closure": lambda w: lambda x: (x @ w).sin(),
    "partial": lambda w: functools.partial(lambda w, x: (x @ w).sin(), w),
    "default": lambda w: lambda x, w=w: (x @ w).sin(),
    "method": lambda w: Holder(w).apply,
    "attribute": lambda w: ref.Lambda(lambda m, x: (x @ m.w).sin(), w=w),
}


@pytest.mark.parametrize("how", CAPTURES)
def test_captured_tensors_get_their_derivatives(how):
    x, w = torch.randn(4, 3), torch.randn(3, 3)

    def compute(wrap):
        loss = lambda w, x: wrap(CAPTURES[how](w.cos()), x).square().sum()
        leaf = w.clone().requires_grad_()
        plain = torch.autograd.grad(loss(leaf, x), leaf)
        return plain, vmap(grad(loss), (None, 0))(w, x), jacfwd(grad(loss))(w, x)

    same_with_and_without(compute)


def test_a_loop_variable_is_the_one_of_its_own_turn():
    weights, x = torch.randn(3, 2, 2), torch.randn(2)

    def loss(wrap, weights):
        h = x
        for i in range(3):
            h = wrap(lambda h: (h @ weights[i]).tanh(), h)  # noqa: B023
        return h.sum()

    same_with_and_without(lambda wrap: grad(functools.partial(loss, wrap))(weights))


def test_containers_keywords_and_other_leaves():
    def block(parts, *, scale, name):
        y = (parts["a"] * parts["b"][0]).sin() * scale
        return {"y": y, "index": y.argmax(), "name": name, "same": parts["a"], "nothing": None}

    def loss(wrap, a, b):
        out = wrap(block, {"a": a, "b": [b, 3]}, scale=a.sum(), name="n")
        assert (out["name"], out["nothing"], out["index"].dtype) == ("n", None, torch.int64)
        return (out["y"] * out["same"]).sum()

    args = torch.randn(2, 4, 3)
    same_with_and_without(lambda wrap: vmap(grad(functools.partial(loss, wrap), (0, 1)))(*args))


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("script", [False, True])
def test_functional_call_replays_with_the_weights_passed(kind, script):
    block = nn.Sequential(nn.Linear(3, 3), nn.SiLU(), nn.Linear(3, 3))
    block, x = torch.jit.script(block) if script else block, torch.randn(4, 3)

    def compute(wrap):
        net = ref.Lambda(lambda m, x: wrap(m.block, x).square().sum(), block=block)
        others = {name: torch.randn_like(p).requires_grad_() for name, p in net.named_parameters()}
        plain = torch.autograd.grad(functional_call(net, others, (x,)), list(others.values()))
        return plain, vmap(grad(lambda p, x: functional_call(net, p, (x,))), (None, 0))(others, x)

    same_with_and_without(compute, CHECKPOINTS[kind])


def noisy(wrap, w, x):
    return wrap(lambda h: F.dropout((h @ w).sin(), 0.5) * wrap(F.dropout, w[0], 0.3), x).cos()


def noisy_loss(wrap):
    return lambda w, x: noisy(wrap, w, x).sum()


def pulled_back_later(wrap, w, x):
    return vmap(vjp(lambda w: noisy(wrap, w, x[0]), w)[1])(torch.eye(6))


WITH_DROPOUT = {
    "different": lambda wrap, w, x: vmap(grad(noisy_loss(wrap)), (None, 0), randomness="different")(w, x),
    "same": lambda wrap, w, x: vmap(grad(noisy_loss(wrap)), (None, 0), randomness="same")(w, x),
    "nothing batched": lambda wrap, w, x: vmap(lambda _: grad(noisy_loss(wrap))(w, x[0]), randomness="different")(x),
    "grad of vmap": lambda wrap, w, x: grad(
        lambda w: vmap(noisy_loss(wrap), (None, 0), randomness="different")(w, x).square().sum()
    )(w),
    "jacrev": lambda wrap, w, x: jacrev(functools.partial(noisy, wrap))(w, x),
    "vmapped pullback": pulled_back_later,
    "forward over reverse": lambda wrap, w, x: jvp(lambda w: grad(noisy_loss(wrap))(w, x), (w,), (w.cos(),)),
    "transposed": lambda wrap, w, x: grad(lambda w: wrap(lambda h: F.dropout((h @ w).T, 0.5).sin(), x).sum())(w),
}


@pytest.mark.parametrize("name", WITH_DROPOUT)
def test_dropout_is_replayed(name):
    w, x = torch.randn(6, 6), torch.randn(4, 6)
    same_with_and_without(lambda wrap: WITH_DROPOUT[name](wrap, w, x))


@pytest.mark.float32
def test_autocast_is_replayed():
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)

    def compute(wrap):
        with torch.autocast("cpu"):
            y = wrap(lambda x: layer(layer(x).tanh()), x)
        assert y.dtype == torch.bfloat16
        return torch.autograd.grad(y.float().square().sum(), layer.weight)

    same_with_and_without(compute, tolerance=1e-2)


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("call", ["grads", "hvp", "own"])
def test_intermediate_values_are_dropped(kind, call):
    """`exp` saves its result, so that memory lives as long as the block's graph."""
    storages, alive = [], []

    def block(h):
        inner = h.exp()
        with torch._C.DisableTorchFunction():
            storages.append(weakref.ref(torch.func.debug_unwrap(inner).untyped_storage()))
        return inner.sin()

    def survivors(wrap):
        def middle(h):
            h = wrap(block, h)
            alive.append(storages[-1]() is not None)
            return h

        model, batch = ref.sandwich(middle)
        # Verification would run last, and its double backward takes no checkpoint.
        f = funcgrad.objective(model, batch, forward=ref.bowl, verify=False)
        if call == "grads":
            funcgrad.per_sample_grads(model, batch, forward=ref.bowl, verify=False)
        elif call == "hvp":
            funcgrad.hvp(f, f.params, f.params)
        else:
            with funcgrad.composable():
                vmap(grad(lambda x: model(x).sum()))(batch[0])
        return alive[-1]

    assert survivors(directly)
    assert not survivors(CHECKPOINTS[kind])


def test_checkpoint_sequential():
    layers = nn.Sequential(*(part for _ in range(3) for part in (nn.Linear(4, 4), nn.Tanh())))
    plain, batch = ref.sandwich(layers)
    model = copy.deepcopy(plain)
    model.fn = lambda m, x: m.last(checkpoint_sequential(m.middle, 3, m.first(x), use_reentrant=False))
    ref.assert_close(funcgrad.per_sample_grads(model, batch, forward=ref.bowl), ref.loop_grads(plain, batch))


def test_stock_checkpoint_still_raises_under_transforms():
    with pytest.raises(RuntimeError, match="saved tensor hooks"):
        grad(lambda x: CHECKPOINTS["stock"](torch.sin, x).sum())(torch.ones(2))


def hidden(w):
    unsearched = itertools.repeat(w)
    return lambda h: h * next(unsearched)


HAZARDS = {
    "changes its input": lambda w: lambda h: h.mul_(w).sin(),
    "BatchNorm": lambda w: nn.BatchNorm1d(3),
    "ran before it": lambda w: lambda h: torch.autograd.grad((h * w).sin().sum(), w, create_graph=True)[0],
    "generator of its own": lambda w: lambda h: h.sin() * torch.rand(3, generator=torch.Generator().manual_seed(0)),
    "Python or NumPy": lambda w: lambda h: h.sin() * (random.random() < 2),
    "neither among its arguments": hidden,
}


@pytest.mark.parametrize("cause", HAZARDS)
def test_what_cannot_be_replayed_runs_uncheckpointed(cause):
    x, w = torch.randn(4, 3), torch.randn(3, requires_grad=True)
    with pytest.warns(funcgrad.FallbackWarning, match=cause):
        same_with_and_without(lambda wrap: torch.autograd.grad(wrap(HAZARDS[cause](w), x * w).cos().sum(), w))


def by_autograd(loss):
    return lambda p: torch.autograd.grad(loss(p), p, create_graph=True)[0]


def by_new_leaf(loss):
    return lambda p: by_autograd(loss)(p.detach().requires_grad_()) * p


@pytest.mark.parametrize("gradient", [grad, jacfwd, by_autograd, by_new_leaf])
@pytest.mark.parametrize("outer", ["autograd", "grad", "jvp grad", "grad grad", "vmap grad", "grad jvp"])
def test_a_step_that_takes_a_gradient(gradient, outer):
    x, rates, start = torch.randn(8, 3), torch.rand(5), torch.randn(3)

    def final(every, x, rates, start):
        def step(p, rate):
            return p - rate * gradient(lambda p: (x @ p).tanh().square().mean())(p), None

        return funcgrad.scan(step, start.sin(), rates, checkpoint_every=every)[0].square().sum()

    def derivative(every):
        if outer == "autograd":
            leaves = [t.clone().requires_grad_() for t in (x, rates, start)]
            return torch.autograd.grad(final(every, *leaves), leaves)
        return compose(functools.partial(final, every), [x, rates, start], outer.split()[::-1], [True, False, True])

    if outer == "grad jvp" and gradient in (by_autograd, by_new_leaf):
        # Autograd cannot follow a tensor directly under `jvp`, with or without a checkpoint.
        outer = "grad jvp grad"
    ref.assert_close(derivative(2), derivative(None), 1e-10)


@pytest.mark.parametrize("gradient", [grad, by_autograd])
def test_steps_that_take_gradients_keep_no_activations(gradient):
    x, activations = torch.randn(8, 3), []

    def loss(p):
        hidden = (x @ p).tanh()
        activations.append(StorageWeakRef(torch.func.debug_unwrap(hidden).untyped_storage()))
        return hidden.square().mean()

    def kept(every):
        activations.clear()
        step = lambda p, rate: (p - rate * gradient(loss)(p), None)
        final = funcgrad.scan(step, torch.ones(3, requires_grad=True), torch.rand(6), checkpoint_every=every)[0]
        assert final.requires_grad
        return sum(not storage.expired() for storage in activations)

    assert (kept(None), kept(2)) == (6, 0)


def test_an_inner_transform_of_a_tensor_that_cannot_be_swapped():
    def outer(wrap, w):
        holder = Holder(w * 2)
        return wrap(lambda h: h * grad(lambda w: w.sin().sum())(holder.parts["w"][0]), w).sum()

    with warnings.catch_warnings(action="ignore", category=funcgrad.FallbackWarning):
        same_with_and_without(lambda wrap: grad(functools.partial(outer, wrap))(torch.randn(3)))


def test_the_warning_of_a_scan_names_the_step():
    def noisy_step(carry, x):
        return carry * x * (random.random() < 2), None

    with pytest.warns(funcgrad.FallbackWarning, match=r"noisy_step at .*test_checkpoint\.py") as caught:
        funcgrad.scan(noisy_step, torch.ones(2, requires_grad=True), torch.rand(4), checkpoint_every=2)
    assert caught[0].filename == __file__


def test_a_replay_that_differs_is_refused():
    counter, x = iter(range(1, 9)), torch.randn(3, requires_grad=True)
    y = funcgrad.checkpoint(lambda h: h.sin() * next(counter), x)
    with pytest.raises(funcgrad.TransformError, match="other values"):
        y.sum().backward()


def test_bad_function():
    with pytest.raises(TypeError, match=r"checkpoint\(fn, x\)"):
        funcgrad.checkpoint(torch.ones(2))


@pytest.mark.float32
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_checkpointed_transformer_with_samples_on_axis_one():
    parts = {
        "embed": nn.Embedding(1000, 512),
        "net": nn.Transformer(d_model=512, nhead=8, num_encoder_layers=6),
        "head": nn.Linear(512, 1000),
    }
    source, target = torch.randint(1000, (2, 10, 2))

    def build(wrap):
        return ref.Lambda(lambda m, source, target: m.head(wrap(m.net, m.embed(source), m.embed(target))), **parts)

    def shifted(call, source, target):
        return F.cross_entropy(call(source, target[:-1]).flatten(0, 1), target[1:].flatten())

    def ours(wrap):
        return funcgrad.per_sample_grads(
            build(wrap), (source, target), forward=lambda m, batch: shifted(m, *batch), batch_dim=1
        )

    def own(wrap):
        def loss(params, buffers, model, source, target):
            call = lambda *inputs: functional_call(model, (params, buffers), inputs)
            return shifted(call, source[:, None], target[:, None])

        model = build(wrap)
        params = {name: p.detach() for name, p in model.named_parameters()}
        return vmap(grad(loss), in_dims=(None, None, None, 1, 1), randomness="different")(
            params, {}, model, source, target
        )

    for compute in (ours, own):
        same_with_and_without(compute, CHECKPOINTS["stock"], 1e-5)


def test_a_table_that_computes_its_entries_is_left_alone():
    class Registry(dict):
        def __getitem__(self, key):
            return super().__getitem__(key)()

    registry, x = Registry(tanh=nn.Tanh), torch.randn(3, requires_grad=True)
    funcgrad.checkpoint(lambda x: registry["tanh"](x), x).sum().backward()
    assert list(registry.values()) == [nn.Tanh]
    assert torch.allclose(x.grad, 1 - x.tanh() ** 2)
