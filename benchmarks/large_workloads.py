"""Models at the sizes that people run on a GPU. Their weights are random, so nothing is downloaded.

`depth` and `samples` shrink one for a machine without a GPU. The widths stay.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import machine, workloads


class LargeWorkload(NamedTuple):
    model: nn.Module
    batch: tuple
    loss: object
    uses_autocast: bool = False
    """To bfloat16, with float32 parameters."""

    def autocast(self):
        return torch.autocast(machine.device.type, torch.bfloat16, enabled=self.uses_autocast)


def tokens(vocabulary, samples, length):
    return tuple(torch.randint(vocabulary, (2, samples, length)))


def images(samples):
    return torch.randn(samples, 3, 224, 224), torch.randint(1000, (samples,))


def float32_token_loss(logits, targets):
    """As Hugging Face's models compute it."""
    return workloads.next_token_loss(logits.float(), targets)


def nano(depth=12, samples=8, length=1024):
    """GPT-2's size in plain layers with no tied weight, which every peer accepts."""
    model = workloads.Decoder(50304, length, width=768, heads=12, depth=depth)
    return LargeWorkload(model, tokens(50304, samples, length), workloads.next_token_loss, uses_autocast=True)


def gpt2(depth=12, samples=8, length=1024):
    """Hugging Face's, as it is fine-tuned: with tied weights and dropout."""
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=depth, use_cache=False))
    batch = tokens(50257, samples, length)
    return LargeWorkload(workloads.Logits(model), batch, float32_token_loss, uses_autocast=True)


def _llama(depth):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=depth,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def llama(depth=16, samples=4, length=1024):
    """Llama 3.2 1B in bfloat16, all parameters."""
    return LargeWorkload(workloads.Logits(_llama(depth)), tokens(128256, samples, length), float32_token_loss)


def llama_lora(depth=16, samples=8, length=512):
    import peft

    projections = ["q_proj", "k_proj", "v_proj", "o_proj"]
    adapters = peft.LoraConfig(r=16, target_modules=projections, init_lora_weights=False)
    model = workloads.Logits(peft.get_peft_model(_llama(depth), adapters))
    return LargeWorkload(model, tokens(128256, samples, length), float32_token_loss, uses_autocast=True)


def bert(depth=12, samples=32, length=128):
    """In float32, with dropout."""
    import transformers

    model = transformers.BertForSequenceClassification(transformers.BertConfig(num_hidden_layers=depth))
    batch = tokens(30522, samples, length)[0], torch.randint(2, (samples,))
    return LargeWorkload(workloads.Logits(model), batch, F.cross_entropy)


def vit(depth=12, samples=64):
    import transformers

    model = transformers.ViTForImageClassification(transformers.ViTConfig(num_hidden_layers=depth, num_labels=1000))
    return LargeWorkload(workloads.Logits(model), images(samples), F.cross_entropy, uses_autocast=True)


def resnet(samples=64):
    """ResNet-50 with GroupNorm, in float32."""
    import transformers

    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    for layer in list(model.modules()):
        if isinstance(getattr(layer, "normalization", None), nn.BatchNorm2d):
            layer.normalization = nn.GroupNorm(32, layer.normalization.num_features)
    return LargeWorkload(workloads.Logits(model), images(samples), F.cross_entropy)


def cifar(samples=256):
    """A small network, for which a GPU waits on the host."""
    return LargeWorkload(*workloads.cnn(samples))
