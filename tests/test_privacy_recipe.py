"""The manual's `Privacy` class: one added text moves the clipped sum by at most `max_norm`."""

import re
import secrets
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import funcgrad
from tests import architectures

MAX_NORM = 0.01


def privacy(collate, seeds=(0, 1)):
    page = (Path(__file__).parents[1] / "docs/recipes.md").read_text(encoding="utf-8")
    (code,) = [block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "class Privacy:" in block]
    names = {"torch": torch, "funcgrad": funcgrad, "secrets": secrets}
    exec(code, names)
    return names["Privacy"](range(9), collate, rate=0.5, steps=1, noise_multiplier=1, max_norm=MAX_NORM, seeds=seeds)


def padded_on(side):
    def collate(rows):
        ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True, padding_side=side)
        extra = -ids.shape[1] % 4
        ids = torch.nn.functional.pad(ids, (extra, 0) if side == "left" else (0, extra))
        return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}

    return collate


COLLATORS = {
    "left": padded_on("left"),
    "right": padded_on("right"),
    "packed": transformers.DataCollatorWithFlattening(),
}


def texts(*lengths):
    return [{"input_ids": torch.randint(2, 30, (length,))} for length in lengths]


@pytest.mark.parametrize("collator", COLLATORS)
@pytest.mark.parametrize("architecture", [architectures.gpt2, architectures.llama])
def test_one_more_text_moves_the_sum_by_its_own_clipped_gradient(architecture, collator):
    model, rows, longest = architecture()[0], texts(3, 4, 4, 3, 4, 4), texts(11)
    total = lambda rows: funcgrad.ravel(privacy(COLLATORS[collator]).clipped_sum(model, rows))
    assert (total(longest + rows) - total(rows)).norm().item() == pytest.approx(MAX_NORM, rel=1e-5)


def test_padding_a_batch_to_its_longest_text_breaks_the_bound():
    model, rows = architectures.gpt2()[0], texts(3, 4, 4, 3, 4, 4)
    sums = [
        funcgrad.clipped_grad_sum(model, padded_on("left")(own), max_norm=MAX_NORM) for own in (rows, rows + texts(11))
    ]
    assert (funcgrad.ravel(sums[0].grads) - funcgrad.ravel(sums[1].grads)).norm() > 2 * MAX_NORM


def test_the_masks_come_from_the_secret_generator_alone():
    model, rows = architectures.gpt2()[0], texts(3, 4, 4)
    model.transformer.drop.p = 0.5

    def total(public, secret):
        state = torch.manual_seed(public).get_state()
        found = funcgrad.ravel(privacy(COLLATORS["right"], (0, secret)).clipped_sum(model, rows))
        assert torch.equal(torch.get_rng_state(), state)
        return found

    assert torch.equal(total(public=0, secret=1), total(public=5, secret=1))
    assert not torch.allclose(total(public=0, secret=1), total(public=0, secret=2))
