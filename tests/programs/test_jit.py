"""A jitted function gives what the function gives, by replaying it."""

import collections
import dataclasses
import gc
import importlib
import inspect
import io
import os
import random
import sys
import threading
import types
import typing
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, hessian, jacfwd, jvp, vmap

import funcgrad
from tests import references as ref
from tests.architectures import ARCHITECTURES
from tests.programs.replays import agrees, assert_same, replays


def network(*middle):
    return nn.Sequential(nn.Linear(3, 5), *middle, nn.Tanh(), nn.Linear(5, 4))


def labelled(count=6):
    return torch.randn(count, 3), torch.randint(4, (count,))


def detached(model):
    return {name: p.detach() for name, p in ref.trainable(model).items()}


def train(model):
    with torch.no_grad():
        for p in model.parameters():
            p.add_(torch.randn_like(p), alpha=0.05)


def loss_at(model, params, x, y):
    return F.cross_entropy(functional_call(model, params, (x,)), y)


def product(model, batch, v, **options):
    f = funcgrad.objective(model, batch, **options)
    return funcgrad.hvp(f, f.params, v)


CALLS = {
    "grads": lambda m, b, v: funcgrad.per_sample_grads(m, b),
    "grads in chunks": lambda m, b, v: funcgrad.per_sample_grads_and_losses(m, b, chunk_size=4),
    "norms": lambda m, b, v: funcgrad.per_sample_norms(m, b, per_param=True),
    "clipped sum": lambda m, b, v: funcgrad.clipped_grad_sum(m, b, max_norm=0.7),
    "clipped sum of batches": lambda m, b, v: funcgrad.clipped_grad_sum(m, iter([b, b]), max_norm=0.7),
    "moments": lambda m, b, v: funcgrad.grad_moments(m, b),
    "dots": lambda m, b, v: funcgrad.grad_dots(m, b, direction=v),
    "gram": lambda m, b, v: funcgrad.grad_gram(m, b),
    "sketch": lambda m, b, v: funcgrad.projected_grads(m, b, dim=8),
    "hvp": product,
    "hvp of a stack": lambda m, b, v: product(m, b, {k: torch.stack([t, t.sin(), t.cos()]) for k, t in v.items()}),
    "vmap(grad)": lambda m, b, v: vmap(
        grad(lambda p, x, y: loss_at(m, p, x[None], y[None])), (None, 0, 0), randomness="different"
    )(detached(m), *b),
    "jvp(grad)": lambda m, b, v: jvp(grad(lambda p: loss_at(m, p, *b)), (detached(m),), (v,)),
    "hessian": lambda m, b, v: jacfwd(grad(lambda x: loss_at(m, v, x, b[1])), randomness="same")(b[0]),
    "autograd.grad": lambda m, b, v: torch.autograd.grad(F.cross_entropy(m(b[0]), b[1]), list(m.parameters())),
}


@pytest.mark.parametrize("dropout", [0.0, 0.4])
@pytest.mark.parametrize("name", CALLS)
def test_calls_replay_on_new_data_weights_and_draws(name, dropout):
    model = network(nn.Dropout(dropout))

    def fn(batch, v):
        return CALLS[name](model, batch, v)

    step = funcgrad.jit(fn, model)
    replayed = []
    for _ in range(4):
        replayed.append(agrees(step, fn, labelled(), {k: torch.randn_like(p) for k, p in detached(model).items()}))
        train(model)
    assert replayed[2:] == [True, True]


def check_architecture(name):
    case = ARCHITECTURES[name]
    model, batch, forward = case.make()
    v = ref.direction(ref.trainable(model))
    calls = [
        (lambda batch: funcgrad.clipped_grad_sum(model, batch, forward=forward, max_norm=0.1), case.rows),
        (lambda batch: product(model, batch, v, forward=forward), case.hvp or "refused"),
    ]
    replayed = []
    for fn in [fn for fn, route in calls if route != "refused"]:
        step = funcgrad.jit(fn, model)
        for _ in range(2):
            agrees(step, fn, batch, tolerance=case.tolerance)
            train(model)
        replayed.append(agrees(step, fn, batch, tolerance=case.tolerance))
    return replayed


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_awkward_models_replay(name):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        replayed = check_architecture(name)
    # That model reads an activation into Python, so each change of the weights has to fail a guard.
    assert set(replayed) <= {name != "branch"}, {str(warning.message)[:200] for warning in caught}


