"""Where vectors get their lanes: narrow coordinates, windows, scans and short reductions."""

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same

import shapefuse as sf

# Small planes, large ones, too few of them, rows that divide a vector, and rows that do not.
IMAGES = [(3, 7, 5, 21), (1, 5, 60, 67), (1, 2, 4, 19), (2, 9, 6, 4), (2, 9, 6, 3)]


def numbers(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-100, 100, shape, generator=generator).to(dtype)


def assert_exact(fn, calls):
    fast = sf.jit(fn)
    for args in calls:
        assert_same(fast(*args), fn(*args), (0, 0))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64])
def test_windows_of_every_width(dtype):
    def moved(x):
        return F.pad(x, (2, 1, 1, 2), "reflect"), x.flip(-1), x[..., ::2] + x[..., :1]

    images = IMAGES if dtype == torch.float32 else IMAGES[:1]
    assert_exact(moved, [(numbers(*shape, dtype=dtype),) for shape in images])


def test_lanes_that_no_window_covers():
    def stepped(x, step):
        places = torch.arange(x.shape[-1]) * step % x.shape[-1]
        return x[..., places]

    assert_exact(stepped, [(numbers(9, 101), step) for step in (0, 1, 2, 3, 37, -1)])


def test_windows_under_a_mask():
    def pooled(x):
        return F.max_pool2d(x, 3, 2, 1), F.pad(x[..., ::2], (11, 9, 1, 0), value=7)

    assert_exact(pooled, [(numbers(*shape),) for shape in IMAGES])


def test_coordinates_past_32_bits():
    def hashed(x, factor):
        wide = torch.arange(x.shape[-1]) * factor
        return x + wide % 1000, (wide // 3).double(), wide.abs() > factor

    assert_exact(hashed, [(numbers(5, 33), k) for k in (7, -7, 1 << 25, 1 << 27, -(1 << 40))])


@pytest.mark.parametrize("shift", [1, -21])
def test_a_computed_index_is_still_tested(shift):
    def shifted(x, by):
        return x[:, torch.arange(x.shape[1]) + by]

    x = numbers(6, 20)
    assert_exact(shifted, [(x, 0), (x, -20)])
    with pytest.raises(IndexError):
        sf.jit(shifted)(x, shift)


def test_rows_that_are_looked_up_ahead():
    def twice_removed(table, slots, ids):
        return table[slots[ids]] + 1

    table, slots = numbers(50, 19), torch.arange(50).flip(0)
    assert_exact(twice_removed, [(table, slots, numbers(n).long() % 50) for n in (3, 8, 70)])


@pytest.mark.parametrize("axis", [1, 2])
def test_scans_along_and_across_lanes(axis):
    def running(x):
        return x.cumsum(axis), x.cummax(axis), x.long().cumsum(axis)

    assert_exact(running, [(numbers(*shape),) for shape in [(3, 5, 2), (2, 37, 45), (2, 3, 2100)]])


def test_a_running_product_stays_zero():
    x = torch.tensor([[0, 1, 1e300, 1e300, 1e300, 1e300, 2, 3]] * 70, dtype=torch.float64)
    assert_exact(lambda x: x.cumprod(1), [(x,)])


@pytest.mark.parametrize("axis", [1, 2])
def test_short_reductions_take_their_lanes_from_neighbours(axis):
    def centred(x):
        return x - x.amax(axis, keepdim=True), x.argmin(axis), x.sum(axis)

    shapes = [(3, 2, 2101), (5, 8, 9), (70, 37, 3), (2, 1100, 7)]
    assert_exact(centred, [(numbers(*shape),) for shape in shapes])


def test_rows_that_are_looked_up_and_summed(target, device):
    def bags(table, ids):
        return table[ids].sum(1)

    table = numbers(50, 45).to(device)
    assert_exact(bags, [(table, numbers(6, n).long().to(device) % 50) for n in (3, 21)])
