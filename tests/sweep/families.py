"""Tiny random Hugging Face models and PyTorch Geometric layers."""

import functools

import peft
import torch
import torch_geometric.nn as geometric
import transformers as hf
from torch import nn

from tests.architectures import own_loss, padded, pictures
from tests.references import Lambda, bowl
from tests.sweep.judge import Case

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 1, "head_dim": 8}
BART = {
    **{
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
    },
    **{"d_model": 16, "vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    "decoder_start_token_id": 1,
}
PICTURE = {**SIZES, "image_size": 16, "patch_size": 4}
WAVE = {**TEXT, "conv_dim": (4, 4), "conv_stride": (2, 2), "conv_kernel": (3, 3), "num_conv_pos_embedding_groups": 2}
WAVE |= {"num_conv_pos_embeddings": 4, "apply_spec_augment": False}


def classes():
    return {**padded(), "labels": torch.tensor([1, 0, 1])}


def waves():
    mask = (torch.arange(64) < torch.tensor([[64], [50], [40]])).long()
    return {"input_values": torch.randn(3, 64), "attention_mask": mask, "labels": torch.tensor([1, 0, 1])}


def transcripts():
    return {**waves(), "labels": padded()["labels"][:, :4]}


def spectrograms():
    return {"input_features": torch.randn(3, 4, 12), "labels": padded()["labels"]}


CAUSAL, MASKED, PAIRS = hf.AutoModelForCausalLM, hf.AutoModelForMaskedLM, hf.AutoModelForSeq2SeqLM
SENTENCES, IMAGES = hf.AutoModelForSequenceClassification, hf.AutoModelForImageClassification
FAMILIES = {
    "gpt2": (CAUSAL, padded, TEXT),
    "gpt_neox": (CAUSAL, padded, {**TEXT, "rotary_pct": 0.5}),
    "opt": (CAUSAL, padded, {**TEXT, "ffn_dim": 24, "word_embed_proj_dim": 16}),
    "bloom": (CAUSAL, padded, {"hidden_size": 16, "n_layer": 2, "n_head": 2, "vocab_size": 32}),
    "falcon": (CAUSAL, padded, TEXT),
    "llama": (CAUSAL, padded, DECODER),
    "mistral": (CAUSAL, padded, {**DECODER, "sliding_window": 3}),
    "qwen3": (CAUSAL, padded, DECODER),
    "gemma2": (CAUSAL, padded, {**DECODER, "sliding_window": 6}),
    "phi3": (CAUSAL, padded, TEXT),
    "gemma3_text": (CAUSAL, padded, {**DECODER, "sliding_window": 4}),
    "olmo2": (CAUSAL, padded, TEXT),
    "gptj": (CAUSAL, padded, {**TEXT, "rotary_dim": 4}),
    "gpt_bigcode": (CAUSAL, padded, TEXT),
    "cohere": (CAUSAL, padded, TEXT),
    "granite": (CAUSAL, padded, TEXT),
    "mpt": (CAUSAL, padded, {"d_model": 16, "n_heads": 2, "n_layers": 2, "vocab_size": 32}),
    "rwkv": (CAUSAL, padded, {"hidden_size": 8, "num_hidden_layers": 2, "vocab_size": 32, "use_cache": False}),
    "mixtral": (CAUSAL, padded, {**DECODER, "num_local_experts": 4}),
    "qwen3_moe": (CAUSAL, padded, {**DECODER, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}),
    "mamba": (CAUSAL, padded, {"hidden_size": 8, "state_size": 4, "num_hidden_layers": 2, "vocab_size": 32}),
    "mamba2": (
        CAUSAL,
        padded,
        {
            "hidden_size": 8,
            "state_size": 4,
            "num_hidden_layers": 1,
            "vocab_size": 32,
            "num_heads": 2,
            "head_dim": 8,
            "n_groups": 1,
            "chunk_size": 4,
        },
    ),
    "bert": (MASKED, padded, TEXT),
    "albert": (MASKED, padded, {**TEXT, "embedding_size": 8}),
    "electra": (SENTENCES, classes, {**TEXT, "embedding_size": 8}),
    "mpnet": (MASKED, padded, TEXT),
    "xlnet": (
        SENTENCES,
        classes,
        {"d_model": 16, "d_inner": 24, "n_layer": 2, "n_head": 2, "d_head": 8, "vocab_size": 32},
    ),
    "roberta": (SENTENCES, classes, TEXT),
    "distilbert": (SENTENCES, classes, {"dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 2, "vocab_size": 32}),
    "deberta-v2": (
        SENTENCES,
        classes,
        {
            **TEXT,
            "pooler_hidden_size": 16,
            "relative_attention": True,
            "position_buckets": 4,
            "pos_att_type": ["c2p", "p2c"],
        },
    ),
    "modernbert": (MASKED, padded, {**TEXT, "cls_token_id": 1, "sep_token_id": 2, "local_attention": 4}),
    "t5": (
        PAIRS,
        padded,
        {
            "vocab_size": 32,
            "d_model": 16,
            "d_kv": 4,
            "d_ff": 24,
            "num_layers": 1,
            "num_heads": 2,
            "decoder_start_token_id": 0,
        },
    ),
    "bart": (PAIRS, padded, BART),
    "marian": (PAIRS, padded, BART),
    "beit": (IMAGES, pictures, {**PICTURE, "use_relative_position_bias": True}),
    "segformer": (
        IMAGES,
        pictures,
        {
            **{"num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [4, 8]},
            **{"patch_sizes": [3, 3], "strides": [2, 2], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2]},
        },
    ),
    "vit": (IMAGES, pictures, PICTURE),
    "dinov2": (IMAGES, pictures, {**PICTURE, "image_size": 24}),
    "swin": (
        IMAGES,
        pictures,
        {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 2},
    ),
    "convnext": (IMAGES, pictures, {"hidden_sizes": [4, 8], "depths": [1, 1], "num_stages": 2}),
    "resnet": (IMAGES, pictures, {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1]}),
    "wav2vec2": (hf.AutoModelForCTC, transcripts, WAVE),
    "hubert": (hf.AutoModelForAudioClassification, waves, WAVE),
    "whisper": (
        hf.AutoModelForSpeechSeq2Seq,
        spectrograms,
        {**BART, "num_mel_bins": 4, "max_source_positions": 6, "max_target_positions": 8},
    ),
}


def pretrained_kind(name, variant):
    kind, inputs, sizes = FAMILIES[name]
    config = hf.AutoConfig.for_model(name, **sizes)
    for key, value in config.to_dict().items():
        if isinstance(value, float) and "drop" in key:
            setattr(config, key, 0.0)
    model = kind.from_config(config).double().eval()
    with torch.no_grad():
        for p in model.parameters():
            p += 0.1 * torch.randn_like(p)
    if variant == "training":
        model.train()
    if variant == "checkpointed" and model.supports_gradient_checkpointing:
        model.train().gradient_checkpointing_enable()
    if variant == "LoRA":
        wanted = [n for n, m in model.named_modules() if isinstance(m, nn.Linear | hf.Conv1D) and "head" not in n]
        wanted = [n for n in wanted if "mamba" not in name or n.endswith("in_proj")]
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=wanted[:5], init_lora_weights=False))
    return model, inputs(), with_experts if has_experts(name) else own_loss


