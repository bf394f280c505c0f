"""Awkward models. Every call is run against all of them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.nn.utils import parametrizations

from tests.references import Lambda, bowl, sandwich


class Architecture(NamedTuple):
    build: Callable
    """Gives (model, batch) or (model, batch, forward)."""
    rows: str = "fast"
    hvp: str = "fast"
    """"fast", "fallback", "refused", or None where there is no Hessian to compare with."""
    stop_gradient: bool = False
    """Finite differences see through a stop-gradient or a cast, so the reference is double backward."""
    tolerance: float = 1e-7

    def make(self):
        torch.manual_seed(0)
        return (*self.build(), bowl)[:3]

    def fresh(self, _=None):
        return self.make()[0]


def tokens():
    return torch.randint(3, 30, (3, 7))


def padded():
    mask = (torch.arange(7) < torch.tensor([[7], [4], [2]])).long()
    ids = tokens()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def own_loss(model, batch):
    return model(**batch).loss


def hugging_face(build, **owed):
    """These cast their logits and more to float32."""
    return Architecture(lambda: (*build(), own_loss), stop_gradient=True, tolerance=1e-5, **owed)


def gpt2(**checkpointing):
    dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
    config = hf.GPT2Config(vocab_size=30, n_embd=16, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=1, **dropout)
    model = hf.GPT2LMHeadModel(config)
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)
    return model, padded()


SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}


def llama(lora=False, **checkpointing):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=30, num_key_value_heads=2, initializer_range=0.2, **SIZES))
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)
    if lora:
        import peft

        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        )
    return model, padded()


def bert():
    model = hf.BertForSequenceClassification(hf.BertConfig(vocab_size=30, **SIZES)).eval()
    return model, {**padded(), "labels": torch.tensor([1, 0, 1])}


def t5():
    config = hf.T5Config(
        vocab_size=30, d_model=16, d_kv=4, d_ff=24, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    return hf.T5ForConditionalGeneration(config).eval(), padded()


def pictures():
    return {"pixel_values": torch.randn(3, 3, 16, 16), "labels": torch.tensor([1, 0, 1])}


def resnet(training):
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1])
    return hf.ResNetForImageClassification(config).train(training), pictures()


def transformer(training):
    def forward(m, source, target, padding):
        causal = nn.Transformer.generate_square_subsequent_mask(4, dtype=source.dtype)
        return m.net(source, target, tgt_mask=causal, src_key_padding_mask=padding, memory_key_padding_mask=padding)

    net = Lambda(forward, net=nn.Transformer(8, 2, 1, 1, 12, dropout=0.0, activation="gelu", batch_first=True))
    # With a last norm of weight one, the loss would not depend on any layer before it.
    shaken(net.net.decoder.norm)
    return net.train(training), (torch.randn(3, 7, 8), torch.randn(3, 4, 8), padded()["attention_mask"] == 0)


def layers(shape, *parts):
    return lambda: (nn.Sequential(*(part() for part in parts)), (torch.randn(3, *shape),))


def shaken(layer):
    """Norm layers start at weight one and bias zero, which would hide faults."""
    for tensor in [*layer.parameters(), *layer.buffers()]:
        if tensor.is_floating_point():
            tensor.data += torch.rand_like(tensor)
    return layer


def normed(make):
    return layers((2, 5, 5), lambda: nn.Conv2d(2, 4, 2), lambda: shaken(make()), nn.Tanh)


def embedded(**options):
    return nn.Sequential(nn.Embedding(5, 4, **options), nn.Tanh(), nn.Linear(4, 2)), (torch.randint(5, (3, 6)),)


def tied():
    net = nn.Sequential(nn.Embedding(30, 4), nn.Tanh(), nn.Linear(4, 30))
    net[2].weight = net[0].weight
    return net, (tokens(),)


def registered_twice():
    layer = nn.Linear(3, 3)
    return nn.Sequential(layer, nn.Tanh(), layer), (torch.randn(4, 3),)


def tied_and_renormalised():
    net, batch = tied()
    net[0].max_norm = 1.0
    return net, batch


def bags(mode, **options):
    def forward(m, ids):
        offsets = (6 * torch.arange(len(ids))[:, None] + torch.tensor([0, 0, 2])).flatten()
        return m.bag(ids.flatten(), offsets.to(ids.device)).tanh()

    return Lambda(forward, bag=nn.EmbeddingBag(5, 4, mode=mode, **options)), (torch.randint(5, (3, 6)),)


def packed(lengths):
    def forward(m, x, lengths):
        output = m.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[0]
        return nn.utils.rnn.pad_packed_sequence(output, batch_first=True, total_length=5)[0]

    return Lambda(forward, rnn=nn.GRU(3, 4, 2, bidirectional=True)), (torch.randn(3, 5, 3), torch.tensor(lengths))


def transcribed():
    def forward(model, batch):
        return F.ctc_loss(model(batch[0]).log_softmax(-1).transpose(0, 1), *batch[1:])

    labels = torch.tensor([[1, 1, 2], [3, 2, 0], [2, 0, 0]])
    return nn.Linear(3, 4), (torch.randn(3, 6, 3), labels, torch.tensor([6, 4, 5]), torch.tensor([3, 2, 1])), forward


def warped(m, x):
    return F.grid_sample(x, m.flow(x).tanh().movedim(1, -1), align_corners=False)


def zeroed_where_negative(h):
    h = h.sin() * 1
    h[h < 0] = 0.1
    return h


def adds_a_hook_once(m, x):
    if not hasattr(m, "handle"):
        m.handle = m.layer.register_forward_hook(lambda module, args, output: output.tanh())
    return m.layer(x)


def with_penalty():
    return *sandwich(torch.tanh), lambda model, batch: bowl(model, batch) + model.first.weight.pow(4).sum()


def weights_in_a_list():
    net, batch = sandwich(torch.tanh)
    net.kept = [net.first.weight, net.last.bias]
    return (
        net,
        batch,
        lambda model, batch: bowl(model, batch) * torch.cat([model.kept[0][0], model.kept[1]]).sin().sum(),
    )


def frozen_and_unused():
    net, batch = sandwich(torch.tanh)
    net.first.weight.requires_grad_(False)
    net.spare = nn.Linear(2, 2)
    return net, batch


def gated_under_no_grad(h):
    with torch.no_grad():
        gate, view = h.sigmoid(), h.view(-1, 4)
    return h * gate * view.cos()


def clamps_its_weight(m, x):
    m.layer.weight.data.clamp_(-0.2, 0.2)
    return m.layer(x).tanh()


def remembers(m, x):
    m.steps += 1
    m.last = m.layer(x.mul_(2)).tanh()
    return m.last * m.steps


def stateful():
    net = Lambda(remembers, layer=nn.Linear(3, 2))
    net.register_buffer("steps", torch.zeros(()))
    return net, (torch.randn(4, 3),)


def slope(m, x, order):
    x = x.detach().requires_grad_()
    y = m.energy(x)
    for _ in range(order):
        y = torch.autograd.grad(y.square().sum(), x, create_graph=True)[0]
    return y


def force_field(order=1, smooth=None):
    energy = nn.Sequential(nn.Linear(3, 4), smooth or shaken(nn.LayerNorm(4)), nn.SiLU(), nn.Linear(4, 1))
    return Lambda(lambda m, x: slope(m, x, order), energy=energy), (torch.randn(4, 3),)


def constant_slope(h):
    return h * torch.autograd.grad(h.sin().sum(), h, retain_graph=True)[0]


def centres_on_samples(distance):
    x = torch.randn(4, 3)
    return Lambda(lambda m, x: torch.exp(-distance(x, m.centres)), centres=nn.Parameter(x[:2].clone())), (x,)


class Adaptable(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


class OldStyle(Adaptable):
    """What it keeps on `ctx` could hide a tensor, so it is not adapted."""

    @staticmethod
    def forward(ctx, x):
        ctx.helper = object()
        return Adaptable.forward(ctx, x)


class NewStyle(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].cos()

    jvp = backward


class KeepsItsSlope(OldStyle):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(ctx, g):
        return g * (ctx.saved_tensors[0].abs() < 1)


def hooked():
    net, batch = sandwich(torch.tanh)
    net.last.register_full_backward_hook(lambda *_: None)
    return net, batch


def scripted():
    net, batch = sandwich(torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.SiLU(), nn.Tanh(), nn.Sigmoid())))
    for _ in range(3):
        bowl(net, batch)
    return net, batch


def around(middle, **owed):
    return Architecture(lambda: sandwich(middle), **owed)


A = Architecture
ARCHITECTURES = {
    "gpt2": hugging_face(gpt2),
    "gpt2_checkpointed": hugging_face(lambda: gpt2(use_reentrant=False)),
    "gpt2_reentrant": hugging_face(lambda: gpt2(use_reentrant=True)),
    "llama": hugging_face(llama),
    "llama_lora_checkpointed": hugging_face(lambda: llama(lora=True, use_reentrant=False)),
    "bert": hugging_face(bert),
    "t5": hugging_face(t5),
    "vit": hugging_face(
        lambda: (hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=8, **SIZES)), pictures())
    ),
    "resnet": hugging_face(lambda: resnet(False)),
    "resnet_training": hugging_face(lambda: resnet(True), rows="refused"),
    "transformer": A(lambda: transformer(True)),
    "transformer_eval": A(lambda: transformer(False)),
    "lstm": A(lambda: (Lambda(lambda m, x: m.r(x)[0], r=nn.LSTM(3, 4, batch_first=True)), (torch.randn(3, 5, 3),))),
    "conv1d_same": A(layers((2, 9), lambda: nn.Conv1d(2, 3, 3, padding="same", dilation=2), nn.Tanh)),
    "conv2d_even_same": A(layers((2, 5, 5), lambda: nn.Conv2d(2, 3, 2, padding="same"), nn.Tanh)),
    "conv2d_reflect": A(layers((4, 6, 6), lambda: nn.Conv2d(4, 4, 3, 2, 1, groups=2, padding_mode="reflect"), nn.Tanh)),
    "conv3d": A(layers((2, 4, 4, 4), lambda: nn.Conv3d(2, 3, 2, padding=(1, 0, 1)), nn.Tanh)),
    "conv_without_batch_axis": A(
        lambda: (
            Lambda(lambda m, x: torch.stack([m.c(i) for i in x]).tanh(), c=nn.Conv1d(2, 3, 2)),
            (torch.randn(3, 2, 5),),
        )
    ),
    "conv_transposed": A(layers((2, 3, 3), lambda: nn.ConvTranspose2d(2, 3, 2, 2), nn.Tanh)),
    "relu_in_place": A(layers((2, 3), lambda: nn.Linear(3, 4), lambda: nn.ReLU(inplace=True), lambda: nn.Linear(4, 2))),
    "layer_norm": A(normed(lambda: nn.LayerNorm((4, 4)))),
    "layer_norm_bias_only": A(
        lambda: sandwich(Lambda(lambda m, h: F.layer_norm(h, (4,), None, m.b), b=nn.Parameter(torch.randn(4))))
    ),
    "rms_norm": A(normed(lambda: nn.RMSNorm(4))),
    "group_norm": A(normed(lambda: nn.GroupNorm(2, 4))),
    "group_norm_channels_last": A(
        lambda: (
            Lambda(lambda m, x: m.n(m.a(x).movedim(-1, 1)), a=nn.Linear(2, 4), n=shaken(nn.GroupNorm(2, 4))),
            (torch.randn(3, 3, 3, 2),),
        )
    ),
    "instance_norm": A(normed(lambda: nn.InstanceNorm2d(4, affine=True))),
    "instance_norm_tracked": A(normed(lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True))),
    "batch_norm_eval": A(normed(lambda: nn.BatchNorm2d(4).eval())),
    "batch_norm_training": A(normed(lambda: nn.BatchNorm2d(4)), "refused"),
    "batch_norm_untracked": A(normed(lambda: nn.BatchNorm2d(4, track_running_stats=False).eval()), "refused"),
    "weight_norm": A(lambda: sandwich(parametrizations.weight_norm(nn.Linear(4, 4)))),
    "spectral_norm": A(lambda: sandwich(parametrizations.spectral_norm(nn.Linear(4, 4))), stop_gradient=True),
    "embedding_padding": A(lambda: embedded(padding_idx=1), stop_gradient=True),
    "embedding_sparse": A(lambda: embedded(sparse=True)),
    "embedding_max_norm": A(lambda: embedded(max_norm=1.0), hvp=None),
    "embedding_by_frequency": A(lambda: embedded(scale_grad_by_freq=True), hvp="refused"),
    "tied": A(tied),
    "tied_max_norm": A(tied_and_renormalised, hvp=None),
    "bag_mean_padded": A(lambda: bags("mean", padding_idx=1), hvp=None),
    "bag_max": A(lambda: bags("max")),
    "bag_sparse": A(lambda: bags("sum", sparse=True)),
    "gru_packed": A(lambda: packed([4, 4, 4])),
    "gru_packed_ragged": A(lambda: packed([3, 5, 2]), "fallback"),
    "ctc": A(transcribed),
    "grid_sample": A(lambda: (Lambda(warped, flow=nn.Conv2d(1, 2, 2)), (torch.randn(3, 1, 5, 5),))),
    "one_hot": around(lambda h: h.sin() * F.one_hot(h.argmax(1), 4)),
    "clamped_in_place": around(lambda h: (h * h).cumsum_(1).clamp_(0.05, 0.9).mul_(h)),
    "masked_write": around(zeroed_where_negative),
    "masked_read": around(lambda h: h * h[h >= h.median(1, True)[0]].view(len(h), -1).sin().sum(1, True)),
    "channels_last": A(
        layers(
            (2, 4, 4),
            lambda: Lambda(lambda m, x: x.to(memory_format=torch.channels_last)),
            lambda: nn.Conv2d(2, 3, 2),
            nn.Tanh,
        )
    ),
    "adds_a_hook_once": A(lambda: (Lambda(adds_a_hook_once, layer=nn.Linear(3, 2)), (torch.randn(4, 3),))),
    "registered_twice": A(registered_twice),
    "with_penalty": A(with_penalty),
    "weights_in_a_list": A(weights_in_a_list),
    "frozen_and_unused": A(frozen_and_unused),
    "clamps_its_weight": A(
        lambda: (Lambda(clamps_its_weight, layer=nn.Linear(3, 2)), (torch.randn(4, 3),)), stop_gradient=True
    ),
    "stateful": A(stateful),
    "no_grad": around(gated_under_no_grad, stop_gradient=True),
    "detach_and_data": around(lambda h: h * h.detach().sin() * h.data.cos(), stop_gradient=True),
    "constant_slope": around(constant_slope, stop_gradient=True),
    "forces": A(force_field),
    "forces_group_norm": A(lambda: force_field(smooth=shaken(nn.GroupNorm(1, 4)))),
    "second_derivative_in_forward": A(lambda: force_field(2, nn.Tanh())),
    "squared_norm_at_zero": A(lambda: centres_on_samples(lambda x, c: (x[:, None] - c).norm(dim=-1) ** 2)),
    "squared_cdist_at_zero": A(lambda: centres_on_samples(lambda x, c: torch.cdist(x, c).square())),
    "norm_at_zero": A(lambda: centres_on_samples(lambda x, c: (x[:, None] - c).norm(dim=-1).cos()), hvp="refused"),
    "old_style_function": around(OldStyle.apply, rows="fallback", hvp="fallback"),
    "adapted_function": around(Adaptable.apply),
    "new_style_function": around(NewStyle.apply),
    "first_order_function": around(KeepsItsSlope.apply, hvp="refused"),
    "straight_through": around(StraightThrough.apply, stop_gradient=True),
    "backward_hook": A(hooked),
    "cond": around(lambda h: torch.cond(h.isfinite().all(), lambda h: h.sin(), lambda h: h.cos(), (h,)), hvp=None),
    "assertion": around(lambda h: h.tanh() if h.isfinite().all() else h),
    "branch": around(
        lambda h: torch.stack([r.tanh() if r[0] > h.new_tensor(r[1].item()) else r.sin() for r in h]), rows="fallback"
    ),
    "torchscript": A(scripted),
}
