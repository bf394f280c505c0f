import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import funcgrad
from funcgrad import per_sample_grads
from funcgrad._engine import budget
from tests import references as ref

ROUTES = {"vmap": torch.tanh, "loop": lambda h: h.tanh() * h.detach().unique().isfinite().all()}
each_route = pytest.mark.parametrize("route", ROUTES)


def expecting(route):
    return pytest.warns(funcgrad.FallbackWarning) if route == "loop" else nullcontext()


@each_route
@pytest.mark.parametrize("chunk_size", [None, 1, 2, 99])
def test_gradients_and_losses_in_any_chunks(route, chunk_size):
    model, batch = ref.sandwich(ROUTES[route])
    with expecting(route):
        grads, losses = funcgrad.per_sample_grads_and_losses(model, batch, forward=ref.bowl, chunk_size=chunk_size)
    ref.assert_close(grads, ref.loop_grads(model, batch))
    ref.assert_close(losses, (model(*batch) - 0.4).square().mean(1))
    assert not any(t.requires_grad for t in [losses, *grads.values()])


@each_route
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_under_no_grad_and_inference_mode(route, mode):
    model, batch = ref.sandwich(ROUTES[route])
    expected = ref.loop_grads(model, batch)
    with mode(), expecting(route):
        torch.manual_seed(0)
        grads = per_sample_grads(*ref.sandwich(ROUTES[route]), forward=ref.bowl)
    ref.assert_close(grads, expected)


@each_route
def test_dropout(route):
    model, batch = ref.sandwich(lambda h: F.dropout(ROUTES[route](h).repeat(8, 1), 0.5))
    twins = (batch[0][:1].expand(4, -1),)
    run = lambda **options: per_sample_grads(model, twins, forward=ref.bowl, chunk_size=3, **options)["first.bias"]
    with expecting(route):
        different, same = run(), run(randomness="same")
    assert len(different.unique(dim=0)) == 4
    ref.assert_close(same, same[:1].expand(4, -1))
    with pytest.raises(funcgrad.TransformError, match='randomness="error"'):
        run(randomness="error")


@each_route
def test_differentiating_the_gradients(route):
    model, batch = ref.sandwich(ROUTES[route])
    params = ref.trainable(model)
    size = lambda grads: sum(r.square().sum() for r in grads)
    one = lambda i: torch.autograd.grad(
        ref.bowl(model, (batch[0][i : i + 1],)), list(params.values()), create_graph=True
    )
    expected = ref.grad_by_name(sum(size(one(i)) for i in range(5)), params)
    with expecting(route):
        grads = per_sample_grads(model, batch, forward=ref.bowl, create_graph=True, chunk_size=2)
        outer = torch.func.grad(lambda p: size(per_sample_grads(model, batch, forward=ref.bowl, params=p).values()))(
            params
        )
    ref.assert_close(ref.grad_by_name(size(grads.values()), params), expected)
    ref.assert_close(outer, expected)


def test_inside_vmap():
    model, _ = ref.sandwich(torch.tanh)
    x = torch.randn(2, 4, 3)
    grads = torch.vmap(lambda x: per_sample_grads(model, (x,), forward=ref.bowl))(x)
    ref.assert_close({n: r.flatten(0, 1) for n, r in grads.items()}, ref.loop_grads(model, (x.flatten(0, 1),)))
    assert not any(r.requires_grad for r in grads.values())


def test_no_activation_outlives_the_call():
    seen = []
    model, batch = ref.sandwich(lambda h: seen.append(weakref.ref(h)) or h.tanh())
    gc.disable()
    try:
        grads = per_sample_grads(model, batch, forward=ref.bowl, params=ref.trainable(model))
        assert grads and {alive() for alive in seen} == {None}
    finally:
        gc.enable()


