"""The assignment, under flash-kmeans's names. Its tuning arguments have no effect."""

from typing import Any

from shapefuse._C import ArgumentError
from shapefuse.kmeans._arrays import Array
from shapefuse.kmeans._batch import assign

__all__ = ["cosine_assign_triton", "euclid_assign_triton"]


def _deliver(labels: Array, out: Array | None) -> Array:
    if out is None:
        return labels
    if tuple(out.shape) != tuple(labels.shape):
        raise ArgumentError(f"out has shape {tuple(out.shape)}. Pass {tuple(labels.shape)}.")
    out[...] = labels
    return out


def euclid_assign_triton(
    x: Array,
    centroids: Array,
    x_sq: Array | None = None,
    out: Array | None = None,
    c_sq: Array | None = None,
    *,
    BLOCK_N: int = 128,
    BLOCK_K: int = 128,
    num_warps: int | None = None,
    num_stages: int | None = None,
    config: dict[str, Any] | None = None,
    use_heuristic: bool = True,
) -> Array:
    """The labels (B, N) of the nearest centroids. The squared norms are not needed."""
    return _deliver(assign(x, centroids), out)


def cosine_assign_triton(
    x: Array, centroids: Array, out: Array | None = None, *, BLOCK_N: int = 128, BLOCK_K: int = 128
) -> Array:
    """The labels (B, N) of the largest products. As in flash-kmeans, the caller normalises."""
    return _deliver(assign(x, centroids, "dot"), out)
