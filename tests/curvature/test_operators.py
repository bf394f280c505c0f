"""The three curvature operators against dense matrices, kept as programs and computed again."""

import copy
import gc
import io
import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.autograd.functional import hessian, jacobian
from torch.func import functional_call
from torch.utils.data import DataLoader, TensorDataset

import funcgrad
from benchmarks import workloads
from funcgrad._programs.program import Program
from tests import references as ref
from tests.samples.reductions import flat

MAKERS = funcgrad.hessian_operator, funcgrad.ggn_operator, funcgrad.empirical_fisher_operator
budgets = pytest.mark.parametrize("max_memory", [None, 3000, 0])


def classifier(dropout=0.0):
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.GELU(), nn.Dropout(dropout), nn.Linear(4, 3))
    return model, torch.randn(11, 3), torch.randint(3, (11,))


def pieces(op):
    return op._sum.parts[0][1].pieces


def dense_references(model, x, y, loss):
    params = dict(model.named_parameters())
    point = funcgrad.ravel(params).detach()
    output = lambda flat: functional_call(model, funcgrad.unravel(flat, params), (x,))
    J = jacobian(output, point).flatten(0, -2)
    H = hessian(lambda out: loss(out, y), output(point)).reshape(len(J), len(J))
    rows = flat(ref.loop_grads(model, (x, y), lambda m, batch: loss(m(batch[0]), batch[1])))
    fisher = rows.T @ rows / (len(rows) if loss.reduction == "mean" else 1)
    return hessian(lambda flat: loss(output(flat), y), point), J.T @ H @ J, fisher


class Float32Tanh(nn.Module):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(lambda x: x.float().tanh().to(x.dtype), x, use_reentrant=False)


@budgets
def test_solvers_allow_for_a_coarser_dtype_inside_the_model(max_memory):
    model = nn.Sequential(nn.Linear(6, 12), Float32Tanh(), nn.Linear(12, 3))
    x, y, loss = torch.randn(11, 6), torch.randint(3, (11,)), nn.CrossEntropyLoss()
    H = funcgrad.hessian_operator(funcgrad.objective(model, (x, y), loss), max_memory=max_memory)
    model[1] = nn.Tanh()
    expected = dense_references(model, x, y, loss)[0]
    ref.assert_close(funcgrad.eigenpairs(H, 2).values, torch.linalg.eigvalsh(expected).flip(0)[:2], 1e-6)
    b = torch.ones(len(expected))
    ref.assert_close(funcgrad.solve(H.damped(3), b).x, torch.linalg.solve(expected + 3 * b.diag(), b), 1e-3)


@budgets
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("batch_size", [None, 4])
def test_against_dense_matrices(max_memory, reduction, batch_size):
    (model, x, y), loss = classifier(), nn.CrossEntropyLoss(reduction=reduction)
    data = DataLoader(TensorDataset(x, y), batch_size, shuffle=True) if batch_size else (x, y)
    f = funcgrad.objective(model, data, loss)
    for make, expected in zip(MAKERS, dense_references(model, x, y, loss)):
        op, buffer = make(f, max_memory=max_memory), io.BytesIO()
        ref.assert_close(op.to_dense(), expected)
        ref.assert_close(op @ torch.ones(39), expected.sum(1))
        op.save(buffer)
        ref.assert_close(funcgrad.load(io.BytesIO(buffer.getvalue())).to_dense(), expected)
        part = make(f, {"4.bias": f.params["4.bias"], "4.weight": f.params["4.weight"]}, max_memory=max_memory)
        order = [*range(36, 39), *range(24, 36)]
        ref.assert_close(part.to_dense(), expected[order][:, order])


@budgets
@pytest.mark.parametrize("make", MAKERS)
def test_it_stays_one_matrix(make, max_memory):
    model, x, y = classifier(dropout=0.3)
    model[0].bias.requires_grad_(False)
    op = make(funcgrad.objective(model, DataLoader(TensorDataset(x, y), 3, shuffle=True)), max_memory=max_memory)
    first, state = op.to_dense(), torch.get_rng_state()
    ref.assert_close(first, first.T)
    with torch.no_grad():
        for tensor in (x, y, *model.eval().parameters()):
            tensor.zero_()
    before = ref.fingerprint(model)
    ref.assert_close(op.to_dense(chunk_size=5), first)
    assert torch.equal(state, torch.get_rng_state()) and ref.fingerprint(model) == before


