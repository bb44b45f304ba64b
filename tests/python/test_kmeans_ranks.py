"""Two Gloo ranks on loopback give one process's result."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from kmeans_reference import blobs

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


@pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
def test_two_ranks_give_one_process_s_bits(device, tmp_path):
    wanted = fit_every_way(device, slice(None), None)
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONFAULTHANDLER": "1",  # a rank that aborts says where
    }
    commands = [[sys.executable, __file__, str(rank), device, tmp_path] for rank in range(2)]
    ranks = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for first, second in zip(*(torch.load(tmp_path / f"{n}.pt") for n in range(2)), strict=True):
        for name, (labels, centroids, *inertia) in wanted.items():
            assert torch.equal(torch.cat([first[name][0], second[name][0]], -1), labels), name
            assert torch.equal(first[name][1], centroids) and torch.equal(
                second[name][1], centroids
            )
            np.testing.assert_allclose(first[name][2:], inertia, rtol=1e-13)


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), *sys.argv[2:])
