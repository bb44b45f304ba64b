"""The entropy of a softmax, which is regrouped so that it needs no pass of its own."""

import math

import pytest
import torch

import shapefuse as sf

LOWEST = torch.finfo(torch.float32).min


def from_logs(x, axis):
    logs = x.log_softmax(axis)
    return -(logs.exp() * logs).sum(axis)


def from_both(x, axis):
    return (-x.softmax(axis) * x.log_softmax(axis)).sum(axis)


def awkward_rows(length, device):
    x = torch.randn(9, length, generator=torch.Generator().manual_seed(length))
    x[1] *= 30
    x[2] += 1e4
    x[3] = torch.linspace(-50, 50, length)  # the maximum moves at every step
    x[4, : length // 2] = LOWEST
    x[5, length // 2] = -math.inf
    x[6] = -math.inf
    x[7, 0] = math.inf
    x[8] = LOWEST
    return x.to(device)


@pytest.mark.parametrize("entropy", [from_logs, from_both])
def test_an_entropy_equals_eagers(entropy, target, device):
    fast = sf.jit(entropy)
    for x, axis in [(awkward_rows(300, device), 1), (awkward_rows(40001, device), 1)]:
        want = entropy(x.double(), axis).float()
        torch.testing.assert_close(fast(x, axis), want, rtol=1e-5, atol=1e-6, equal_nan=True)


def test_an_entropy_across_memory_and_of_nothing(target, device):
    fast = sf.jit(lambda x: from_logs(x, 0))
    x = awkward_rows(3000, device).T.contiguous()
    want = from_logs(x.double(), 0).float()
    torch.testing.assert_close(fast(x), want, rtol=1e-5, atol=1e-6, equal_nan=True)
    assert not fast(x[:0]).any()


@pytest.mark.parametrize("target", ["cuda-emulated"], indirect=True)
@pytest.mark.parametrize("entropy", [from_logs, from_both])
def test_a_long_row_is_read_once(entropy, target, device):
    kernels = sf.explain(sf.jit(entropy), awkward_rows(40001, device), 1).kernels
    assert len(kernels) <= 2
    assert "MemoryType.shared" not in kernels[0].schedule


def test_near_misses_are_left_alone(target, device):
    def misses(x, y):
        logs = x.log_softmax(1)
        return (
            (logs.exp() * logs).sum(0),
            (y.softmax(1) * logs).sum(1),
            (x.softmax(0) * logs).sum(1),
        )

    x, y = torch.randn(2, 12, 12, generator=torch.Generator().manual_seed(0)).to(device)
    torch.testing.assert_close(sf.jit(misses)(x, y), misses(x, y))
