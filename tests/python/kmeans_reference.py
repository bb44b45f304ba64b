"""Lloyd's algorithm in float64, for the k-means tests to compare with."""

import torch

ROUNDING = {
    torch.float16: 2**-10,
    torch.bfloat16: 2**-7,
    torch.float32: 2**-23,
    torch.float64: 2**-50,
}


def blobs(shape, dtype=torch.float32, device="cpu", seed=0):
    """Overlapping clusters, of shape (B, N, D)."""
    generator = torch.Generator().manual_seed(seed)
    centres = torch.randn(shape[0], 16, shape[2], generator=generator, dtype=torch.float64)
    picks = torch.randint(16, (shape[1],), generator=generator)
    noise = torch.randn(shape, generator=generator, dtype=torch.float64)
    return (noise + centres[:, picks] / 2).to(device, dtype)


def unit(x):
    return torch.nn.functional.normalize(x.double(), dim=-1, eps=1e-300)


def costs(x, centroids, metric="euclidean"):
    """The (B, N, K) costs, and the size that their rounding is relative to."""
    if metric == "euclidean":
        found = (
            torch.cdist(x.double(), centroids.double(), compute_mode="donot_use_mm_for_euclid_dist")
            ** 2
        )
        return found, found.amin(-1)
    if metric == "cosine":
        centroids = unit(centroids).to(x.dtype)
    x, centroids = x.double(), centroids.double()
    return -x @ centroids.mT, (x.abs() @ centroids.abs().mT).amax(-1)


def assert_nearest(x, centroids, labels, metric="euclidean"):
    assert labels.dtype == torch.int32
    found, size = costs(x, centroids, metric)
    excess = found.gather(-1, labels.long()[..., None])[..., 0] - found.amin(-1)
    rounding = ROUNDING[torch.promote_types(x.dtype, torch.float32)] * (8 + x.shape[-1] ** 0.5)
    assert (excess <= size * rounding).all(), f"{(excess > size * rounding).sum()} wrong labels"


def means(x, labels, old, metric="euclidean"):
    points = unit(x) if metric == "cosine" else x.double()
    index = labels.long()[..., None].expand_as(points)
    sums = torch.zeros_like(old, dtype=torch.float64).scatter_add(1, index, points)
    counts = torch.zeros_like(sums).scatter_add(1, index, torch.ones_like(points))
    found = torch.where(counts > 0, sums / counts, old.double())
    return found if metric == "euclidean" else unit(found)


def assert_means(x, labels, old, centroids, metric="euclidean"):
    wanted = means(x, labels, old, metric)
    assert centroids.dtype == x.dtype
    floor = ROUNDING[torch.promote_types(x.dtype, torch.float32)] * wanted.abs().max().item() * 4
    torch.testing.assert_close(centroids.double(), wanted, rtol=ROUNDING[x.dtype], atol=floor)
