"""Batches of problems whose points are where the work is."""

from typing import Any

from shapefuse._C import ArgumentError
from shapefuse.kmeans._arrays import Array, Place, as_array, as_count, as_floats
from shapefuse.kmeans._engine import Data, Fit
from shapefuse.kmeans._ranks import Ranks

Result = tuple[Array, Array, int]


def fit_from(
    data: Data,
    n_clusters: int,
    max_iters: int,
    tol: float,
    init_centroids: Array | None,
    verbose: bool,
    seed: int | None = None,
) -> Fit:
    """Lloyd's algorithm under flash-kmeans's rules."""
    clusters = data.check_clusters(n_clusters)
    limit = as_count(max_iters, "max_iters", 0)
    if init_centroids is None:
        start = data.random_rows(clusters, seed)
    else:
        start = data.shaped_start(init_centroids, clusters)
    # No shift is below a negative tolerance, which flash-kmeans accepts.
    return data.fit(start, limit, 0 if tol < 0 else float(tol), verbose)


def _batch_kmeans(metric: str, x: Array, process_group: Any, *settings: Any) -> Result:
    points = as_floats(x, "x", 3)
    data = Data(points, Place.of(points), metric, ranks=Ranks(process_group))
    return fit_from(data, *settings)[:3]


def batch_kmeans_Euclid(
    x: Array,
    n_clusters: int,
    max_iters: int = 100,
    tol: float = 0.0,
    init_centroids: Array | None = None,
    verbose: bool = False,
    *,
    use_heuristic: bool = True,
    process_group: Any = None,
) -> Result:
    """Clusters each problem of `x` (B, N, D) by Euclidean distance.

    Returns int32 labels (B, N), centroids (B, K, D) and the number of iterations. It stops once no
    centroid of the batch moves as far as `tol`. After `max_iters`, the centroids are the means of
    the labelled points. `use_heuristic` has no effect.
    """
    settings = n_clusters, max_iters, tol, init_centroids, verbose
    return _batch_kmeans("euclidean", x, process_group, *settings)


def batch_kmeans_Cosine(
    x: Array,
    n_clusters: int,
    max_iters: int = 100,
    tol: float = 0.0,
    init_centroids: Array | None = None,
    verbose: bool = False,
    *,
    process_group: Any = None,
) -> Result:
    """As batch_kmeans_Euclid, with points and centroids scaled to length 1."""
    settings = n_clusters, max_iters, tol, init_centroids, verbose
    return _batch_kmeans("cosine", x, process_group, *settings)


def batch_kmeans_Dot(
    x: Array,
    n_clusters: int,
    max_iters: int = 100,
    tol: float = 0.0,
    init_centroids: Array | None = None,
    verbose: bool = False,
    *,
    process_group: Any = None,
) -> Result:
    """As batch_kmeans_Euclid, but the largest product wins and each mean is scaled to length 1."""
    settings = n_clusters, max_iters, tol, init_centroids, verbose
    return _batch_kmeans("dot", x, process_group, *settings)


def matching_centroids(points: Array, centroids: Array) -> Array:
    given = as_array(centroids)
    if given.ndim != points.ndim or given.shape[:-2] != points.shape[:-2]:
        raise ArgumentError(
            f"x has shape {tuple(points.shape)} and the centroids {tuple(given.shape)}. Pass "
            "(N, D) and (K, D), or (B, N, D) and (B, K, D)."
        )
    return as_floats(given, "centroids", points.ndim)


def assign(x: Array, centroids: Array, metric: str = "euclidean") -> Array:
    """The int32 index of each point's nearest centroid, the lowest on a tie.

    `x` is (N, D) with centroids (K, D), or (B, N, D) with (B, K, D). `metric` is "euclidean",
    "cosine" or "dot". The work is done on the device of `x` and in its type.
    """
    points = as_floats(x, "x", 2, 3)
    given = matching_centroids(points, centroids)
    if points.ndim == 2:
        return assign(points[None], given[None], metric)[0]
    return Data(points, Place.of(points), metric).assign(given)[0]
