"""The top eigenvalues of a language model's Hessian on some lines of text.

    python -m examples.spectrum --model distilbert/distilgpt2
    torchrun --standalone --nproc-per-node 2 -m examples.spectrum --shard

Under torchrun, each rank takes a share of the lines. With --shard it also keeps only a share of the model.
"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import funcgrad
from examples import demo


def shard(model):
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    blocks = next((module for module in model.modules() if isinstance(module, nn.ModuleList)), [])
    for unit in (*blocks, model):
        fully_shard(unit, mesh=mesh)


def main():
    parser = demo.arguments(__doc__)
    parser.add_argument("-k", type=int, default=5, help="how many eigenvalues (default: 5)")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--shard", action="store_true", help="under torchrun, shard the model with fully_shard")
    options = parser.parse_args()
    if options.shard and not dist.is_torchelastic_launched():
        parser.error("--shard needs several ranks. Start this with torchrun.")
    model, batch, lines = demo.load(parser, options)
    group, rank, ranks = None, 0, 1
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
        group, rank, ranks = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
    if options.shard:
        shard(model)
    mine = torch.arange(len(lines))[rank::ranks]
    data = [{key: value[rows] for key, value in batch.items()} for rows in mine.split(options.batch_size)]

    start = time.perf_counter()
    H = funcgrad.hessian_operator(funcgrad.objective(model.eval(), data, group=group))
    found = funcgrad.eigenpairs(H, options.k, progress=rank == 0)
    if rank == 0:
        print(f"{H}\n{found.products} products, {time.perf_counter() - start:.0f} s\n{'value':>12} {'residual':>9}")
        for value, residual in zip(found.values, found.residuals):
            print(f"{value:12.5f} {residual:9.1e}")
    if group is not None:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
