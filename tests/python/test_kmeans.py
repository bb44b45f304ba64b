"""The k-means kernels on every target, against float64."""

import pytest
import torch
from kmeans_reference import assert_means, assert_nearest, blobs, means

import shapefuse as sf
from shapefuse import kmeans

FITS = {
    "euclidean": kmeans.batch_kmeans_Euclid,
    "cosine": kmeans.batch_kmeans_Cosine,
    "dot": kmeans.batch_kmeans_Dot,
}
HALF, BFLOAT, FLOAT, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64
on_gpu = pytest.mark.parametrize("target", ["cuda"], indirect=True)


def check_steps(x, clusters, metric="euclidean", steps=3):
    """Checks that the last of some iterations follows from those before it."""
    start, kept = x[:, :clusters], x.clone()
    _, before, _ = FITS[metric](x, clusters, steps - 1, init_centroids=start)
    labels, after, count = FITS[metric](x, clusters, steps, init_centroids=start)
    assert count == steps
    assert_nearest(x, before, labels, "euclidean" if metric == "euclidean" else "dot")
    assert_means(x, labels, before, after, metric)
    assert torch.equal(x, kept)


@pytest.mark.parametrize(
    ("shape", "clusters", "dtype", "metric"),
    [
        ((2, 700, 40), 37, HALF, "euclidean"),
        ((2, 700, 40), 37, FLOAT, "euclidean"),
        ((2, 700, 40), 37, BFLOAT, "cosine"),
        ((1, 500, 33), 150, FLOAT, "dot"),
        ((2, 300, 19), 70, DOUBLE, "euclidean"),
        ((1, 150, 300), 40, HALF, "euclidean"),  # split D
        ((2, 150, 131), 140, FLOAT, "euclidean"),
        ((1, 9000, 1), 70, FLOAT, "euclidean"),
        ((5, 50, 40), 5, HALF, "euclidean"),  # on chip
        ((5, 50, 40), 11, BFLOAT, "cosine"),
        ((3, 40, 300), 5, HALF, "euclidean"),
        ((3, 1, 40), 1, HALF, "euclidean"),
    ],
    ids=str,
)
def test_an_iteration_is_lloyds(device, shape, clusters, dtype, metric):
    check_steps(blobs(shape, dtype, device), clusters, metric)


@on_gpu
@pytest.mark.parametrize("dtype", [HALF, BFLOAT, FLOAT], ids=str)
@pytest.mark.parametrize(
    ("dims", "clusters", "metric"),
    [
        (3, 60, "euclidean"),
        (8, 256, "euclidean"),
        (64, 20, "dot"),
        (100, 500, "euclidean"),
        (128, 5000, "euclidean"),
        (200, 300, "cosine"),
        (300, 130, "euclidean"),
        (768, 600, "euclidean"),
        (1001, 100, "euclidean"),
    ],
)
def test_every_shape_of_stage(device, dims, clusters, metric, dtype):
    check_steps(blobs((3, 20011, dims), dtype, device), clusters, metric)


@pytest.mark.parametrize(
    ("dims", "clusters", "dtype", "offset"),
    [(40, 60, FLOAT, 0), (40, 60, HALF, 50), (3, 700, FLOAT, 0), (19, 130, DOUBLE, 0)],
    ids=str,
)
def test_skipping_points_on_a_cpu_changes_no_label(dims, clusters, dtype, offset):
    x = (blobs((2, 3001, dims)) * 4 + offset).round().to(dtype)  # whole numbers, for many ties
    centroids = x[:, :clusters]
    for _ in range(25):
        labels, centroids, _ = kmeans.batch_kmeans_Euclid(x, clusters, 1, init_centroids=centroids)
    found = kmeans.batch_kmeans_Euclid(x, clusters, 25, init_centroids=x[:, :clusters])
    assert torch.equal(found[0], labels) and torch.equal(found[1], centroids)
    streamed = kmeans.kmeans_largeN(
        x[1].double(), clusters, 25, 0, False, 700, x[1, :clusters], "cpu", dtype
    )
    assert torch.equal(streamed[0], labels[1])


