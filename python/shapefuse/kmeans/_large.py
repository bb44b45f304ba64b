"""One problem whose points stay on the host, or in a memory-mapped file."""

from typing import Any

from shapefuse.kmeans._arrays import Array, Place, as_count, as_floats, best_device, like
from shapefuse.kmeans._batch import fit_from, matching_centroids
from shapefuse.kmeans._engine import Data
from shapefuse.kmeans._ranks import Ranks


def streamed(
    points: Array, window: int, device: Any, dtype: Any, process_group: Any = None
) -> Data:
    place = Place.of(points, best_device(device, points), dtype)
    window = as_count(window, "BLOCK_N", 1)
    return Data(points, place, window_points=window, ranks=Ranks(process_group))


def kmeans_largeN(
    x: Array,
    n_clusters: int,
    max_iters: int = 100,
    tol: float = 0.0,
    verbose: bool = False,
    BLOCK_N: int = 1048576,
    init_centroids: Array | None = None,
    device: Any = None,
    dtype: Any = None,
    *,
    process_group: Any = None,
) -> tuple[Array, Array]:
    """Clusters `x` (N, D), copying at most BLOCK_N points at a time to `device`, as `dtype`.

    Returns int32 labels (N,) and their means (K, D). The default device is the current GPU, or the
    CPU where there is none.
    """
    points = as_floats(x, "x", 2)
    data = streamed(points[None], BLOCK_N, device, dtype, process_group)
    found = fit_from(data, n_clusters, max_iters, tol, init_centroids, verbose)
    centroids = found.centroids
    if tol > 0 and found.iterations > 0:  # unlike the batched functions, this keeps the last move
        centroids = data.update(found.labels, centroids)[0]
    return like(found.labels[0], points), like(centroids[0], points)


def kmeans_largeN_assign(
    x: Array, centroids: Array, BLOCK_N: int = 1048576, device: Any = None, dtype: Any = None
) -> Array:
    """The int32 labels (N,) of `x` (N, D), which streams as in kmeans_largeN."""
    points = as_floats(x, "x", 2)
    given = matching_centroids(points, centroids)
    return like(streamed(points[None], BLOCK_N, device, dtype).assign(given[None])[0][0], points)
