"""Files that release 0.1 wrote or read. Each must open for ever, so none is ever made again."""

import pickle
from pathlib import Path

import numpy as np
import torch

STORED = Path(__file__).parent / "stored"
# Both models were fitted on these, with two clusters.
POINTS = np.float32([[0, 0], [0, 2], [10, 0], [10, 2]])


def unpickled(name):
    return pickle.loads((STORED / name).read_bytes())


def test_a_program_of_version_1(shapefuse):
    x, ids = np.arange(12, dtype=np.float32).reshape(3, 4), np.array([2, -1, 0])
    for name, array in {"x": x, "ids": ids, "start": np.int32(5)}.items():
        np.save(name, array)
    inputs = ["x=x.npy", "row numbers=ids.npy", "counter=start.npy", "scale=0.5", "first=1"]
    shapefuse("run", STORED / "version_1.sf", *inputs, "-o", "out")
    expected = {
        "arithmetic": np.where((x > 4) & (x != 7), -x / 2, np.maximum(x // 2, x % 3) + 0.1),
        "bits": (x.astype(np.int32) << 2 | 1) ^ x.view(np.int32) >> 23,
        "reduced": x.mean(-1, keepdims=True) + 11 + 24,
        "running": x.T.cumsum(1),
        "cut": x[:, [1, 3, 0]],
        "padded": np.float32([9, *range(10)]),
        "window": x[1],
        "rows": x[ids],
        "tally": np.array([4, 1, 10]),
        "product": x @ x.T,
        "places": np.argwhere(x > 9),
        "total": np.array(12),
        "column": x[:, 1],
        "counter": np.int32(6),
    }
    assert {path.stem for path in Path("out").iterdir()} == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(np.load(f"out/{name}.npy"), array, name, strict=True)


def test_a_kmeans_of_format_1():
    model = unpickled("kmeans_1.pickle")
    assert model.cluster_centers_.tolist() == [[0, 1], [10, 1]]
    assert (model.labels_.tolist(), model.inertia_) == ([0, 0, 1, 1], 4)
    assert model.predict(np.float32([[9, 9], [1, 1]])).tolist() == [1, 0]
    assert model.set_params(n_clusters=4, init=POINTS).fit(POINTS).inertia_ == 0


def test_a_flash_kmeans_of_format_1():
    model = unpickled("flash_kmeans_1.pickle")
    assert model.centroids_b.tolist() == [[[0, 1], [10, 1]]]
    assert model.predict(torch.tensor([[9.0, 9.0], [1.0, 1.0]])).tolist() == [1, 0]
    assert model.fit_predict(torch.from_numpy(POINTS)).tolist() == [0, 0, 1, 1]
