"""What padding gains on a pointwise, matmul, pointwise chain with an odd run-time inner size.

    python padding.py

Prints microseconds a call in bfloat16, for each value of `pad_dynamic_shapes`. Needs a GPU.
"""

import statistics
from collections.abc import Callable

import torch
import torch.nn.functional as F

import shapefuse as sf

ROWS, OTHER = 8192, 4096
ODD_SIZES = [4099, 1001, 131, 4096]  # the last is aligned, and shows what padding costs


def odd_operand(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The matmul sums over the odd size: [rows, odd] @ [odd, other]."""
    return F.silu(F.gelu(x) @ weight)


def odd_result(y: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The matmul makes the odd size: [rows, other] @ [other, odd]."""
    return F.silu(F.gelu(y) @ weight.t())


def strides_only(x: torch.Tensor) -> torch.Tensor:
    """The same elements, in rows that start at multiples of 128 bytes."""
    return F.pad(x, (0, -x.shape[1] % 64))[:, : x.shape[1]]


def bare_matmuls() -> None:
    """Shows what cuBLAS needs: aligned strides, or aligned sizes too."""
    print(f"{'mm alone':12}{'odd size':>9}{'as given':>9}{'strides':>9}{'sizes':>9}")
    for odd in ODD_SIZES:
        x, weight = (
            torch.randn(s, device="cuda", dtype=torch.bfloat16) for s in ((ROWS, odd), (odd, OTHER))
        )
        extended = F.pad(x, (0, -odd % 64)), F.pad(weight, (0, 0, 0, -odd % 64))
        cases = (x, weight), (strides_only(x), weight), extended
        print(f"{'':12}{odd:9}" + "".join(f"{microseconds(torch.mm, *c):9.0f}" for c in cases))


def microseconds(run: Callable[..., torch.Tensor], *args: torch.Tensor) -> float:
    times = []
    for _ in range(7):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(10):
            run(*args)
        end.record()
        end.synchronize()
        times.append(100 * start.elapsed_time(end))
    return statistics.median(times)


def main() -> None:
    print(torch.cuda.get_device_name())
    bare_matmuls()
    print(f"{'chain':12}{'odd size':>9}{'eager':>9}{'False':>9}{'True':>9}{'auto':>9}")
    for chain in (odd_operand, odd_result):
        modes = [sf.compile(chain, pad_dynamic_shapes=mode) for mode in (False, True, "auto")]
        for odd in ODD_SIZES:
            shapes = (ROWS, odd if chain is odd_operand else OTHER), (odd, OTHER)
            x, weight = (torch.randn(s, device="cuda", dtype=torch.bfloat16) for s in shapes)
            weight /= x.shape[1] ** 0.5
            for run in modes:
                torch.testing.assert_close(run(x, weight), chain(x, weight), rtol=0.03, atol=0.03)
            times = [microseconds(run, x, weight) for run in (chain, *modes)]
            print(f"{chain.__name__:12}{odd:9}" + "".join(f"{time:9.0f}" for time in times))


if __name__ == "__main__":
    main()
