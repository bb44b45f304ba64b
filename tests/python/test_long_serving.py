"""Replay over 100,000 steps of a server: the bits of plain launches, in memory that stays flat."""

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import shapefuse as sf

HEADS, HEAD, CAPACITY, SEQUENCES, NEW = 2, 64, 512, 32, 8
WIDTH = HEADS * HEAD


def step(x, positions, caches, weights):
    """A few new tokens for each sequence, which has filled the caches up to its position."""
    sequence = torch.arange(x.shape[0], device=x.device)[:, None]
    places = positions[:, None] + torch.arange(x.shape[1], device=x.device)
    live = torch.arange(CAPACITY, device=x.device) <= places[:, None, :, None]
    for cache, (query, key, gate, up) in zip(caches, weights, strict=True):
        normed = F.rms_norm(x, (WIDTH,))
        q, k = (F.linear(normed, w).unflatten(-1, (HEADS, HEAD)) for w in (query, key))
        cache[sequence, :, places] = k
        seen = F.scaled_dot_product_attention(q.transpose(1, 2), *[cache[: x.shape[0]]] * 2, live)
        x = x + seen.transpose(1, 2).flatten(2)
        x = x + F.silu(F.linear(x, gate)) * F.linear(x, up)
    return x


def data(device, *size):
    return torch.randn(size, device=device).bfloat16()


class Client:
    """One stream, with caches for each of the two functions."""

    def __init__(self, functions, weights, device, seed):
        self.functions, self.weights, self.draw = functions, weights, random.Random(seed)
        caches = [data(device, SEQUENCES, HEADS, CAPACITY, HEAD) for _ in weights]
        self.caches = [caches, [cache.clone() for cache in caches]]
        self.tokens = data(device, 2 * SEQUENCES * NEW, WIDTH)
        self.positions = torch.randint(CAPACITY - NEW, (10_000,), device=device)
        self.stream = torch.cuda.Stream()

    def count_differences(self, steps):
        with torch.cuda.stream(self.stream):
            differences = 0
            for _ in range(steps):
                batch, new = self.draw.randint(1, SEQUENCES), self.draw.randint(1, NEW)
                x = self.tokens[self.draw.randrange(SEQUENCES * NEW) :][: batch * new]
                positions = self.positions[self.draw.randrange(9_000) :][:batch]
                got, expected = (
                    function(x.view(batch, new, WIDTH), positions, caches, self.weights)
                    for function, caches in zip(self.functions, self.caches, strict=True)
                )
                differences += (got != expected).sum()
            return int(differences)


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cuda"], indirect=True)
def test_two_threads_on_two_streams(device, monkeypatch):
    weights = [[data(device, WIDTH, WIDTH) / 16 for _ in range(4)] for _ in range(2)]
    replayed, plain = (sf.jit(step, use_libraries=False) for _ in range(2))
    clients = [Client([replayed, plain], weights, device, seed) for seed in range(2)]
    torch.cuda.synchronize()
    with monkeypatch.context() as patch:  # it is read at a program's first run
        patch.setenv("SHAPEFUSE_REPLAY", "0")
        unused = [cache.clone() for cache in clients[0].caches[0]]
        plain(data(device, 3, 2, WIDTH), clients[0].positions[:3], unused, weights)
    sf.reset_stats()
    memory = []
    with ThreadPoolExecutor(2) as pool:
        for _ in range(10):
            assert list(pool.map(Client.count_differences, clients, [5_000] * 2)) == [0, 0]
            memory.append((resident_megabytes(), torch.cuda.memory_reserved() / 1e6))
    print(sf.stats(), memory)
    assert sf.stats()["replays"] >= 90_000
    assert memory[-1] == pytest.approx(memory[2], abs=8)
