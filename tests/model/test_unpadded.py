"""`Samples.unpadded` gives what the padded batch gives, and runs less of it."""

import pytest
import torch

import funcgrad
from funcgrad import Samples
from tests import architectures
from tests import references as ref
from tests.samples.reductions import check_reductions

LENGTHS = [20, 3, 11, 5, 12]


def text(side, labels_on_padding=False):
    mask = torch.arange(20) < torch.tensor(LENGTHS)[:, None]
    mask = mask if side == "right" else mask.flip(1)
    ids = torch.randint(2, 30, mask.shape)
    labels = ids if labels_on_padding else ids.masked_fill(~mask, -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def padded_rows(model, batch):
    params = ref.trainable(model)
    losses = [model(**{key: t[i : i + 1] for key, t in batch.items()}).loss for i in range(len(LENGTHS))]
    grads = [ref.grad_by_name(loss, params) for loss in losses]
    return {name: torch.stack([grad[name] for grad in grads]) for name in params}


@pytest.mark.parametrize(("side", "widths"), [("right", [20, 5, 12]), ("left", [20, 6, 13])])
def test_samples_of_like_length_run_together(side, widths):
    model, batch = architectures.llama()[0], text(side)
    rows = padded_rows(model, batch)
    ref.assert_close(funcgrad.per_sample_grads(model, Samples.unpadded(batch)), rows, 1e-5)
    seen = []
    model.model.embed_tokens.register_forward_pre_hook(lambda module, args: seen.append(args[0].shape[1]))
    funcgrad.per_sample_grads(model, Samples.unpadded(batch), verify=False)
    assert sorted(seen) == sorted(widths)


def test_reductions_and_products():
    model, _ = ref.sandwich(torch.tanh)
    mask = torch.arange(20) < torch.tensor(LENGTHS)[:, None]
    batch = torch.randn(5, 20, 3), torch.randint(2, mask.shape).masked_fill(~mask, -100)
    loss = lambda model, batch: torch.nn.functional.cross_entropy(model(batch[0]).mT, batch[1])
    check_reductions(model, Samples.unpadded(batch, mask), ref.loop_grads(model, batch, loss), forward=loss)
    f = funcgrad.objective(model, Samples.unpadded(batch, mask))
    v = ref.direction(f.params)
    ref.assert_close(funcgrad.hvp(f, f.params, v), ref.double_backward(model, batch, v, loss))


def test_padding_that_counts_is_kept_also_after_a_harmless_cut():
    model = architectures.gpt2()[0]
    funcgrad.per_sample_grads(model, Samples.unpadded(text("right")))
    batch = text("left")
    with pytest.warns(funcgrad.FallbackWarning, match="(?s)Samples.unpadded.*with their padding"):
        found = funcgrad.per_sample_grads(model, Samples.unpadded(batch))
    ref.assert_close(found, padded_rows(model, batch), 1e-5)
    f = funcgrad.objective(model, Samples.unpadded(batch))
    with pytest.raises(funcgrad.TransformError, match="computes something else"):
        funcgrad.hvp(f, f.params, ref.direction(f.params))


def test_labels_on_padding_are_not_cut():
    model, batch = architectures.gpt2()[0], text("right", labels_on_padding=True)
    found = funcgrad.per_sample_grads(model, Samples.unpadded(batch), verify=False)
    ref.assert_close(found, padded_rows(model, batch), 1e-5)


def padded_to_20(lengths, fill=0):
    mask = torch.arange(20) < torch.tensor(lengths)[:, None]
    return torch.randint(2, 30, mask.shape).masked_fill(~mask, fill), mask.long()


@pytest.mark.parametrize(
    ("batch_of", "mask"),
    [
        (lambda a, b: {"input_ids": a[0], "attention_mask": a[1], "other": b[0]}, "attention_mask"),
        (lambda a, b: {"input_ids": a[0], "attention_mask": a[1], "other_mask": b[1]}, "attention_mask"),
        (lambda a, b: {"input_ids": a[0], "attention_mask": a[1], "labels": b[0] * 101 - 100}, "attention_mask"),
        (lambda a, b: {"input_ids": b[0], "x_input_ids": a[0], "x_attention_mask": a[1]}, "x_attention_mask"),
        (lambda a, b: (b[0], b[1], a[0], a[1]), 3),
        (lambda a, b: (a[0], a[1], b[0][..., None].float()), 1),
    ],
)
def test_a_longer_second_text_is_not_cut(batch_of, mask):
    samples = Samples.unpadded(batch_of(padded_to_20([8, 2, 5], fill=1), padded_to_20([5, 3, 19])), mask)
    assert [{t.shape[1] for t in torch.utils._pytree.tree_leaves(item)} for item in samples] == [{8}, {3}, {19}]


def test_the_sample_that_is_cut_most_is_verified():
    """The model ignores its mask, but only so much padding changes its result."""
    model = ref.Lambda(lambda m, x: m.linear(x).tanh().sum() * (1 + (x.shape[1] < 10)), linear=torch.nn.Linear(1, 2))
    forward = lambda m, b: m(b[0]) - m(0 * b[0])

    def check(lengths):
        mask = torch.arange(40) < torch.tensor(lengths)[:, None]
        batch = (torch.randn(mask.shape) * mask)[..., None], mask
        found = funcgrad.per_sample_grads(model, Samples.unpadded(batch, 1), forward=forward)
        ref.assert_close(found, ref.loop_grads(model, batch, forward))

    check([39, 39, 30])
    with pytest.warns(funcgrad.FallbackWarning, match="Samples.unpadded"):
        check([39, 39, 30, 22, 15, 3])


def test_items():
    mask = torch.tensor([[0, 1, 0, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1]])
    samples = Samples.unpadded((torch.zeros(5, 3, 2), mask.T, torch.zeros(3)), 1, batch_dim=(1, 1, 0))
    assert len(samples) == 3
    assert [[t.shape for t in item] for item in samples] == [[(n, 1, 2), (n, 1), (1,)] for n in (3, 5, 5)]


@pytest.mark.parametrize(
    ("mask", "message"),
    [("missing", "0 entries"), ("input_ids", "other than 0 and 1"), (torch.ones(4, 20), r"shape \(4, 20\)")],
)
def test_bad_masks(mask, message):
    with pytest.raises(ValueError, match=message):
        Samples.unpadded(text("right"), mask)


@pytest.mark.parametrize("verify", [None, False])
@pytest.mark.parametrize("side", ["right", "left"])
def test_results_for_each_position_keep_their_places(side, verify):
    model, batch = architectures.llama()[0], {key: t[1:] for key, t in text(side).items()}
    options = {"params": ["model.norm.weight"], "verify": verify}
    v = {"model.norm.weight": torch.randn_like(model.model.norm.weight)}
    unit, two = funcgrad.Operator(lambda v: v, v), funcgrad.ravel(v)[:, None].repeat(1, 2)
    each = lambda output, y: torch.nn.functional.cross_entropy(output.logits[:, :-1].mT, y[:, 1:], reduction="none")
    first_logit = lambda model, batch: model(**batch).logits[..., 0]
    calls = [
        lambda data: funcgrad.grad_dots(model, data, each, direction=v, **options),
        lambda data: funcgrad.grad_dots(model, data, each, direction=two, **options),
        lambda data: funcgrad.influence(model, data, batch, curvature=unit, per_token=True, **options),
        lambda data: funcgrad.per_sample_input_grads(model, data, at="model.embed_tokens", verify=verify),
        lambda data: funcgrad.per_sample_jacobians(model, data, forward=first_logit, **options),
        lambda data: funcgrad.ntk(model, data, forward=first_logit, **options),
        lambda data: funcgrad.output_covariance(model, data, unit, forward=first_logit, **options),
    ]
    for call in calls:
        ref.assert_close(call(Samples.unpadded(batch)), call(batch), 1e-5)
