"""Times decoding by a Llama-shaped model, against the rate at which its bytes can be read.

    python decode.py eager inductor-graphs shapefuse shapefuse:jit [--weights int4]

The model is plain PyTorch, with random weights: Llama 3.2 1B's sizes on a GPU, 150M weights on a
CPU. Each sequence is at its own position in a cache of 4,096. The floor is the weights and the
filled part of the cache at the rate of a large copy. Times are wall-clock, with each token read
back, as a server must. "Churn" is the whole time for 96 steps whose batch changes every step, first
sights included. contenders.py explains the names.
"""

import argparse
import statistics
import time
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from contenders import compile_for, turn
from kernels import copy_rate
from products import int4_linear, int8_linear, rms_norm
from torch import nn

CAPACITY = 4096
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    sequences: int
    head: int = 64


SIZES = {
    "cuda": Sizes(16, 2048, 8192, 32, 8, 128256, 32),
    "cpu": Sizes(30, 640, 1536, 10, 2, 49152, 7),
}


def constant(tensor: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, weights: str) -> None:
        super().__init__()
        self.weights, spread = weights, 0.5 * inputs**-0.5
        if weights == "int8":
            self.weight = constant(torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8))
            self.scale = constant((0.5 + torch.rand(outputs)) * spread / 73)
        elif weights == "int4":
            low, high = torch.randint(1, 16, (2, outputs, inputs // 2), dtype=torch.uint8)
            self.weight = constant(low | high << 4)
            self.scale = constant((0.5 + torch.rand(outputs, inputs // 128)) * spread / 4.3)
        else:
            self.weight = constant(torch.randn(outputs, inputs) * spread)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.weights == "float":
            return F.linear(x, self.weight)
        return (int8_linear if self.weights == "int8" else int4_linear)(x, self.weight, self.scale)


class Layer(nn.Module):
    def __init__(self, sizes: Sizes, weights: str) -> None:
        super().__init__()
        self.head, inner, kv = sizes.head, sizes.heads * sizes.head, sizes.kv_heads * sizes.head
        self.q, self.k, self.v = (Linear(sizes.width, n, weights) for n in (inner, kv, kv))
        self.out = Linear(inner, sizes.width, weights)
        self.gate, self.up = (Linear(sizes.width, sizes.hidden, weights) for _ in range(2))
        self.down = Linear(sizes.hidden, sizes.width, weights)
        self.first_gain, self.second_gain = (
            constant(0.5 + torch.rand(sizes.width)) for _ in range(2)
        )
        for name in ("keys", "values"):
            self.register_buffer(
                name, torch.randn(sizes.sequences, sizes.kv_heads, CAPACITY, sizes.head)
            )

    def forward(self, x, positions, cos, sin):
        def rotated(t):
            low, high = t.chunk(2, -1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

        batch, normed = x.shape[0], rms_norm(x, self.first_gain)
        q, k, v = (
            layer(normed).unflatten(-1, (-1, self.head)) for layer in (self.q, self.k, self.v)
        )
        sequence = torch.arange(batch, device=x.device)
        self.keys[sequence, :, positions] = rotated(k)
        self.values[sequence, :, positions] = v
        live = torch.arange(CAPACITY, device=x.device) <= positions[:, None, None, None]
        seen = F.scaled_dot_product_attention(
            rotated(q)[:, :, None],
            self.keys[:batch],
            self.values[:batch],
            attn_mask=live,
            enable_gqa=True,
        )
        x = x + self.out(seen.flatten(1))
        normed = rms_norm(x, self.second_gain)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Decoder(nn.Module):
    def __init__(self, sizes: Sizes, weights: str) -> None:
        super().__init__()
        self.embedding = constant(torch.randn(sizes.vocabulary, sizes.width))
        self.layers = nn.ModuleList(Layer(sizes, weights) for _ in range(sizes.layers))
        self.gain, self.logits = (
            constant(torch.ones(sizes.width)),
            Linear(sizes.width, sizes.vocabulary, weights),
        )
        angles = torch.arange(CAPACITY)[:, None] * 5e5 ** -torch.linspace(0, 1, sizes.head // 2)
        self.cos, self.sin = constant(angles.cos()), constant(angles.sin())

    def forward(self, tokens, positions):
        """The next tokens, the next positions, and the logits."""
        x, cos, sin = self.embedding[tokens], self.cos[positions, None], self.sin[positions, None]
        for layer in self.layers:
            x = layer(x, positions, cos, sin)
        logits = self.logits(rms_norm(x, self.gain))
        return logits.argmax(-1), positions + 1, logits


def start_of(batch: int) -> tuple[torch.Tensor, torch.Tensor]:
    sequence = torch.arange(batch, device=DEVICE)
    return sequence * 97 + 5, 700 + sequence * 389 % 2000


def floor_bytes(model: Decoder, positions: torch.Tensor) -> int:
    weights = sum(p.nbytes for p in model.parameters()) - sum(
        p.nbytes for p in (model.embedding, model.cos, model.sin)
    )
    return weights + int(positions.sum()) * sum(
        2 * layer.keys[0, :, 0].nbytes for layer in model.layers
    )


def steps(step, batch: int, count: int) -> list[float]:
    (tokens, positions), times = start_of(batch), []
    for _ in range(count):
        start = time.perf_counter()
        tokens, positions = (t.clone() for t in step(tokens, positions)[:2])
        tokens.tolist()
        times.append(time.perf_counter() - start)
    return times


def measure(model: Decoder, contender: str, batches: list[int]) -> str:
    with turn(alone=False):
        step, first = compile_for(contender, model), 0.0
        for batch in sorted(batches, reverse=True):
            first += sum(steps(step, batch, 3))
            got, want = step(*start_of(batch))[2].float(), model(*start_of(batch))[2].float()
            if not (error := (got - want).norm() / want.norm()) < 0.03:
                raise SystemExit(f"{contender} is wrong at batch {batch}: error {error:.1e}")
    with turn(alone=True):
        rate, text = copy_rate(DEVICE), f"first {first:5.1f} s"
        for batch in batches:
            taken = statistics.median(steps(step, batch, 40 if DEVICE == "cuda" else 8))
            share = floor_bytes(model, start_of(batch)[1]) / rate / taken
            text += f"  batch {batch}: {1e3 * taken:6.2f} ms {100 * share:3.0f}%"
        is_dynamic = contender.partition("-")[2] in ("", "graphs")
        if DEVICE == "cuda" and is_dynamic and max(batches) > 1:
            churn = sum(steps(step, 2 + 11 * i % 31, 1)[0] for i in range(96))
            text += f"  churn {churn:5.2f} s"
    return text


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("contenders", nargs="+")
    parser.add_argument("--weights", choices=["float", "int8", "int4"], default="float")
    parser.add_argument(
        "--batches", nargs="+", type=int, default=[1, 7, 32] if DEVICE == "cuda" else [1, 7]
    )
    options = parser.parse_args()
    torch.manual_seed(0)
    with turn(alone=False), torch.device(DEVICE):
        model = Decoder(SIZES[DEVICE], options.weights).to(
            torch.bfloat16 if DEVICE == "cuda" else torch.float32
        )
    torch.cuda.empty_cache()
    for cache in model.buffers():
        torch._dynamo.mark_static_address(cache)
    for contender in options.contenders:
        print(
            f"{options.weights:6}{contender:16}{measure(model, contender, options.batches)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
