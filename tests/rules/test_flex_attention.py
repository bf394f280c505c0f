"""`flex_attention` against dense attention, whose mods are applied to whole matrices by broadcasting."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, and_masks, create_block_mask, flex_attention

import funcgrad
from funcgrad._runtime import tuning
from tests.compositions import COMPOSITIONS, compose
from tests.primitives.test_attention import SECOND_ORDER, Watch
from tests.references import assert_close, direction, double_backward, loop_grads


def dense(q, k, v, score_mod=None, mask_mod=None, statistics=False):
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    position = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    seen = torch.tensor(True) if mask_mod is None else mask_mod(*position)
    scores = scores if score_mod is None else score_mod(scores, *position)
    weights = torch.where(seen, scores, -math.inf).exp()
    total = weights.sum(-1, keepdim=True)
    output = weights / (total + (total == 0)) @ v
    return (output, total[..., 0].log()) if statistics else output


def flex(q, k, v, score_mod=None, mask_mod=None, statistics=False, tile=4):
    shape = *q.shape[:3], k.shape[2]
    mask = mask_mod and create_block_mask(mask_mod, *shape, "cpu", tile)
    if not statistics:
        return flex_attention(q, k, v, score_mod, mask, enable_gqa=True)
    output, aux = flex_attention(q, k, v, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
    return output, aux.lse


def causal(b, h, i, j):
    return i >= j


def window(size):
    return and_masks(causal, lambda b, h, i, j: i - j < size)


MASKS = {
    "none": lambda documents: None,
    "window": lambda documents: window(5),
    "window and sinks": lambda documents: lambda b, h, i, j: (i >= j) & ((i - j < 3 + h) | (j < 2)),
    "documents": lambda documents: lambda b, h, i, j: documents[b, i] == documents[b, j],
    "blind rows": lambda documents: lambda b, h, i, j: (i - 9 > j) & (documents[b, j] != 1),
}
SCORES = {
    "none": lambda table: None,
    "soft cap": lambda table: lambda s, b, h, i, j: 2 * torch.tanh(s / 2),
    "relative bias": lambda table: lambda s, b, h, i, j: s + table[h, (i - j).clamp(-2, 2) + 2],
    "learned cap and slope": lambda table: (
        lambda s, b, h, i, j: (s * table.exp()[h, b]).sin() + table[0, 3] * (i - j) / 9
    ),
    "masks by itself": lambda table: lambda s, b, h, i, j: torch.where(j % 3 == 0, s * table[h, 0], -math.inf),
    "ignores the score": lambda table: lambda s, b, h, i, j: table[h, j % 5],
}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(tuning, "FLEX_QUERIES", tuning.PerDevice(8, 8))
    monkeypatch.setattr(tuning, "FLEX_SCORES", tuning.PerDevice(250, 250))


def compare(score, mask, steps, batched, rows=19, columns=19, shared_heads=2, statistics=False, tile=4):
    torch.manual_seed(0)
    args = [torch.randn(2, 2, rows, 3), torch.randn(2, shared_heads, columns, 3)]
    args += [torch.randn(2, shared_heads, columns, 2), torch.randn(2, 5) / 2]
    args.append(torch.randint(3, (2, max(rows, columns))).sort().values)

    def call(fn, **options):
        return lambda q, k, v, table, ids: fn(q, k, v, SCORES[score](table), MASKS[mask](ids), statistics, **options)

    with funcgrad.composable():
        ours = compose(call(flex, tile=tile), args, steps, batched)
    assert_close(ours, compose(call(dense), args, steps, batched), 1e-9)


@settings(max_examples=15)
@given(
    score=st.sampled_from(list(SCORES)),
    mask=st.sampled_from(list(MASKS)),
    steps=st.sampled_from([(), ("grad",), ("jvp",), ("grad", "vmap"), *SECOND_ORDER]),
    batched=st.lists(st.booleans(), min_size=5, max_size=5).filter(any),
    rows=st.sampled_from([1, 8, 19]),
    columns=st.sampled_from([1, 16, 19]),
    shared_heads=st.sampled_from([1, 2]),
    tile=st.sampled_from([4, (3, 5), (16, 2), 128]),
)
def test_matches_dense_attention(small_blocks, score, mask, steps, batched, rows, columns, shared_heads, tile):
    compare(score, mask, steps, batched, rows, columns, shared_heads, tile=tile)


@pytest.mark.parametrize("steps", COMPOSITIONS, ids="-".join)
def test_every_composition_with_the_log_sum_exp(steps):
    batched = [True, False, False, True, True]
    compare("learned cap and slope", "documents", steps, batched, rows=6, columns=6, statistics=True, tile=2)


@pytest.mark.parametrize("mask", ["window", "window and sinks", "documents", "blind rows"])
@pytest.mark.parametrize("score", ["soft cap", "relative bias"])
def test_products_over_several_blocks(small_blocks, score, mask):
    compare(score, mask, ("grad", "jvp"), None)


class Net(nn.Module):
    """Its mods close over the loop's variable and read `self`, so they would be wrong if called after `forward`."""

    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.slopes = nn.Parameter(torch.randn(2, 2) / 4)

    def forward(self, x, ids):
        for depth, layer in enumerate(self.layers):
            q = layer(x).unflatten(2, (2, 2)).transpose(1, 2)
            bias = lambda s, b, h, i, j: s + self.slopes[depth][h] * (i - j)  # noqa: B023
            x = x + self.attend(q, q.sin(), q, bias, MASKS["documents"](ids)).transpose(1, 2).flatten(2)
        return x


