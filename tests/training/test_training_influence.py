import copy
import itertools
import queue

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim
from torch.func import functional_call
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import funcgrad
from funcgrad._training.checkpoints import Checkpoints, StateStore
from tests import references as ref

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def classifier(*middle):
    """Its widths are the batch size, so that no axis can be told by its length."""
    return nn.Sequential(nn.Linear(4, 4), nn.GELU(), *middle, nn.Linear(4, 4))


def examples(*sizes):
    return [(torch.randn(size, 4), torch.randint(4, (size,))) for size in sizes]


def mean_parts(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none") / len(batch[0])


def retrained(model, make, batches, weights, parts=mean_parts, schedule=None, clip=None, penalty=lambda model: 0):
    """The user's own loop, with torch's own optimiser."""
    model = copy.deepcopy(model)
    optimizer = make(model)
    scheduler = schedule and schedule(optimizer)
    torch.manual_seed(1)
    start = 0
    for batch in batches:
        optimizer.zero_grad()
        terms = parts(model, batch)
        (terms @ weights[start : start + len(terms)].to(terms) + penalty(model)).backward()
        start += len(terms)
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return model.eval()


def assert_matches_retraining(model, make, batches, queries, measures=None, tolerance=1e-6, options=(), **loop):
    """Against the plain loop, and its central differences along a random change of the weights."""
    measures = measures or (lambda model: F.cross_entropy(model(queries[0]), queries[1], reduction="none"))
    optimizer = make(model)
    scheduler = loop["schedule"](optimizer) if "schedule" in loop else None
    state = lambda: (ref.fingerprint(model), repr(optimizer.state_dict()), scheduler and repr(scheduler.state_dict()))
    before = state()
    torch.manual_seed(1)
    found = funcgrad.training_influence(
        model, optimizer, batches, queries, scheduler=scheduler, max_grad_norm=loop.get("clip"), **dict(options)
    )
    assert state() == before
    ones, change = torch.ones(found.scores.shape[1]), torch.randn(found.scores.shape[1])
    plain = dict(retrained(model, make, batches, ones, **loop).named_parameters())
    ref.assert_close(found.params, {name: plain[name] for name in found.params}, tolerance / 100)
    up, down = (measures(retrained(model, make, batches, ones + h * change, **loop)) for h in (1e-5, -1e-5))
    ref.assert_close(found.scores @ change, (down - up) / 2e-5, tolerance)
    return found


adam = lambda model: optim.AdamW(model.parameters(), 0.02, eps=1e-3, weight_decay=0.1)
sgd = lambda model: optim.SGD(model.parameters(), 0.1, momentum=0.9)


def test_against_full_unrolling():
    model, batches, (queries,) = classifier(), examples(*[4] * 10, 1), examples(3)
    weights = torch.ones(41, requires_grad=True)
    params = dict(model.named_parameters())
    first, second = (dict.fromkeys(params, 0) for _ in range(2))
    for t, (batch, own) in enumerate(zip(batches, weights.split(4)), 1):
        loss = mean_parts(lambda x: functional_call(model, params, x), batch) @ own
        for name, g in zip(params, torch.autograd.grad(loss, [*params.values()], create_graph=True)):
            first[name] = 0.9 * first[name] + 0.1 * g
            second[name] = 0.999 * second[name] + 0.001 * g**2
            root = (second[name] / (1 - 0.999**t)).sqrt()
            params[name] = params[name] * (1 - 0.02 * 0.1) - 0.02 * first[name] / (1 - 0.9**t) / (root + 1e-3)
    measures = F.cross_entropy(functional_call(model, params, queries[0]), queries[1], reduction="none")
    expected = torch.stack([-torch.autograd.grad(m, weights, retain_graph=True)[0] for m in measures])
    for options in {}, {"chunk_size": 2, "max_memory": 0}:
        found = funcgrad.training_influence(model, adam(model), batches, queries, **options)
        ref.assert_close(found.scores, expected, 1e-10)
        ref.assert_close(found.params, params, 1e-12)


@settings(max_examples=8)
@given(
    st.sampled_from([adam, sgd, lambda model: optim.RMSprop(model.parameters(), 0.01, eps=1e-2, centered=True)]),
    st.lists(st.integers(1, 5), min_size=1, max_size=9),
    st.sampled_from([0.0, 0.3]),
    st.sampled_from([None, 0.3]),
)
def test_any_run(make, sizes, dropout, clip):
    torch.manual_seed(0)
    assert_matches_retraining(classifier(nn.Dropout(dropout)), make, examples(*sizes), *examples(2), clip=clip)


def test_a_shuffling_loader_groups_and_a_scheduler_of_rate_and_momentum():
    loader = DataLoader(TensorDataset(*examples(14)[0]), 4, shuffle=True)
    make = lambda model: optim.Adam([{"params": model[0].parameters()}, {"params": [model[3].weight]}], eps=1e-3)
    schedule = lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.05, 0.01], 5)
    found = assert_matches_retraining(classifier(nn.Dropout(0.2)), make, loader, *examples(2), schedule=schedule)
    assert found.scores.shape == (2, 14) and list(found.params) == ["0.weight", "0.bias", "3.weight"]


