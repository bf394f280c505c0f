"""The `compute_loss` of TRL's trainers, against plain autograd on the same method or on the model's own loss."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models

import funcgrad
from tests.references import assert_close, direction, double_backward, gradient

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

pytestmark = pytest.mark.float32


def llama():
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    config.initializer_range = 0.3
    return transformers.LlamaForCausalLM(config)


def trainer_of(kind, config, rows, tmp_path, **options):
    words = Tokenizer(models.WordLevel({chr(65 + i): i for i in range(32)}, unk_token="A"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="A", eos_token="B")
    args = config(tmp_path, bf16=False, use_cpu=True, report_to="none")
    # A fingerprint of its own, since `datasets` cannot hash a table under every version of pyarrow.
    dataset = datasets.Dataset(datasets.table.InMemoryTable.from_pylist(rows), fingerprint="rows")
    return kind(llama(), args=args, train_dataset=dataset, processing_class=tokenizer, **options)


def grads_by_loop(trainer, samples):
    sample_grads = [gradient(trainer.model, sample, trainer.compute_loss) for sample in samples]
    return {name: torch.stack([grads[name] for grads in sample_grads]) for name in sample_grads[0]}


def test_sft(tmp_path):
    texts = [{"input_ids": torch.randint(2, 32, (length,)).tolist()} for length in (5, 7, 4)]
    trainer = trainer_of(trl.SFTTrainer, trl.SFTConfig, texts, tmp_path)
    model, batch = trainer.model, trainer.data_collator(list(trainer.train_dataset))
    sample_grads = funcgrad.per_sample_grads(model, batch, forward=trainer.compute_loss)
    assert not any(trainer._metrics["train"].values()) and trainer._total_train_tokens == 0
    assert_close(
        sample_grads, grads_by_loop(trainer, [{k: t[i : i + 1] for k, t in batch.items()} for i in range(3)]), 1e-5
    )

    f = funcgrad.objective(model, batch, forward=trainer.compute_loss)
    v = direction(f.params)
    expected = double_backward(model, batch, v, lambda model, batch: model(**batch).loss)
    assert_close(funcgrad.hvp(f, f.params, v), expected, 1e-4)


def test_dpo(tmp_path):
    pairs = [{"prompt": "C", "chosen": "D", "rejected": "E"}]
    trainer = trainer_of(trl.DPOTrainer, trl.DPOConfig, pairs, tmp_path, ref_model=llama())
    ids = lambda length: torch.randint(2, 32, (length,)).tolist()
    examples = [{"prompt_ids": ids(2), "chosen_ids": ids(3), "rejected_ids": ids(n)} for n in (1, 2, 3)]
    model, batch = trainer.model, trainer.data_collator(examples)
    samples = [trainer.data_collator([example]) for example in examples]
    sample_grads = funcgrad.per_sample_grads(model, funcgrad.Samples(samples), forward=trainer.compute_loss)
    assert_close(sample_grads, grads_by_loop(trainer, samples), 1e-5)
    with pytest.raises(funcgrad.TransformError, match=r"Samples\(\[trainer.data_collator"):
        funcgrad.per_sample_grads(model, batch, forward=trainer.compute_loss)

    def by_hand(model, batch):
        def log_probs(model):
            logits = model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1]
            picked = logits.log_softmax(-1).gather(-1, batch["input_ids"][:, 1:, None])[..., 0]
            return (picked * batch["completion_mask"][:, 1:]).sum(1)

        chosen, rejected = (log_probs(model) - log_probs(trainer.ref_model).detach()).chunk(2)
        return -torch.nn.functional.logsigmoid(trainer.beta * (chosen - rejected)).mean()

    batches = [samples[0], trainer.data_collator(examples[1:])]
    f = funcgrad.objective(model, batches, forward=trainer.compute_loss, weight=lambda batch: len(batch["input_ids"]))
    v = direction(f.params)
    assert_close(funcgrad.hvp(f, f.params, v), double_backward(model, batch, v, by_hand), 1e-4)


def test_every_output_of_the_fused_head():
    from trl.kernels import ChunkedLogProbFunction

    tensors = [t.requires_grad_() for t in (torch.randn(20, 4), torch.randn(7, 4), torch.randn(7))]
    targets = torch.randint(6, (20,))

    def run():
        outputs = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
        results = ChunkedLogProbFunction.apply(*tensors, targets, 0.7, 4, 3.0, 1.5, outputs, None, None, 6)
        grads = torch.autograd.grad((results[0] * results[1]).sum(), tensors)
        return [t.detach().float() for t in (*results[:5], *grads)], results[0].grad_fn.name()

    with funcgrad.composable():
        ours, node = run()
    assert "Chunked" not in node
    for actual, expected in zip(ours, run()[0], strict=True):
        assert_close(actual, expected, 1e-5)