def test_a_signature_in_a_closure_does_not_stop_the_replay():
    def scaled(x, path: os.PathLike[str] | None = None):
        return 2 * x

    signature = inspect.signature(scaled)
    fn = lambda x: scaled(x) if signature else x
    step = funcgrad.jit(fn)
    assert [agrees(step, fn, torch.randn(3)) for _ in range(3)][-1]


@pytest.mark.filterwarnings("ignore::funcgrad.FallbackWarning")
def test_torchs_cached_lists_hold_none_of_the_recorders_wrappers():
    """Importing the compiler reads them, and raised for the rest of the process."""
    getters = torch.overrides.get_default_nowrap_functions
    getters.cache_clear()
    funcgrad.jit(lambda x: x + len(getters()))(torch.ones(2))
    assert torch.Tensor.grad.__get__ in getters()


def test_the_types_that_other_code_has_named_do_not_stop_the_replay():
    assert typing.Optional[io.FileIO]  # noqa: UP045
    fn = lambda x: 2 * typing.cast(typing.Optional[torch.Tensor], x)  # noqa: UP045
    step = funcgrad.jit(fn)
    assert [agrees(step, fn, torch.randn(3)) for _ in range(3)][-1]


def test_a_counter_and_a_log_see_every_call():
    model = network()
    log = []
    count = 0

    @funcgrad.jit
    def step(batch):
        nonlocal count
        count += 1
        log.append("step")
        return funcgrad.clipped_grad_sum(model, batch, max_norm=1.0)

    with pytest.warns(funcgrad.FallbackWarning, match="changes `(count|log)`"):
        for _ in range(6):
            step(labelled())
    assert (count, len(log)) == (6, 6)


@pytest.mark.parametrize("draw", [lambda: np.random.default_rng().normal(), lambda: random.SystemRandom().gauss()])
def test_noise_from_fresh_entropy_is_never_repeated(draw):
    step = funcgrad.jit(lambda x: x + draw())
    with pytest.warns(funcgrad.FallbackWarning):
        assert len({step(torch.zeros(())).item() for _ in range(12)}) == 12


def test_an_objective_from_outside_is_used_in_a_replay():
    model = network()
    f = funcgrad.objective(model, labelled())
    fn = lambda v: funcgrad.hvp(f, f.params, v)
    step = funcgrad.jit(fn, model)
    replayed = []
    for _ in range(4):
        replayed.append(agrees(step, fn, {k: torch.randn_like(p) for k, p in f.params.items()}))
        train(model)
    assert replayed[2:] == [True, True]


def test_an_operator_is_applied_in_a_replay():
    model = network()
    op = funcgrad.hessian_operator(funcgrad.objective(model, labelled()))
    fn = lambda v: op @ v
    step = funcgrad.jit(fn)
    assert [agrees(step, fn, torch.randn(op.shape[0])) for _ in range(5)][3:] == [True, True]


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    value: torch.Tensor
    label: str


def test_arguments_and_results_keep_their_types():
    weight = nn.Parameter(torch.ones(3))

    def fn(pair, record, options):
        x = pair.first
        both = collections.OrderedDict(b=Pair(x * options["scale"], None), a=[Record(record.value + x, record.label)])
        return both, x.max(0), x.shape, 2.5, weight.detach(), x, hessian(lambda x: x.sin().prod())(pair.second)

    step = funcgrad.jit(fn)
    for turn in range(3):
        args = Pair(torch.randn(2, 3), torch.randn(2)), Record(torch.randn(3), "a"), {"scale": 3}
        assert agrees(step, fn, *args) == (turn > 1)
    assert step(*args)[5] is args[0].first


