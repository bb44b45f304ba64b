"""scikit-learn's KMeans."""

import dataclasses
import numbers
import warnings
from typing import Any, Self

import numpy as np

from shapefuse._arguments import is_tensor
from shapefuse._C import ArgumentError
from shapefuse.kmeans._arrays import (
    Array,
    Place,
    as_array,
    as_count,
    as_floats,
    like,
    to_numpy,
)
from shapefuse.kmeans._engine import Data, Fit
from shapefuse.kmeans._pickling import Stored
from shapefuse.kmeans._ranks import Ranks
from shapefuse.kmeans._sklearn import ConvergenceWarning, Estimator, NotFittedError

RANDOM_STARTS = 10


def _random_source(random_state: Any) -> np.random.RandomState:
    if random_state is None or random_state is np.random:
        return np.random.mtrand._rand  # the one behind np.random.seed, which scikit-learn uses too
    if isinstance(random_state, np.random.RandomState):
        return random_state
    return np.random.RandomState(as_count(random_state, "random_state", 0))


def _weights(sample_weight: Any, count: int) -> Array | None:
    if sample_weight is None:
        return None
    if isinstance(sample_weight, numbers.Real):
        sample_weight = np.full(count, sample_weight)
    weights = as_array(sample_weight)
    if tuple(weights.shape) != (count,):
        raise ArgumentError(f"sample_weight has shape {tuple(weights.shape)}. Pass ({count},).")
    return weights[None]


def _mean_variance(data: Data, any_point: Array) -> float:
    """Over the features. One cluster's inertia gives it on any device, and over all ranks."""
    found = dataclasses.replace(data, weights=None).fit(any_point, 1, 0, False, sklearn_rules=True)
    return found.inertia / (sum(data.ranks.gather(data.points.shape[1])) * data.points.shape[2])


def _distinct_rows(data: Data, clusters: int, random: Any) -> Array:
    if data.weights is None:
        weights = np.ones(sum(data.ranks.gather(data.points.shape[1])))
    else:
        weights = np.concatenate(data.ranks.gather(to_numpy(data.weights[0])))
    repeats = np.count_nonzero(weights) < clusters
    rows = random.choice(len(weights), clusters, replace=repeats, p=weights / weights.sum())
    return data.take_rows(rows[None])


