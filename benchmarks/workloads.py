"""The models that are timed. Each builder gives a model, a batch and a mean loss, on the device in use."""

import copy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks import machine
from benchmarks.measure import NotApplicable


class Workload(NamedTuple):
    model: nn.Module
    batch: object
    """`(inputs, targets)`, unless the builder says otherwise."""
    loss: object

    def double(self):
        batch = tuple(t.double() if t.is_floating_point() else t for t in self.batch)
        return Workload(self.model.double(), batch, self.loss)


def workload(model, batch, loss):
    return machine.to_device(Workload(model, batch, loss))


def positions_of(ids):
    """One row for each sample, and contiguous. Opacus needs both."""
    return torch.arange(ids.shape[1], device=ids.device).expand_as(ids).contiguous()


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
        return self.readout(self.layers(self.words(ids) + self.places(positions_of(ids))))


def next_token_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def language_model(samples, length, vocabulary, **sizes):
    ids, targets = torch.randint(vocabulary, (2, samples, length))
    return workload(Decoder(vocabulary, length, **sizes), (ids, targets), next_token_loss)


def tiny():
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 10))
    return workload(model, (torch.randn(32, 32), torch.randint(10, (32,))), F.cross_entropy)


def mlp():
    model = nn.Sequential(nn.Linear(784, 1024), nn.Tanh(), nn.Linear(1024, 1024), nn.Tanh(), nn.Linear(1024, 10))
    return workload(model, (torch.randn(128, 784), torch.randint(10, (128,))), F.cross_entropy)


def cnn(samples=64):
    stages = [
        layer
        for before, after in ((3, 32), (32, 64), (64, 128))
        for layer in (nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(8, after), nn.ReLU(), nn.AvgPool2d(2))
    ]
    model = nn.Sequential(*stages, nn.Flatten(), nn.Linear(2048, 10))
    return workload(model, (torch.randn(samples, 3, 32, 32), torch.randint(10, (samples,))), F.cross_entropy)


def gpt(samples=16, length=64):
    return language_model(samples, length, 2048, width=192, heads=6, depth=4)


def gpt_long():
    return language_model(1, 2048, 256, width=128, heads=8, depth=2)


def thin():
    """GPT-2's depth with next to no arithmetic. Its time is the host's, which a GPU cannot hide."""
    return language_model(4, 8, 16, width=8, heads=2, depth=12)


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


class PositionedLogits(Logits):
    def forward(self, ids):
        return self.model(ids, position_ids=positions_of(ids)).logits


def pretrained(auto_class, name, **settings):
    import transformers

    try:
        return getattr(transformers, auto_class).from_pretrained(name, dtype=torch.float32, **settings)
    except OSError as error:
        raise NotApplicable(f"{name} cannot be downloaded") from error


def distilgpt2(samples=4):
    """Its gradients take 330 MB a sample, and a comparison holds several sets of them."""
    off = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "use_cache": False}
    model = PositionedLogits(pretrained("AutoModelForCausalLM", "distilbert/distilgpt2", **off))
    return workload(model.eval(), tuple(torch.randint(50257, (2, samples, 64))), next_token_loss)


def resnet50():
    model = Logits(pretrained("AutoModelForImageClassification", "microsoft/resnet-50"))
    return workload(model.eval(), (torch.randn(4, 3, 224, 224), torch.randint(1000, (4,))), F.cross_entropy)


def with_adapters(model):
    """Frozen, but for LoRA adapters of rank 8 on the queries and values."""
    import peft

    adapters = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, adapters)


def small_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 8192, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 4}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=9, num_key_value_heads=3, use_cache=False))


def lora():
    model = Logits(with_adapters(small_llama()))
    return workload(model, tuple(torch.randint(8192, (2, 4, 128))), next_token_loss)


def lora_padded():
    """8 rows, padded to 128 tokens and 44% full. The batch is a dict, and the model computes its own loss."""
    lengths = torch.tensor([52, 128, 26, 64, 18, 90, 40, 32])
    ids = torch.randint(8192, (8, 128))
    mask = torch.arange(128) < lengths[:, None]
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    return workload(with_adapters(small_llama()), batch, None)


def smollm2_lora():
    base = pretrained("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", use_cache=False)
    return workload(Logits(with_adapters(base)).eval(), tuple(torch.randint(49152, (2, 2, 128))), next_token_loss)


class GraphClassifier(nn.Module):
    def __init__(self, layer):
        import torch_geometric.nn as geometric

        super().__init__()
        self.layers = nn.ModuleList(getattr(geometric, layer)(width, 64) for width in (16, 64, 64))
        self.pool = geometric.global_mean_pool
        self.readout = nn.Linear(64, 2)

    def forward(self, graphs):
        state = graphs.x
        for layer in self.layers:
            state = layer(state, graphs.edge_index).relu()
        return self.readout(self.pool(state, graphs.batch))


def graphs(samples=128, layer="GCNConv"):
    """Graphs of 10 to 39 nodes. The batch is PyTorch Geometric's, and its targets are `batch.y`."""
    from torch_geometric.data import Batch, Data

    items = []
    for i, nodes in enumerate(torch.randint(10, 40, (samples,)).tolist()):
        edges = torch.randint(nodes, (2, 2 * nodes + i % 6))
        items.append(Data(x=torch.randn(nodes, 16), edge_index=edges, y=torch.tensor([i % 2])))
    return workload(GraphClassifier(layer), Batch.from_data_list(items), F.cross_entropy)


class ForceField(nn.Module):
    """Energies from messages along edges, and forces as their gradient."""

    def __init__(self, width=64):
        super().__init__()
        self.kinds = nn.Embedding(8, width)
        self.filters = nn.ModuleList(nn.Sequential(nn.Linear(16, width), nn.SiLU()) for _ in range(3))
        self.updates = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.SiLU()) for _ in range(3))
        self.readout = nn.Linear(width, 1, bias=False)

    def forward(self, molecules):
        positions = molecules.pos.detach().requires_grad_()
        sender, receiver = molecules.edge_index
        lengths = (positions[sender] - positions[receiver]).norm(dim=1, keepdim=True)
        basis = (lengths - torch.linspace(0, 4, 16, device=lengths.device)).square().neg().exp()
        state = self.kinds(molecules.z)
        for filter, update in zip(self.filters, self.updates):
            state = state + update(torch.zeros_like(state).index_add(0, receiver, state[sender] * filter(basis)))
        return -torch.autograd.grad(self.readout(state).sum(), positions, create_graph=True)[0]


def forces(samples=32):
    """Molecules of 5 to 14 atoms, with an edge for each pair. The loss is that of the forces."""
    from torch_geometric.data import Batch, Data

    items = []
    for atoms in torch.randint(5, 15, (samples,)).tolist():
        edges = (~torch.eye(atoms, dtype=torch.bool)).nonzero().T
        positions, targets = torch.randn(2, atoms, 3)
        items.append(Data(z=torch.randint(8, (atoms,)), pos=positions, edge_index=edges, y=targets))
    return workload(ForceField(), Batch.from_data_list(items), F.mse_loss)


# In float32, rounding flips a few of a ResNet's millions of ReLUs between any two ways of computing it.
TOLERANCES = {"resnet50": 5e-2}
