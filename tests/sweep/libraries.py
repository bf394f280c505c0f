"""Tiny random models from the libraries of the `sweep` extra, in both modes."""

import functools
import importlib
import os
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from tests.references import Lambda, bowl
from tests.sweep.judge import Case


def library(name):
    """Imported on demand, as the tests of the other cases run without the extra."""
    # e3nn reads its constants with torch.load.
    os.environ.setdefault("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    # bitsandbytes would look for kernels on the Hugging Face hub.
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        return importlib.import_module(name)


def denoiser(kind, shape, inputs=dict, **config):
    def build():
        model = getattr(library("diffusers"), kind)(**config)
        batch = {"x": torch.randn(3, *shape), "timestep": torch.tensor([3, 500, 900]), **inputs()}

        def forward(model, batch):
            output = model(batch["x"], **{key: value for key, value in batch.items() if key != "x"}).sample
            return F.mse_loss(output, batch["x"].cos())

        return model, batch, forward

    return build


def autoencoder():
    model = library("diffusers").AutoencoderKL(block_out_channels=[4], latent_channels=2, norm_num_groups=2)

    def forward(model, batch):
        posterior = model.encode(batch[0]).latent_dist
        return F.mse_loss(model.decode(posterior.mode()).sample, batch[0]) + 0.01 * posterior.kl().mean()

    return model, (torch.randn(3, 3, 4, 4),), forward


def language_model(**options):
    def build():
        x = library("x_transformers")
        layers = x.Decoder(dim=8, depth=2, heads=2, attn_dim_head=4, **options)
        model = x.AutoregressiveWrapper(x.TransformerWrapper(num_tokens=12, max_seq_len=8, attn_layers=layers))
        return model, (torch.randint(12, (3, 7)),), lambda model, batch: model(batch[0])

    return build


def masked_encoder():
    encoder = library("x_transformers").Encoder(
        dim=8, depth=1, heads=2, attn_dim_head=4, rel_pos_bias=True, macaron=True
    )
    mask = torch.arange(5) < torch.tensor([[5], [2], [4]])
    return Lambda(lambda m, x, mask: m.encoder(x, mask=mask).sin(), encoder=encoder), (torch.randn(3, 5, 8), mask), bowl


def neural_ode(solver, **options):
    def forward(m, x):
        times = torch.tensor([0.0, 0.5], dtype=x.dtype)
        return getattr(library("torchdiffeq"), solver)(m.field, m.first(x), times, **options)[-1]

    def build():
        field = Lambda(lambda m, t, y: m.linear(y).tanh() * (1 + t), linear=nn.Linear(4, 4))
        return Lambda(forward, first=nn.Linear(3, 4), field=field), (torch.randn(3, 3),), bowl

    return build


def quantiser(kind, **options):
    def forward(model, batch):
        codes, _, *penalties = model.quantiser(model.first(batch[0]))
        return model.last(codes).sin().mean() + sum(penalty.mean() for penalty in penalties)

    def build():
        layer = getattr(library("vector_quantize_pytorch"), kind)(dim=4, **options)
        return (
            Lambda(None, first=nn.Linear(3, 4), quantiser=layer, last=nn.Linear(4, 2)),
            (torch.randn(3, 5, 3),),
            forward,
        )

    return build


def mace_model():
    o3, modules = library("e3nn.o3"), library("mace.modules")
    return modules.ScaleShiftMACE(
        r_max=3.0,
        num_bessel=3,
        num_polynomial_cutoff=5,
        max_ell=1,
        interaction_cls=modules.interaction_classes["RealAgnosticResidualInteractionBlock"],
        interaction_cls_first=modules.interaction_classes["RealAgnosticInteractionBlock"],
        num_interactions=2,
        num_elements=2,
        hidden_irreps=o3.Irreps("2x0e + 2x1o"),
        MLP_irreps=o3.Irreps("2x0e"),
        radial_MLP=[4],
        atomic_energies=torch.tensor([-1.0, -2.0]).numpy(),
        avg_num_neighbors=2.0,
        atomic_numbers=[1, 8],
        correlation=2,
        gate=F.silu,
        atomic_inter_scale=1.0,
        atomic_inter_shift=0.0,
    )


def molecules(sizes):
    """As MACE's own `AtomicData`."""
    data, table = library("mace.data"), library("mace.tools").AtomicNumberTable([1, 8])

    def molecule(size):
        configuration = data.Configuration(
            atomic_numbers=torch.tensor([8] + [1] * (size - 1)).numpy(),
            positions=(torch.arange(size)[:, None] * 0.5 + 0.5 * torch.rand(size, 3)).numpy(),
            properties={"energy": torch.randn(()).item(), "forces": torch.randn(size, 3).numpy()},
            property_weights={"energy": 1.0, "forces": 1.0},
        )
        return data.AtomicData.from_config(configuration, z_table=table, cutoff=3.0)

    return [molecule(size) for size in sizes]


def mace_loss(model, batch):
    """As MACE's trainer computes it."""
    return library("mace.modules").WeightedEnergyForcesLoss()(batch, model(batch.to_dict(), training=True))


def force_field():
    """The judge cuts tensors, so each sample is the positions of one molecule. Its own batches have tests apart."""
    (molecule,), collate = molecules([3]), library("mace.tools.torch_geometric").Batch.from_data_list

    def forward(model, batch):
        graphs = collate([molecule] * len(batch[0]))
        graphs.positions = batch[0].flatten(0, 1).clone()
        return mace_loss(model, graphs)

    return mace_model(), (molecule.positions + 0.1 * torch.randn(3, 3, 3),), forward


UNET = {"block_out_channels": [4, 8], "layers_per_block": 1, "norm_num_groups": 2, "sample_size": 4}
MODELS = {
    "diffusers UNet2DModel": denoiser(
        "UNet2DModel",
        (3, 4, 4),
        down_block_types=["DownBlock2D", "AttnDownBlock2D"],
        up_block_types=["AttnUpBlock2D", "UpBlock2D"],
        attention_head_dim=4,
        **UNET,
    ),
    "diffusers UNet2DConditionModel": denoiser(
        "UNet2DConditionModel",
        (4, 4, 4),
        lambda: {"encoder_hidden_states": torch.randn(3, 2, 4)},
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
        cross_attention_dim=4,
        attention_head_dim=2,
        **UNET,
    ),
    "diffusers AutoencoderKL": autoencoder,
    "x-transformers Decoder": language_model(),
    "x-transformers Decoder (rotary, fused)": language_model(
        rotary_pos_emb=True, rotary_emb_dim=4, verbose=False, attn_flash=True, use_rmsnorm=True
    ),
    "x-transformers Decoder (ALiBi)": language_model(alibi_pos_bias=True, ff_glu=True, attn_qk_norm=True),
    "x-transformers Encoder": masked_encoder,
    "torchdiffeq rk4": neural_ode("odeint", method="rk4", options={"step_size": 0.25}),
    "torchdiffeq dopri5": neural_ode("odeint", rtol=1e-9, atol=1e-11),
    "torchdiffeq adjoint": neural_ode("odeint_adjoint", method="rk4", options={"step_size": 0.125}),
    "vector-quantize-pytorch VectorQuantize": quantiser("VectorQuantize", codebook_size=6),
    "vector-quantize-pytorch ResidualVQ": quantiser("ResidualVQ", codebook_size=6, num_quantizers=2),
    "vector-quantize-pytorch FSQ": quantiser("FSQ", levels=[3, 5]),
    "mace-torch ScaleShiftMACE": force_field,
}


def cases(name, count, seed):
    def build(training):
        model, batch, forward = MODELS[name]()
        with torch.no_grad():
            for p in model.parameters():
                p += 0.1 * torch.randn_like(p)
        return model.train(training), batch, forward

    modes = [("eval", False), ("training", True)]
    options = {"tolerance": 1e-4, "stops_gradients": name.startswith("vector")}
    return [Case(name, mode, functools.partial(build, training), **options) for mode, training in modes][seed % 2 :][
        :count
    ]


def groups():
    return {("Other libraries", name): functools.partial(cases, name) for name in MODELS}