@pytest.mark.parametrize("dtype", [HALF, FLOAT], ids=str)
def test_ties_go_to_the_lowest_index(device, dtype):
    x = blobs((1, 200, 40), dtype, device).round()
    centroids = x[:, :20].repeat(1, 3, 1)
    wanted = ((x[:, :, None].double() - centroids[:, None]) ** 2).sum(-1).argmin(-1)
    assert torch.equal(kmeans.assign(x, centroids).long(), wanted)


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [(FLOAT, 1, 1e5), (HALF, 8000, 0), (HALF, 4, 2000), (FLOAT, 1e25, 0), (FLOAT, 1e-30, 0)],
    ids=str,
)
def test_data_that_is_far_away_large_or_small(device, dtype, scale, offset):
    check_steps((blobs((1, 400, 40), DOUBLE, device) * scale + offset).to(dtype), 37)


def test_tight_clusters_on_both_sides_of_the_origin(device):
    x = blobs((1, 400, 40), FLOAT, device)
    x[:, ::2] += 3e4
    x[:, 1::2] -= 3e4
    check_steps(x, 37)


def test_one_outlier_does_not_blur_the_rest(device):
    x = blobs((1, 400, 40), FLOAT, device)
    x[0, 5] = 1e9
    check_steps(x, 37)
    labels, centroids, _ = kmeans.batch_kmeans_Euclid(x, 37, 1, init_centroids=x[:, :37])
    torch.testing.assert_close(centroids, means(x, labels, centroids).float(), rtol=2e-7, atol=0)


def test_float32_keeps_its_low_bits(device):
    x = blobs((1, 300, 40), FLOAT, device)
    nudges = blobs((1, 37, 40), FLOAT, device, seed=1) * 1e-4
    centroids = x[:, :1] + nudges
    assert_nearest(x, centroids, kmeans.assign(x, centroids))


def test_strides_do_not_change_the_bits(device):
    x = blobs((2, 500, 40), HALF, device)
    wanted = kmeans.batch_kmeans_Euclid(x, 37, 3, init_centroids=x[:, :37])
    shifted = torch.nn.functional.pad(x, (2, 4))[..., 2:42]
    for view in x.mT.contiguous().mT, shifted, x.transpose(0, 1).contiguous().transpose(0, 1):
        found = kmeans.batch_kmeans_Euclid(view, 37, 3, init_centroids=view[:, :37])
        assert torch.equal(found[0], wanted[0]) and torch.equal(found[1], wanted[1])


@pytest.mark.parametrize(("points", "clusters"), [(60, 5), (500, 37)])
def test_a_tolerance_stops_the_batch_and_drops_the_last_move(device, points, clusters):
    x = blobs((2, points, 40), HALF, device)
    runs = [
        kmeans.batch_kmeans_Euclid(x, clusters, n, init_centroids=x[:, :clusters]) for n in range(4)
    ]
    shifts = [(runs[n + 1][1].double() - runs[n][1]).norm(dim=-1).max().item() for n in range(3)]
    assert shifts[2] < shifts[1] < shifts[0]
    tolerance = (shifts[1] + shifts[2]) / 2
    labels, centroids, count = kmeans.batch_kmeans_Euclid(
        x, clusters, 50, tolerance, x[:, :clusters]
    )
    assert count == 3 and torch.equal(labels, runs[3][0]) and torch.equal(centroids, runs[2][1])


def test_an_empty_cluster_keeps_its_centroid(device):
    x = blobs((1, 500, 40), HALF, device)
    start = torch.cat([x[:, :36], torch.full_like(x[:, :1], 50)], 1)
    labels, centroids, _ = kmeans.batch_kmeans_Euclid(x, 37, 2, init_centroids=start)
    assert labels.max() == 35 and torch.equal(centroids[:, 36], start[:, 36])


