"""Data-parallel, fully sharded and tensor-parallel training give eager's losses and gradients."""

import parallel_ranks
import pytest
import torch
from against_eager import assert_same
from ranks import run_ranks


@pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
def test_three_ways_to_share_a_model(device, tmp_path):
    """Two Gloo ranks on a CPU, and one NCCL rank on a GPU."""
    count = 1 if device == "cuda" else 2
    run_ranks(parallel_ranks.__file__, count, device, tmp_path)
    for rank in range(count):
        found = torch.load(tmp_path / str(rank))
        assert list(found) == ["data_parallel", "fully_sharded", "tensor_parallel"]
        for name, (got, want, stats) in found.items():
            assert_same({name: got}, {name: want}, strides=False)
            assert stats["launches"] > 0, name
            assert all("c10d" in operator for operator in stats["fallbacks"]), name
        assert found["data_parallel"][2]["traces"] >= 4  # the graph was split
        assert found["tensor_parallel"][2]["traces"] == 2
