"""Sweeps row widths from 1 to 262,144 on a GPU, as percent of the memory floor.

    python widths.py eager inductor shapefuse --json widths.json
    python widths.py --json widths.json --plot widths.svg

Every input is 256 MB. Back ends compile once with dynamic=True, and every result is checked as in
kernels.py. With no contenders, the figures are read from the JSON file. Allow several minutes.
"""

import argparse
import itertools
import json
import statistics
from pathlib import Path
from typing import Any

import torch
from kernels import copy_rate, in_float64, is_right, make_inputs, seconds, tensor_bytes
from workloads import WORKLOADS

INPUT_BYTES = 256 << 20
NAMES = ["softmax", "layer_norm", "bias_gelu"]
DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}
POWERS = [2**i for i in range(19)]
PRIMES = [11, 23, 47, 97, 197, 769, 3001, 12289, 50261, 200003]
WIDTHS = sorted({*POWERS, *PRIMES, *(n + 1 for n in POWERS[1:-1]), *(n - 1 for n in POWERS[3:-2])})


def sweep(name: str, dtype_name: str, contenders: list[str], rate: float) -> list[dict[str, Any]]:
    workload, dtype = WORKLOADS[name], DTYPES[dtype_name]
    torch.compiler.reset()
    functions = {
        each: workload.fn
        if each == "eager"
        else torch.compile(workload.fn, backend=each, dynamic=True)
        for each in contenders
    }
    rows = []
    # A tracer takes its hints from the first call, so that one has an ordinary width.
    for width in sorted(WIDTHS, key=lambda width: width != 4096):
        args = make_inputs(workload, (INPUT_BYTES // dtype.itemsize // width, width), "cuda", dtype)
        eager, exact = workload.fn(*args), workload.fn(*in_float64(args))
        floor = (tensor_bytes(args) + eager.nbytes) / rate
        for contender, fn in functions.items():
            cell = {"workload": name, "dtype": dtype_name, "width": width, "contender": contender}
            right = is_right(fn(*args), eager, exact)
            taken = seconds(lambda fn=fn, args=args: fn(*args), "cuda", repeats=3)
            rows.append(cell | {"right": right, "of_floor": floor / taken})
    return sorted(rows, key=lambda row: row["width"])


def curves(rows: list[dict[str, Any]]) -> dict[tuple[str, str, str], list[dict[str, Any]]]:
    grouped: dict[tuple[str, str, str], list[dict[str, Any]]] = {}
    for row in rows:
        grouped.setdefault((row["workload"], row["dtype"], row["contender"]), []).append(row)
    return grouped


def plot(rows: list[dict[str, Any]], path: str) -> None:
    import matplotlib.pyplot as plt
    from plot_kernels import COLOURS

    plt.rcParams["svg.fonttype"] = "none"
    figure, grid = plt.subplots(2, 3, figsize=(11, 5.2), sharex=True, sharey=True, layout="tight")
    for (name, dtype, contender), cells in curves(rows).items():
        axes = grid[list(DTYPES).index(dtype)][NAMES.index(name)]
        widths, shares = zip(*((c["width"], 100 * c["of_floor"]) for c in cells), strict=True)
        axes.plot(widths, shares, ".-", ms=4, lw=1, label=contender, color=COLOURS.get(contender))
        axes.set(title=f"{name}, {dtype}", xscale="log", ylim=(0, 105))
    figure.supxlabel("row width")
    figure.supylabel("percent of the memory floor")
    grid[1][-1].legend(loc="lower center", ncols=3, columnspacing=0.8, fontsize="small")
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("contenders", nargs="*")
    parser.add_argument("--json", type=Path, default="widths.json")
    parser.add_argument("--plot")
    options = parser.parse_args()
    if options.contenders:
        rate = copy_rate("cuda")
        print(f"{torch.cuda.get_device_name()}, copy: {rate / 1e9:.0f} GB/s")
        rows = []
        for name, dtype in itertools.product(NAMES, DTYPES):
            rows += sweep(name, dtype, options.contenders, rate)
            options.json.write_text(json.dumps(rows))
            print(f"swept {name} in {dtype}", flush=True)
    rows = json.loads(options.json.read_text())
    for key, cells in curves(rows).items():
        shares = [100 * cell["of_floor"] for cell in cells]
        wrong = [cell["width"] for cell in cells if not cell["right"]]
        print(
            f"{' '.join(key):32} geomean {statistics.geometric_mean(shares):3.0f}%,",
            f"worst {min(shares):3.0f}%, {sum(share < 60 for share in shares):2} under 60%",
            f"WRONG at {wrong}" if wrong else "",
        )
    if options.plot:
        plot(rows, options.plot)


if __name__ == "__main__":
    main()