@pytest.mark.parametrize("clusters", [7, 5000])
def test_the_update_alone(device, clusters):
    x, old = blobs((2, 900, 40), HALF, device), blobs((2, clusters, 40), HALF, device, seed=1)
    labels = torch.randint(clusters - 1, (2, 900), device=device)
    assert_means(x, labels, old, kmeans.triton_centroid_update_euclid(x, labels, old))
    for bad in -1, clusters, 1 << 32:
        labels[1, 77] = bad
        with pytest.raises(sf.OutOfRangeError, match="a label is outside"):
            kmeans.triton_centroid_update_euclid(x, labels, old)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(("points", "clusters"), [(60, 5), (500, 37)])
def test_values_that_are_not_finite(device, value, points, clusters):
    x = blobs((2, points, 40), HALF, device)
    bad = x.clone()
    bad[1, 3, 39] = value
    with pytest.raises(sf.ArgumentError, match="points contain NaN or infinity"):
        kmeans.batch_kmeans_Euclid(bad, clusters, init_centroids=x[:, :clusters])
    with pytest.raises(sf.ArgumentError, match="centroids contain NaN or infinity"):
        kmeans.batch_kmeans_Euclid(x, clusters, init_centroids=bad[:, :clusters])


def test_new_sizes_build_nothing(device):
    kmeans.batch_kmeans_Euclid(blobs((2, 700, 40), HALF, device), 37, 2)
    sf.reset_stats()
    kmeans.batch_kmeans_Euclid(blobs((3, 411, 40), HALF, device), 50, 2)
    assert sf.stats()["builds"] == sf.stats()["cache_hits"] == 0 < sf.stats()["launches"]


@pytest.mark.parametrize("dtype", [None, HALF], ids=str)
def test_streaming_gives_the_bits_of_resident_data(device, dtype, monkeypatch):
    x = blobs((1, 700, 40))
    resident = x.to(device, dtype)
    wanted = kmeans.batch_kmeans_Euclid(resident, 37, 4, init_centroids=x[:, :37])
    for spare in 0, 40000, 1 << 30:
        monkeypatch.setattr(kmeans._arrays.Place, "spare_bytes", lambda _, spare=spare: spare)
        labels, centroids = kmeans.kmeans_largeN(
            x[0], 37, 4, 0, False, 90, x[0, :37], device, dtype
        )
        assert torch.equal(labels, wanted[0][0]) and torch.equal(centroids, wanted[1][0])
    labels = kmeans.kmeans_largeN_assign(x[0], centroids, 90, device, dtype)
    assert torch.equal(labels, kmeans.assign(resident[0], centroids))


@pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
def test_equal_seeds_give_equal_bits_on_any_number_of_threads(device):
    x, threads, found = blobs((2, 20000, 40), FLOAT, device), torch.get_num_threads(), []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            found.append(
                kmeans.FlashKMeans(40, 37, niter=4, seed=5, device=device).fit(x).centroids_b
            )
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*found)


@on_gpu
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(
    ("shape", "clusters"),
    [
        ((70000, 64, 32), 8),
        ((70000, 64, 768), 8),
        ((700, 64, 768), 8),  # the same kernels, at a size that racecheck checks in a minute
        ((1, 1 << 27, 24), 16),
    ],
    ids=str,
)
def test_sizes_past_a_grid_axis_and_past_32_bits(device, shape, clusters, metric):
    problems, points, dims = shape
    x = torch.randn(shape, dtype=HALF, device=device)
    start = x[:, :clusters].clone()
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    labels, centroids, _ = FITS[metric](x, clusters, 1, init_centroids=start)
    assigned = kmeans.assign(x, start, metric)
    updated = kmeans.triton_centroid_update_euclid(x, assigned, start)
    assert torch.cuda.max_memory_allocated() - held < 48 * problems * (points + clusters * dims)
    for part in slice(50), slice(-50, None):
        for found in labels, assigned:
            assert_nearest(x[part, -9999:], start[part], found[part, -9999:], metric)
        if problems > 1:
            assert_means(x[part], labels[part], start[part], centroids[part], metric)
            assert_means(x[part], assigned[part], start[part], updated[part])
    own = x[-1][assigned[-1] == 3].double().mean(0)
    torch.testing.assert_close(updated[-1, 3], own.half())
