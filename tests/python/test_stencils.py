"""Pooling, resampling, stencils, scans and transposes on a GPU, at the shapes that choose each of
their schedules. The data are small integers, so every result is exact."""

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same, compiled, with_gradients

import shapefuse as sf

on_gpu = pytest.mark.parametrize("target", ["cuda-emulated", "cuda"], indirect=True)


def data(device, *size, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(sum(size))
    return torch.randint(-8, 9, size, generator=generator).to(device, dtype)


def check(fn, *args, marks=""):
    """The marks are words that the schedule must have, or with a ! must not."""
    fast = sf.jit(fn)
    torch.testing.assert_close(fast(*args), fn(*args), rtol=0, atol=0, equal_nan=True)
    schedule = "".join(kernel.schedule for kernel in sf.explain(fast, *args).kernels)
    for mark in marks.split():
        assert (mark.lstrip("!") in schedule) != mark.startswith("!"), schedule


def pooled(x):
    return F.max_pool2d(x, 3, 2, 1)


@on_gpu
@pytest.mark.parametrize(
    ("width", "dtype", "marks"),
    [
        (16, torch.bfloat16, "window=2 lanes=4"),
        (14, torch.float16, "window=3"),
        (15, torch.bfloat16, "window=3 divisible=[2]"),
        (13, torch.bfloat16, "window=3 divisible=[]"),
        (12, torch.float32, "window=2 lanes=2"),
        (14, torch.float32, "window=2 lanes=1"),
        (15, torch.float32, "assume_neighbour !window=2"),
    ],
)
def test_pooling_picks_neighbours_from_a_window(width, dtype, marks, target, device):
    x = data(device, 3, 7, 11, width, dtype=dtype)
    x[1, 2, 3, 4] = torch.nan
    check(pooled, x, marks=marks)


@on_gpu
def test_pooling_loads_a_plane_s_factor_under_each_mask(target, device):
    def scaled(x, gain, bias):
        return F.avg_pool2d(x * gain + bias, 3, 2, 1, divisor_override=1)

    sizes = (2, 6, 9, 10), (6, 1, 1), (2, 6, 1, 1)
    check(scaled, *(data(device, *size, dtype=torch.float32) for size in sizes))


@on_gpu
def test_a_window_may_start_between_words(target, device):
    check(lambda x: pooled(x[..., 1:-1]), data(device, 3, 7, 11, 24)[..., :18], marks="window=2")


def convolved(before, after):
    def convolve(x, taps):
        padded = F.pad(x, (0, 0, before, after))
        length = padded.shape[1] - 3
        return sum(padded[:, i : i + length].float() * taps[i] for i in range(4))

    return convolve


@on_gpu
@pytest.mark.parametrize(
    ("padding", "width"), [((3, 0), 33), ((1, 2), 40), ((0, 0), 34), ((5, 6), 36)]
)
def test_a_stencil_slides_down_its_columns(padding, width, target, device):
    x, taps = data(device, 3, 37, width), data(device, 4, width)
    check(convolved(*padding), x, taps, marks="assume_repeat")


@on_gpu
def test_a_load_is_not_repeated_from_where_it_was_masked_off(target, device):
    def shifted(x):
        return x[:, :-2] + F.pad(x[:, 3:-1], (0, 0, 2, 0)) + F.pad(x[:, 6:], (0, 0, 4, 0))

    check(shifted, data(device, 3, 21, 40), marks="!assume_repeat")


@on_gpu
@pytest.mark.parametrize(
    ("shape", "marks"),
    [((3, 19, 24), "assume_repeat"), ((3, 19, 19), "assume_repeat"), ((21, 3, 8), "window=1")],
)
def test_a_stencil_in_two_dimensions(shape, marks, target, device):
    check(lambda x: F.max_pool2d(x, 3, 1, 1), data(device, *shape), marks=marks)


@pytest.mark.parametrize("target", ["cuda"], indirect=True)
def test_a_load_that_is_masked_off_leaves_its_neighbour_alone(target, device):
    """It takes several waves of blocks for registers to hold what earlier ones left."""
    x = torch.randn(15, 4000, 512, device=device, dtype=torch.bfloat16)
    check(lambda x: F.max_pool2d(x, 3, 1, 1), x, marks="assume_repeat")


@pytest.mark.parametrize(
    ("mode", "factor", "shape"),
    [
        ("bilinear", 2.0, (3, 7, 5, 8)),
        ("bilinear", (2.0, 4.0), (3, 7, 1, 7)),
        ("trilinear", (2.0, 4.0, 2.0), (3, 7, 2, 3, 4)),
        ("bicubic", 2.0, (2, 3, 5, 3)),
        ("nearest", 2.0, (3, 7, 5, 6)),
        ("nearest-exact", 4.0, (3, 7, 9)),
    ],
)
def test_enlarging_by_a_power_of_two(mode, factor, shape, target, device):
    x = data(device, *shape, dtype=torch.float32)
    x[1, 2, ..., 1] = torch.nan
    check(lambda x: F.interpolate(x, scale_factor=factor, mode=mode), x)


@on_gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_enlarging_slides_down_its_rows(layout, target, device):
    x = data(device, 1, 16, 11, 5).contiguous(memory_format=layout)
    check(lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"), x, marks="overlap")


@on_gpu
def test_overlapping_runs_update_each_element_once(target, device):
    def accumulate(total, x, taps):
        total += convolved(3, 0)(x, taps)

    x, taps, got = data(device, 3, 37, 9), data(device, 4, 9), data(device, 3, 37, 9).float()
    want, fast = got.clone(), sf.jit(accumulate)
    accumulate(want, x, taps), fast(got, x, taps)
    assert torch.equal(got, want)
    assert "overlap" in sf.explain(fast, got, x, taps).kernels[0].schedule


@on_gpu
@pytest.mark.parametrize("width", [2, 8])
def test_a_filter_along_rows_that_are_shorter_than_its_padding(width, target, device):
    def filtered(x):
        padded = F.pad(x, (3, 5), value=1)
        return sum(padded[..., i : i + x.shape[-1]] * (i % 3 - 1) for i in range(9))

    check(filtered, data(device, 17, 3, width), marks="window=1")


@on_gpu
@pytest.mark.parametrize("shape", [(2, 12, 6, 6), (17, 3, 4, 6)])
def test_vectors_keep_to_short_rows_of_channels(shape, target, device):
    x = data(device, *shape).contiguous(memory_format=torch.channels_last)
    check(lambda x: F.avg_pool2d(x, 2), x, marks="!peel")
    check(lambda x: x.flip(2, 3), x, marks="assume_bounded !peel")


def test_rolling(target, device):
    def rolled(x, n):
        return x.roll((n, -1, 2), (0, -1, 0)), x.roll(-n), x[:0].roll(n, 0)

    check(rolled, data(device, 5, 7), 13)


def test_enlarging_keeps_eagers_layout_and_gradients():
    def enlarged(x):
        return [
            F.interpolate(x, [2 * n for n in x.shape[2:]], mode=m) for m in ("bilinear", "nearest")
        ]

    x = data("cpu", 2, 5, 3, 4, dtype=torch.float32).contiguous(memory_format=torch.channels_last)
    got, want = (
        with_gradients(fn, [x.clone().requires_grad_()]) for fn in (compiled(enlarged), enlarged)
    )
    assert_same(got, want)


@on_gpu
@pytest.mark.parametrize(("plane", "marks"), [((5, 8), "!peel"), ((17, 20), "peel")])
def test_bounded_coordinates_need_no_tests(plane, marks, target, device):
    x = data(device, 3, 43, *plane)
    check(lambda x: F.pad(x, (1, 2, 3, 1), "reflect"), x, marks=f"assume_bounded {marks}")


@on_gpu
def test_a_coordinate_may_count_from_the_end(target, device):
    def rotated(x):
        return x[..., torch.arange(x.shape[-1], device=x.device) - 3]

    check(rotated, data(device, 21, 40), marks="!assume_bounded")


@on_gpu
@pytest.mark.parametrize(
    ("shape", "marks"),
    [((301, 24), "flatten"), ((7, 43, 37), "flatten"), ((70, 1501), "peel"), ((2, 9001), "peel")],
)
def test_scans_of_short_odd_and_long_rows(shape, marks, target, device):
    def scans(x, scale):
        return (x.float() * scale).cumsum(-1), x.cummax(-1).values

    x = data(device, *shape)
    x[1, ..., 5], x[0, ..., -1] = torch.nan, torch.inf
    check(scans, x, data(device, *shape[:-1], 1), marks=marks)


@on_gpu
@pytest.mark.parametrize("shape", [(3, 21, 231), (3, 77, 55), (3, 231, 21), (2, 500, 3)])
def test_a_short_odd_side_is_transposed_in_flat_tiles(shape, target, device):
    def transposed(x, bias):
        return (x + bias).mT.contiguous()

    check(transposed, data(device, *shape), data(device, shape[1], 1), marks="flatten")


@on_gpu
@pytest.mark.parametrize("shape", [(3, 24, 600), (2, 88, 225)])
def test_a_short_aligned_side_is_transposed_whole(shape, target, device):
    x = data(device, *shape)
    check(lambda x, y: y + x.mT, x, x.mT.contiguous() * 2, marks="merge shared")


@on_gpu
@pytest.mark.parametrize("shape", [(2, 12, 5, 40), (2, 40, 7, 7)])
def test_a_short_side_of_a_tile_takes_in_the_next_dimension(shape, target, device):
    check(lambda x: x.permute(0, 3, 2, 1).contiguous(), data(device, *shape), marks="merge shared")


@on_gpu
def test_loads_that_are_looked_up_or_masked_are_transposed_in_tiles(target, device):
    x, ids = data(device, 2, 64, 40), data(device, 64, dtype=torch.int64)
    check(lambda x, ids: x[:, ids].mT.contiguous(), x, ids, marks="shared")
    check(lambda x: F.pad(x, (1, 2, 3, 5)).mT.contiguous(), x, marks="shared")


@on_gpu
@pytest.mark.parametrize("width", [27, 134])
def test_a_thread_takes_odd_rows_of_one_phase(width, target, device):
    x = data(device, 301, width)
    check(lambda x: torch.cat([x + 1, -x], -1), x, marks="phase=[i")


@on_gpu
@pytest.mark.parametrize("width", [9, 27])
def test_short_odd_rows_are_looked_up(width, target, device):
    ids, x = data(device, 301, dtype=torch.int64), data(device, 301, width)
    check(lambda table, ids, x: table[ids] + x, data(device, 9, width), ids, x)


@on_gpu
@pytest.mark.parametrize("shape", [(70, 37), (70, 1501), (1, 30001)])
def test_a_running_sum_that_is_rounded_to_halves(shape, target, device):
    x = data(device, *shape)
    got = sf.jit(lambda x: x.float().cumsum(-1).bfloat16())(x)
    assert torch.equal(got, x.double().cumsum(-1).bfloat16())