def test_it_goes_on_from_the_optimizers_state():
    model, batches, (queries,) = classifier(), examples(4, 4, 4, 4), examples(2)
    optimizer = adam(model)
    whole = funcgrad.training_influence(model, optimizer, iter(batches), queries)
    for batch in batches[:2]:
        optimizer.zero_grad()
        mean_parts(model, batch).sum().backward()
        optimizer.step()
    rest = funcgrad.training_influence(model, optimizer, batches[2:], queries)
    ref.assert_close(rest.scores, whole.scores[:, 8:], 1e-10)


class Branches(nn.Module):
    """An optimiser skips the layer that a batch does not use, and an embedding has rows that none uses."""

    def __init__(self):
        super().__init__()
        self.table, self.short, self.long = nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, ids):
        return (self.short if ids.shape[1] < 3 else self.long)(self.table(ids).tanh().mean(1))


def test_unused_parameters_and_rows():
    *batches, queries = ((torch.randint(5, (3, n)), torch.randint(4, (3,))) for n in (2, 4, 4, 2, 4, 2))
    assert_matches_retraining(Branches(), adam, batches, queries)


def test_a_penalty_belongs_to_no_sample():
    penalty = lambda model: 0.1 * sum(p.square().sum() for p in model.parameters())
    model, (queries,) = classifier(nn.Dropout(0.2)), examples(2)
    options = {"loss": lambda out, y: F.cross_entropy(out, y) + penalty(model), "measure": F.cross_entropy}
    assert_matches_retraining(model, adam, examples(4, 4, 4), queries, options=options, penalty=penalty)


def test_a_summed_loss_that_uses_an_output_twice_with_samples_on_axis_one():
    def parts(model, batch):
        hidden = model[0](batch[0])
        return (hidden.square().sum((0, 2)) + (model[1:](hidden) - batch[1]).square().sum((0, 2))) / 50

    def forward(model, batch):
        hidden = model[0](batch[0])
        return hidden.square().sum() / 50 + F.mse_loss(model[1:](hidden), batch[1], reduction="sum") / 50

    *batches, queries = ((torch.randn(4, 4, 4), torch.randn(4, 4, 4)) for _ in range(4))
    options = {"forward": forward, "batch_dim": 1}
    measures = lambda model: parts(model, queries)
    assert_matches_retraining(
        classifier(nn.Dropout(0.2)), sgd, batches, queries, measures, options=options, parts=parts
    )


def in_a_loop(model, batch):
    return sum(F.cross_entropy(model(x), y) for x, y in zip(*batch)) / len(batch[0])


def reordered(model, batch):
    return F.cross_entropy(model(batch[0].flip(0)), batch[1].flip(0))


@pytest.mark.parametrize("forward", [in_a_loop, reordered])
def test_samples_run_alone_where_the_graph_does_not_show_them(forward):
    with pytest.warns(funcgrad.FallbackWarning, match="one pass for each sample"):
        assert_matches_retraining(classifier(), sgd, examples(4, 3), *examples(2), options={"forward": forward})
    model = classifier(nn.Dropout())
    with pytest.raises(funcgrad.TransformError, match="other random numbers"):
        funcgrad.training_influence(model, sgd(model), examples(4, 3), *examples(2), forward=forward)