class KMeans(Stored, Estimator):
    """Lloyd's algorithm, with the parameters, attributes and rules of sklearn.cluster.KMeans.

    X is dense: a NumPy array, anything that converts to one, or a PyTorch tensor. The work is done
    where X is, or on `device`, to which X streams if it is too large. With `process_group`, each
    rank passes its own shard to fit. `copy_x` and `algorithm` have no effect: X is never changed,
    and Elkan's algorithm has Lloyd's result.
    """

    __module__ = "shapefuse.kmeans"  # the name that pickles store

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: Any = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
        device: Any = None,
        process_group: Any = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.verbose = verbose
        self.random_state = random_state
        self.copy_x = copy_x
        self.algorithm = algorithm
        self.device = device
        self.process_group = process_group

    def _read(self, X: Any, fitting: bool) -> Array:
        if not fitting and not hasattr(self, "cluster_centers_"):
            raise NotFittedError("This KMeans instance is not fitted yet. Call fit() first.")
        if not is_tensor(X):
            # NumPy's float16 would round the centres on a CPU, where it is no faster.
            dtypes = [np.float64, np.float32, *([] if self.device is None else [np.float16])]
            X = self._read_array(X, dtypes, fitting, int(self.process_group is None))
        elif not (X.is_floating_point() or X.is_complex()):
            X = X.double()
        points = as_floats(X, "X", 2)
        if fitting:
            self.n_features_in_ = points.shape[1]
        elif points.shape[1] != self.n_features_in_:
            raise ArgumentError(
                f"X has {points.shape[1]} features, but KMeans is expecting {self.n_features_in_} "
                "features as input."
            )
        return points

    def _data(self, points: Array, sample_weight: Any = None, process_group: Any = None) -> Data:
        place, weights = Place.of(points, self.device), _weights(sample_weight, len(points))
        if place.on_gpu and not (is_tensor(points) and points.is_cuda):
            points = place.move(points) if points.nbytes < place.spare_bytes() else points
        return Data(points[None], place, weights=weights, ranks=Ranks(process_group))

    def _count_starts(self) -> int:
        named = isinstance(self.init, str)
        if named and self.init not in ("k-means++", "random"):
            raise ArgumentError(
                f"init is {self.init!r}. Pass 'k-means++', 'random', an array or a function."
            )
        if isinstance(self.n_init, str) and self.n_init == "auto":
            return RANDOM_STARTS if callable(self.init) or (named and self.init == "random") else 1
        starts = as_count(self.n_init, "n_init", 1)
        if named or callable(self.init) or starts == 1:
            return starts
        message = f"init is an array, so KMeans makes one start instead of n_init={starts}."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return 1

    def _check_settings(self, data: Data) -> None:
        if not isinstance(self.tol, numbers.Real) or not 0 <= self.tol < np.inf:
            raise ArgumentError(f"tol is {self.tol!r}. Pass a finite number from 0 up.")
        if self.algorithm not in ("lloyd", "elkan"):
            raise ArgumentError(f"algorithm is {self.algorithm!r}. Pass 'lloyd' or 'elkan'.")
        if data.weights is None:
            return
        usable = bool(((data.weights >= 0) & (data.weights < np.inf)).all())
        if not all(data.ranks.gather(usable)):
            raise ArgumentError("sample_weight has a negative value, NaN or infinity. Remove it.")
        if not any(data.ranks.gather(bool(data.weights.any()))):
            raise ArgumentError("every sample weight is zero. Give some points a weight.")

    def _start(self, data: Data, points: Array, clusters: int, random: Any) -> Array:
        if callable(self.init):
            return data.shaped_start(self.init(points, clusters, random_state=random), clusters)
        if not isinstance(self.init, str):
            return data.shaped_start(self.init, clusters)
        if self.init == "random":
            return _distinct_rows(data, clusters, random)
        return data.seed(clusters, int(random.randint(1 << 62, dtype=np.int64)), bool(self.verbose))

    def _warn_of_empty_clusters(self, data: Data, best: Fit, clusters: int) -> None:
        labels = best.labels[0]
        count = (
            labels.bincount(minlength=clusters)
            if is_tensor(labels)
            else np.bincount(labels, minlength=clusters)
        )
        distinct = np.count_nonzero(sum(data.ranks.gather(to_numpy(count))))
        if distinct < clusters:
            message = (
                f"Number of distinct clusters ({distinct}) is below n_clusters ({clusters}). X may "
                "have duplicate points."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=3)

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Keeps the start that ends with the least inertia. `y` is ignored."""
        points = self._read(X, fitting=True)
        data = self._data(points, sample_weight, self.process_group)
        clusters, starts = data.check_clusters(self.n_clusters), self._count_starts()
        limit, random = as_count(self.max_iter, "max_iter", 1), _random_source(self.random_state)
        self._check_settings(data)
        best = tolerance = None
        for number in range(starts):
            start = self._start(data, points, clusters, random)
            if tolerance is None:
                tolerance = self.tol and self.tol * _mean_variance(data, start[:, :1])
            found = data.fit(start, limit, tolerance, bool(self.verbose), sklearn_rules=True)
            if self.verbose:
                print(f"Start {number + 1} of {starts}: inertia {found.inertia:.9g}", flush=True)
            if best is None or found.inertia < best.inertia:
                best = found
        assert best is not None
        self._warn_of_empty_clusters(data, best, clusters)
        self.cluster_centers_ = like(best.centroids[0], points)
        self.labels_ = like(best.labels[0], points)
        self.inertia_, self.n_iter_ = best.inertia, best.iterations
        self._n_features_out = clusters
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        return self.fit(X, sample_weight=sample_weight).labels_

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def predict(self, X: Any) -> Array:
        """The int32 index of each point's nearest centre."""
        points = self._read(X, fitting=False)
        return like(self._data(points).assign(self.cluster_centers_[None])[0][0], points)

    def transform(self, X: Any) -> Array:
        """The distance (N, K) from each point to each centre."""
        points = self._read(X, fitting=False)
        return like(self._data(points).distances(self.cluster_centers_[None])[0], points)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the inertia of X."""
        data = self._data(self._read(X, fitting=False), sample_weight)
        return -data.assign(self.cluster_centers_[None], measuring=True)[1]
