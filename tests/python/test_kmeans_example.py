"""The k-means example."""

import runpy
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_image

ROOT = Path(__file__).parents[2]


def test_the_example_quantises_a_picture(tmp_path, monkeypatch):
    picture = load_sample_image("china.jpg")[::4, ::4]
    given, saved = tmp_path / "given.png", tmp_path / "saved.png"
    Image.fromarray(picture).save(given)
    monkeypatch.setattr(sys, "argv", ["example", str(given), str(saved), "--colours", "12"])
    runpy.run_path(str(ROOT / "examples/quantise_colours.py"), run_name="__main__")
    result = np.asarray(Image.open(saved))
    assert len(np.unique(result.reshape(-1, 3), axis=0)) == 12
    assert np.sqrt(np.mean((result - picture.astype(float)) ** 2)) < 15
