"""One of two data-parallel ranks: `python ddp_rank.py RANK FOLDER`."""

import sys

import torch
import torch.distributed as dist

import shapefuse as sf


class Model(torch.nn.Module):
    """PyTorch splits the graph wherever the weights fill a bucket, as each layer's do."""

    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(600, 600), torch.nn.Linear(600, 600)

    def forward(self, x):
        return self.second(self.first(x).tanh()).square().mean()


def job():
    torch.manual_seed(0)
    return Model(), [torch.randn(8, 600), torch.randn(14, 600)]


def main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model, batches = job()
    shared = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    fast = sf.compile(shared) if rank else torch.compile(shared, backend="shapefuse", dynamic=True)
    found = []
    for x in batches:
        model.zero_grad()
        fast(x.chunk(2)[rank].clone()).backward()
        found.append([p.grad.clone() for p in model.parameters()])
    torch.save((found, sf.stats()), f"{folder}/{rank}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
