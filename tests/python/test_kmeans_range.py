"""k-means on values and weights of very different sizes, against exact arithmetic."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from kmeans_reference import assert_nearest, blobs

import shapefuse as sf
from shapefuse import kmeans

GROUPS = np.arange(120) % 4
exact = np.vectorize(Fraction, otypes=[object])


def separate_groups():
    return np.random.default_rng(0).uniform(1, 2, (120, 4)) + 100 * GROUPS[:, None]


def assert_exact_means(x, labels, centres, weights=None, rtol=1e-14):
    weights = exact(np.ones(len(x)) if weights is None else weights)
    terms = exact(np.float64(x)) * weights[:, None]
    wanted = [terms[labels == k].sum(0) / weights[labels == k].sum() for k in range(len(centres))]
    np.testing.assert_allclose(centres, np.float64(wanted), rtol=rtol)


def test_a_light_cluster_has_its_own_mean(device):
    x, spread = separate_groups(), np.random.default_rng(1).uniform(1, 2, 120)
    for sizes in [1, 1e-30, 1, 1], [1e30, 1, 1e-15, 1e-320], [1e-300] * 4, [1e305, 1e300, 1, 1e-90]:
        weights = spread * np.array(sizes)[GROUPS]
        model = kmeans.KMeans(4, init=x[:4], device=device).fit(x, sample_weight=weights)
        np.testing.assert_array_equal(model.labels_, GROUPS)
        assert_exact_means(x, GROUPS, model.cluster_centers_, weights)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_outlier_leaves_the_other_means_alone(device, dtype):
    for outlier in 1e12, 1e20, 1e37, -3e38:
        x = separate_groups().astype(dtype)
        x[4, 1] = outlier
        start = x[[0, 8, 2, 3, 4]]  # so that points also leave their clusters
        model = kmeans.KMeans(5, init=start, tol=0, device=device).fit(x)
        assert model.n_iter_ > 1
        assert_exact_means(x, model.labels_, model.cluster_centers_, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("dtype", "tiny", "metric"),
    [
        (torch.float32, 1e-30, "euclidean"),
        pytest.param(torch.float64, 1e-250, "euclidean", marks=pytest.mark.slow),
        pytest.param(torch.bfloat16, 1e-30, "euclidean", marks=pytest.mark.slow),
        pytest.param(torch.float32, 1e-36, "dot", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_tiny_points_beside_ordinary_ones(device, dtype, tiny, metric):
    x = blobs((2, 120, 4), torch.float64).abs()
    x[:, 1:] *= tiny
    x = x.to(device, dtype)
    fit = kmeans.batch_kmeans_Euclid if metric == "euclidean" else kmeans.batch_kmeans_Dot
    start = x[:, :6] if metric == "euclidean" else x[:, 1:7]
    labels, centroids, _ = fit(x, 6, 1, init_centroids=start)
    small = x[:, 1:].double() / tiny
    assert_nearest(small, (start.double() / tiny).clamp(max=1e9), labels[:, 1:], metric)
    if metric == "euclidean":
        found = x[1].double().cpu().numpy(), labels[1].cpu().numpy(), centroids[1].double().cpu()
        assert_exact_means(*found, rtol=4 * torch.finfo(dtype).eps)


def test_seeding_goes_on_by_distance_after_an_outlier(device):
    x = separate_groups()
    x[4, 1] = 1e37
    light = np.array([1, 1e-30, 1e-60, 1e-90])[GROUPS]
    for seed in range(4):
        labels = kmeans.KMeans(5, max_iter=1, random_state=seed, device=device).fit(x).labels_
        assert len(set(zip(GROUPS, labels, strict=True))) == len(set(labels)) == 5
        model = kmeans.KMeans(4, max_iter=1, random_state=seed, device=device)
        labels = model.fit(100.0 * GROUPS[:, None].repeat(4, 1), sample_weight=light).labels_
        assert len(set(labels)) == 4


def test_what_float64_cannot_hold_is_refused():
    x = separate_groups()
    with pytest.raises(sf.ArgumentError, match="would vanish"):
        kmeans.KMeans(4).fit(x * 1e-200)
    with pytest.raises(sf.ArgumentError, match="1e400 times"):
        kmeans.KMeans(4).fit(x, sample_weight=np.array([1e300, 1, 1, 1e-300])[GROUPS])
