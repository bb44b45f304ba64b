"""Replay must never show: each call gives the bits that plain launches give."""

import threading

import pytest
import torch
import torch.nn.functional as F

import shapefuse as sf

pytestmark = pytest.mark.parametrize("target", ["cuda-emulated", "cuda"], indirect=True)
WIDTH = 32


def mixed(x):
    """Each is a kernel of its own, and they all share one source."""
    return x.flip(0).cumsum(1)


def chain(x, count=5):
    for _ in range(count):
        x = mixed(x)
    return x


def step(x, weight, total, scale):
    y = chain(chain(x, 2) * weight * scale, 3)
    total += y[0]
    return y


def without_replay(function, monkeypatch, *arguments):
    """The setting is read at a program's first run."""
    plain = sf.jit(function)
    with monkeypatch.context() as patch:
        patch.setenv("SHAPEFUSE_REPLAY", "0")
        plain(*arguments)
    return plain


def counted(function, *arguments):
    before = sf.stats()
    result = function(*arguments)
    return result, *(sf.stats()[key] - before[key] for key in ("replays", "launches"))


def test_new_sizes_addresses_and_scalars_give_the_same_bits(device, monkeypatch):
    def arguments(rows, scale, shift=0):
        x = torch.randn(rows * WIDTH + shift, device=device)[shift:].view(rows, WIDTH)
        return x, torch.randn(WIDTH, device=device), torch.zeros(WIDTH, device=device), scale

    plain, replayed = without_replay(step, monkeypatch, *arguments(3, 0.5)), sf.jit(step)
    kept = []
    calls = [*[(3, 0.5)] * 7, (5, 0.5), (3, 0.25), (3, 0.5, 1), (3, 0.5), (5, 0.5)]
    for call in calls + [(rows, 2.0) for rows in range(2, 40)] + calls:
        x, weight, total, scale = arguments(*call)
        expected_total = total.clone()
        expected, *plain_counts = counted(plain, x, weight, expected_total, scale)
        got, *counts = counted(replayed, x, weight, total, scale)
        assert plain_counts[0] == 0 and counts == [1, plain_counts[1]]
        kept.append((x, weight, got, expected, total, expected_total))
    for *_, got, expected, total, expected_total in kept:
        assert torch.equal(got, expected) and torch.equal(total, expected_total)


def test_host_work_splits_a_call_into_pieces(device):
    def split(x):
        y = chain(x)
        return chain(y.kthvalue(2, keepdim=True).values + y)

    compiled = sf.compile(split)
    for rows in (3, 3, 4, 3):
        x = torch.randint(3, (rows, WIDTH), device=device)
        got, replays, _ = counted(compiled, x)
        assert torch.equal(got, split(x)) and replays == 2


def test_small_matmuls_of_a_long_program_are_generated(device):
    def layers(x, weight):
        for _ in range(16):
            x = F.linear(x, weight)
        return x

    compiled = sf.jit(layers)
    for rows in (2, 2, 12, 2):
        x, shuffle = torch.randn(rows, 64), torch.eye(64)[torch.randperm(64)]
        x, shuffle = (each.to(device, torch.bfloat16) for each in (x, shuffle))
        got, *counts = counted(compiled, x, shuffle)
        assert torch.equal(got, layers(x, shuffle)) and counts == [1, 16]


def test_cache_writes_ride_on_their_projections(device):
    def layer(x, weights, keys, values, places):
        q, k, v = (F.linear(x, weight).unflatten(1, (2, 32)) for weight in weights)
        low, high = k.chunk(2, -1)
        rows = torch.arange(x.shape[0], device=x.device)
        keys[rows, :, places] = k + torch.cat([-high, low], -1)
        values[rows, :, places] = v
        return (q.relu()[:, :, None] * keys[: x.shape[0]] + values[: x.shape[0]]).amax(3)

    compiled = sf.jit(layer)
    for rows in (3, 3, 7):
        x, *weights = (
            torch.randint(3, (n, 64), device=device).bfloat16() for n in (rows, *[64] * 3)
        )
        caches = torch.zeros(2, 2, 9, 2, 5, 32, device=device, dtype=torch.bfloat16)
        places = torch.randint(-5, 5, (rows,), device=device)
        got, *counts = counted(compiled, x, weights, *caches[0], places)
        assert torch.equal(got, layer(x, weights, *caches[1], places)) and counts == [1, 4]
        assert torch.equal(*caches)


