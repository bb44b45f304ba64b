"""Every automatic schedule, at the sizes and layouts that choose it."""

import json
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same

import shapefuse as sf


def data(device, *size, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sum(size))
    return (torch.randn(size, generator=generator) + 0.5).to(device, dtype)


def check(fn, calls, tolerance=(1e-4, 1e-4)):
    """Compares with float64, so that eager's own rounding plays no part."""
    fast = sf.jit(fn)
    for args in calls:
        got = fast(*args)
        want = fn(*(x.double() if x.is_floating_point() else x for x in args))
        assert_same(
            [x.double() if x.is_floating_point() else x for x in got],
            list(want),
            tolerance,
            strides=False,
        )


def test_rows_of_every_length(target, device):
    def normalised(x, weight):
        return (torch.softmax(F.layer_norm(x, x.shape[-1:], weight), -1) * x.shape[-1],)

    shapes = [(70, 3), (33, 64), (9, 197), (5, 1500), (3, 9001), (2, 40003), (1, 1200001)]
    check(normalised, [(data(device, m, n), data(device, n) / 4) for m, n in shapes])


def schedulers_of(fn, *args):
    return {
        kernel.source.split(" void ")[1].split("_")[0] for kernel in sf.explain(fn, *args).kernels
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_narrow_rows_of_odd_length(dtype, target, device):
    """On both sides of the edges of classes, with a last tile that is part empty."""

    def residual(x, y, weight):
        total = x + y
        wide = total if dtype == torch.float32 else total.float()
        return total, F.layer_norm(total, x.shape[-1:], weight), wide.argmax(-1)

    def arguments(m, n):
        exact = [(data(device, m + k, n)[:m] * 8).round().to(dtype) for k in range(2)]
        return *exact, data(device, n, dtype=dtype)

    calls = [arguments(m, n) for m, n in [(9001, 3), (5003, 33), (70, 47), (70, 49), (1301, 255)]]
    check(residual, calls, (1e-4, 1e-4) if dtype == torch.float32 else (8e-3, 1e-3))
    assert target == "cpu" or schedulers_of(sf.jit(residual), *calls[1]) == {"narrow"}


def test_narrow_rows_beside_operands_that_are_no_tile(target, device):
    def masked(x, mask, shifted):
        return (torch.softmax(x + mask + shifted[..., 1:], -1),)

    def arguments(n):
        return data(device, 3, 5, 7, n), data(device, 3, 1, 7, n), data(device, 3, 5, 7, n + 1)

    check(masked, [arguments(13), arguments(197)])
    chosen = [schedulers_of(sf.jit(masked), *arguments(n)) for n in (13, 197)]
    assert target == "cpu" or chosen == [{"narrow"}, {"rows"}]


def test_rows_whose_weights_are_shifted(target, device):
    def normalised(x, weight, bias):
        return (F.layer_norm(x, x.shape[-1:], weight[1:], bias[3:]),)

    def arguments(n):
        return [data(device, *size).bfloat16() for size in [(19, n), (n + 1,), (n + 3,)]]

    check(normalised, [arguments(n) for n in (257, 1025, 1501)], (8e-3, 1e-3))


def test_few_rows_across_memory(target, device):
    def channels(x, weight):
        return (torch.softmax(x, 1) * weight[:, None],)

    shapes = [(2, 1, 5000), (2, 3, 2052), (3, 21, 68), (2, 100, 35)]
    check(channels, [(data(device, *shape), data(device, shape[1])) for shape in shapes])


def test_planes_that_share_their_indices(target, device):
    def resampled(x):
        return F.interpolate(x, scale_factor=2.0), F.max_pool2d(x, 3, 2, 1), x.flip(-1)

    check(resampled, [(data(device, *shape),) for shape in [(3, 7, 12, 14), (5, 67, 13, 15)]])


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
def test_very_short_rows_share_a_vector(target, device):
    def pixels(x):
        return (x + 1).mT.contiguous()

    check(pixels, [(data(device, *shape),) for shape in [(5, 3, 2101), (1, 4, 13), (9, 2, 3)]])


def test_rows_that_are_read_once(target, device):
    def picked(x):
        return torch.logsumexp(x, -1), x.argmax(-1), (x > 3).any(-1)

    check(picked, [(data(device, m, n),) for m, n in [(30, 9001), (2, 70000), (4, 101)]])


def test_many_rows_that_are_read_once_wait_in_registers(target, device):
    def entropy(x):
        logs = (x if x.dtype == torch.float64 else x.float()).log_softmax(-1)
        return (-(logs.exp() * logs).sum(-1),)

    calls = [(data(device, 40, n).bfloat16(),) for n in (37, 2041, 2600, 5001, 33001)]
    check(entropy, calls, (1e-5, 0))
    chosen = [schedulers_of(sf.jit(entropy), *args) for args in calls]
    assert target != "cuda-emulated" or chosen == [{"rows"}] * 4 + [{"long"}]


def test_rows_and_columns_in_one_pass(target, device):
    def both(x, scale, weight):
        scaled = x * scale * weight
        return scaled - scaled.mean(1, keepdim=True), scaled.mean(0), x.amax(0) * weight

    def arguments(m, n):
        return data(device, m, n), data(device, m, 1), data(device, n)

    check(both, [arguments(m, n) for m, n in [(301, 32), (70, 1027), (21, 8192)]])


def test_columns(target, device):
    def standardised(x):
        return (x - x.mean(0)) * x.var(0).rsqrt(), x.argmin(0)

    check(standardised, [(data(device, m, n),) for m, n in [(7, 4099), (3001, 24)]])


def variant_of(fn, *args):
    kernel = sf.explain(sf.jit(fn), *args).kernels[0]
    marks = ["MemoryType.shared", "k.cluster", "k.peel"]
    return [kernel.variant.split()[0], *(mark for mark in marks if mark in kernel.schedule)]


@pytest.mark.parametrize(
    ("shape", "variant"),
    [
        ((3, 23, 45), ["columns"]),
        ((3, 150, 72), ["columns", "MemoryType.shared"]),
        ((2, 1100, 48), ["columns", "MemoryType.shared", "k.cluster"]),
        ((2, 301, 231), ["columns", "MemoryType.shared", "k.cluster", "k.peel"]),
        ((2, 1601, 35), ["split", "k.peel"]),
        ((2, 9001, 13), ["split"]),
        ((1, 3201, 263), ["split", "k.peel"]),
    ],
)
def test_a_middle_axis_that_is_read_again(shape, variant, target, device):
    """In registers, in shared memory and twice from memory, with rows at odd addresses too."""

    def normalised(x, gain):
        wide = x if x.dtype == torch.float64 else x.float()
        mean = wide.mean(1, keepdim=True)
        return ((wide - mean).softmax(1) * gain[:, None]).to(x.dtype), mean

    args = data(device, *shape).bfloat16(), data(device, shape[1]) + shape[1]
    check(normalised, [args], (8e-3, 1e-4))
    assert target != "cuda-emulated" or variant_of(normalised, *args) == variant


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_slab_of_odd_rows_is_one_run_of_vectors(dtype, target, device):
    """Several planes in a block, one, and one in a cluster; each plane starts at another phase."""

    def normalised(x, gain, bias):
        wide = x if x.dtype == torch.float64 else x.float()
        variance, mean = torch.var_mean(wide, 1, keepdim=True)
        scaled = (wide - mean) * variance.rsqrt() * gain[:, None] + bias
        return (scaled - wide.argmax(1, keepdim=True) % 2).softmax(1).to(x.dtype), -x

    def arguments(*shape):
        return data(device, *shape, dtype=dtype), data(device, shape[1]), data(device, shape[2])

    calls = [arguments(*shape) for shape in [(11, 67, 19), (9, 71, 263), (9, 1203, 35)]]
    check(normalised, calls, (1e-4, 1e-6) if dtype == torch.float32 else (8e-3, 1e-6))
    for args in calls if target == "cuda-emulated" else []:
        assert "chained=[2]" in sf.explain(sf.jit(normalised), *args).kernels[0].schedule


def test_a_middle_axis_at_odd_addresses_is_read_once(target, device):
    def pooled(x):
        x = x[..., 3:]
        return x.amax(1), x.argmin(1), x.var(1), x.logsumexp(1), (x > 3).any(1)

    check(pooled, [(data(device, *shape),) for shape in [(5, 131, 64), (1, 3001, 140)]])


def test_statistics_over_planes_of_odd_size(target, device):
    def normalised(x):
        variance, mean = torch.var_mean(x, (0, 2), keepdim=True)
        return (x - mean) * variance.rsqrt(), mean, (x * x).sum((0, 2))

    shapes = [(90, 3, 135), (2100, 2, 141), (700, 3, 49), (6001, 3, 35), (3001, 2, 9)]
    check(normalised, [(data(device, *shape),) for shape in shapes])


def test_a_variance_far_from_the_origin_takes_one_pass_on_a_gpu(target, device):
    fast = sf.jit(lambda x, axis: (x + 1000).var(axis))
    for shape, axis in [((30, 9001), 1), ((1, 90001), 1), ((9001, 12), 0)]:
        x = data(device, *shape)
        sf.reset_stats()
        torch.testing.assert_close(
            fast(x, axis).double(), (x + 1000).double().var(axis), rtol=1e-4, atol=0
        )
        assert target == "cpu" or sf.stats()["launches"] <= 2
        assert not fast(torch.full_like(x, 0.3), axis).any()


def test_a_variance_takes_no_account_of_the_ends_of_peeled_rows(target, device):
    """What lies beside a row is huge, and a row's own elements are all negative."""
    fast = sf.jit(lambda x: x[..., 3:-2].float().var((0, 2)))
    for shape in [(1, 30, 9006), (300, 2, 48)]:
        x = torch.full(shape, 3e38, dtype=torch.bfloat16, device=device)
        x[..., 3:-2] = data(device, *shape)[..., 3:-2] - 50
        want = x[..., 3:-2].double().var((0, 2))
        torch.testing.assert_close(fast(x).double(), want, rtol=1e-5, atol=0)
        x[..., 3:-2] = -0.3
        assert not fast(x).any()


def test_vectors_that_straddle_a_broadcast(target, device):
    def grouped(x, weight):
        return (F.group_norm(x, 2, weight),)

    shapes = [(2, 6, 45), (2, 60, 3)]
    calls = [
        (data(device, *shape).bfloat16(), data(device, shape[1]).bfloat16()) for shape in shapes
    ]
    check(grouped, calls, (8e-3, 1e-3))


def test_scans(target, device):
    def running(x):
        return x.cumsum(1), (x > 0).cumsum(0), x.gather(1, (x > 0).cumsum(1) // 2)

    check(running, [(data(device, m, n),) for m, n in [(7, 301), (70, 5), (19, 68), (3, 1100)]])


def test_narrower_vectors(target, device):
    """For channels of 4k elements, and for loads that skip."""

    def centred(x):
        return x - x.mean((0, 2), keepdim=True), x[..., ::2] * 2, x.flip(2)

    check(centred, [(data(device, 3, 5, 196).bfloat16(),)], (8e-3, 8e-3))


def test_a_scatter_adds_every_update_of_a_broadcast(target, device):
    def counted(x, index):
        return (x.scatter_add(1, index.expand(-1, 21), x[:, :1].expand(-1, 21)),)

    check(counted, [(data(device, 3, 4), torch.tensor([[0], [3], [1]], device=device))])


def test_a_long_sum_of_gathered_elements(target, device):
    """A load that depends on another may not run ahead of it."""
    index = torch.randint(5000, (30, 9000), generator=torch.Generator().manual_seed(0))
    check(lambda x, i: (x.gather(1, i).sum(1),), [(data(device, 30, 5000), index.to(device))])


def test_transposes(target, device):
    shapes = [(136, 72), (131, 77)]
    check(lambda x, y: (y + x.t(),), [(data(device, n, m), data(device, m, n)) for m, n in shapes])


@pytest.mark.parametrize("start", [1, 4, 7])
def test_operands_that_are_misaligned_differently(start, target, device):
    x, y = (data(device, 9, n, dtype=torch.bfloat16) for n in (330, 301))
    fn = sf.jit(lambda x, y: x + y)
    assert torch.equal(fn(x[:, start : start + 301], y), x[:, start : start + 301] + y)


def test_a_clamp_equals_its_limit_only_there(target, device):
    def clamps(x):
        below = x.clamp(max=4)
        results = below.clamp(min=0), torch.where(below > 0, below, 0)
        return *results, *(each == 4 for each in results)

    check(clamps, [(torch.arange(-9, 15, device=device, dtype=torch.int32),)])


def test_a_batch_of_one_builds_nothing_new(target, device):
    fn = sf.jit(lambda x, bias: x * 3 + bias)
    fn(data(device, 5, 64), data(device, 64))
    sf.reset_stats()
    fn(data(device, 1, 64), data(device, 64))
    assert sf.stats()["builds"] + sf.stats()["cache_hits"] == 0


MANY_WIDTHS = """
import json, random, sys, torch, shapefuse as sf
softmax, draw = sf.jit(lambda x: torch.softmax(x, -1)), random.Random(0)
for width in [0, 1, *(draw.randint(0, 5000) for _ in range(998))]:
    x = torch.randn(draw.randint(0, int(sys.argv[2])), width, device=sys.argv[1])
    torch.testing.assert_close(softmax(x), torch.softmax(x, -1))
print(json.dumps(sf.stats()))
"""


def test_a_thousand_widths_need_few_kernels(target, device, tmp_path):
    most_rows = 3 if target == "cuda-emulated" else 20
    settings = {"SHAPEFUSE_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}

    def builds():
        command = [sys.executable, "-c", MANY_WIDTHS, device, str(most_rows)]
        return json.loads(subprocess.check_output(command, env=os.environ | settings))["builds"]

    assert 0 < builds() <= (16 if target == "cpu" else 32)
    assert builds() == 0
