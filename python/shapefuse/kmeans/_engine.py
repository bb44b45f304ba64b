"""The library's k-means calls, on arrays that have a batch axis."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shapefuse import _C
from shapefuse._arguments import is_tensor
from shapefuse.kmeans._arrays import Array, Place, as_array, as_count, to_numpy
from shapefuse.kmeans._ranks import Ranks

METRICS = ("euclidean", "cosine", "dot")

Progress = Callable[[int, int, float], None]  # step, points moved or -1, longest centroid move


class Fit(NamedTuple):
    labels: Array
    centroids: Array
    iterations: int
    inertia: float  # measured under scikit-learn's rules only


def _print_iteration(step: int, moved: int, shift: float) -> None:
    points = f"{moved} points moved, " if moved >= 0 else ""
    print(f"Iteration {step}: {points}longest centroid shift {shift:.6g}", flush=True)


@dataclass
class Data:
    """Points (B, N, D). Host points of one problem pass to another place in windows."""

    points: Array
    place: Place
    metric: str = "euclidean"
    weights: Array | None = None  # (B, N)
    window_points: int = 0
    ranks: Ranks = field(default_factory=lambda: Ranks(None))

    def __post_init__(self) -> None:
        if self.metric not in METRICS:
            raise _C.ArgumentError(f"metric is {self.metric!r}. Pass one of {', '.join(METRICS)}.")
        if len(self.points) > 1 or (is_tensor(self.points) and self.points.is_cuda):
            self.points = self.place.move(self.points)
        if self.weights is not None:
            self.weights = self.place.pack(self.weights, "float64")

    def _describe(
        self, progress: Progress | None = None, revisited: bool = False
    ) -> tuple[Any, ...]:
        on_host = not (is_tensor(self.points) and self.points.is_cuda)
        return (
            self.points,
            self.weights,
            METRICS.index(self.metric),
            lambda size: self.place.empty((size,), "uint8"),
            self.window_points,
            self.place.spare_bytes() if on_host and revisited else 0,
            progress,
            None if self.ranks.group is None else self.ranks.all_reduce,
            self.ranks.rank,
            self.ranks.count,
        )

    def _new_labels(self) -> Array:
        return self.place.empty(tuple(self.points.shape[:2]), "int32")

    def check_clusters(self, n_clusters: Any) -> int:
        """Also checks that the ranks' shards belong together."""
        problems, points, dims = self.points.shape
        self.ranks.require_equal(
            n_clusters=n_clusters,
            batch_size=problems,
            features=dims,
            dtype=self.place.dtype,
            metric=self.metric,
            having_weights=self.weights is not None,
        )
        clusters, total = as_count(n_clusters, "n_clusters", 1), sum(self.ranks.gather(points))
        if total == 0:
            raise _C.ArgumentError("the input is empty: there are no points to cluster.")
        if clusters > total:
            raise _C.ArgumentError(
                f"n_clusters={clusters} is more than the n_samples={total} points. Ask for fewer "
                "clusters."
            )
        return clusters

    def take_rows(self, rows: np.ndarray) -> Array:
        """The points that the first rank's (B, K) `rows` number, counting through all ranks."""
        rows = self.ranks.gather(rows)[0]
        counts = self.ranks.gather(self.points.shape[1])
        local = rows - sum(counts[: self.ranks.rank])
        owned = (local >= 0) & (local < self.points.shape[1])
        found = self.points[np.nonzero(owned)[0], local[owned]]
        if self.ranks.count == 1:
            return found.reshape(*rows.shape, -1)
        everything = np.empty((*rows.shape, self.points.shape[2]))
        for theirs, values in self.ranks.gather((owned, to_numpy(found))):
            everything[theirs] = values
        return everything

    def random_rows(self, clusters: int, seed: int | None) -> Array:
        """Points drawn with replacement. From equal seeds, tensors give flash-kmeans's draw."""
        shape = (len(self.points), clusters)
        total = sum(self.ranks.gather(self.points.shape[1]))
        if not is_tensor(self.points):
            source = np.random if seed is None else np.random.RandomState(seed % (1 << 32))
            return self.take_rows(source.randint(total, size=shape))
        torch, device = sys.modules["torch"], self.points.device
        generator = None if seed is None else torch.Generator(device).manual_seed(seed)
        rows = torch.randint(total, shape, device=device, generator=generator)
        if self.ranks.count > 1:
            return self.take_rows(to_numpy(rows))
        return self.points.gather(1, rows[..., None].expand(-1, -1, self.points.shape[2]))

    def shaped_start(self, given: Any, clusters: int) -> Array:
        """A caller's centroids as (B, K, D). Every rank takes those of the first."""
        start = as_array(given)
        if self.ranks.count > 1:
            start = self.ranks.gather(to_numpy(start))[0]
        problems, _, dims = self.points.shape
        shapes = (
            (problems, clusters, dims),
            (problems * clusters, dims),
            (problems * clusters * dims,),
        )
        if tuple(start.shape) not in shapes:
            wanted = shapes[0] if problems > 1 else shapes[1]
            raise _C.ArgumentError(
                f"the initial centroids have shape {tuple(start.shape)}, but {clusters} clusters "
                f"of {dims} features need {wanted}."
            )
        return start.reshape(shapes[0])

    def seed(self, clusters: int, seed: int, verbose: bool) -> Array:
        def report(step: int, moved: int, shift: float) -> None:
            if step % max(clusters // 10, 1) == 0:
                print(f"k-means++: {step} of {clusters} centroids", flush=True)

        centroids = self.place.empty((1, clusters, self.points.shape[2]))
        data = self._describe(report if verbose else None, revisited=True)
        _C.kmeans_seed(data, self.ranks.gather(seed)[0], centroids)
        return centroids

    def fit(
        self, start: Array, limit: int, tolerance: float, verbose: bool, sklearn_rules: bool = False
    ) -> Fit:
        self.ranks.require_equal(iteration_limit=limit, tol=tolerance)
        labels, centroids = self._new_labels(), self.place.empty(tuple(start.shape))
        data = self._describe(_print_iteration if verbose else None, revisited=True)
        iterations, inertia = _C.kmeans_fit(
            data, self.place.pack(start), centroids, labels, limit, tolerance, sklearn_rules
        )
        return Fit(labels, centroids, iterations, inertia)

    def assign(self, centroids: Array, measuring: bool = False) -> tuple[Array, float]:
        """The labels, and if `measuring` the inertia."""
        labels = self._new_labels()
        data = self._describe(revisited=True)
        return labels, _C.kmeans_assign(data, self.place.pack(centroids), labels, measuring)

    def update(self, labels: Array, start: Array, summing: bool = False) -> tuple[Array, Array]:
        """The means, and if `summing` each cluster's sum followed by its weight."""
        problems, clusters, dims = start.shape
        centroids = self.place.empty((problems, clusters, dims))
        sums = self.place.empty((problems, clusters, dims + 1), "float64") if summing else None
        labels, start = self.place.pack(labels, "int32"), self.place.pack(start)
        _C.kmeans_update(self._describe(revisited=True), labels, start, centroids, sums)
        return centroids, sums

    def distances(self, centroids: Array) -> Array:
        result = self.place.empty((*self.points.shape[:2], centroids.shape[1]))
        _C.kmeans_distances(self._describe(revisited=True), self.place.pack(centroids), result)
        return result