def test_layers_share_their_angles_and_spread_their_norms(device):
    def layers(x, gain, weight, table, places):
        angles = table[places, None]
        for _ in range(4):
            low, high = F.linear(F.rms_norm(x, (520,), gain), weight).view(-1, 2, 5, 52).unbind(1)
            x = torch.cat([low * angles - high, high * angles + low], 1).flatten(1)
        return x

    x, gain, weight, table = (
        torch.randn(shape, device=device) for shape in ((3, 520), 520, (520, 520), (9, 52))
    )
    arguments = (
        *(t.half() for t in (x, gain, weight / 32, table)),
        torch.tensor([8, -2, 0]).to(device),
    )
    compiled = sf.jit(layers)
    torch.testing.assert_close(compiled(*arguments), layers(*arguments), rtol=0.02, atol=0.05)
    kernels = compiled.explain(*arguments).kernels
    assert sum("index" in kernel.name for kernel in kernels) == 1
    assert [kernel.threads for kernel in kernels if kernel.name.startswith("rows")] == [96] * 4


def test_steps_that_run_side_by_side_wait_for_what_they_use(device):
    def tangle(x, y, total):
        a, b = mixed(x), mixed(y[1:])
        before = mixed(total)
        c, d = mixed(a), mixed(b)
        total.copy_(mixed(c))
        return mixed(d), before, mixed(total)

    compiled = sf.jit(tangle)
    x, y, total = torch.randint(3, (3, 4, WIDTH), device=device)
    wanted = total.clone()
    for _ in range(3):
        got, replays, _ = counted(compiled, x, y, total)
        assert all(map(torch.equal, (*got, total), (*tangle(x, y, wanted), wanted)))
        assert replays == 1


def test_the_first_call_builds_for_every_small_batch(device):
    def layers(x, weight):
        for _ in range(12):
            x = F.linear(x, weight).tanh()
        return x

    compiled, weight = sf.jit(layers), torch.randn(64, 64, device=device).bfloat16()
    sf.mark_static(weight)
    x = torch.randn(16, 64, device=device).bfloat16()
    first = x[:3]
    sf.mark_dynamic(first, 0, min=1, max=16)
    compiled(first, weight)
    sf.reset_stats()
    for rows in (1, 8, 9, 16):
        compiled(x[:rows], weight)
    assert [sf.stats()[key] for key in ("builds", "cache_hits", "replays")] == [0, 0, 4]


def test_records_can_be_released(device):
    compiled, x = sf.jit(chain), torch.randn(3, WIDTH, device=device)
    first = compiled(x)
    sf.release_records()
    again, replays, _ = counted(compiled, x)
    assert torch.equal(again, first) and replays == 1


def test_threads_keep_their_own_results(device):
    compiled, wrong = sf.jit(chain), []
    compiled(torch.randint(3, (3, WIDTH), device=device))

    def work():
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            for i in range(60):
                x = torch.randint(3, (2 + i % 3, WIDTH), device=device)
                wrong.append(not torch.equal(compiled(x), chain(x)))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [False] * 180


def test_a_bad_index_is_reported_to_the_call_that_meets_it(device):
    if device == "cuda":
        pytest.skip("it would stop the GPU for this process")
    compiled = sf.jit(lambda x, rows: chain(x[rows]))
    x, rows = torch.randn(4, WIDTH), torch.tensor([0, 1])

    def call_from(depth):
        """Each level passes through C, which moves the run's frame on the stack."""
        return next(map(call_from, [depth - 1])) if depth else compiled(x, rows)

    for _ in range(20):
        call_from(10)
    rows[1] = 9
    for depth in range(3):
        with pytest.raises(sf.Error, match="index 9 is out of range"):
            call_from(depth)


def test_a_users_capture_takes_plain_launches(device):
    if device != "cuda":
        pytest.skip("needs a CUDA GPU")
    compiled, x = sf.jit(chain), torch.randint(3, (3, WIDTH), device=device)
    compiled(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got, replays, _ = counted(compiled, x)
    compiled(x.random_(3) + 1)
    graph.replay()
    assert torch.equal(got, chain(x)) and replays == 0
