"""A padding-free row holds several texts. `Samples.packed` makes each a sample, and without it the row is refused."""

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.modeling_outputs import CausalLMOutput

import funcgrad
from funcgrad import Samples
from tests import architectures
from tests import references as ref
from tests.samples.reductions import check_reductions

LENGTHS = (4, 6, 4, 3)
COLLATORS = {
    "positions": {},
    "offsets": {"return_position_ids": False, "return_flash_attn_kwargs": True},
    "all": {"return_flash_attn_kwargs": True, "return_seq_idx": True},
    "numbers": {"return_position_ids": False, "return_seq_idx": True},
    "numpy": {"return_tensors": "np"},
}


def packed(kind="positions", lengths=LENGTHS):
    texts = [torch.randint(2, 30, (1, length)) for length in lengths]
    collate = transformers.DataCollatorWithFlattening(**COLLATORS[kind])
    return texts, collate([{"input_ids": ids[0]} for ids in texts])


def rows_of(model, texts):
    params = ref.trainable(model)
    grads = [ref.grad_by_name(model(input_ids=ids, labels=ids).loss, params) for ids in texts]
    return {name: torch.stack([grad[name] for grad in grads]) for name in params}


@pytest.mark.parametrize("kind", COLLATORS)
def test_each_text_is_a_sample(kind):
    model, (texts, batch) = architectures.llama()[0], packed(kind)
    ref.assert_close(funcgrad.per_sample_grads(model, Samples.packed(batch)), rows_of(model, texts), 1e-5)
    with pytest.raises(ValueError, match=r"Samples\.packed"):
        funcgrad.clipped_grad_sum(model, batch, max_norm=1.0)


class Bigrams(torch.nn.Module):
    """It shifts its labels as a Hugging Face model does, and every position sees all before it."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(30, 3), torch.nn.Linear(3, 30)

    def forward(self, input_ids, labels=None, **others):
        logits = self.head(self.embed(input_ids).cumsum(1).tanh())
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
        return CausalLMOutput(loss=loss, logits=logits)


def test_no_text_predicts_the_next_in_any_reduction():
    model, (texts, batch) = Bigrams(), packed("all")
    batch["labels"] = batch["input_ids"]
    check_reductions(model, Samples.packed(batch), rows_of(model, texts))


def test_other_calls_treat_the_texts_as_listed_ones():
    model, (texts, batch) = Bigrams(), packed("all")
    listed = Samples({"input_ids": ids, "labels": ids} for ids in texts)
    calls = [
        lambda data: funcgrad.influence(model, data, data, per_token=True),
        lambda data: funcgrad.self_influence(model, data),
        lambda data: funcgrad.per_sample_input_grads(model, data, at="embed"),
        lambda data: funcgrad.ntk(model, data, forward=lambda m, b: m(**b).logits[:, -1, :2]),
        lambda data: funcgrad.empirical_fisher_operator(funcgrad.objective(model, data)) @ torch.ones(210),
    ]
    for call in calls:
        ref.assert_close(call(Samples.packed(batch)), call(listed))
        with pytest.raises(ValueError, match=r"Samples\.packed"):
            call({key: batch[key] for key in ("input_ids", "labels", "position_ids")})
    assert funcgrad.check(model, Samples.packed(batch)).ok


def test_the_objective_is_the_loss_of_the_packed_row():
    model, (_, batch) = architectures.llama()[0], packed(lengths=(4, 1, 6, 3))
    f = funcgrad.objective(model, Samples.packed(batch))
    whole = model(**batch, use_cache=False).loss
    ref.assert_close(torch.func.grad(f)(f.params), ref.grad_by_name(whole, ref.trainable(model)), 1e-5)
    raw = funcgrad.objective(model, {**batch, "use_cache": False})
    ref.assert_close(f(f.params), raw(raw.params), 1e-5)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=3), min_size=1, max_size=3), st.integers(0, 2))
def test_rows_with_padding_are_cut_into_their_texts(rows, first_position):
    sizes = [size for row in rows for size in row]
    texts = iter(torch.arange(1, sum(sizes) + 1).split(sizes))
    ids = [torch.cat([next(texts) for _ in row]) for row in rows]
    positions = [torch.cat([first_position + torch.arange(size) for size in row]) for row in rows]
    ids, positions = (torch.nn.utils.rnn.pad_sequence(own, batch_first=True) for own in (ids, positions))
    batch = {"input_ids": ids, "position_ids": positions, "attention_mask": ids != 0, "task": ["a"] * len(sizes)}
    items = Samples.packed({**batch, "weight": torch.arange(len(sizes))}).items
    assert [item["input_ids"].shape for item in items] == [(1, size) for size in sizes]
    assert torch.cat([item["input_ids"][0] for item in items]).tolist() == list(range(1, sum(sizes) + 1))
    assert [(item["weight"].tolist(), item["task"]) for item in items] == [([i], ["a"]) for i in range(len(sizes))]


def test_entries_that_describe_the_packing_describe_each_text():
    _, batch = packed("all", (2, 3))
    batch |= {"attention_mask": torch.ones(1, 1, 5, 5).tril(), "table": torch.ones(7)}
    with pytest.raises(ValueError, match=r"table.*shared="):
        Samples.packed(batch)
    item = Samples.packed(batch, shared=["table"]).items[1]
    assert (item["cu_seq_lens_k"].tolist(), item["max_length_q"], item["seq_idx"].tolist()) == ([0, 3], 3, [[0] * 3])
    assert item["attention_mask"].shape == (1, 1, 3, 3)
    assert item["table"] is batch["table"]


BAD = {
    "does not say": lambda batch: {"input_ids": batch["input_ids"]},
    "must rise": lambda batch: {**batch, "cu_seq_lens_q": torch.tensor([0, 4, 10])},
    "disagree": lambda batch: {**batch, "cu_seq_lens_q": torch.tensor([0, 5, 17])},
    "see another": lambda batch: {**batch, "shift_labels": batch["input_ids"].roll(-1)},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_batches(message):
    with pytest.raises(ValueError, match=message):
        Samples.packed(BAD[message](packed()[1]))


def test_padding_is_not_taken_for_packing():
    model, ids = Bigrams(), torch.randint(30, (2, 5))
    mask = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 0, 0]])
    positions = (mask.cumsum(1) - 1).masked_fill(mask == 0, 1)
    without_mask = torch.tensor([[0, 1, 2, 0, 0], [3, 4, 5, 9, 10]])
    for entries in {"position_ids": positions, "attention_mask": mask}, {"position_ids": without_mask}:
        assert len(funcgrad.per_sample_norms(model, {"input_ids": ids, "labels": ids, **entries})) == 2


def test_a_row_can_be_declared_one_sample():
    assert len(funcgrad.per_sample_norms(Bigrams(), Samples.by_key(packed()[1], range(1)))) == 1
