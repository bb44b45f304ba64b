"""Times attention's forward and backward pass together on the CPU, and counts what is saved.

python attention_training.py eager inductor shapefuse
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from kernels import compile_for, keep_freed_memory, seconds
from products import PRODUCTS, Maker
from torch.autograd.graph import saved_tensors_hooks


def with_dropout(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)


def cases(make: Maker) -> dict[str, tuple[Callable[..., torch.Tensor], Any]]:
    shapes = {
        "causal_attention": (1, 1001, 64),
        "window_attention": (1, 2000, 64),
        "packed_attention": (3000, 8, 64, 200),
    }
    found = {
        name: (PRODUCTS[name].fn, PRODUCTS[name].inputs(make, *shapes[name])) for name in shapes
    }
    return found | {"with_dropout": (with_dropout, [make.data(4, 12, 512, 64) for _ in range(3)])}


def measure(function: Callable[..., torch.Tensor], args: Any) -> str:
    leaves, saved = [x.requires_grad_() for x in args[:3]], {}

    def step() -> None:
        output = function(*args)
        torch.autograd.grad(output, leaves, output)

    def note(x: torch.Tensor) -> torch.Tensor:
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    step()
    with saved_tensors_hooks(note, lambda x: x):
        step()
    return f"{1e3 * seconds(step, 'cpu'):.0f} ms, {sum(saved.values()) / 1e6:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contenders", nargs="+")
    contenders = parser.parse_args().contenders
    keep_freed_memory()
    print(f"{'':18}" + "".join(f"{name:>20}" for name in contenders))
    for name, (function, args) in cases(Maker("cpu", torch.float32)).items():
        cells = (measure(compile_for(contender, function), args) for contender in contenders)
        print(f"{name:18}" + "".join(f"{cell:>20}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