def test_out_is_overwritten():
    model, batch = ref.sandwich(torch.tanh)
    model.spare = nn.Embedding(2, 2)
    out = {name: grads.fill_(torch.nan) for name, grads in per_sample_grads(model, batch, forward=ref.bowl).items()}
    places = [grads.data_ptr() for grads in out.values()]
    assert per_sample_grads(model, batch, forward=ref.bowl, out=out, chunk_size=2) is out
    assert places == [grads.data_ptr() for grads in out.values()]
    ref.assert_close(out, ref.loop_grads(model, batch))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda out: {"weight": out["weight"]}, 'no entry "bias"'),
        (lambda out: out | {"bias": out["bias"][:2]}, r'out\["bias"\] is \(\(2, 2\)'),
        (lambda out: out | {"bias": out["bias"].half()}, "float16"),
        (lambda out: out | {"bias": out["bias"][:1].expand(4, 2)}, "contiguous"),
        (lambda out: list(out.values()), "not a dict"),
    ],
)
def test_bad_out_is_left_alone(spoil, message):
    out = {"weight": torch.ones(4, 2, 3), "bias": torch.ones(4, 2)}
    with pytest.raises((ValueError, TypeError), match=message):
        per_sample_grads(nn.Linear(3, 2), (torch.randn(4, 3),), forward=ref.bowl, out=spoil(out))
    assert all((grads == 1).all() for grads in out.values())


@pytest.mark.parametrize("create_graph", [False, True])
def test_empty_batch(create_graph):
    batch = torch.zeros(0, 3), torch.zeros(0).long()
    grads, losses = funcgrad.per_sample_grads_and_losses(nn.Linear(3, 2), batch, create_graph=create_graph)
    assert (grads["weight"].shape, grads["bias"].shape, losses.shape) == ((0, 2, 3), (0, 2), (0,))


def test_too_large_is_refused_before_any_work():
    batch = torch.zeros(1, 1000).expand(10**7, -1)
    with pytest.raises(MemoryError, match=r"10,000,000 samples need 74,580.3 GiB.*params="):
        per_sample_grads(nn.Linear(1000, 1000), batch, forward=lambda *_: pytest.fail("the model ran"))


def test_chunks_shrink_to_free_memory(monkeypatch):
    finished = []
    model, _ = ref.sandwich(torch.tanh, width=100)
    batch = (torch.randn(40, 10, 3),)
    monkeypatch.setattr(budget, "ALWAYS_FITS", 0)
    monkeypatch.setattr(budget, "free_bytes", lambda device: 600_000)
    grads = per_sample_grads(model, batch, forward=lambda m, b: (ref.bowl(m, b), finished.append(1))[0])
    assert 4 < len(finished) < 20
    ref.assert_close(grads, ref.loop_grads(model, batch))


def test_hooks_that_change_gradients():
    def doubled(h):
        h.register_hook(lambda g: 2 * g)
        return h.tanh()

    model, batch = ref.sandwich(doubled)
    model.last.weight.register_hook(lambda g: g.clamp(max=0.1))
    ref.assert_close(per_sample_grads(model, batch, forward=ref.bowl), ref.loop_grads(model, batch))


@pytest.mark.float32
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_half_precision(dtype):
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.GroupNorm(2, 4), nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2)).to(
        dtype
    )
    batch = (torch.randn(3, 2, 6, dtype=dtype),)
    with torch.autocast("cpu", enabled=dtype == torch.float32):
        grads = per_sample_grads(model, batch, forward=ref.bowl)
    assert {grad.dtype for grad in grads.values()} == {dtype}
    exact = ref.loop_grads(model.float(), (batch[0].float(),))
    ref.assert_close({name: grad.float() for name, grad in grads.items()}, exact, 0.03)


def test_progress(capsys):
    per_sample_grads(*ref.sandwich(torch.tanh), forward=ref.bowl, chunk_size=2, progress=True)
    assert "5/5" in capsys.readouterr().err


@pytest.mark.parametrize("option", [{"chunk_size": 0}, {"chunk_size": 1.5}, {"randomness": "all"}, {"batch_dim": None}])
def test_bad_options(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        per_sample_grads(*ref.sandwich(torch.tanh), forward=ref.bowl, **option)


def test_the_input_of_a_checkpoint_does_not_outlive_the_call():
    seen = []

    def layer(h):
        seen.append(StorageWeakRef(torch.func.debug_unwrap(h).untyped_storage()))
        return funcgrad.checkpoint(torch.tanh, h)

    funcgrad.per_sample_grads(*ref.sandwich(layer), forward=ref.bowl)
    gc.collect()
    assert seen
    assert all(storage.expired() for storage in seen)
