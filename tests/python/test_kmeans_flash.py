"""flash-kmeans's interface: its conventions, its errors, and stopping a fit."""

import pickle
import signal

import numpy as np
import pytest
import torch
from kmeans_reference import assert_means, assert_nearest, blobs, unit

import shapefuse as sf
from shapefuse import kmeans
from shapefuse.kmeans import FlashKMeans, batch_kmeans_Euclid
from shapefuse.kmeans.assign_euclid_triton import cosine_assign_triton, euclid_assign_triton

X = blobs((2, 300, 40))


def test_the_default_start_is_drawn_from_the_global_generator():
    torch.manual_seed(3)
    rows = torch.randint(0, 300, (2, 7))
    torch.manual_seed(3)
    labels, centroids, count = batch_kmeans_Euclid(X, 7, max_iters=0)
    assert count == 0 and torch.equal(centroids, X[torch.arange(2)[:, None], rows])
    assert_nearest(X, centroids, labels)


def test_numpy_in_gives_numpy_out():
    x = X.numpy()[:, ::-1].astype(">f4")
    labels, centroids, _ = batch_kmeans_Euclid(x, 7, 3, init_centroids=x[:, :7])
    wanted = batch_kmeans_Euclid(X.flip(1), 7, 3, init_centroids=X.flip(1)[:, :7])
    assert isinstance(labels, np.ndarray) and np.array_equal(labels, wanted[0])
    assert isinstance(centroids, np.ndarray) and np.array_equal(centroids, wanted[1])


def test_the_assignments():
    centroids, out = X[:, :7], torch.zeros(2, 300, dtype=torch.int32)
    assert euclid_assign_triton(X, centroids, X.square().sum(-1), out=out) is out
    assert_nearest(X, centroids, out)
    assert_nearest(X, centroids, cosine_assign_triton(X, centroids), "dot")
    assert_nearest(X, centroids, kmeans.assign(X, centroids, metric="cosine"), "cosine")
    assert torch.equal(kmeans.assign(X[1].clone().requires_grad_(), centroids[1]), out[1])


def test_the_sorted_update_adds_into_buffers():
    labels, old = torch.randint(6, (2, 300)), X[:, :7]
    buffers = {
        "centroid_sums": torch.zeros(2, 7, 40),
        "centroid_cnts": torch.zeros(2, 7, dtype=torch.int32),
    }
    update = kmeans.triton_centroid_update_sorted_euclid
    assert update(X[:, :100], labels[:, :100], old, calculate_new=False, **buffers) is None
    assert_means(X, labels, old, update(X[:, 100:], labels[:, 100:], old, **buffers))
    assert buffers["centroid_cnts"][1].tolist() == labels[1].bincount(minlength=7).tolist()
    x = unit(X).float()
    assert_means(x, labels, old, kmeans.triton_centroid_update_sorted_cosine(x, labels, old), "dot")


def test_large_data_streams_from_a_mapped_file(tmp_path):
    np.save(tmp_path / "points.npy", X[0].double().numpy())
    mapped = np.load(tmp_path / "points.npy", mmap_mode="r")
    labels, centroids = kmeans.kmeans_largeN(mapped, 7, 99, 0.5, BLOCK_N=64, dtype=np.float32)
    assert labels.shape == (300,) and centroids.dtype == np.float32
    found = torch.from_numpy(centroids)[None]
    assert_means(X[:1], torch.from_numpy(labels)[None], found, found)


@pytest.mark.parametrize("data", [X, X[0]], ids=["batch", "single"])
def test_the_model(data):
    state = torch.get_rng_state()
    model = FlashKMeans(40, 7, niter=99, device="cpu")
    labels = model.fit_predict(data)
    assert torch.equal(state, torch.get_rng_state())
    assert labels.shape == data.shape[:-1] and model.centroids_b.shape[1:] == (7, 40)
    assert torch.equal(pickle.loads(pickle.dumps(model)).predict(data), labels)
    with pytest.raises(ValueError, match="batch size"):
        model.predict(X[:1])


def test_a_pickle_from_the_future_is_refused():
    model = FlashKMeans(40, 7)
    with pytest.raises(sf.ArgumentError, match="pickled in format 2"):
        model.__setstate__({**model.__getstate__(), "_format": 2})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: batch_kmeans_Euclid(X, 301), "n_clusters=301 is more than"),
        (lambda: batch_kmeans_Euclid(X, 0), "n_clusters is 0"),
        (lambda: batch_kmeans_Euclid(X, 2.5), "n_clusters is 2.5"),
        (lambda: batch_kmeans_Euclid(X, 3, max_iters=-1), "max_iters is -1"),
        (lambda: batch_kmeans_Euclid(X, 3, tol=np.nan), "tolerance nan"),
        (lambda: batch_kmeans_Euclid(X[0], 3), r"Pass \(B, N, D\)"),
        (lambda: batch_kmeans_Euclid(X[:0], 3), "empty"),
        (lambda: batch_kmeans_Euclid(X[:, :0], 3), "empty"),
        (lambda: batch_kmeans_Euclid(X[..., :0], 3), "empty"),
        (lambda: batch_kmeans_Euclid(X.long(), 3), "Convert it to a float type"),
        (lambda: batch_kmeans_Euclid(X.double() * 1e200, 3), "Scale the data down"),
        (lambda: batch_kmeans_Euclid(X, 3, init_centroids=X[:, :4]), r"need \(2, 3, 40\)"),
        (lambda: batch_kmeans_Euclid(X, 3, process_group=0), "process_group is 0"),
        (lambda: kmeans.assign(X, X[:, :3, :9]), "40 features, but the centroids have 9"),
        (lambda: kmeans.assign(X, X[:1, :3]), "centroids"),
        (lambda: kmeans.assign(X[:, :0], X), "empty"),
        (lambda: kmeans.assign(X, X, "manhattan"), "metric is 'manhattan'"),
        (lambda: kmeans.kmeans_largeN(X[0] * 1e5, 3, dtype=torch.half), "infinity, as float16"),
        (lambda: kmeans.kmeans_largeN(X[0], 3, device="meta"), "no device 'meta'"),
        (
            lambda: kmeans.triton_centroid_update_euclid(X, X[:, :9, 0].int(), X),
            "labels have shape",
        ),
        (lambda: FlashKMeans(8, 3).fit(X), "40 features, but the model has d=8"),
        (lambda: FlashKMeans(40, 3).predict(X), "no centroids yet"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(sf.Error, match=message):
        call()


@pytest.mark.parametrize(("points", "clusters"), [(60, 5), (300, 50)])
def test_verbose_shows_each_iteration(device, points, clusters, capsys):
    x = X[:, :points].half().to(device)
    batch_kmeans_Euclid(x, clusters, 2, init_centroids=x[:, :clusters], verbose=True)
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(":")[0] for line in lines] == ["Iteration 1", "Iteration 2"]


@pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
def test_ctrl_c_stops_a_fit(device):
    x = torch.rand(1, 4000000 if device == "cuda" else 400000, 40, device=device)
    batch_kmeans_Euclid(x[:, :9999], 1000, 1)
    sf.reset_stats()

    def interrupt_once_running(number, frame):
        if sf.stats()["launches"] > 15:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise KeyboardInterrupt

    usual = signal.signal(signal.SIGVTALRM, interrupt_once_running)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.001, 0.001)
    try:
        with pytest.raises(KeyboardInterrupt):
            batch_kmeans_Euclid(x, 1000, 10000)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, usual)
    assert sf.stats()["launches"] < 200