def twins(attend=flex):
    ours, plain = Net(attend), Net(dense)
    plain.load_state_dict(ours.state_dict())
    return ours, plain, (torch.randn(3, 9, 4), torch.randint(3, (3, 9)).sort().values)


def forward(model, batch):
    return (model(*batch) - 0.4).square().mean()


@pytest.mark.parametrize(
    "wrap",
    [lambda fn: fn, torch.compile, lambda fn: lambda *args: funcgrad.checkpoint(fn, *args)],
    ids=["plain", "compiled", "checkpointed"],
)
def test_a_model_with_a_learned_bias_and_documents(wrap):
    ours, plain, batch = twins(wrap(flex))
    assert_close(funcgrad.per_sample_grads(ours, batch, forward=forward), loop_grads(plain, batch, forward))
    f = funcgrad.objective(ours, batch, forward=forward)
    v = direction(f.params)
    assert_close(funcgrad.hvp(f, f.params, v), double_backward(plain, batch, v, forward))


@pytest.mark.parametrize(("name", "is_long"), [("hessian_operator", True), ("ggn_operator", False)])
def test_operators_and_their_files(name, is_long, tmp_path, monkeypatch):
    monkeypatch.setattr(funcgrad._rules.flex_attention, "_MOST_SHORT_KEYS", 8 if is_long else 9)
    ours, plain, batch = twins()
    predict, loss = lambda model, batch: model(*batch), lambda y, batch: y.square().mean()
    operator, expected = (
        getattr(funcgrad, name)(funcgrad.objective(m, batch, loss, forward=predict)) for m in (ours, plain)
    )
    v = torch.randn(44)
    with Watch() as watch:
        product = operator @ v
    assert_close(product, expected @ v)
    assert ("aten._softmax.default" in watch.operators) == is_long, "only a short one keeps its scores"
    operator.save(tmp_path / "operator")
    assert_close(funcgrad.load(tmp_path / "operator") @ v, expected @ v)


@pytest.mark.float32
@pytest.mark.parametrize("steps", SECOND_ORDER[:2], ids="-".join)
def test_memory_is_linear_and_masked_blocks_are_skipped(steps):
    class Count(Watch):
        scores = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.scores += (
                args[0].numel() * (op is torch.ops.aten._softmax.default) if args and "softmax" in str(op) else 0
            )
            return super().__torch_dispatch__(op, types, args, kwargs)

    def attend(q, table):
        return flex(q, q, q, SCORES["relative bias"](table), window(100), tile=128)

    with funcgrad.composable(), Count() as count:
        compose(attend, [torch.randn(1, 1, 1024, 2), torch.randn(1, 5)], steps, None)
    assert count.largest <= 128 * 1024
    assert 0 < count.scores <= 5 * 1024 * 256


@pytest.mark.float32
def test_a_hugging_face_model_on_padded_text():
    import transformers

    def sample_grads(implementation):
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
        options = {"sliding_window": 3, "attn_logit_softcapping": 0.5, "attn_implementation": implementation}
        config = transformers.Gemma2Config(vocab_size=9, num_hidden_layers=2, initializer_range=0.3, **sizes, **options)
        ids = torch.randint(1, 9, (2, 6)) * (torch.arange(6) < torch.tensor([[6], [4]]))
        batch = {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}
        return funcgrad.per_sample_grads(transformers.Gemma2ForCausalLM(config), batch)

    assert_close(sample_grads("flex_attention"), sample_grads("eager"), 1e-4)


