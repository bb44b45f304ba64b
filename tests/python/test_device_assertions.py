"""A GPU's kernel that meets a bad index or value leaves no result to read."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import torch, shapefuse as sf
fast = sf.jit(lambda x, y: {expression})
x, y = torch.full((5,), 0.5, device="cuda"), torch.tensor([0, 1, 1, 0, 1], device="cuda")
assert fast(x, y).sum().item() > 0
result = fast(x, y * 7)
try:
    print("read", result.sum().item())
except RuntimeError as error:
    print(error)
try:
    fast(x, y)
except sf.Error as error:
    print(type(error).__name__, error)
"""


@pytest.mark.parametrize("target", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    ("expression", "error"),
    [
        ("x[y]", "OutOfRangeError index 7"),
        ("x.index_add(0, y, x)", "OutOfRangeError index 7"),
        ("torch.nn.functional.binary_cross_entropy(x, y.float())", "DomainError"),
    ],
)
def test_the_device_stops(expression, error, target):
    line = [sys.executable, "-c", PROGRAM.format(expression=expression)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.run(line, capture_output=True, text=True, env=environment).stdout
    assert "device-side assert" in printed and "read " not in printed and error in printed
