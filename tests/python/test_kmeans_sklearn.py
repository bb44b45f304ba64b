"""KMeans against scikit-learn's."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn import cluster, datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import check_estimator

from shapefuse.kmeans import KMeans

IRIS = datasets.load_iris().data


def assert_same_fit(ours, theirs):
    np.testing.assert_array_equal(ours.labels_, theirs.labels_)
    np.testing.assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, atol=1e-9)
    assert ours.inertia_ == pytest.approx(theirs.inertia_, rel=1e-11)
    assert ours.n_iter_ == theirs.n_iter_


@pytest.mark.parametrize(("name", "clusters"), [("digits", 10), ("iris", 3), ("wine", 3)])
def test_the_same_start_gives_the_same_fit(device, name, clusters):
    x = getattr(datasets, f"load_{name}")().data
    start, _ = cluster.kmeans_plusplus(x, clusters, random_state=0)
    ours = KMeans(clusters, init=start, device=device).fit(x)
    theirs = cluster.KMeans(clusters, init=start).fit(x)
    assert_same_fit(ours, theirs)
    np.testing.assert_array_equal(ours.predict(x[::-3]), theirs.predict(x[::-3]))
    np.testing.assert_allclose(ours.transform(x), theirs.transform(x), rtol=1e-9)
    assert ours.score(x[::2]) == pytest.approx(theirs.score(x[::2]), rel=1e-11)


@pytest.mark.parametrize("settings", [{"max_iter": 2}, {"tol": 0}, {"tol": 0.05}], ids=str)
def test_weights_and_stopping_rules(device, settings):
    random = np.random.default_rng(0)
    x, weights = random.standard_normal((300, 4)), random.random(300) * (random.random(300) > 0.1)
    ours = KMeans(6, init=x[:6], device=device, **settings).fit(x, sample_weight=weights)
    assert_same_fit(ours, cluster.KMeans(6, init=x[:6], **settings).fit(x, sample_weight=weights))


def test_random_starts_are_those_of_the_same_seed():
    settings = {"n_clusters": 5, "init": "random", "random_state": 4}
    x = datasets.load_wine().data
    assert_same_fit(KMeans(**settings).fit(x), cluster.KMeans(**settings).fit(x))


@pytest.mark.parametrize("state", [None, np.random, 3], ids=["None", "module", "3"])
def test_a_callable_start_gets_a_random_state(state):
    def start(x, clusters, random_state):
        assert isinstance(random_state, np.random.RandomState)
        return x[random_state.choice(len(x), clusters, replace=False)]

    def fit(kind):
        np.random.seed(5)
        given = None if state is np.random else state
        return kind(4, init=start, n_init=1, random_state=state if kind is KMeans else given).fit(
            IRIS
        )

    assert_same_fit(fit(KMeans), fit(cluster.KMeans))


def test_an_empty_cluster_takes_the_farthest_point(device):
    x = np.random.default_rng(1).standard_normal((200, 4))
    start = np.vstack([x[:3], np.full((1, 4), 100)])
    assert_same_fit(
        KMeans(4, init=start, device=device).fit(x), cluster.KMeans(4, init=start).fit(x)
    )


def test_a_long_fit_with_bounds_and_a_relocation():
    x = np.random.default_rng(2).standard_normal((5000, 32))
    settings = {"n_clusters": 70, "init": np.vstack([x[:69], np.full((1, 32), 100)]), "tol": 0}
    assert_same_fit(KMeans(**settings).fit(x), cluster.KMeans(**settings).fit(x))


def test_seeding_finds_every_separate_cluster(device):
    x, truth = datasets.make_blobs(600, 4, centers=12, cluster_std=0.01, random_state=0)
    model = KMeans(12, max_iter=1, random_state=0, device=device).fit(x)
    assert len(set(zip(truth, model.labels_, strict=True))) == 12
    again = KMeans(12, max_iter=1, random_state=0, device=device).fit(x)
    assert np.array_equal(again.cluster_centers_, model.cluster_centers_)


def test_seeding_is_as_good_as_scikit_learns():
    x = datasets.load_digits().data

    def mean_inertia(kind):
        return np.mean([kind(30, max_iter=1, random_state=n).fit(x).inertia_ for n in range(12)])

    assert mean_inertia(KMeans) == pytest.approx(mean_inertia(cluster.KMeans), rel=0.015)


def test_seeding_skips_points_without_weight():
    x, weights = np.arange(100.0)[:, None], np.isin(np.arange(100), [3, 50, 51])
    model = KMeans(3, max_iter=1, random_state=0).fit(x, sample_weight=weights)
    assert sorted(model.cluster_centers_[:, 0]) == [3, 50, 51]


def test_fewer_distinct_points_than_clusters():
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(2\)"):
        assert KMeans(4, random_state=0).fit([[0, 1], [2, 3]] * 5).inertia_ == 0


def test_tensors_in_give_tensors_out(device):
    x = torch.tensor(IRIS, dtype=torch.float32, device=device)
    model = pickle.loads(pickle.dumps(KMeans(3, init=x[::50]).fit(x)))
    assert model.cluster_centers_.device == model.predict(x).device == x.device
    assert model.labels_.tolist() == cluster.KMeans(3, init=IRIS[::50]).fit(IRIS).labels_.tolist()


@pytest.mark.filterwarnings("ignore")
def test_check_estimator():
    # scikit-learn's own KMeans has the same exception.
    reason = "a random start depends on the order of the points"
    check_estimator(
        KMeans(n_init=2),
        expected_failed_checks={"check_sample_weight_equivalence_on_dense_data": reason},
    )


@pytest.mark.parametrize(
    ("settings", "weights", "message"),
    [
        ({"n_clusters": 151}, None, "n_clusters=151 is more than"),
        ({"init": "best"}, None, "init is 'best'"),
        ({"init": IRIS[:2]}, None, r"need \(8, 4\)"),
        ({"n_init": 0}, None, "n_init is 0"),
        ({"max_iter": 0}, None, "max_iter is 0"),
        ({"tol": -1}, None, "tol is -1"),
        ({"algorithm": "full"}, None, "algorithm is 'full'"),
        ({}, -np.ones(150), "negative"),
        ({}, np.zeros(150), "zero"),
        ({}, np.ones(3), r"Pass \(150,\)"),
    ],
)
def test_bad_settings(settings, weights, message):
    with pytest.raises(ValueError, match=message):
        KMeans(**settings).fit(IRIS, sample_weight=weights)


def test_numpy_alone_is_enough():
    script = """
import sys
sys.modules["torch"] = sys.modules["sklearn"] = None
from shapefuse.kmeans import KMeans
model = KMeans().set_params(n_clusters=2).fit([[0], [1], [10], [11]])
print(sorted(model.cluster_centers_.tolist()), model.inertia_)
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    shown = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert shown == "[[0.5], [10.5]] 1.0\n"
