"""Viewing a tensor's bytes as another dtype."""

import itertools

import pytest
import torch

import shapefuse as sf

DTYPES = torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.int32, torch.float64
interpreted = pytest.mark.parametrize("target", ["interpreter"], indirect=True)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def random_bytes(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8)


@pytest.mark.parametrize(
    "target", ["interpreter", *(slow(x) for x in ("cpu", "cuda-emulated")), "cuda"], indirect=True
)
def test_every_pair_of_widths(device):
    def views(*tensors):
        return [x[1:].view(dtype).clone() for x in tensors for dtype in DTYPES]

    compiled, memory = sf.jit(views), random_bytes(3, 40).to(device)
    tensors = [memory.view(dtype) for dtype in DTYPES]
    for ours, theirs in zip(compiled(*tensors), views(*tensors), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert torch.equal(ours.view(torch.uint8), memory[1:])


def writes_halves(x):
    x.view(torch.int16)[:, 1::2].add_(1)
    return [x + 1]


def writes_pairs(x):
    y = x + 1
    wide = y[1:].view(torch.int64)
    y.add_(3)
    wide.neg_()
    return y, wide


PROGRAMS = {
    "of an input": lambda x: [x[1:].view(torch.uint8)[:, 3:], x.view(torch.int64)],
    "of a result": lambda x: [y := x * 2, y.view(torch.int16)[1], y[:, 2:].view(torch.int64)],
    "without their base": lambda x: [(y := x * 2)[1:].view(torch.int8), y.view(torch.int64).T],
    "of one width": lambda x: [y := x * 2, y.T.view(torch.float32)],
    "alone": lambda x: [(x * 2)[1:].view(torch.int16).T],
    "as truth": lambda x: [(x & 0x01000101).view(torch.bool), (x > 0).view(torch.int16) + 1],
    "in a matmul": lambda x: [(y := (x * 2)[1:].view(torch.int8)).long() @ y.long().T],
    "sorted": lambda x: [x[1:].view(torch.int16).sort().values],
    "written to": writes_halves,
    "written both ways": writes_pairs,
}


def sharing(tensors):
    """Which tensors lie in one memory, and how many bytes apart."""
    return [
        a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
        and [a.data_ptr() - b.data_ptr()]
        for a, b in itertools.combinations(tensors, 2)
    ]


@pytest.mark.parametrize(
    "front, name",
    [(sf.jit, name) for name in PROGRAMS]
    + [(sf.compile, x) if x == "of a result" else slow(sf.compile, x) for x in PROGRAMS],
)
@interpreted
def test_views_are_eagers(front, name, device):
    compiled = front(PROGRAMS[name])
    sf.reset_stats()
    for rows, columns in (3, 4), (5, 6):
        x = random_bytes(rows, 4 * columns).view(torch.int32).clone()
        y = x.clone()
        ours, theirs = [x, *compiled(x)], [y, *PROGRAMS[name](y)]
        assert sharing(ours) == sharing(theirs)
        for a, b in zip(ours, theirs, strict=True):
            assert (a.dtype, a.stride()) == (b.dtype, b.stride())
            assert torch.equal(*(each.contiguous().view(torch.uint8) for each in (a, b)))
    assert not sf.stats()["fallbacks"]


@pytest.mark.parametrize("front", [sf.jit, slow(sf.compile)])
@pytest.mark.parametrize("take", [lambda x: x.T, lambda x: x[:, :3], lambda x: x[:, 1:3]])
@interpreted
def test_refusals(front, take, device):
    with pytest.raises((RuntimeError, sf.Error), match="view"):
        front(lambda x: take(x).view(torch.int64) + 1)(torch.zeros(4, 4))
