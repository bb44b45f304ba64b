"""What whole models ask of the back end: randomness, state, autocast and optimisers."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_matches_eager, assert_same, compiled, fresh_compiler  # noqa: F401
from torch.utils.checkpoint import checkpoint

import shapefuse as sf

on_real_devices = pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
on_interpreter = pytest.mark.parametrize("target", ["interpreter"], indirect=True)
on_gpu = pytest.mark.parametrize("target", ["cuda"], indirect=True)


@pytest.fixture(autouse=True)
def _nothing_falls_back(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    yield
    assert sf.stats()["fallbacks"] == {}


def perceptron(device):
    layers = torch.nn.Linear(12, 20), torch.nn.LayerNorm(20), torch.nn.GELU()
    return torch.nn.Sequential(*layers, torch.nn.Linear(20, 5)).to(device)


def gradients(loss, model):
    return loss.detach(), torch.autograd.grad(loss, list(model.parameters()))


def test_dropout_is_seeded_and_its_gradient_uses_the_same_mask(target, device):
    fast = compiled(lambda x: F.dropout(x * 2, 0.25))
    x = torch.ones(200, 101, device=device, requires_grad=True)
    torch.manual_seed(1)
    first, second = fast(x), fast(x)
    torch.manual_seed(1)
    assert torch.equal(fast(x), first)
    assert_same(first.unique().detach(), torch.tensor([0, 2 / 0.75], device=device))
    spread = 5 * math.sqrt(0.25 / x.numel())
    assert abs((first == 0).float().mean() - 0.25) < spread
    assert abs(((first == 0) & (second == 0)).float().mean() - 0.25**2) < spread
    assert_same(torch.autograd.grad(first.sum(), x)[0], first.detach())


@on_interpreter
def test_random_numbers_have_their_distributions(target):
    def draws(x):
        return torch.rand_like(x), torch.rand_like(x), torch.randn_like(x), x.bernoulli(0.3)

    count = 20_000
    uniform, twin, normal, coins = sf.compile(draws)(torch.empty(count))
    ranks = (torch.arange(count) + 0.5) / count
    for cumulative in (uniform, torch.special.ndtr(normal)):  # Kolmogorov's test, at p = 1e-5
        assert (cumulative.sort().values - ranks).abs().max() < 2.5 / math.sqrt(count)
    assert torch.corrcoef(torch.stack([uniform, twin]))[0, 1].abs() < 5 / math.sqrt(count)
    assert abs(coins.mean() - 0.3) < 2.5 / math.sqrt(count)
    dice = sf.compile(lambda x: torch.randint_like(x, 1, 7))(torch.empty(count, dtype=torch.int64))
    assert_same(dice.bincount() / count, torch.tensor([0] + [1 / 6] * 6), (0.1, 0))


@on_real_devices
def test_batch_norm_and_pooling_train(target, device):
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 6, 3, bias=False),
        torch.nn.BatchNorm2d(6),
        torch.nn.MaxPool2d(3, 2, 1),
        torch.nn.AvgPool2d(2),
    ).to(device)
    twin = copy.deepcopy(model)
    fast = compiled(twin)
    for shape in ((4, 3, 13, 17), (2, 3, 20, 11)):
        x = torch.randn(shape, device=device)
        got, want = gradients(fast(x).sin().mean(), twin), gradients(model(x).sin().mean(), model)
        assert_same((got, twin.state_dict()), (want, model.state_dict()))


def test_scatters_and_scans(target, device):
    def fn(x, rows):
        summed = torch.zeros_like(x).index_put((rows,), x, accumulate=True)
        peaks = x.scatter_reduce(0, rows[:, None].expand_as(x), x * 2, "amax")
        return summed, peaks, x.cumsum(1), rows.cumsum(0)

    calls = [
        (torch.randn(n, width, device=device), torch.randint(n, (n,), device=device))
        for n, width in ((9, 33), (70, 5))
    ]
    assert_matches_eager(fn, calls)


@on_real_devices
def test_a_cache_is_written_in_place(target, device):
    def write(cache, rows, places, new):
        cache[rows, :, places] = new * 2

    fast, cache = compiled(write), torch.zeros(3, 4, 50_000, 8, device=device)
    expected, rows = cache.clone(), torch.arange(3, device=device)
    for _ in range(2):
        args = rows, torch.randint(50_000, (3,), device=device), torch.randn(3, 4, 8, device=device)
        sf.reset_stats()
        fast(cache, *args)
        write(expected, *args)
        assert torch.equal(cache, expected)
        assert sf.stats()["launches"] == 1  # a copy of the cache would be another


@on_interpreter
def test_attention_trains_in_float64(target):
    def attend(x):
        return F.scaled_dot_product_attention(x * 2, x, x.sin(), is_causal=True).square()

    fast = compiled(attend)
    for length in (5, 9):
        x = torch.randn(2, 3, length, 8, dtype=torch.float64, requires_grad=True)
        assert_same(*(torch.autograd.grad(fn(x).sum(), x) for fn in (fast, attend)))


@on_real_devices
def test_autocast(target, device):
    model, x = perceptron(device), torch.randn(7, 12, device=device)
    results = []
    for run in (compiled(model), model):
        with torch.autocast(device, torch.bfloat16):
            y = run(x)
        assert y.dtype == torch.bfloat16
        results.append(gradients(y.float().square().mean(), model))
    assert_same(*results, (2e-2, 4e-3))


@on_real_devices
def test_checkpointing_recomputes_the_same_dropout(target, device):
    def block(x):
        return F.dropout(x.exp(), 0.5)

    fast = compiled(lambda x: checkpoint(block, x, use_reentrant=False))
    x = torch.randn(6, 50, device=device, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = fast(x)
    assert [t.data_ptr() for t in saved if t.shape == x.shape] == [x.data_ptr()]
    assert 100 < y.count_nonzero() < 200
    assert_same(torch.autograd.grad(y.sum(), x)[0], y.detach())


@on_real_devices
@pytest.mark.parametrize("foreach", [False, True])
def test_adamw_step(foreach, target, device):
    model = torch.nn.Linear(12, 5).to(device)
    twin = copy.deepcopy(model)
    ours, theirs = (torch.optim.AdamW(m.parameters(), 0.1, foreach=foreach) for m in (twin, model))
    step = torch.compile(ours.step, backend="shapefuse")
    for _ in range(3):
        for a, b in zip(twin.parameters(), model.parameters(), strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        step()
        theirs.step()
        assert_same(twin.state_dict(), model.state_dict())
    assert sf.stats()["traces"] == 1


@on_gpu
def test_capture_in_a_cuda_graph(target):
    model = torch.nn.Sequential(torch.nn.Embedding(30, 12), perceptron("cuda")).cuda()
    model.requires_grad_(False)
    fast = compiled(lambda ids: (model(ids).softmax(-1), F.dropout(model(ids), 0.5)))
    ids = torch.randint(30, (64,), device="cuda")
    fast(ids)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chances, dropped = fast(ids)
    masks = []
    for _ in range(2):
        ids.random_(30)
        graph.replay()
        assert_same(chances, model(ids).softmax(-1))
        masks.append(dropped == 0)
    assert not torch.equal(*masks)


@on_gpu
def test_work_follows_the_current_stream(target):
    fast, stream = compiled(lambda x: (x @ x).relu() + 1), torch.cuda.Stream()
    x = torch.zeros(64, 64, device="cuda")
    fast(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        y = fast(x.fill_(1))
    stream.synchronize()
    assert torch.equal(y, torch.full_like(y, 65))
