"""Unmodified pretrained models, with no fallback, against a plain loop and double backward."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import funcgrad
from tests import references as ref
from tests.architectures import own_loss
from tests.test_demo import check_demo_on_the_users_lines

pytestmark = [pytest.mark.download, pytest.mark.float32]

LINES = [
    "The river rose in the night and took the footbridge with it.",
    "Nobody was hurt.",
    "It was built in 1902, of oak.",
]


def text(name):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(LINES, padding=True, return_tensors="pt", return_token_type_ids=False)
    batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    assert isinstance(batch, hf.BatchEncoding) and not batch.attention_mask.all()
    return batch


def pictures(name):
    return {"pixel_values": torch.randn(2, 3, 224, 224), "labels": torch.tensor([281, 7])}


def next_token_loss(model, batch):
    """The model's own, but in float64. Stock float32 `log_softmax` over this vocabulary puts gradients 3e-4 off."""
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).double(), batch["labels"][:, 1:].flatten())


@pytest.mark.parametrize(
    ("name", "kind", "make_batch", "dtype", "tolerance"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM", text, torch.float32, 1e-4),
        ("distilbert/distilbert-base-uncased", "AutoModelForMaskedLM", text, torch.float32, 1e-4),
        # In float32, rounding flips a few of its ten million ReLUs between any two ways of computing it.
        ("microsoft/resnet-50", "AutoModelForImageClassification", pictures, torch.float64, 1e-9),
    ],
)
def test_rows_and_hvp(name, kind, make_batch, dtype, tolerance):
    model = getattr(hf, kind).from_pretrained(name).to(dtype).eval()
    batch = make_batch(name)
    if "pixel_values" in batch:
        batch["pixel_values"] = batch["pixel_values"].to(dtype)
    loss = next_token_loss if kind == "AutoModelForCausalLM" else own_loss
    ref.assert_close(funcgrad.per_sample_grads(model, batch), ref.loop_grads(model, dict(batch), loss), tolerance)
    f = funcgrad.objective(model, batch)
    v = ref.direction(f.params)
    ref.assert_close(funcgrad.hvp(f, f.params, v), ref.double_backward(model, batch, v, loss), tolerance)


def test_the_demo(tmp_path):
    check_demo_on_the_users_lines(tmp_path, "--model", "distilbert/distilgpt2")
