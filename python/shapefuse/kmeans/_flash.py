"""flash-kmeans's model class."""

from typing import Any, Self

from shapefuse._arguments import is_tensor
from shapefuse._C import ArgumentError
from shapefuse.kmeans._arrays import Array, as_count, as_floats, like
from shapefuse.kmeans._batch import fit_from
from shapefuse.kmeans._engine import Data
from shapefuse.kmeans._large import streamed
from shapefuse.kmeans._pickling import Stored


class FlashKMeans(Stored):
    """Euclidean k-means with `k` clusters, on data (N, d) or (B, N, d).

    One problem on the host with more than `chunk_size_data_cpu` points streams to the device.
    `centroids_b` and `cluster_ids_b` always have a batch axis. `use_triton`, `chunk_size_data` and
    `chunk_size_centroids` have no effect.
    """

    __module__ = "shapefuse.kmeans"  # the name that pickles store

    def __init__(
        self,
        d: int,
        k: int,
        niter: int = 25,
        tol: float = 1e-8,
        use_triton: bool = True,
        seed: int = 0,
        chunk_size_data: int = 32768,
        chunk_size_centroids: int = 1024,
        chunk_size_data_cpu: int = 1048576,
        verbose: bool = False,
        dtype: Any = None,
        device: Any = None,
        *,
        process_group: Any = None,
    ) -> None:
        self.d = as_count(d, "d", 1)
        self.k = as_count(k, "k", 1)
        self.niter = as_count(niter, "niter", 0)
        self.tol = float(tol)
        self.use_triton = use_triton
        self.seed = int(seed)
        self.chunk_size_data = chunk_size_data
        self.chunk_size_centroids = chunk_size_centroids
        self.chunk_size_data_cpu = as_count(chunk_size_data_cpu, "chunk_size_data_cpu", 1)
        self.verbose = verbose
        self.dtype = dtype
        self.device = device
        self.process_group = process_group
        self.centroids_b: Array = None
        self.cluster_ids_b: Array = None
        self._batch_size: int | None = None

    def _prepare(self, points: Array, process_group: Any = None) -> Data:
        if points.shape[-1] != self.d:
            raise ArgumentError(
                f"data has {points.shape[-1]} features, but the model has d={self.d}."
            )
        batch = points if points.ndim == 3 else points[None]
        data = streamed(batch, self.chunk_size_data_cpu, self.device, self.dtype, process_group)
        if is_tensor(points) and points.shape[-2] <= self.chunk_size_data_cpu:
            data.points = data.place.move(data.points)
        return data

    def train(self, data: Array) -> None:
        """Fits the centroids. The global random generator is left alone."""
        points = as_floats(data, "data", 2, 3)
        prepared = self._prepare(points, self.process_group)
        found = fit_from(prepared, self.k, self.niter, self.tol, None, self.verbose, self.seed)
        self.centroids_b = like(found.centroids, points)
        self.cluster_ids_b = like(found.labels, points)
        self._batch_size = len(points) if points.ndim == 3 else None

    def fit(self, data: Array) -> Self:
        self.train(data)
        return self

    def fit_predict(self, data: Array) -> Array:
        self.train(data)
        return self.cluster_ids_b[0] if self._batch_size is None else self.cluster_ids_b

    def predict(self, data: Array) -> Array:
        """The int32 labels, (N,) or (B, N), of data with the batch size of the training data."""
        if self.centroids_b is None:
            raise ArgumentError("the model has no centroids yet. Call train() or fit() first.")
        points = as_floats(data, "data", 2, 3)
        batch_size = len(points) if points.ndim == 3 else None
        if batch_size != self._batch_size:
            raise ArgumentError(
                f"the model was trained with batch size B={self._batch_size}, but data has "
                f"B={batch_size}. Pass the same batch size."
            )
        labels = like(self._prepare(points).assign(self.centroids_b)[0], points)
        return labels[0] if batch_size is None else labels
