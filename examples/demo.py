"""Per-sample gradient norms and a Hessian-vector product of a language model, checked against plain autograd.

With no model name it runs offline on a small built-in GPT.
"""

import argparse
import codecs
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import funcgrad

LINES = [
    "The river rose in the night and took the footbridge with it.",
    "Nobody was hurt.",
    "Colourless green ideas sleep furiously.",
    "one two one two one two one two",
]
IGNORED = -100
TOLERANCE = 1e-3


class ByteGPT(nn.Module):
    def __init__(self, length, width=64):
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, width), nn.Embedding(length, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(width, 256)

    def forward(self, input_ids, labels):
        length = input_ids.shape[1]
        h = self.bytes(input_ids) + self.places(torch.arange(length))
        for layer in self.layers:
            h = layer(h, nn.Transformer.generate_square_subsequent_mask(length), is_causal=True)
        return {"loss": F.cross_entropy(self.head(h)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())}


def built_in(lines, length):
    rows = [torch.tensor(list(f"\n{line}".encode()[:length])) for line in lines]
    labels = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=IGNORED)
    return ByteGPT(labels.shape[1]), {"input_ids": labels.clamp(min=0), "labels": labels}


def pretrained(name, lines, length):
    try:
        import transformers as hf
    except ImportError:
        sys.exit('A pretrained model needs transformers. In this folder, run: pip install ".[pretrained]"')
    try:
        masked = type(hf.AutoConfig.from_pretrained(name)) in hf.MODEL_FOR_MASKED_LM_MAPPING
        model = (hf.AutoModelForMaskedLM if masked else hf.AutoModelForCausalLM).from_pretrained(name).float()
        tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="right")
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {name} as a language model; try distilbert/distilgpt2. {str(error).splitlines()[0]}")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # A causal model needs a token before the first, or a line of one token has nothing to predict.
    start = "" if masked else tokenizer.bos_token or tokenizer.eos_token or ""
    batch = tokenizer([start + s for s in lines], padding=True, truncation=True, max_length=length, return_tensors="pt")
    batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, IGNORED)
    return model, batch


def read_lines(path):
    try:
        raw = Path(path).read_bytes()
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}. Pass a text file with one sample on each line.")
    except UnicodeDecodeError:
        sys.exit(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.")
    if not (lines := [line.strip() for line in text.splitlines() if line.strip()]):
        sys.exit(f"{path} has no text. Put one sample on each line.")
    return lines


def norm(tensors):
    return torch.stack([t.double().norm() for t in tensors]).norm().item()


def error(ours, reference):
    return norm(a - b for a, b in zip(ours, reference)) / norm(reference)


def show_rows(model, batch, lines):
    start = time.perf_counter()
    grads, losses = funcgrad.per_sample_grads_and_losses(model, batch)
    print(f"\nper_sample_grads: {time.perf_counter() - start:.2f} s\n{'loss':>7} {'norm':>9} {'error':>8}  line")
    for i, line in enumerate(lines):
        loss = model(**{key: value[i : i + 1] for key, value in batch.items()})["loss"]
        row = [rows[i] for rows in grads.values()]
        gap = error(row, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True))
        print(f"{losses[i]:7.3f} {norm(row):9.3f} {gap:8.1e}  {line[:60]}")
        yield gap


def show_product(model, batch):
    f = funcgrad.objective(model, batch)
    v = funcgrad.unravel(F.normalize(torch.randn_like(funcgrad.ravel(f.params)), dim=0), f.params)
    start = time.perf_counter()
    product = funcgrad.hvp(f, f.params, v).values()
    print(f"\nhvp with a random unit vector v: {time.perf_counter() - start:.2f} s")
    with sdpa_kernel(SDPBackend.MATH):
        loss = model(**batch)["loss"]
    params = list(model.parameters())
    grads = torch.autograd.grad(loss, params, create_graph=True, materialize_grads=True)
    slope = sum((g * t).sum() for g, t in zip(grads, v.values()))
    gap = error(product, torch.autograd.grad(slope, params, materialize_grads=True))
    print(f"|Hv| = {norm(product):.4g}, error {gap:.1e}")
    return gap


def arguments(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a language model on the Hugging Face hub, or a folder")
    parser.add_argument("--text", help="a text file with one sample on each line")
    parser.add_argument("--max-tokens", type=int, default=128, help="longer lines are cut (default: 128)")
    return parser


def load(parser, options):
    if options.max_tokens < 2:
        parser.error("--max-tokens must be at least 2")
    torch.manual_seed(0)
    lines, length = read_lines(options.text) if options.text else LINES, options.max_tokens
    model, batch = pretrained(options.model, lines, length) if options.model else built_in(lines, length)
    return model, batch, lines


def main():
    parser = arguments(__doc__)
    options = parser.parse_args()
    model, batch, lines = load(parser, options)
    size, length = sum(p.numel() for p in model.parameters()), options.max_tokens
    print(f"{options.model or 'Built-in GPT'}: {size:,} parameters, {len(lines)} lines of at most {length} tokens")
    print("Errors are relative, against a plain autograd loop and double backward.")
    try:
        gaps = [*show_rows(model.eval(), batch, lines), show_product(model, batch)]
    except MemoryError as problem:
        sys.exit(f"{problem} Here, that means fewer lines.")
    if not all(gap < TOLERANCE for gap in gaps):
        sys.exit(f"An error is above {TOLERANCE}.")


if __name__ == "__main__":
    main()
