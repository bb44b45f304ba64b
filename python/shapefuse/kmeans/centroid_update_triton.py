"""The centroid update, under flash-kmeans's names. BLOCK_N has no effect."""

from shapefuse._C import ArgumentError, DTypeError
from shapefuse.kmeans._arrays import Array, Place, as_array, as_floats, dtype_name
from shapefuse.kmeans._batch import matching_centroids
from shapefuse.kmeans._engine import Data

__all__ = [
    "triton_centroid_update_cosine",
    "triton_centroid_update_euclid",
    "triton_centroid_update_sorted_cosine",
    "triton_centroid_update_sorted_euclid",
]


def _update(
    metric: str, x: Array, cluster_ids: Array, old_centroids: Array, summing: bool = False
) -> tuple[Array, Array]:
    points, labels = as_floats(x, "x", 3), as_array(cluster_ids)
    start = matching_centroids(points, old_centroids)
    if "int" not in dtype_name(labels.dtype):
        raise DTypeError(f"cluster_ids is {labels.dtype}. Pass integers.")
    place = Place.of(points)
    if dtype_name(labels.dtype) != "int32":  # a label out of range must not wrap into it
        labels = place.move(labels, "int64").clip(-1, start.shape[1])
    return Data(points, place, metric).update(labels, start, summing)


def triton_centroid_update_euclid(x: Array, cluster_ids: Array, old_centroids: Array) -> Array:
    """The mean (B, K, D) of each cluster's points. An empty cluster keeps its old centroid."""
    return _update("euclidean", x, cluster_ids, old_centroids)[0]


def triton_centroid_update_cosine(x_norm: Array, cluster_ids: Array, old_centroids: Array) -> Array:
    """The same, with each result scaled to length 1."""
    return _update("dot", x_norm, cluster_ids, old_centroids)[0]


def triton_centroid_update_sorted_cosine(
    x_norm: Array, cluster_ids: Array, old_centroids: Array, *, BLOCK_N: int = 256
) -> Array:
    """Another name for triton_centroid_update_cosine."""
    return triton_centroid_update_cosine(x_norm, cluster_ids, old_centroids)


def _accumulate(name: str, buffer: Array | None, values: Array) -> Array:
    if buffer is None:
        return values
    if tuple(buffer.shape) != tuple(values.shape):
        raise ArgumentError(f"{name} has shape {tuple(buffer.shape)}. Pass {tuple(values.shape)}.")
    buffer += Place.of(values).move(values, dtype_name(buffer.dtype))
    return buffer


def triton_centroid_update_sorted_euclid(
    x: Array,
    cluster_ids: Array,
    old_centroids: Array,
    *,
    BLOCK_N: int = 256,
    centroid_sums: Array | None = None,
    centroid_cnts: Array | None = None,
    calculate_new: bool = True,
) -> Array | None:
    """Adds each cluster's points to `centroid_sums` (B, K, D) and `centroid_cnts` (B, K), if given.

    Returns the means of all that the buffers then hold, or None without `calculate_new`. The labels
    need not be sorted.
    """
    buffered = centroid_sums is not None or centroid_cnts is not None
    means, totals = _update("euclidean", x, cluster_ids, old_centroids, buffered)
    if not buffered:
        return means if calculate_new else None
    sums = _accumulate("centroid_sums", centroid_sums, totals[..., :-1])
    counts = _accumulate("centroid_cnts", centroid_cnts, totals[..., -1])
    if not calculate_new:
        return None
    filled = counts > 0
    means[filled] = Place.of(means).move(sums[filled] / counts[filled][:, None])
    return means