def test_results_share_no_memory_with_earlier_ones():
    fn = lambda x: (x + 0, x.clone(), torch.zeros(3), torch.tensor([1.0, 2.0]), x * 2, x * 2)
    step = funcgrad.jit(fn)
    x = torch.randn(3)
    for turn in range(3):
        assert agrees(step, fn, x) == (turn > 0)
        results = step(x)
        assert len({t.data_ptr() for t in (x, *results)}) == 7
        for t in results:
            t.fill_(9)


def test_slices_of_one_data_set_replay_at_any_offset():
    data = torch.randn(12, 3)
    fn = lambda x: jvp(lambda x: x[1:].t().sin() * data[0, 0], (x,), (x.t().contiguous().t(),))
    step = funcgrad.jit(fn)
    assert [agrees(step, fn, data[start : start + 3]) for start in (0, 3, 9)] == [False, False, True]


def test_writes_to_buffers_parameters_and_arguments_are_replayed():
    def make():
        torch.manual_seed(1)
        model = network(nn.BatchNorm1d(5))

        def fn(batch, total):
            grads = torch.autograd.grad(F.cross_entropy(model(batch[0]), batch[1]), list(model.parameters()))
            with torch.no_grad():
                torch._foreach_add_(list(model.parameters()), grads, alpha=-0.1)
            total[1:] += batch[0].sum()

        return model, fn, torch.zeros(3)

    model, fn, total = make()
    twin, twin_fn, twin_total = make()
    step = funcgrad.jit(fn, model)
    with replays() as found:
        for _ in range(4):
            batch = labelled()
            version = model[0].weight._version
            step(batch, total)
            twin_fn(batch, twin_total)
            assert model[0].weight._version > version
    assert len(found) == 2
    assert_same((model.state_dict(), total), (twin.state_dict(), twin_total))


def test_a_checkpoint_sees_its_own_dropout_mask_again():
    model = network(nn.Dropout(0.5))
    fn = lambda x: grad(lambda x: funcgrad.checkpoint(model, x).square().sum() * torch.rand(()))(x).detach()
    step = funcgrad.jit(fn, model)
    assert [agrees(step, fn, torch.randn(6, 3)) for _ in range(3)] == [False, False, True]


def test_a_generator_of_ones_own_moves_on():
    generator = torch.Generator().manual_seed(3)
    twin = torch.Generator().manual_seed(3)
    step = funcgrad.jit(lambda x: x + torch.randn(3, generator=generator))
    with replays() as found:
        for _ in range(3):
            assert torch.equal(step(torch.zeros(3)), torch.randn(3, generator=twin))
    assert len(found) == 1


def test_a_generator_that_the_function_makes_starts_anew():
    def fn(x, seed):
        generator = torch.Generator().manual_seed(seed)
        return torch.bernoulli(x, generator=generator) + torch.rand(9, generator=generator)

    step = funcgrad.jit(fn)
    assert [agrees(step, fn, torch.rand(9), seed) for seed in (1, 1, 1, 2)] == [False, False, True, False]


@pytest.mark.float32
def test_autocast_reads_the_present_weights():
    model = network()
    fn = lambda batch: funcgrad.per_sample_grads(model, batch)
    step = funcgrad.jit(fn, model)
    agrees(step, fn, labelled(), tolerance=1e-6)
    for turn in range(3):
        with torch.autocast("cpu", torch.bfloat16):
            assert agrees(step, fn, labelled(), tolerance=1e-6) == (turn > 1)
        train(model)


def test_errors_are_raised_by_later_calls_too():
    model = network()
    step = funcgrad.jit(lambda batch: funcgrad.clipped_grad_sum(model, batch, max_norm=1.0), model)
    for _ in range(2):
        step(labelled())
    x, y = labelled()
    with pytest.raises(FloatingPointError, match="sample 2"):
        step((x.index_fill(0, torch.tensor([2]), torch.nan), y))
    with pytest.raises(IndexError, match="out of bounds"):
        step((x, y + 10))
    with replays() as found:
        step((x, y))
    assert found


