"""The benchmark's workloads, at small odd shapes."""

import pytest
import torch
from against_eager import compiled, fresh_compiler  # noqa: F401
from bench.kernels import in_float64, is_right
from torch.utils._pytree import tree_leaves
from workloads import WORKLOADS

import shapefuse as sf

SHAPES = {
    "masked_softmax": [(3, 17), (5, 40)],
    "rope": [(3, 7, 16), (2, 19, 10)],
    "window": [(5, 37, 3), (9, 128, 8)],
    "group_norm_silu": [(3, 5), (2, 8)],
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_is_right_from_one_trace(name, target, device):
    workload, dtype = WORKLOADS[name], torch.float32 if target == "cpu" else torch.bfloat16
    fast = compiled(workload.fn)

    def random(*size):
        return (torch.randn(size, device=device) + 0.5).to(dtype)

    for shape in SHAPES.get(name, [(5, 37), (19, 256)]):
        args = workload.inputs(random, *shape)
        results = fast(*args), workload.fn(*args), workload.fn(*in_float64(args))
        for got, eager, exact in zip(*map(tree_leaves, results), strict=True):
            assert is_right(got, eager, exact), shape
            assert got.stride() == eager.stride()
    assert sf.stats()["fallbacks"] == {}
    assert sf.stats()["traces"] == 1
