"""Scatters with repeated indices, when PyTorch asks for deterministic algorithms."""

import math

import pytest
import torch

import shapefuse as sf

pytestmark = pytest.mark.parametrize("target", ["cuda-emulated", "cuda"], indirect=True)


@pytest.fixture(autouse=True)
def _deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_sums_are_accurate_and_ignore_the_order_of_updates(dtype, target, device):
    add = sf.jit(lambda x, ids, rows: x.index_add(0, ids, rows))
    torch.manual_seed(0)
    ids, order = torch.randint(4, (3000,)), torch.randperm(3000)
    rows = (torch.randn(3000, 3, dtype=torch.float64) * 1e12 ** (ids[:, None] - 2.0)).to(dtype)
    rows[:3, 2], ids[:3] = torch.tensor([math.inf, -math.inf, math.inf]), torch.tensor([0, 0, 1])
    x = torch.full((5, 3), -0.0, dtype=dtype)
    got, again = (
        add(x.to(device), ids[each].to(device), rows[each].to(device)).cpu()
        for each in (torch.arange(3000), order)
    )
    torch.testing.assert_close(got, again, rtol=0, atol=0, equal_nan=True)
    exact = [[math.fsum(rows[ids == i, j].tolist()) for j in range(2)] for i in range(5)]
    want = torch.tensor(exact, dtype=torch.float64).to(dtype)
    torch.testing.assert_close(got[:, :2], want, rtol=2 * torch.finfo(dtype).eps, atol=0)
    assert got[0, 2].isnan() and got[1, 2] == math.inf and got[4].signbit().all()


def test_a_copy_keeps_the_last_update(target, device):
    put = sf.jit(lambda x, ids, rows: x.index_put((ids,), rows))
    ids = torch.arange(3000, device=device) % 3 - 3
    rows = torch.arange(6000.0, device=device).view(3000, 2)
    got = put(torch.zeros(4, 2, device=device), ids, rows)
    assert got.tolist() == [[0, 0], *rows[-3:].tolist()]


def test_a_product_is_refused(target, device):
    multiply = sf.jit(lambda x, ids, y: x.scatter_reduce(0, ids, y, "prod"))
    x = torch.ones(4, device=device)
    with pytest.raises(sf.Error, match="no deterministic form"):
        multiply(x, x.long(), x)