def has_experts(name):
    return "moe" in name or name == "mixtral"


def with_experts(model, batch):
    """The default, grouped kernel has no float64."""
    model.config._experts_implementation = "eager" if model.dtype == torch.float64 else "grouped_mm"
    return own_loss(model, batch)


def family_cases(name, count, seed):
    variants = ["eval", "LoRA", "checkpointed", "float32", "training"]
    variants = (variants[seed % 5 :] + variants[: seed % 5])[:count]
    precision = lambda variant: (torch.float32, 1e-2) if variant == "float32" else (torch.float64, 1e-4)
    label = lambda variant: variant + " with eager experts" * (has_experts(name) and variant != "float32")
    return [Case(name, label(v), functools.partial(pretrained_kind, name, v), *precision(v)) for v in variants]


LAYERS = {
    "GCNConv": lambda: geometric.GCNConv(4, 4),
    "SAGEConv": lambda: geometric.SAGEConv(4, 4),
    "SAGEConv (max)": lambda: geometric.SAGEConv(4, 4, aggr="max", project=True),
    "GraphConv": lambda: geometric.GraphConv(4, 4),
    "GATConv": lambda: geometric.GATConv(4, 2, heads=2),
    "GATv2Conv": lambda: geometric.GATv2Conv(4, 2, heads=2, add_self_loops=False),
    "TransformerConv": lambda: geometric.TransformerConv(4, 2, heads=2),
    "GINConv": lambda: geometric.GINConv(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), train_eps=True),
    "EdgeConv": lambda: geometric.EdgeConv(nn.Linear(8, 4)),
    "ChebConv": lambda: geometric.ChebConv(4, 4, 3),
    "GatedGraphConv": lambda: geometric.GatedGraphConv(4, 2),
    "CGConv": lambda: geometric.CGConv(4),
    "GENConv": lambda: geometric.GENConv(4, 4, norm="layer", learn_t=True),
}


def on_graphs(m, x, edges):
    each = [m.layer(m.first(nodes).tanh(), links) for nodes, links in zip(x, edges)]
    return torch.cat([geometric.global_mean_pool(h.tanh(), torch.zeros(len(h), dtype=torch.long)) for h in each])


def graph_forces(model, batch):
    x = batch[0].clone().requires_grad_()
    return torch.autograd.grad(bowl(model, (x, batch[1])), x, create_graph=True)[0].mul(30).sin().sum()


def graph_cases(name, count, seed):
    def build():
        edges = torch.stack([torch.randperm(36)[:12] for _ in range(3)])
        model = Lambda(on_graphs, first=nn.Linear(3, 4), layer=LAYERS[name]())
        return model, (torch.randn(3, 6, 3), torch.stack([edges // 6, edges % 6], 1)), bowl

    return [Case(name, "graphs", build, force=graph_forces), Case(name, "float32", build, torch.float32, 1e-2)][:count]


def groups():
    return {
        **{("Hugging Face", name): functools.partial(family_cases, name) for name in FAMILIES},
        **{("PyTorch Geometric", name): functools.partial(graph_cases, name) for name in LAYERS},
    }
