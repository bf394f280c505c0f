"""The models that are timed. Each builder returns a model, a batch `(inputs, targets)` and a mean loss."""

import copy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Workload(NamedTuple):
    model: nn.Module
    batch: tuple
    loss: object

    def double(self):
        return Workload(
            self.model.double(), tuple(t.double() if t.is_floating_point() else t for t in self.batch), self.loss
        )


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.project_in, self.project_out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        query, key, value = self.project_in(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.project_out(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.mix = nn.Sequential(nn.LayerNorm(width), Attention(width, heads))
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        x = x + self.mix(x)
        return x + self.feed(x)


class Decoder(nn.Module):
    def __init__(self, vocabulary, length, width, heads, depth):
        super().__init__()
        self.words, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.layers = nn.Sequential(*(Layer(width, heads) for _ in range(depth)))
        self.readout = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False))

    def forward(self, ids):
        places = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        return self.readout(self.layers(self.words(ids) + self.places(places)))


def next_token_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def language_model(samples, length, vocabulary, **sizes):
    ids, targets = torch.randint(vocabulary, (2, samples, length))
    return Workload(Decoder(vocabulary, length, **sizes), (ids, targets), next_token_loss)


def tiny():
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 10))
    return Workload(model, (torch.randn(32, 32), torch.randint(10, (32,))), F.cross_entropy)


def mlp():
    model = nn.Sequential(nn.Linear(784, 1024), nn.Tanh(), nn.Linear(1024, 1024), nn.Tanh(), nn.Linear(1024, 10))
    return Workload(model, (torch.randn(128, 784), torch.randint(10, (128,))), F.cross_entropy)


def cnn():
    stages = [
        layer
        for before, after in ((3, 32), (32, 64), (64, 128))
        for layer in (nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(8, after), nn.ReLU(), nn.AvgPool2d(2))
    ]
    model = nn.Sequential(*stages, nn.Flatten(), nn.Linear(2048, 10))
    return Workload(model, (torch.randn(64, 3, 32, 32), torch.randint(10, (64,))), F.cross_entropy)


def gpt(samples=16, length=64):
    return language_model(samples, length, 2048, width=192, heads=6, depth=4)


def gpt_long():
    return language_model(1, 2048, 256, width=128, heads=8, depth=2)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=False)
        return x


def checkpointed(work):
    """A copy of a language model in which every layer goes through stock `checkpoint`."""
    model = copy.deepcopy(work.model)
    model.layers = Checkpointed(*model.layers)
    return work._replace(model=model)


def deep():
    return language_model(8, 512, 64, width=64, heads=4, depth=16)


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).logits


def distilgpt2(samples=4):
    """Its rows take 330 MB a sample, and a comparison holds several sets of them."""
    from transformers import AutoModelForCausalLM

    off = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "use_cache": False}
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **off)
    return Workload(Logits(model).eval(), tuple(torch.randint(50257, (2, samples, 64))), next_token_loss)


def resnet50():
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return Workload(Logits(model).eval(), (torch.randn(4, 3, 224, 224), torch.randint(1000, (4,))), F.cross_entropy)


# In float32, rounding flips a few of a ResNet's millions of ReLUs between any two ways of computing it.
TOLERANCES = {"resnet50": 5e-2}