def test_a_learnt_weight_on_the_loss_is_in_each_part():
    model = classifier()
    model.scale = nn.Parameter(torch.tensor(1.5))
    parts = lambda model, batch: model.scale * mean_parts(model, batch)
    forward = lambda model, batch: model.scale * F.cross_entropy(model(batch[0]), batch[1])
    (queries,) = examples(2)
    measures = lambda model: 2 * parts(model, queries)
    with pytest.warns(funcgrad.FallbackWarning):
        assert_matches_retraining(
            model, sgd, examples(4, 4), queries, measures, options={"forward": forward}, parts=parts
        )


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_padded_language_model_with_lora_and_dropout(checkpointed):
    import peft
    import transformers

    config = transformers.GPT2Config(vocab_size=11, n_positions=8, n_embd=8, n_layer=1, n_head=2, use_cache=False)
    lora = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora).double().train()
    if checkpointed:
        model.gradient_checkpointing_enable()

    def text(*lengths):
        ids = torch.randint(11, (len(lengths), max(lengths)))
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}

    def sums_and_counts(model, batch):
        logits, labels = model(**batch).logits[:, :-1], batch["labels"][:, 1:]
        return F.cross_entropy(logits.mT, labels, reduction="none").sum(1), (labels != -100).sum(1)

    def parts(model, batch):
        sums, counts = sums_and_counts(model, batch)
        return sums / counts.sum()

    batches, queries = [text(5, 2, 4), text(3, 1, 2), text(2, 6, 6)], text(4, 3)
    measures = lambda model: torch.div(*sums_and_counts(model, queries))
    # The model computes its loss in float32.
    found = assert_matches_retraining(model, adam, batches, queries, measures, 1e-4, parts=parts, clip=0.01)
    assert not found.scores[:, 4].any(), "a text of one token has no label"


@pytest.mark.float32
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    model, batches, (queries,) = classifier(nn.Dropout(0.1)), examples(8, 8, 8), examples(2)
    make = lambda: optim.SGD(model.parameters(), 1e-3 if dtype is torch.float16 else 0.1)
    measure = lambda out, y: 1e-3 * F.cross_entropy(out, y)
    torch.manual_seed(1)
    exact = funcgrad.training_influence(model, make(), batches, queries, measure=measure)
    torch.manual_seed(1)
    with torch.autocast("cpu", dtype):
        found = funcgrad.training_influence(model, make(), batches, queries, measure=measure)
    assert found.scores.dtype == torch.float32 and not torch.equal(found.scores, exact.scores)
    ref.assert_close(found.scores, exact.scores, 0.05)


def test_a_chaotic_run_warns():
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4))
    batches, (queries,) = examples(8, 8) * 25, examples(1)
    with pytest.warns(UserWarning, match="chaotic"):
        funcgrad.training_influence(model, optim.SGD(model.parameters(), 6.0), batches, queries)


def test_the_same_under_inference_mode_and_with_progress(capsys):
    model, batches, (queries,) = classifier(), examples(4, 4), examples(2)
    expected = funcgrad.training_influence(model, adam(model), batches, queries)
    with torch.inference_mode():
        found = funcgrad.training_influence(model, adam(model), batches, queries, progress=True)
    assert torch.equal(found.scores, expected.scores) and not found.scores.requires_grad
    assert "2/2" in capsys.readouterr().err


@pytest.mark.parametrize("steps", [1, 7, 100, 400])
def test_checkpoints_grow_with_the_root_of_the_length_and_spill_to_disk(steps):
    store = StateStore(max_memory=3 * 8)
    checkpoints = Checkpoints(store)
    for step in range(steps):
        checkpoints.offer(step, {"w": torch.tensor([float(step)])})
    assert checkpoints.steps == list(range(0, steps, checkpoints.interval))
    assert max(len(checkpoints.steps), checkpoints.interval) <= (2 * steps) ** 0.5 + 1
    assert [store.get(step)["w"].item() for step in checkpoints.steps] == checkpoints.steps
    assert len(store.in_memory) <= 3 and len(store.on_disk) == len(checkpoints.steps) - len(store.in_memory)


def test_a_replay_that_differs_is_refused():
    model, calls = classifier(), queue.SimpleQueue()

    def loss(out, y):
        calls.put(None)
        return F.cross_entropy(out * (1 if calls.qsize() < 12 else 3), y)

    with pytest.raises(funcgrad.TransformError, match="when it is replayed"):
        funcgrad.training_influence(model, sgd(model), examples(*[4] * 8), *examples(1), loss, verify=False)


class Stateful(nn.Module):
    """`forward(self, x)` may keep state in the attributes."""

    def __init__(self, forward, **attributes):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("count", torch.zeros(()))
        vars(self).update(attributes, function=forward, steps=0, log=[])

    def forward(self, x):
        return self.function(self, self.linear(x))


def annealed(m, h):
    m.steps += m.training
    if m.training:
        m.log.append(h.detach().mean().item())
    m.last = h.detach()
    return h / (0.5 + 0.8**m.steps)


def warms_up_in_backward(m, h):
    """The loss is the same at every step."""
    m.steps += m.training
    return h.detach() + (h - h.detach()) * min(1, m.steps / 4)


def counts_in_a_buffer(m, h):
    h = h * (1 + m.count / 5)
    m.count += 1
    return h