def test_inside_a_transform_the_function_itself_runs():
    step = funcgrad.jit(lambda x: x.sin().sum())
    x = torch.randn(2, 3)
    step(x[0])
    step(x)
    assert_same(vmap(grad(step))(x), x.cos())
    assert_same(funcgrad.hvp(step, x, x), -x.sin() * x)
    assert_same(funcgrad.jit(lambda x: step(x) * 2)(x), x.sin().sum() * 2)
    assert_same(torch.autograd.grad(step(x.requires_grad_()), x)[0], x.detach().cos())


def test_the_cache_is_bounded_and_warns_once():
    step = funcgrad.jit(lambda x, module: module(x).detach())
    kept = []
    with pytest.warns(funcgrad.FallbackWarning, match="keeps recording") as caught:
        for _ in range(64):
            module = nn.Linear(3, 1)
            x = torch.randn(3)
            assert torch.equal(step(x, module), module(x))
            kept.append(weakref.ref(module))
    gc.collect()
    assert len(caught) == 1
    assert sum(module() is not None for module in kept) <= 32


def test_it_keeps_neither_arguments_nor_results():
    step = funcgrad.jit(lambda x: x * 2)
    x = torch.randn(3)
    memories = [weakref.ref(t.untyped_storage()) for t in (x, step(x), step(x))]
    del x
    gc.collect()
    assert [memory() for memory in memories] == [None] * 3


def test_threads_share_a_jitted_function():
    step = funcgrad.jit(lambda x: x.cumsum(0) * len(x.tolist()) if len(x) == 1 else x.cumsum(0))
    right = []

    def work(size):
        for _ in range(20):
            x = torch.ones(size)
            right.append(torch.equal(step(x), torch.arange(1.0, size + 1)))

    threads = [threading.Thread(target=work, args=(size,)) for size in (1, 2, 2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert right == [True] * 80


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_torch_is_left_as_it_was(error):
    def fn(x):
        raise error

    before = dict(vars(torch.Tensor)), torch.tensor_split, torch.manual_seed.__code__
    with pytest.raises(error):
        funcgrad.jit(fn)(torch.ones(1))
    assert (dict(vars(torch.Tensor)), torch.tensor_split, torch.manual_seed.__code__) == before
    assert torch.is_autocast_cache_enabled() and not torch._C._len_torch_dispatch_stack()


def test_python_is_left_as_it_was():
    def tracer(frame, event, argument):
        return None

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        funcgrad.jit(lambda x: x * len(importlib.import_module("colorsys").__name__))(torch.ones(1))
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
    assert gc.isenabled() and {type(sys.modules[name]) for name in ("sys", "torch", "colorsys")} == {types.ModuleType}


def test_hugging_face_models_with_adapters_replay():
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))
    model = peft.get_peft_model(llama, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    fn = lambda batch: funcgrad.clipped_grad_sum(model, batch, max_norm=0.1)
    step = funcgrad.jit(fn, model)
    batches = [{"input_ids": ids, "labels": ids, "attention_mask": ids >= 0} for ids in torch.randint(9, (4, 2, 5))]
    assert [agrees(step, fn, batch, tolerance=1e-6) for batch in batches[:3]] == [False, False, True]
    model.base_model.model.model.layers[0].self_attn.q_proj.scaling["default"] = 3.0
    assert not agrees(step, fn, batches[3], tolerance=1e-6)


def test_bad_arguments():
    with pytest.raises(TypeError, match="Pass the function itself"):
        funcgrad.jit(torch.ones(1))
    with pytest.raises(TypeError, match="modules holds a Tensor"):
        funcgrad.jit(torch.sin, torch.ones(1))


def test_another_librarys_collection_callback_waits_until_a_recording_ends():
    """torch.compile collects garbage, and the callback's counter would look like the function's own state."""
    ran_inside = []
    callback = lambda phase, info: ran_inside.append(sys.gettrace() is not outside)
    outside = sys.gettrace()
    gc.callbacks.append(callback)
    step = funcgrad.jit(lambda x: x + gc.collect(0))
    with pytest.warns(funcgrad.FallbackWarning, match="gc.collect"):
        for _ in range(3):
            step(torch.ones(3))
    gc.collect(0)
    gc.callbacks.remove(callback)
    assert set(ran_inside) == {False}
