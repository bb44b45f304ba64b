"""Two Gloo ranks on loopback, and one NCCL rank, give one process's result."""

import pickle
import sys

import numpy as np
import pytest
import torch
from kmeans_reference import blobs
from ranks import run_ranks

import shapefuse as sf
from shapefuse import kmeans


def fit_every_way(device, shard, group):
    """Labels and centroids, by name."""
    whole = blobs((2, 900, 40), device=device)
    x, weights = whole[:, shard], torch.arange(900)[shard] % 5
    torch.manual_seed(0)
    found = {
        "batch": kmeans.batch_kmeans_Euclid(x, 37, 5, process_group=group)[:2],
        "cosine": kmeans.batch_kmeans_Cosine(x, 37, 50, 0.05, process_group=group)[:2],
        "streamed": kmeans.kmeans_largeN(
            x[0].cpu(), 37, 5, BLOCK_N=99, device=device, dtype=torch.half, process_group=group
        ),
    }
    with_empty = torch.cat([whole[0, :6], torch.full_like(whole[0, :1], 99)])
    for name, start in ("seeded", "k-means++"), ("random", "random"), ("relocated", with_empty):
        model = kmeans.KMeans(7, init=start, n_init=1, random_state=0, process_group=group)
        model = pickle.loads(pickle.dumps(model.fit(x[0], sample_weight=weights)))
        found[name] = model.labels_, model.cluster_centers_, model.inertia_
    model = kmeans.KMeans(7, n_init=1, random_state=0, process_group=group)
    model.fit(x[0], sample_weight=torch.logspace(0, -90, 900, dtype=torch.float64)[shard])
    found["banded"] = model.labels_, model.cluster_centers_, model.inertia_
    return found


def run_rank(rank, device, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    group = torch.distributed.group.WORLD
    shards = [slice(cut) if rank == 0 else slice(cut, None) for cut in (333, 900)]
    torch.save([fit_every_way(device, shard, group) for shard in shards], f"{folder}/{rank}.pt")
    x = blobs((1, 90, 40), device=device)
    with pytest.raises(sf.ArgumentError, match="ranks differ in n_clusters"):
        kmeans.batch_kmeans_Euclid(x, 40 + rank, process_group=group)
    x[0, 80, 0] = torch.nan if rank else 0
    with pytest.raises(sf.ArgumentError, match="NaN"):
        kmeans.batch_kmeans_Euclid(x, 40, init_centroids=x[:, :40], process_group=group)
    torch.distributed.destroy_process_group()


def run_nccl_rank(device, folder):
    torch.distributed.init_process_group("nccl", f"file://{folder}/store", rank=0, world_size=1)
    torch.save(fit_every_way(device, slice(None), torch.distributed.group.WORLD), f"{folder}/0.pt")
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
def test_two_ranks_give_one_process_s_bits(device, tmp_path):
    wanted = fit_every_way(device, slice(None), None)
    run_ranks(__file__, 2, device, tmp_path)
    for first, second in zip(*(torch.load(tmp_path / f"{n}.pt") for n in range(2)), strict=True):
        for name, (labels, centroids, *inertia) in wanted.items():
            assert torch.equal(torch.cat([first[name][0], second[name][0]], -1), labels), name
            assert torch.equal(first[name][1], centroids) and torch.equal(
                second[name][1], centroids
            )
            np.testing.assert_allclose(first[name][2:], inertia, rtol=1e-13)


@pytest.mark.parametrize("target", ["cuda"], indirect=True)
def test_one_nccl_rank_gives_one_process_s_bits(device, tmp_path):
    run_ranks(__file__, 1, device, tmp_path)
    got, want = torch.load(tmp_path / "0.pt"), fit_every_way(device, slice(None), None)
    for name, (labels, centroids, *inertia) in want.items():
        assert torch.equal(got[name][0], labels) and torch.equal(got[name][1], centroids), name
        np.testing.assert_allclose(got[name][2:], inertia, rtol=1e-13)


if __name__ == "__main__":
    rank, count = map(int, sys.argv[1:3])
    run_rank(rank, *sys.argv[3:]) if count > 1 else run_nccl_rank(*sys.argv[3:])