def counts_in_an_iterator(m, h):
    return h * (1 + next(m.counter) / 5)


def counts_on_a_parameter(m, h):
    m.linear.bias.uses = getattr(m.linear.bias, "uses", 0) + 1
    return h / m.linear.bias.uses


def switches_late(m, h):
    m.log.append(None)
    return h if len(m.log) < 5 else h.tanh()


def keeps_a_table_and_an_alias(m, h):
    if not m.steps:
        m.steps, m.table = 4, m.linear.bias.detach().cos()
    if not hasattr(m, "weights"):
        m.weights = [m.linear.weight]
    return h @ m.weights[0] * m.table


@pytest.mark.parametrize(
    "forward",
    [
        annealed,
        counts_in_a_buffer,
        counts_in_an_iterator,
        counts_on_a_parameter,
        switches_late,
        keeps_a_table_and_an_alias,
    ],
)
def test_state_goes_from_step_to_step_as_in_the_plain_loop(forward):
    model = classifier(Stateful(forward, counter=iter(range(99))), nn.Dropout(0.2))
    assert_matches_retraining(model, sgd, examples(*[3] * 6), *examples(2))
    assert (model[2].steps, model[2].log, model[2].count, next(model[2].counter)) == (0, [], 0, 0)


def test_a_counter_that_scales_only_the_gradient():
    model, batches = classifier(Stateful(warms_up_in_backward)), examples(3, 3, 3)
    found = funcgrad.training_influence(model, sgd(model), batches, *examples(1), verify=False)
    ref.assert_close(found.params, dict(retrained(model, sgd, batches, torch.ones(9)).named_parameters()), 1e-12)


def test_counters_in_a_closure():
    steps, numbers = 0, itertools.count()

    def loss(out, y):
        nonlocal steps
        steps += 1
        return F.cross_entropy(out * (steps + next(numbers)) / 5, y)

    model, batches, (queries,) = classifier(), examples(3, 3, 3), examples(2)
    found = funcgrad.training_influence(model, sgd(model), batches, queries, loss, measure=F.cross_entropy)
    assert steps == next(numbers) == 0
    scaled = [(x, y, torch.full((3, 1), (2 * t + 1) / 5)) for t, (x, y) in enumerate(batches)]
    forward = lambda model, batch: F.cross_entropy(model(batch[0]) * batch[2], batch[1])
    expected = funcgrad.training_influence(model, sgd(model), scaled, (*queries, torch.ones(2, 1)), forward=forward)
    ref.assert_close((found.scores, found.params), (expected.scores, expected.params), 1e-10)


def running_scale(m, h):
    scale = getattr(m, "scale", 1.0)
    m.scale = 0.9 * scale + 0.1 * m.linear.weight.detach().norm().item()
    return h / scale


def statistics_for_eval(m, h):
    if m.training:
        m.count += h.detach().mean()
    return h if m.training else h - m.count


def clamps_late(m, h):
    m.steps += 1
    if m.steps > 2:
        m.linear.bias.data.clamp_(-0.01, 0.01)
    return h


contrastive = lambda out, y: F.cross_entropy(out @ out.T, torch.arange(len(out)))
REFUSED = {
    "BatchNorm in training mode": lambda: {"model": classifier(nn.BatchNorm1d(4))},
    "changes .*_u": lambda: {"model": classifier(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)))},
    'changes "scale"': lambda: {"model": classifier(Stateful(running_scale)), "batches": examples(4, 4, 4)},
    'changes "count"': lambda: {"model": classifier(Stateful(statistics_for_eval))},
    'changes "bias"': lambda: {"model": classifier(Stateful(clamps_late)), "batches": examples(4, 4, 4)},
    "no part of its own": lambda: {"loss": contrastive, "measure": F.cross_entropy},
    "single batch": lambda: {"batches": examples(4)[0]},
    "batches is empty": lambda: {"batches": []},
    r"batches\[1\] has no samples": lambda: {"batches": examples(4, 0)},
    "queries has no samples": lambda: {"queries": examples(0)[0]},
    "max_grad_norm": lambda: {"max_grad_norm": -1},
    "does not belong": lambda: {"scheduler": lr_scheduler.StepLR(sgd(classifier()), 1)},
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    arguments = {"model": classifier(), "batches": examples(4, 4), "queries": examples(2)[0]} | REFUSED[message]()
    before = ref.fingerprint(arguments["model"])
    with pytest.raises((ValueError, TypeError, funcgrad.TransformError), match=message):
        funcgrad.training_influence(optimizer=sgd(arguments["model"]), **arguments)
    assert ref.fingerprint(arguments["model"]) == before