@pytest.mark.parametrize("max_memory", [None, 0])
def test_a_function_keeps_its_arguments_and_what_it_holds(max_memory):
    x, scale, held = torch.randn(3), torch.randn(3), (torch.randn(3),)
    expected = (6 * x * scale * held[0]).diag()
    f = lambda x, scale: (x**3 * scale * held[0]).sum()
    op = funcgrad.hessian_operator(f, x, args=(scale,), max_memory=max_memory)
    for tensor in (x, scale, *held):
        tensor.zero_()
    ref.assert_close(op.to_dense(), expected)


@pytest.mark.parametrize(("verify", "passes"), [(False, 1), (None, 3)])
def test_the_model_runs_once_and_is_let_go(verify, passes):
    (model, x, y), calls = classifier(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    op, alive = funcgrad.hessian_operator(funcgrad.objective(model, (x, y), verify=verify)), weakref.ref(model)
    op.to_dense()
    del model
    gc.collect()
    assert len(calls) == passes and alive() is None
    assert not any(t.requires_grad for t in pieces(op)[0].constants)


def test_max_memory_keeps_some_batches():
    model, x, y = classifier()
    f = funcgrad.objective(model, [(x, y)] * 6)
    each = sum(pieces(funcgrad.hessian_operator(f))[0].memory().values())
    kept = [isinstance(piece, Program) for piece in pieces(funcgrad.hessian_operator(f, max_memory=3.5 * each))]
    assert kept == [True] * 3 + [False] * 3


def test_attention_and_checkpoints_stay_recomputed():
    def held(length):
        work = workloads.language_model(1, length, 8, width=8, heads=2, depth=1)
        return work, sum(pieces(funcgrad.hessian_operator(funcgrad.objective(*work)))[0].memory().values())

    (work, short), (_, long) = held(256), held(1024)
    assert long < 4.1 * short
    op = funcgrad.hessian_operator(funcgrad.objective(*workloads.checkpointed(work)))
    assert "0 of 1 batches" in repr(op)


def test_batches_whose_labels_are_ignored():
    model, x, y = classifier()
    y[:5] = -100
    op = funcgrad.hessian_operator(funcgrad.objective(model, [(x[:4], y[:4]), (x[4:7], y[4:7]), (x[7:], y[7:])]))
    ref.assert_close(op.to_dense(), dense_references(model, x, y, nn.CrossEntropyLoss())[0])


class Doubled(torch.autograd.Function):
    """Its tangent goes through NumPy."""

    generate_vmap_rule = True
    forward = staticmethod(lambda x: 2 * x)
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda ctx, g: 2 * g)

    @staticmethod
    def jvp(ctx, tangent):
        with funcgrad._torch.levels.outside_transforms():
            return torch.from_numpy(2 * funcgrad._torch.levels.physical(tangent).numpy())


def test_code_that_cannot_be_recorded_is_computed_again():
    x = torch.randn(3)
    with pytest.warns(funcgrad.FallbackWarning, match="cannot be linearised"):
        op = funcgrad.hessian_operator(lambda x: Doubled.apply(x).pow(3).sum(), x)
    ref.assert_close(op @ torch.ones(3), 48 * x)
    with pytest.raises(funcgrad.TransformError, match="cannot be saved"):
        op.save(io.BytesIO())


def test_state_that_cannot_be_put_back_is_refused():
    numbers = itertools.count(1)
    op = funcgrad.hessian_operator(lambda x: (x**3).sum() * next(numbers), torch.ones(3), max_memory=0)
    with pytest.raises(RuntimeError, match="no longer the same matrix"):
        op @ torch.ones(3)


def test_gauss_newton_of_a_models_own_loss():
    config = hf.GPT2Config(vocab_size=7, n_positions=5, n_embd=4, n_layer=1, n_head=2)
    model, ids = hf.GPT2LMHeadModel(config).eval(), torch.randint(7, (2, 5))
    f = funcgrad.objective(model, {"input_ids": ids, "labels": ids})
    v = ref.direction(f.params)
    logits = lambda step: functional_call(model, {n: p + step * v[n] for n, p in f.params.items()}, ids).logits[:, :-1]
    p, slope = logits(0).softmax(-1), (logits(1e-7) - logits(-1e-7)) / 2e-7
    cotangent = p * (slope - (p * slope).sum(-1, keepdim=True)) / 8
    expected = torch.autograd.grad(model(ids).logits[:, :-1], list(model.parameters()), cotangent)
    ref.assert_close(funcgrad.ggn_operator(f) @ v, dict(zip(v, expected)), 1e-5)