def test_jit_follows_the_documents():
    ours, plain, (x, ids) = twins()
    sample_grads = funcgrad.jit(lambda batch: funcgrad.per_sample_grads(ours, batch, forward=forward), ours)
    for batch in [(x, ids)] * 3 + [(x.cos(), ids.flip(1) // 2)]:
        assert_close(sample_grads(batch), loop_grads(plain, batch, forward))


def test_create_block_mask_gives_what_stock_torch_does():
    arguments = MASKS["window and sinks"](None), 2, 2, 19, 22, "cpu", (4, 2)
    with funcgrad.composable():
        ours = create_block_mask(*arguments)
    for actual, expected in zip(ours.as_tuple(), create_block_mask(*arguments).as_tuple(), strict=True):
        assert torch.equal(actual, expected) if torch.is_tensor(expected) else actual == expected


def test_tiles_count_without_a_mask_mod():
    q = torch.randn(1, 1, 6, 2)
    mask = BlockMask.from_kv_blocks(
        torch.tensor([[[1, 0, 2]]]), torch.tensor([[[[2, 0, 0], [0, 0, 0], [2, 0, 1]]]]), BLOCK_SIZE=2
    )
    tiles = torch.tensor([[0, 0, 1], [0, 0, 0], [1, 0, 1]]).bool()
    with funcgrad.composable():
        output, aux = flex_attention(q, q, q, block_mask=mask, return_aux=AuxRequest(lse=True, max_scores=True))
    assert_close(output, dense(q, q, q, mask_mod=lambda b, h, i, j: tiles[i // 2, j // 2]))
    assert aux.lse[0, 0].isneginf().tolist() == [False, False, True, True, False, False]
    assert_close(aux.max_scores[0, 0, :2], (q[0, 0, :2] @ q[0, 0, 4:].T).amax(1) / 2**0.5)


def test_a_mask_that_was_made_for_the_first_entry_only():
    q, mask_mod = torch.randn(2, 2, 16, 2), lambda b, h, i, j: (i - j).abs() <= 1 + 4 * b + 6 * h
    mask = create_block_mask(mask_mod, None, None, 16, 16, "cpu", 2)
    with funcgrad.composable():
        assert_close(flex_attention(q, q, q, block_mask=mask), dense(q, q, q, mask_mod=mask_mod))


def test_a_mask_for_the_whole_batch_is_not_taken_for_one_samples():
    x, ids = torch.randn(3, 1, 6, 2), torch.tensor([[0, 0, 0, 1, 1, 1], [0, 0, 1, 1, 1, 1], [0] * 6])
    model = nn.Linear(2, 2)

    def sample_grads(attend):
        return funcgrad.per_sample_grads(model, x, forward=lambda m, x: attend(*[m(x)] * 3).square().sum())

    shared, own = (create_block_mask(mod, 3, None, 6, 6, "cpu") for mod in (window(2), MASKS["documents"](ids)))
    assert_close(
        sample_grads(lambda *t: flex_attention(*t, None, shared)), sample_grads(lambda *t: dense(*t, None, window(2)))
    )
    with pytest.raises(funcgrad.TransformError, match="create_block_mask in the forward pass"):
        sample_grads(lambda *t: flex_attention(*t, None, own))


READS_BY_B = {
    "score_mod": lambda ids: (lambda s, b, h, i, j: s * ids[b, j], None),
    "score_mod, last axis": lambda ids: (lambda s, b, h, i, j: s * ids.T[None][..., j, b][0], None),
    "score_mod, in two steps": lambda ids: (lambda s, b, h, i, j: s * ids.T[j][b], None),
    "mask_mod": lambda ids: (None, MASKS["documents"](ids)),
}


@pytest.mark.parametrize("name", READS_BY_B)
def test_a_sample_never_reads_the_first_samples_entries_of_a_tensor_for_the_whole_batch(name):
    x, ids = torch.randn(3, 1, 6, 2), torch.tensor([[1, 1, 1, 2, 2, 2], [2, 2, 1, 1, 1, 1], [3] * 6])
    model = nn.Linear(2, 2)

    def loss(model, x, ids):
        score_mod, mask_mod = READS_BY_B[name](ids)
        mask = mask_mod and create_block_mask(mask_mod, None, None, 6, 6, "cpu")
        return flex_attention(*[model(x)] * 3, score_mod, mask).square().sum()

    with pytest.raises(funcgrad.TransformError, match="3 batch entries by b, but query has 1"):
        funcgrad.per_sample_grads(model, x, forward=lambda model, x: loss(model, x, ids))
    grads = funcgrad.per_sample_grads(model, (x, ids), forward=lambda model, batch: loss(model, *batch))
    mods = READS_BY_B[name.partition(",")[0]]
    plain = lambda model, batch: dense(*[model(batch[0])] * 3, *mods(batch[1])).square().sum()
    assert_close(grads, loop_grads(model, (x, ids), plain))


class StraightThrough(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.round())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, g: g)


def augmented(s, b, h, i, j):
    bias = torch.zeros(())
    bias += i - j
    bias *= s
    return bias / 4


def partly_constant(s, b, h, i, j):
    with torch.no_grad():
        constant = s.cos()
    return s * constant + s.detach()


def gradient(attend, *mods):
    q = torch.randn(1, 2, 6, 3, generator=torch.Generator().manual_seed(0)).requires_grad_()
    with funcgrad.composable():
        return torch.autograd.grad(attend(q, q.sin(), q, *mods).square().sum(), q)


@pytest.mark.parametrize(
    ("mod", "formula"),
    [
        (augmented, lambda s, b, h, i, j: s * (i - j) / 4),
        (partly_constant, partly_constant),
        (lambda s, b, h, i, j: (s * torch.eye(6)[i].cumsum(0)).sum(), lambda s, b, h, i, j: s * (6 - i)),
        (lambda s, b, h, i, j: s * (i - j + 1).sqrt(), lambda s, b, h, i, j: s * (i - j + 1).abs().sqrt()),
    ],
    ids=["in place", "no_grad", "vectors", "NaN where masked"],
)
def test_spellings_of_a_score_mod(mod, formula):
    assert_close(gradient(flex, mod, causal), gradient(dense, formula, causal))


class OldStraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, g: g)


@pytest.mark.parametrize("function", [StraightThrough, OldStraightThrough])
def test_a_function_in_a_score_mod_keeps_its_backward(function):
    ours = gradient(flex, lambda s, b, h, i, j: function.apply(s))
    assert_close(ours, gradient(dense, lambda s, b, h, i, j: s + (s.round() - s).detach()))


def test_a_score_mod_that_cannot_be_recorded_keeps_its_scores():
    with pytest.warns(funcgrad.FallbackWarning, match="score_mod calls TorchScript, a transform"):
        ours = gradient(flex, lambda s, b, h, i, j: torch.func.grad(torch.sin)(s), causal)
    assert_close(ours, gradient(dense, lambda s, b, h, i, j: s.cos(), causal))


@pytest.mark.filterwarnings("ignore::funcgrad.FallbackWarning")
@pytest.mark.parametrize(
    ("mod", "error", "message"),
    [
        (lambda s, b, h, i, j: s if i > j else -s, RuntimeError, "control flow"),
        (lambda s, b, h, i, j: s + torch.arange(2.0)[h : h + 1].sum(), (RuntimeError, TypeError), None),
        (lambda s, b, h, i, j: s + torch.rand(()), RuntimeError, "random"),
        (lambda s, b, h, i, j: 1.0, TypeError, "returned 1.0"),
    ],
)
def test_a_score_mod_that_cannot_run_raises(mod, error, message):
    with pytest.raises(error, match=message):
        gradient(flex, mod)


def test_a_mask_for_other_lengths_raises():
    mask = create_block_mask(causal, None, None, 5, 6, "cpu")
    with pytest.raises(ValueError, match=r"lengths \(5, 6\)"):
        gradient(lambda *t: flex_attention(*t, block_mask=mask))


@pytest.mark.float32
def test_autocast_a_half_precision_table_and_the_layout():
    q = torch.randn(1, 200, 2, 8).bfloat16().transpose(1, 2)
    table = torch.randn(2, 5).bfloat16()

    def table_gradient(attend, q, table):
        output = attend(q, q, q, SCORES["relative bias"](table.requires_grad_()))
        return output, torch.autograd.grad(output.float().square().sum(), table)[0]

    with funcgrad.composable(), torch.autocast("cpu"):
        output, ours = table_gradient(flex, q.float(), table.clone())
    assert output.dtype == torch.bfloat16 and output.stride() == q.stride()
    assert_close(ours.float(), table_gradient(dense, q.float(), table.float())[1], 0.02)
