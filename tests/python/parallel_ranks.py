"""One rank of a job that trains in parallel: `python parallel_ranks.py RANK RANKS DEVICE FOLDER`.

Each way of sharing a model is run compiled and eagerly, and what both gave is saved.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shapefuse as sf

BATCHES = (4, 7, 3)


def shapefuse(model, rank):
    """The ranks use different front ends."""
    return sf.compile(model) if rank else torch.compile(model, backend="shapefuse", dynamic=True)


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return self.down(nn.functional.gelu(self.up(x)))


class Counted(nn.Module):
    """PyTorch splits the graph wherever the weights fill a bucket, as each layer's do here."""

    def __init__(self):
        super().__init__()
        self.block, self.norm = Block(16, 17_000), nn.BatchNorm1d(16)

    def forward(self, x, time):
        return self.block(self.norm(x) + time % 1)


def data_parallel(mesh, wrap):
    model = Counted().to(mesh.device_type)
    shared = wrap(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))
    return model, lambda x: shared(x, len(x) * 1.3)


def fully_sharded(mesh, wrap):
    blocks = [Block(16, 22).to(mesh.device_type) for _ in range(2)]
    model = nn.Sequential(*(fully_shard(wrap(block), mesh=mesh) for block in blocks))
    return model, fully_shard(model, mesh=mesh)


def tensor_parallel(mesh, wrap):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    model = parallelize_module(Block(16, 24).to(mesh.device_type), mesh, plan)
    return model, wrap(model)


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x.clone()


def train(share, mesh, wrap):
    """The loss and the gradients of each step, and the state after the last."""
    torch.manual_seed(0)
    model, forward = share(mesh, wrap)
    optimizer, steps = torch.optim.SGD(model.parameters(), 0.1), []
    torch.manual_seed(0 if share is tensor_parallel else 1 + dist.get_rank())
    for rows in BATCHES:
        x = torch.randn(rows, 16, device=mesh.device_type, requires_grad=True)
        optimizer.zero_grad()
        loss = forward(x).square().mean()
        loss.backward()
        steps.append([loss.detach(), x.grad, *(whole(p.grad) for p in model.parameters())])
        optimizer.step()
    return steps, [whole(x) for x in model.state_dict().values()]


def main(rank, ranks, device, folder):
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=ranks)
    mesh, found = init_device_mesh(device, (ranks,)), {}
    for share in data_parallel, fully_sharded, tensor_parallel:
        sf.reset_stats()
        got = train(share, mesh, lambda model: shapefuse(model, rank))
        found[share.__name__] = got, train(share, mesh, lambda model: model), sf.stats()
    torch.save(found, f"{folder}/{rank}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
