"""Exact k-means on CPUs and GPUs, with the interfaces of flash-kmeans and scikit-learn."""

from typing import TYPE_CHECKING, Any

from shapefuse.kmeans._batch import (
    assign,
    batch_kmeans_Cosine,
    batch_kmeans_Dot,
    batch_kmeans_Euclid,
)
from shapefuse.kmeans._flash import FlashKMeans
from shapefuse.kmeans._large import kmeans_largeN, kmeans_largeN_assign
from shapefuse.kmeans.assign_euclid_triton import cosine_assign_triton, euclid_assign_triton
from shapefuse.kmeans.centroid_update_triton import (
    triton_centroid_update_cosine,
    triton_centroid_update_euclid,
    triton_centroid_update_sorted_cosine,
    triton_centroid_update_sorted_euclid,
)

if TYPE_CHECKING:
    from shapefuse.kmeans._estimator import KMeans

__all__ = [
    "FlashKMeans",
    "KMeans",
    "assign",
    "batch_kmeans_Cosine",
    "batch_kmeans_Dot",
    "batch_kmeans_Euclid",
    "cosine_assign_triton",
    "euclid_assign_triton",
    "kmeans_largeN",
    "kmeans_largeN_assign",
    "triton_centroid_update_cosine",
    "triton_centroid_update_euclid",
    "triton_centroid_update_sorted_cosine",
    "triton_centroid_update_sorted_euclid",
]


def __getattr__(name: str) -> Any:
    # KMeans imports scikit-learn if it is installed, which takes a second.
    if name == "KMeans":
        from shapefuse.kmeans._estimator import KMeans

        return KMeans
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
