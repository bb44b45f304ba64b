"""Times generated plain, 8-bit and grouped matmuls against PyTorch's, on a Hopper GPU.

python special_matmuls.py
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from kernels import seconds

import shapefuse as sf

GROUPS, SIDE = 64, 8192
Case = tuple[str, Callable[..., torch.Tensor], list[Any]]


def data(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def uneven_ends(rows: int) -> torch.Tensor:
    """Multiples of 8, which the library needs along a sum."""
    ends = (torch.rand(GROUPS, device="cuda") ** 2).cumsum(0)
    return (ends / ends[-1] * rows / 8).round().int() * 8


def scaled(x: torch.Tensor, w: torch.Tensor, scale: torch.Tensor, fast: bool) -> torch.Tensor:
    return torch._scaled_mm(x, w.T, scale, scale, out_dtype=torch.bfloat16, use_fast_accum=fast)


def grouped(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    return torch._grouped_mm(a, b, ends)


def cases() -> Iterator[Case]:
    yield "bfloat16", lambda x, w: x @ w.T, [data(SIDE, SIDE), data(SIDE, SIDE)]
    x, w = (data(SIDE, SIDE).to(torch.float8_e4m3fn) for _ in range(2))
    for fast in False, True:
        yield f"float8, use_fast_accum={fast}", scaled, [x, w, data().float(), fast]
    yield "int8", lambda x, w: torch._int_mm(x, w.T), [x.view(torch.int8), w.view(torch.int8)]
    for rows, width in (32768, 2048), (16384, 4096), (256, 2048):
        operands = [data(rows, width), data(GROUPS, width, width).mT, uneven_ends(rows)]
        yield f"groups of {rows} rows, {width} x {width}", grouped, operands
    operands = [data(32768, 2048).T, data(32768, 2048), uneven_ends(32768)]
    yield "groups along a sum of 32768, 2048 x 2048", grouped, operands


def compare(name: str, function: Callable[..., torch.Tensor], operands: list[Any]) -> None:
    generated = sf.jit(function, use_libraries=False)
    got, wanted = generated(*operands), function(*operands)
    torch.testing.assert_close(got, wanted, rtol=0.02, atol=0.001 * wanted.abs().max().item())
    ours = seconds(lambda: generated(*operands), "cuda")
    theirs = seconds(lambda: function(*operands), "cuda")
    print(f"{name:42} {ours * 1e6:6.0f} µs, PyTorch {theirs * 1e6:6.0f} µs: {theirs / ours:.0%}")


if __name__ == "__main__":
    torch.manual_seed(0)
    for case in cases():
        compare(*case)
