"""Sorting and top-k, and sampling from a vocabulary with them."""

import math

import pytest
import torch
from against_eager import fresh_compiler  # noqa: F401

import shapefuse as sf

FRONTS = [sf.jit, sf.compile]
# Many rows in a block, one that fills it, and those that take one merge and several.
SHAPES = [(0, 5), (3, 1), (300, 7), (9, 100), (2, 1500), (1, 2048), (2, 2049), (1, 40000)]


def awkward(shape, dtype, device):
    """Half of the elements tie with others."""
    x = torch.randn(shape, dtype=torch.float64) * 50
    if not dtype.is_floating_point:
        x = torch.randint(-(1 << 63), (1 << 63) - 1, shape).where(x > 0, x.long())
        return (x > 0 if dtype is torch.bool else x.to(dtype)).to(device)
    few = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-42, 1, 1, -1])
    return x.where(torch.rand(shape) > 0.5, few[torch.randint(10, shape)]).to(device, dtype)


def assert_first_of_a_stable_sort(got, x, descending, dim=-1):
    values, places = (each.cpu() for each in got)
    want = x.cpu().argsort(dim=dim, descending=descending, stable=True)
    assert torch.equal(places, want.narrow(dim, 0, places.shape[dim]))
    same = x.cpu().gather(dim, places)
    torch.testing.assert_close(values, same, rtol=0, atol=0, equal_nan=True)
    assert torch.equal((values == 0) & values.signbit(), (same == 0) & same.signbit())


def assert_all_generated(traces=1):
    stats = sf.stats()
    assert (stats["traces"], stats["fallbacks"], stats["library_calls"]) == (traces, {}, {})


@pytest.mark.parametrize("descending", [False, True])
def test_one_trace_sorts_any_shape(descending, target, device):
    sort = sf.jit(lambda x: x.sort(descending=descending))
    for shape in reversed(SHAPES):
        x = awkward(shape, torch.float32, device)
        assert_first_of_a_stable_sort(sort(x), x, descending)
    assert_all_generated()


@pytest.mark.parametrize("arrange", [lambda x: x, lambda x: x.sort().values, torch.zeros_like])
def test_one_trace_keeps_any_count(arrange, target, device):
    topk = sf.jit(lambda x, k: x.topk(k))
    cases = [(2, 9000, 50), (1, 40000, 256), (1, 20000, 257), (1, 13000, 5000), (70, 60, 4)]
    for *shape, k in [*cases, (3, 1100, 1), (2, 30, 30), (2, 30, 0)]:
        x = arrange(torch.randn(shape, device=device))
        got = topk(x, k)
        assert got[0].shape == (shape[0], k)
        assert_first_of_a_stable_sort(got, x, True)
    assert_all_generated()
    with pytest.raises(RuntimeError, match="more elements"):
        topk(x, 31)


@pytest.mark.parametrize(
    "dtype",
    [torch.bfloat16, torch.float64, torch.int64]
    + [
        pytest.param(each, marks=pytest.mark.slow)
        for each in (torch.float16, torch.int32, torch.int16, torch.int8, torch.uint8)
    ],
)
def test_dtypes(dtype, target, device):
    x = awkward((2, 5000), dtype, device)
    made = sf.jit(lambda x: (x.sort(descending=True), x.topk(20, largest=False)))(x)
    assert_first_of_a_stable_sort(made[0], x, True)
    assert_first_of_a_stable_sort(made[1], x, False)


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
def test_threads_share_a_row(target):
    before, x = torch.get_num_threads(), awkward((1, 90001), torch.float32, "cpu")
    torch.set_num_threads(5)
    try:
        for made in sf.jit(lambda x: (x.sort(), x.topk(70, largest=False)))(x):
            assert_first_of_a_stable_sort(made, x, False)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("target", ["interpreter", "cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("front", FRONTS)
def test_any_axis_and_gradients(front, target, device):
    def fn(x):
        return *x.sort(0), *x[..., ::2].topk(2, 1), x.argsort(), x[0, 0, 0].sort().values

    x = torch.randn(5, 4, 6, device=device).permute(2, 0, 1).requires_grad_()
    got, want = front(fn)(x), fn(x)
    torch.testing.assert_close(got, want, check_stride=True)
    slopes = [torch.autograd.grad(y[0][1].sum() + y[2].exp().sum(), x) for y in (got, want)]
    torch.testing.assert_close(*slopes)


@pytest.mark.parametrize("target", ["interpreter"], indirect=True)
def test_a_sort_is_no_write(target):
    x = torch.randn(3, 4, requires_grad=True)
    sf.compile(lambda x, dim: torch.sort(x * x, dim).values + x.sort().values)(x, 1)
    assert not x._version


def warped(scores, temperature, k, p):
    """As the logits warpers of transformers write it."""
    scores = scores / temperature
    scores = scores.masked_fill(scores < torch.topk(scores, k)[0][..., -1, None], -math.inf)
    ordered, places = torch.sort(scores, descending=False)
    removed = ordered.softmax(dim=-1).cumsum(dim=-1) <= 1 - p
    removed[..., -1:] = 0
    return scores.masked_fill(removed.scatter(1, places, removed), -math.inf).softmax(-1)


@pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("front", FRONTS)
def test_sampling(front, target, device):
    def sample(scores):
        chances = warped(scores, 0.7, 50, 0.9)
        return chances, chances.multinomial(1)

    torch.manual_seed(0)
    compiled = front(sample)
    for shape in (3, 5003), (2, 6001):
        scores = torch.randn(shape, device=device)
        chances, drawn = compiled(scores)
        torch.testing.assert_close(chances, warped(scores, 0.7, 50, 0.9))
        assert chances.gather(1, drawn).all()
    assert_all_generated()


@pytest.mark.parametrize("target", ["cuda"], indirect=True)
def test_very_long_rows_go_to_the_library(target):
    x = torch.randperm(1 << 24, device="cuda").float()
    fn = lambda x: (*x.sort(), x.topk(1 << 20).indices)  # noqa: E731
    torch.testing.assert_close(sf.jit(fn)(x), fn(x))
    assert sf.stats()["library_calls"] == {"aten.sort.stable": 2}
