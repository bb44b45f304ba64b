"""Times attention's forward and backward passes, and counts what is saved between them.

    python attention_training.py eager inductor shapefuse [--device cuda]
    python attention_training.py --back-ends

A CPU's passes are timed together, and a GPU's apart. `--back-ends` times causal attention at 8,192
tokens on a GPU, with each of PyTorch's back ends and with no library.
"""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._functorch.config
import torch.nn.functional as F
from contenders import compile_for
from kernels import keep_freed_memory, seconds
from products import PRODUCTS, Maker
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel

Function = Callable[..., torch.Tensor]

SHAPES = {
    "cpu": {
        "causal_attention": [(1, 1001, 64)],
        "window_attention": [(1, 2000, 64)],
        "packed_attention": [(3000, 8, 64, 200)],
    },
    "cuda": {
        "causal_attention": [(2, 4099, 128), (9, 1001, 64), (200, 77, 64)],
        "window_attention": [(2, 4099, 128), (9, 1001, 64)],
        "packed_attention": [(8192, 12, 64, 500), (6007, 16, 128, 1500)],
    },
}
BACK_ENDS = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION


def causal(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def with_dropout(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)


def cases(device: str) -> Iterator[tuple[str, Function, Any]]:
    make = Maker(device, torch.float32 if device == "cpu" else torch.bfloat16)
    for name, shapes in SHAPES[device].items():
        for shape in shapes:
            yield f"{name} {shape}", PRODUCTS[name].fn, PRODUCTS[name].inputs(make, *shape)
    if device == "cpu":
        yield "with_dropout", with_dropout, [make.data(4, 12, 512, 64) for _ in range(3)]


def gradients(output: torch.Tensor, args: Any) -> tuple[torch.Tensor, ...]:
    return torch.autograd.grad(output, args[:3], output, retain_graph=output.is_cuda)


def saved_bytes(function: Function, args: Any) -> int:
    saved = {}

    def note(x: torch.Tensor) -> torch.Tensor:
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with saved_tensors_hooks(note, lambda x: x):
        function(*args)
    return sum(saved.values())


def check(function: Function, args: Any, wanted: tuple[torch.Tensor, ...]) -> None:
    for got, eager in zip(gradients(function(*args), args), wanted, strict=True):
        if not (got - eager).float().norm() <= 0.03 * eager.float().norm():
            raise SystemExit("a gradient differs from eager's")


def passes(function: Function, args: Any) -> tuple[float, float]:
    output = function(*args)
    forward = seconds(lambda: function(*args), "cuda")
    return forward, seconds(lambda: gradients(output, args), "cuda")


def measure(function: Function, args: Any) -> str:
    gradients(function(*args), args)
    if args[0].is_cuda:
        taken = " + ".join(f"{1e6 * each:.0f}" for each in passes(function, args)) + " us"
    else:
        taken = f"{1e3 * seconds(lambda: gradients(function(*args), args), 'cpu'):.0f} ms"
    return f"{taken}, {saved_bytes(function, args) / 1e6:.0f} MB"


def compare_programs(contenders: list[str], device: str) -> None:
    print(f"{'':40}" + "".join(f"{name:>28}" for name in contenders))
    for name, function, args in cases(device):
        for x in args[:3]:
            x.requires_grad_()
        wanted, cells = gradients(function(*args), args), []
        for contender in contenders:
            compiled = compile_for(contender, function)
            if function is not with_dropout:
                check(compiled, args, wanted)
            cells.append(measure(compiled, args))
        print(f"{name:40}" + "".join(f"{cell:>28}" for cell in cells), flush=True)


def compare_back_ends() -> None:
    import shapefuse as sf

    batch, heads, tokens, width = shape = 2, 32, 8192, 128
    args = [Maker("cuda", torch.bfloat16).data(*shape).requires_grad_() for _ in range(3)]
    flops = batch * heads * tokens * (tokens + 1) * width  # of each product

    def report(name: str, function: Function) -> None:
        pairs = zip((2, 5), passes(function, args), strict=True)
        cells = (f"{1e3 * s:.2f} ms, {count * flops / s / 1e12:.0f} TFLOP/s" for count, s in pairs)
        print(f"{name:22}" + "".join(f"{cell:>24}" for cell in cells), flush=True)

    print(f"{'':22}{'forward':>24}{'backward':>24}")
    for back_end in BACK_ENDS:
        with sdpa_kernel(back_end):
            gradients(causal(*args), args)
            report(back_end.name.lower(), causal)
    generated = sf.jit(causal, use_libraries=False)
    check(generated, args, gradients(causal(*args), args))
    report("shapefuse", generated)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("contenders", nargs="*")
    parser.add_argument("--device", choices=SHAPES, default="cpu")
    parser.add_argument("--back-ends", action="store_true")
    options = parser.parse_args()
    keep_freed_memory()
    torch._functorch.config.donated_buffer = False  # a GPU's backward pass is run again and again
    if options.back_ends:
        compare_back_ends()
    if options.contenders:
        compare_programs(options.contenders, options.device)


if __name__ == "__main__":
    main()
