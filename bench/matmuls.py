"""Times compilers on products.py, side by side, against the limit of the machine.

    python matmuls.py eager inductor-tuned shapefuse [--only lora] [--device cpu] [--json F]

contenders.py explains the names. The limit is the longer of two times: the needed arithmetic at the
rate of PyTorch's large square matmul, and the needed bytes at the rate of a large copy, both
measured in the same run. Every result is checked against float64 before it is timed. The CPU runs
float32 on the shapes that need under 40 GFLOP and 1.2 GB.
"""

import argparse
import json
import statistics
import time
from typing import Any

import torch
from contenders import compile_for
from kernels import copy_rate, in_float64, is_right, keep_freed_memory, seconds, tensor_bytes
from products import PRODUCTS, Maker
from torch.utils._pytree import tree_leaves

CPU_FLOPS, CPU_BYTES = 40e9, 1.2e9


def matmul_rate(make: Maker) -> float:
    n = 8192 if make.device == "cuda" else 2048
    a, b = make.data(n, n), make.data(n, n)
    return 2 * n**3 / seconds(lambda: a @ b.T, make.device)


def scratch_bytes(call: Any, device: str) -> int:
    """The most memory that a call holds besides its inputs and results; 0 on a CPU."""
    if device == "cpu":
        return 0
    torch.cuda.reset_peak_memory_stats()
    results = call()
    held = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del results
    return held


def measure(
    name: str, contender: str, make: Maker, flop_rate: float, byte_rate: float
) -> list[dict[str, Any]]:
    product, rows = PRODUCTS[name], []
    fn = compile_for(contender, product.fn, fullgraph=True)
    for shape in product.shapes:
        if make.device == "cpu" and product.flops(*shape) > CPU_FLOPS:
            continue
        torch.manual_seed(0)
        args = product.inputs(make, *shape)
        if make.device == "cpu" and tensor_bytes(args) > CPU_BYTES:
            continue
        start = time.perf_counter()
        got = fn(*args)
        first_call = time.perf_counter() - start
        results = got, product.fn(*args), product.fn(*in_float64(args))
        if not all(is_right(*each) for each in zip(*map(tree_leaves, results), strict=True)):
            raise SystemExit(f"{contender} is wrong on {name} {shape}")
        moved = (
            product.bytes_read(*args) if product.bytes_read else tensor_bytes(args)
        ) + tensor_bytes(got)
        limit = max(product.flops(*shape) / flop_rate, moved / byte_rate)
        del got, results
        taken = seconds(lambda args=args: fn(*args), make.device)
        rows.append(
            {
                "workload": name,
                "shape": shape,
                "contender": contender,
                "us": taken * 1e6,
                "of_limit": limit / taken,
                "scratch_mb": scratch_bytes(lambda args=args: fn(*args), make.device) / 1e6,
                "first_call_s": first_call,
            }
        )
    return rows


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("contenders", nargs="+")
    parser.add_argument("--only", nargs="+", choices=PRODUCTS, default=list(PRODUCTS))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--json")
    options = parser.parse_args()

    keep_freed_memory()
    make = Maker(options.device, torch.bfloat16 if options.device == "cuda" else torch.float32)
    flop_rate, byte_rate = matmul_rate(make), copy_rate(options.device)
    print(f"matmul: {flop_rate / 1e9:.0f} GFLOP/s, copy: {byte_rate / 1e9:.0f} GB/s")
    print("Percent of the limit at each shape:")
    print(f"{'':18}" + "".join(f"{c:>20}" for c in options.contenders))
    rows: list[dict[str, Any]] = []
    for name in options.only:
        cells = [measure(name, c, make, flop_rate, byte_rate) for c in options.contenders]
        rows += [row for cell in cells for row in cell]
        texts = ("".join(f"{100 * row['of_limit']:4.0f}" for row in cell) for cell in cells)
        print(f"{name:18}" + "".join(f"{text:>20}" for text in texts), flush=True)
        if options.json:
            with open(options.json, "w") as out:
                json.dump(
                    {"flops_per_s": flop_rate, "copy_bytes_per_s": byte_rate, "rows": rows}, out
                )
    for contender in options.contenders:
        own = [row for row in rows if row["contender"] == contender]
        shares = [100 * row["of_limit"] for row in own]
        print(
            f"{contender}: geomean {statistics.geometric_mean(shares):.1f}%, "
            f"worst {min(shares):.1f}%, "
            f"first calls {sum(row['first_call_s'] for row in own):.1f} s"
        )


if __name__ == "__main__":
    main()
