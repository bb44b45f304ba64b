"""Times sorting and sampling from a vocabulary under sf.jit, with eager's microseconds beside.

python sampling.py [--dtype bfloat16]
"""

import argparse
import math
from functools import partial

import torch
from kernels import seconds

import shapefuse as sf

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPES = [(1, 50257), (1, 151936), (8, 128256), (64, 151936)]


def best(scores: torch.Tensor) -> torch.Tensor:
    scores = scores / 0.7
    return scores.masked_fill(scores < scores.topk(50).values[:, -1:], -math.inf)


def top_p(scores: torch.Tensor) -> torch.Tensor:
    chances, tokens = (scores / 0.7).softmax(-1).sort(descending=True)
    chances = chances.masked_fill(chances.cumsum(-1) - chances > 0.9, 0)
    return tokens.gather(-1, (chances / chances.sum(-1, keepdim=True)).multinomial(1))


def both(scores: torch.Tensor) -> torch.Tensor:
    """As the logits warpers of transformers write it."""
    scores = best(scores)
    ordered, tokens = scores.sort()
    removed = ordered.softmax(-1).cumsum(-1) <= 0.1
    removed[:, -1:] = 0
    scores = scores.masked_fill(removed.scatter(1, tokens, removed), -math.inf)
    return scores.softmax(-1).multinomial(1)


PROGRAMS = {
    "topk": lambda scores: scores.topk(50),
    "sort": lambda scores: scores.sort(),
    "top_k": lambda scores: best(scores).softmax(-1).multinomial(1),
    "top_p": top_p,
    "both": both,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    dtype = getattr(torch, parser.parse_args().dtype)
    compiled = {name: sf.jit(program) for name, program in PROGRAMS.items()}
    for shape in SHAPES:
        scores, line = (torch.randn(shape, device=DEVICE) * 3).to(dtype), f"{shape!s:14}"
        for name, program in PROGRAMS.items():
            compiled[name](scores)
            ours, eager = (seconds(partial(f, scores), DEVICE) for f in (compiled[name], program))
            line += f"  {name} {1e6 * ours:.0f} ({1e6 * eager:.0f})"
        print(line, flush=True)


if __name__ == "__main__":
    main()