@pytest.mark.parametrize("max_memory", [None, 0])
@pytest.mark.filterwarnings("ignore::funcgrad.FallbackWarning")
def test_gauss_newton_by_double_backward(max_memory):
    class Square(torch.autograd.Function):
        """An object among its arguments keeps it from being adapted."""

        forward = staticmethod(lambda ctx, x, _: (ctx.save_for_backward(x), x * x)[1])
        backward = staticmethod(lambda ctx, g: (2 * g * ctx.saved_tensors[0], None))

    model, (x,) = ref.sandwich(ref.Lambda(lambda m, x: Square.apply(x, m)))
    y, loss = torch.randn(5, 2), nn.MSELoss()
    op = funcgrad.ggn_operator(funcgrad.objective(model, (x, y), loss), max_memory=max_memory)
    ref.assert_close(op.to_dense(), dense_references(model, x, y, loss)[1])


def test_small_gpt_with_dropout_and_a_pattern():
    model, batch, loss = workloads.language_model(2, 6, 9, width=8, heads=2, depth=2)
    model.layers.insert(1, nn.Dropout(0.2))
    for layer in (model.layers[0], model.layers[2]):
        layer.mix.append(nn.Dropout(0.2))
    f = funcgrad.objective(model, batch, loss, params=["layers.0.mix.1.project_in.*"])
    torch.manual_seed(1)
    op = funcgrad.hessian_operator(f)

    def gradient(point):
        moved = copy.deepcopy(model)
        moved.load_state_dict(op.unravel(point), strict=False)
        torch.manual_seed(1)
        grads = ref.gradient(moved, batch, lambda m, batch: loss(m(batch[0]), batch[1]))
        return funcgrad.ravel([grads[name] for name in f.params])

    point = funcgrad.ravel(f.params)
    expected = torch.stack([gradient(point + step) - gradient(point - step) for step in 1e-5 * torch.eye(216)]) / 2e-5
    ref.assert_close(op.to_dense(), expected, 1e-7)
    found, (values, vectors) = funcgrad.eigenpairs(op, 4), torch.linalg.eigh(expected)
    ref.assert_close(found.values, values.flip(0)[:4], 1e-7)
    ref.assert_close((found.vectors * vectors.flip(1)[:, :4]).sum(0).abs(), torch.ones(4), 1e-7)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("max_memory", [None, 0])
def test_without_grad_mode(mode, max_memory):
    model, x, y = classifier()
    with mode():
        f = funcgrad.objective(model, (x.clone(), y))
        found = [make(f, max_memory=max_memory) @ torch.eye(39) for make in MAKERS]
    ref.assert_close(found, list(dense_references(model, x, y, nn.CrossEntropyLoss())))


def test_bad_input():
    model, x, y = classifier()
    penalised = funcgrad.objective(model, (x, y), lambda out, y: F.cross_entropy(out, y) + model[0].weight.norm())
    for f in (penalised, funcgrad.objective(model, (x,), forward=ref.bowl)):
        with pytest.raises(ValueError, match="no Gauss-Newton matrix"):
            funcgrad.ggn_operator(f)
    with pytest.raises(TypeError, match="params is missing"):
        funcgrad.hessian_operator(torch.sum)
    with pytest.raises(TypeError, match=r"funcgrad\.objective"):
        funcgrad.empirical_fisher_operator(model)
    with pytest.raises(ValueError, match="bytes"):
        funcgrad.hessian_operator(penalised, max_memory="1GB")


def test_a_complex_view_of_a_partly_written_tangent_is_linearised():
    f, x = lambda x: torch.fft.hfft(x).sin().sum(), torch.randn(6)
    op = funcgrad.hessian_operator(f, x)
    assert isinstance(pieces(op)[0], Program)
    ref.assert_close(op.to_dense(), torch.autograd.functional.hessian(f, x))


@pytest.mark.parametrize("names", ["w*", ["weight"], ("weight", "bias"), {"weight"}, {"weight": 0}.keys()], ids=repr)
def test_names_in_place_of_values_are_sent_to_objective(names):
    f = funcgrad.objective(torch.nn.Linear(3, 2), (torch.randn(4, 3), torch.randint(2, (4,))))
    hvp = lambda f, params: funcgrad.hvp(f, params, f.params)
    for call in (hvp, funcgrad.hessian_operator, funcgrad.ggn_operator, funcgrad.empirical_fisher_operator):
        with pytest.raises(TypeError, match=r"means the values.*objective\(model, data, params="):
            call(f, params=names)
